"""torch's Muon, at a speed that a CPU can bear."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Muon(torch.optim.Muon):
    def step(self, closure: Any = None) -> Any:
        with _WithoutBf16() if self.param_groups[0]["params"][0].is_cpu else nullcontext():
            return super().step(closure)


class _WithoutBf16(TorchFunctionMode):
    """Muon orthogonalises in bf16, which most CPUs only emulate, at several times the cost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.bfloat16 or kwargs.get("dtype") is torch.bfloat16:
            return args[0].clone()
        return func(*args, **kwargs)
