"""The files with which sentence-transformers turns a model's states into one vector."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.tensor_files import save_tensors
from lmkit.errors import LmkitError
from lmkit.io.files import write_json
from lmkit.models.bundle import Bundle, Metadata
from lmkit.models.family import Family
from lmkit.tasks.finetuning.embedding import EmbeddingState

SENTENCE_SETTINGS = "sentence_bert_config.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
}
_CROSS_ENCODER_SETTINGS = {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
_MODULES = ("Transformer", "Pooling", "Dense", "Normalize")
_ACTIVATIONS = {
    "projection": "torch.nn.modules.linear.Identity",
    "tanh_projection": "torch.nn.modules.activation.Tanh",
}


def _module_folders(files: HfFiles) -> dict[str, str]:
    modules = json.loads(Path(str(files.find("modules.json"))).read_text("utf-8"))
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if unknown := set(kinds) - set(_MODULES):
        raise LmkitError(f"its modules.json has a {min(unknown)} module, which lmkit lacks")
    if kinds != [kind for kind in _MODULES if kind in kinds]:
        raise LmkitError(f"its modules.json may have each of {', '.join(_MODULES)} once, in turn")
    return {kind: module["path"] for kind, module in zip(kinds, modules, strict=True)}


def _projection_head(files: HfFiles, folder: str, width: int) -> dict[str, int]:
    dense = files.settings(f"{folder}/config.json")
    dense.applied |= {"bias", "module_input_name"}
    activation = dense.get("activation_function", _ACTIVATIONS["tanh_projection"])
    fitting = [head for head, name in _ACTIVATIONS.items() if name == activation]
    if not fitting or dense["in_features"] != width:
        raise LmkitError(
            "lmkit needs its Dense module to read one vector, with tanh or nothing after"
        )
    if dense.get("module_output_name", "sentence_embedding") != "sentence_embedding":
        dense.mark_unapplied("module_output_name")
    return {fitting[0]: dense["out_features"]}


def import_projection(files: HfFiles, metadata: Metadata) -> dict[str, Tensor]:
    """The weights of the Dense module, if `import_embedding` has found one."""
    for head in metadata.heads.keys() & _ACTIVATIONS:
        stored = files.weights(f"{_module_folders(files)['Dense']}/")
        weights = {"linear.bias": torch.zeros(metadata.heads[head]), **stored}
        return {f"heads.{head}.{name}": weight for name, weight in weights.items()}
    return {}


def default_prompt(files: HfFiles) -> str:
    settings = files.settings(_MODEL_SETTINGS)
    settings.applied.add("activation_fn")  # lmkit gives a cross-encoder's logits.
    return settings.get("prompts", {}).get(settings.get("default_prompt_name")) or ""


def import_embedding(files: HfFiles, family: Family) -> Metadata:
    folders = _module_folders(files)
    if not family.is_encoder:
        raise LmkitError("lmkit follows modules.json only for an encoder; see --pooling")
    pooling = files.settings(f"{folders.get('Pooling', '1_Pooling')}/config.json")
    used = [_POOLINGS.get(x, x) for x in pooling if x.startswith("pooling_mode_") and pooling[x]]
    modes = np.ravel(pooling.get("pooling_mode", used or "mean")).tolist()
    if len(modes) > 1 or modes[0] not in _POOLINGS.values():
        raise LmkitError(f"it pools by {' and '.join(modes)}; lmkit has one of mean, cls and max")
    longest = files.settings(SENTENCE_SETTINGS).get("max_seq_length")
    longest = longest and min(longest, family.config.positions)
    options = {"pooling": modes[0], "normalize": "Normalize" in folders, "max_positions": longest}

    settings = files.settings(_MODEL_SETTINGS)
    options["similarity"] = settings.get("similarity_fn_name", "cosine").removesuffix("_product")
    prompts = settings.get("prompts", {})
    named = {name: text for name, text in prompts.items() if text and isinstance(text, str)}
    state = EmbeddingState(
        prompt=default_prompt(files),
        skips_prompt=not pooling.get("include_prompt", True) and bool(named),
        prompts=named,
        dimensions=settings.get("truncate_dim") or None,
    )
    dense = folders.get("Dense")
    heads = _projection_head(files, dense, family.config.width) if dense else {}
    return Metadata("embedding", options, heads, task_state=state.stored())


def _write_modules(parts: dict[str, str], folder: Path) -> None:
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(parts.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules, indent=2))


def export_cross_encoder(prompt: str, folder: Path) -> None:
    _write_modules({"Transformer": ""}, folder)
    write_json(folder / SENTENCE_SETTINGS, _CROSS_ENCODER_SETTINGS)
    settings = {"prompts": {"default": prompt}, "default_prompt_name": "default"}
    write_json(folder / _MODEL_SETTINGS, {"model_type": "CrossEncoder"} | settings)


def export_embedding(bundle: Bundle, folder: Path) -> None:
    options, state = bundle.metadata.options, EmbeddingState.of(bundle)
    parts = {"Transformer": "", "Pooling": "1_Pooling"}
    for head in bundle.metadata.heads.keys() & _ACTIVATIONS:
        parts["Dense"] = "2_Dense"
        _export_projection(bundle, head, folder / parts["Dense"])
    parts |= {"Normalize": f"{len(parts)}_Normalize"} if options.get("normalize") else {}
    _write_modules(parts, folder)
    (folder / parts["Pooling"]).mkdir()
    pooling: dict[str, Any] = {"word_embedding_dimension": bundle.config.width}
    pooling |= {name: mode == options.get("pooling", "mean") for name, mode in _POOLINGS.items()}
    pooling |= {"include_prompt": False} if state.skips_prompt else {}
    write_json(folder / parts["Pooling"] / "config.json", pooling)
    longest = options.get("max_positions") or state.longest_input or bundle.config.positions
    write_json(folder / SENTENCE_SETTINGS, {"max_seq_length": longest})
    settings = {"similarity_fn_name": options.get("similarity"), "truncate_dim": state.dimensions}
    prompts = state.prompts
    if prompt := state.prompt:
        name = next((name for name in prompts if prompts[name] == prompt), "default")
        settings["default_prompt_name"], prompts = name, prompts | {name: prompt}
    settings |= {"prompts": prompts} if prompts else {}
    write_json(folder / _MODEL_SETTINGS, settings)


def _export_projection(bundle: Bundle, head: str, folder: Path) -> None:
    folder.mkdir()
    sizes = {"in_features": bundle.config.width, "out_features": bundle.metadata.heads[head]}
    write_json(folder / "config.json", sizes | {"activation_function": _ACTIVATIONS[head]})
    save_tensors(bundle.model.heads[head].state_dict(), folder / "model.safetensors")
