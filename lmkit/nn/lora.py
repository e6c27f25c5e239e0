"""Low-rank adapters (Hu et al., 2021): a frozen weight W acts as W + (alpha / rank) B A."""

import torch
from torch import Tensor, nn

from lmkit.kernels.dropout import Dropout
from lmkit.kernels.linear import Linear
from lmkit.nn.config import ModelConfig

# A fused projection holds several of the paper's matrices, and each gets an adapter of its own.
_PARTS = {
    "attention.qkv": ("query", "key", "value"),
    "source_attention.query": ("query",),
    "source_attention.kv": ("key", "value"),
    "attention.output": ("output",),
    "feed_forward.input": ("feed-forward",),
    "feed_forward.output": ("feed-forward",),
}


class Adapted(Linear):
    def __init__(self, layer: Linear, parts: tuple[str, ...], config: ModelConfig) -> None:
        outputs, inputs = layer.weight.shape
        super().__init__(inputs, outputs, layer.bias is not None)
        rank = config.lora_rank
        self.parts, self.scale = parts, config.lora_alpha / rank
        chosen = [part for part in parts if part in config.lora_targets]
        self.lora_dropout = Dropout(config.lora_dropout)
        self.lora_a = nn.ModuleDict({part: nn.Linear(inputs, rank, False) for part in chosen})
        self.lora_b = nn.ModuleDict(
            {part: nn.Linear(rank, outputs // len(parts), False) for part in chosen}
        )

    def forward(self, input: Tensor) -> Tensor:
        dropped = self.lora_dropout(input)
        outputs = list(super().forward(input).chunk(len(self.parts), dim=1))
        for part in self.lora_a:
            place, narrow = self.parts.index(part), self.scale * self.lora_a[part](dropped)
            outputs[place] = outputs[place] + self.lora_b[part](narrow)
        return torch.cat(outputs, dim=1)

    def fresh_adapters(self) -> dict[str, Tensor]:
        """B is zero, so training starts from the unchanged model."""
        slots = self.named_parameters()
        weights = {name: torch.zeros(slot.shape) for name, slot in slots if is_adapter(name)}
        for name, weight in weights.items():
            if name.startswith("lora_a"):
                weight.uniform_(-(self.in_features**-0.5), self.in_features**-0.5)
        return weights

    def merged_weight(self) -> Tensor:
        weight, own = self.weight.detach().clone(), self.state_dict()
        for part in self.lora_a:
            change = own[f"lora_b.{part}.weight"] @ own[f"lora_a.{part}.weight"]
            weight.chunk(len(self.parts))[self.parts.index(part)].add_(change, alpha=self.scale)
        return weight


def is_adapter(name: str) -> bool:
    return "lora_" in name


def add_adapters(model: nn.Module, config: ModelConfig) -> None:
    """For a model that has no weights yet."""
    for name, layer in list(model.named_modules()):
        parts = next((parts for ending, parts in _PARTS.items() if name.endswith(ending)), ())
        if isinstance(layer, Linear) and set(parts) & set(config.lora_targets):
            model.set_submodule(name, Adapted(layer, parts, config))


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapted)}
