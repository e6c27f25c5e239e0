"""Holding out a share, the score before the first update, and a run that ends too early."""

import tracemalloc
from collections import Counter
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.data.store import DataFolder
from lmkit.training.validation import Validation
from tests.support import assert_same_weights, logged, sentences, weights_of, write_lines

ROWS = ["text,label", *(f"{text},{int(n % 4 == 0)}" for n, text in enumerate(sentences(40)))]
TRAINING = "finetune --task classification --train in.csv --max-update 4"


def test_valid_fraction_divides_the_rows_and_is_part_of_the_run(cli, pretrained):
    write_lines("in.csv", ROWS)
    cli(TRAINING, "--valid-fraction 0.2 --model", pretrained("bert"))
    data = DataFolder(Path("checkpoints/lmkit-data"))
    labels = [Counter(data.open(split)["label"].texts()) for split in ("train", "valid")]
    assert labels == [{"0": 24, "1": 8}, {"0": 6, "1": 2}]
    assert logged("checkpoints", "valid")[0]["update"] > 0
    assert "input files" in cli.fails(TRAINING, "--valid-fraction 0.3 --model", pretrained("bert"))
    assert "not both" in cli.fails(TRAINING, "--valid-fraction 0.2 --valid in.csv --model x")


def test_a_tuned_model_is_validated_first_and_trains_the_same(cli, classifier):
    write_lines("in.csv", ROWS)
    cli(TRAINING, "--valid in.csv --model", classifier)
    cli(TRAINING, "--save-dir unwatched --model", classifier)
    cli("predict --input in.csv --output before.jsonl --model", classifier)
    first = logged("checkpoints", "valid")[0]
    assert (first["update"], first["accuracy"]) == (
        0,
        lmkit.score(sys="before.jsonl", ref="in.csv")["accuracy"],
    )
    assert_same_weights("checkpoints", "unwatched")


@pytest.mark.parametrize(
    ("scores", "is_said"), [([50, 70], True), ([50, 52.5], False), ([70, 50], False)]
)
def test_a_run_that_was_still_improving_says_so(cli, pretrained, monkeypatch, scores, is_said):
    write_lines("in.csv", ROWS)
    coming = iter(scores)
    monkeypatch.setattr(Validation, "scores", lambda *_: {"accuracy": next(coming)})
    result = cli(TRAINING, "--valid in.csv --model", pretrained("bert"))
    assert ("a higher --max-epoch" in result.err) == is_said


def test_of_two_equal_scores_the_lower_loss_wins(cli, pretrained, monkeypatch):
    write_lines("in.csv", ROWS)
    monkeypatch.setattr(Validation, "scores", lambda *_: {"accuracy": 75.0})
    options = "--valid in.csv --save-interval-updates 1 --keep-checkpoints 4 --model"
    cli(TRAINING, options, pretrained("bert"))
    lowest = min(logged("checkpoints", "valid"), key=lambda line: line["loss"])["update"]
    assert lowest > 1
    best, kept = (weights_of("checkpoints", f"checkpoint_{x}") for x in ("best", lowest))
    torch.testing.assert_close(best, kept, rtol=0, atol=0)


@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_validation_takes_no_memory_for_each_row_and_class(task, cli, pretrained):
    count = 3000
    write_lines("in.csv", ["text,label", *(f"cat,c{number}" for number in range(count))])
    tracemalloc.start()
    run = "finetune --train in.csv --valid in.csv --max-update 1 --max-tokens 300 --task"
    cli(run, task, "--model", pretrained("bert"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * count**2
