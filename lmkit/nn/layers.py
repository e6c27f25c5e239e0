"""The plain layers that a block is built from."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lmkit.kernels.linear import Linear
from lmkit.nn.config import ModelConfig

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu-tanh": partial(nn.GELU, approximate="tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class LayerNorm(nn.LayerNorm):
    """In the states' precision, as is `RmsNorm`, also where FSDP2 has gathered narrower weights."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input.dtype)
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RmsNorm(nn.RMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return torch.rms_norm(input, self.normalized_shape, self.weight.to(input.dtype), self.eps)


class Layers:
    """Makes linear layers, norms and activations for a configuration."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @property
    def table_width(self) -> int:
        """Of the vectors for tokens, positions and segments."""
        return self.config.width

    @property
    def head_width(self) -> int:
        return self.config.width // self.config.heads

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return Linear(inputs, outputs)

    def activation(self) -> nn.Module:
        return ACTIVATIONS[self.config.activation]()

    def norm(self, width: int) -> nn.Module:
        return LayerNorm(width, self.config.norm_eps)
