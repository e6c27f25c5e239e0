"""What cannot be a result is not given as one."""

import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkit
from tests.peers import random_peer
from tests.support import ROOT, SMALL, corpus_text, logged, sentences, write_lines


@pytest.mark.parametrize("scores", [[1.0], [4.5, 5.0]])
def test_pairs_that_are_called_alike_are_not_pushed_apart(scores, cli, pretrained):
    pairs = list(zip(sentences(8), sentences(8, seed=1), strict=True))
    rows = [f"{a},{b},{scores[n % len(scores)]}" for n, (a, b) in enumerate(pairs)]
    write_lines("pairs.csv", ["text1,text2,score", *rows])
    tune = "finetune --task embedding --train pairs.csv --max-update 40 --lr 3e-3 --model"
    assert ("every pair has the score 1" in cli(tune, pretrained("bert")).err) == (len(scores) == 1)
    assert min(each["value"] for each in lmkit.load("checkpoints").predict(pairs)) > 0.85


def test_a_scale_of_scores_that_reaches_below_zero_is_shifted(cli, pretrained):
    for name, scores in {"plain": (0, 0.5, 1), "signed": (-2, 0, 2)}.items():
        rows = [f"{text},The cat.,{x}" for text, x in zip(sentences(3), scores, strict=True)]
        write_lines("pairs.csv", ["text1,text2,score", *rows])
        tune = "finetune --task embedding --train pairs.csv --max-update 1 --save-dir"
        cli(tune, name, "--model", pretrained("bert"))
    assert logged("signed", "train")[0]["loss"] == logged("plain", "train")[0]["loss"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_damaged_weights(value, cli, classifier, pretrained):
    write_lines("in", sentences(2))
    for name, run in {"clf": classifier, "gpt": pretrained("gpt")}.items():
        path = shutil.copytree(run / "checkpoint_last", Path(name)) / "model.safetensors"
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        weights["stack.blocks.0.feed_forward.output.bias"][0] = value
        save_file(weights, path)
    for command in (
        "predict --model clf",
        "predict --model clf --task embedding",
        "predict --model clf --task features",
        "score --model gpt",
        "generate --model gpt --sampling",
    ):
        assert "weights are damaged" in cli.fails(command, "--input in")
    assert "feed_forward.output.bias holds" in cli.fails("convert clf copy")


@pytest.mark.parametrize("name", ["train.text.bin", "train.text.idx", "train.opens_document.bin"])
@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("junk", [random.Random(0).randbytes, bytes])
def test_junk_in_a_data_folder(name, is_old, junk, corpus, cli):
    path = (
        shutil.copytree(ROOT / "tests/release/format1/corpus" if is_old else corpus, Path("data"))
        / name
    )
    path.write_bytes(junk(path.stat().st_size))
    said = cli.fails("pretrain data --arch gpt-tiny --max-update 1", SMALL)
    assert f"data/{name}" in said
    assert "is damaged" in said


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\n".join(sentences(40)), "the corpus is one document"),
        ("\n\n".join(sentences(40)), "most documents are one sentence"),
        (corpus_text(5), None),
    ],
    ids=["one document", "single sentences", "usual"],
)
def test_a_corpus_that_has_no_next_sentences(text, problem, cli):
    cli("preprocess --train", write_lines("text", [text]))
    said = cli("pretrain --arch bert-tiny --max-update 1", SMALL).err
    assert ("--sentence-task none" in said) == bool(problem)
    assert (problem or "") in said


@pytest.mark.parametrize(
    "start",
    [
        '<mediawiki xmlns="x">',
        '<?xml version="1.0"?>',
        "<!DOCTYPE html>",
        '<doc id="12">',
        "<!-- saved -->",
        "{\\rtf1",
        "<feed><a></a>",
    ],
)
def test_markup_is_no_corpus(start, cli):
    write_lines("dump", [start, "<page>", "<text>The cat sees the dog.</text>", "</page>"])
    assert "dump is XML, HTML or RTF" in cli.fails("preprocess --train dump")
    cli("preprocess --train dump --layout lines")


def test_barts_perplexity_leaves_out_the_forced_start():
    peer, target = random_peer("bart", "bart"), torch.tensor([[0, 7, 8, 9, 2]])
    logits = peer(torch.tensor([[0, 5, 6, 2]]), labels=target).logits
    loss = torch.nn.functional.cross_entropy(logits[0, 1:], target[0, 1:]).item()
    found = lmkit.load("bart").score("w5 w6", "w7 w8 w9")
    assert (found["nll_loss"], found["tokens"]) == (pytest.approx(loss, abs=1e-5), 4)


@pytest.mark.parametrize(
    ("task", "lines"),
    [("regression", ["text,value", "cat,3", "dog,3"]), ("tagging", ["cat O", "dog O"])],
)
def test_an_answer_that_never_varies(task, lines, cli, pretrained):
    tune = f"finetune --task {task} --max-update 1 --train", write_lines("train", lines)
    assert "check --label-column" in cli(*tune, "--model", pretrained("bert")).err
