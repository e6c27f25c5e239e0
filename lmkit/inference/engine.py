"""Runs one model or an ensemble over many inputs, in batches of similar length."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.data.batching import BatchSize, by_length
from lmkit.data.examples import Batch, Examples, Sequence
from lmkit.errors import LmkitError, not_numbers
from lmkit.inference.decoder import Decoder, Ensemble
from lmkit.inference.search import Hypothesis, run_search
from lmkit.inference.settings import Search
from lmkit.kernels.allocator import is_out_of_memory
from lmkit.kernels.devices import Placement, detach_from_files, in_fp32, to_host
from lmkit.kernels.logits import Logits
from lmkit.kernels.packed_linear import (
    Fp32Linear,
    absorbs,
    int8_kernel,
    pack_linear_layers,
    packed_linear,
    rows_to_add,
)
from lmkit.models.model import Model
from lmkit.nn.block import FeedForward
from lmkit.options import option
from lmkit.progress import log

T = TypeVar("T")

Spread = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]
"""`map`, or a stand-in that shares the items among workers and gives each all the results."""


@dataclass(frozen=True)
class InferenceBatchOptions:
    """Batches"""

    batch_size: int | None = option(
        None,
        "Most inputs at once. Default: what suits the device.",
        aliases=("--max-sentences",),
        minimum=1,
    )
    max_tokens: int | None = option(None, "Most input tokens at once.", minimum=1)


@dataclass(frozen=True)
class Engine:
    """It holds nothing of any request, so any number of threads may share one."""

    models: list[Model]
    placement: Placement
    limits: InferenceBatchOptions = InferenceBatchOptions()
    spread: Spread = map
    packed_logits: tuple[Callable[[Tensor], Tensor], ...] = ()
    """For each model, its way from states to logits, if that has been made ahead."""
    is_packed: bool = False
    """The linear layers are in a CPU kernel's own layout."""

    @classmethod
    def for_inference(
        cls,
        models: list[Model],
        placement: Placement,
        limits: InferenceBatchOptions = InferenceBatchOptions(),
        generating: bool = False,
        one_row: bool = False,
    ) -> Self:
        """Takes over the models, which can then be neither trained nor saved.

        Packed weights are faster for any number of rows but one.
        """
        if (int8 := placement.precision == "int8") and not int8_kernel():
            raise LmkitError("this build of torch has no kernel for --precision int8; use fp32")
        packs, logits = int8 or not one_row, []
        for model in models:
            for name, layer in model.eval().requires_grad_(False).named_modules():
                if isinstance(layer, nn.Linear) and ".blocks." in name:
                    layer.to(placement.dtype)
            model.to(placement.device)
            if packs and placement.dtype == torch.float32:
                _pack(model, int8)
            detach_from_files(model)
            if generating:
                logits.append(_logits_of(model, placement, packs))
        is_packed = any(isinstance(part, Fp32Linear) for part in models[0].modules())
        return cls(models, placement, limits, packed_logits=tuple(logits), is_packed=is_packed)

    def _in_order(
        self, work: Callable[[np.ndarray], list[T]], batches: list[np.ndarray]
    ) -> list[T]:
        results: dict[int, T] = {}
        with torch.no_grad(), self.placement.autocast():
            for indices, outputs in zip(
                batches, self.spread(partial(_in_halves, work), batches), strict=True
            ):
                results.update(zip(indices.tolist(), outputs, strict=True))
        return [results[index] for index in range(len(results))]

    def outputs(
        self,
        examples: Examples,
        read: Callable[[Model, Tensor, Batch], Iterable[Tensor]],
        layers: tuple[int, ...] = (),
    ) -> list[np.ndarray]:
        """What `read` makes of each example's states, averaged over the models."""

        def work(indices: np.ndarray) -> list[np.ndarray]:
            batch = examples.batch(0, 0, indices).to(self.placement.device)
            rows, each = len(batch.tokens.ids), []
            is_filled = self.is_packed and batch.source is None
            tokens = batch.tokens.with_filler(rows_to_add(rows) * is_filled)
            for model in self.models:
                states = model(tokens, batch.source, layers)[:rows].float()
                with in_fp32(states.device):
                    each.append(list(read(model, states, batch)))
            sums = (sum(parts[1:], parts[0].float()) for parts in zip(*each, strict=True))
            found = [values / len(each) for values in to_host(list(sums))]
            # Minus infinity is how a task marks padding.
            if not all((values < np.inf).all() for values in found):
                raise not_numbers()
            return found

        limits = self._given_limits() or BatchSize(None, self.placement.traits.tokens_per_pass)
        return self._in_order(work, by_length(examples.sizes, limits))

    def generate(
        self,
        prompts: list[Sequence],
        numbers: list[int],
        search: Search,
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> list[list[Hypothesis]]:
        """`numbers` are the prompts' places in the whole input, which seed any sampling."""
        positions = min(model.config.positions for model in self.models)
        room = np.array(
            [positions - len(prompt.ids) + (search.query_token is None) for prompt in prompts], int
        )
        sizes = np.array([prompt.size for prompt in prompts], int)
        longest = (search.max_len_a * sizes).astype(int) + (search.max_len or positions)
        limits = np.minimum(room, longest + search.force_end)
        if search.max_total_len:
            limits = np.minimum(
                limits, np.maximum(search.max_total_len - sizes, search.min_len + 1)
            )

        ways = self.packed_logits or [_logits_of(x, self.placement, False) for x in self.models]

        def work(indices: np.ndarray) -> list[list[Hypothesis]]:
            chosen, steps = [prompts[index] for index in indices], int(limits[indices].max())
            members = zip(self.models, ways, strict=True)
            decoder = Ensemble([Decoder(*member, chosen, search, steps) for member in members])
            ids = [prompt.continued_ids for prompt in chosen]
            seeds = [numbers[index] for index in indices]
            outputs = run_search(decoder, ids, limits[indices], seeds, search)
            on_batch(len(indices))
            return outputs

        if given := self._given_limits():
            batches = by_length(sizes, given)
        else:
            entries = sizes + search.width * int(limits.max(initial=0))
            beams = self.placement.traits.open_beams
            fitting = BatchSize(max(beams // search.width, 1), self._cache_entries())
            batches = by_length(entries, fitting)
        return self._in_order(work, batches)

    def _given_limits(self) -> BatchSize | None:
        examples, tokens = self.limits.batch_size, self.limits.max_tokens
        return BatchSize(examples, tokens) if examples or tokens else None

    def _cache_entries(self) -> int:
        """How many tokens' keys and values fit in the memory set aside for them."""
        layers = (block.attention for model in self.models for block in model.stack.layers())
        numbers = sum(2 * each.heads * each.head_width for each in layers)
        share = self.placement.traits.cache_share
        return int(share * self.placement.memory() / (numbers * self.placement.dtype.itemsize))


def _pack(model: Model, int8: bool) -> None:
    pack_linear_layers(model, int8)
    for part in list(model.modules()):
        if (
            isinstance(part, FeedForward)
            and not part.gated
            and absorbs(part.input, part.activation)
        ):
            part.activation = nn.Identity()


def _logits_of(model: Model, placement: Placement, packed: bool) -> Callable[[Tensor], Tensor]:
    head, table = model.vocabulary_head, model.output_table
    fast = packed and packed_linear(table, head.bias, placement.precision == "int8")
    with placement.autocast():
        product = fast or Logits(table, head.bias)
    return lambda states: product(head.transform(states).float())


def _in_halves(work: Callable[[np.ndarray], list[T]], indices: np.ndarray) -> list[T]:
    """A batch that does not fit in memory is done in parts."""
    try:
        return work(indices)
    except (RuntimeError, MemoryError) as error:
        if len(indices) == 1 or not is_out_of_memory(error):
            raise
    # Outside the handler, which holds on to the failed attempt's tensors.
    log.warning("out of memory with %d inputs at once; halving the batch", len(indices))
    return [each for half in np.array_split(indices, 2) for each in _in_halves(work, half)]
