"""The two models of a search: one embeds queries and documents, and one judges their pairs."""

from dataclasses import asdict
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.readers.records import Labelled
from lmkit.models.bundle import hash_tensors
from lmkit.options import Flags
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.pipeline.nearest import nearest
from lmkit.pipeline.search_index import Index
from lmkit.runtime.lazy_weights import values_of
from lmkit.tasks.base import Prediction, Task
from lmkit.tasks.finetuning.embedding import EmbeddingState

USUAL_HITS = 10
USUAL_DEPTH = 100
"""The hits that a reranker reads for a query."""

Hit = dict[str, Any]

_NOT_IN_IDENTITY = ("cuts_start", "bare_words")
"""The format of an index leaves these out of its model's digest."""
_RELEVANT = ("1", "label_1", "relevant", "true", "yes")


class Embedder:
    """A bi-encoder: it embeds queries and documents, each with its side's prompt."""

    def __init__(self, model: LoadedModel, settings: Flags) -> None:
        """`settings` are the user's options for embedding, with any prompt for each side."""
        self._model, self.settings = model, dict(settings)
        self._tasks: dict[str, Task] = {}
        for side in ("query", "document"):
            prompt = settings.get(
                f"{side}_prompt", EmbeddingState.of(model.bundle).side_prompt(side)
            )
            self._tasks[side] = model.predicting_task("embedding", {**settings, "prompt": prompt})
        self._similarity = self._tasks["query"].options.similarity

    def identity(self) -> str:
        """A digest of all that decides a document's vector: int8's rounding, but not a GPU's.

        It reads the weights, so it has to come before the model is first run.
        """
        bundle, is_int8 = self._model.bundle, self._model.placement.precision == "int8"
        asked, stored = asdict(self._tasks["document"].predict_options), bundle.metadata.task_state
        state = {name: x for name, x in stored.items() if name not in _NOT_IN_IDENTITY}
        settings = (asdict(bundle.config), state, asked, is_int8), bundle.tokenizer.fingerprint
        weights = map(values_of, bundle.model.state_dict(keep_vars=True).values())
        return hash_tensors(weights, repr(settings).encode())[:32]

    def vectors(self, texts: list[str], side: str) -> np.ndarray:
        """A row for each text. For cosines, they get length 1."""
        records = [Labelled((text.strip(),), None, "") for text in texts]
        found = self._model.predict_records(self._tasks[side], records)
        vectors = np.array([each["embedding"] for each in found], np.float32)
        if self._similarity == "cosine":
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors

    def hits(self, queries: list[str], index: Index, count: int) -> list[list[Hit]]:
        """The best documents for each query. A blank query has none."""
        vectors, device = self.vectors(queries, "query"), self._model.placement.device
        found = nearest(vectors, index.vectors, count, self._similarity, device, index.blank_rows)
        return [
            [
                {"index": row} | index.document(row) | {"score": score}
                for score, row in zip(scores.tolist(), rows.tolist(), strict=True)
                if query.strip()
            ]
            for query, scores, rows in zip(queries, *found, strict=True)
        ]


def relevant_label(model: LoadedModel, chosen: str | None, flag: str) -> str | None:
    """The one whose score ranks a cross-encoder's pairs. None for a model that gives one value."""
    labels, kind = model.bundle.metadata.labels, model.task.compares
    if kind == "value" and not labels:
        if chosen is not None:
            raise LmkitError(f"{flag} does not apply to {model.name}, which gives a value")
        return None
    if not (kind == "label" and labels):
        raise LmkitError(f"{model.name} is no cross-encoder: it was trained for {model.task.name}")
    usual = [name for name in labels if name.lower() in _RELEVANT and len(labels) == 2]
    if (label := chosen or next(iter(usual), None)) not in labels:
        raise LmkitError(f"set {flag} to the one that means relevant: {', '.join(labels[:20])}")
    return label


def relevance(found: list[Prediction], label: str | None) -> list[float]:
    return [each["value"] if label is None else each["scores"][label] for each in found]


class Reranker:
    """A cross-encoder, which reads a query together with each hit."""

    def __init__(self, model: LoadedModel, label: str | None) -> None:
        self._model, self._label = model, relevant_label(model, label, "--rerank-label")
        self._task = model.predicting_task(None, {})

    def reordered(self, query: str, hits: list[Hit]) -> list[Hit]:
        records = [Labelled((query.strip(), hit["text"]), None, "") for hit in hits]
        found = self._model.predict_records(self._task, records)
        scored = zip(hits, relevance(found, self._label), strict=True)
        return sorted((hit | {"score": x} for hit, x in scored), key=lambda hit: -hit["score"])
