"""Continuous batching: requests join as others finish, within limits on beams and memory."""

import heapq
import traceback
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from lmkit.generation.queue import Queue
from lmkit.generation.requests import Request
from lmkit.generation.running_batch import RunningBatch
from lmkit.progress import log
from lmkit.runtime.devices import Placement
from lmkit.runtime.memory import is_out_of_memory

_USUAL_STEPS = 32
_WORTH_A_PASS = 1 / 4
"""Of the running requests: fewer newcomers wait for company, unless they fill a pass."""


@dataclass(frozen=True)
class Capacity:
    """What may run at once. A request that exceeds it runs alone."""

    requests: float
    beams: float
    input_tokens: float
    entries: int


class Scheduler(Queue):
    """The queue of generation. Each turn lets requests leave and join, and takes a few steps."""

    def __init__(self, batch: RunningBatch, placement: Placement, capacity: Capacity) -> None:
        super().__init__()
        self._batch, self._placement, self._capacity = batch, placement, capacity
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        """Oldest first."""
        self._arrived: deque[tuple[Request, ...]] = deque()
        self._appended: deque[tuple[Request, ...]] = deque()
        self._most_requests, self._usual_steps = capacity.requests, _USUAL_STEPS

    def submit(self, *requests: Request) -> None:
        """These take turns with those of other calls, so a long list holds up no short one."""
        self._arrived.append(requests)

    def append(self, *requests: Request) -> None:
        """These come after all that are waiting, as more of the same caller's."""
        self._appended.append(tuple(each for each in requests if not each.is_done))

    @property
    def is_idle(self) -> bool:
        return not (self._arrived or self._appended or self._waiting or self._running)

    @property
    def length(self) -> int:
        unseen = chain(self._arrived.copy(), self._appended.copy())
        return len(self._waiting) + sum(map(len, unseen))

    @property
    def is_running_low(self) -> bool:
        """Too few requests are waiting to fill a whole batch."""
        usual = min(self._capacity.requests, self._placement.traits.max_beams)
        if self.length >= max(usual, len(self._running)):
            return False
        waiting = chain(self._waiting, *self._appended)
        return sum(each.size for each in waiting) < self._capacity.entries

    def _run_batch(self) -> int:
        try:
            with self._placement.selected(), self._placement.autocast(for_cuda_graphs=True):
                return self._take_turn()
        except BaseException as error:
            suspects, self._running = self._running, []
            self._requeue(suspects)
            self._batch.clear()
            if not (isinstance(error, Exception) and suspects):
                raise
            self._narrow_down(suspects, error)
            return 0

    def _take_turn(self) -> int:
        self._remove([each for each in self._running if each.is_done])
        while self._arrived:
            if requests := [each for each in self._arrived.popleft() if not each.is_done]:
                self._line_up(requests)
                self._give_way_to(requests[0])
        while self._appended:
            for request in self._appended.popleft():
                request.turn = self._waiting[-1].turn + 1 if self._waiting else 0
                self._waiting.append(request)
        while joining := self._newcomers():
            self._start(joining)
        if not self._running:
            return 0
        steps = min(
            self._placement.traits.steps_between_syncs,
            max(x.limit - x.steps for x in self._running),
        )
        while (
            self._batch.allocator.used + steps * self._beams() > self._capacity.entries
            and self._running[1:]
        ):
            # Outputs are longer than was thought. The newest request gives way, and starts again.
            self._usual_steps = max(self._usual_steps, 2 * max(x.steps for x in self._running))
            self._batch.remove(self._running[-1:])
            self._requeue([self._running.pop()])
        self._make_room(steps * self._beams())
        self._batch.advance(steps)
        count = len(self._running)
        self._remove([each for each in self._running if each.is_done])
        if not (self._running or self._waiting):
            self._most_requests, self._usual_steps = self._capacity.requests, _USUAL_STEPS
        return count

    def _line_up(self, requests: list[Request]) -> None:
        for turn, request in enumerate(requests, self._waiting[0].turn + 1 if self._waiting else 0):
            request.turn, request.caller = turn, requests[0].ticket
        waiting = (each for each in self._waiting if not each.is_done)
        self._waiting = deque(heapq.merge(waiting, requests, key=lambda each: each.turn))

    def _give_way_to(self, request: Request) -> None:
        """A new caller starts at once if others have several places. Their newest start again."""
        staying, counts = self._running.copy(), Counter(each.caller for each in self._running)
        if len(counts) == len(staying):
            return
        while not self._fit(*_total(map(self._needs, [*staying, request]))):
            ((caller, count),) = counts.most_common(1)
            if count == 1:
                return
            counts[caller] -= 1
            staying.remove(next(each for each in reversed(staying) if each.caller == caller))
        self._waiting.remove(request)
        self._remove(leaving := [each for each in self._running if each not in staying])
        self._requeue(leaving)
        self._start([request])

    def _start(self, joining: list[Request]) -> None:
        self._running += joining
        self._make_room(sum(each.entries_to_start for each in joining))
        self._batch.add(joining)

    def _needs(self, request: Request) -> tuple[int, ...]:
        return 1, request.config.width, request.size, self._expected_entries(request)

    def _fit(self, requests: int, beams: int, tokens: int, entries: int) -> bool:
        most = self._capacity
        fits = beams <= most.beams and tokens <= most.input_tokens and entries <= most.entries
        return requests == 1 or (fits and requests <= self._most_requests)

    def _beams(self) -> int:
        return sum(each.config.width for each in self._running)

    def _expected_entries(self, request: Request) -> int:
        expected = max(self._usual_steps, request.size, request.shortest, request.steps)
        steps = min(expected, request.limit) + self._placement.traits.steps_between_syncs
        return request.entries_to_start + request.config.width * steps

    def _newcomers(self) -> list[Request]:
        """The first waiting requests, as far as they fit and one pass can read them."""
        if not self._waiting:
            return []
        running, per_pass, read = self._running, self._placement.traits.tokens_per_pass, 0
        joining: list[Request] = []
        needs = _total(map(self._needs, running))
        while self._waiting:
            if (request := self._waiting[0]).is_done:
                self._waiting.popleft()
                continue
            if joining and read + request.size > per_pass:
                break
            if not self._fit(*(needs := _total([needs, self._needs(request)]))):
                if len(joining) < _WORTH_A_PASS * len(running) and read < _WORTH_A_PASS * per_pass:
                    self._waiting.extendleft(reversed(joining))
                    return []
                break
            joining.append(self._waiting.popleft())
            read += request.size
        return joining

    def _make_room(self, more: int) -> None:
        """The cache grows to what the known requests need, and beyond its budget only for one."""
        allocator, budget = self._batch.allocator, self._capacity.entries
        if (needed := allocator.used + more) <= allocator.size:
            return
        expected = beams = 0
        for count, request in enumerate(chain(self._running, self._waiting)):
            if count >= self._most_requests or beams >= self._capacity.beams:
                break
            expected = expected + self._expected_entries(request)
            beams = beams + request.config.width
        size = min(max(expected, 2 * needed), budget)
        self._batch.grow(size if needed <= size else needed + needed // 4)

    def _remove(self, requests: list[Request]) -> None:
        if gone := set(requests):
            self._batch.remove(requests)
            self._running = [each for each in self._running if each not in gone]

    def _requeue(self, requests: list[Request]) -> None:
        for request in reversed(requests):
            request.restart()
            request.turn = self._waiting[0].turn if self._waiting else 0
            self._waiting.appendleft(request)

    def _narrow_down(self, suspects: list[Request], error: Exception) -> None:
        """Fewer requests run at once, until they fit or the one at fault is alone."""
        traceback.clear_frames(error.__traceback__)
        if len(suspects) == 1:
            suspects[0].fail(error)
            self._most_requests = self._capacity.requests
            return
        if is_out_of_memory(error):
            log.warning("out of memory with %d inputs at once; halving the batch", len(suspects))
        self._most_requests = len(suspects) // 2


def _total(needs: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(sum, zip((0, 0, 0, 0), *needs, strict=True)))
