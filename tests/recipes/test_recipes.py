"""Every recipe runs from end to end on made-up data, with a tiny model."""

import gzip
import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT, logged

pytestmark = pytest.mark.xdist_group("recipes")
RECIPES = sorted(
    f"{path.parent.name}/{path.stem}"
    for path in (ROOT / "recipes").glob("*/*.sh")
    if path.stem != "settings"
)
# These choose a part of a large grid. `recipes/smoke_all.sh` runs the whole.
PARTS = {
    "gpt/ablations": {"TASKS": "STS-B"},
    "gpt/lstm": {"TASKS": "MRPC"},
    "bert/ablations": {"TASKS": "MRPC squad"},
    "bert/masking": {"TASKS": "NER"},
    "bert/ner": {"SEEDS": "1"},
    "bert/sizes": {"TASKS": "MRPC", "SEEDS": "1"},
    "bart/glue": {"TASKS": "MNLI STS-B"},
    "bart/objectives": {"TASKS": "xsum", "NORMS": "post"},
    "successors/albert": {"TASKS": "race"},
    "successors/lora": {"TASKS": "STS-B"},
    "successors/modernbert": {"TASKS": "STS-B"},
    "successors/roberta": {"TASKS": "RTE"},
    "successors/xnli": {"LANGUAGES": "en sw"},
}
FETCHING = {
    *(
        "gpt/pretrain",
        "gpt/nli",
        "gpt/race",
        "gpt/zero_shot",
        "bert/pretrain",
        "bert/squad_ensemble",
    ),
    *(
        "bart/pretrain",
        "bart/cnn_dm",
        "bart/convai2",
        "successors/sentence_bert",
        "successors/xnli",
    ),
}
TESTED_BELOW = {"bert/glue", "bart/wmt16_ro_en"}
# The scores that a word in a table's label stands for.
KEYS = {x: x for x in ("accuracy", "matthews", "pearson", "spearman", "perplexity", "bertscore")}
KEYS |= {"f1": "(unigram_)?f1", "em/": "exact_match", "exact": "exact_match"}
KEYS |= {"rouge": "rouge(1|2|Lsum)", "ndcg": "ndcg@10"}


def cells(path):
    rows = [line.split("\t") for line in Path(path).read_text().splitlines()]
    return {(row[0], row[1]): row[2:] for row in rows if row[1:]}


def measured(label):
    """The figures that a validation or `lmkit score` has found, of the kinds that a label names."""
    logs = [*Path("out").rglob("metrics.jsonl"), *Path().glob("scores.jsonl")]
    lines = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    lines = [line for line in lines if line.get("split") != "train"]
    lines += [{"perplexity": math.exp(x["nll_loss"])} for x in lines if "nll_loss" in x]
    named = [key for word, key in KEYS.items() if word in label.lower()] or ["accuracy"]
    fitting = (line[key] for line in lines for key in line if re.fullmatch("|".join(named), key))
    return {f"{figure:.2f}" for figure in fitting}


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in TESTED_BELOW])
def test_a_smoke_run(name, recipe):
    printed = recipe(name, "hub" if name in FETCHING else "", "out", **PARTS.get(name, {}))
    assert ("#   the data" in printed) == (name in FETCHING)
    if name in ("bert/pretrain", "bart/pretrain"):
        assert logged(printed.partition("The model is ")[2].partition(". ")[0], "train")
        return
    (table,) = Path("out").rglob(f"{name.replace('/', '-')}.tsv")
    results = cells(table)
    assert results
    for (row, column), (ours, _) in results.items():
        if column.endswith("mean"):
            others = [x for (own, name), (x, _) in results.items() if own == row and name != column]
            figures = [float(figure) for each in others for figure in each.split("/")]
            assert min(figures) <= float(ours) <= max(figures)
        else:
            assert set(ours.split("/")) <= measured(f"{row} {column}"), (row, column)
    assert table.with_suffix(".md").read_text() in printed
    is_drawn = name in ("gpt/layers", "gpt/zero_shot", "bert/updates", "bart/objectives")
    assert any(Path("out").glob("*.png")) == is_drawn


def test_glue_on_a_fresh_box(recipe):
    printed = recipe("bert/glue", "hub", "out", SEEDS="1 2")
    assert "#   the data nyu-mll/glue/rte, up to about 1 MB" in printed
    results = cells("out/bert-glue.tsv")
    restarts = [logged(f"out/RTE/lr=2e-05,seed={seed}", "valid") for seed in (1, 2)]
    best = max(line["accuracy"] for run in restarts for line in run)
    assert results["BERT-large", "RTE dev accuracy"] == [f"{best:.2f}", "70.1"]
    mean, published = results.pop(("BERT-large", "dev mean"))
    nine = [float(x) for ours, _ in results.values() for x in ours.split("/")]
    assert (float(mean), published) == (pytest.approx(sum(nine) / 9, abs=0.006), "82.1")
    submission = {x.stem: x.read_text().splitlines() for x in Path("out/submission").iterdir()}
    assert submission.keys() == {
        *("CoLA", "SST-2", "MRPC", "STS-B", "QQP", "MNLI-m", "MNLI-mm", "QNLI", "RTE", "WNLI", "AX")
    }
    assert all(x[0] == "index\tprediction" and len(x) == 13 for x in submission.values())
    assert {line.split()[1] for line in submission["RTE"][1:]} <= {"entailment", "not_entailment"}
    assert submission["WNLI"][1:] == [f"{number}\t0" for number in range(12)]


