"""CUDA graphs: a decoding step is captured once for each shape, and then replayed."""

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from lmkit.progress import log
from lmkit.runtime.devices import traits_of
from lmkit.runtime.memory import is_out_of_memory

Step = Callable[[Any, Any], tuple[Any, Any]]
"""From a state and inputs to the next state, of the same shapes, and a report. All are tensors, in
any lists and tuples. It must be safe to run twice, and must neither read from nor ask the host."""

Send = Callable[[Any], Any]
"""Copies a step's report away, before the next step overwrites it."""

_MOST_GRAPHS = 64
_CAPTURING = threading.Lock()


@functools.cache
def _stream(card: int) -> Any:
    """Graphs share memory only if they were captured on one stream."""
    return torch.cuda.Stream(card)


def capture(work: Callable[[], Any], pool: Any) -> tuple[Any, Any]:
    """A graph, and the tensors that each replay fills. `work` has been run once already."""
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
    with _CAPTURING, torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result


def _fill(places: Any, values: Any) -> None:
    for place, value in zip(tree_leaves(places), tree_leaves(values), strict=True):
        if place is not value:
            place.copy_(value)


def _copied(tensors: Any) -> Any:
    return tree_map(lambda x: x.clone(memory_format=torch.contiguous_format), tensors)


class _Graph:
    def __init__(self, step: Step, state: Any, inputs: Any, pool: Any) -> None:
        self._state, self._inputs = _copied((state, inputs))

        def in_place() -> Any:
            following, report = step(self._state, self._inputs)
            report = _copied(report)
            _fill(self._state, following)
            return report

        self.graph, self._report = capture(in_place, pool)

    def run(self, state: Any, all_inputs: list[Any], send: Send) -> tuple[Any, list[Any]]:
        _fill(self._state, state)
        reports = []
        for inputs in all_inputs:
            _fill(self._inputs, inputs)
            self.graph.replay()
            reports.append(send(self._report))
        return _copied(self._state), reports


class CudaGraphs:
    """Runs steps, on a GPU through a graph for each kind and shape that it has met lately."""

    def __init__(self, device: torch.device) -> None:
        self.has_fixed_shapes = traits_of(device).uses_cuda_graphs
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._is_proven = False
        self._too_large = math.inf
        """The size of the smallest state whose graph did not fit in memory."""

    def forget(self) -> None:
        """Call it when a tensor that steps use in secret has moved."""
        self._graphs.clear()

    def run(
        self, kind: Hashable, step: Step, state: Any, all_inputs: list[Any], send: Send
    ) -> tuple[Any, list[Any]]:
        """A step for each of the inputs. Returns the last state, and all the reports."""
        key = self.has_fixed_shapes and (
            kind,
            *(x.shape for x in tree_leaves((state, all_inputs[0]))),
        )
        reports: list[Any] = []
        for done, inputs in enumerate(all_inputs):
            if key in self._graphs:
                self._graphs.move_to_end(key)
                state, rest = self._graphs[key].run(state, all_inputs[done:], send)
                return state, reports + rest
            result = step(state, inputs)
            reports.append(send(result[1]))
            if self.has_fixed_shapes and _size_of(state) < self._too_large:
                self._learn(key, step, state, inputs, result)
            state = result[0]
        return state, reports

    def _learn(self, key: Hashable, step: Step, state: Any, inputs: Any, expected: Any) -> None:
        # Graphs never run side by side, so they can share their memory.
        pool = next((each.graph.pool() for each in self._graphs.values()), None)
        try:
            graph = _Graph(step, state, inputs, pool)
            if not self._is_proven:
                _require_same(graph.run(state, [inputs], _copied), expected)
        except Exception as error:  # A step that cannot be captured can raise anything.
            # Ending a capture that has failed raises an error of its own.
            if is_out_of_memory(error) or is_out_of_memory(error.__context__ or error):
                log.warning("out of memory for a graph; steps of this size go on without one")
                self._too_large = _size_of(state)
                self.forget()  # The pool is given back once its last graph has gone.
                return
            reason = str(error).partition("\n")[0]
            log.warning("steps cannot be replayed as graphs (%s); using a slower way", reason)
            self.has_fixed_shapes = False
            return
        self._graphs[key], self._is_proven = graph, True
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)


def _size_of(state: Any) -> int:
    return sum(each.numel() for each in tree_leaves(state))


def _require_same(found: Any, expected: Any) -> None:
    pairs: Any = zip(tree_leaves(found), tree_leaves(expected), strict=True)
    checks: list[Tensor] = [a.isclose(b, atol=1e-3, equal_nan=True).all() for a, b in pairs]
    if not torch.stack(checks).all():
        raise ValueError("a replay gives other results")
