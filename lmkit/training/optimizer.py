"""AdamW or Muon with the papers' schedules, and their state under the names of the weights."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from lmkit.errors import LmkitError
from lmkit.kernels.muon import Muon, QuickMuon
from lmkit.training.options import OptimizerOptions
from lmkit.training.parallel import laid_out_like, unsharded
from lmkit.training.shards import Shards

# After this many steps Adam's bias correction is exactly 1.
_PAST_CORRECTION = 2.0**24
_LAST_LAYER = "heads.classifier.output."
_MUONS = {"muon": Muon, "quick-muon": QuickMuon}


def learning_rate(options: OptimizerOptions, update: int, total: int) -> float:
    """The rate of the update that has this number, counted from 1."""
    warmup, kind = options.warmup_updates or 0, options.lr_scheduler
    rise = min(update / warmup, 1.0) if warmup else 1.0
    # Counted from the update's start, so that the last one still has a rate above 0.
    progress = (update - 1) / total
    progress_after_warmup = max(update - 1 - warmup, 0) / max(total - warmup, 1)
    factors = {
        "linear": 1 - progress_after_warmup,
        "cosine": (1 + math.cos(math.pi * progress_after_warmup)) / 2,
        "inverse-sqrt": min(math.sqrt(max(warmup, 1) / update), 1.0),
        "constant": 1.0,
        "wsd": min((1 - progress) / options.decay_ratio, 1.0),
        "bert": 1 - progress if update > warmup else 1.0,
        "gpt-linear": 1 - progress,
        "gpt-cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return (options.lr or 0.0) * rise * factors[kind or "linear"]


def state_bytes(model: nn.Module, options: OptimizerOptions) -> int:
    """AdamW keeps two numbers for each one that it trains, and Muon keeps one."""
    trained = {name: w for name, w in model.named_parameters() if w.requires_grad}
    has_muon = options.optimizer in _MUONS
    return sum(w.nbytes * (2 - (has_muon and _is_for_muon(x, w))) for x, w in trained.items())


def _is_for_muon(name: str, weight: Tensor) -> bool:
    return weight.ndim == 2 and ".blocks." in name


class Optimizer:
    """AdamW, and Muon if it is chosen. Frozen and unused weights get no state and no decay."""

    def __init__(
        self, model: nn.Module, options: OptimizerOptions, frozen_rows: Mapping[str, int]
    ) -> None:
        """`frozen_rows` names weights whose first rows stay as they are, and says how many."""
        self.options = options
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._tables: dict[Tensor, Tensor] = {}
        """The whole weight, for each view of its last rows that stands in for it."""
        for name in self.weights.keys() & frozen_rows.keys():
            if unsharded(table := self.weights[name]) is not table:
                raise LmkitError("LoRA with new tokens cannot go with --sharding fsdp; use ddp")
            self.weights[name] = nn.Parameter(table.detach()[frozen_rows[name] :])
            self._tables[self.weights[name]] = table
        kind, decay = _MUONS.get(options.optimizer), options.weight_decay
        hidden = [w for name, w in self.weights.items() if _is_for_muon(name, w)]
        self._parts: list[torch.optim.Optimizer] = [_muon(kind, hidden, decay)] if kind else []
        self._owners: dict[Tensor, Any] = {
            weight: muon for muon in self._parts for weight in hidden
        }
        rest = [weight for weight in self.weights.values() if weight not in self._owners]
        embeddings = {w for name, w in self.weights.items() if name.endswith("embedding.weight")}
        last = [
            w
            for name, w in self.weights.items()
            if options.head_lr and name.startswith(_LAST_LAYER)
        ]
        apart = embeddings.union(last)
        usual = [w for w in rest if w not in apart]
        decayed = [w for w in usual if w.ndim > 1 or options.decay_all]
        exempt = [w for w in usual if not (w.ndim > 1 or options.decay_all)]
        groups: list[dict[str, Any]] = [
            {"params": decayed, "weight_decay": decay},
            {"params": exempt, "weight_decay": 0},
        ]
        if options.head_lr and options.lr:
            groups.append(
                {"params": last, "weight_decay": 0, "scale": options.head_lr / options.lr}
            )
        # A rare token's vector has few chances to move. The table decays no faster for that.
        scale = options.embedding_lr_scale
        groups.append(
            {
                "params": [w for w in rest if w in embeddings],
                "weight_decay": decay / scale,
                "scale": scale,
            }
        )
        self._adam = torch.optim.AdamW(
            groups, betas=options.betas, eps=options.adam_eps or 0, fused=True
        )
        self._owners |= dict.fromkeys(rest, self._adam)
        self._parts.append(self._adam)

    def clip(self, scaler: GradScaler) -> Tensor:
        """Unscale and clip the gradients. Returns the norm that they had, still on the device."""
        for rows, table in self._tables.items():
            rows.grad = None if table.grad is None else table.grad[-len(rows) :]
        used = {weight: weight.grad for weight in self.weights.values() if weight.grad is not None}
        for part in self._parts:
            scaler.unscale_(part)
        norm = unsharded(nn.utils.get_total_norm(used.values()))
        if self.options.clip_norm:
            nn.utils.clip_grads_with_norm_(used, self.options.clip_norm, norm)
        if not self.options.bias_correction:
            self._start_uncorrected(used)
        return norm

    def step(self, rate: float, skip: bool = False) -> None:
        """Apply the gradients, and clear them."""
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate * group.get("scale", 1)
            if not skip:
                part.step()
            part.zero_grad()
        for table in self._tables.values():
            table.grad = None

    def _start_uncorrected(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if self._owners[weight] is self._adam and weight not in self._adam.state:
                self._adam.state[weight] = {
                    "step": torch.full((), _PAST_CORRECTION, device=weight.device),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }

    def state(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.weights.items():
            for part, tensor in self._owners[weight].state.get(weight, {}).items():
                yield f"{name}.{part}", tensor

    def load(self, saved: Mapping[str, Tensor] | Shards) -> None:
        shapes = saved.shapes if isinstance(saved, Shards) else {x: saved[x].shape for x in saved}
        slots = {key: self._new_slot(key, shape) for key, shape in shapes.items()}
        if isinstance(saved, Shards):
            saved.read_into(slots)
            return
        for key, slot in slots.items():
            slot.copy_(laid_out_like(saved[key], slot))

    def _new_slot(self, key: str, shape: torch.Size) -> Tensor:
        name, _, part = key.rpartition(".")
        if (weight := self.weights.get(name)) is None or shape != (
            () if part == "step" else weight.shape
        ):
            raise LmkitError(
                f"the checkpoint's optimiser state is incomplete, or does not fit the model: {key}"
            )
        slot = torch.zeros((), device=weight.device) if part == "step" else torch.zeros_like(weight)
        self._owners[weight].state[weight][part] = slot
        return slot


def _muon(kind: type[Muon], matrices: list[nn.Parameter], decay: float) -> Muon:
    if not matrices:
        raise LmkitError("--optimizer muon is for the blocks' matrices, and this run trains none")
    # Its steps are scaled to the size of AdamW's, so that one rate and one decay serve both.
    return kind(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw")
