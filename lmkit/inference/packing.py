"""Lays a model's weights out for inference on its processor."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.kernels import native
from lmkit.kernels.devices import Placement
from lmkit.kernels.logits import Logits
from lmkit.kernels.native_linear import NativeLinear, NativeTable
from lmkit.kernels.packed_linear import (
    absorbs,
    has_int8,
    pack_linear_layers,
    packed_linear,
)
from lmkit.kernels.unread import read_weights, values_of
from lmkit.models.model import Model
from lmkit.nn.block import FeedForward


def pack(
    model: Model, placement: Placement, generating: bool, one_row: bool, lasting: bool
) -> Callable[[Tensor], Tensor] | None:
    """Changes the model in place. For one that is `generating`, it returns the way to its logits.

    With oneDNN, packed weights are faster for any number of rows but one. It keeps memory for
    each size of batch, which a `lasting` model avoids, unless int8 would then round otherwise.
    """
    if (int8 := placement.precision == "int8") and not has_int8():
        raise LmkitError("this build of torch has no kernel for --precision int8; use fp32")
    packs = int8 or not one_row or bool(native.library())
    model.eval().requires_grad_(False)
    if not (placement.is_host and placement.dtype == torch.float32):
        _move(model, placement)
    # The largest weight comes first, while there is little else in memory beside its copy.
    product = _packed_table(model, int8) if generating and packs else None
    read_weights(model.embedding, Tensor.contiguous)  # It is too large to copy.
    if packs and placement.dtype == torch.float32:
        _pack_layers(model, int8, few_rows=generating or (lasting and not int8))
    read_weights(model)
    return logits_of(model, placement, product) if generating else None


def _move(model: Model, placement: Placement) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and ".blocks." in name:
            read_weights(layer, lambda x: x.to(placement.dtype).contiguous().to(placement.device))
            layer.to(placement.dtype)
    read_weights(model, lambda x: x.contiguous().to(placement.device))
    model.to(placement.device)


def _pack_layers(model: Model, int8: bool, few_rows: bool) -> None:
    pack_linear_layers(model, int8, few_rows)
    for part in list(model.modules()):
        if (
            isinstance(part, FeedForward)
            and not part.gated
            and absorbs(part.input, part.activation)
        ):
            part.activation = nn.Identity()


def _packed_table(model: Model, int8: bool) -> nn.Module | None:
    # A pre-norm model's last state has numbers hundreds of times the rest, which round to nothing.
    head, int8 = model.vocabulary_head, int8 and not model.config.pre_norm
    product = packed_linear(
        values_of(model.output_table), values_of(head.bias), int8, few_rows=True
    )
    if isinstance(product, NativeLinear) and not int8:
        name = "heads.vocabulary.table" if head.table else "embedding"
        model.set_submodule(name, NativeTable(product))
    return product


def logits_of(
    model: Model, placement: Placement, packed: nn.Module | None = None
) -> Callable[[Tensor], Tensor]:
    head = model.vocabulary_head
    with placement.autocast():
        product = packed or Logits(model.output_table, head.bias)
    return lambda states: product(head.transform(states).float())
