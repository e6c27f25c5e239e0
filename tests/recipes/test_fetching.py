"""`--dataset` and hf:// addresses, through the real huggingface_hub."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from lmkit.io.readers.corpus import read_corpus
from lmkit.io.readers.datasets import DATASETS
from lmkit.io.readers.hub_sets import BY_HAND, HUB_SETS
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.tasks.schema import schema_of
from tests.support import SMALL, logged

pytestmark = pytest.mark.xdist_group("recipes")
ORIGINALS = {
    **{f"glue/{x.lower()}": f"glue/{x}/dev.tsv" for x in ("CoLA", "SST-2", "MRPC", "QQP", "QNLI")},
    **{f"glue/{x.lower()}": f"glue/{x}/dev.tsv" for x in ("RTE", "WNLI", "STS-B")},
    "glue/mnli": "glue/MNLI/dev_matched.tsv",
    "glue/mnli-mm": "glue/MNLI/dev_mismatched.tsv",
    "snli": "nli/snli_1.0/snli_1.0_dev.jsonl",
    "scitail": "nli/SciTailV1.1/tsv_format/scitail_1.0_dev.tsv",
    "xnli/sw": "xnli/sw/dev.tsv",
    "swag": "swag/val.csv",
    "race": "race/dev",
    "race/middle": "race/dev/middle",
    "race/high": "race/dev/high",
    "squad": "squad/dev-v1.1.json",
    "squad-2": "squad/dev-v2.0.json",
    "triviaqa": "squad/triviaqa.json",
    "conll2003": "conll2003/eng.testa",
    "convai2": "convai2/valid_self_original_no_cands.txt",
}
PAIRS = {
    "cnn-dm": ("cnn_dm/val.source", "cnn_dm/val.target"),
    "xsum": ("xsum/val.source", "xsum/val.target"),
    "wmt16-ro-en": ("ro_en/newsdev2016.ro", "ro_en/newsdev2016.en"),
}
RTE = "hf://datasets/nyu-mll/glue/rte"
TUNE = f"finetune --arch bert-tiny {' '.join(SMALL)} --max-update 1 --vocab-size 60"


def records(dataset, *names, **files):
    found = schema_of(DATASETS[dataset].task).read(
        Inputs(ReadOptions(dataset=dataset), names, **files)
    )
    return [replace(x, where="") if hasattr(x, "where") else x for x in found]


def test_every_set_can_be_fetched_or_says_where_to_get_it():
    assert sorted([*HUB_SETS, *BY_HAND]) == sorted(DATASETS)


@pytest.mark.parametrize("name", [*ORIGINALS, *PAIRS])
def test_the_hubs_layout_gives_the_records_of_the_original_download(name, samples, stand_in):
    if name in PAIRS:
        expected = records(name, parallel=[tuple(samples / side for side in PAIRS[name])])
    else:
        expected = records(name, str(samples / ORIGINALS[name]))
    assert len(expected) > 1
    assert records(name, HUB_SETS[name].address("valid")) == expected


@pytest.mark.parametrize("name", ["wikipedia", "pg19", "openwebtext", "cc-news", "wikitext-103"])
def test_a_corpus_keeps_its_documents_and_paragraphs(name, samples, stand_in):
    fetched = Inputs(ReadOptions(dataset=name), (HUB_SETS[name].address("train"),))
    paragraphs = [text.strip() for text, _ in read_corpus(fetched) if "=" not in text]
    files = sorted((samples / "corpus").iterdir())
    assert paragraphs == [x for file in files for x in file.read_text().splitlines() if x]
    assert fetched.counts["documents"] == len(files)


def test_a_name_is_enough_to_train_predict_and_score(stand_in, cli, monkeypatch):
    cli(TUNE, "--dataset rte")
    assert all("bcdcba79" in path and "/test-" not in path for path in stand_in.requests)
    cli("predict --dataset rte --split valid --output out.jsonl")
    # What has been fetched needs no network.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    scores = json.loads(cli("score --dataset rte --split valid --sys out.jsonl --json").out)
    assert scores["accuracy"] == pytest.approx(logged("checkpoints", "valid")[-1]["accuracy"])
    assert "is finished" in cli(TUNE, "--dataset rte").err
    assert "out of reach" in cli.fails("predict --dataset rte --split test")


def test_translation_by_name_in_either_direction(stand_in, cli, samples):
    cli("preprocess --dataset wmt16-ro-en --vocab-size 80")
    cli("preprocess --dataset wmt16-ro-en --vocab-size 80 -s en -t ro --destdir back")
    assert (
        Path("data-bin/test.source.bin").read_bytes() == Path("back/test.target.bin").read_bytes()
    )
    cli("finetune data-bin --arch bart-tiny --max-update 1 --max-len 4", SMALL)
    by_name = cli("generate --dataset wmt16-ro-en --split test --format jsonl").out
    assert "perplexity" in cli("score --metric perplexity --dataset wmt16-ro-en --split test").out
    assert by_name == cli("generate --format jsonl --input", samples / "ro_en/newstest2016.ro").out


@pytest.mark.parametrize(
    ("address", "count"),
    [
        (RTE, 3),
        (f"{RTE}/", 3),
        (f"{RTE}/t*.parquet", 2),
        ("hf://datasets/nyu-mll/glue@v1/rte/train-00000-of-00001.parquet", 1),
        ("hf://datasets/nyu-mll/glue@refs%2Fconvert%2Fparquet/?nli/train*", 3),
        ("hf://datasets/nyu-mll/glue@refs/convert/parquet/?nli/train*", 3),
        ("hf://datasets/nyu-mll/glue@refs/pr/7/rte", 3),
    ],
)
def test_an_address_names_files_folders_and_revisions(address, count, stand_in):
    # Others in the cache must not be taken along.
    Inputs(ReadOptions(), ("hf://datasets/nyu-mll/glue/cola",))
    files = Inputs(ReadOptions(), (address,)).files
    assert len(files) == count
    assert files == sorted(files)


def test_parallel_files_by_their_prefix(stand_in, samples, cli):
    (folder := stand_in.root / "someone/pairs").mkdir(parents=True)
    for side in ("ro", "en"):
        (folder / f"train.{side}").write_bytes((samples / f"ro_en/train.{side}").read_bytes())
    done = cli(
        "preprocess --trainpref hf://datasets/someone/pairs/train -s ro -t en --vocab-size 60"
    )
    assert "train: 12 pairs" in done.err


def test_a_shard_that_another_program_has_fetched_does_not_pass_for_the_set(
    stand_in, cli, monkeypatch
):
    shard = "20231101.en/train-00000-of-00002.parquet"
    hf_hub_download("wikimedia/wikipedia", shard, repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    corpus = "preprocess --vocab-size 80 --train hf://datasets/wikimedia/wikipedia/"
    assert "out of reach" in cli.fails(corpus + "20231101.en")
    cli(corpus + shard)


def test_an_interrupted_download_does_not_pass_for_the_whole_set(stand_in, cli, monkeypatch):
    stand_in.faults["00001-of"] = (403, "")
    assert "cannot fetch" in cli.fails("preprocess --dataset wikipedia")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot fetch" in cli.fails("preprocess --dataset wikipedia")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("preprocess --dataset story-cloze", "register at"),
        ("preprocess --dataset eli5", "withdrawn"),
        ("preprocess --train hf://datasets/someone/gone/train.csv", "no such set"),
        ("preprocess --dataset swag", "hf auth login"),
        ("preprocess --train hf://glue/rte", "hf://datasets/OWNER/NAME"),
        (f"preprocess --train {RTE}/dev*", "no file of nyu-mll/glue matches rte/dev*"),
        ("predict --dataset squad --split test", "it has train, valid"),
        ("predict --split test", "--dataset"),
        ("score --dataset rte --split valid --ref x", "--ref does not apply"),
    ],
)
def test_what_cannot_be_had_is_explained(command, message, stand_in, cli):
    stand_in.faults["swag"] = (401, "GatedRepo")
    assert message in cli.fails(command)
