"""`/v1/search`, over the indexes that `lmkit search` has made."""

from dataclasses import dataclass
from typing import Any

from lmkit.io.readers.values import text_at
from lmkit.pipeline.retrieval import USUAL_DEPTH, USUAL_HITS, Embedder, Reranker
from lmkit.pipeline.search_index import Index
from lmkit.serving.limits import Refusal, require_within
from lmkit.serving.protocol import SearchRequest
from lmkit.serving.served import ServedModel
from lmkit.serving.worker import Call


@dataclass(frozen=True)
class ServedIndex:
    """An index, with the model that made it."""

    index: Index
    embedder: ServedModel


def search(
    body: SearchRequest, served: ServedIndex, judge: ServedModel | None, call: Call
) -> dict[str, Any]:
    index, limits = served.index, served.embedder.limits
    for name in ("rerank_depth", "rerank_label"):
        if getattr(body, name) is not None and not judge:
            raise Refusal(f"{name} needs rerank_model", name)
    numbered = enumerate([body.query] if isinstance(body.query, str) else body.query, 1)
    queries = [text_at({"query": text}, "query", f"input {n}") for n, text in numbered]
    top_k = body.top_k or USUAL_HITS
    depth = max(top_k, body.rerank_depth or USUAL_DEPTH) if judge else top_k
    require_within(len(queries), limits.max_inputs, "query", "inputs")
    require_within(len(queries) * depth, limits.max_inputs * (1 if judge else 10), None, "hits")

    with served.embedder.for_call(call) as model:
        found = Embedder(model, index.settings).hits(queries, index, depth)
    if judge:
        with judge.for_call(call) as model:
            found = list(map(Reranker(model, body.rerank_label).reordered, queries, found))
    return served.embedder.answer(call) | {
        "results": [{"hits": [x.shown() for x in hits[:top_k]]} for hits in found]
    }
