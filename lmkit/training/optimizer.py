"""AdamW with the papers' schedules, and its state under the names of the weights."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.training.options import OptimizerOptions
from lmkit.training.parallel import laid_out_like, whole

# After this many steps Adam's bias correction is exactly 1.
_PAST_CORRECTION = 2.0**24


def learning_rate(options: OptimizerOptions, update: int, total: int) -> float:
    """The rate of the update that has this number, counted from 1."""
    warmup, kind = options.warmup_updates or 0, options.lr_scheduler
    rise = min(update / warmup, 1.0) if warmup else 1.0
    # Counted from the update's start, so that the last one still has a rate above 0.
    of_all = (update - 1) / total
    of_rest = max(update - 1 - warmup, 0) / max(total - warmup, 1)
    factors = {
        "linear": 1 - of_rest,
        "cosine": (1 + math.cos(math.pi * of_rest)) / 2,
        "inverse-sqrt": min(math.sqrt(max(warmup, 1) / update), 1.0),
        "constant": 1.0,
        "bert": 1 - of_all if update > warmup else 1.0,
        "gpt-linear": 1 - of_all,
        "gpt-cosine": (1 + math.cos(math.pi * of_all)) / 2,
    }
    return (options.lr or 0.0) * rise * factors[kind or "linear"]


class Optimizer:
    """Frozen weights, and those that a task never uses, get no state and no decay."""

    def __init__(self, model: nn.Module, options: OptimizerOptions) -> None:
        self.options = options
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        groups = [
            {
                "params": [
                    w for w in self.weights.values() if (w.ndim > 1 or options.decay_all) == decayed
                ],
                "weight_decay": options.weight_decay * decayed,
            }
            for decayed in (True, False)
        ]
        self._adam = torch.optim.AdamW(
            groups, betas=options.betas, eps=options.adam_eps or 0, fused=True
        )

    def step(self, rate: float, loss_scale: float) -> float:
        """Apply and clear the gradients. Returns their norm; if that is not finite, skips them."""
        used = [weight for weight in self.weights.values() if weight.grad is not None]
        grads = [weight.grad for weight in used if weight.grad is not None]
        norm = whole(nn.utils.get_total_norm(grads)).item() / loss_scale
        if math.isfinite(norm):
            factor = (
                min(self.options.clip_norm / (norm + 1e-6), 1.0) if self.options.clip_norm else 1.0
            )
            if factor != loss_scale:
                torch._foreach_mul_(grads, factor / loss_scale)
            for weight in used:
                if not self.options.bias_correction and weight not in self._adam.state:
                    self._start_uncorrected(weight)
            for group in self._adam.param_groups:
                group["lr"] = rate
            self._adam.step()
        self._adam.zero_grad()
        return norm

    def _start_uncorrected(self, weight: Tensor) -> None:
        self._adam.state[weight] = {
            "step": torch.tensor(_PAST_CORRECTION, device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.weights.items():
            for part, tensor in self._adam.state.get(weight, {}).items():
                yield f"{name}.{part}", tensor

    def load(self, state: Mapping[str, Tensor]) -> None:
        for key in state:
            name, _, part = key.rpartition(".")
            weight, tensor = self.weights.get(name), state[key]
            if weight is None or (part != "step" and tensor.shape != weight.shape):
                raise LmkitError(f"the checkpoint's optimiser state does not fit the model: {key}")
            placed = tensor.to(weight.device) if part == "step" else laid_out_like(tensor, weight)
            self._adam.state[weight][part] = placed
