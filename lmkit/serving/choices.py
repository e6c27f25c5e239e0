"""One output as a client gets it: cut at a stop text, and handed out as it becomes certain."""

import math
from bisect import bisect_left, bisect_right
from typing import Any

from lmkit.generation.requests import Hypothesis
from lmkit.pipeline.generation import Document
from lmkit.serving.limits import Refusal
from lmkit.serving.outputs import GrowingOutput
from lmkit.tasks.generative import GenerativeTask

_HALF_A_CHARACTER = "\ufffd"


class StreamedChoice:
    """One choice of a completion, and how much of it the client has been sent."""

    def __init__(
        self,
        index: int,
        task: GenerativeTask,
        document: Document,
        rank: int,
        stops: list[str],
        with_logprobs: bool,
        echo: str,
    ) -> None:
        self._index, self._task, self._prompt = index, task, document.requests[0].prompt
        self._output = GrowingOutput(task, document, rank)
        self._stops, self._with_logprobs, self._echo = stops, with_logprobs, echo
        self._tokens: list[int] = []
        self._text, self._edges = "", [0]
        """Where each token's text starts, and where the last one's ends."""
        self._characters_given = self.tokens_given = 0
        self.is_finished = False
        self.echoed_logprobs: dict[str, list[Any]] = {}
        """Those of the prompt, which come with the first news."""
        self._start = len(echo)

    def news(self) -> dict[str, Any] | None:
        """What the client has yet to get."""
        output, ending = self._output.so_far()
        if self.is_finished or not (ending or output.tokens[len(self._tokens) :]):
            return None
        self._read(output.tokens, ending is not None)
        text, edges, count = self._text, self._edges, len(output.tokens)
        if (stop := self._first_stop()) is not None:
            ending, end, count = "stop", stop, bisect_left(edges, stop)
        elif ending:
            end = len(text)
        else:
            # Whole tokens only, so that a chunk's log-probabilities are those of its text.
            count = bisect_left(edges, end := edges[bisect_right(edges, self._certain_end()) - 1])
        if not ending and end <= self._characters_given:
            return None
        news = {
            "index": self._index,
            "text": self._echo + text[self._characters_given : end],
            "finish_reason": ending,
            "logprobs": self._logprobs(output, count, end) if self._with_logprobs else None,
        }
        self._characters_given, self.tokens_given, self._echo = end, count, ""
        self.is_finished, self.echoed_logprobs = ending is not None, {}
        return news

    def _read(self, tokens: list[int], is_whole: bool) -> None:
        """Decodes each prefix: tokenizers' `DecodeStream` raises on bytes that are not UTF-8."""
        if tokens[: len(self._tokens)] != self._tokens:
            problem = "the output had to start again for lack of memory, and a tie fell otherwise"
            raise Refusal(problem, status=503)
        needs_edges = self._stops or self._with_logprobs or not is_whole
        for count in range(len(self._edges), len(tokens) + 1) if needs_edges else ():
            text = self._output.text_of(tokens[:count]).rstrip(_HALF_A_CHARACTER)
            self._text = max(self._text, text, key=len)
            self._edges.append(len(self._text))
        if is_whole:
            self._text = self._output.text_of(tokens)
            self._edges[-1] = len(self._text)
        self._tokens = tokens

    def _first_stop(self) -> int | None:
        """The start of the one that ends first, since a stream cannot know of any later one."""
        found = [(self._text.find(stop), len(stop)) for stop in self._stops if stop in self._text]
        return min((start + size, start) for start, size in found)[1] if found else None

    def _certain_end(self) -> int:
        """What follows it may yet grow into a stop text."""
        starts = range(self._characters_given, len(text := self._text))
        return next(
            (n for n in starts if any(stop.startswith(text[n:]) for stop in self._stops)), len(text)
        )

    def _logprobs(self, output: Hypothesis, count: int, end: int) -> dict[str, list[Any]]:
        places = range(self.tokens_given, count)
        texts = [self._text[self._edges[n] : min(self._edges[n + 1], end)] for n in places]
        own: dict[str, list[Any]] = {
            "tokens": texts,
            "token_logprobs": [output.log_probs[n] for n in places],
            "top_logprobs": [
                self._likeliest(output, n, text) for n, text in zip(places, texts, strict=True)
            ],
            "text_offset": [self._start + self._edges[n] for n in places],
        }
        return {name: self.echoed_logprobs.get(name, []) + each for name, each in own.items()}

    def _likeliest(self, output: Hypothesis, place: int, own_text: str) -> dict[str, float]:
        """The chosen token is always among them."""
        found, task = {own_text: output.log_probs[place]}, self._task
        before = output.tokens[place - 1] if place else self._prompt.ids[-1]
        for token, log_prob in output.alternatives[place].items() if output.alternatives else ():
            if token != output.tokens[place] and log_prob > -math.inf:
                text = task.tokenizer.decode_after(before, [token])
                is_unclear = not text or text in found or _HALF_A_CHARACTER in text
                found.setdefault(
                    task.tokenizer.pieces([token])[0] if is_unclear else text, log_prob
                )
        return dict(sorted(found.items(), key=lambda item: -item[1]))
