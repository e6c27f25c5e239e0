"""Merges a LoRA adapter of the PEFT library into the weights that lie beside it."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.tensor_files import LazyTensors
from lmkit.errors import LmkitError

ADAPTER_SETTINGS = "adapter_config.json"
PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|magnitude_vector(?:\.weight)?)")
_NOT_MERGED = ("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config")
_CHANGING_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")


def with_adapter(files: HfFiles, base: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The weights as transformers has them once it has loaded the folder."""
    if not (settings := files.json(ADAPTER_SETTINGS)):
        return base
    if obstacle := _obstacle(settings):
        raise _unmerged(files, obstacle)
    added = files.weights(names=("adapter_model.safetensors", "adapter_model.bin"))
    readers: dict[str, Callable[[], Tensor]] = {
        name: partial(base.__getitem__, name) for name in base
    }
    factors: dict[str, dict[str, Tensor]] = {}
    for stored in added:
        name = stored.removeprefix(PREFIX).replace(".base_layer.", ".")
        if re.search(r"\.(modules_to_save|original_module)\.", name):
            continue  # With bias = "all", a head's bias is stored under these names as well.
        if found := _FACTOR.fullmatch(name):
            factors.setdefault(found[1], {})[found[2][0]] = added[stored]
        else:  # A head or a bias that was trained whole.
            readers[_in_base(name, base, files)] = partial(added.__getitem__, stored)
    for module, parts in factors.items():
        if not parts.keys() >= {"A", "B"}:
            raise _unmerged(files, f"half of the adapter for {module}")
        name = _in_base(f"{module}.weight", base, files)
        readers[name] = partial(_merged, readers[name], module, parts, settings)
    return LazyTensors(readers)


def _obstacle(settings: dict[str, Any]) -> str | None:
    if settings.get("peft_type") != "LORA":
        return f"the peft_type {settings.get('peft_type')}"
    if str(settings.get("init_lora_weights")).startswith(_CHANGING_THE_BASE):
        return f"init_lora_weights = {settings['init_lora_weights']}"
    return next((name for name in _NOT_MERGED if settings.get(name)), None)


def _in_base(name: str, base: Mapping[str, Tensor], files: HfFiles) -> str:
    """A model with no head is saved without its body's prefix."""
    for spelling in (name, name.partition(".")[2]):
        if spelling in base:
            return spelling
    raise _unmerged(files, f"{name}, for which the model beside it has no weight")


def _merged(
    read: Callable[[], Tensor], module: str, parts: dict[str, Tensor], settings: dict[str, Any]
) -> Tensor:
    down, up = parts["A"].float(), parts["B"].float()
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha, rank = next(own, settings.get("lora_alpha", 8)), len(down)
    # GPT's matrices are stored as (inputs, outputs).
    is_transposed = bool(re.search(r"\.c_(attn|proj|fc)$", module))
    weight = read().float().T if is_transposed else read().float()
    if weight.shape != (len(up), down.size(1)):
        raise LmkitError(f"the PEFT adapter for {module} was made for a model of another size")
    weight = weight + alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank) * up @ down
    if (magnitudes := parts.get("m")) is not None:  # DoRA learns the rows' lengths apart.
        weight = weight * magnitudes.view(-1, 1) / weight.norm(dim=1, keepdim=True)
    return weight.T if is_transposed else weight


def _unmerged(files: HfFiles, what: str) -> LmkitError:
    return LmkitError(
        f"lmkit cannot apply the PEFT adapter of {files.name}, which has {what}; "
        "save what its merge_and_unload() gives, and name that folder"
    )
