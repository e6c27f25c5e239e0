"""A model that a server offers, with its queues."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lmkit.data.examples import Examples
from lmkit.inference.engine import Engine, Read
from lmkit.inference.passes import PassQueue, Reading
from lmkit.inference.requests import Request
from lmkit.loading.runner import Runner
from lmkit.serving.limits import Limits, require_within
from lmkit.serving.metrics import Metrics
from lmkit.serving.worker import Call, Queue, Worker
from lmkit.tasks.roles import Predicting, Prediction

_LARGE_TEXT, _ONE_AT_A_TIME = 1 << 16, threading.Lock()
_LARGEST_INPUT = 1 << 15
"""An input goes through the model in one pass, however many choices it has."""


class ServedModel:
    def __init__(
        self, name: str, runner: Runner, limits: Limits, worker: Worker, metrics: Metrics
    ) -> None:
        # Messages name the model as clients know it, and not by its path.
        self.name = runner.name = name
        self.runner, self.limits, self.created = runner, limits, int(time.time())
        self.engine = runner.build_engine(generating=runner.can_generate, lasting=True)
        self._worker, self._passes = worker, PassQueue(self.engine)
        queues: list[Queue] = [self._passes]
        if runner.can_generate:
            queues.append(self.engine.scheduler)
        for queue in queues:
            worker.add(queue, metrics.batch_size.labels(name).observe)
        metrics.queue_length.labels(name).set_function(lambda: sum(x.length for x in queues))
        self.tokens_read = metrics.tokens.labels(name, "input")
        self.tokens_written = metrics.tokens.labels(name, "output")

    def tokenising(self, characters: int) -> AbstractContextManager[Any]:
        """It takes over a hundred bytes for each character, so large requests do it in turn."""
        self.limits.require_text_within(characters)
        return _ONE_AT_A_TIME if characters > _LARGE_TEXT else nullcontext()

    def answer(self, tokens: int) -> dict[str, Any]:
        """What every answer but a completion begins with."""
        return {"model": self.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

    def generate(self, call: Call, requests: list[Request], each_step: bool) -> Iterator[None]:
        return self._worker.follow(call, self.engine.scheduler, requests, each_step)

    def outputs(
        self, call: Call, examples: Examples, read: Read, kind: type, layers: tuple[int, ...] = ()
    ) -> list[np.ndarray]:
        """As the engine's, in passes that are shared with other callers of this `kind`."""
        largest = int(examples.sizes.max(initial=0))
        require_within(largest, _LARGEST_INPUT, None, "tokens in one input and its choices")
        reading = Reading(examples, read, layers, kind, self.limits.max_values)
        list(self._worker.follow(call, self._passes, [reading], each_step=False))
        return reading.outputs

    def predict(
        self, call: Call, task: Predicting, records: list[Any]
    ) -> tuple[list[Prediction], int]:
        """With the number of tokens that the model read."""
        tokens, tokenising = 0, ExitStack()

        def expect(count: int) -> None:
            require_within(count, self.limits.max_request_tokens, None, "tokens")

        def outputs(
            examples: Examples, read: Read, layers: tuple[int, ...] = ()
        ) -> list[np.ndarray]:
            nonlocal tokens
            tokenising.close()
            tokens += int(examples.sizes.sum())
            expect(tokens)
            return self.outputs(call, examples, read, type(task), layers)

        with tokenising:
            tokenising.enter_context(self.tokenising(task.work(records)))
            engine = cast(Engine, _EngineWith(self.engine, outputs, expect))
            found = task.predict_records(records, engine)
        self.tokens_read.inc(tokens)
        return found, tokens


@dataclass(frozen=True)
class _EngineWith:
    """An engine with other `outputs`, so that any task shares its passes without knowing it."""

    engine: Engine
    outputs: Any
    expect: Callable[[int], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)
