"""Class weights, calibration and `--min-precision`, against scikit-learn and known answers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import lmkit
from lmkit.tasks.common.confidence import fit_temperature, least_confidence, precision_curve
from tests.peers import random_peer
from tests.support import logged, write_lines


def rows(path, count, seed, chance):
    """Each text has a word from w5 to w14, which sets the chance that its label is `rare`."""
    rng, lines = random.Random(seed), ["text,label"]
    for _ in range(count):
        level = rng.randrange(10)
        label = "rare" if rng.random() < chance(level) else "usual"
        lines.append(f"w{5 + level} w{rng.randrange(15, 40)},{label}")
    return write_lines(path, lines)


def trained(folder, chance, valid=600, **options):
    random_peer("bert", folder / "model", spread=0.02, num_hidden_layers=1)
    files = {"train": rows(folder / "train.csv", 600, 0, chance)}
    files |= {"valid": rows(folder / "valid.csv", valid, 1, chance)} if valid else {}
    settings = {"task": "classification", "lr": 3e-3, "max_epoch": 4, "device": "cpu"}
    return lmkit.finetune(model=folder / "model", **files, **settings | options)


def graded(level):
    return [0.01, 0.01, 0.01, 0.2, 0.4, 0.6, 0.8, 0.99, 0.99, 0.99][level]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graded")
    return trained(folder, graded, save_dir=folder / "run", label_smoothing=0.4)


def scores(cli, model, *options):
    cli("predict --input test.csv --output out.jsonl --overwrite --model", model, *options)
    return json.loads(cli("score --sys out.jsonl --ref test.csv --json").out)


def test_weights_find_a_rare_class_that_is_never_the_likeliest():
    def chance(level):
        return 0.35 if level == 0 else 0.005

    test = [
        line.split(",")
        for line in Path(rows("t.csv", 2000, 2, chance)).read_text().split("\n")[1:-1]
    ]
    found = {}
    for name in (None, "balanced", "RARE=12"):
        model = lmkit.load(trained(Path(), chance, 0, class_weights=name, save_dir=f"run{name}"))
        labels = [each["label"] for each in model.predict([text for text, _ in test])]
        found[name] = metrics.f1_score([gold for _, gold in test], labels, average="macro")
    assert found[None] + 0.15 < min(found["balanced"], found["RARE=12"])


def test_macro_f1_takes_single_labels_whole_and_chooses_a_weighted_runs_checkpoint():
    found, gold = ["a, b", "a", "a", "c"], ["a, b", "a, b", "a", "a"]
    write_lines("sys.jsonl", (json.dumps({"label": x}) for x in found))
    write_lines("ref.csv", ["text,label", *(f'x,"{x}"' for x in gold)])
    ours = lmkit.score(metric="macro-f1", sys="sys.jsonl", ref="ref.csv")["macro_f1"]
    assert ours == pytest.approx(100 * metrics.f1_score(gold, found, average="macro"))
    run = trained(Path(), graded, 50, class_weights="balanced", max_epoch=1)
    best = json.loads((run / "checkpoint_best/validation.json").read_text())
    assert best["score"] == logged(run, "valid")[-1]["macro_f1"]


def test_the_weighted_loss_is_torchs():
    peer = random_peer("bert", Path("model"), "BertForSequenceClassification", num_labels=2)
    write_lines("rows.csv", ["text,label", "w5,LABEL_0", "w6,LABEL_0", "w7,LABEL_0", "w8,LABEL_1"])
    options = {"max_update": 1, "dropout": 0, "log_interval": 1, "class_weights": "balanced"}
    run = lmkit.finetune(model="model", task="classification", train="rows.csv", **options)
    logits = peer(torch.tensor([[0, n, 2] for n in range(5, 9)])).logits
    loss = torch.nn.functional.cross_entropy(
        logits, torch.tensor([0, 0, 0, 1]), torch.tensor([1.0, 3])
    )
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("weights", "message"), [("rar=2", "rare"), ("rare=0", "above 0"), ("5", "takes balanced")]
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(lmkit.LmkitError, match=message):
        trained(Path(), graded, 0, class_weights=weights)


def test_calibration_mends_the_doubt_that_label_smoothing_teaches(run, cli):
    rows("test.csv", 2000, 2, graded)
    plain = scores(cli, trained(Path(), graded, label_smoothing=0.4, calibrate=False))
    calibrated = scores(cli, run)
    assert calibrated["accuracy"] == plain["accuracy"]
    assert calibrated["calibration_error"] < 6 < 12 < plain["calibration_error"]


def test_an_export_is_calibrated_too(run):
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(
        lmkit.convert(run, "out", to="hf")
    )
    theirs = peer(torch.tensor([[0, 8, 20, 2]])).logits.softmax(1)[0].tolist()
    assert list(lmkit.load(run).predict("w8 w20")["scores"].values()) == pytest.approx(
        theirs, abs=1e-5
    )


def test_the_temperature_that_made_the_labels_is_found():
    rng = np.random.default_rng(0)
    logits = -np.sort(-rng.normal(0, 6, (20_000, 4)))
    gold = (logits / 2.5 + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits, gold[:, None] == np.arange(4)) == pytest.approx(2.5, rel=0.04)


def test_calibration_error_is_the_mean_gap_over_bins():
    given = [("a", 0.9), ("a", 0.9), ("a", 0.6), ("b", 0.6)]
    lines = [{"label": x, "scores": {x: y, "z": 1 - y}} for x, y in given]
    write_lines("sys.jsonl", map(json.dumps, lines))
    found = lmkit.score(sys="sys.jsonl", ref=write_lines("ref.txt", "abab"))
    assert found["calibration_error"] == pytest.approx((0.4 + 0.4) / 2 * 100)


def test_min_precision_holds_on_new_data_and_says_what_it_left_out(run, cli):
    rows("test.csv", 2000, 2, graded)
    every, sure = scores(cli, run), scores(cli, run, "--min-precision 0.95")
    assert every["accuracy"] < 90 < 93 < sure["precision_of_given"]
    assert 45 < sure["coverage"] < 85
    result = cli("predict --input test.csv --min-precision 0.95 --format jsonl --model", run)
    left = [each for each in map(json.loads, result.lines) if each["label"] is None]
    assert f"{len(left):,} of them ({len(left) / 2000:.1%}) have no label" in result.err
    assert all(each["scores"] for each in left)
    assert lmkit.load(run).predict("w9 w20", min_precision=0.95)["label"] is None


def test_min_precision_says_when_validation_cannot_support_it(classifier, cli):
    write_lines("in", ["w5"])
    assert "--valid" in cli.fails("predict --input in --min-precision 0.95 --model", classifier)
    small = trained(Path(), graded, 20)
    assert "20 examples is too small" in cli.fails(
        "predict --input in --min-precision 0.95 --model", small
    )
    curve = precision_curve(np.linspace(0.5, 1, 1000), np.arange(1000) % 2 == 0)
    with pytest.raises(lmkit.LmkitError, match="does not reach it"):
        least_confidence(curve, 0.95)
