"""Write any model that `--model` takes as a folder of its own, with LoRA merged."""

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from lmkit.checkpoints.hf.exporting import export_bundle
from lmkit.checkpoints.loading import load_bundle
from lmkit.checkpoints.model_folder import save_model_folder
from lmkit.checkpoints.tensor_files import require_finite
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.files import claiming_new_folder, explaining_os_errors, replacing
from lmkit.models.bundle import Bundle
from lmkit.options import argument, option, parse_flags, resolve
from lmkit.progress import log
from lmkit.tasks.base import task_of
from lmkit.training.run_folder import RunFolder


@dataclass(frozen=True)
class ConvertOptions:
    """Output"""

    to: Literal["lmkit", "hf"] = option("lmkit", "hf is the format of transformers.")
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
    with claiming_new_folder(Path(dest), "DEST"):
        bundle = (
            _averaged(Path(source), own.average) if own.average else load_bundle(fspath(source))
        )
        require_finite(bundle.model, fspath(source))
        with explaining_os_errors(f"write {dest}"), replacing(Path(dest)) as folder:
            if own.to == "hf":
                export_bundle(bundle, folder, getattr(task_of(bundle), "reads_both_orders", False))
            else:
                save_model_folder(bundle, folder)
    log.info("wrote %s", dest)
    return Path(dest)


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
    return bundle
