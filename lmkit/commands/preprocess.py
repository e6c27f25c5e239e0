"""Tokenise text into a data folder."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmkit import progress
from lmkit.allocator import rare_sweeps
from lmkit.commands.streams import in_windows
from lmkit.data.store import Columns, write_manifest, write_split
from lmkit.errors import LmkitError
from lmkit.files import replacing, require_vacant
from lmkit.interop.locate import DEFAULT_DATA, load_tokenizer
from lmkit.options import Given, option, refuse
from lmkit.registry import canonical, tasks
from lmkit.tasks.base import Schema
from lmkit.tasks.pretraining import TEXT, schema_of
from lmkit.tasks.translation import StageOptions
from lmkit.text.datasets import dataset_name, dataset_of
from lmkit.text.inputs import FileOptions, Inputs, ReadOptions, find_inputs
from lmkit.text.tokenizer import Tokenizer
from lmkit.text.vocabulary import VocabularyOptions, train_tokenizer

log = logging.getLogger(__name__)

_BLOCK = 1 << 20
"""Characters that are tokenised at once."""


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
    given = Given(options)
    own = given.take(PreprocessOptions)
    raw = RawData.named_by(given, own.task, TEXT)
    vocabulary = given.take(VocabularyOptions)
    given.finish("preprocess")
    require_vacant(Path(own.destdir), "--destdir")
    if own.workers:
        os.environ["RAYON_NUM_THREADS"] = str(own.workers)
    if raw.stage and not own.tokenizer:
        raise LmkitError("--stage needs the model that will be trained, as --tokenizer")
    if own.tokenizer and raw.stage != 1:
        refuse(given.among(VocabularyOptions), "a --tokenizer that is reused")
    reused = load_tokenizer(own.tokenizer) if own.tokenizer else None
    raw.store(Path(own.destdir), reused, vocabulary)
    return Path(own.destdir)


@dataclass(frozen=True)
class RawData:
    """The user's files, and the task that they are for."""

    task: str
    splits: dict[str, Inputs]
    stage: int | None
    """Of translation. The first gives the sources a tokenizer of their own."""

    @classmethod
    def named_by(cls, given: Given, task: str | None, usual: str | None) -> "RawData":
        files, reading = given.take(FileOptions), given.take(ReadOptions)
        splits = find_inputs(files, reading)
        if not splits:
            raise LmkitError("name the input with --train, or with --trainpref, -s and -t")
        stage = given.take(StageOptions).stage
        task = task or ("translation" if stage else dataset_of(reading.dataset).task)
        if not task and (files.target_lang or reading.source_column or reading.target_column):
            task = "seq2seq"
        if not (task := task or ("classification" if reading.label_column else usual)):
            fitting = [
                name
                for name, each in tasks.entries().items()
                if each.criteria and not each.pretraining
            ]
            raise LmkitError(f"say with --task what these files are for: {', '.join(fitting)}")
        task = TEXT if canonical(task) == TEXT or tasks[task].pretraining else tasks.resolve(task)
        used = ("encoding", *schema_of(task).read_options)
        unused = [name for name in given.among(ReadOptions) if name not in used]
        if files.target_lang and "source_column" not in used:
            unused.append("target_lang")
        if stage and task != "translation":
            unused.append("stage")
        refuse(unused, f"--task {task}")
        return cls(task, splits, stage)

    def store(self, destination: Path, reused: Tokenizer | None, new: VocabularyOptions) -> None:
        """The folder appears whole or not at all. `new` describes any tokenizer to be trained."""
        schema = schema_of(self.task)
        try:
            with rare_sweeps(), replacing(destination) as folder:
                tokenizer = reused or train_tokenizer(self._training_text(schema), new)
                if self.stage == 1 and not tokenizer.source:
                    # Nothing is written in this vocabulary, so it loses nothing by one spelling.
                    new = replace(new, romanian_letters=new.romanian_letters is not False)
                    source = train_tokenizer(self._training_text(schema, sides=1), new)
                    tokenizer = Tokenizer(tokenizer.backend, tokenizer.roles, source)
                entries = {
                    split: _store_split(folder, split, inputs, schema, tokenizer)
                    for split, inputs in self.splits.items()
                }
                reading = next(iter(self.splits.values())).options
                dataset = reading.dataset and dataset_name(reading.dataset)
                named = tuple(name for name in reading.text_column if not name.isdecimal())
                write_manifest(folder, self.task, tokenizer, entries, dataset, named)
        except OSError as error:
            raise LmkitError(f"cannot write {destination}: {error.strerror}") from error
        log.info("wrote %s, with a vocabulary of %s", destination, f"{len(tokenizer):,}")

    def _training_text(self, schema: Schema, sides: int | None = None) -> Iterator[str]:
        if "train" not in self.splits:
            raise LmkitError("there is no --train text to make a tokenizer from; pass --tokenizer")
        inputs = self.splits["train"]
        if pipes := [path for path in inputs.paths if not path.is_file()]:
            raise LmkitError(
                f"training a tokenizer reads {pipes[0]} twice; save it as a file, "
                "or pass --tokenizer"
            )
        # The second reading says what there is to say about the files.
        with progress.quiet("lmkit.text"), progress.track("sampling text") as report:
            for count, record in enumerate(schema.read(replace(inputs, counts=Counter()))):
                yield from schema.texts(record)[:sides]
                if count % 10_000 == 0:
                    report(count, "")


def _store_split(
    folder: Path, split: str, inputs: Inputs, schema: Schema, tokenizer: Tokenizer
) -> dict[str, Any]:
    tokens = unknown = 0

    def blocks() -> Iterator[Columns]:
        nonlocal tokens, unknown
        with progress.track(f"tokenising {split}") as report:
            for records in in_windows(schema.read(inputs), schema.size, sys.maxsize, _BLOCK):
                if not tokens:
                    _refuse_ids(records, schema, inputs, tokenizer)
                yield (columns := schema.encode(records, tokenizer))
                for name in columns.keys() & schema.token_columns:
                    tokens += len(columns[name].values)
                    ids = (tokenizer.for_sources if name == "source" else tokenizer).ids
                    unknown += int((columns[name].values == ids.get("unk", -1)).sum())
                report(tokens, "tokens")

    entry = write_split(folder, split, blocks())
    if not tokens:
        raise LmkitError(f"{inputs} holds no text for --{split}")
    counts = ", ".join(f"{count:,} {name}" for name, count in inputs.counts.items())
    log.info(
        f"{split}: {counts}; {tokens:,} tokens, {unknown / tokens:.2%} unknown, none truncated"
    )
    return entry | {"counts": {**inputs.counts, "tokens": tokens, "unknown tokens": unknown}}


def _refuse_ids(records: list[Any], schema: Schema, inputs: Inputs, tokenizer: Tokenizer) -> None:
    """fairseq's recipes for RoBERTa and BART turn the text into GPT-2's ids first."""
    words = " ".join(text for record in records[:200] for text in schema.texts(record)).split()
    if len(tokenizer) > 50_000 and len(words) > 2 and all(map(str.isdecimal, words)):
        raise LmkitError(f"{inputs} holds token ids; pass the raw text, which lmkit encodes itself")
