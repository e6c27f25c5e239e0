"""Passes through a model that several callers share. It is to encoders what the scheduler is
to generation."""

import math
from collections import deque
from itertools import islice

import numpy as np

from lmkit.data.batching import BatchSize, batch_end
from lmkit.data.examples import Examples
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine, Read, Share
from lmkit.inference.requests import Job


class Reading(Job):
    """What `Engine.outputs` would do for one caller. Only those of one `kind` share a pass."""

    def __init__(
        self,
        examples: Examples,
        read: Read,
        layers: tuple[int, ...],
        kind: type,
        most_values: int,
    ) -> None:
        self.left = Share(examples, np.argsort(-examples.sizes, kind="stable"), read)
        self.layers, self.kind, self._most_values = layers, (kind, layers), most_values
        self.outputs = [np.zeros(0)] * len(examples)
        self.is_done, self._values = not len(examples), 0

    def take(self, found: list[np.ndarray]) -> None:
        """The outputs of the first examples that are left."""
        for index, values in zip(self.left.indices, found, strict=False):
            self.outputs[index] = values
        self.left = self.left._replace(indices=self.left.indices[len(found) :])
        self._values += sum(values.size for values in found)
        if self._values > self._most_values:
            self.fail(
                LmkitError(f"the model gives over {self._most_values:,} numbers; send fewer inputs")
            )
        elif not len(self.left.indices):
            self.is_done = True


class PassQueue:
    """Readings take turns, so a long one holds up a short one for a pass at most.

    Any thread may submit, and one advances.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[Reading] = deque()

    def submit(self, *readings: Reading) -> None:
        self._waiting.extend(readings)

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    @property
    def length(self) -> int:
        return sum(len(each.left.indices) for each in self._waiting.copy())

    def advance(self) -> int:
        """Makes one pass, and returns the number of examples in it."""
        shares = self._next_shares()
        if len(shares) < 2 or not self._together(shares):
            for reading, share in shares.items():
                try:
                    reading.take(self._engine.in_halves(share, reading.layers))
                except Exception as error:
                    reading.fail(error)
        self._waiting.extend([each for each in shares if not each.is_done])
        return sum(len(share.indices) for share in shares.values())

    def _next_shares(self) -> dict[Reading, Share]:
        shares: dict[Reading, Share] = {}
        count, tokens = self._engine.pass_size.examples, self._engine.pass_size.tokens
        while self._waiting and (count is None or count > 0):
            if (reading := self._waiting[0]).is_done:
                self._waiting.popleft()
                continue
            sizes, order = reading.left.examples.sizes, reading.left.indices
            fits = sizes[order[0]] <= (math.inf if tokens is None else tokens)
            if shares and not (fits and reading.kind == next(iter(shares)).kind):
                break
            taken = order[: batch_end(sizes, order, 0, BatchSize(count, tokens))]
            shares[self._waiting.popleft()] = reading.left._replace(indices=taken)
            count = None if count is None else count - len(taken)
            tokens = None if tokens is None else tokens - int(sizes[taken].sum())
        return shares

    def _together(self, shares: dict[Reading, Share]) -> bool:
        try:
            found = iter(self._engine.one_pass(list(shares.values()), next(iter(shares)).layers))
        except Exception:  # Each then runs alone, so that only the one at fault fails.
            return False
        for reading, share in shares.items():
            reading.take(list(islice(found, len(share.indices))))
        return True
