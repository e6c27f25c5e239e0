"""Writes a model's LoRA adapter as a folder that the PEFT library loads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoints.hf import exporting
from lmkit.checkpoints.hf.peft_adapters import ADAPTER_SETTINGS, PREFIX
from lmkit.checkpoints.tensor_files import save_tensors
from lmkit.errors import LmkitError
from lmkit.io.files import write_json
from lmkit.models.adapters import ROW_PER_TOKEN, is_trained_with_adapters
from lmkit.models.building import model_from_weights
from lmkit.models.bundle import Bundle
from lmkit.models.hf_layout import HfLayout
from lmkit.nn.lora import Adapted, adapted_layers, is_adapter
from lmkit.progress import log

# PEFT's class for question answering loses token_type_ids, so such a model gets no task type.
_TASK_TYPES = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}


def base_of(bundle: Bundle) -> tuple[str, str | None]:
    """The adapted model's name on the hub with its commit, or else its folder's bare name."""
    name = bundle.metadata.base["name"]
    if Path(name).is_absolute():
        return Path(name).name, None
    repository, _, commit = name.partition("@")
    return repository, commit or None


def export_adapter(adapted: Bundle, folder: Path) -> None:
    config, metadata = adapted.config, adapted.metadata
    if not config.lora_rank:
        raise LmkitError("--to peft is for a model that lmkit has trained with --lora-rank")
    weights = {x: y for x, y in adapted.model.state_dict().items() if not is_adapter(x)}
    model = model_from_weights(weights, replace(config, lora_rank=0), metadata.heads)
    bundle = replace(adapted, model=model)
    general = exporting.layout_for_export(bundle)
    layout = general.for_model(config, metadata.task)
    prefix, theirs = (
        exporting.body_prefix(bundle, layout),
        exporting.exported_weights(bundle, layout),
    )

    factors = {
        prefix + name.removesuffix(".weight"): pair
        for path, layer in adapted_layers(adapted.model).items()
        for name, pair in _factors(layer, layout.names(f"{path}.weight")).items()
    }
    saved = {
        f"{x}.lora_{y}.weight": z
        for x, pair in factors.items()
        for y, z in zip("AB", pair, strict=True)
    }
    trained = _trained(bundle, layout, prefix)
    saved |= {name: theirs[name] for name in trained if name in theirs}
    save_tensors(
        {PREFIX + x: saved[x].clone() for x in saved}, folder / "adapter_model.safetensors"
    )

    # A matrix that holds several of lmkit's has their ranks together, at the same scale.
    ranks = {
        name: len(down) for name, (down, _) in factors.items() if len(down) != config.lora_rank
    }
    heads = {
        x.partition(".")[0] for x in trained if x in theirs and trained[x].startswith("heads.")
    }
    matrix = f"{next(iter(adapted_layers(adapted.model)))}.weight"
    name, commit = base_of(adapted)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(bundle, general),
        "base_model_name_or_path": name,
        "revision": commit,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "lora_dropout": config.lora_dropout,
        "target_modules": list(factors),
        "rank_pattern": ranks,
        "alpha_pattern": {x: config.lora_alpha * ranks[x] / config.lora_rank for x in ranks},
        "fan_in_fan_out": layout.imported_weight(matrix, torch.empty(1, 2)).shape == (2, 1),
        "modules_to_save": None
        if "vocabulary" in metadata.heads
        else sorted(heads - {prefix[:-1]}) or None,
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_SETTINGS, settings)
    exporting.export_beside_weights(bundle, general, folder)
    if not commit:
        log.warning(
            "its base is the local model %s, which peft needs in transformers' format", name
        )


def _factors(layer: Adapted, names: list[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """A and B for each of their matrices that make up this layer, and that it adapts."""
    own, size = layer.state_dict(), layer.out_features // len(layer.parts)
    found: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for part in layer.lora_a:
        up, first = (
            torch.zeros(layer.out_features, len(down := own[f"lora_a.{part}.weight"])),
            layer.parts.index(part) * size,
        )
        up[first : first + size] = own[f"lora_b.{part}.weight"]
        owners = torch.arange(layer.out_features).chunk(len(names))
        for name, rows in zip(names, owners, strict=True):
            if rows[0] < first + size and rows[-1] >= first:
                found.setdefault(name, []).append((down, up[rows]))
    return {
        name: (torch.cat([down for down, _ in pairs]), torch.cat([up for _, up in pairs], 1))
        for name, pairs in found.items()
    }


def _trained(bundle: Bundle, layout: HfLayout, prefix: str) -> dict[str, str]:
    """Their names, to ours, of the weights that are not the base's."""
    base, ours = bundle.metadata.base, bundle.model.state_dict()
    exported = layout.exported_weights(dict(ours), bundle.config, bundle.tokenizer.ids)
    has_new_rows = base["tokens"] < bundle.config.vocab_size

    def is_own(name: str) -> bool:
        # An export may move a head's bias into the norm before it.
        is_moved = name.endswith("norm.bias") and not torch.equal(exported[name], ours[name])
        return (
            is_trained_with_adapters(name, base)
            or is_moved
            or (has_new_rows and name in ROW_PER_TOKEN)
        )

    return {
        each if name.startswith("heads.") else prefix + each: name
        for name in ours
        if name in exported and is_own(name) and not name.startswith("heads.pair")
        for each in layout.names(name)
    }


def _task_type(bundle: Bundle, layout: HfLayout) -> str | None:
    if bundle.metadata.generation:
        return "SEQ_2_SEQ_LM" if bundle.config.decoder_layers else "CAUSAL_LM"
    return _TASK_TYPES.get(exporting.class_ending(bundle, layout))
