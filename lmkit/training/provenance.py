"""What a run records of how it came about: in run.json, in config.toml and in its models.

All of it comes from the run's own options. Neither the environment nor the process' arguments
are read, as they may hold keys.
"""

import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from lmkit import __version__, plugins
from lmkit.checkpoints.sweep_record import SweepRecord
from lmkit.data.mixture import parse_mixture
from lmkit.data.store import DataFolder
from lmkit.io.config_file import write_config
from lmkit.options import Flags, flag, names
from lmkit.runtime.devices import DeviceOptions
from lmkit.runtime.distributed import Workers
from lmkit.tasks.schema import schema_of
from lmkit.training.config import TrainConfig
from lmkit.training.options import SavingOptions, ScaleOptions

BOOKKEEPING = {*names(SavingOptions, ScaleOptions), "device", "stop_time_hours"} - {
    "best_checkpoint_metric"
}
"""Options that say where and how a run is carried out, and not what it learns."""
DATA_OPTIONS = ("data", "train", "trainpref", "backtranslated")


def session(config: TrainConfig, workers: Workers, update: int, changed: list[str]) -> Flags:
    """One start of a run's process, at this `update`, and with these options `changed`."""
    return {
        "command": _command_line(config),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "update": update,
        "changed": changed,
        "lmkit": __version__,
        "torch": str(torch.__version__),
        "python": sys.version.split()[0],
        "hardware": workers.placement.hardware(),
        "workers": workers.world_size,
    }


def validation_set(data: DataFolder) -> Flags:
    """Enough to tell whether two runs were scored against the same answers."""
    if not (split := data.splits.get("valid")):
        return {}
    texts, files = schema_of(data.task).token_columns, split.get("files", {})
    answers = " ".join(files[x] for x in files if x.partition(".")[0] not in texts)
    tokenizer = data.tokenizer.fingerprint
    return {"records": split.get("records"), "tokenizer": tokenizer, "answers": answers}


def _command_line(config: TrainConfig) -> str:
    words, declared = ["lmkit", config.command], config.declared
    for name, value in config.given_values().items():
        for each in value if declared[name].repeated else [value]:
            if name == "data":
                words.insert(2, each)
            elif not isinstance(each, bool):
                words += [flag(name), str(each)]
            elif each or declared[name].default is not False:
                words.append(flag(name if each else f"no_{name}"))
    return shlex.join([*words, *(x for each in plugins.user_dirs for x in ("--user-dir", each))])


def write_run_config(
    config: TrainConfig, folder: Path, options: Flags, revisions: Flags, sessions: list[Flags]
) -> None:
    """`options` have every default filled in, and `revisions` pin the models that are on the hub.

    Only the user's own options are set, so that the defaults still adapt to a flag on top.
    """
    flags, latest = config.given_values() | {**revisions, "seed": options["seed"]}, sessions[-1]
    flags.pop("stop_time_hours", None)
    if "device" in flags:  # Which card it had makes no difference.
        flags["device"] = flags["device"].partition(":")[0]
    workers = f", with torchrun's {latest['workers']} workers" * (latest["workers"] > 1)
    remarks = [
        f"To repeat this run: lmkit {config.command} --config THIS_FILE --save-dir NEW_FOLDER",
        f"It had lmkit {latest['lmkit']} and torch {latest['torch']}.",
        f"It ran on {latest['hardware']}{workers}.",
        *(
            f"A repeat will differ: from update {each['update'] + 1} on, {change}."
            for each in sessions
            for change in each["changed"]
        ),
    ]
    left_out = (BOOKKEEPING | flags.keys()) - set(names(DeviceOptions))
    defaults = {name: x for name, x in options.items() if name not in left_out | flags.keys()}
    write_config(folder, flags, config.declared, remarks, defaults)


def step_of_descent(
    config: TrainConfig, options: Flags, revisions: Flags, digests: Flags
) -> dict[str, Any]:
    """A run's entry in its model's lineage. A model is passed on, so this has no whole path."""
    given, declared = config.given_values(), config.declared
    models: dict[str, str] = {
        x: revisions.get(x) or short_name(given[x]) for x in ("model", "teacher") if x in given
    }
    is_shown = {name: not (declared[name].path if name in declared else None) for name in options}
    return {
        "command": config.command,
        **models,
        "data": data_names(given),
        "digests": {name: digest for name, digest in digests.items() if digest},
        "options": {
            name: value
            for name, value in {**options, "dataset": given.get("dataset")}.items()
            if is_shown.get(name, True) and name not in BOOKKEEPING and value not in (None, ())
        },
        "lmkit": __version__,
        "torch": str(torch.__version__),
    }


def data_names(given: Flags) -> list[str]:
    """The last parts of the paths that a run has trained on, or else its public set's name."""
    values = [given.get(name) or () for name in DATA_OPTIONS]
    paths = [x for each in values for x in ([each] if isinstance(each, str) else each)]
    paths = [*(parse_mixture(given["data"]) or paths)] if given.get("data") else paths
    return [short_name(path) for path in paths] or [given.get("dataset", "")]


def short_name(name: str) -> str:
    """A path's last part. A checkpoint keeps its run's name too, and a trial its sweep's."""
    path = Path(name).expanduser().resolve()
    is_part = path.name.startswith("checkpoint_") or SweepRecord.of(path.parent)
    return f"{path.parent.name}/{path.name}" if is_part else path.name
