"""The running requests. They share each pass through the model, whatever their settings."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lmkit.generation.beam_search import Beams, Candidates, appended, beam_search_step
from lmkit.generation.config import GenerationConfig
from lmkit.generation.decoder import Decoder
from lmkit.generation.kv_cache import CacheAllocator, QueryRows
from lmkit.generation.logits_processors import StepInputs, apply_penalties
from lmkit.generation.prompt_lookup import expand_for_drafts, propose_draft_tokens
from lmkit.generation.request_group import RequestGroup, batching_key
from lmkit.generation.requests import Request
from lmkit.kernels.candidates import log_softmax
from lmkit.kernels.cuda.graphs import CudaGraphs
from lmkit.nn.packed import PackedTokens
from lmkit.runtime.devices import to_host_later


class RunningBatch:
    """Takes decoding steps for the requests that the scheduler has admitted."""

    def __init__(self, decoders: list[Decoder], device: torch.device, free_rows: int = 1) -> None:
        """A step for `free_rows` takes about as long as for one."""
        self._free_rows = free_rows
        self._decoders, self._device, self._graphs = decoders, device, CudaGraphs(device)
        self._groups: dict[GenerationConfig, RequestGroup] = {}
        self.allocator = CacheAllocator()

    def clear(self) -> None:
        """Forgets all requests, whatever state an error has left them in, and frees the cache."""
        self._groups, self.allocator = {}, CacheAllocator()
        self.grow(0)

    def grow(self, size: int) -> None:
        self._graphs.forget()
        for decoder in self._decoders:
            decoder.cache.grow(size, self.allocator.highest())
        self.allocator.grow(size)

    def add(self, requests: list[Request]) -> None:
        by_key: dict[GenerationConfig, list[Request]] = {}
        for request in requests:
            by_key.setdefault(batching_key(request.config), []).append(request)
        for config, alike in by_key.items():
            group = self._groups.get(config) or RequestGroup(config, self._device)
            group.add(alike, *self._prefill(alike, config.query_token is None))
            self._groups[config] = group

    def _prefill(self, requests: list[Request], causal: bool) -> list[list[np.ndarray]]:
        """Each request's entries for its prompt and for its source. A step reads the last token."""
        prompts, tickets = [x.prompt for x in requests], [x.ticket for x in requests]
        unread = np.array([len(prompt.ids) - 1 for prompt in prompts])
        # A sequence cannot be empty, so a prompt of one token is read and then not looked at.
        own = np.maximum(unread, unread.any())
        sources = np.array([0 if x.source is None else len(x.source) for x in prompts])
        entries, encoded = (
            self.allocator.take(np.repeat(tickets, sizes)) for sizes in (own, sources)
        )
        heads = [replace(x, ids=x.ids[:size]) for x, size in zip(prompts, own, strict=True)]
        for decoder in self._decoders:
            decoder.prefill(heads, encoded, entries, causal)
        parts = zip(np.split(entries, own.cumsum()[:-1]), unread, strict=True)
        return [[part[:size] for part, size in parts], np.split(encoded, sources.cumsum()[:-1])]

    def remove(self, requests: list[Request]) -> None:
        self.allocator.release([request.ticket for request in requests])
        leaving = set(requests)
        for config, group in list(self._groups.items()):
            if not (kept := [row for row, x in enumerate(group.requests) if x not in leaving]):
                del self._groups[config]
            elif len(kept) < len(group.requests):
                group.keep(kept)

    def advance(self, steps: int) -> None:
        """Queues so many steps. The host reads each one's candidates while the later ones run."""
        groups, fixed = list(self._groups.values()), self._graphs.has_fixed_shapes
        if not groups[1:] and (drafts := self._draft_tokens(groups[0])).size:
            self._verify_drafts(groups[0], drafts)
            return
        planned_steps = list(
            zip(*(x.prepare(steps, self.allocator, fixed) for x in groups), strict=True)
        )
        state = [group.beams for group in groups]
        kind = tuple(self._groups)
        state, reports = self._graphs.run(kind, self._step, state, planned_steps, _sent_to_host)
        for group, beams in zip(groups, state, strict=True):
            group.beams = beams
        for report in reports:
            fields = iter(report())
            for group in groups:
                # Row by row, as thousands of live lists would set off the garbage collector.
                found = (map(np.ndarray.tolist, next(fields)) for _ in Candidates._fields)
                for request, *candidates in zip(group.requests, *found, strict=False):
                    if not request.is_done:
                        request.advance(*candidates)

    def _draft_tokens(self, group: RequestGroup) -> np.ndarray:
        """(requests, tokens)"""
        config, rows = group.config, min(self._free_rows, self.allocator.size - self.allocator.used)
        most = rows // len(group.requests) - 1
        if most < 1 or config.width > 1 or config.sampling or config.query_token is not None:
            return np.zeros(0)
        shares_tokens = not self._decoders[0].model.config.source_vocab_size
        drafts = [propose_draft_tokens(request, most, shares_tokens) for request in group.requests]
        return np.stack([np.resize(each, max(map(len, drafts))) for each in drafts])

    def _verify_drafts(self, group: RequestGroup, drafts: np.ndarray) -> None:
        """One step, in which a request moves on for as long as its draft tokens are right."""
        planned_steps = group.prepare(rows := drafts.shape[1] + 1, self.allocator, False)
        beams, step_inputs = expand_for_drafts(group.beams, planned_steps, torch.from_numpy(drafts))
        (group.beams,), (found,) = self._step([beams], [step_inputs])
        candidates = list(zip(*(field.tolist() for field in found), strict=True))
        written, kept = group.beams.history[:, 0, -1].tolist(), []
        for number, request in enumerate(group.requests):
            for row, drafted in enumerate([*drafts[number], None], number * rows):
                request.advance(*candidates[row])
                if request.is_done or written[row] != drafted:
                    break
            kept.append(row)
            self.allocator.give_back(step_inputs.fresh[row + 1 : (number + 1) * rows].numpy())
        group.choose_rows(np.array(kept))

    def _step(
        self, state: list[Beams], planned_steps: list[StepInputs]
    ) -> tuple[list[Beams], list[Candidates]]:
        state = [
            x._replace(entries=appended(x.entries, step_inputs.fresh))
            for x, step_inputs in zip(state, planned_steps, strict=True)
        ]
        groups = list(zip(self._groups, state, planned_steps, strict=True))
        ids, positions, row_groups, asking = [], [], [], []
        for config, beams, step_inputs in groups:
            ids.append(beams.history[:, :, -1].flatten())
            positions.append(step_inputs.positions[:, None].expand_as(step_inputs.fresh).flatten())
            row_groups.append(
                QueryRows(beams.entries.flatten(0, 1), beams.sources, step_inputs.fresh.flatten())
            )
            if config.query_token is not None:
                ids.append(torch.full_like(ids[-1], config.query_token))
                positions.append(positions[-1] + 1)
                row_groups.append(row_groups[-1]._replace(fresh=None))
            asking.append(len(ids) - 1)
        sizes, every = [len(each) for each in ids], torch.cat(ids)
        tokens = PackedTokens(
            every, torch.cat(positions), torch.zeros_like(every), np.ones(len(every), int)
        )

        def wanted(states: Tensor) -> Tensor:
            return (
                states
                if len(asking) == len(sizes)
                else torch.cat([states.split(sizes)[n] for n in asking])
            )

        rows = [sizes[n] for n in asking]

        def log_probs_of(decoder: Decoder) -> Tensor:
            logits = decoder.step(tokens, row_groups, wanted)
            for number, (config, beams, step_inputs) in enumerate(groups):
                if config.penalises_logits:
                    part = logits.split(rows)[number].unflatten(0, beams.sums.shape)
                    apply_penalties(part, beams.history, beams.inputs, step_inputs, config)
            return log_softmax(logits)

        log_probs, *others = map(log_probs_of, self._decoders)
        if others:
            log_probs = torch.stack([log_probs, *others]).logsumexp(0) - math.log(1 + len(others))
        parts = zip(groups, log_probs.split(rows), strict=True)
        results = [
            beam_search_step(beams, part.unflatten(0, beams.sums.shape), step_inputs, config)
            for (config, beams, step_inputs), part in parts
        ]
        return [beams for beams, _ in results], [found for _, found in results]


def _sent_to_host(report: list[Candidates]) -> Callable[[], list[np.ndarray]]:
    return to_host_later([field for found in report for field in found])
