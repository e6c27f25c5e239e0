"""Beam search on the host: one input's open beams, its finished hypotheses, and when to stop."""

import itertools
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.examples import Sequence
from lmkit.errors import not_numbers
from lmkit.generation.config import GenerationConfig
from lmkit.generation.logits_processors import NO_TOKEN
from lmkit.generation.queue import Job

_NEVER = -np.inf
_TICKETS = itertools.count(1)


@dataclass(frozen=True)
class Hypothesis:
    """An output of the search."""

    tokens: list[int]
    """Without the prompt; with the end token, if there is one."""
    score: float
    """The sum of natural logarithms, over the length to the power of the penalty."""
    cut: bool
    """It ran into the length limit."""
    log_probs: list[float]
    """For each token."""
    alternatives: tuple[dict[int, float], ...] = ()
    """For each token, the likeliest ones for its place, if the search asks for them."""

    def start(self, length: int) -> "Hypothesis":
        """Its first tokens, with no score."""
        return Hypothesis(
            self.tokens[:length], 0.0, False, self.log_probs[:length], self.alternatives[:length]
        )


EMPTY = Hypothesis([], 0.0, False, [])

Path = tuple[Any, ...]
"""A sum of log-probabilities, a token, its alternatives, and the path before it, or else None."""
_EMPTY_PATH: Path = (0.0, None, None, None)
_NO_TERMS = np.zeros(0, int)


class _Ending(NamedTuple):
    score: float
    path: Path
    cut: bool


