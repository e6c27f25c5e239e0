"""The two models of a search: one embeds queries and documents, and one judges their pairs."""

import hashlib
from dataclasses import asdict

import numpy as np

from lmkit.errors import LmkitError
from lmkit.loading.runner import Runner
from lmkit.options import UserOptions
from lmkit.readers.records import Labelled
from lmkit.tasks.roles import Predicting, Prediction

_RELEVANT = ("1", "label_1", "relevant", "true", "yes")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Embedder:
    def __init__(self, runner: Runner, given: UserOptions, prompts: dict[str, str | None]) -> None:
        """`prompts` has the user's for a `query` and for a `document`."""
        own, self._tasks = (
            runner.bundle.trained_for.fitted.get("prompts", {}),
            dict[str, Predicting](),
        )
        for side, names in _PROMPT_NAMES.items():
            usual = next((own[name] for name in names if name in own), None)
            prompt = usual if prompts[side] is None else prompts[side]
            self._tasks[side] = runner.predicting_task(
                "embedding", UserOptions(given.values | {"prompt": prompt})
            )
        self.similarity = self._tasks["query"].options.similarity
        self.identity = _digest(runner, self._tasks["document"])
        self._engine = runner.build_engine()

    def __call__(self, texts: list[str], side: str) -> np.ndarray:
        """For cosines, the vectors get length 1."""
        records = [Labelled((text,), None, "") for text in texts]
        found = self._tasks[side].predict_records(records, self._engine)
        vectors = np.array([each["embedding"] for each in found], np.float32)
        if self.similarity == "cosine":
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors


def _digest(runner: Runner, task: Predicting) -> str:
    """Of all that decides a document's vector. A GPU's rounding is left aside, but not int8's."""
    bundle, is_int8 = runner.bundle, runner.placement.precision == "int8"
    settings = (asdict(bundle.config), bundle.trained_for.fitted, asdict(task.asked), is_int8)
    digest = hashlib.sha256(repr((settings, bundle.tokenizer.fingerprint)).encode())
    for weight in bundle.model.state_dict().values():
        digest.update(weight.contiguous().numpy().data)
    return digest.hexdigest()[:32]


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
        self._task, self._engine = (
            runner.predicting_task(None, UserOptions({})),
            runner.build_engine(),
        )

    def __call__(self, pairs: list[tuple[str, str]]) -> list[float]:
        records = [Labelled(pair, None, "") for pair in pairs]
        return relevance(self._task.predict_records(records, self._engine), self._label)
