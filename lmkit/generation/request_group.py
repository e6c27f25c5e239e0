"""Running requests with like settings, whose beams therefore fill one set of tensors."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.generation.beam_search import Beams
from lmkit.generation.config import GenerationConfig, LongTextOptions
from lmkit.generation.kv_cache import SCRATCH, CacheAllocator
from lmkit.generation.logits_processors import NO_TOKEN, StepInputs
from lmkit.generation.requests import Request
from lmkit.kernels.cached_attention import BLANK
from lmkit.options import names
from lmkit.runtime.devices import to_device

_PADDING = (NO_TOKEN, BLANK, BLANK, NO_TOKEN, NO_TOKEN)
_SHORTEST_FIXED = 128


def batching_key(config: GenerationConfig) -> GenerationConfig:
    """The settings that a group shares: all but the host's, and those in `StepInputs`."""
    lengths = {"min_len": 0, "max_len": None, "min_total_len": None, "max_total_len": None}
    ending = {"max_len_a": 0.0, "lenpen": 1.0, "stop_when": "enough"}
    chance = {"seed": 0, "temperature": 1.0, "top_p": float(config.top_p >= 1)}
    widths = {"beam": config.width, "nbest": config.width if config.sampling else 1}
    prompt = dict.fromkeys(
        ["start_token", "opening_token", "source_language", *names(LongTextOptions)]
    )
    forced = {"first_token": None, "forced_token": None, "force_end": False}
    return replace(config, **lengths, **ending, **chance, **widths, **prompt, **forced)  # type: ignore[arg-type]


class RequestGroup:
    """Requests and their `beams`, which have a row for each, and may have spare rows after."""

    beams: Beams

    def __init__(self, config: GenerationConfig, device: torch.device) -> None:
        self.config, self._device = config, device
        self.requests: list[Request] = []

    def add(
        self, requests: list[Request], entries: list[np.ndarray], sources: list[np.ndarray]
    ) -> None:
        """For each, the entries of its prompt but for the last token, and those of its source."""
        inputs = [x.input_ids if self.config.reads_input else x.input_ids[:1] for x in requests]
        prompts, terms = [x.prompt.continued_ids for x in requests], [x.terms for x in requests]
        parts = (prompts, entries, sources, inputs, terms)
        history, read, encoded, given, asked = (
            to_device(_right_aligned(*pair), self._device)
            for pair in zip(parts, _PADDING, strict=True)
        )
        sums = torch.zeros(len(requests), width := self.config.width, device=self._device)
        if not self.config.sampling:
            sums[:, 1:].fill_(-torch.inf)
        history, read = (x[:, None].repeat(1, width, 1) for x in (history, read))
        new = Beams(history, read, encoded, given, asked, sums)
        if count := len(self.requests):
            lengths = [max(a.size(-1), b.size(-1)) for a, b in zip(self.beams, new, strict=True)]
            pairs = zip(_resized(self.beams, lengths), _resized(new, lengths), strict=True)
            new = Beams(*(torch.cat([old[:count], more]) for old, more in pairs))
        self.beams, self.requests = new, self.requests + requests

    def keep(self, kept: list[int]) -> None:
        self.requests = [self.requests[row] for row in kept]
        self.choose_rows(np.array(kept, int))

    def prepare(self, steps: int, allocator: CacheAllocator, fixed: bool) -> list[StepInputs]:
        """Makes room for so many steps, and returns their inputs. `fixed` shapes are few."""
        requests = self.requests
        # A spare row repeats the last request.
        rows = np.arange(_bucket(len(requests), 4) if fixed else len(requests)).clip(
            max=len(requests) - 1
        )
        if len(rows) > len(requests) or len(rows) < len(self.beams.sums):
            self.choose_rows(rows)
        length = steps + max(len(x.prompt.ids) + x.steps for x in requests)
        source = max(1 if x.prompt.source is None else len(x.prompt.source) for x in requests)
        if fixed:
            length, source = (_bucket(max(each, _SHORTEST_FIXED), 1) for each in (length, source))
        history = length if self.config.reads_history else 1
        inputs = max(length, source) if self.config.reads_input else 1
        self.beams = _resized(
            self.beams, [history, length, source, inputs, self.beams.terms.size(1)]
        )

        planned = _planned(requests, steps, allocator)
        forces = fixed or (planned.forced != NO_TOKEN).any()
        planned = StepInputs(*(each[:, rows] for each in planned))
        planned.fresh[:, len(requests) :] = SCRATCH
        fields = [to_device(each, self._device) for each in planned]
        planned_steps = [StepInputs(*(each[step] for each in fields)) for step in range(steps)]
        return planned_steps if forces else [x._replace(forced=x.forced[:0]) for x in planned_steps]

    def choose_rows(self, rows: np.ndarray) -> None:
        chosen = to_device(rows, self._device)
        self.beams = Beams(*(each.index_select(0, chosen) for each in self.beams))


def _planned(requests: list[Request], steps: int, allocator: CacheAllocator) -> StepInputs:
    """On the host, and with a first dimension for the steps."""
    facts = [
        (
            x.ticket,
            x.steps,
            x.limit,
            x.shortest,
            len(x.prompt.ids),
            x.config.first_token is not None,
        )
        for x in requests
    ]
    owners, done, limit, shortest, prompt, opening = np.array(facts).T
    # A request that ends goes on until the host looks in, at its last position if need be.
    step = np.minimum(done + np.arange(steps)[:, None], limit - 1)
    forced = np.array([list(map(Request.forced_at, requests, row)) for row in step.tolist()])
    width = (config := requests[0].config).width
    draws, heat = np.zeros((*step.shape, 0), np.float32), np.zeros((2, *step.shape), np.float32)
    if config.sampling:
        draws = 1 - np.stack([each.chance.random((steps, width)) for each in requests], 1)
        heat[:] = np.transpose([(x.config.temperature, x.config.top_p) for x in requests])[:, None]
    fresh = allocator.take(np.broadcast_to(owners[:, None], (*step.shape, width)))
    end_penalty = np.where(step < shortest, -np.inf, 0).astype(np.float32)
    fields = (prompt - 1 + step, fresh, end_penalty, forced, draws.astype(np.float32), *heat)
    start, factor = config.end_reward or (0, 1)
    end_reward = (factor ** (step - start).clip(0) - 1).clip(max=1e30).astype(np.float32)
    return StepInputs(*map(torch.as_tensor, (*fields, end_reward, step == opening, limit - step)))


def _bucket(size: int, per_doubling: int) -> int:
    """The next size on a ladder with so many rungs for each doubling."""
    step = max((1 << (size - 1).bit_length()) // (2 * per_doubling), 1)
    return size + -size % step


def _right_aligned(rows: list[np.ndarray], padding: int) -> np.ndarray:
    table = np.full((len(rows), max(1, *map(len, rows))), padding)
    for place, row in zip(table, rows, strict=True):
        place[len(place) - len(row) :] = row
    return table


def _resized(beams: Beams, lengths: list[int]) -> Beams:
    def fitted(x: Tensor, length: int, padding: int) -> Tensor:
        return x if x.size(-1) == length else F.pad(x, (length - x.size(-1), 0), value=padding)

    return Beams._make([*map(fitted, beams, lengths, _PADDING), beams.sums])
