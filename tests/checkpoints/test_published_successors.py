"""Published models of the later families give their own library's results on real text."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

import lmkit

pytestmark = pytest.mark.hub
IN_MANY_SCRIPTS = ["Wie spät ist es?", "東京は晴れです。", "Привет,  мир! ", "नमस्ते दुनिया", "Hi 🙂"]


def peer_of(name, kind):
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def articles(real_data, count, words):
    lines = (real_data / "cnn_dm/test.source").read_text("utf-8").splitlines()
    return [" ".join(line.split()[:words]) for line in lines[:count]]


@pytest.mark.parametrize("tokens", [300, pytest.param(3000, marks=pytest.mark.slow)])
def test_modernbert_on_a_text_beyond_its_window(tokens, hub, real_data):
    peer, tokenizer = peer_of(name := hub("answerdotai/ModernBERT-base"), "")
    text = tokenizer.decode(
        tokenizer(" ".join(articles(real_data, 9, 600))).input_ids[1 : tokens - 1]
    )
    # In fp32 the reference's own rounding reaches 6e-4 at a few tokens of the long text.
    theirs = peer.double()(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy()
    ours = np.array(lmkit.load(name).predict(text, task="features")["features"])
    assert len(ours) == tokens
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    assert errors.mean() < 1e-5
    assert errors.max() < 1e-3


@pytest.mark.parametrize("count", [24, pytest.param(872, marks=pytest.mark.slow)])
def test_distilbert_on_sst2(count, hub, real_data):
    name = hub("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rows = (real_data / "glue/SST-2/dev.tsv").read_text("utf-8").splitlines()[1:]
    texts = [row.partition("\t")[0] for row in rows]
    ours = [each["scores"]["POSITIVE"] for each in lmkit.load(name).predict(texts[:count])]
    peer, tokenizer = peer_of(name, "ForSequenceClassification")
    theirs = peer(**tokenizer(texts[:count], padding=True, return_tensors="pt")).logits.softmax(1)
    np.testing.assert_allclose(ours, theirs[:, 1], atol=1e-4)


def test_distilbert_on_squad(hub, real_data):
    name = hub("distilbert/distilbert-base-cased-distilled-squad")
    (peer, tokenizer), model = peer_of(name, "ForQuestionAnswering"), lmkit.load(name)
    for article in json.loads((real_data / "squad/xquad.en.json").read_text("utf-8"))["data"][1:5]:
        paragraph = article["paragraphs"][0]
        pair = paragraph["qas"][0]["question"], paragraph["context"]
        given = tokenizer(*pair, return_tensors="pt")
        starts, ends = (each[0] for each in peer(given.input_ids).values())
        first, last = given.token_to_chars(starts.argmax()), given.token_to_chars(ends.argmax())
        ours = model.predict(pair)
        assert ours["answer"] == pair[1][first.start : last.end]
        assert ours["score"] == pytest.approx((starts.max() + ends.max()).item(), abs=1e-3)


@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_sentence_vectors(name, hub, real_data):
    name, texts = (
        hub(f"sentence-transformers/{name}"),
        IN_MANY_SCRIPTS + articles(real_data, 1, 400),
    )
    ours = [each["embedding"] for each in lmkit.load(name).predict(texts, long_texts="cut")]
    np.testing.assert_allclose(
        ours, SentenceTransformer(name).encode(texts, batch_size=1), atol=1e-4
    )


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_beam_search(name, hub, real_data):
    peer, tokenizer = peer_of(hub(name), "ForSeq2SeqLM")
    texts = [f"summarize: {text}" for text in articles(real_data, 2, 150)]
    texts += ["translate English to German: The house by the river is wonderful."]
    with torch.no_grad():
        given = tokenizer(texts, padding=True, return_tensors="pt")
        theirs = peer.generate(**given, num_beams=4, no_repeat_ngram_size=3, max_new_tokens=30)
    ours = lmkit.load(name).generate(texts, beam=4, no_repeat_ngram=3, max_len=30)
    assert ours == tokenizer.batch_decode(
        theirs, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
