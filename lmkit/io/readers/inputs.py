"""The options that say where a user's files are and how to read them."""

from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.hub import fetch, is_on_hub
from lmkit.io.readers.hub_sets import hub_set
from lmkit.io.readers.lines import (
    COMPRESSED,
    TABLE_SUFFIXES,
    find_files,
    first_nonblank,
    is_json_object,
    read_document,
    read_lines,
    suffix_of,
)
from lmkit.io.readers.parquet import is_parquet
from lmkit.io.readers.spreadsheets import is_spreadsheet
from lmkit.options import option
from lmkit.text.words import WordSplitter

EMPTY_ROWS = "empty rows skipped"
SPLITS = ("train", "valid", "test")
Layout = Literal["auto", "lines", "documents", "headings", "wrapped", "files", "jsonl"]


@dataclass(frozen=True)
class FileOptions:
    """Input files"""

    train: tuple[str, ...] = option((), "Training file or folder. Repeatable.", path="file")
    valid: tuple[str, ...] = option((), "Validation file or folder. Repeatable.", path="file")
    test: tuple[str, ...] = option((), "Test file or folder. Repeatable.", path="file")
    trainpref: tuple[str, ...] = option(
        (), "Parallel training files PREFIX.SOURCE and .TARGET.", path="file"
    )
    validpref: tuple[str, ...] = option((), "The same for validation.", path="file")
    testpref: tuple[str, ...] = option((), "The same for testing.", path="file")
    backtranslated: tuple[str, ...] = option(
        (), "Like --trainpref, for pairs whose sources were generated.", path="file"
    )
    source_lang: str | None = option(
        None, "Suffix of the source files, or their column.", aliases=("-s",)
    )
    target_lang: str | None = option(None, "The same for the targets.", aliases=("-t",))


@dataclass(frozen=True)
class EncodingOptions:
    """Reading"""

    encoding: str = option("utf-8", "Encoding of the files, or auto to guess it file by file.")
    input_format: Literal["lines", "csv", "tsv", "jsonl"] | None = option(
        None, "Default: what a file's suffix says, or else its first line."
    )


@dataclass(frozen=True)
class ReadOptions(EncodingOptions):
    """Reading"""

    dataset: str | None = option(
        None, "A public set, such as glue/mrpc, which is fetched if no files are named."
    )
    layout: Layout = option("auto", "How a corpus marks its documents; see docs/data.md.")
    text_column: tuple[str, ...] = option((), "Name, or position from 1. Twice for a pair.")
    label_column: str | None = option(None, "Name or position of the labels.")
    label_separator: str | None = option(
        None,
        "Stands between a cell's labels; none if nothing does. Default: a comma in multi-label.",
    )
    source_column: tuple[str, ...] = option(
        (), "Name or position of the source; several are joined."
    )
    target_column: str | None = option(None, "Name or position of the target text.")
    header: bool | None = option(
        None, "A table starts with column names. Default: yes, unless given columns by position."
    )


@dataclass(frozen=True)
class SplitOptions:
    """Reading"""

    split: Literal["train", "valid", "test"] | None = option(
        None, "Fetch this part of the --dataset, in the place of a file."
    )


