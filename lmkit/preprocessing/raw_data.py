"""A user's files, and how they are to be read for a task."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass

from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.inputs import (
    SPLITS,
    EncodingOptions,
    FileOptions,
    Inputs,
    ReadOptions,
    find_inputs,
    or_from_hub,
)
from lmkit.io.readers.lines import require_rereadable
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, given, names, refuse, resolve
from lmkit.preprocessing.hold_out import HoldOutOptions
from lmkit.registry import canonical, tasks
from lmkit.tasks.catalogue import trainable_tasks
from lmkit.tasks.common.labelled import LabelledSchema
from lmkit.tasks.finetuning.translation import StageOptions
from lmkit.tasks.schema import TEXT, schema_of
from lmkit.tokenization.new_tokens import NewTokenOptions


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
    new_tokens: tuple[str, ...] = ()

    @classmethod
    def from_flags(
        cls, flags: Flags, task: str | None, usual: str | None, fetched: tuple[str, ...] = SPLITS
    ) -> "RawData":
        """Find the files and the task from flags. `fetched` are the splits to take from the hub."""
        reading = resolve(ReadOptions, flags)
        fraction = resolve(HoldOutOptions, flags).valid_fraction
        fetched = ("train",) if fraction else fetched
        files = or_from_hub(resolve(FileOptions, flags), reading, fetched)
        splits = find_inputs(files, reading)
        if not splits:
            raise LmkitError("name the input with --train, or with --trainpref, -s and -t")
        stage = resolve(StageOptions, flags).stage
        task = task or ("translation" if stage else dataset_of(reading.dataset).task)
        if not task and (files.target_lang or reading.source_column or reading.target_column):
            task = "seq2seq"
        has_classes = not (task or usual) and any(x.has_class_folders for x in splits.values())
        if not (
            task := task or ("classification" if reading.label_column or has_classes else usual)
        ):
            fitting = trainable_tasks(pretraining=False)
            raise LmkitError(f"say with --task what these files are for: {', '.join(fitting)}")
        task = TEXT if canonical(task) == TEXT else tasks.resolve(task)
        task = TEXT if task in trainable_tasks(pretraining=True) else task
        used = (*names(EncodingOptions), *schema_of(task).read_options)
        unused = [name for name in given(flags, ReadOptions) if name not in used]
        if files.target_lang and "source_column" not in used:
            unused.append("target_lang")
        if stage and task != "translation":
            unused.append("stage")
        if resolve(HoldOutOptions, flags).clean:
            unused += ["clean"] * ("source_column" not in used)
            for inputs in (splits[name] for name in splits.keys() & {"train"}):
                inputs.is_cleaned = True
        refuse(unused, f"--task {task}")
        named = {
            name: getattr(files, name) for name in names(LanguageOptions) if getattr(files, name)
        }
        if fraction and "valid" in splits:
            raise LmkitError("give --valid-fraction or validation files, not both")
        tokens = resolve(NewTokenOptions, flags).read(reading.encoding)
        return cls(task, splits, stage, named, fraction, tuple(tokens))

    def digest(self) -> str:
        """A hash of the files' content, and of the way in which they are read."""
        reading = {
            name: each for name, each in asdict(self.splits["train"].options).items() if each
        }
        if len(reading.get("source_column", ())) == 1:  # As stored runs have it.
            (reading["source_column"],) = reading["source_column"]
        reading |= {"valid_fraction": self.valid_fraction} if self.valid_fraction else {}
        digest = hashlib.sha256(json.dumps(reading, sort_keys=True).encode())
        has_labels = isinstance(schema_of(self.task), LabelledSchema)
        for split, inputs in self.splits.items():
            digest.update(b"+" * len(inputs.backtranslated) + b"clean" * inputs.is_cleaned)
            require_rereadable(inputs.paths, "a run")
            for path in inputs.paths:
                if (
                    has_labels
                    and inputs.has_class_folders
                    and (place := inputs.place_in_folder(path))
                ):
                    digest.update(os.fsencode(place.parent))
                with path.open("rb") as file:
                    digest.update(split.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]
