"""`/v1/predict`, `/v1/embeddings`, `/v1/rerank`, and the routes that describe the server."""

import math
import shlex
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest

import lmkit
from lmkit.serving import protocol
from tests.release.pages import MANUALS, blocks, examples_to_run
from tests.serving.server import approximately, serving
from tests.support import sentences

pytestmark = pytest.mark.xdist_group("serving")
TEXTS = sentences(5)
ASKED_OFTEN = {"context": "a b " * 2000, "qas": [{"id": n, "question": "a"} for n in range(2000)]}
PAIRS = [{"text1": "The cat.", "text2": text[:12]} for text in TEXTS]


@pytest.mark.parametrize("form", [openai.omit, "float"])
def test_embeddings_in_base64_and_as_floats(server, models, form):
    model = lmkit.load(models["classifier"])
    expected = np.array([each["embedding"] for each in model.predict(TEXTS, task="embedding")])
    answer = server.openai.embeddings.create(model="classifier", input=TEXTS, encoding_format=form)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-5)
    features = model.predict(TEXTS, task="features")
    assert answer.usage.prompt_tokens == sum(len(each["tokens"]) for each in features)
    (short,) = server.openai.embeddings.create(
        model="classifier",
        input=TEXTS[0],
        dimensions=4,
        encoding_format=form,
        extra_body={"normalize": True},
    ).data
    assert short.embedding == pytest.approx(
        expected[0, :4] / math.hypot(*expected[0, :4]), abs=1e-5
    )


def test_rerank_orders_by_the_models_value(server):
    values = [x["value"] for x in server("predict", model="regression", inputs=PAIRS)["results"]]
    documents = [{"text": PAIRS[0]["text2"]}, *(each["text2"] for each in PAIRS[1:])]
    answer = server(
        "rerank",
        model="regression",
        query="The cat.",
        documents=documents,
        top_n=3,
        max_tokens_per_doc=None,
        return_documents=True,
    )
    best = sorted(range(5), key=lambda n: -values[n])[:3]
    expected = [
        {"index": n, "relevance_score": values[n], "document": {"text": PAIRS[n]["text2"]}}
        for n in best
    ]
    assert answer["results"] == approximately(expected)


def test_a_text_that_is_cut_is_reported_to_its_own_client(server):
    fields = {"model": "classifier", "input": ["The cat. " * 200, "A dog."]}
    assert "warnings" not in server("embeddings", **fields)
    (warning,) = server("embeddings", **fields, long_texts="cut")["warnings"]
    assert warning.startswith("1 of 2 texts are cut to fit in 96 tokens")
    assert "warnings" not in server("embeddings", model="classifier", input="A dog.")


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("predict", {"inputs": ["a"]}, "set model to one of: gpt, bart"),
        ("predict", {"model": "classifier", "inputs": ["a"], "nbest": 2}, "nbest does not apply"),
        (
            "predict",
            {"model": "classifier", "inputs": ["a"], "output": "x"},
            "output does not apply",
        ),
        ("predict", {"model": "classifier", "inputs": [["a", "b"]]}, "reads 1 text"),
        ("predict", {"model": "gpt", "inputs": ["a"]}, "gpt was trained for causal-lm"),
        ("predict", {"model": "bert", "inputs": ["a"], "task": "fill"}, "fill-mask"),
        ("embeddings", {"model": "bert", "input": [[5, 6]]}, "not token ids"),
        ("embeddings", {"model": "bert", "input": "a", "dimensions": 9}, "the model's 8"),
        ("embeddings", {"model": "bert", "input": "a \ud800"}, "input"),
        ("rerank", {"model": "gpt", "query": "a", "documents": ["b"]}, "no cross-encoder"),
        (
            "rerank",
            {"model": "regression", "query": "a", "documents": ["b"], "rank_fields": []},
            "rank_fields",
        ),
        (
            "predict",
            {"model": "answers", "inputs": {"data": [{"paragraphs": [ASKED_OFTEN]}]}},
            "each use",
        ),
        ("completions", {"model": "classifier", "prompt": "a"}, "cannot generate"),
    ],
)
def test_refusals(server, route, body, said):
    assert said in server.refusal(route, **body)["message"]


def test_only_a_served_model_can_be_named(server, models):
    assert [each.id for each in server.openai.models.list()] == list(models)
    assert server.openai.models.retrieve("tagger").task == "tagging"
    with pytest.raises(openai.NotFoundError) as refusal:
        server.openai.embeddings.create(model=str(models["bert"]), input="a")
    assert refusal.value.code == "model_not_found"


def test_the_description_covers_every_route_and_its_answers(server):
    assert server.ask("/docs")[0] == 200
    paths = server.ask("/openapi.json")[1]["paths"]
    asked = {
        "completions": (protocol.Completion, {"model": "gpt", "prompt": "a", "logprobs": 1}),
        "embeddings": (protocol.Embeddings, {"model": "gpt", "input": "a"}),
        "rerank": (protocol.Ranking, {"model": "regression", "query": "a", "documents": ["b"]}),
        "predict": (protocol.Predictions, {"model": "classifier", "inputs": "a"}),
    }
    for route, (shape, body) in asked.items():
        assert shape.__name__ in str(paths[f"/v1/{route}"]["post"]["responses"]["200"])
        shape.model_validate(server(route, **body), extra="forbid")


@pytest.mark.parametrize(
    ("manual", "name"),
    examples_to_run(["serving.md"], lambda x: blocks(x, "python") + blocks(x, "sh")),
)
def test_the_manuals_examples(manual, name, models):
    page = MANUALS[manual][name]
    ((example,), (_, curl, *_)) = blocks(page, "python"), blocks(page, "sh")
    with serving({"news": models["bart"], "topics": models["classifier"]}) as server:
        exec(example.replace("8080", str(server.port)), names := {})
        assert len(names["vector"]) == 48
        _, address, _, header, _, body = shlex.split(curl.replace("\\\n", ""))
        status, answer = server.ask(urlsplit(address).path, body, dict([header.split(": ")]))
        assert (status, len(answer["results"])) == (200, 1)
