"""LoRA's options, and the split of a model's weights into the base's and the adapter's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from lmkit.nn.config import ModelConfig
from lmkit.nn.lora import is_adapter
from lmkit.options import option

ROW_PER_TOKEN = ("embedding.weight", "heads.vocabulary.bias", "heads.vocabulary.table.weight")
_ADDED = "added."


@dataclass(frozen=True)
class LoraOptions:
    """LoRA"""

    lora_rank: int | None = option(
        None, "Train only adapters of this rank, and the task's head.", minimum=1, maximum=4096
    )
    lora_alpha: float | None = option(
        None, "Adapters are scaled by alpha / rank. Default: 2 x rank.", minimum=0
    )
    lora_dropout: float = option(0.0, "On an adapter's input.", minimum=0, maximum=0.99)
    lora_targets: tuple[Literal["query", "key", "value", "output", "feed-forward"], ...] = option(
        ("query", "value"), "The matrices to adapt."
    )

    def apply(self, config: ModelConfig) -> ModelConfig:
        alpha = 2.0 * (self.lora_rank or 0) if self.lora_alpha is None else self.lora_alpha
        return replace(config, **asdict(replace(self, lora_alpha=alpha)))


def is_trained_with_adapters(name: str, base: Mapping[str, Any]) -> bool:
    """Whether LoRA trains this weight. `base` is as in `Metadata.base`."""
    if name.startswith("heads.vocabulary"):
        return bool(base.get("lacks_vocabulary_head"))
    return is_adapter(name) or name.startswith(("heads.", "pooler."))


def frozen_rows(base: Mapping[str, Any]) -> dict[str, int]:
    """The weights of which LoRA trains only the new tokens' rows, and how many rows come before."""
    names = ROW_PER_TOKEN if base.get("trains_new_tokens") else ()
    return {name: base["tokens"] for name in names if not is_trained_with_adapters(name, base)}


def split_off_adapter(
    weights: Mapping[str, Tensor], described: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What the base model has, and what fine-tuning added to it: rows for new tokens included."""
    base = {x: weights[x] for x in weights if not is_trained_with_adapters(x, described)}
    added = {name: weight for name, weight in weights.items() if name not in base}
    for name in base.keys() & ROW_PER_TOKEN:
        added[_ADDED + name] = base[name][described["tokens"] :].clone()
        base[name] = base[name][: described["tokens"]]
    return base, added


def join_adapter(
    base: Mapping[str, Tensor], added: Mapping[str, Tensor], with_vocabulary: bool, tokens: int
) -> dict[str, Tensor]:
    """`tokens` is the number of rows that the base's tables supply."""
    unused = ("pooler.", "heads.")
    kept = ("heads.vocabulary",) if with_vocabulary else ()
    weights = {x: base[x] for x in base if x.startswith(kept) or not x.startswith(unused)}
    for name in added:
        own = name.removeprefix(_ADDED)
        is_rows = own != name and own in weights
        weights[own] = torch.cat([weights[own][:tokens], added[name]]) if is_rows else added[name]
    return weights
