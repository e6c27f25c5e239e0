"""Exports to ONNX, run with ONNX Runtime and the `tokenizers` library alone."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

import lmkit
from tests.checkpoints.test_successor_heads import ENCODERS
from tests.peers import random_peer
from tests.support import run_card, sentences, write_lines
from tests.tasks.test_every_family import ROWS

FAMILIES = ["bert", "roberta", *ENCODERS, "t5-encoder"]
HEADS = ["classification", "regression", "multi-label", "reranking", "few-shot", "embedding"]
HEADS += ["tagging", "span-qa", "multiple-choice", "masked-lm"]
LONG, SHORT = " ".join(f"w{n}" for n in range(5, 40)), "w7 w30"
PAIRS = [(SHORT, LONG), ("w9 w8 w7", "w6")]
OWN_ROWS = {
    "multi-label": [{"text": LONG, "labels": ["a", "b"]}, {"text": SHORT, "labels": ["c"]}],
    "few-shot": [{"text": x, "label": x[1]} for x in ("w5", "w5 w6", "w7", "w7 w8")],
    "reranking": [{"query": SHORT, "positive": LONG, "negatives": ["w5", "w6"]}],
}


def tuned(kind, task):
    name = "T5EncoderModel" if kind == "t5-encoder" else None
    random_peer(kind.removesuffix("-encoder"), Path("model"), name)
    if task == "masked-lm":
        lmkit.preprocess(train=write_lines("t.txt", [LONG, SHORT, ""] * 2), tokenizer="model")
        return lmkit.pretrain(model="model", task=task, max_update=1)
    train = write_lines("train.jsonl", map(json.dumps, (ROWS | OWN_ROWS)[task]))
    return lmkit.finetune(model="model", task=task, train=train, max_update=2, lr=1e-2)


def in_onnx_runtime(folder, texts, has_choices=False):
    batch = Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(texts)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {
        x.name: np.array([getattr(each, fields[x.name]) for each in batch], np.int64)
        for x in session.get_inputs()
    }
    found = session.run(None, {x: y[None] if has_choices else y for x, y in inputs.items()})
    return dict(zip((x.name for x in session.get_outputs()), found, strict=True)), batch


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def word_places(encoding, text=0):
    return [n for n, owner in enumerate(encoding.sequence_ids) if owner == text]


def both_results(task, model, folder):
    """lmkit's, and the same numbers from the export."""
    labels = json.loads((folder / "config.json").read_text()).get("id2label")
    if task == "multiple-choice":
        outputs, _ = in_onnx_runtime(folder, [(SHORT, x) for x in (LONG, "w5", "w6 w7")], True)
        ours = model.predict({"context": SHORT, "choices": [LONG, "w5", "w6 w7"]})
        return ours["scores"], softmax(outputs["logits"][0])
    texts = PAIRS if task in ("classification", "regression", "reranking", "span-qa") else None
    texts = texts or ([f"{LONG} <mask>", "<mask> w6"] if task == "masked-lm" else [LONG, SHORT])
    outputs, batch = in_onnx_runtime(folder, texts)
    logits = outputs.get("logits")
    if task == "embedding":
        return model.encode(texts), outputs["sentence_embedding"]
    if task == "masked-lm":
        ours = [each["candidates"][0][0] for each in model.predict(texts, task="fill-mask")]
        rows = [softmax(row[each.ids.index(4)]) for row, each in zip(logits, batch, strict=True)]
        return [x["score"] for x in ours], [row[5:].max() for row in rows]
    if task == "span-qa":
        ours = model.predict([{"question": x, "context": y} for x, y in texts])
        best = []
        for starts, ends, each in zip(*outputs.values(), batch, strict=True):
            places = word_places(each, 1)
            best += [max(starts[a] + ends[b] for a in places for b in places if 0 <= b - a < 30)]
        return [each["score"] for each in ours], best
    ours = model.predict(texts)
    if task == "tagging":
        tags = [tag for each in ours for tag in each["tags"]]
        best = [
            n for row, x in zip(logits, batch, strict=True) for n in row[word_places(x)].argmax(1)
        ]
        return [tag != "O" for tag in tags], [labels[str(n)] != "O" for n in best]
    if task in ("regression", "reranking"):
        return [each["value"] for each in ours], logits[:, 0]
    scores = [[each["scores"][name] for name in labels.values()] for each in ours]
    return scores, 1 / (1 + np.exp(-logits)) if task == "multi-label" else softmax(logits)


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        # Each family and each head is among the quick cases.
        pytest.param(kind, task, marks=[pytest.mark.slow] * (row % len(HEADS) != column))
        for row, kind in enumerate(FAMILIES)
        for column, task in enumerate(HEADS)
    ],
)
def test_every_encoder_and_head_gives_lmkits_results(kind, task):
    run = tuned(kind, task)
    folder = lmkit.convert(run, "out", to="onnx")
    ours, theirs = both_results(task, lmkit.load(run), folder)
    np.testing.assert_allclose(theirs, ours, atol=2e-4)
    assert str(Path.cwd().parent.parent).encode() not in (folder / "model.onnx").read_bytes()
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()
    assert run_card(folder)


def test_a_published_model_in_int8_is_smaller_and_keeps_its_vectors(hub, cli):
    name = hub("sentence-transformers/all-MiniLM-L6-v2")
    assert "checked in ONNX Runtime" in cli("convert --to onnx --precision int8", name, "out").err
    texts = [*sentences(5), " ".join(sentences(60))]
    theirs = in_onnx_runtime("out", texts)[0]["sentence_embedding"]
    assert (lmkit.load(name).encode(texts, long_texts="cut") * theirs).sum(1).min() > 0.98
    assert Path("out/model.onnx").stat().st_size < 25e6


def test_an_export_that_runs_otherwise_is_not_written(classifier, cli, monkeypatch):
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession, "run", lambda *given: [x + 0.1 for x in run(*given)]
    )
    assert "the outputs are off by" in cli.fails("convert --to onnx", classifier, "out")
    assert not Path("out").exists()


def test_a_model_that_writes_is_refused(pretrained, cli):
    assert "it is for encoders" in cli.fails("convert --to onnx", pretrained("bart"), "out")
