"""Builds a model from a configuration, with no weights, given weights or random ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmkit.errors import LmkitError
from lmkit.models.family import Family
from lmkit.models.heads import make_head
from lmkit.models.model import Model
from lmkit.nn.config import ModelConfig
from lmkit.nn.lora import add_adapters
from lmkit.options import parse_flags, resolve
from lmkit.registry import families
from lmkit.runtime.devices import host_memory


def family_named(name: str) -> type[Family]:
    return families[name]


def family_of(config: ModelConfig) -> Family:
    return family_named(config.family)(config)


def checked_config(values: Mapping[str, Any]) -> ModelConfig:
    kind = family_named(str(values.get("family") or ModelConfig.family)).Config
    config = resolve(kind, parse_flags(values, [kind], "a model"))
    config.check()
    if config.source_vocab_size and not config.decoder_layers:
        raise LmkitError("sources with a vocabulary of their own need an encoder, as BART has")
    return config


class _NoInitialisation(TorchFunctionMode):
    """Skips torch.nn.init, which on a meta tensor takes a second to import torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return None
        return func(*args, **(kwargs or {}))


def meta_model(config: ModelConfig, heads: Mapping[str, int]) -> Model:
    """A model whose parameters have shapes but take no memory."""
    family = family_of(config)
    with torch.device("meta"), _NoInitialisation():
        model = family.body()
        if config.lora_rank:
            add_adapters(model, config)
        for name, outputs in heads.items():
            model.heads[name] = make_head(family, name, outputs)
    return model


def model_from_weights(
    weights: Mapping[str, Tensor], config: ModelConfig, heads: Mapping[str, int]
) -> Model:
    model = meta_model(config, heads).eval()
    model.load_state_dict(weights, assign=True)
    return model


def initialise(module: nn.Module, family: Family, prefix: str = "") -> None:
    """Give a module random weights. `prefix` is its path in the model."""
    size = sum(slot.numel() for slot in module.parameters())
    if 4 * size > host_memory():
        raise LmkitError(
            f"{size:,} parameters do not fit in this machine's memory; "
            "choose a smaller --arch, --layers, --width or --positions"
        )
    weights = {name: torch.zeros(slot.shape) for name, slot in module.state_dict().items()}
    for name, weight in weights.items():
        if weight.ndim > 1:
            family.initialise_matrix(prefix + name, weight)
        elif name.endswith("norm.weight"):
            weight.fill_(1)
    module.load_state_dict(weights, assign=True)
    for part in module.modules():
        if isinstance(part, nn.LSTM):
            # A Transformer's small weights would let little through the gates.
            part.reset_parameters()
