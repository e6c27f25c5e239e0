"""`--task multi-label`, its metrics, and its place in transformers."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import transformers
from sklearn.metrics import classification_report, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

import lmkit
from lmkit.tasks.finetuning.multi_label import threshold_for_f1
from tests.support import logged, sentences, write_lines

NAMES = ["cat", "dog", "near"]
TEXTS = sentences(80)
SETS = [[name for name in NAMES if name in text] for text in TEXTS]


def test_it_learns_and_its_tuned_thresholds_are_used_and_exported(cli, pretrained):
    pd.DataFrame({"text": TEXTS, "labels": map("|".join, SETS)}).to_csv("in.csv", index=False)
    training = "finetune --train in.csv --model", pretrained("bert")
    advice = "--task multi-label --label-separator '|'"
    assert advice in cli.fails(*training, "--task classification --max-update 1 --save-dir one")
    cli(
        *training,
        advice.replace("'", ""),
        "--valid in.csv --max-update 300 --lr 2e-3 --dropout 0 --save-interval 0",
    )
    cli("predict --input in.csv --output out.jsonl")
    scores = lmkit.score(sys="out.jsonl", ref="in.csv", label_separator="|")
    assert scores["micro_f1"] == logged("checkpoints", "valid")[-1]["micro_f1"] > 90

    model = lmkit.load("checkpoints")
    assert model.predict(TEXTS[0], threshold=0)["labels"] == NAMES
    assert "thresholds" in cli("convert --to hf checkpoints theirs").err
    theirs = transformers.pipeline("text-classification", "theirs", top_k=None)(TEXTS[:1])[0]
    expected = pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-5)
    assert model.predict(TEXTS[0])["scores"] == expected
    assert lmkit.load("theirs").predict(TEXTS[0])["scores"] == expected


@pytest.mark.parametrize("form", ["commas", "lists", "jsonl", "parquet"])
def test_scores_are_those_of_scikit_learn_however_the_labels_are_saved(form):
    rng = random.Random(0)
    found = [rng.sample([*NAMES, "owl"], rng.randrange(3)) for _ in SETS]
    write_lines("sys.jsonl", [json.dumps({"labels": labels}) for labels in found])
    table = pd.DataFrame(
        {
            "text": TEXTS,
            "Labels": [", ".join(x).upper() for x in SETS] if form == "commas" else SETS,
        }
    )
    if form == "jsonl":
        table.to_json(name := "ref.jsonl", orient="records", lines=True)
    elif form == "parquet":
        table.to_parquet(name := "ref.parquet")
    else:
        table.to_csv(name := "ref.csv", index=False)
    ours = lmkit.score(sys="sys.jsonl", ref=name, metric=["micro-f1", "per-class"])
    sides = [MultiLabelBinarizer(classes=[*NAMES, "owl"]).fit_transform(x) for x in (SETS, found)]
    theirs = classification_report(*sides, output_dict=True, zero_division=0)
    assert ours["micro_f1"] == pytest.approx(100 * theirs["micro avg"]["f1-score"])
    assert [x["f1"] for x in ours["classes"].values()] == pytest.approx(
        [100 * theirs[str(n)]["f1-score"] for n in range(4)]
    )
    assert lmkit.score(sys="sys.jsonl", ref=name)["macro_f1"] == pytest.approx(
        100 * theirs["macro avg"]["f1-score"]
    )


def test_no_threshold_is_better_than_the_tuned_one():
    rng = np.random.default_rng(0)
    for _ in range(10):
        truths = rng.random(30) < (scores := rng.integers(1, 9, 30) / 10)
        best = max(f1_score(truths, scores >= each) for each in set(scores))
        assert f1_score(truths, scores >= threshold_for_f1(scores, truths)) == pytest.approx(best)
