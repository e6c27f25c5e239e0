"""Normalisation in the states' precision, also where FSDP2 has gathered narrower weights."""

import torch
from torch import Tensor, nn


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.to(input.dtype)
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class RmsNorm(nn.RMSNorm):
    def forward(self, input: Tensor) -> Tensor:
        return torch.rms_norm(input, self.normalized_shape, self.weight.to(input.dtype), self.eps)
