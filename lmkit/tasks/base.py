"""`Task`, the base of every task, built in or plugged in."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from lmkit.criteria.class_weights import ClassWeightOptions
from lmkit.data.examples import Batch, Examples
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.models.draft import Draft
from lmkit.models.model import Model
from lmkit.options import NoOptions, names, resolve
from lmkit.registry import tasks
from lmkit.tasks.schema import Schema
from lmkit.tokenization.tokenizer import Tokenizer

Prediction = dict[str, Any]
"""One line of `predict`'s output."""


@dataclass(frozen=True)
class TaskState:
    """What a task keeps with its model. A subclass adds what its task learns from the data.

    A published model's files set some fields too, such as these two.
    """

    kept: ClassVar[tuple[str, ...]] = ()
    """The fields that stay when a model is trained for this task. The others start afresh."""

    longest_input: int | None = None
    cuts_start: bool = False
    """A long text loses its start, and not its end."""

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        stored = bundle.metadata.task_state
        return cls(**{name: stored[name] for name in names(cls) if name in stored})

    def stored(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        usual = vars(type(self)())
        return {name: value for name, value in vars(self).items() if value != usual[name]}


class Task:
    """A job for a model: how its data is read, which examples it trains on, and what it predicts.

    A fine-tuning task supplies `schema`, `heads`, `examples`, `readout`, `predict` and
    `references`, and usually `prepare`. The rest has defaults.
    """

    Options: ClassVar[type] = NoOptions
    """Its options in training, which the model remembers."""
    PredictOptions: ClassVar[type] = NoOptions
    """Its options in `predict`. Those that are among its `Options` take their place there."""
    State: ClassVar[type[TaskState]] = TaskState
    schema: Schema
    criteria: ClassVar[tuple[str, ...]] = ("cross-entropy", "label-smoothed-cross-entropy")
    """The losses that fit, the default first. With none, it only predicts."""
    metrics: Any = ()
    """The names of those to take at each validation. The first chooses the best checkpoint."""
    compares: ClassVar[str | None] = None
    """The kind of metric that can score its outputs."""
    answer: ClassVar[str] = ""
    """The field of a prediction that a metric gets."""
    fits_any_model: ClassVar[bool] = False
    """It can predict with a model that was trained for something else."""

    criterion = ""
    """The name of its loss, while it is being trained."""
    predict_options: Any = None
    """Its `PredictOptions`, while it predicts for a user."""
    other_members: tuple[Bundle, ...] = ()
    """Those of an ensemble, while it predicts with one."""

    def __init__(self, options: Any, bundle: Bundle) -> None:
        if bundle.tokenizer.source and self.compares != "text":
            raise LmkitError(
                "this model reads with one tokenizer and writes with another, so it only "
                f"generates: it can do --task seq2seq and translation, but not {self.name}"
            )
        self.options, self.bundle, self._state = options, bundle, self.State.of(bundle)

    # Training

    def prepare(self, train: Columns) -> None:
        """Readies `self.draft` for a new run: refuses it, or gives it tokens, labels and state."""

    def heads(self) -> dict[str, int]:
        """Each head's number of outputs. A name that models/heads.py lacks gives a linear layer."""
        return {"vocabulary": 0}

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        """A split's examples, each within `length_limit`. Only pre-training has several phases."""
        raise NotImplementedError

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        """The logits or values that a criterion compares with the batch's labels."""
        raise NotImplementedError

    @classmethod
    def is_done_by(cls, bundle: Bundle) -> bool:
        """Whether a model was trained for this task, and so can keep its head."""
        return tasks.entries().get(bundle.metadata.task or "") is cls

    @classmethod
    def default_options(cls, bundle: Bundle) -> dict[str, Any]:
        """Defaults for its `Options` that depend on the model: here, its family's paper's."""
        listed = bundle.family.task_defaults.items()
        return next((options for name, options in listed if tasks[name] is cls), {})

    def training_defaults(self) -> dict[str, Any]:
        """Its paper's training options, where they differ from the family's."""
        return {}

    def fitting_criteria(self, train: Columns) -> tuple[str, ...]:
        """Those of its `criteria` that fit this model and data, the default first."""
        others = tuple(name for name in self.criteria if name != "auxiliary-lm")
        is_auxiliary = others != self.criteria and self.bundle.family.has_auxiliary_lm
        return ("auxiliary-lm", *others) if is_auxiliary else others

    def class_weights(self, train: Columns, options: ClassWeightOptions) -> np.ndarray | None:
        """A weight for each of its `labels`, or None if it has no classes to weigh."""
        return None

    def trains(self, name: str) -> bool:
        """Whether the weight of this name is trained, or frozen."""
        return True

    def fit_weights(self, train: Columns, engine: Engine) -> dict[str, Tensor]:
        """Frozen weights that are worked out afresh before the model is validated or saved."""
        return {}

    # Prediction and validation

    def predict(self, columns: Columns, engine: Engine) -> list[Prediction]:
        """A prediction for each record. `engine.outputs` runs the model."""
        raise NotImplementedError

    def predict_records(self, records: list[Any], engine: Engine) -> list[Prediction]:
        """The same for records that have yet to be tokenised."""
        return self.predict(self.schema.encode_inputs(records, self.tokenizer), engine)

    def references(self, columns: Columns) -> list[list[Any]]:
        """The right answers for each record."""
        raise NotImplementedError

    def outputs(self, columns: Columns, engine: Engine) -> tuple[list[Any], list[list[Any]]]:
        """What validation's metrics get: the model's answer for each record, and its references."""
        answers = [each[self.answer] for each in self.predict(columns, engine)]
        return answers, self.references(columns)

    # What it works with

    @property
    def name(self) -> str:
        return next(name for name, kind in tasks.entries().items() if kind is type(self))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.tokenizer

    @property
    def draft(self) -> Draft:
        """The bundle, while the task is being trained and so may change it."""
        assert isinstance(self.bundle, Draft)
        return self.bundle

    @property
    def labels(self) -> list[str]:
        """The names of the head's outputs. What is set here is saved with the model."""
        return self.bundle.metadata.labels

    @labels.setter
    def labels(self, labels: list[str]) -> None:
        self.draft.metadata.labels = labels

    @property
    def state(self) -> Any:
        """Its `State`. What is set here is saved with the model."""
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._state, self.draft.metadata.task_state = state, state.stored()

    def length_limit(self, chosen: int | None, flag: str, usual: int | None = None) -> int:
        """The most tokens in an input: what the user has `chosen`, or else what suits the model."""
        positions = self.bundle.config.positions
        if chosen and chosen > positions:
            raise LmkitError(f"{flag} {chosen} is more than the model's {positions} positions")
        return chosen or min(usual or positions, self.state.longest_input or positions)


def task_of(bundle: Bundle, **changes: Any) -> Task:
    """The task that a model was trained for, with the options that it had then, or `changes`."""
    kind = tasks[bundle.metadata.task or bundle.family.objective]
    return kind(resolve(kind.Options, bundle.metadata.options, changes), bundle)


def inherited_options(kind: type[Task], bundle: Bundle, *wanted: str) -> dict[str, Any]:
    """Some of the options that a model was trained with, if that was for this very task."""
    return {name: bundle.metadata.options.get(name) for name in wanted if kind.is_done_by(bundle)}
