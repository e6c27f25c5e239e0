"""`/v1/predict`, and the two routes that put its results in another's shape."""

import base64
import math
import secrets
from typing import Any

import numpy as np

from lmkit.loading.passed_inputs import read_inputs
from lmkit.loading.retrieval import relevance, relevant_label
from lmkit.readers.values import text_at
from lmkit.serving.limits import Refusal, require_within
from lmkit.serving.protocol import EmbeddingRequest, PredictRequest, RerankRequest
from lmkit.serving.served import ServedModel
from lmkit.serving.worker import Call


def predict(body: PredictRequest, model: ServedModel, call: Call) -> dict[str, Any]:
    inputs = body.inputs if isinstance(body.inputs, list) else [body.inputs]
    require_within(len(inputs), model.limits.max_inputs, "inputs", "inputs")
    options = body.model_dump(exclude={"model", "inputs", "task"})
    task, records = read_inputs(model.runner, inputs, body.task, options)
    # An input in SQuAD's layout holds many.
    require_within(len(records), model.limits.max_inputs, "inputs", "inputs")
    found, tokens = model.predict(call, task, records)
    return model.answer(tokens) | {"results": found}


def embed(body: EmbeddingRequest, model: ServedModel, call: Call) -> dict[str, Any]:
    texts = [body.input] if isinstance(body.input, str) else body.input
    require_within(len(texts), model.limits.max_inputs, "input", "inputs")
    options = body.model_dump(include={"pooling", "normalize", "prompt_name"})
    task, records = read_inputs(model.runner, texts, "embedding", options)
    found, tokens = model.predict(call, task, records)
    vectors = np.array([each["embedding"] for each in found], "<f4")
    if body.dimensions:
        if body.dimensions > (width := vectors.shape[1]):
            raise Refusal(f"dimensions is more than the model's {width}", "dimensions")
        vectors = vectors[:, : body.dimensions]
        if task.options.normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    as_text = body.encoding_format == "base64"
    shown = (
        [base64.b64encode(x.tobytes()).decode() for x in vectors] if as_text else vectors.tolist()
    )
    data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(shown)]
    return model.answer(tokens) | {"object": "list", "data": data}


def rerank(body: RerankRequest, model: ServedModel, call: Call) -> dict[str, Any]:
    require_within(len(body.documents), model.limits.max_inputs, "documents", "inputs")
    model.limits.require_text_within(len(body.query) * len(body.documents))
    label = relevant_label(model.runner, body.label, "--label")
    if body.max_chunks_per_doc not in (None, 1):
        problem = (
            "lmkit reads a document in one piece; leave out max_chunks_per_doc, or set it to 1"
        )
        raise Refusal(problem, "max_chunks_per_doc", code="unsupported_parameter")
    documents = [
        {"text": x} if isinstance(x, str) else x.model_dump(exclude_unset=True)
        for x in body.documents
    ]
    texts = _texts(documents, body, model)
    task, records = read_inputs(model.runner, [(body.query, text) for text in texts], None, {})
    found, tokens = model.predict(call, task, records)
    values = relevance(found, label)
    # A model that lmkit tuned gives values on its labels' scale. A published one gives logits.
    are_logits = label is None and "mean" not in model.runner.bundle.trained_for.fitted
    scores = (
        [0.5 + 0.5 * math.tanh(x / 2) for x in values]
        if are_logits and not body.raw_scores
        else values
    )
    results = [
        {"index": n, "relevance_score": scores[n]}
        | ({"document": documents[n]} if body.return_documents else {})
        for n in sorted(range(len(texts)), key=lambda n: -values[n])[: body.top_n]
    ]
    return model.answer(tokens) | {"id": secrets.token_hex(12), "results": results}


def _texts(documents: list[dict[str, Any]], body: RerankRequest, model: ServedModel) -> list[str]:
    fields = dict.fromkeys(body.rank_fields or ["text"])
    texts = [
        " ".join(text_at(each, field, f"document {number}") for field in fields)
        for number, each in enumerate(documents, 1)
    ]
    if not (most := body.max_tokens_per_doc):
        return texts
    with model.tokenising(sum(map(len, texts))):
        encoded = model.runner.bundle.tokenizer.encode_with_offsets(texts)
    return [
        text[: offsets[most - 1, 1]] if len(offsets) > most else text
        for text, (_, offsets) in zip(texts, encoded, strict=True)
    ]
