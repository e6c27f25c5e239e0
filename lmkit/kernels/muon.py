"""torch's Muon, at a speed that a CPU and sharded weights can bear."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Muon(torch.optim.Muon):
    def step(self, closure: Any = None) -> Any:
        with _AtOrthogonalising():
            return super().step(closure)


class _AtOrthogonalising(TorchFunctionMode):
    """Steps in where Muon casts an update to bf16, just before it orthogonalises it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not Tensor.bfloat16 and kwargs.get("dtype") is not torch.bfloat16:
            return func(*args, **kwargs)
        # Most CPUs only emulate bf16, at several times the cost.
        update = args[0].clone() if args[0].is_cpu else func(*args, **kwargs)
        if not hasattr(update, "device_mesh"):
            return update
        from torch.distributed.tensor import Replicate

        # Gathered once, or else each of the products that follow would exchange it again.
        return update.redistribute(placements=[Replicate()])
