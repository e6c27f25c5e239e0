"""Runs and models of every family and task, as the first release stored them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.release.runs import RUNS, UNFINISHED, copy_inputs, training
from tests.support import logged


@pytest.fixture(autouse=True)
def _stored(_in_own_folder):
    copy_inputs()


def assert_as_recorded(text, name):
    """Other processors round differently, so numbers need not be equal bit for bit."""
    recorded = Path(f"outputs/{name}.jsonl").read_text()
    for ours, theirs in zip(text.splitlines(), recorded.splitlines(), strict=True):
        close = json.loads(theirs, parse_float=lambda x: pytest.approx(float(x), abs=1e-4))
        found = json.loads(ours)
        for hit in found.get("hits", ()):
            assert (hit.pop("start"), hit.pop("end")) == (0, len(hit["text"]))
        assert close.items() <= found.items()


def assert_ended_as_recorded(name):
    assert [line["update"] for line in logged(f"runs/{name}", "train")] == [2, 4, 6]
    for theirs in Path("models", name).glob("*.safetensors"):
        ours = load_file(f"runs/{name}/checkpoint_last/{theirs.name}")
        torch.testing.assert_close(ours, load_file(theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_ends_as_it_did(name, cli):
    before = logged(f"runs/{name}", "train")
    cli(training(name, f"runs/{name}"))
    assert logged(f"runs/{name}", "train")[:1] == before
    assert_ended_as_recorded(name)


@pytest.mark.parametrize("name", RUNS)
def test_a_model_gives_what_it_gave(name, cli):
    assert_as_recorded(cli(f"{RUNS[name][1]} --model models/{name}").out, name)


def test_an_unfinished_output_is_continued(cli):
    assert "after 2 inputs" in cli(UNFINISHED).err
    assert Path("unfinished.txt").read_text() == Path("outputs/unfinished.txt").read_text()
