"""Opens what a run reads: the model that it starts from, its teacher and its data."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock

from lmkit import progress
from lmkit.checkpoints import upgrades
from lmkit.checkpoints.loading import load_bundle, open_bundle
from lmkit.checkpoints.model_folder import open_model_folder
from lmkit.data.store import MANIFEST, DataFolder
from lmkit.errors import LmkitError
from lmkit.io.files import hidden_sibling
from lmkit.models.bundle import Bundle
from lmkit.options import resolve
from lmkit.pipeline.loaded_model import LoadConfig, LoadedModel, open_model
from lmkit.preprocessing.binarize import binarize
from lmkit.preprocessing.raw_data import RawData
from lmkit.runtime.distributed import Workers
from lmkit.tokenization.new_tokens import with_tokens
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.training.config import TrainConfig
from lmkit.training.identity import Identity
from lmkit.training.run_folder import (
    INPUT_FILES,
    NEW_TOKENS,
    TRAIN_DATA,
    VALID_DATA,
    WEIGHTS,
    RunFolder,
)


class RunInputs:
    """Each input is noted in the run's identity as it is opened."""

    def __init__(
        self,
        config: TrainConfig,
        source: DataFolder | RawData,
        folder: RunFolder,
        identity: Identity,
        workers: Workers,
        scratch: Path | None,
    ) -> None:
        """A dry run has a `scratch` folder for any data that it has to make."""
        self.config, self.folder, self.workers = config, folder, workers
        self._identity, self._scratch = identity, scratch
        self.revisions: dict[str, str] = {}
        """NAME@COMMIT of the --model and the --teacher, where they are on the hub."""
        self.own_data: Path | None = None
        """The data folder that was made from raw files."""
        self.bundle = self._starting_bundle(None if isinstance(source, RawData) else source)
        self._note_revision("model", self.bundle)
        self.teacher = self._teacher()
        self.tokenizer = self._tokenizer(source, self.bundle, self.teacher)
        self.data = self._data(source, self.tokenizer, self.teacher)

    def _starting_bundle(self, data: DataFolder | None) -> Bundle | None:
        """A run that resumes can do without its --model, but refuses one that has changed."""
        name = self.config.model_name
        if not self.folder.last.exists():
            bundle = load_bundle(name, data) if name else None
            self._identity.note(
                {WEIGHTS: self.workers.on_rank_0(lambda: bundle and bundle.digest())}
            )
            return bundle

        def present_digest() -> str | None:
            with suppress(LmkitError), progress.quiet():
                return open_bundle(name, data).digest() if name and Path(name).exists() else None
            return None

        if known := self._identity.earlier.get(WEIGHTS):
            self._identity.note({WEIGHTS: self.workers.on_rank_0(present_digest) or known})
        return open_model_folder(self.folder.last)

    def _note_revision(self, option: str, bundle: Bundle | None) -> None:
        name = str(self.config.flags.get(option))
        is_on_hub = bundle and bundle.origin.startswith(f"{name.partition('@')[0]}@")
        if bundle and is_on_hub and not Path(name).exists():
            self.revisions[option] = bundle.origin

    def _teacher(self) -> LoadedModel | None:
        """It is known by its weights, so that it can move."""
        options, teacher, digest = self.config.distillation, None, None
        if options.teacher:
            device = {
                "device": self.config.device.device,
                "precision": self.workers.placement.precision,
            }
            teacher = open_model(resolve(LoadConfig, device, {"model": options.teacher}))
            self._note_revision("teacher", teacher.bundle)
            known = self._identity.earlier.get("teacher")
            is_known = known and known in upgrades.digests_of(teacher.bundle)
            digest = known if is_known else teacher.bundle.digest()
        self._identity.note(asdict(options) | {"teacher": digest})
        return teacher

    def _tokenizer(
        self, source: DataFolder | RawData, bundle: Bundle | None, teacher: LoadedModel | None
    ) -> Tokenizer | None:
        """The model's or else the teacher's, with the new tokens of all that the run uses."""
        if isinstance(source, RawData):
            named, others = list(source.new_tokens), []
        else:
            named, others = self.config.new_tokens.read(), source.tokenizer.new_tokens
            if missing := [token for token in named if token not in others]:
                raise LmkitError(
                    f"{source.path} was made without the token {missing[0]!r}; run `lmkit "
                    "preprocess` again, with this --add-tokens and any --model as its --tokenizer"
                )
        self._identity.note({NEW_TOKENS: hashlib.sha256(repr(named).encode()).hexdigest()[:16]})
        taught = teacher.bundle.tokenizer.new_tokens if teacher else []
        if teacher and (lacking := [token for token in named if token not in taught]):
            raise LmkitError(
                f"--teacher {teacher.name} lacks the new token {lacking[0]!r}; "
                "train the teacher with this --add-tokens first"
            )
        owner = bundle or (teacher.bundle if teacher else None)
        return with_tokens(owner.tokenizer, [*others, *taught, *named]) if owner else None

    def _data(
        self, source: DataFolder | RawData, tokenizer: Tokenizer | None, teacher: LoadedModel | None
    ) -> DataFolder:
        data = self._binarized(source, tokenizer) if isinstance(source, RawData) else source
        if teacher:
            data.require_tokenizer(teacher.bundle.tokenizer, teacher.name)
        self._identity.note(
            {TRAIN_DATA: data.digests.get("train"), VALID_DATA: data.digests.get("valid")}
        )
        if tokenizer:
            name = self.config.start.model or str(self.folder.last)
            data.require_tokenizer(tokenizer, name, training=True)
        return data

    def _binarized(self, raw: RawData, tokenizer: Tokenizer | None) -> DataFolder:
        """The data is made once, inside the run's folder or its sweep's, and then used again."""
        vocabulary, digest = self.config.vocabulary, self.workers.on_rank_0(raw.digest)
        self._identity.note({INPUT_FILES: digest} | asdict(vocabulary))
        owner = self._identity.facts.get(WEIGHTS) or self._identity.facts["teacher"]
        shared = self.folder.data_in_sweep((digest, replace(raw, splits={}), vocabulary, owner))
        folder = shared or self.folder.data
        is_made = bool(self._identity.record or shared) and self.workers.on_rank_0(
            (folder / MANIFEST).exists
        )

        def binarize_in_run() -> None:
            paths = [path for inputs in raw.splits.values() for path in inputs.paths]
            with self.folder.making_data(self._identity.facts, paths):
                binarize(raw, folder, tokenizer, vocabulary)

        def binarize_in_sweep() -> None:
            with FileLock(hidden_sibling(folder.parent, "lock")):  # Trials may run side by side.
                if not (folder / MANIFEST).exists():
                    binarize(raw, folder, tokenizer, vocabulary)

        if self._scratch and not is_made:
            binarize(raw, folder := self._scratch / folder.name, tokenizer, vocabulary)
        elif not is_made:
            self.workers.on_rank_0(binarize_in_sweep if shared else binarize_in_run)
        self.own_data = folder
        return DataFolder(folder)
