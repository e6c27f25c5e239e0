"""The two models of a search: one embeds queries and documents, and one judges their pairs."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from lmkit.errors import LmkitError
from lmkit.io.readers.records import Labelled
from lmkit.io.readers.retrieval import Text
from lmkit.models.bundle import hash_tensors
from lmkit.options import Flags
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.pipeline.nearest import nearest
from lmkit.pipeline.search_index import Index, Passage
from lmkit.runtime.lazy_weights import values_of
from lmkit.tasks.base import Prediction
from lmkit.tasks.finetuning.embedding import EmbeddingState
from lmkit.tokenization.long_texts import parts_that_fit, token_counts

USUAL_HITS = 10
USUAL_DEPTH = 100
"""The hits that a reranker reads for a query."""

_LONGEST_PASSAGE = 256
"""In tokens. One fact is lost in the vector of a much longer text."""
_NOT_IN_IDENTITY = ("cuts_start", "bare_words", "long_texts")
"""The format of an index leaves these out of its model's digest."""
_RELEVANT = ("1", "label_1", "relevant", "true", "yes")


class Hit(NamedTuple):
    """A document, by its best passage."""

    passage: Passage
    score: float

    def shown(self) -> dict[str, Any]:
        document, record, start, end = self.passage
        return {"index": document} | record | {"score": self.score, "start": start, "end": end}


class Embedder:
    """A bi-encoder: it embeds queries and documents, each with its side's prompt."""

    def __init__(self, model: LoadedModel, settings: Flags) -> None:
        """`settings` are the user's options for embedding, with any prompt for each side."""
        self._model, self.settings = model, dict(settings)
        self._tasks: dict[str, Any] = {}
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
        asked, state = (
            {name: x for name, x in values.items() if name not in _NOT_IN_IDENTITY}
            for values in (
                asdict(self._tasks["document"].predict_options),
                bundle.metadata.task_state,
            )
        )
        settings = (asdict(bundle.config), state, asked, is_int8), bundle.tokenizer.fingerprint
        weights = map(values_of, bundle.model.state_dict(keep_vars=True).values())
        return hash_tensors(weights, repr(settings).encode())[:32]

    def passages(self, documents: list[Text], first_number: int) -> Iterator[Passage]:
        """A document that fits the model is one passage."""
        tokenizer, room = self._model.bundle.tokenizer, self._tasks["document"].text_room()
        # A token stands for a character or more, as a rule, so short texts need no counting.
        is_cut = self.settings.get("long_texts") == "cut"
        doubtful = [
            x.text if not is_cut and len(x.text.encode()) >= room else "" for x in documents
        ]
        counted = zip(documents, token_counts(doubtful, tokenizer), strict=True)
        for number, ((text, name, is_file), count) in enumerate(counted, first_number):
            record, end = ({} if name is None else {"id": name}) | {"text": text}, 0
            size = min(room, _LONGEST_PASSAGE)
            for part in parts_that_fit(text, tokenizer, size) if count > room else [text]:
                start, end, own = (
                    end + len(part) - len(part.lstrip()),
                    end + len(part),
                    part.strip(),
                )
                yield Passage(
                    number, record | {"text": own} if is_file else record, start, start + len(own)
                )

    def vectors(self, texts: list[str], side: str) -> np.ndarray:
        """A row for each text. For cosines, they get length 1."""
        records = [Labelled((text.strip(),), None, "") for text in texts]
        found = self._model.predict_records(self._tasks[side], records)
        vectors = np.array([each["embedding"] for each in found], np.float32)
        if self._similarity == "cosine" and texts:
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors

    def scores(self, pairs: list[tuple[str, str]]) -> list[float]:
        """The similarity of each query and its document."""
        documents = {document: None for _, document in pairs}
        vectors = dict(zip(documents, self.vectors([*documents], "document"), strict=True))
        asked = self.vectors([query for query, _ in pairs], "query")
        similarity = self._tasks["query"].similarity
        return [similarity(u, vectors[x]) for u, (_, x) in zip(asked, pairs, strict=True)]

    def hits(self, queries: list[str], index: Index, count: int) -> list[list[Hit]]:
        """The best documents for each query. A blank query has none."""
        vectors, placement = self.vectors(queries, "query"), self._model.placement
        stored, rows = index.vectors_for(placement), (index.blank_rows, index.owners)
        found = nearest(vectors, stored, count, self._similarity, placement.device, *rows)
        return [
            [
                Hit(index.passage(row), score)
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
    """A cross-encoder, which reads a query together with each hit's best passage."""

    def __init__(
        self, model: LoadedModel, label: str | None, long_texts: str | None = None
    ) -> None:
        self._model, self._label = model, relevant_label(model, label, "--rerank-label")
        self._task = model.predicting_task(None, {"long_texts": long_texts})

    def scores(self, pairs: list[tuple[str, str]]) -> list[float]:
        records = [Labelled((query.strip(), document), None, "") for query, document in pairs]
        return relevance(self._model.predict_records(self._task, records), self._label)

    def reordered(self, query: str, hits: list[Hit]) -> list[Hit]:
        scored = zip(hits, self.scores([(query, hit.passage.text) for hit in hits]), strict=True)
        return sorted((Hit(hit.passage, x) for hit, x in scored), key=lambda hit: -hit.score)
