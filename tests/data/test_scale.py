"""What is computed or kept on disk for a large corpus equals what a small one holds in memory."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chisquare

import lmkit
from lmkit.data import chunks, derived, sizes
from lmkit.data.batching import BatchSize, count_updates
from lmkit.data.examples import Examples
from lmkit.data.mixture import mixed
from lmkit.data.store import Ragged
from tests.support import SMALL, assert_same_weights, corpus_text, logged, write_lines


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(sizes, "HELD_IN_MEMORY", 0)
    monkeypatch.setattr(derived, "LARGE_BYTES", 0)
    monkeypatch.setattr(chunks, "_AT_ONCE", 3)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 17, 64, 1000, 4097])
def test_a_computed_order_has_each_example_once(count):
    orders = [sizes.permuted(np.arange(count), count, *key) for key in ((1, 1), (1, 2), (2, 1))]
    assert all(sorted(order) == list(range(count)) for order in orders)
    assert count < 17 or len(set(map(tuple, orders))) == 3


def test_a_computed_order_of_a_trillion_looks_random():
    order = sizes.permuted(np.arange(100_000), 10**12, 2**63 - 1, 1)
    pairs = (order[:-1] // 10**11) * 10 + order[1:] // 10**11
    for values in (pairs, order % 100):
        assert chisquare(np.bincount(values)).pvalue > 0.001


def test_chunks_are_the_same_when_made_in_blocks(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(chunks, "_SENTENCES_PER_RUN", 7)
    for _ in range(30):
        lengths = rng.choice([0, 1, 5, 12, 40], 60)
        columns = {"text": Ragged.of([[1] * n for n in lengths], int)}
        columns["opens_document"] = np.r_[True, rng.random(59) < 0.15]
        found = []
        for size in (1 << 20, 2):
            monkeypatch.setattr(chunks, "_AT_ONCE", size)
            found.append(
                ((corpus := chunks.Corpus(columns)).documents.tolist(), corpus.chunks(16).tolist())
            )
        assert found[0] == found[1]


def test_the_estimate_of_an_epochs_updates_is_close():
    each, limits = np.random.default_rng(0).integers(5, 200, 300_000), BatchSize(None, 4000, 2)
    computed = sizes.ComputedSizes(len(each), each.__getitem__, 200)
    exact, estimate = (count_updates(x, limits, 1, 3, 2, 9999) for x in (each, computed))
    assert estimate == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("arch", ["gpt", "bert", "bart", "pairs"])
@pytest.mark.usefixtures("all_is_large")
def test_a_large_run_never_lists_its_examples_and_resumes(arch, corpus, cli, monkeypatch):
    indexed = sizes.Computed.__getitem__

    def never_whole(computed, places):
        assert not (isinstance(places, slice) and places == slice(None))
        return indexed(computed, places)

    monkeypatch.setattr(sizes.Computed, "__getitem__", never_whole)
    write_lines("in.txt", [corpus_text(9)])
    command = f"pretrain --arch {arch}-tiny --tokens-per-sample 48"
    if arch == "pairs":
        command = "finetune --arch bart-tiny"
        write_lines("in.csv", ["source,target", *(f"The cat.,{'a ' * n}" for n in range(1, 40))])
    files = {"train": "in.csv", "task": "seq2seq"} if arch == "pairs" else {"train": "in.txt"}
    lmkit.preprocess(**files, tokenizer=corpus)
    command = command, SMALL, "--max-tokens 400 --max-epoch 2"
    cli(*command, "--save-dir whole")
    assert list(Path("data-bin/derived").glob("*.i64"))
    for _ in range(3):
        cli(*command, "--stop-time-hours 0")
    cli(*command)
    assert_same_weights("whole", "checkpoints")


def test_a_run_of_the_first_release_keeps_its_order(corpus, cli, monkeypatch):
    command = (
        "pretrain --arch gpt-tiny --tokens-per-sample 16 --batch-size 2 --max-update 4",
        corpus,
        SMALL,
    )
    cli(*command, "--stop-time-hours 0")
    path = Path("checkpoints/checkpoint_last/training.json")
    shutil.copytree("checkpoints", "new")
    path.write_text(path.read_text().replace(',\n  "edition": 3', ""))
    shutil.copytree("checkpoints", "whole")
    cli(*command, "--save-dir whole")
    monkeypatch.setattr(sizes, "HELD_IN_MEMORY", 0)
    cli(*command)
    assert_same_weights("whole", "checkpoints")
    cli(*command, "--save-dir new")
    with pytest.raises(AssertionError):
        assert_same_weights("whole", "new", 1e-4)


def test_a_mixture_keeps_its_shares_of_tokens_and_reads_each_source_through():
    def source(name, count, size):
        return Examples(np.full(count, size), lambda index, _: (name, index))

    mixture = mixed([source("a", 7, 10), source("b", 500, 30)], [0.7, 0.3])
    order = np.concatenate([sizes.order_of(mixture.sizes, 1, epoch)[:] for epoch in range(1, 11)])
    drawn = [mixture.build(index, None) for index in order.tolist()]
    assert len(set(order)) == len(order)
    for start in range(0, 5000, 80):
        window = mixture.sizes[order[start : start + 80]]
        assert window[window == 10].sum() / window.sum() == pytest.approx(0.7, abs=0.04)
    for name, count in (("a", 7), ("b", 500)):
        own = [index for each, index in drawn if each == name]
        assert sorted(own[:count]) == list(range(count)) != own[:count]
        assert np.ptp(list(Counter(own).values())) <= 1


def test_pretraining_on_a_mixture(corpus, cli):
    files = {x: write_lines(f"{x}.txt", ["A bee. A bee."] * 30) for x in ("train", "valid")}
    lmkit.preprocess(**files, tokenizer=corpus, destdir="bees")
    shutil.copytree(corpus, "zoo")
    command = (
        "pretrain --arch bert-tiny --tokens-per-sample 32 --batch-size 4 --max-update 5",
        SMALL,
    )
    cli(*command, "zoo:7,bees:3 --save-dir whole")
    last = logged("whole", "valid")[-1]
    assert last["loss"] == pytest.approx(0.7 * last["zoo/loss"] + 0.3 * last["bees/loss"])
    cli(*command, "zoo:0.7,bees:0.3 --stop-time-hours 0")
    assert "different run" in cli.fails(*command, "zoo:0.5,bees:0.5")
    cli(*command, "zoo:0.7,bees:0.3")
    assert_same_weights("whole", "checkpoints")

    lmkit.preprocess(train="train.txt", destdir="other")
    for name, said in (
        ("zoo:1,other:1", "tokenizer"),
        ("zoo,bees", "'zoo'"),
        ("zoo:1,bees:0", "'bees:0'"),
    ):
        assert said in cli.fails(*command, name)