@dataclass
class Inputs:
    """One split's files and how to read them, with counts of what the readers saw and dropped."""

    options: ReadOptions
    names: tuple[str, ...] = ()
    parallel: tuple[tuple[Path, Path], ...] = ()
    answers: Literal["needed", "unplaced", "optional", "ignored"] = "needed"
    """Training needs them; scoring needs them but not their place in a context. A test set may
    have none. Prediction keeps every record, and reads no answers."""
    trained_columns: tuple[str, ...] = ()
    """Text columns that a model was trained on, to be looked for first."""
    backtranslated: tuple[tuple[Path, Path], ...] = ()
    rows: list[dict[str, Any]] | None = None
    """In the place of files: the inputs of a Python program."""
    split_words: Callable[[str], list[str]] = field(default_factory=WordSplitter)
    has_documents: bool = False
    """Each text file in a folder is one input, and not a list of them."""
    is_cleaned: bool = False
    """Pairs that are unfit to train on are dropped."""
    counts: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    """How many files of a corpus were read in each way."""
    line: int = 0
    """Where the latest row of a table starts."""
    row: tuple[list[str], list[Any]] | None = None
    """Its names and its cells. None while plain lines are read."""

    document: str | None = None
    """The id of the latest input, if that was a whole file."""

    def __post_init__(self) -> None:
        self.files = find_files(self.names) if self.rows is None else [Path("the inputs")]
        self._folders = [x for x in map(Path, self.names) if self.has_documents and x.is_dir()]

    def place_in_folder(self, path: Path) -> Path | None:
        """A document's path in its folder. None for a file that is read by lines or by rows."""
        own, folder = self.options, next(filter(path.is_relative_to, self._folders), None)
        if (
            not folder
            or self.suffix(path) in (*TABLE_SUFFIXES, ".story")
            or self.has_rows_only(path)
        ):
            return None
        if own != ReadOptions(own.encoding, label_separator=own.label_separator):
            return None
        is_json = is_json_object(first_nonblank(read_lines(path, own.encoding)))
        return None if is_json else path.relative_to(folder)

    def read_document(self, path: Path, place: Path) -> str:
        """Several folders may have files of one name, so their documents go by whole paths."""
        text = read_document(path, self.options.encoding)
        self.document = (path if self.names[1:] else place).as_posix()
        self.row = ["id", "text"], [self.document, text]
        return text

    @cached_property
    def has_class_folders(self) -> bool:
        return any(
            len(place.parts) > 1 for place in filter(None, map(self.place_in_folder, self.files))
        )

    def with_new_counts(self) -> Self:
        """A copy for another pass over the same files, which counts from zero."""
        own = copy(self)
        own.counts, own.layouts = Counter(), Counter()
        return own

    def suffix(self, path: Path) -> str:
        """The suffix that tells a file's format. --input-format overrides the file's name."""
        return f".{form}" if (form := self.options.input_format) else suffix_of(path)

    def has_rows_only(self, path: Path) -> bool:
        """Whether the input is a table that cannot be read as lines of text."""
        return self.rows is not None or is_parquet(path) or is_spreadsheet(path)

    @property
    def place(self) -> dict[str, Any]:
        """For the latest input's result: a document's id, or a row's line once one was skipped."""
        if self.document:
            return {"id": self.document}
        return {"line": self.line} if self.counts[EMPTY_ROWS] else {}

    @property
    def paths(self) -> list[Path]:
        return [*self.files, *chain(*self.parallel, *self.backtranslated)]

    def __str__(self) -> str:
        return ", ".join([*self.names, *(str(path) for pair in self.parallel for path in pair)])


def find_inputs(files: FileOptions, options: ReadOptions) -> dict[str, Inputs]:
    """The inputs of each split that was named. A missing file fails here, before any work."""
    source, target = files.source_lang, files.target_lang
    if target and not source:
        raise LmkitError("-t needs -s")
    if files.backtranslated and not (target and (files.train or files.trainpref)):
        raise LmkitError("--backtranslated goes with -s, -t and real training pairs")
    if source and target and not (options.source_column or options.target_column):
        if files.train or files.valid or files.test:
            options = replace(options, source_column=(source,), target_column=target)
    elif source and not (files.trainpref or files.validpref or files.testpref):
        raise LmkitError("-s goes with --trainpref, --validpref or --testpref")
    found = {}
    for split in SPLITS:
        names = getattr(files, split)
        prefixes = [part for given in getattr(files, f"{split}pref") for part in given.split(",")]
        if source and target:
            parallel = tuple((_side(each, source), _side(each, target)) for each in prefixes)
        else:
            parallel = ()
            names += tuple(str(_side(each, source)) if source else each for each in prefixes)
        if names or parallel:
            answers: Any = "optional" if split == "test" else "needed"
            found[split] = Inputs(options, names, parallel, answers, has_documents=True)
    if source and target and files.backtranslated:
        found["train"].backtranslated = tuple(
            (_side(each, source), _side(each, target)) for each in files.backtranslated
        )
    return found


def or_from_hub(files: FileOptions, options: ReadOptions, splits: tuple[str, ...]) -> FileOptions:
    """Fill in the hub's addresses of the `splits`, where a --dataset is given no files."""
    named = (getattr(files, split + ending) for split in SPLITS for ending in ("", "pref"))
    if not options.dataset or any(named):
        return files
    found, languages = hub_set(options.dataset, "--train"), dataset_of(options.dataset).languages
    chosen: dict[str, Any] = {x: (found.address(x),) for x in splits if x in found.files}
    if languages and not (files.source_lang or files.target_lang):
        chosen["source_lang"], chosen["target_lang"] = languages
    return replace(files, **chosen)


def _side(prefix: str, language: str) -> Path:
    if is_on_hub(prefix):
        return fetch(f"{prefix}.{language}", ("", *COMPRESSED))[0]
    for compression in ("", *COMPRESSED):
        if (path := Path(f"{prefix}.{language}{compression}")).exists():
            return path
    raise LmkitError(f"{prefix}.{language} does not exist")