def test_a_recipe_goes_on_where_it_was(recipe):
    first = recipe("bert/squad", "", "out", TASKS="1.1")
    log = Path("out/1.1/metrics.jsonl").stat().st_mtime_ns
    assert first.splitlines()[0] in recipe("bert/squad", "", "out")
    assert Path("out/1.1/metrics.jsonl").stat().st_mtime_ns == log
    assert len(Path("out/results.txt").read_text().splitlines()) == 2


def test_results_of_other_data_or_another_model_are_not_reused(recipe, samples):
    recipe("bert/swag", "", "out")
    shutil.copytree(samples / "swag", "moved")
    recipe("bert/swag", "moved", "out")
    with Path("moved/val.csv").open("a") as file:
        file.write("\n")
    assert "made from other data" in recipe("bert/swag", "moved", "out", fails=True)

    recipe("gpt/zero_shot", "", "zero", TASKS="DPR", LSTM=str(samples.parent / "gpt/checkpoint_1"))
    assert "gone" in recipe("gpt/zero_shot", "", "zero", TASKS="DPR", LSTM="./gone", fails=True)


def test_a_users_smoke_run_leaves_their_folders_alone(recipe):
    assert "SWAG dev accuracy" in recipe("bert/swag", "data", "out", SMOKE="1")
    assert not Path("out").exists()


def counts_of(run):
    manifest = json.loads(Path(run, "lmkit-data/manifest.json").read_text())
    return manifest["splits"]["train"]["counts"]


def test_translation_fetches_sennrichs_back_translations(recipe, samples, stand_in):
    (folder := stand_in.root / "statmt/wmt16").mkdir(parents=True)
    for side in ("ro", "en"):
        text = (samples / f"ro_en/newsdev2016.{side}").read_bytes()
        (folder / f"corpus.bt.ro-en.{side}.gz").write_bytes(gzip.compress(text))
    address = f"{stand_in.address}/datasets/statmt/wmt16/resolve/main"
    printed = recipe("bart/wmt16_ro_en", "hub", "out", BACKTRANSLATIONS=address)
    assert f"#   {address}/corpus.bt.ro-en.ro.gz" in printed
    assert counts_of("out/backtranslated-stage2")["back-translated pairs"] == 12
    assert (
        cells("out/bart-wmt16_ro_en.tsv")["backtranslated-stage2", "newstest2016 BLEU"][1]
        == "37.96"
    )


def test_translation_makes_back_translations_or_says_that_it_has_none(recipe, samples):
    shutil.copytree(samples / "ro_en", "data", ignore=shutil.ignore_patterns("mono*"))
    assert "put corpus.bt.ro-en.ro.gz and .en.gz from" in recipe("bart/wmt16_ro_en", "data", "out")
    shutil.copy(samples / "ro_en/monolingual.en", "data")
    assert "(37.96)" in recipe("bart/wmt16_ro_en", "data", "out")


def test_a_dry_run_names_downloads_and_commands_and_does_nothing(recipe, stand_in):
    lines = recipe("bert/glue", "--dry-run", smoke=False, SIZE="base", TASKS="RTE").splitlines()
    assert lines[1:3] == [
        "#   the model google-bert/bert-base-uncased",
        "#   the data nyu-mll/glue/rte, up to about 1 MB",
    ]
    (run,) = (words for words in map(shlex.split, lines) if words[:2] == ["lmkit", "finetune"])
    assert run[3] == "runs/bert-glue/RTE"
    assert "--sweep=lr=5e-5,4e-5,3e-5,2e-5" in run
    overruled = recipe("bert/glue", "--dry-run", smoke=False, FINETUNE_OPTIONS="--lr 1e-5")
    assert "--sweep=lr" not in overruled
    assert not stand_in.requests
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("gpt/story_cloze", [], "register at cs.rochester.edu"),
        ("bart/eli5", [], "withdrawn"),
        ("bert/swag", ["."], "./train.csv does not exist"),
        ("bert/swag", ["nowhere"], "nowhere does not exist"),
        ("bert/swag", ["--dry"], "unknown option --dry"),
        ("bert/pretrain", ["--dry-run", "hub", "out", "bert-base-cased"], "takes no MODEL"),
        ("gpt/lstm", ["--dry-run", "hub", "out", "gpt2"], "takes no MODEL"),
    ],
)
def test_what_is_missing_is_named_before_any_work(name, arguments, message, recipe):
    assert message in recipe(name, *arguments, fails=True, smoke=False)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "tokenizer"),
    [("bert/pretrain", "google-bert/bert-large-uncased"), ("bart/pretrain", "facebook/bart-large")],
)
def test_pretraining_has_the_papers_vocabulary_unless_asked_for_another(name, tokenizer, recipe):
    assert f"--tokenizer {tokenizer}" in recipe(name, "--dry-run", smoke=False)
    own = recipe(name, "--dry-run", smoke=False, PREPROCESS_OPTIONS="--vocab-size 99")
    assert "--vocab-size 99" in own
    assert tokenizer not in own


def test_the_index_names_every_recipe():
    page = (ROOT / "recipes/README.md").read_text()
    assert sorted(set(re.findall(r"`(\w+/\w+)\.sh`", page)) - {"recipes/smoke_all"}) == RECIPES
