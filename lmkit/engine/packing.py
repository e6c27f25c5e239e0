"""Weight packing: lays a model's weights out for the inference kernels of its device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.kernels.cpu.layers import NativeEmbedding, NativeLinear
from lmkit.kernels.cpu.packed_linear import has_int8, pack_linear_layers, packed_linear
from lmkit.kernels.logits import for_matmul, fp32_matmul
from lmkit.models.model import Model
from lmkit.nn.fusing import fuse_blocks
from lmkit.runtime.devices import Placement
from lmkit.runtime.lazy_weights import read_weights, values_of


def pack_weights(
    model: Model, placement: Placement, generates: bool
) -> Callable[[Tensor], Tensor] | None:
    """Changes a model in place. For one that `generates`, it returns the way to its logits.

    Only the model, the device and the precision choose the kernels, so all callers get the same
    numbers. The model can no longer be trained or saved.
    """
    if (precision := placement.precision) == "int8" and not has_int8():
        raise LmkitError("this build of torch has no kernel for --precision int8; use fp32")
    model.eval().requires_grad_(False)
    if not (placement.is_host and placement.dtype == torch.float32):
        _move(model, placement)
    # The largest weight comes first, while there is little else in memory beside its copy.
    matmul = _packed_embedding(model, precision) if generates else None
    read_weights(model.embedding, Tensor.contiguous)  # It is too large to copy.
    if placement.dtype == torch.float32:
        pack_linear_layers(model, precision, few_rows=generates)
    read_weights(model)
    fuse_blocks(model, model.config.pre_norm)
    return logits_of(model, placement, matmul) if generates else None


def _move(model: Model, placement: Placement) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and ".blocks." in name:
            read_weights(layer, lambda x: x.to(placement.dtype).contiguous().to(placement.device))
            layer.to(placement.dtype)
    read_weights(model, lambda x: x.contiguous().to(placement.device))
    model.to(placement.device)


def _packed_embedding(model: Model, precision: str) -> nn.Module | None:
    # A pre-norm model's last state has numbers hundreds of times the rest, which round to nothing.
    head, int8 = model.vocabulary_head, precision == "int8" and not model.config.pre_norm
    weights = values_of(model.output_embedding), values_of(head.bias)
    matmul = packed_linear(*weights, "int8" if int8 else "fp32", few_rows=True)
    if isinstance(matmul, NativeLinear) and not int8:
        name = "heads.vocabulary.table" if head.table else "embedding"
        model.set_submodule(name, NativeEmbedding(matmul))
    return matmul


def logits_of(
    model: Model, placement: Placement, packed: nn.Module | None = None
) -> Callable[[Tensor], Tensor]:
    """A model's output layer, made ready once for all the steps of generation."""
    head = model.vocabulary_head
    if packed:
        return lambda states: packed(head.transform(states).float())
    embedding, size = model.output_embedding.detach(), model.config.vocab_size
    bias: Tensor | None = head.bias
    if not placement.is_host:  # A CPU would widen a narrow copy again at every step.
        with placement.autocast():
            embedding, bias = for_matmul(embedding, bias)
    return lambda states: fp32_matmul(head.transform(states).float(), embedding, bias)[:, :size]
