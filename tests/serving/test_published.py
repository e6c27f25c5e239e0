"""Published models answer over HTTP as they do in their own libraries."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.serving.server import serving

pytestmark = [pytest.mark.hub, pytest.mark.xdist_group("serving-published")]
NAMES = {
    "gpt": "distilbert/distilgpt2",
    "vectors": "sentence-transformers/all-MiniLM-L6-v2",
    "ranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
TEXTS = ["Owls hunt at night.", "The harbour froze in May.", "Barn owls eat voles and mice."]


@pytest.fixture(scope="module")
def published(hub):
    with serving({name: hub(model) for name, model in NAMES.items()}) as running:
        yield running


def test_log_probabilities_are_those_of_transformers(published):
    tokenizer = AutoTokenizer.from_pretrained(NAMES["gpt"])
    model, ids = AutoModelForCausalLM.from_pretrained(NAMES["gpt"]), tokenizer(TEXTS[0]).input_ids
    (choice,) = published.openai.completions.create(
        model="gpt", prompt=TEXTS[0], max_tokens=6, logprobs=3
    ).choices
    found = choice.logprobs

    def name_of(token):
        """A part of a character has no text, and goes by its name in the vocabulary."""
        return tokenizer.decode(token).replace("\ufffd", tokenizer.convert_ids_to_tokens(token))

    for token, log_prob, likeliest in zip(
        found.tokens, found.token_logprobs, found.top_logprobs, strict=True
    ):
        values, best = model(torch.tensor([ids])).logits[0, -1].detach().log_softmax(0).topk(3)
        expected = dict(zip(map(name_of, best.tolist()), values.tolist(), strict=True))
        assert likeliest == pytest.approx(expected, abs=1e-3)
        assert (token, log_prob) == next(iter(likeliest.items()))
        ids.append(int(best[0]))
    assert found.text_offset == [len("".join(found.tokens[:n])) for n in range(6)]


def test_a_stream_never_splits_a_character(published):
    fields = {"model": "gpt", "prompt": "日本語😀 " * 6, "max_tokens": 18}
    pieces = [x.choices[0].text for x in published.openai.completions.create(**fields, stream=True)]
    assert "".join(pieces) == published("completions", **fields)["choices"][0]["text"]
    assert "語😀" in "".join(pieces)
    assert "\ufffd" not in "".join(pieces[:-1])


def test_vectors_and_ranks_are_those_of_sentence_transformers(published):
    found = published.openai.embeddings.create(model="vectors", input=TEXTS).data
    for ours, theirs in zip(
        found, SentenceTransformer(NAMES["vectors"]).encode(TEXTS), strict=True
    ):
        assert ours.embedding == pytest.approx(theirs, abs=1e-5)
    query, peer = "What do owls eat?", CrossEncoder(NAMES["ranker"])
    for raw, activation in ((False, torch.nn.Sigmoid()), (True, torch.nn.Identity())):
        expected = peer.rank(query, TEXTS, activation_fn=activation)
        ours = published("rerank", model="ranker", query=query, documents=TEXTS, raw_scores=raw)
        assert [(x["index"], x["relevance_score"]) for x in ours["results"]] == [
            (x["corpus_id"], pytest.approx(x["score"], abs=1e-4)) for x in expected
        ]
