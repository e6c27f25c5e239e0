"""The jobs that a task can do. Each part of lmkit sees a task in one of these roles."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lmkit.data.examples import Batch, Examples, Sequence
from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.inference.engine import Engine
from lmkit.inference.settings import Search, resolve_search
from lmkit.inference.stop_strings import matcher_for
from lmkit.models.draft import Draft
from lmkit.models.languages import LanguageOptions
from lmkit.models.model import Model
from lmkit.options import NoOptions, UserOptions
from lmkit.readers.datasets import dataset_of
from lmkit.registry import tasks
from lmkit.tasks.base import BaseTask

Prediction = dict[str, Any]
"""One line of `predict`'s output."""


class Trainable(BaseTask):
    """For `pretrain` and `finetune`."""

    pretraining: ClassVar[bool] = False
    criteria: ClassVar[tuple[str, ...]] = ("cross-entropy", "label-smoothed-cross-entropy")
    """The losses that fit, the default first."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """Taken at each validation. The first chooses the best checkpoint."""
    inherited_options: ClassVar[tuple[str, ...]] = ()
    """A model that was trained for this task before supplies their defaults."""
    kept_settings: ClassVar[frozenset[str]] = frozenset()
    """Those of a model's `fitted` that training uses and keeps, such as its prompts."""
    fast_options: ClassVar[dict[str, Any]] = {}
    """Those that --fast sets."""
    criterion = ""
    """The name of the loss, while the task is being trained."""
    reads_all_states = False
    """A teacher reads the same batches, and may need states that this model does not."""

    @property
    def draft(self) -> Draft:
        """The bundle, for a task that is being trained and so may change it."""
        assert isinstance(self.bundle, Draft)
        return self.bundle

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        """The default first. The auxiliary loss fits only a family that was designed with it."""
        others = tuple(name for name in self.criteria if name != "auxiliary-lm")
        is_auxiliary = others != self.criteria and self.bundle.family.has_auxiliary_lm
        return ("auxiliary-lm", *others) if is_auxiliary else others

    @property
    def has_own_criterion(self) -> bool:
        """A plug-in's may read states that the task itself has no use for."""
        return self.criterion in ("", *self.criteria) and not self.reads_all_states

    def validation_metrics(self) -> tuple[str, ...]:
        return dataset_of(self.bundle.trained_for.dataset).metrics_for(self.name) or self.metrics

    def trains(self, name: str) -> bool:
        """Whether the weight of this name is trained, or frozen."""
        return True

    def training_defaults(self) -> dict[str, Any]:
        """Its paper's training options, where they differ from the family's."""
        return {}

    def prepare(self, train: Columns) -> None:
        """Ready the model for a new run: refuse it, or give it tokens, labels and settings."""

    def heads(self) -> dict[str, int]:
        return {"vocabulary": 0}

    @property
    def phases(self) -> tuple[float, ...]:
        """The share of all updates after which each phase ends."""
        return (1.0,)

    @property
    def dropout_until(self) -> float:
        """The share of all updates that have dropout."""
        return 1.0

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        raise NotImplementedError

    def shuffled_examples(self, columns: Columns) -> Examples | None:
        """With each source moved to another example: the control of a task that has sources."""
        return None

    def targets_per_byte(self, columns: Columns) -> float | None:
        """For bits per byte, if the loss is the likelihood of the whole text."""
        return None

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """What a criterion compares with the batch's labels."""
        raise NotImplementedError

    def fitted_weights(self, train: Columns, engine: Engine) -> dict[str, Tensor]:
        """Frozen weights that are worked out afresh before the model is validated or saved."""
        return {}

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """For validation: the model's output for each record, and the references for it."""
        raise NotImplementedError


class Predicting(BaseTask):
    """For `predict`."""

    PredictOptions: ClassVar[type] = NoOptions
    """What `predict` can set. Those that are among its `Options` take their place there."""
    asked: Any = None
    """Its `PredictOptions`, while it predicts for a user."""
    fits_any_model: ClassVar[bool] = False
    """It can predict with a model that was trained for something else."""

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        raise NotImplementedError

    def predict_records(self, records: list[Any], engine: Engine) -> list[Prediction]:
        return self.predict(self.encoded(records), engine) if records else []

    def work(self, records: list[Any]) -> int:
        """The characters that it would tokenise or read, counting each use. A server limits it."""
        return sum(map(self.schema.size, records))

    def encoded(self, records: list[Any]) -> Columns:
        self.tokenizer.note_spelled_roles(x for each in records for x in self.schema.texts(each))
        return self.schema.encode(records, self.tokenizer)


class Generating(BaseTask):
    """For `generate`, and for perplexity."""

    continues: ClassVar[bool] = False
    """It generates by continuing its input."""

    @classmethod
    def generates(cls) -> bool:
        return cls.prompts is not Generating.prompts

    def search(self, given: UserOptions) -> Search:
        ids = self.tokenizer.ids
        tokens = {"pad_token": ids.get("pad"), "unknown_token": ids.get("unk")}
        own: dict[str, Any] = self.bundle.trained_for.generation | tokens
        if known := self.bundle.languages:
            chosen = given.take(LanguageOptions).among(known)
            own["source_language"] = chosen.get("source_lang")
            if "target_lang" in chosen:
                own |= self.bundle.family_in(**chosen).opening_tokens(self.tokenizer)
        if strings := tuple(own.get("stop_strings", ())):
            own["stop_matcher"] = matcher_for(
                strings, self.tokenizer, self.bundle.config.vocab_size
            )
        return resolve_search(given, own)

    def encode_inputs(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int64) for ids in self.tokenizer.for_sources.encode(texts)]

    def prompts(self, inputs: list[np.ndarray], search: Search) -> tuple[list[Sequence], int]:
        """What generation starts from, and how many inputs had to be cut."""
        raise NotImplementedError

    def source_room(self) -> int:
        """The most tokens of a source that it reads."""
        raise LmkitError(
            "--long-texts windows is for a model that was tuned on sources and targets"
        )

    def text_of(self, prompt: Sequence, output: list[int]) -> str:
        return self.tokenizer.decode(output, self.bundle.trained_for.fitted.get("markers", ()))

    def scored(self, inputs: list[np.ndarray], targets: list[np.ndarray] | None) -> Examples:
        """The examples whose targets give a perplexity."""
        raise LmkitError(f"a model trained for {self.bundle.trained_for.task} has no perplexity")


class Supervised(Trainable, Predicting):
    """It is validated by its predictions."""

    answer: ClassVar[str] = ""
    """The field of a prediction that a metric gets."""

    def label_shares(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        return self.readout(model, states, batch).float().softmax(1)

    def references(self, columns: Columns) -> list[list[Any]]:
        raise NotImplementedError

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        answers = [each[self.answer] for each in self.predict(columns, engine)]
        return answers, self.references(columns)


class Task(Supervised, Generating):
    """For a plug-in: it serves each role whose methods it supplies."""


def trainable_tasks(pretraining: bool | None = None) -> dict[str, type[Trainable]]:
    """Those for pre-training, those for fine-tuning, or all."""
    return {
        name: kind
        for name, kind in tasks.entries().items()
        if issubclass(kind, Trainable) and kind.criteria and pretraining in (None, kind.pretraining)
    }


def predicting_tasks() -> dict[str, type[Predicting]]:
    found = {name: kind for name, kind in tasks.entries().items() if issubclass(kind, Predicting)}
    unsupplied = (Predicting.predict, Predicting.predict_records)
    return {name: x for name, x in found.items() if (x.predict, x.predict_records) != unsupplied}
