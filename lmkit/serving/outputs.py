"""One output of a document as it grows, out of the outputs of the document's parts."""

from bisect import bisect_right
from dataclasses import replace

from lmkit.generation.config import GenerationConfig
from lmkit.generation.requests import EMPTY, Hypothesis
from lmkit.pipeline.generation import Document
from lmkit.tasks.generative import GenerativeTask


class GrowingOutput:
    """The parts' outputs of one rank. A part shows only once all those before it are whole."""

    def __init__(self, task: GenerativeTask, document: Document, rank: int) -> None:
        self._task, self._document, self._rank = task, document, rank
        self._done, self._text = EMPTY, ""
        self._token_ends, self._text_ends = [0], [0]
        """Where the tokens and the text of each finished part end."""

    def so_far(self) -> tuple[Hypothesis, str | None]:
        """Its certain tokens, and once it is whole the reason why it ended."""
        parts, requests = self._document.parts, self._document.requests
        while (number := len(self._token_ends) - 1) < len(parts):
            request, part = requests[number], parts[number]
            if not (outputs := request.outputs):
                # Line breaks within a sentence are placed by the length of its whole output.
                shows = request.steps and part.on_one_line == part.text
                return _end_to_end(self._done, request.settled() if shows else EMPTY), None
            # Greedy search has one output, however many choices are asked for.
            own = _without_end(outputs[min(self._rank, len(outputs) - 1)], request.config)
            self._done = _end_to_end(self._done, own)
            self._text += part.restored(self._text_of_part(number, own.tokens), self._text)
            self._token_ends.append(len(self._done.tokens))
            self._text_ends.append(len(self._text))
        return self._done, "length" if self._done.cut else "stop"

    def text_of(self, tokens: list[int]) -> str:
        """The text of its first tokens."""
        number = bisect_right(self._token_ends, len(tokens)) - 1
        earlier, rest = self._text[: self._text_ends[number]], tokens[self._token_ends[number] :]
        if not rest:
            return earlier
        begun = self._document.parts[number]._replace(text="", after="")
        return earlier + begun.restored(self._text_of_part(number, rest), earlier)

    def _text_of_part(self, number: int, tokens: list[int]) -> str:
        return self._task.text_of(self._document.requests[number].prompt, tokens) if tokens else ""


def _without_end(output: Hypothesis, config: GenerationConfig) -> Hypothesis:
    """`max_tokens` does not count the end token."""
    has_end = output.tokens and output.tokens[-1] in (*config.end_tokens, config.forced_token)
    return replace(output.start(len(output.tokens) - bool(has_end)), cut=output.cut)


def _end_to_end(first: Hypothesis, second: Hypothesis) -> Hypothesis:
    tokens, log_probs = first.tokens + second.tokens, first.log_probs + second.log_probs
    alternatives = first.alternatives + second.alternatives
    return Hypothesis(tokens, 0.0, first.cut or second.cut, log_probs, alternatives)
