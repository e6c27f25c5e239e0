"""Tokenise text into a data folder."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError
from lmkit.files import claiming_new_folder
from lmkit.kernels.allocator import environment
from lmkit.loading.locate import DEFAULT_DATA, load_tokenizer
from lmkit.options import UserOptions, option, refuse
from lmkit.readers.inputs import FileOptions, ReadOptions
from lmkit.tasks.raw_data import RawData
from lmkit.tasks.schema import TEXT
from lmkit.tasks.translation import StageOptions
from lmkit.tokenization.vocabulary import VocabularyOptions


@dataclass(frozen=True)
class PreprocessOptions:
    """Output"""

    destdir: str = option(DEFAULT_DATA, "The data folder to make.")
    task: str | None = option(
        None,
        "text is a corpus for any objective. Default: seq2seq with -s and -t or a source column, "
        "classification with a label column, else text.",
    )
    tokenizer: str | None = option(None, "Reuse the tokenizer of this model or data folder.")
    workers: int | None = option(
        None,
        "Threads that tokenise. Default: all cores.",
        aliases=("--num-workers",),
        minimum=1,
        maximum=1024,
    )


def option_groups() -> list[type]:
    return [FileOptions, ReadOptions, PreprocessOptions, VocabularyOptions, StageOptions]


def preprocess(**options: Any) -> Path:
    """Takes the options of `lmkit preprocess`, and returns the data folder."""
    given = UserOptions(options)
    own = given.take(PreprocessOptions)
    raw = RawData.named_by(given, own.task, TEXT)
    vocabulary = given.take(VocabularyOptions)
    given.finish("preprocess")
    if raw.stage and not own.tokenizer:
        raise LmkitError("--stage needs the model that will be trained, as --tokenizer")
    if own.tokenizer and raw.stage != 1:
        refuse(given.among(VocabularyOptions), "a --tokenizer that is reused")
    threads = environment(RAYON_NUM_THREADS=own.workers) if own.workers else nullcontext()
    with claiming_new_folder(Path(own.destdir), "--destdir"), threads:
        reused = load_tokenizer(own.tokenizer) if own.tokenizer else None
        raw.store(Path(own.destdir), reused, vocabulary)
    return Path(own.destdir)
