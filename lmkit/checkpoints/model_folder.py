"""lmkit's own checkpoint format: a folder of config.json, model.safetensors and a tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoints import int8, upgrades
from lmkit.checkpoints.tensor_files import open_tensors, save_tensors
from lmkit.errors import LmkitError
from lmkit.io.files import read_consistently, read_versioned, write_json
from lmkit.models.adapters import join_adapter, split_off_adapter
from lmkit.models.building import checked_config, meta_model
from lmkit.models.bundle import Bundle, Metadata
from lmkit.nn.config import ModelConfig
from lmkit.runtime.lazy_weights import defer
from lmkit.tokenization.tokenizer import Tokenizer

FORMAT_VERSION = 1
CONFIG, WEIGHTS, ADAPTER = "config.json", "model.safetensors", "adapter.safetensors"
DEFAULT_SAVE_DIR, BEST, LAST = "checkpoints", "checkpoint_best", "checkpoint_last"


def save_model_folder(
    bundle: Bundle, folder: Path, weights: Mapping[str, Tensor] | None = None, in_int8: bool = False
) -> None:
    """Writes a checkpoint. `weights` stand in for the model's own, where those are sharded."""
    weights = bundle.model.state_dict() if weights is None else weights
    if bundle.config.lora_rank:
        weights, added = split_off_adapter(weights, bundle.metadata.base)
        save_tensors(added, folder / ADAPTER)
    save_tensors(int8.quantized(weights, bundle.config) if in_int8 else weights, folder / WEIGHTS)
    bundle.tokenizer.save(folder)
    purpose = asdict(bundle.metadata)
    purpose["fitted"] = purpose.pop("task_state")
    saved = {"format_version": FORMAT_VERSION, "model": asdict(bundle.config), "purpose": purpose}
    saved |= {"precision": "int8"} if in_int8 else {}
    write_json(folder / CONFIG, saved | ({"origin": bundle.origin} if bundle.origin else {}))


def open_model_folder(folder: Path, load_base: Callable[[str], Bundle] | None = None) -> Bundle:
    """Opens a checkpoint. `load_base` is for a LoRA folder that has only its adapter."""
    saved, tokenizer, files = read_consistently(folder, _opened)
    try:
        config = checked_config(saved["model"])
        metadata = _checked_metadata(upgrades.upgrade_metadata(saved["purpose"], config), config)
    except (KeyError, TypeError, AttributeError, LmkitError) as error:
        raise LmkitError(f"{folder / CONFIG} is damaged: {error}") from error
    if config.lora_rank and load_base and WEIGHTS not in files:
        base = load_base(name := metadata.base["name"])
        if metadata.base["digest"] not in upgrades.digests_of(base, as_lora_base=True):
            raise LmkitError(f"{name} is no longer the model that {folder} adapts")
        files[WEIGHTS] = base.model.state_dict()
    if missing := {WEIGHTS, ADAPTER if config.lora_rank else WEIGHTS} - files.keys():
        raise LmkitError(f"cannot read the weights in {folder / min(missing)}: no such file")
    is_int8 = saved.get("precision") == "int8"
    weights = int8.dequantized(files[WEIGHTS]) if is_int8 else files[WEIGHTS]
    if config.lora_rank:
        has_head, tokens = "vocabulary" in metadata.heads, metadata.base["tokens"]
        weights = join_adapter(weights, files[ADAPTER], has_head, tokens)
    bundle = assemble_bundle(config, weights, tokenizer, metadata, str(folder))
    return replace(bundle, origin=str(saved.get("origin", "")), is_int8=is_int8)


def _opened(folder: Path) -> tuple[dict[str, Any], Tokenizer, dict[str, Mapping[str, Tensor]]]:
    saved = read_versioned(folder / CONFIG, FORMAT_VERSION)
    present = [name for name in (WEIGHTS, ADAPTER) if (folder / name).exists()]
    return saved, Tokenizer.load(folder), {name: open_tensors(folder / name) for name in present}


def _checked_metadata(purpose: dict[str, Any], config: ModelConfig) -> Metadata:
    """pydantic could check the types, but would add a tenth of a second to every command."""
    saved = {"task_state" if name == "fitted" else name: x for name, x in purpose.items()}
    metadata, usual = Metadata(**saved), vars(Metadata())
    for name, value in saved.items():
        kind = type(usual[name])
        if not isinstance(value, (str, kind) if usual[name] is None else kind):
            raise LmkitError(f"{name} cannot be {value!r}")
    for name, outputs in metadata.heads.items():
        if not 0 <= outputs <= 1 << 24:
            raise LmkitError(f"there is no {name} head of {outputs} outputs")
    if config.output_layers and "bilstm" not in metadata.heads:
        raise LmkitError("only a BiLSTM reads output_layers")
    if config.lora_rank and not metadata.base.keys() >= {"name", "digest", "tokens"}:
        raise LmkitError("it does not name the model that it adapts")
    return metadata


def assemble_bundle(
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    metadata: Metadata,
    origin: str,
) -> Bundle:
    """Builds a model around weights that must fit it exactly. They are read by `read_weights`."""
    model = meta_model(config, metadata.heads)
    wanted = model.state_dict(keep_vars=True)
    for problem, names in (
        ("lacks", [name for name in wanted if name not in weights]),
        ("has no place for", [name for name in weights if name not in wanted]),
    ):
        if names:
            raise LmkitError(f"{origin} {problem} {len(names)} weights, such as {names[0]}")
    for name, slot in wanted.items():
        defer(slot, partial(_read_weight, weights, name, slot.shape, origin))
    is_missing = config.source_vocab_size and not tokenizer.source
    is_unused = tokenizer.has_source_vocabulary and not config.source_vocab_size
    if is_missing or is_unused:
        raise LmkitError(f"{origin}: only one of model and tokenizer has a source vocabulary")
    for side, rows in (
        (tokenizer, config.vocab_size),
        (tokenizer.for_sources, config.source_vocab_size or config.vocab_size),
    ):
        if side.ordinary_ids.max(initial=0) >= rows:
            raise LmkitError(f"{origin}: the tokenizer has more tokens than the model has rows")
    return Bundle(model.eval(), tokenizer, metadata)


def _read_weight(
    weights: Mapping[str, Tensor], name: str, shape: torch.Size, origin: str
) -> Tensor:
    if (weight := weights[name].float()).shape != shape:
        raise LmkitError(
            f"{origin}: {name} has the shape {list(weight.shape)}, "
            f"but its {CONFIG} calls for {list(shape)}"
        )
    return weight
