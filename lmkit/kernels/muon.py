"""torch's Muon, at a speed that a CPU and sharded weights can bear."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lmkit.kernels.cpu import native
from lmkit.kernels.linear import linear

# The first three polynomials of Polar Express (Amsel et al., 2025). Together they take singular
# values from a hundredth of the largest upwards to between 0.13 and 1.87.
_POLYNOMIALS = ((8.287, -23.596, 17.300), (4.107, -2.948, 0.545), (3.949, -2.909, 0.552))
_MARGIN, _TINY = 1.02, 1e-12
_STEP_SIZE = 0.18
"""The root mean square of a step, which torch's `match_rms_adamw` comes to as well."""


class Muon(torch.optim.Muon):
    def step(self, closure: Any = None) -> Any:
        with _AtOrthogonalising():
            return super().step(closure)


class QuickMuon(Muon):
    """Muon that on a CPU needs two fifths of the arithmetic, and then evens out the rows."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        if not group["params"][0].is_cpu:
            return super().step(closure)
        for weight in (each for each in group["params"] if each.grad is not None):
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
            update = _on_whole(_direction, weight.grad.lerp(momentum, group["momentum"]))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.add_(update, alpha=-group["lr"])
        return None


def _direction(momentum: Tensor) -> Tensor:
    rows = F.normalize(roughly_orthogonal(momentum), dim=1, eps=1e-4)
    return rows.mul_(_STEP_SIZE * rows.size(1) ** 0.5)


def roughly_orthogonal(matrix: Tensor) -> Tensor:
    """Iterates on the small Gram matrix, so that only two matmuls have the long side."""
    is_tall = matrix.size(0) > matrix.size(1)
    x = matrix / matrix.norm().clamp(min=_TINY)
    gram = linear(x.T, x.T) if is_tall else linear(x, x)
    square = linear(gram, gram)
    # A far closer bound on the largest eigenvalue than the trace is.
    bound = _MARGIN * square.norm().sqrt().clamp(min=_TINY)
    gram, square = gram / bound, square / bound**2
    whitening = None
    for step, (a, b, c) in enumerate(_POLYNOMIALS, 1):
        factor = square.mul_(c).add_(gram, alpha=b)
        factor.diagonal().add_(a)
        whitening = factor / bound.sqrt() if whitening is None else linear(factor, whitening)
        if step < len(_POLYNOMIALS):
            gram = linear(linear(factor, gram), factor)
            square = linear(gram, gram)
    assert whitening is not None
    return linear(x, whitening) if is_tall else linear(whitening, x.T)


def _on_whole(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """A sharded tensor is gathered once."""
    if not hasattr(tensor, "device_mesh"):
        return function(tensor)
    from torch.distributed.tensor import distribute_tensor

    whole = function(tensor.full_tensor())
    return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)


class _AtOrthogonalising(TorchFunctionMode):
    """Steps in where Muon casts an update to bf16, and at the matmuls that orthogonalise it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.matmul, Tensor.__matmul__) and native.kernels_for(*args):
            return linear(args[0], args[1].T)
        if func is torch.addmm and native.kernels_for(*args):
            matmul = linear(args[1], args[2].T).mul_(kwargs.get("alpha", 1))
            return matmul.add_(args[0], alpha=kwargs.get("beta", 1))
        if func is not Tensor.bfloat16 and kwargs.get("dtype") is not torch.bfloat16:
            return func(*args, **kwargs)
        # Most CPUs only emulate bf16, at several times the cost.
        update = args[0].clone() if args[0].is_cpu else func(*args, **kwargs)
        if not hasattr(update, "device_mesh"):
            return update
        from torch.distributed.tensor import Replicate

        # Gathered once, or else each of the matmuls that follow would exchange it again.
        return update.redistribute(placements=[Replicate()])
