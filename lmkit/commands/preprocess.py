"""Tokenise text into a data folder."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkit.checkpoints.loading import DEFAULT_DATA, load_tokenizer
from lmkit.errors import LmkitError
from lmkit.io.configurable import configurable
from lmkit.io.files import claiming_new_folder, require_new_folder
from lmkit.io.readers.inputs import FileOptions, ReadOptions
from lmkit.options import given, option, parse_flags, refuse, resolve
from lmkit.preprocessing.binarize import binarize, was_made_by_others
from lmkit.preprocessing.hold_out import HoldOutOptions
from lmkit.preprocessing.raw_data import RawData
from lmkit.runtime.environment import environment
from lmkit.tasks.finetuning.translation import StageOptions
from lmkit.tasks.schema import TEXT
from lmkit.tokenization.new_tokens import NewTokenOptions
from lmkit.tokenization.vocabulary import VocabularyOptions

_ARRAY_PLACES = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "SGE_TASK_ID", "LSB_JOBINDEX")


@dataclass(frozen=True)
class PreprocessOptions:
    """Output"""

    destdir: str = option(DEFAULT_DATA, "The data folder to make.", path="file")
    task: str | None = option(
        None,
        "text is a corpus for any objective. Default: seq2seq with -s and -t or a source column, "
        "classification with a label column, else text.",
    )
    tokenizer: str | None = option(
        None, "Reuse the tokenizer of this model or data folder.", path="model"
    )
    workers: int | None = option(
        None,
        "Processes that tokenise. Default: all cores.",
        aliases=("--num-workers",),
        minimum=1,
        maximum=1024,
    )
    shared: bool | None = option(
        None,
        "Share the work with others that run this command. Default: under torchrun or SLURM.",
    )


def option_groups() -> list[type]:
    return [
        FileOptions,
        HoldOutOptions,
        ReadOptions,
        PreprocessOptions,
        VocabularyOptions,
        NewTokenOptions,
        StageOptions,
    ]


@configurable(option_groups)
def preprocess(**options: Any) -> Path:
    """Takes the options of `lmkit preprocess`, and returns the data folder."""
    flags = parse_flags(options, option_groups(), "preprocess")
    own, vocabulary = resolve(PreprocessOptions, flags), resolve(VocabularyOptions, flags)
    raw = RawData.from_flags(flags, own.task, TEXT)
    if raw.stage and not own.tokenizer:
        raise LmkitError("--stage needs the model that will be trained, as --tokenizer")
    if own.tokenizer and raw.stage != 1:
        refuse(given(flags, VocabularyOptions), "a --tokenizer that is reused")
    folder = Path(own.destdir)
    is_shared = _is_one_of_several() if own.shared is None else own.shared
    threads = environment(RAYON_NUM_THREADS=own.workers) if own.workers else nullcontext()
    with nullcontext() if is_shared else claiming_new_folder(folder, "--destdir"), threads:
        reused = load_tokenizer(own.tokenizer) if own.tokenizer else None
        if is_shared and folder.exists():
            if was_made_by_others(raw, folder, reused, vocabulary):
                return folder
            require_new_folder(folder, "--destdir")
        binarize(raw, folder, reused, vocabulary, own.workers or _cores(), is_shared)
    return folder


def _is_one_of_several() -> bool:
    counts = (os.environ.get(name, "1") for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    return any(count != "1" for count in counts) or any(map(os.environ.get, _ARRAY_PLACES))


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((allowed or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
