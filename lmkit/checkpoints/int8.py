"""Stores a model's large matrices in 8 bits."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lmkit.checkpoints.tensor_files import LazyTensors
from lmkit.nn.config import ModelConfig

_SCALES = ".scales"
_RUN = 512
"""So many inputs share a scale, as in the kernels, which then round them no further."""
_TABLES = ("embedding.weight", "table.weight")


def quantized(weights: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """The blocks' matrices and the token tables. The rest is small, and stays as it is."""
    stored = dict(weights)
    for name, weight in weights.items():
        is_table = name.endswith(_TABLES)
        if is_table and config.pre_norm and (config.causal or config.decoder_layers):
            # A few numbers of such a model's last state are huge, and would magnify the rounding.
            stored[name] = weight.half() if weight.abs().max() < 6e4 else weight
        elif is_table or (".blocks." in name and weight.ndim == 2):
            runs = weight.split(_RUN, 1)
            scales = [run.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127 for run in runs]
            levels = [(run / scale).round() for run, scale in zip(runs, scales, strict=True)]
            stored[name], stored[name + _SCALES] = (
                torch.cat(levels, 1).to(torch.int8),
                torch.cat(scales, 1),
            )
    return stored


def dequantized(stored: Mapping[str, Tensor]) -> LazyTensors:
    def read(name: str) -> Tensor:
        weight = stored[name].float()
        if name + _SCALES in stored:
            for run, scale in zip(weight.split(_RUN, 1), stored[name + _SCALES].T, strict=False):
                run.mul_(scale[:, None])
        return weight

    return LazyTensors({x: partial(read, x) for x in stored if not x.endswith(_SCALES)})
