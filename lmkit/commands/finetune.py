"""Train a model for a task, from a data folder or straight from the user's files."""

from contextlib import suppress
from os import PathLike, fspath
from typing import Any

from lmkit import progress
from lmkit.checkpoints.loading import open_bundle, open_data
from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.experiments.sweep import train_or_sweep
from lmkit.io.configurable import configurable
from lmkit.io.readers.inputs import FileOptions, ReadOptions
from lmkit.models.adapters import LoraOptions
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, by_name, given, names, parse_flags, refuse, resolve
from lmkit.preprocessing.hold_out import HoldOutOptions
from lmkit.preprocessing.raw_data import RawData
from lmkit.tasks.finetuning.reranking import is_reranker
from lmkit.tokenization.vocabulary import VocabularyOptions
from lmkit.training.config import DATA, TrainConfig, training_groups


def option_groups() -> list[type]:
    return training_groups(pretraining=False)


@configurable(option_groups, DATA)
def finetune(data: str | PathLike[str] | None = None, **options: Any) -> Any:
    """Takes the options of `lmkit finetune`. Returns the save folder, or a dry run's `Plan`."""
    flags = {"data": data, **parse_flags(options, option_groups(), "finetune")}
    return train_or_sweep(_prepared, flags, by_name(option_groups(), DATA))


def _prepared(flags: Flags) -> tuple[TrainConfig, DataFolder | RawData]:
    if flags.get("stage") == 1:
        refuse(given(flags, LoraOptions), "--stage 1, which trains a whole new encoder")
    source = _data_source(flags.get("data"), flags)
    folder = {} if isinstance(source, RawData) else {"data": source.path}
    return TrainConfig.of({**flags, **folder}, pretraining=False), source


_TAGGERS_FIELDS = ("entities", "tags")


def _task_of_model(flags: Flags) -> str | None:
    """A reranker's graded pairs, or a tagger's entities, would otherwise pass for labels."""
    with suppress(LmkitError), progress.quiet():
        if "model" in flags and "dataset" not in flags:
            if is_reranker(bundle := open_bundle(fspath(flags["model"]))):
                return "reranking"
            if bundle.metadata.task == "tagging" and flags.get("label_column") in _TAGGERS_FIELDS:
                return "tagging"
    return None


def _data_source(folder: str | PathLike[str] | None, flags: Flags) -> DataFolder | RawData:
    has_files = set(given(flags, FileOptions)) - set(names(LanguageOptions))
    if not (has_files or ("dataset" in flags and not folder)):
        refuse(given(flags, ReadOptions, VocabularyOptions, HoldOutOptions), "a data folder")
        return open_data(folder, resolve(LanguageOptions, flags))
    if folder:
        raise LmkitError(f"give the data folder {folder} or raw files, not both")
    for name in ("model", "teacher"):
        if name in flags and flags.get("stage") != 1:
            refuse(given(flags, VocabularyOptions), f"a --{name}, which has its own tokenizer")
    raw = RawData.from_flags(
        flags, flags.get("task") or _task_of_model(flags), None, ("train", "valid")
    )
    if "train" not in raw.splits:
        raise LmkitError("name the training files with --train or --trainpref")
    return raw
