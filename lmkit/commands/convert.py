"""Write any model that `--model` takes as a folder of its own, in one of four formats."""

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from lmkit.checkpoints.hf.exporting import differences, export_bundle
from lmkit.checkpoints.hf.peft_exporting import export_adapter
from lmkit.checkpoints.loading import load_bundle, open_with_adapters
from lmkit.checkpoints.model_folder import save_model_folder
from lmkit.checkpoints.onnx.exporting import export_onnx, require_onnx
from lmkit.checkpoints.tensor_files import require_finite
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.files import claiming_new_folder, explaining_os_errors, replacing
from lmkit.models.bundle import Bundle
from lmkit.options import argument, option, parse_flags, refuse, resolve
from lmkit.progress import log
from lmkit.reports.model_card import write_model_card
from lmkit.runtime.lazy_weights import read_weights
from lmkit.training.run_folder import RunFolder


@dataclass(frozen=True)
class ConvertOptions:
    """Output"""

    to: Literal["lmkit", "hf", "onnx", "peft"] = option(
        "lmkit", "hf is the format of transformers. onnx is for encoders, and peft for LoRA."
    )
    precision: Literal["fp32", "int8"] = option(
        "fp32", "Of the stored weights; int8 is for --to lmkit and onnx."
    )
    average: int | None = option(
        None,
        "Take the mean of so many last models, which a run kept with --keep-checkpoints.",
        minimum=2,
    )


def option_groups() -> list[type]:
    return [ConvertOptions]


@configurable(option_groups, argument("source", "model"), argument("dest", "file"))
def convert(
    source: str | PathLike[str] | None = None,
    dest: str | PathLike[str] | None = None,
    **options: Any,
) -> Path:
    """Takes the arguments of `lmkit convert`, and returns the new folder."""
    own = resolve(ConvertOptions, parse_flags(options, option_groups(), "convert"))
    if not (source and dest):
        raise LmkitError("name the model to read, and then the folder to write")
    if own.to in ("hf", "peft"):
        refuse(["precision"] * (own.precision == "int8"), f"--to {own.to}")
    if own.to == "peft":
        refuse(["average"] * bool(own.average), "--to peft")
    if own.to == "onnx":
        require_onnx()
    with claiming_new_folder(Path(dest), "DEST"):
        bundle = _loaded(fspath(source), own)
        require_finite(bundle.model, fspath(source))
        with explaining_os_errors(f"write {dest}"), replacing(Path(dest)) as folder:
            if own.to == "lmkit":
                save_model_folder(bundle, folder, in_int8=own.precision == "int8")
            elif own.to == "onnx":
                export_onnx(bundle, folder, own.precision)
            else:
                (export_bundle if own.to == "hf" else export_adapter)(bundle, folder)
            write_model_card(bundle, folder, Path(dest).resolve().name, own.to, own.precision)
    for difference in differences(bundle) if own.to != "lmkit" else ():
        log.warning(
            "%s will %s", "ONNX Runtime" if own.to == "onnx" else "transformers", difference
        )
    log.info("wrote %s", dest)
    return Path(dest)


def _loaded(name: str, own: ConvertOptions) -> Bundle:
    if own.average:
        return _averaged(Path(name), own.average)
    if own.to != "peft":
        return load_bundle(name)
    read_weights((bundle := open_with_adapters(name)).model)
    return bundle


def _averaged(run: Path, count: int) -> Bundle:
    if len(kept := RunFolder(run).kept()[-count:]) < count:
        raise LmkitError(
            f"--average {count}: {run} has kept {len(kept)} models; train with --keep-checkpoints"
        )
    log.info("averaging %s", ", ".join(path.name for path in kept))
    bundle = load_bundle(str(kept[-1]))
    means = {name: weight / count for name, weight in bundle.model.state_dict().items()}
    for path in kept[:-1]:
        for name, weight in load_bundle(str(path)).model.state_dict().items():
            means[name].add_(weight, alpha=1 / count)
    bundle.model.load_state_dict(means, assign=True)
    # These were measured with one checkpoint's weights.
    bundle.metadata.task_state.pop("precision_curve", None)
    for step in bundle.metadata.lineage[-1:]:
        step.pop("validation", None)
    return bundle
