"""A user's files, on their way into a task's data folder."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lmkit import progress
from lmkit.data.store import Columns, write_manifest, write_split
from lmkit.errors import LmkitError
from lmkit.files import explaining_os_errors, replacing
from lmkit.kernels.allocator import rare_sweeps
from lmkit.models.languages import LanguageOptions
from lmkit.options import UserOptions, names, refuse
from lmkit.progress import log
from lmkit.readers.datasets import dataset_name, dataset_of
from lmkit.readers.inputs import EncodingOptions, FileOptions, Inputs, ReadOptions, find_inputs
from lmkit.readers.windows import in_windows
from lmkit.registry import canonical, tasks
from lmkit.tasks.hold_out import HoldOutOptions, divided
from lmkit.tasks.roles import trainable_tasks
from lmkit.tasks.schema import TEXT, Schema, schema_of
from lmkit.tasks.translation import StageOptions
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.tokenization.vocabulary import VocabularyOptions, train_tokenizer

_BLOCK = 1 << 20
"""Characters that are tokenised at once."""


@dataclass(frozen=True)
class RawData:
    """The user's files, and the task that they are for."""

    task: str
    splits: dict[str, Inputs]
    stage: int | None
    """Of translation. The first gives the sources a tokenizer of their own."""
    languages: dict[str, str]
    """What -s and -t named."""
    valid_fraction: float | None = None

    @classmethod
    def named_by(cls, given: UserOptions, task: str | None, usual: str | None) -> "RawData":
        files, reading = given.take(FileOptions), given.take(ReadOptions)
        splits = find_inputs(files, reading)
        if not splits:
            raise LmkitError("name the input with --train, or with --trainpref, -s and -t")
        stage = given.take(StageOptions).stage
        task = task or ("translation" if stage else dataset_of(reading.dataset).task)
        if not task and (files.target_lang or reading.source_column or reading.target_column):
            task = "seq2seq"
        if not (task := task or ("classification" if reading.label_column else usual)):
            fitting = trainable_tasks(pretraining=False)
            raise LmkitError(f"say with --task what these files are for: {', '.join(fitting)}")
        task = TEXT if canonical(task) == TEXT else tasks.resolve(task)
        task = TEXT if task in trainable_tasks(pretraining=True) else task
        used = (*names(EncodingOptions), *schema_of(task).read_options)
        unused = [name for name in given.among(ReadOptions) if name not in used]
        if files.target_lang and "source_column" not in used:
            unused.append("target_lang")
        if stage and task != "translation":
            unused.append("stage")
        refuse(unused, f"--task {task}")
        named = {name: getattr(files, name) for name in given.among(LanguageOptions)}
        if (fraction := given.take(HoldOutOptions).valid_fraction) and "valid" in splits:
            raise LmkitError("give --valid-fraction or validation files, not both")
        return cls(task, splits, stage, named, fraction)

    def digest(self) -> str:
        """Changes with the files' content, and with the way in which they are read."""
        reading = {
            name: each for name, each in asdict(self.splits["train"].options).items() if each
        }
        reading |= {"valid_fraction": self.valid_fraction} if self.valid_fraction else {}
        digest = hashlib.sha256(json.dumps(reading, sort_keys=True).encode())
        for split, inputs in self.splits.items():
            digest.update(b"+" * len(inputs.backtranslated))
            for path in inputs.paths:
                if not path.is_file():
                    raise LmkitError(f"a run must be able to read {path} again; save it as a file")
                with path.open("rb") as file:
                    digest.update(split.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    def store(self, destination: Path, reused: Tokenizer | None, new: VocabularyOptions) -> None:
        """The folder appears whole or not at all. `new` describes any tokenizer to be trained."""
        schema = schema_of(self.task)
        tokenizer = reused or train_tokenizer(self._training_text(schema), new)
        if self.stage == 1 and not tokenizer.source:
            # Nothing is written in this vocabulary, so it loses nothing by one spelling.
            new = replace(new, romanian_letters=new.romanian_letters is not False)
            source = train_tokenizer(self._training_text(schema, sides=1), new)
            tokenizer = Tokenizer(tokenizer.backend, tokenizer.roles, source, tokenizer.markers)
        explained = explaining_os_errors(f"write {destination}")
        with explained, rare_sweeps(), replacing(destination) as folder:
            entries = {
                split: _store_split(folder, split, inputs, records, schema, tokenizer)
                for split, inputs, records in self._records(schema)
            }
            reading = next(iter(self.splits.values())).options
            dataset = reading.dataset and dataset_name(reading.dataset)
            named = tuple(name for name in reading.text_column if not name.isdecimal())
            write_manifest(folder, self.task, tokenizer, entries, dataset, named, self.languages)
        log.info("wrote %s, with a vocabulary of %s", destination, f"{len(tokenizer):,}")

    def _records(self, schema: Schema) -> Iterator[tuple[str, Inputs, Iterable[Any]]]:
        for split, inputs in self.splits.items():
            if split == "train" and self.valid_fraction:
                yield from divided(inputs, schema, self.valid_fraction)
            else:
                yield split, inputs, schema.read(inputs)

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
        with progress.quiet(), progress.track("sampling text") as report:
            for count, record in enumerate(schema.read(replace(inputs, counts=Counter()))):
                yield from schema.texts(record)[:sides]
                if count % 10_000 == 0:
                    report(count, "")


def _store_split(
    folder: Path,
    split: str,
    inputs: Inputs,
    records: Iterable[Any],
    schema: Schema,
    tokenizer: Tokenizer,
) -> dict[str, Any]:
    tokens = unknown = 0

    def blocks() -> Iterator[Columns]:
        nonlocal tokens, unknown
        with progress.track(f"tokenising {split}") as report:
            for columns in _encoded(inputs, records, schema, tokenizer):
                yield columns
                for name in columns.keys() & schema.token_columns:
                    tokens += len(columns[name].values)
                    ids = (tokenizer.for_sources if name == "source" else tokenizer).ids
                    unknown += int((columns[name].values == ids.get("unk", -1)).sum())
                report(tokens, "tokens")

    entry = write_split(folder, split, blocks())
    if not tokens:
        dropped = "".join(
            f"; {n:,} {what}" for what, n in inputs.counts.items() if "dropped" in what
        )
        raise LmkitError(f"{inputs} holds no text for --{split}{dropped}")
    counts = ", ".join(f"{count:,} {name}" for name, count in inputs.counts.items())
    log.info(f"{split}: {counts}; {tokens:,} tokens, {unknown / tokens:.2%} unknown")
    return entry | {"counts": {**inputs.counts, "tokens": tokens, "unknown tokens": unknown}}


def _encoded(
    inputs: Inputs, read: Iterable[Any], schema: Schema, tokenizer: Tokenizer
) -> Iterator[Columns]:
    """Each block is read while the one before it is being tokenised."""
    with ThreadPoolExecutor(1) as pool:
        earlier = None
        for records in in_windows(read, schema.size, sys.maxsize, _BLOCK):
            if not earlier:
                _refuse_ids(records, schema, inputs, tokenizer)
            started = pool.submit(schema.encode, records, tokenizer)
            yield from [earlier.result()] if earlier else []
            earlier = started
        yield from [earlier.result()] if earlier else []


def _refuse_ids(records: list[Any], schema: Schema, inputs: Inputs, tokenizer: Tokenizer) -> None:
    """fairseq's recipes for RoBERTa and BART turn the text into GPT-2's ids first."""
    words = " ".join(text for record in records[:200] for text in schema.texts(record)).split()
    if len(tokenizer) > 50_000 and len(words) > 2 and all(map(str.isdecimal, words)):
        raise LmkitError(f"{inputs} holds token ids; pass the raw text, which lmkit encodes itself")
