"""Each validation shows what a trivial model gets, and a run that is no better says so."""

import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import lmkit
from lmkit.data.sizes import derangement
from lmkit.data.store import DataFolder
from lmkit.training.controls import shortfall, unigram_entropy
from tests.support import SMALL, corpus_text, logged, sentences, write_lines

VERDICT = "has learned little or nothing"


def said(result):
    return " ".join(result.err.split())


def labelled(name, count, seed, label_of):
    rows = [f"{text}\t{label_of(text)}" for text in sentences(count, seed)]
    return write_lines(name, ["text\tlabel", *rows])


def classify(cli, label_of, options, count=400):
    train, valid = labelled("a.tsv", count, 0, label_of), labelled("b.tsv", 200, 1, label_of)
    command = f"finetune --task classification --arch bert-tiny --train {train} --valid {valid}"
    return said(cli(command, SMALL, "--save-interval 0", options))


def place_of(text):
    return "somewhere" if "near" in text or "cat" in text else "nowhere"


def test_a_classifier_is_compared_with_the_most_frequent_label(cli):
    assert VERDICT not in classify(cli, place_of, "--max-update 150")
    (_, most), _ = Counter(map(place_of, sentences(200, 1))).most_common()
    assert logged("checkpoints", "valid")[-1]["majority_accuracy"] == pytest.approx(most / 2)


def test_the_control_is_of_the_score_that_chooses_the_best(cli):
    classify(cli, place_of, "--max-update 1 --best-checkpoint-metric f1")
    golds = list(map(place_of, sentences(200, 1)))
    expected = 100 * f1_score(golds, ["somewhere"] * 200, average="macro")
    assert logged("checkpoints", "valid")[-1]["majority_f1"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "remedy"), [("--max-update 2", "a longer run"), ("--lr 0", "the default --lr")]
)
def test_a_run_that_learned_nothing_says_so_with_a_remedy(cli, options, remedy):
    text = classify(cli, place_of, f"--max-epoch 1 {options}")
    assert VERDICT in text
    assert "most frequent label" in text
    assert remedy in text


def test_random_labels_are_learned_only_by_heart(cli):
    text = classify(cli, lambda x: random.Random(x).choice("ab"), "--max-update 300", count=40)
    assert VERDICT in text
    assert "by heart" in text


def test_a_stalled_encoder_is_told_to_leave_the_papers_first_weights(cli, corpus):
    text = said(cli("pretrain --arch bert-tiny --paper-init --max-update 20", corpus, SMALL))
    assert "knowing only how frequent each token is" in text
    assert "leave out --paper-init" in text


def test_a_model_that_ignores_its_source_is_caught_although_its_loss_fell(cli):
    for name, count, seed in (("train", 300, 0), ("valid", 60, 2)):
        write_lines(f"{name}.source", sentences(count, seed))
        write_lines(f"{name}.target", sentences(count, seed + 1))
    files = "--trainpref train --validpref valid -s source -t target --vocab-size 72"
    run = "finetune --task seq2seq --arch bart-tiny --max-update 80 --batch-size 8 --no-add-bos"
    assert "the same model with shuffled sources" in said(cli(run, files, SMALL))
    first, *_, last = logged("checkpoints", "valid")
    assert last["nll_loss"] < first["nll_loss"] - 0.3

    sources, targets = sentences(60, 2), sentences(60, 3)
    model = lmkit.load("checkpoints/checkpoint_last")
    shuffled = model.score([sources[n] for n in derangement(60)], targets)["perplexity"]
    assert last["shuffled_nll_loss"] == pytest.approx(math.log(shuffled), abs=1e-5)


def test_bits_per_byte_are_those_of_the_held_out_file(cli):
    Path("train.txt").write_text(corpus_text(60).replace("cat", "猫"), "utf-8")
    Path("valid.txt").write_text(corpus_text(20, 1).replace("cat", "猫"), "utf-8")
    cli("preprocess --train train.txt --valid valid.txt --tokenizer-type byte-bpe --vocab-size 300")
    text = said(cli("pretrain --arch gpt-tiny --max-update 100 --tokens-per-sample 32", SMALL))
    assert VERDICT not in text
    figures, documents = logged("checkpoints", "valid")[-1], Path("valid.txt").read_text("utf-8")
    documents = [" ".join(each.split()) for each in documents.split("\n\n")]
    encoded = DataFolder(Path("data-bin")).tokenizer.encode(documents)
    bits = figures["nll_loss"] * sum(len(ids) + 1 for ids in encoded) / math.log(2)
    size = sum(len(each.encode()) for each in documents)
    assert figures["bits_per_byte"] == pytest.approx(bits / size, rel=0.01)


@pytest.mark.parametrize("tokens", [2_000, 500_000])
def test_the_unigram_entropy_is_that_of_the_language_however_short_the_text(tokens):
    shares = 1 / np.arange(1, 8001) / (1 / np.arange(1, 8001)).sum()
    valid, train = (np.random.default_rng(n).multinomial(n, shares) for n in (tokens, 10**6))
    expected = -(valid * np.log(shares)).sum() / tokens
    assert unigram_entropy(valid, train) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("figures", "has_learned"),
    [
        ({"nll_loss": 6.0, "hidden_nll_loss": 6.61, "unigram_entropy": 6.74}, False),
        ({"nll_loss": 6.5, "hidden_nll_loss": 5.99, "unigram_entropy": 6.74}, True),
        ({"nll_loss": math.log(20.4), "shuffled_nll_loss": math.log(23.8)}, False),
        ({"nll_loss": math.log(7.2), "shuffled_nll_loss": math.log(40.2)}, True),
        ({"f1": 48.87, "no_answer_f1": 48.1}, False),
        ({"f1": 59.8, "no_answer_f1": 50.9}, True),
    ],
)
def test_a_slight_lead_over_the_control_does_not_count(figures, has_learned):
    assert (shortfall(figures, 1000, "translation") is None) == has_learned


def test_a_source_that_leaves_its_target_open_need_not_help_as_much():
    """The first figures are distilgpt2's on ELI5."""
    assert not shortfall({"nll_loss": 3.84, "shuffled_nll_loss": 4.02}, 1000, "seq2seq")
    assert shortfall({"nll_loss": 3.99, "shuffled_nll_loss": 4.02}, 1000, "seq2seq")
