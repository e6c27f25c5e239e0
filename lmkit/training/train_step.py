"""The arithmetic of training: one update, and the loss of a validation set."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler

from lmkit.criteria.base import JointCriterion
from lmkit.data.batching import BatchSize, by_length
from lmkit.data.examples import Batch, Examples
from lmkit.runtime.distributed import Workers
from lmkit.runtime.memory import is_out_of_memory
from lmkit.runtime.signals import Abandoned, StopRequest
from lmkit.training.data_loader import PADDING, Update, shard_of
from lmkit.training.gradient_cache import Readouts, gathered, loss_and_gradient
from lmkit.training.optimizer import Optimizer, learning_rate, state_bytes
from lmkit.training.options import Settings
from lmkit.training.parallel import ModelWithLoss, Parallel, laid_out_like
from lmkit.training.shards import Shards
from lmkit.training.state import FIRST_LOSS_SCALE, LossMeter, State

_STEADY_UPDATES_BEFORE_DOUBLING = 2000
_SMALLEST_LOSS_SCALE = 2.0**-10
_GROUP_IN_VALIDATION = 32
_SPARE_SHARE = 0.05
"""Of the device's memory, for batches that need a little more than the one that was tried."""


class TrainStep:
    """The forward pass, the backward pass and the optimiser's step, over micro-batches."""

    def __init__(
        self,
        objective: ModelWithLoss,
        sample: Batch,
        settings: Settings,
        workers: Workers,
        frozen_rows: Mapping[str, int],
    ) -> None:
        self._objective, self._criterion, self.settings = objective, objective.criterion, settings
        self._placement, self._workers = workers.placement, workers
        self.terms = list(self._criterion.counts(sample))
        self._parallel = Parallel(objective, sample, settings.scale, workers)
        self.sharded = self._parallel.sharded
        self.optimizer = Optimizer(objective.model, settings.optimizer, frozen_rows)
        self._embedding_mask: Tensor | None = None
        self._scaler = GradScaler(
            self._placement.device.type,
            FIRST_LOSS_SCALE,
            growth_interval=_STEADY_UPDATES_BEFORE_DOUBLING,
            enabled=self._placement.dtype == torch.float16,
        )

    def keep_at_zero(self, token: int) -> None:
        """Sets this token's vector back after each update. Tied logits give it a gradient."""
        embedding = self._objective.model.embedding.weight
        mask = torch.ones(embedding.shape).index_fill_(0, torch.tensor(token), 0)
        self._embedding_mask = torch.empty_like(embedding).copy_(laid_out_like(mask, embedding))

    def accumulate_gradients(
        self, update: Update, number_of_update: int, dropout: bool
    ) -> tuple[Tensor, dict[str, float], int]:
        """Returns this worker's sum of each term, and all workers' counts and tokens."""
        numbered = [(n, batch) for (n, _), batch in zip(update.shard, update.batches, strict=True)]
        counts, tokens = self._counts([batch for number, batch in numbered if number != PADDING])
        # The workers' gradients are averaged, where their sum is wanted.
        factor, weights = self._workers.world_size, self._criterion.weights
        weighted = counts.keys() & weights.keys()
        scales = {name: factor * weights[name] / max(counts[name], 1) for name in weighted}

        self._objective.train(dropout)
        sums, cached = self._no_sums(), None
        if isinstance(self._criterion, JointCriterion) and len(numbered) * factor > 1:
            sums, cached = self._cache_gradients(
                self._criterion, numbered, number_of_update, scales
            )
        for place, (number, batch) in enumerate(numbered, 1):
            self._seed_dropout(number_of_update, max(number, 0))
            with self._parallel.accumulating(place < len(numbered)):
                if cached is None:
                    used = dict.fromkeys(scales, 0.0) if number == PADDING else scales
                    loss, terms = self._forward(self._parallel.module, batch, used)
                    sums += 0 if number == PADDING else terms
                else:
                    loss = (
                        self._readout(self._parallel.module, batch) * cached.get(number, 0)
                    ).sum()
                self._scaler.scale(loss).backward()
        return sums, counts, tokens

    def _cache_gradients(
        self,
        criterion: JointCriterion,
        numbered: list[tuple[int, Batch]],
        number_of_update: int,
        scales: dict[str, float],
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """This worker's share of each term's sum, and each micro-batch's readout's gradient."""
        every, rows = self._readouts(numbered, number_of_update)
        terms, gradient = loss_and_gradient(criterion, every, scales)
        sums = self._no_sums() + self._stacked(terms) * self._workers.is_rank_0
        return sums, {number: gradient[own] for number, own in rows.items()}

    @torch.no_grad()
    def _readouts(
        self, numbered: Iterable[tuple[int, Batch]], number_of_update: int
    ) -> tuple[Readouts, dict[int, slice]]:
        """Of all the workers' micro-batches, with the dropout that the second pass will have."""
        own = {}
        for number, batch in numbered:
            self._seed_dropout(number_of_update, max(number, 0))
            outputs = self._readout(self._unsynchronised, batch)
            if number != PADDING:
                own[number] = Readouts(outputs, batch.labels.view(batch.size, -1))
        self._parallel.release()
        return gathered(own, self._workers)

    def fits(self, batch: Batch) -> bool:
        """Tries a micro-batch beside room for the optimiser, without a word to other workers."""
        room = state_bytes(self._objective.model, self.settings.optimizer)
        room += int(_SPARE_SHARE * self._placement.memory())
        try:
            _held = torch.empty(room, dtype=torch.uint8, device=self._placement.device)
            # The second pass meets the first one's gradients.
            for _ in range(2):
                self._forward(self._objective.train(), batch, self._criterion.weights)[0].backward()
        except RuntimeError as error:
            if is_out_of_memory(error):
                return False
            raise
        finally:
            self._objective.zero_grad()
        return True

    def rehearse_step(self) -> None:
        """The optimiser's work, at a rate that changes no weight."""
        self.optimizer.clip(self._scaler)
        self.optimizer.step(0.0)
        self._scaler.update()

    def update(self, update: Update, state: State, dropout: bool) -> dict[str, float]:
        """Advances the state, and returns the rate and the gradient's norm."""
        sums, counts, tokens = self.accumulate_gradients(update, state.update, dropout)
        state.update += 1
        state.phase, state.epoch, state.position = update.phase, update.epoch, update.position
        state.tokens += tokens
        rate = learning_rate(self.settings.optimizer, state.update, self.settings.updates)
        # The update's only wait for the device.
        *totals, norm = torch.cat([sums, self.optimizer.clip(self._scaler)[None]]).tolist()
        self.optimizer.step(rate, skip=not math.isfinite(norm))
        if self._embedding_mask is not None:
            self._objective.model.embedding.weight.detach().mul_(self._embedding_mask)
        if math.isfinite(norm):
            state.failing = 0
            own = LossMeter(self._named(totals), counts)
            state.recent.add(own.sums, counts)
            if means := own.means(self._criterion.weights):
                state.trend.add(means["loss"])
        else:
            state.skipped += 1
            can_cure = self._scaler.is_enabled() and self._scaler.get_scale() > _SMALLEST_LOSS_SCALE
            state.failing += not can_cure
        self._scaler.update(_SMALLEST_LOSS_SCALE if state.failing else None)
        return {"lr": rate, "grad_norm": norm}

    def resume(self, optimizer: Mapping[str, Tensor] | Shards, state: State) -> None:
        self.optimizer.load(optimizer)
        steady = min(state.steady, _STEADY_UPDATES_BEFORE_DOUBLING - 1)
        saved = {"scale": state.loss_scale, "_growth_tracker": steady}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    def record_loss_scale(self, state: State) -> None:
        if saved := self._scaler.state_dict():
            state.loss_scale, state.steady = saved["scale"], saved["_growth_tracker"]

    @torch.no_grad()
    def losses(self, examples: Examples, stop: StopRequest) -> dict[str, float]:
        """Every example counts once, with the same noise each time."""
        batch = self.settings.batch
        limits = BatchSize(None, batch.micro_batch_tokens) if batch.micro_batch_tokens else batch
        self._objective.eval()
        batches, counts = by_length(examples.sizes, limits), np.zeros(len(self.terms))

        def own_batches() -> Iterator[tuple[int, Batch]]:
            for number, indices in shard_of(batches, self._workers):
                if any(self._workers.all_reduce([stop.signal])):
                    self._parallel.release()
                    raise Abandoned
                built = examples.batch(0, 0, indices)
                if number != PADDING:
                    counts[:] += [self._criterion.counts(built)[name] for name in self.terms]
                yield number, built

        if isinstance(self._criterion, JointCriterion):
            sums = self._joint_sums(self._criterion, self._readouts(own_batches(), 0)[0])
        else:
            sums = self._separate_sums(own_batches())
        tally = LossMeter(self._named(sums.tolist()), self._named(counts.tolist()))
        return tally.means(self._criterion.weights)

    def _separate_sums(self, numbered: Iterable[tuple[int, Batch]]) -> Tensor:
        sums = self._no_sums()
        for number, batch in numbered:
            self._seed_dropout(0, max(number, 0))  # A loss may draw samples.
            _, terms = self._forward(self._unsynchronised, batch, self._criterion.weights)
            if number != PADDING:
                sums += terms
        self._parallel.release()
        return sums

    def _joint_sums(self, criterion: JointCriterion, every: Readouts) -> Tensor:
        """In groups of one size, so that runs with any batch can be compared."""
        sums = self._no_sums()
        for outputs, labels in zip(
            *(x.split(_GROUP_IN_VALIDATION) for x in (every.outputs, every.labels)), strict=True
        ):
            sums += self._stacked(criterion.of_rows(outputs, labels, slice(None)))
        return sums * self._workers.is_rank_0

    @property
    def _unsynchronised(self) -> torch.nn.Module:
        """For passes with no gradient, of which DDP need not know."""
        return self._parallel.module if self.sharded else self._objective

    def _readout(self, module: torch.nn.Module, batch: Batch) -> Tensor:
        with self._placement.autocast():
            return module(batch.to(self._placement.device), None)[0]

    def _stacked(self, terms: dict[str, Tensor]) -> Tensor:
        return torch.stack([terms[name].float() for name in self.terms])

    def _forward(
        self, module: torch.nn.Module, batch: Batch, scales: dict[str, float]
    ) -> tuple[Tensor, Tensor]:
        with self._placement.autocast():
            loss, terms = module(batch.to(self._placement.device), scales)
        return loss, self._stacked(terms)

    def _counts(self, batches: list[Batch]) -> tuple[dict[str, float], int]:
        each = [self._criterion.counts(batch) for batch in batches]
        mine = [float(sum(counts[name] for counts in each)) for name in self.terms]
        *totals, tokens = self._workers.all_reduce(
            [*mine, sum(batch.input_tokens for batch in batches)]
        )
        return dict(zip(self.terms, totals, strict=True)), int(tokens)

    def _no_sums(self) -> Tensor:
        dtype = self._placement.traits.widest_float
        return torch.zeros(len(self.terms), device=self._placement.device, dtype=dtype)

    def _seed_dropout(self, update: int, micro_batch: int) -> None:
        seeds = np.random.SeedSequence([self.settings.seed, update, micro_batch])
        self._placement.seed(int(seeds.generate_state(1)[0]))

    def _named(self, values: list[float]) -> dict[str, float]:
        return dict(zip(self.terms, self._workers.all_reduce(values), strict=True))
