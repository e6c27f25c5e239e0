"""A model that a server offers, and each request's use of it."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from lmkit.data.examples import Examples
from lmkit.engine.caller import Caller
from lmkit.engine.forward_queue import ForwardJob
from lmkit.errors import LmkitError
from lmkit.generation.queue import Queue
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.serving.limits import Limits, require_within
from lmkit.serving.metrics import Metrics
from lmkit.serving.worker import Call, Worker

_LARGE_TEXT, _ONE_AT_A_TIME = 1 << 16, threading.Lock()
_LARGEST_INPUT = 1 << 15
"""An input goes through the model in one pass, however many choices it has."""


class ServedModel:
    """A `LoadedModel` whose queues the server's worker advances."""

    def __init__(
        self, model: LoadedModel, limits: Limits, worker: Worker, metrics: Metrics
    ) -> None:
        self.model, self.name, self.created = model, model.name, int(time.time())
        self.limits, self.worker = limits, worker
        queues: list[Queue] = [model.engine.forward_queue]
        if model.engine.scheduler:
            queues.append(model.engine.scheduler)
        for queue in queues:
            worker.add(queue, metrics.batch_size.labels(self.name).observe)
        metrics.queue_length.labels(self.name).set_function(lambda: sum(x.length for x in queues))
        self.tokens_read = metrics.tokens.labels(self.name, "input")
        self.tokens_written = metrics.tokens.labels(self.name, "output")

    @contextmanager
    def for_call(self, call: Call) -> Iterator[LoadedModel]:
        """The model as one request uses it: within the limits, and waiting for the worker."""
        with ExitStack() as tokenising:
            client = _Client(self, call, tokenising)
            yield self.model.with_engine(replace(self.model.engine, caller=client))

    def answer(self, call: Call) -> dict[str, Any]:
        """What every answer but a completion begins with."""
        usage = {"prompt_tokens": call.tokens, "total_tokens": call.tokens}
        return {"model": self.name, "usage": usage}


class _Client(Caller):
    """An HTTP request as an engine's caller."""

    def __init__(self, served: ServedModel, call: Call, tokenising: ExitStack) -> None:
        self._served, self._limits, self._call = served, served.limits, call
        self._tokenising, self._values = tokenising, 0

    def admit_texts(self, count: int, characters: int) -> None:
        require_within(count, self._limits.max_inputs, "inputs", "inputs")
        self._limits.require_text_within(characters)
        self._tokenising.close()
        # Tokenising takes over a hundred bytes for each character, so large requests take turns.
        if characters > _LARGE_TEXT:
            self._tokenising.enter_context(_ONE_AT_A_TIME)

    def admit_tokens(self, count: int) -> None:
        require_within(count, self._limits.max_request_tokens, None, "tokens")

    def admit_examples(self, examples: Examples) -> None:
        self._call.tokens += (tokens := int(examples.sizes.sum()))
        self.admit_tokens(self._call.tokens)
        largest = int(examples.sizes.max(initial=0))
        require_within(largest, _LARGEST_INPUT, None, "tokens in one input and its choices")
        self._served.tokens_read.inc(tokens)
        self._values = 0

    def wait(self, queue: Queue, jobs: list[Any]) -> None:
        self._tokenising.close()
        list(self._served.worker.follow(self._call, queue, jobs, each_step=False))
        self._values += sum(
            x.size for job in jobs if isinstance(job, ForwardJob) for x in job.outputs
        )
        if self._values > (limit := self._limits.max_values):
            raise LmkitError(f"the model gives over {limit:,} numbers; send fewer inputs")
