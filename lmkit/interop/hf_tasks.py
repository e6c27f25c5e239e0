"""What a Hugging Face model was fine-tuned for, from its config and the files beside it."""

import json
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.files import write_json
from lmkit.interop.hf_files import HfFiles
from lmkit.models.bundle import Bundle, TrainedFor
from lmkit.models.family import Family

_MOST_UNNAMED_LABELS = 1 << 18
_POOLINGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
}


def fine_tuned_for(files: HfFiles, family: Family) -> TrainedFor | None:
    config = files.config
    kind = str(next(iter(config.get("architectures") or []), "")).partition("For")[2]
    names = config.get("id2label") or {
        str(n): f"LABEL_{n}" for n in range(min(config.get("num_labels", 2), _MOST_UNNAMED_LABELS))
    }
    labels = [str(names[str(number)]) for number in range(len(names))]
    if (
        kind == "SequenceClassification"
        and config.get("problem_type") == "multi_label_classification"
    ):
        raise LmkitError("it is a multi-label classifier, and lmkit gives one label for an input")
    if kind == "SequenceClassification" and len(labels) == 1:
        return TrainedFor("regression", {"symmetric": False}, {"classifier": 1})
    if kind == "SequenceClassification":
        return TrainedFor("classification", heads={"classifier": len(labels)}, labels=labels)
    if kind == "TokenClassification":
        return TrainedFor("tagging", heads={"tagger": len(labels)}, labels=labels)
    if kind == "QuestionAnswering":
        return TrainedFor("span-qa", heads={"span": 2})
    if kind == "MultipleChoice":
        return TrainedFor("multiple-choice", heads={"classifier": 1})
    if not kind and family.is_encoder and (modules := files.find("modules.json")):
        return TrainedFor(
            "embedding", _embedding_options(files, json.loads(modules.read_text(encoding="utf-8")))
        )
    return None


def _embedding_options(files: HfFiles, modules: list[dict[str, str]]) -> dict[str, Any]:
    """For the layout of sentence-transformers."""
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if strange := folders.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise LmkitError(f"its modules.json has a {min(strange)} module, which lmkit lacks")
    pooling = files.json(f"{folders.get('Pooling', '1_Pooling')}/config.json")
    used = [name for name in pooling if name.startswith("pooling_mode_") and pooling[name]]
    modes = [_POOLINGS.get(name, name) for name in used] or [pooling.get("pooling_mode", "mean")]
    if len(modes) > 1 or modes[0] not in _POOLINGS.values():
        raise LmkitError(f"it pools by {' and '.join(modes)}; lmkit has one of mean, cls and max")
    longest = files.json("sentence_bert_config.json").get("max_seq_length")
    return {"pooling": modes[0], "normalize": "Normalize" in folders, "max_positions": longest}


def export_pooling(bundle: Bundle, folder: Path) -> None:
    """The files with which sentence-transformers pools as the model was trained to."""
    options = bundle.trained_for.options
    parts = {"Transformer": "", "Pooling": "1_Pooling"}
    parts |= {"Normalize": "2_Normalize"} if options.get("normalize") else {}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(parts.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules, indent=2))
    (folder / parts["Pooling"]).mkdir()
    modes = {name: mode == options.get("pooling", "mean") for name, mode in _POOLINGS.items()}
    size = {"word_embedding_dimension": bundle.config.width}
    write_json(folder / parts["Pooling"] / "config.json", size | modes)
    longest = options.get("max_positions") or bundle.config.positions
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": longest})
