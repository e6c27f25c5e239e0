"""Finds stop strings in tokens, on the device, with an automaton that reads a token at a time."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lmkit.runtime.devices import constant
from lmkit.tokenization.tokenizer import Tokenizer

_NO_BYTE = 256


class StopMatcher:
    """Finds stop strings as tokens are written.

    A state is the longest start of a stop string with which the text so far ends.
    """

    def __init__(self, strings: tuple[str, ...], spellings: list[bytes]) -> None:
        self._stops, self._spellings = [each.encode() for each in strings], spellings

    def __repr__(self) -> str:
        return f"StopMatcher({self._stops})"

    def __deepcopy__(self, memo: object) -> "StopMatcher":
        return self

    def _table(self) -> Tensor:
        """(2, states, tokens): the next state, and whether the token completes a stop string.

        One more token at the end is empty, for the padding of a history.
        """
        states = sorted({stop[:n] for stop in self._stops for n in range(len(stop))}, key=len)
        moves = np.repeat(np.arange(len(states))[:, None], _NO_BYTE + 1, 1)
        completes = np.zeros(moves.shape, bool)
        for number, state in enumerate(states):
            for byte in range(_NO_BYTE):
                text = state + bytes([byte])
                moves[number, byte] = max(n for n, x in enumerate(states) if text.endswith(x))
                completes[number, byte] = text.endswith(tuple(self._stops))
        spelled = np.full(
            (max(map(len, self._spellings)), len(self._spellings) + 1), _NO_BYTE, np.int16
        )
        for token, spelling in enumerate(self._spellings):
            spelled[: len(spelling), token] = list(spelling)
        reached = np.repeat(np.arange(len(states))[:, None], spelled.shape[1], 1)
        has_stop = np.zeros(reached.shape, bool)
        for row in spelled:
            (tokens,) = np.nonzero(row != _NO_BYTE)
            has_stop[:, tokens] |= completes[reached[:, tokens], row[tokens]]
            reached[:, tokens] = moves[reached[:, tokens], row[tokens]]
        return torch.from_numpy(np.stack([reached, has_stop]))

    def completed(self, history: Tensor, parents: Tensor, tokens: Tensor) -> Tensor:
        """For each candidate, whether its token completes a stop string after its parent beam."""
        following, has_stop = constant(self._table, history.device)
        states = torch.zeros_like(history[:, :, 0])
        for earlier in history[:, :, -max(map(len, self._stops)) :].unbind(2):
            states = following[states, earlier]
        return has_stop[states.gather(1, parents), tokens] > 0


@lru_cache(8)
def matcher_for(strings: tuple[str, ...], tokenizer: Tokenizer, rows: int) -> StopMatcher:
    return StopMatcher(strings, tokenizer.spellings(rows))
