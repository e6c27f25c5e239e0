"""The two models of a search: one embeds queries and documents, and one judges their pairs."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import numpy as np

from lmkit.data.index import Index
from lmkit.errors import LmkitError
from lmkit.inference.nearest import nearest
from lmkit.kernels.unread import values_of
from lmkit.loading.runner import Runner
from lmkit.options import UserOptions
from lmkit.readers.records import Labelled
from lmkit.tasks.embedding import side_prompt
from lmkit.tasks.roles import Predicting, Prediction

USUAL_HITS = 10
USUAL_DEPTH = 100
"""The hits that a reranker reads for a query."""

Hit = dict[str, Any]
Predict = Callable[[Predicting, list[Any]], list[Prediction]]
"""Runs a task's records through its model: at once, or in a server's queue."""

_LATER = ("cuts_start", "bare_words")
"""Settings that stored indexes were made without. Those have to go on matching their models."""
_RELEVANT = ("1", "label_1", "relevant", "true", "yes")


class Embedder:
    def __init__(self, runner: Runner, settings: Mapping[str, Any]) -> None:
        """`settings` are the user's options for embedding, with any prompt for each side."""
        self._runner, self.settings = runner, dict(settings)
        self._tasks: dict[str, Predicting] = {}
        for side in ("query", "document"):
            usual = side_prompt(runner.bundle, side)
            given = UserOptions({**settings, "prompt": settings.get(f"{side}_prompt", usual)})
            self._tasks[side] = runner.predicting_task("embedding", given)
        self._similarity = self._tasks["query"].options.similarity

    def identity(self) -> str:
        """Of all that decides a document's vector. A GPU's rounding is left aside, but not int8's.

        It reads the weights, so it has to come before the runner's engine is built.
        """
        bundle, is_int8 = self._runner.bundle, self._runner.placement.precision == "int8"
        asked = asdict(self._tasks["document"].asked)
        fitted = {name: x for name, x in bundle.trained_for.fitted.items() if name not in _LATER}
        settings = (asdict(bundle.config), fitted, asked, is_int8)
        digest = sha256(repr((settings, bundle.tokenizer.fingerprint)).encode())
        for weight in bundle.model.state_dict(keep_vars=True).values():
            digest.update(values_of(weight).detach().contiguous().numpy().data)
        return digest.hexdigest()[:32]

    def vectors(self, texts: list[str], side: str, predict: Predict) -> np.ndarray:
        """For cosines, they get length 1."""
        found = predict(self._tasks[side], [Labelled((text,), None, "") for text in texts])
        vectors = np.array([each["embedding"] for each in found], np.float32)
        if self._similarity == "cosine":
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors

    def hits(
        self, queries: list[str], index: Index, count: int, predict: Predict
    ) -> list[list[Hit]]:
        """A blank query has none."""
        vectors, device = self.vectors(queries, "query", predict), self._runner.placement.device
        found = nearest(vectors, index.vectors, count, self._similarity, device, index.blank_rows)
        return [
            [
                {"index": row} | index.document(row) | {"score": score}
                for score, row in zip(scores.tolist(), rows.tolist(), strict=True)
                if query.strip()
            ]
            for query, scores, rows in zip(queries, *found, strict=True)
        ]


def relevant_label(runner: Runner, chosen: str | None, flag: str) -> str | None:
    """The one whose score ranks a cross-encoder's pairs. None for a model that gives one value."""
    labels, kind = runner.bundle.trained_for.labels, runner.task.compares
    if kind == "value" and not labels:
        if chosen is not None:
            raise LmkitError(f"{flag} does not apply to {runner.name}, which gives a value")
        return None
    if not (kind == "label" and labels):
        raise LmkitError(
            f"{runner.name} is no cross-encoder: it was trained for {runner.task.name}"
        )
    usual = [name for name in labels if name.lower() in _RELEVANT and len(labels) == 2]
    if (label := chosen or next(iter(usual), None)) not in labels:
        raise LmkitError(f"set {flag} to the one that means relevant: {', '.join(labels[:20])}")
    return label


def relevance(found: list[Prediction], label: str | None) -> list[float]:
    return [each["value"] if label is None else each["scores"][label] for each in found]


class Reranker:
    def __init__(self, runner: Runner, label: str | None) -> None:
        self._label = relevant_label(runner, label, "--rerank-label")
        self._task = runner.predicting_task(None, UserOptions({}))

    def reordered(self, query: str, hits: list[Hit], predict: Predict) -> list[Hit]:
        found = predict(self._task, [Labelled((query, hit["text"]), None, "") for hit in hits])
        scored = zip(hits, relevance(found, self._label), strict=True)
        return sorted((hit | {"score": x} for hit, x in scored), key=lambda hit: -hit["score"])
