"""Folders that the first release wrote. format1/made_by.sh says how."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, logged, snapshot, weights_of

RUN = (
    "pretrain corpus --arch bart-tiny --layers 1 --width 8 --heads 2 --positions 32 --batch-size 4 "
    "--max-update 6 --log-interval 2 --adam-eps 1e-3 --dropout 0 --save-dir run"
)


@pytest.fixture(autouse=True)
def _stored(_in_own_folder):
    shutil.copytree(ROOT / "tests/release/format1", ".", dirs_exist_ok=True)


def rows_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_half_finished_run_resumes_to_the_same_end(cli):
    assert "at update 3" in cli(RUN).err
    assert [line["update"] for line in logged("run", "train")] == [2, 4, 6]
    # Other processors round differently, so this is not bit for bit.
    torch.testing.assert_close(weights_of("run"), weights_of(".", "bart"), rtol=0, atol=1e-5)


def test_a_model_writes_what_it_wrote(cli):
    found = rows_of(cli("generate pairs --model translator --format jsonl").out)
    for ours, theirs in zip(found, rows_of(Path("translated.jsonl").read_text()), strict=True):
        assert ours == {"text": theirs["text"], "score": pytest.approx(theirs["score"], abs=1e-4)}


@pytest.mark.parametrize("model", ["classifier", "lora"])
def test_a_model_predicts_what_it_predicted(model, cli):
    found = rows_of(cli("predict --input labelled.tsv --model", model).out)
    for ours, theirs in zip(found, rows_of(Path(f"{model}.jsonl").read_text()), strict=True):
        assert ours["scores"] == pytest.approx(theirs["scores"], abs=1e-5)


@pytest.mark.parametrize(
    ("data", "model"), [("pairs", "translator --stage 2"), ("labelled", "classifier")]
)
def test_data_and_models_train_on(data, model, cli):
    cli(f"finetune {data} --model {model} --max-update 2")
    assert logged("checkpoints", "train")[-1]["update"] == 2


def test_the_same_text_still_gives_the_same_data(cli):
    cli("preprocess --train corpus.txt --layout lines --tokenizer corpus")
    for name in ("text.bin", "text.idx", "opens_document.bin"):
        new, old = (Path(folder, f"train.{name}") for folder in ("data-bin", "corpus"))
        assert new.read_bytes() == old.read_bytes()


@pytest.mark.parametrize(
    "file", ["corpus/manifest.json", "run/run.json", "run/checkpoint_last/config.json"]
)
def test_a_newer_format_is_refused_and_left_alone(file, cli):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    before = snapshot("run")
    message = cli.fails(RUN)
    assert f"{file} has format version 99" in message
    assert "upgrade lmkit" in message
    assert before.items() <= snapshot("run").items()
