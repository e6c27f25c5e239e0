"""--clean, on pairs with each kind of fault."""

from pathlib import Path

from lmkit.data.store import DataFolder
from tests.support import write_lines

GOOD = [
    ("Die Katze.", "The cat."),
    ("Ja.", "Yes, indeed."),
    ("猫在花园里睡觉。", "The cat is sleeping in the garden."),
]
BAD = [
    ("Die  Katze.", "The cat."),
    ("Berlin 2020", "berlin 2020"),
    ("Nein.", "no " * 30),
    ("", "x"),
]


def test_it_counts_each_kind_and_leaves_the_test_set_alone(cli):
    for name, pairs in {
        "train": GOOD + BAD,
        "test": [("die katze.", "x"), ("Neu.", "Neu.")],
    }.items():
        for language, side in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
            write_lines(f"{name}.{language}", side)
    command = "preprocess --trainpref train --testpref test -s de -t en --tokenizer-type byte-bpe"
    assert "1 of 2 test sentences are in the training data" in cli(command, "--clean").err
    data = DataFolder(Path("data-bin"))
    assert data.open("train")["reference"].texts() == [target for _, target in GOOD]
    assert len(data.open("test")["source"]) == 2
    counts = data.splits["train"]["counts"]
    assert [n for name, n in counts.items() if name.startswith("dropped")] == [1] * 4
    cli(command, "--destdir plain")
    assert len(DataFolder(Path("plain")).open("train")["source"]) == 6
    assert "--clean does not apply" in cli.fails("preprocess --train train.en --clean --destdir x")
