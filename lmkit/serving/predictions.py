"""`/v1/predict`, and the two routes that put its results in another's shape."""

import base64
import math
import secrets
from typing import Any

import numpy as np

from lmkit.io.readers.values import text_at
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.pipeline.retrieval import relevance, relevant_label
from lmkit.serving.limits import Refusal, require_within
from lmkit.serving.protocol import EmbeddingRequest, PredictRequest, RerankRequest
from lmkit.serving.served import ServedModel
from lmkit.serving.worker import Call
from lmkit.tasks.finetuning.reranking import is_reranker


def predict(body: PredictRequest, served: ServedModel, call: Call) -> dict[str, Any]:
    inputs = body.inputs if isinstance(body.inputs, list) else [body.inputs]
    require_within(len(inputs), served.limits.max_inputs, "inputs", "inputs")
    with served.for_call(call) as model:
        found = model.predict(inputs, **body.model_dump(exclude={"model", "inputs"}))
    return served.answer(call) | {"results": found}


def embed(body: EmbeddingRequest, served: ServedModel, call: Call) -> dict[str, Any]:
    texts = [body.input] if isinstance(body.input, str) else body.input
    require_within(len(texts), served.limits.max_inputs, "input", "inputs")
    options = body.model_dump(include={"pooling", "normalize", "prompt_name", "long_texts"})
    with served.for_call(call) as model:
        vectors = model.encode(texts, **options).astype("<f4")
    if body.dimensions:
        if body.dimensions > (width := vectors.shape[1]):
            raise Refusal(f"dimensions is more than the model's {width}", "dimensions")
        vectors = vectors[:, : body.dimensions]
        if model.predicting_task("embedding", options).options.normalize:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    as_text = body.encoding_format == "base64"
    shown = (
        [base64.b64encode(x.tobytes()).decode() for x in vectors] if as_text else vectors.tolist()
    )
    data = [{"object": "embedding", "index": n, "embedding": x} for n, x in enumerate(shown)]
    return served.answer(call) | {"object": "list", "data": data}


def rerank(body: RerankRequest, served: ServedModel, call: Call) -> dict[str, Any]:
    require_within(len(body.documents), served.limits.max_inputs, "documents", "inputs")
    served.limits.require_text_within(len(body.query) * len(body.documents))
    label = relevant_label(served.model, body.label, "--label")
    if body.max_chunks_per_doc not in (None, 1):
        problem = "lmkit gives a document one score; leave out max_chunks_per_doc, or set it to 1"
        raise Refusal(problem, "max_chunks_per_doc", code="unsupported_parameter")
    documents = [
        {"text": x} if isinstance(x, str) else x.model_dump(exclude_unset=True)
        for x in body.documents
    ]
    with served.for_call(call) as model:
        texts = _texts(documents, body, model)
        pairs = [(body.query, text) for text in texts]
        values = relevance(model.predict(pairs, long_texts=body.long_texts), label)
    are_logits = is_reranker(model.bundle)  # A model for regression has its labels' scale.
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
    return served.answer(call) | {"id": secrets.token_hex(12), "results": results}


def _texts(documents: list[dict[str, Any]], body: RerankRequest, model: LoadedModel) -> list[str]:
    fields = dict.fromkeys(body.rank_fields or ["text"])
    texts = [
        " ".join(text_at(each, field, f"document {number}") for field in fields)
        for number, each in enumerate(documents, 1)
    ]
    if not (most := body.max_tokens_per_doc):
        return texts
    model.engine.caller.admit_texts(len(texts), sum(map(len, texts)))
    encoded = model.bundle.tokenizer.encode_with_offsets(texts)
    return [
        text[: offsets[most - 1, 1]] if len(offsets) > most else text
        for text, (_, offsets) in zip(texts, encoded, strict=True)
    ]
