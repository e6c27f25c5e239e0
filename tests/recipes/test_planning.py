"""A recipe says what it will take, and its pre-training can be watched and gone back on."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import logged

pytestmark = pytest.mark.xdist_group("recipes")


def test_a_plan_measures_each_training_whose_inputs_are_there(recipe, samples):
    said = recipe("bert/ablations", "--plan", samples, "out", TASKS="MRPC")
    assert said.count(" 2 updates, ") == 3
    assert "cannot be planned until out/full is there" in said
    assert re.search(r"planned: 3, and \d not yet; in all about .* of memory and .* of disk", said)
    assert not list(Path("out").glob("*/checkpoint_*"))
    # The data that a plan has made is used again, but never in the place of other data.
    recipe("bert/ablations", "--dry-run", samples, "out", TASKS="MRPC")
    Path(shutil.copytree(samples, "other"), "corpus/more.txt").write_text("The owl.\n")
    refusal = recipe("bert/ablations", "--dry-run", "other", "out", TASKS="MRPC", fails=True)
    assert "made from other data" in refusal


def test_pre_training_holds_documents_out_and_keeps_milestones(recipe, samples):
    assert "--keep-every 200000" in recipe("bert/pretrain", "--dry-run", samples / "corpus", "out")
    short = "--max-update 4 --total-batch-size 2 --keep-every 2"
    recipe("bert/pretrain", samples / "corpus", "out", PRETRAIN_OPTIONS=short)
    assert [line["update"] for line in logged("out/bert-large", "valid")] == [2, 4]
    assert len(list(Path("out/bert-large").glob("checkpoint_[24]"))) == 2
