"""The files with which sentence-transformers turns a model's states into one vector."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from lmkit.errors import LmkitError
from lmkit.files import write_json
from lmkit.interop.hf_files import HfFiles
from lmkit.models.bundle import Bundle, TrainedFor
from lmkit.models.family import Family

SENTENCE_SETTINGS, _MODEL_SETTINGS = (
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
}


def import_embedding(files: HfFiles, family: Family) -> TrainedFor:
    modules = json.loads(Path(str(files.find("modules.json"))).read_text("utf-8"))
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if strange := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise LmkitError(f"its modules.json has a {min(strange)} module, which lmkit lacks")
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
    prompt = prompts.get(settings.get("default_prompt_name"))
    if any(prompts.values()) and not prompt:
        settings.disown("prompts")
    fitted = {
        "prompt": prompt,
        "skips_prompt": not pooling.get("include_prompt", True) and bool(prompt),
        "dimensions": settings.get("truncate_dim"),
    }
    return TrainedFor("embedding", options, fitted={name: x for name, x in fitted.items() if x})


def export_embedding(bundle: Bundle, folder: Path) -> None:
    options, fitted = bundle.trained_for.options, bundle.trained_for.fitted
    parts = {"Transformer": "", "Pooling": "1_Pooling"}
    parts |= {"Normalize": "2_Normalize"} if options.get("normalize") else {}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(parts.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules, indent=2))
    (folder / parts["Pooling"]).mkdir()
    pooling: dict[str, Any] = {"word_embedding_dimension": bundle.config.width}
    pooling |= {name: mode == options.get("pooling", "mean") for name, mode in _POOLINGS.items()}
    pooling |= {"include_prompt": False} if fitted.get("skips_prompt") else {}
    write_json(folder / parts["Pooling"] / "config.json", pooling)
    longest = options.get("max_positions") or fitted.get("longest_input", bundle.config.positions)
    write_json(folder / SENTENCE_SETTINGS, {"max_seq_length": longest})
    settings = {
        "similarity_fn_name": options.get("similarity"),
        "truncate_dim": fitted.get("dimensions"),
    }
    if prompt := fitted.get("prompt"):
        settings |= {"prompts": {"default": prompt}, "default_prompt_name": "default"}
    write_json(folder / _MODEL_SETTINGS, settings)
