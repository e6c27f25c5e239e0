"""Train a model for a task, from a data folder or straight from the user's files."""

import hashlib
import json
import shutil
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from lmkit.commands.preprocess import RawData
from lmkit.commands.training import Run, train, training_groups
from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.interop.locate import LanguageOptions, open_data
from lmkit.models.adapters import LoraOptions
from lmkit.models.bundle import Bundle
from lmkit.options import Given, names, refuse
from lmkit.text.inputs import FileOptions, ReadOptions
from lmkit.text.vocabulary import VocabularyOptions

_OWN_DATA = "lmkit-data"


def option_groups() -> list[type]:
    return [FileOptions, ReadOptions, *training_groups(pretraining=False), VocabularyOptions]


def finetune(data: str | PathLike[str] | None = None, **options: Any) -> Path:
    """Takes the options of `lmkit finetune`, and returns the save folder."""
    given = Given(options)
    adds_encoder = given.values.get("stage") == 1
    if adds_encoder:
        refuse(given.among(LoraOptions), "--stage 1, which trains a whole new encoder")
    if not set(given.among(FileOptions)) - set(names(LanguageOptions)):
        refuse(given.among(ReadOptions) + given.among(VocabularyOptions), "a data folder")
        return train(given, False, open_data(data, given))
    if data:
        raise LmkitError(f"give the data folder {data} or raw files, not both")
    if "model" in given.values and not adds_encoder:
        refuse(given.among(VocabularyOptions), "a --model, which has its own tokenizer")
    raw = RawData.named_by(given, given.values.get("task"), None)
    if "train" not in raw.splits:
        raise LmkitError("name the training files with --train or --trainpref")
    return train(given, False, partial(_own_data, raw))


def _own_data(raw: RawData, run: Run, bundle: Bundle | None) -> DataFolder:
    """The data is made once, inside the save folder, and used again when the run resumes."""
    vocabulary, folder = run.given.take(VocabularyOptions), run.folder.path / _OWN_DATA
    reading = {name: value for name, value in asdict(raw.splits["train"].options).items() if value}
    digest = run.workers.on_first(partial(_digest, raw, reading))
    run.identify({"the content or reading of the input files": digest} | asdict(vocabulary))

    def store() -> None:
        if not (run.earlier and folder.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            raw.store(folder, bundle.tokenizer if bundle else None, vocabulary)

    run.workers.on_first(store)
    return DataFolder(folder)


def _digest(raw: RawData, reading: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(reading, sort_keys=True).encode())
    for split, inputs in raw.splits.items():
        digest.update(b"+" * len(inputs.backtranslated))
        for path in inputs.paths:
            if not path.is_file():
                raise LmkitError(f"a run must be able to read {path} again; save it as a file")
            with path.open("rb") as file:
                digest.update(split.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
