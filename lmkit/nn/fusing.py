"""Gives each half of a block to one native call, once the model's weights are packed."""

from typing import Any

from torch import nn

from lmkit.kernels.activations import name_of
from lmkit.kernels.cpu.layers import FusedLayers, NativeLinear
from lmkit.nn.block import FeedForward, Residual
from lmkit.nn.layers import LayerNorm, RmsNorm


def fuse_blocks(model: nn.Module) -> None:
    """A part whose norm, activation or arithmetic is a family's own stays as it is."""
    for part in model.modules():
        if _is_plain(part, Residual, "forward", "merge") and _has_native_tail(part):
            _fuse(part, model.config.pre_norm)  # type: ignore[union-attr]


def _is_plain(part: nn.Module, kind: type, *methods: str) -> bool:
    own = type(part)
    return issubclass(own, kind) and all(getattr(own, x) is getattr(kind, x) for x in methods)


def _has_native_tail(part: Any) -> bool:
    is_known = type(part.norm) in (LayerNorm, RmsNorm) and part.norm.weight is not None
    return is_known and isinstance(part.output, NativeLinear)


def _fuse(part: Any, pre_norm: bool) -> None:
    before, after = (part.norm, None) if pre_norm else (None, part.norm)
    if (
        _is_plain(part, FeedForward, "branch")
        and isinstance(part.input, NativeLinear)
        and (activation := name_of(part.activation))
    ):
        whole = FusedLayers(part.output, part.input, activation, part.gated, before, after)
        part.forward = lambda x: whole(x, x)
    else:
        tail = FusedLayers(part.output, after=after)
        part.merge = lambda x, branch: tail(branch, x)
