"""`lmkit score --metric per-class`."""

import json
import random

import pytest
from seqeval.metrics import classification_report as entity_report
from sklearn.metrics import classification_report, confusion_matrix

import lmkit
from tests.support import write_lines


def assert_as_theirs(ours, theirs):
    names = {"precision": "precision", "recall": "recall", "f1": "f1-score"}
    assert ours["classes"] == {
        name: pytest.approx(
            {x: 100 * row[y] for x, y in names.items()} | {"support": row["support"]}
        )
        for name, row in theirs.items()
        if name != "accuracy" and not name.endswith(" avg")
    }
    assert ours["macro_f1"] == pytest.approx(100 * theirs["macro avg"]["f1-score"])


def test_labels_are_scored_as_by_scikit_learn():
    rng = random.Random(0)
    gold, found = rng.choices("abcO", k=200), rng.choices("abOe", k=200)
    ours = lmkit.score(
        metric="per-class", sys=write_lines("sys", found), ref=write_lines("ref", gold)
    )
    assert_as_theirs(ours, classification_report(gold, found, output_dict=True, zero_division=0))
    names, matrix = list(ours["classes"]), confusion_matrix(gold, found)
    counts = [each["count"] for each in ours["confusion"]]
    assert counts == [
        matrix[names.index(x["gold"]), names.index(x["predicted"])] for x in ours["confusion"]
    ]
    assert (counts, sum(counts)) == (sorted(counts, reverse=True), 200 - matrix.trace())


def test_entity_types_are_scored_as_by_seqeval():
    rng = random.Random(0)
    sides = [[rng.choices(["O", "O", "B-X", "I-X", "B-Y"], k=6) for _ in range(80)] for _ in "ab"]
    for name, side in zip(("ref.jsonl", "sys.jsonl"), sides, strict=True):
        write_lines(name, [json.dumps({"words": list("uvwxyz"), "tags": tags}) for tags in side])
    ours = lmkit.score(metric="per-class", sys="sys.jsonl", ref="ref.jsonl")
    assert_as_theirs(ours, entity_report(*sides, output_dict=True))


def test_the_most_confident_mistakes_come_first(cli):
    write_lines("ref.csv", ["text,label", "one,a", "two,", "\x1b[1mthree,b", "four,b", "five,b"])
    found = [("b", 0.6), ("b", 1.0), ("a", 0.9), ("b", 0.99), ("a", 0.7)]
    write_lines("sys.jsonl", [json.dumps({"label": x, "scores": {x: score}}) for x, score in found])
    write_lines("sys.csv", ["label,score", *(f"{x},{score}" for x, score in found)])
    for name in ("sys.jsonl", "sys.csv"):
        errors = lmkit.score(sys=name, ref="ref.csv", errors=2)["errors"]
        assert [(x["row"], x["confidence"], x["input"]["label"]) for x in errors] == [
            (3, 0.9, "b"),
            (5, 0.7, "b"),
        ]
    shown = cli("score --metric accuracy --metric per-class --errors 1 --sys sys.csv --ref ref.csv")
    assert shown.lines[0].split() == ["accuracy", "25.00"]
    assert shown.lines[-1].split() == ["b", "a", "0.90", "3", "\\x1b[1mthree", "|", "b"]


def test_a_wrong_entity_is_listed_with_its_words():
    write_lines("ref.conll", ["New B-LOC", "York I-LOC", "and O", "Ada B-PER"])
    found = {"words": ["New", "York", "and", "Ada"], "tags": ["B-ORG", "I-ORG", "O", "O"]}
    write_lines("sys.jsonl", [json.dumps(found | {"entities": [{"score": 0.8}]})])
    errors = lmkit.score(sys="sys.jsonl", ref="ref.conll", errors=5)["errors"]
    assert [(x["entity"], x["gold"], x["predicted"], x["confidence"]) for x in errors] == [
        ("New York", "LOC", "ORG", 0.8),
        ("Ada", "PER", "O", None),
    ]
