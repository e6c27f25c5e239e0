"""Wraps a model for training: its loss, compilation, recomputation, and DDP or FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from lmkit.criteria.base import Criterion
from lmkit.data.examples import Batch
from lmkit.kernels.cuda.flash_attention import compiles_flash
from lmkit.kernels.linear import use_native_bf16
from lmkit.models.model import Model
from lmkit.nn.block import Block
from lmkit.runtime.distributed import Workers
from lmkit.training.compiling import compile_blocks
from lmkit.training.options import ScaleOptions


class ModelWithLoss(nn.Module):
    """Model and loss as one module, so that the tied token table is used inside `forward`."""

    def __init__(self, model: Model, criterion: Criterion, needs_all_states: bool) -> None:
        """A teacher or a plug-in's criterion may need states that the task itself does not read."""
        super().__init__()
        self.model, self.criterion, self._needs_all_states = model, criterion, needs_all_states

    def forward(
        self, batch: Batch, scales: dict[str, float] | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The batch's part of the update's loss, and the sum of each term.

        With no `scales` it gives the task's readout, and no terms.
        """
        if self._needs_all_states:
            batch = replace(batch, tokens=replace(batch.tokens, wanted=None))
        states = self.criterion.hidden_states(self.model, batch)
        if scales is None:
            return self.criterion.readout(self.model, states, batch), {}
        sums = self.criterion(self.model, states, batch)
        parts = [scales[name] * total for name, total in sums.items() if name in scales]
        return torch.stack(parts).sum(), {name: total.detach() for name, total in sums.items()}


class Parallel:
    """A model wrapped in DDP or FSDP2, or left bare for one worker."""

    def __init__(
        self, objective: ModelWithLoss, sample: Batch, options: ScaleOptions, workers: Workers
    ) -> None:
        self.sharded = options.sharding == "fsdp" and workers.world_size > 1
        blocks = [module for module in objective.modules() if isinstance(module, Block)]
        if workers.placement.is_native_bf16:
            use_native_bf16(objective)
        if options.compile:
            with workers.placement.autocast():
                with_flash = sample.tokens.ranks is None and compiles_flash(
                    workers.placement.device
                )
            compile_blocks(blocks, with_flash)
        if options.checkpoint_activations:
            for block in blocks:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
        self.module: nn.Module = objective
        if self.sharded:
            _shard(objective, blocks, workers)
            return
        objective.to(workers.placement.device)
        if workers.world_size > 1:
            # A task may leave weights unused, as tagging does BERT's pooler.
            self.module = DistributedDataParallel(
                objective, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """DDP exchanges gradients after the last micro-batch. FSDP2 has no room to wait."""
        module = self.module
        waits = more_to_come and isinstance(module, DistributedDataParallel)
        with module.no_sync() if waits else nullcontext():  # type: ignore[operator]
            yield

    def release(self) -> None:
        """FSDP2 keeps the outermost weights whole after a forward pass that has no backward."""
        if self.sharded:
            self.module.reshard()  # type: ignore[operator]


def _shard(objective: ModelWithLoss, blocks: list[Block], workers: Workers) -> None:
    # Imported here, as it takes a second.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(workers.placement.device.type, (workers.world_size,))
    for part in objective.modules():
        if isinstance(part, nn.LSTM):
            # On a GPU this would move the weights away from the memory that FSDP2 fills.
            part.flatten_parameters = lambda: None  # type: ignore[method-assign]
    # autocast's own narrow copies of a block's weights would stay whole until the backward pass.
    narrow = MixedPrecisionPolicy(workers.placement.dtype, torch.float32, cast_forward_inputs=False)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=narrow)
    fully_shard(objective, mesh=mesh)


def unsharded(tensor: Any) -> Tensor:
    """A tensor that may be sharded, in one piece. All workers must ask together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def laid_out_like(tensor: Tensor, weight: Any) -> Tensor:
    """This worker's part of a whole tensor, on the weight's device."""
    if not hasattr(weight, "device_mesh"):
        return tensor.to(weight.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