class Request(Job):
    """The search for one input. `number` is its place among all, which seeds its sampling."""

    def __init__(
        self,
        prompt: Sequence,
        config: GenerationConfig,
        number: int,
        positions: int,
        prefix: tuple[int, ...] = (),
        terms: np.ndarray = _NO_TERMS,
    ) -> None:
        """The output starts with the `prefix`, and holds the `terms`, which are as in terms.py."""
        self.prompt, self.config, self._number, self.terms = prompt, config, number, terms
        self.size, self.limit = prompt.size, _most_steps(prompt, config, positions)
        self.entries_to_start = sum(len(x) for x in (prompt.ids, prompt.source) if x is not None)
        self.shortest = max(config.min_len, (config.min_total_len or 0) - len(prompt.continued_ids))
        self._opening = prefix if config.first_token is None else (config.first_token, *prefix)
        self.ticket = next(_TICKETS)
        self.turn = self.caller = 0
        """Its place in the scheduler's queue, and a number for all that were submitted with it."""
        self.outputs: list[Hypothesis] = []
        """Best first, once it is done."""
        self._ends = frozenset(config.end_tokens)
        self._settled = EMPTY
        self.restart()

    @property
    def input_ids(self) -> np.ndarray:
        """For the rules that look at the input."""
        return self.prompt.ids if self.prompt.source is None else self.prompt.source

    def forced_at(self, step: int) -> int:
        """The only token that a step may write, or NO_TOKEN."""
        if step == self.limit - 1 and (config := self.config).force_end:
            last = config.end_token if config.forced_token is None else config.forced_token
            if last is not None:
                return last
        return self._opening[step] if step < len(self._opening) else NO_TOKEN

    def restart(self) -> None:
        """It will take the same steps again."""
        self.steps = 0
        self._beams: list[Path] = [_EMPTY_PATH] * self.config.width
        self._endings: list[_Ending] = []
        self._in_the_running = self._beams
        """All that may yet be the best. It is replaced in one piece, for other threads to read."""
        if self.config.sampling:
            self.chance = np.random.default_rng([self.config.seed, self._number])

    def settled(self) -> Hypothesis:
        """The start that all its outputs share, as far as no later step can change it."""
        first, *others = self._in_the_running
        path, common = _hypothesis(0.0, first, False), 0
        for token, *rivals in zip(path.tokens, *(_unwound(x)[1] for x in others), strict=False):
            if any(rival != token for rival in rivals):
                break
            common += 1
        if common > len(self._settled.tokens):
            self._settled = path.start(common)
        return self._settled

    def advance(
        self,
        sums: list[float],
        parents: list[int],
        tokens: list[int],
        likeliest: list[list[int]],
        their_log_probs: list[list[float]],
        stops: list[bool],
    ) -> None:
        """Takes a step's candidates, and keeps the same beams as the device has."""
        config, beams, width = self.config, self._beams, self.config.width
        self.steps += 1
        at_limit = self.steps == self.limit
        following: list[Path] = []
        for rank, (total, parent, token) in enumerate(zip(sums, parents, tokens, strict=True)):
            if total != total:
                return self.fail(not_numbers())
            if total == _NEVER:
                continue
            if len(following) == width:  # Those that are left rank too low to go on, or to end.
                break
            # A lone beam competes with none, so the device need not know its sum.
            total += beams[0][0] if width == 1 else 0
            others = likeliest and dict(
                zip(likeliest[parent], their_log_probs[parent], strict=True)
            )
            # With a list in it, a path would be watched by the garbage collector, which is slow.
            path = total, token, others or None, beams[parent]
            ends = token in self._ends or bool(stops and stops[rank])
            if not (ends or at_limit):
                following.append(path)
            elif rank < width:  # An ending counts only among the best `width` candidates.
                self._record(path, self.steps, at_limit and (config.force_end or not ends))
        following.sort(key=itemgetter(0), reverse=True)
        if following and self._is_promising(following[0][0]):
            self._beams = following[:width]
            self._in_the_running = self._beams + [ending.path for ending in self._endings]
            return None
        if not self._endings:
            # The rules have banned every token, so the best beam ends where it stands.
            self._record(beams[0], self.steps - 1, True)
        self.outputs = [_hypothesis(*ending) for ending in self._endings[: config.nbest]]
        self.is_done = True
        # A long document has many requests, whose paths would fill the memory.
        self._beams, self._endings, self._in_the_running = [], [], [_EMPTY_PATH]
        return None

    def _record(self, path: Path, length: int, cut: bool) -> None:
        config, endings = self.config, self._endings
        if config.rules != "fairseq" or len(endings) < config.width:
            endings = [*endings, _Ending(path[0] / max(length, 1) ** config.lenpen, path, cut)]
            self._endings = sorted(endings, key=itemgetter(0), reverse=True)[: config.width]

    def _is_promising(self, best: float) -> bool:
        """`best` is the highest sum among the open beams."""
        config = self.config
        if len(self._endings) < config.width:
            return True
        if config.width == 1 or config.stop_when == "enough":
            return False
        length = self.limit if config.stop_when == "hopeless" and config.lenpen > 0 else self.steps
        return best / float(length) ** config.lenpen > self._endings[-1].score


def _most_steps(prompt: Sequence, config: GenerationConfig, positions: int) -> int:
    room = positions - len(prompt.ids) + (config.query_token is None)
    longest = int(config.max_len_a * prompt.size) + (config.max_len or positions)
    steps = min(room, longest + config.force_end)
    if config.max_total_len:
        steps = min(steps, max(config.max_total_len - prompt.size, config.min_len + 1))
    return max(steps, 1)


def _unwound(path: Path) -> tuple[list[float], list[int], list[Any]]:
    sums, tokens, alternatives = [], [], []
    while path[-1]:
        total, token, others, path = path
        sums.append(total)
        tokens.append(token)
        alternatives.append(others)
    return sums[::-1], tokens[::-1], alternatives[::-1]


def _hypothesis(score: float, path: Path, cut: bool) -> Hypothesis:
    sums, tokens, alternatives = _unwound(path)
    log_probs = np.diff([0, *sums]).tolist()
    return Hypothesis(tokens, score, cut, log_probs, tuple(filter(None, alternatives)))
