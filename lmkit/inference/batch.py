"""The running requests. They share each pass through the model, whatever their settings."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lmkit.inference.cache import Ledger, Stream
from lmkit.inference.cohort import Cohort, form_of
from lmkit.inference.decoder import Decoder
from lmkit.inference.guesses import guess, side_by_side
from lmkit.inference.requests import Request
from lmkit.inference.rules import Feed, apply_penalties
from lmkit.inference.search import Beams, Candidates, appended, extend
from lmkit.inference.settings import Search
from lmkit.kernels.candidates import log_softmax
from lmkit.kernels.devices import to_host
from lmkit.kernels.replay import Replayer
from lmkit.nn.packed import Packed


class RunningBatch:
    """It does as it is told; the scheduler sees to it that there is room."""

    def __init__(self, decoders: list[Decoder], device: torch.device, free_rows: int = 1) -> None:
        """A step for `free_rows` takes about as long as for one."""
        self._free_rows = free_rows
        self._decoders, self._device, self._replayer = decoders, device, Replayer(device)
        self._cohorts: dict[Search, Cohort] = {}
        self.ledger = Ledger()

    def clear(self) -> None:
        """Forgets all requests, whatever state an error has left them in, and frees the cache."""
        self._cohorts, self.ledger = {}, Ledger()
        self.grow(0)

    def grow(self, size: int) -> None:
        self._replayer.forget()
        for decoder in self._decoders:
            decoder.grow(size, self.ledger.highest())
        self.ledger.grow(size)

    def add(self, requests: list[Request]) -> None:
        by_form: dict[Search, list[Request]] = {}
        for request in requests:
            by_form.setdefault(form_of(request.search), []).append(request)
        for form, alike in by_form.items():
            cohort = self._cohorts.get(form) or Cohort(form, self._device)
            cohort.add(alike, *self._read(alike, form.query_token is None))
            self._cohorts[form] = cohort

    def _read(self, requests: list[Request], causal: bool) -> list[list[np.ndarray]]:
        """Each request's entries for its prompt and for its source. A step reads the last token."""
        prompts, tickets = [x.prompt for x in requests], [x.ticket for x in requests]
        unread = np.array([len(prompt.ids) - 1 for prompt in prompts])
        # A sequence cannot be empty, so a prompt of one token is read and then not looked at.
        own = np.maximum(unread, unread.any())
        sources = np.array([0 if x.source is None else len(x.source) for x in prompts])
        entries, encoded = (self.ledger.take(np.repeat(tickets, sizes)) for sizes in (own, sources))
        heads = [replace(x, ids=x.ids[:size]) for x, size in zip(prompts, own, strict=True)]
        for decoder in self._decoders:
            decoder.read(heads, encoded, entries, causal)
        parts = zip(np.split(entries, own.cumsum()[:-1]), unread, strict=True)
        return [[part[:size] for part, size in parts], np.split(encoded, sources.cumsum()[:-1])]

    def remove(self, requests: list[Request]) -> None:
        self.ledger.release([request.ticket for request in requests])
        leaving = set(requests)
        for form, cohort in list(self._cohorts.items()):
            if not (kept := [row for row, x in enumerate(cohort.requests) if x not in leaving]):
                del self._cohorts[form]
            elif len(kept) < len(cohort.requests):
                cohort.keep(kept)

    def advance(self, steps: int) -> None:
        """Takes so many steps, and waits for the device once."""
        cohorts, fixed = list(self._cohorts.values()), self._replayer.has_fixed_shapes
        if not cohorts[1:] and (guesses := self._guesses(cohorts[0])).size:
            self._check(cohorts[0], guesses)
            return
        feeds = list(zip(*(x.prepare(steps, self.ledger, fixed) for x in cohorts), strict=True))
        state = [cohort.beams for cohort in cohorts]
        state, reports = self._replayer.run(tuple(self._cohorts), self._step, state, feeds)
        fields = iter(to_host([field for step in reports for found in step for field in found]))
        for cohort, beams in zip(cohorts, state, strict=True):
            cohort.beams = beams
        for cohort in cohorts * steps:
            found = (next(fields).tolist() for _ in Candidates._fields)
            for request, *candidates in zip(cohort.requests, *found, strict=False):
                if not request.is_done:
                    request.advance(*candidates)

    def _guesses(self, cohort: Cohort) -> np.ndarray:
        """(requests, tokens)"""
        form, rows = cohort.form, min(self._free_rows, self.ledger.size - self.ledger.used)
        most = rows // len(cohort.requests) - 1
        if most < 1 or form.width > 1 or form.sampling or form.query_token is not None:
            return np.zeros(0)
        shares_tokens = not self._decoders[0].model.config.source_vocab_size
        guesses = [guess(request, most, shares_tokens) for request in cohort.requests]
        return np.stack([np.resize(each, max(map(len, guesses))) for each in guesses])

    def _check(self, cohort: Cohort, guesses: np.ndarray) -> None:
        """One step, in which a request moves on for as long as its guesses are right."""
        feeds = cohort.prepare(rows := guesses.shape[1] + 1, self.ledger, False)
        beams, feed = side_by_side(cohort.beams, feeds, torch.from_numpy(guesses))
        (cohort.beams,), (found,) = self._step([beams], [feed])
        candidates = list(zip(*(field.tolist() for field in found), strict=True))
        written, kept = cohort.beams.history[:, 0, -1].tolist(), []
        for number, request in enumerate(cohort.requests):
            for row, guessed in enumerate([*guesses[number], None], number * rows):
                request.advance(*candidates[row])
                if request.is_done or written[row] != guessed:
                    break
            kept.append(row)
            self.ledger.give_back(feed.fresh[row + 1 : (number + 1) * rows].numpy())
        cohort.choose_rows(np.array(kept))

    def _step(self, state: list[Beams], feeds: list[Feed]) -> tuple[list[Beams], list[Candidates]]:
        state = [
            x._replace(entries=appended(x.entries, feed.fresh))
            for x, feed in zip(state, feeds, strict=True)
        ]
        cohorts = list(zip(self._cohorts, state, feeds, strict=True))
        ids, positions, streams, asking = [], [], [], []
        for form, beams, feed in cohorts:
            ids.append(beams.history[:, :, -1].flatten())
            positions.append(feed.positions[:, None].expand_as(feed.fresh).flatten())
            streams.append(Stream(beams.entries.flatten(0, 1), beams.sources, feed.fresh.flatten()))
            if form.query_token is not None:
                ids.append(torch.full_like(ids[-1], form.query_token))
                positions.append(positions[-1] + 1)
                streams.append(streams[-1]._replace(fresh=None))
            asking.append(len(ids) - 1)
        sizes, every = [len(each) for each in ids], torch.cat(ids)
        tokens = Packed(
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
            logits = decoder.step(tokens, streams, wanted)
            for number, (form, beams, feed) in enumerate(cohorts):
                if form.penalises_logits:
                    part = logits.split(rows)[number].unflatten(0, beams.sums.shape)
                    apply_penalties(part, beams.history, beams.inputs, feed, form)
            return log_softmax(logits)

        log_probs, *others = map(log_probs_of, self._decoders)
        if others:
            log_probs = torch.stack([log_probs, *others]).logsumexp(0) - math.log(1 + len(others))
        parts = zip(cohorts, log_probs.split(rows), strict=True)
        results = [
            extend(beams, part.unflatten(0, beams.sums.shape), feed, form)
            for (form, beams, feed), part in parts
        ]
        return [beams for beams, _ in results], [found for _, found in results]
