"""From inputs to generated texts: split them, tokenise them, queue them, and join the outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat, zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lmkit.data import examples
from lmkit.engine.engine import Engine
from lmkit.generation.config import GenerationConfig
from lmkit.generation.requests import EMPTY, Hypothesis, Request
from lmkit.pipeline.constraints import Glossary, config_for_terms
from lmkit.progress import log
from lmkit.tasks.common.prompts import prompt_length, prompted
from lmkit.tasks.generative import GenerativeTask
from lmkit.text.layout import Part, joined_outputs, sentences_of
from lmkit.tokenization.long_texts import parts_that_fit

_ENDLESS_SENTENCE_PART = 100
"""Tokens. A translation model leaves words out of far longer inputs."""
_PARTS_AT_ONCE = 4096


class Output(NamedTuple):
    """A generated text, with its tokens and scores."""

    text: str
    hypothesis: Hypothesis


@dataclass
class Document:
    """One input, in the parts that each get a request."""

    long_texts: str
    prefix: str
    parts: list[Part]
    ids: list[np.ndarray] = field(default_factory=list)
    """Each part's, after the prefix."""
    requests: list[Request] = field(default_factory=list)
    was_cut: bool = False


class Generation:
    """Some inputs on their way to texts.

    `run` waits for all of them. The server and `generate`, which stream, queue the `requests`.
    """

    def __init__(
        self,
        task: GenerativeTask,
        engine: Engine,
        inputs: list[Any],
        config: GenerationConfig,
        first_number: int = 0,
        starts: Sequence[str] = (),
    ) -> None:
        """`starts` begin the outputs. `first_number` is the first input's place, which seeds it."""
        self._task, self._engine, self._tokenizer = task, engine, task.tokenizer.for_sources
        self._glossary = Glossary(config.glossary, task.tokenizer)
        self._config = replace(config, glossary=())
        self.documents = list(map(self._document, inputs))
        engine.caller.admit_tokens(sum(len(each.parts) for each in self.documents))
        self._tokenise([each for each in self.documents if not each.ids])
        engine.caller.admit_tokens(
            sum(len(ids) for x in self.documents for ids in x.ids if x.long_texts != "cut")
        )
        for document in self.documents:
            self._fit(document)
        parts = [ids for document in self.documents for ids in document.ids]
        prompts = zip(*task.prompts(parts, config), strict=True)
        pairs = zip(self.documents, starts or repeat(""), strict=False)
        for number, (document, start) in enumerate(pairs, first_number):
            own, are_cut = zip(*islice(prompts, len(document.ids)), strict=True)
            document.requests, document.was_cut = (
                self._requests(document, own, number, start),
                any(are_cut),
            )
        self.cuts = Counter(inputs=sum(each.was_cut for each in self.documents))
        """What `report_cuts` tells the user: first of all, how many inputs were too long."""

    @property
    def requests(self) -> list[Request]:
        return [request for document in self.documents for request in document.requests]

    def run(self) -> list[list[Output]]:
        """Each input's outputs, the best first."""
        return self.outputs(self._engine.generate(self.requests))

    def outputs(self, hypotheses: list[list[Hypothesis]]) -> list[list[Output]]:
        """From each request's hypotheses to each input's texts."""
        answers = iter(hypotheses)
        found = [list(islice(answers, len(each.requests))) for each in self.documents]
        outputs = list(map(self._joined, self.documents, found))
        self.cuts["with_terms"] = sum(bool(request.config.term_length) for request in self.requests)
        self.cuts["unknown"] = sum(map(self._has_unknown_token, self.documents, found))
        self.cuts["outputs"] = sum(first.hypothesis.cut for first, *_ in outputs)
        return outputs

    def _has_unknown_token(self, document: Document, found: list[list[Hypothesis]]) -> bool:
        read, written = (x.ids.get("unk") for x in (self._tokenizer, self._task.tokenizer))
        outputs = (best.tokens for best, *_ in found)
        # GPT-2 has no such token, and gives the role to its end token.
        is_real = written is not None and written not in self._config.end_tokens
        return is_real and (
            any(read in x for x in document.ids) or any(written in x for x in outputs)
        )

    def _document(self, given: Any) -> Document:
        task, config = self._task, self._config
        if not isinstance(given, str):
            prefix, _ = task.prefix_of("", config.source_prefix)
            # Terms are found in the text, which is then tokenised again.
            text = self._tokenizer.decode(given) if self._glossary else ""
            ids = [] if text else prompted([np.array(given, np.int64)], prefix, self._tokenizer)
            return Document(
                "cut" if config.long_texts == "cut" else "whole", prefix, [Part(text)], ids
            )
        prefix, text = task.prefix_of(given, config.source_prefix)
        if (long_texts := long_texts_for(given, task, config)) == "sentences":
            return Document(long_texts, prefix, sentences_of(text))
        # Training strips a source, so inference does too. A prompt's spaces are part of it.
        return Document(long_texts, prefix, [Part(text if task.continues else text.strip())])

    def _tokenise(self, documents: list[Document]) -> None:
        parts = ((document, part) for document in documents for part in document.parts)
        while batch := list(islice(parts, _PARTS_AT_ONCE)):
            texts = [self._source(document.prefix, part) for document, part in batch]
            self._tokenizer.warn_of_special_tokens(texts)
            for (document, _), ids in zip(batch, self._task.encode_inputs(texts), strict=True):
                document.ids.append(ids)

    def _source(self, prefix: str, part: Part) -> str:
        is_empty = not (part.text or self._task.continues)
        return "" if is_empty else prefix + self._glossary.inlined(part.on_one_line)

    def _fit(self, document: Document) -> None:
        """Divides each part that is too long, or else condenses it."""
        if document.long_texts == "cut":
            return
        room = (
            self._task.whole_room() if document.long_texts == "whole" else self._task.source_room()
        )
        while (longest := max(map(len, document.ids))) > room:
            if document.long_texts == "whole":
                document.parts = [Part(self._condensed(document, room))]
            else:
                size = (
                    room if document.long_texts == "windows" else min(room, _ENDLESS_SENTENCE_PART)
                )
                sized = zip(document.parts, document.ids, strict=True)
                smaller = (
                    self._divided(x, document.prefix, size) if len(ids) > room else [x]
                    for x, ids in sized
                )
                document.parts = list(chain.from_iterable(smaller))
            document.ids = []
            self._tokenise([document])
            if max(map(len, document.ids)) >= longest:
                break

    def _divided(self, part: Part, prefix: str, room: int) -> list[Part]:
        room = max(room - prompt_length(prefix, self._tokenizer), room // 2)
        texts = parts_that_fit(part.text, self._tokenizer, room)
        if part.before is None:
            return [Part(" ".join(text.split()), " " * bool(n)) for n, text in enumerate(texts)]
        first, *others = [Part(x.strip(), x[: len(x) - len(x.lstrip())]) for x in texts]
        *others, last = first._replace(before=part.before), *others
        return [*others, last._replace(after=part.after)]

    def _condensed(self, document: Document, room: int) -> str:
        """The outputs for its stretches, as one shorter text."""
        config, (part,) = self._config, document.parts
        text = part.text or self._tokenizer.decode(document.ids[0]).removeprefix(document.prefix)
        stretches = [each.text for each in self._divided(Part(text), document.prefix, room)]
        longest = min(config.max_len or room, max(room // 4, 1))
        lengths: dict[str, Any] = {
            "max_len": longest,
            "max_len_a": 0.0,
            "min_len": min(config.min_len, longest),
        }
        way = replace(config, nbest=1, long_texts="whole", source_prefix=document.prefix, **lengths)
        if len(stretches) < 2:
            return text
        found = Generation(self._task, self._engine, stretches, way).run()
        return " ".join(best.text.strip() for best, *_ in found)

    def _requests(
        self, document: Document, prompts: Sequence[examples.Sequence], number: int, start: str
    ) -> list[Request]:
        positions = min(model.config.positions for model in self._engine.models)
        requests, starts = [], self._starts(document, start)
        for part, ids, prompt, own in zip_longest(document.parts, document.ids, prompts, starts):
            config, terms = self._config, {}
            if asked := self._glossary.asked_by(part.on_one_line):
                opener = prompt.ids[-1] if config.first_token is None else config.first_token
                table = self._glossary.tokens(asked, opener)
                config = config_for_terms(config, table.shape[2])
                terms = {"terms": table.flatten()}
            requests.append(
                request := Request(prompt, config, number, positions, own or (), **terms)
            )
            # Nothing can be said of an empty source. An empty prompt asks for any text at all.
            if not len(prompt.ids if self._task.continues else ids):
                request.outputs, request.is_done = [EMPTY], True
        return requests

    def _starts(self, document: Document, start: str) -> list[tuple[int, ...]]:
        """The tokens that each part's output opens with. Sentences go with sentences, in turn."""
        if not start.strip():
            return []
        texts = [start.rstrip() if self._task.continues else start.strip()]
        if document.long_texts == "sentences":
            each, last = [x.on_one_line for x in sentences_of(start)], len(document.parts) - 1
            texts = [*each[:last], " ".join(each[last:])]
        return list(map(tuple, self._task.tokenizer.encode(texts)))

    def _joined(self, document: Document, found: list[list[Hypothesis]]) -> list[Output]:
        """Each output joins the parts' outputs of its own rank, and has their mean score."""
        outputs = []
        for rank in range(max(map(len, found))):
            own = [each[min(rank, len(each) - 1)] for each in found]
            texts = [
                self._task.text_of(request.prompt, each.tokens) if each.tokens else ""
                for request, each in zip(document.requests, own, strict=True)
            ]
            whole = replace(EMPTY, score=fmean(x.score for x in own), cut=any(x.cut for x in own))
            outputs.append(
                Output(joined_outputs(document.parts, texts), whole if own[1:] else own[0])
            )
        return outputs


def long_texts_for(text: str, task: GenerativeTask, config: GenerationConfig) -> str:
    """How this input is read. T5 is told what to do by each input's prefix."""
    is_translation = task.translates(config.source_prefix or text)
    return config.long_texts or ("sentences" if is_translation else "whole")


def report_cuts(cuts: Counter[str], total: int) -> None:
    if count := cuts["inputs"]:
        log.warning(f"{count:,} of {total:,} inputs were too long for the model, and were cut")
    if count := cuts["unknown"]:
        log.warning(
            f"{count:,} of {total:,} texts lost characters that the tokenizer lacks, from the "
            "input or the output; only another model can handle those"
        )
    if count := cuts["outputs"]:
        log.warning(f"{count:,} of {total:,} outputs reached the length limit (--max-len)")
