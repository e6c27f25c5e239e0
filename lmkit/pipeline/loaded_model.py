"""`LoadedModel`, the one way to run a model, and `load`, which makes one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from lmkit import progress
from lmkit.checkpoints.loading import open_bundle
from lmkit.checkpoints.model_folder import DEFAULT_SAVE_DIR
from lmkit.data.store import DataFolder
from lmkit.engine.engine import Engine, EngineOptions, InferenceBatchOptions
from lmkit.engine.packing import pack_weights
from lmkit.errors import LmkitError
from lmkit.generation.config import GenerationConfig, GenerationOptions, LongTextOptions
from lmkit.kernels.cpu.packed_linear import has_int8
from lmkit.metrics.base import Metric
from lmkit.models.bundle import Bundle
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, option, parse_flags, resolve
from lmkit.pipeline.constraints import ConstraintOptions
from lmkit.pipeline.generation import Generation, report_cuts
from lmkit.pipeline.generation_settings import chosen_languages, generation_config_for
from lmkit.pipeline.perplexity import perplexity
from lmkit.pipeline.prediction import choose_predicting_task, read_as_in_training
from lmkit.pipeline.python_inputs import (
    TextColumnOptions,
    as_input_list,
    as_prefixes,
    as_rows,
    as_text_list,
    is_several,
)
from lmkit.runtime.devices import InferenceDeviceOptions, Placement, place
from lmkit.tasks.base import Prediction, Task, task_of
from lmkit.tasks.finetuning.regression import RegressionState
from lmkit.tasks.generative import GenerativeTask


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    model: tuple[str, ...] = option(
        (DEFAULT_SAVE_DIR,),
        "A model folder, save folder or hub name. Several make an ensemble.",
        aliases=("--path",),
        path="model",
    )


LOADING_GROUPS = [ModelOptions, InferenceBatchOptions, InferenceDeviceOptions]


@dataclass(frozen=True, kw_only=True)
class LoadConfig(ModelOptions):
    """Which model to load, where, and within what limits it runs."""

    device: InferenceDeviceOptions
    limits: EngineOptions

    @property
    def paths(self) -> list[Path]:
        return [Path(name).expanduser() for name in self.model]


@dataclass(eq=False, repr=False)
class LoadedModel:
    """A model, or an ensemble, that is ready for inference. Threads may share one.

    The command line, Python, the server, validation, teachers and metrics all run models through
    it. Its first four methods are the Python API: each takes one input or several, and answers in
    kind.
    """

    name: str
    task: Task
    """The one that the model was trained for."""
    placement: Placement
    limits: EngineOptions = field(default_factory=EngineOptions)
    others: tuple[Bundle, ...] = ()
    """The other members of an ensemble."""

    def generate(
        self, inputs: str | Iterable[str], prefix: str | Iterable[str] | None = None, **options: Any
    ) -> Any:
        """A text for each input; with `nbest`, a list of them. Takes the search options.

        `prefix` is how the outputs start: one text for all, or one for each.
        """
        groups = [GenerationOptions, LanguageOptions, LongTextOptions, ConstraintOptions]
        flags, texts = parse_flags(options, groups, "generate"), as_text_list(inputs, "input")
        starts = as_prefixes(prefix, len(texts))
        generation = self.generation(texts, self.generation_config(flags), starts=starts)
        found = generation.run()
        report_cuts(generation.cuts, len(texts))
        results = [[x.text for x in each] if "nbest" in flags else each[0].text for each in found]
        return results if is_several(inputs) else results[0]

    def predict(self, /, inputs: Any, task: str | None = None, **options: Any) -> Any:
        """What `lmkit predict` writes, for one input, or for a list, array or data frame of them.

        An input is a text, a tuple of texts, or a dictionary like a line of a JSON Lines file.
        """
        listed, is_list = as_input_list(inputs)
        found = [
            each | {"embedding": each["embedding"].tolist()} if "embedding" in each else each
            for each in self._predictions(listed, task, options)
        ]
        return found if is_list or len(found) != 1 else found[0]

    def _predictions(self, listed: list[Any], task: str | None, options: Flags) -> list[Prediction]:
        chosen = self.predicting_task(task, options)
        known = [chosen.PredictOptions, TextColumnOptions]
        flags = parse_flags(options, known, f"predicting with the task {chosen.name}")
        source = as_rows(listed, chosen.schema, resolve(TextColumnOptions, flags))
        with progress.quiet():
            records = list(chosen.schema.read(read_as_in_training(source, chosen)))
        return self.predict_records(chosen, records)

    def encode(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """The texts' embeddings, as the rows of a float32 array. One text gives one vector."""
        found = self._predictions(as_text_list(texts, "input"), "embedding", options)
        vectors = np.array([each["embedding"] for each in found] or np.zeros((0, 0)), np.float32)
        return vectors if is_several(texts) else vectors[0]

    def score(
        self,
        inputs: str | Iterable[str],
        targets: str | Iterable[str] | None = None,
        per_line: bool = False,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> dict[str, Any]:
        """The perplexity of the inputs, or of targets given those inputs."""
        if self.others:
            raise LmkitError("perplexity is taken of one --model at a time")
        languages = chosen_languages(self.bundle, LanguageOptions(source_lang, target_lang))
        task = task_of(self.bundle.in_languages(**languages)) if languages else self.task
        if not isinstance(task, GenerativeTask):
            raise LmkitError(f"a model trained for {self.bundle.metadata.task} has no perplexity")
        self._require_vocabulary_head()
        gold = None if targets is None else as_text_list(targets, "target")
        return perplexity(task, self.engine, as_text_list(inputs, "input"), gold, per_line)

    def generation_config(self, flags: Flags) -> GenerationConfig:
        """The user's options over the model's own settings, checked against the model."""
        config = generation_config_for(self.generative_task, flags, self.name)
        self._require_vocabulary_head()
        return config

    def generation(
        self,
        inputs: Iterable[str | list[int] | np.ndarray],
        config: GenerationConfig,
        first_number: int = 0,
        starts: Sequence[str] = (),
    ) -> Generation:
        """The requests for some texts or token ids, ready to `run`."""
        task = self.generative_task
        return Generation(task, self.engine, list(inputs), config, first_number, starts)

    def predicting_task(self, name: str | None, flags: Flags) -> Task:
        """The task of this name, or else the model's own, with the user's options."""
        task = choose_predicting_task(self.task, name, flags, self.name)
        task.other_members = self.others
        return task

    def predict_records(self, task: Task, records: list[Any]) -> list[Prediction]:
        """A prediction for each of the records that the task's schema has read."""
        self.engine.caller.admit_texts(len(records), task.schema.characters_read(records))
        return task.predict_records(records, self.engine) if records else []

    @cached_property
    def engine(self) -> Engine:
        """Making it reads and packs the weights. Check options, and take any digest, first."""
        models = [bundle.model for bundle in (self.bundle, *self.others)]
        logits = [pack_weights(model, self.placement, self.generates) for model in models]
        return Engine.of(models, self.placement, [*filter(None, logits)], self.limits)

    def with_engine(self, engine: Engine) -> "LoadedModel":
        """The same model on a given engine: one for another caller, or over training's weights."""
        model = replace(self)
        model.engine = engine
        return model

    @property
    def bundle(self) -> Bundle:
        return self.task.bundle

    @property
    def generates(self) -> bool:
        has_head = "vocabulary" in self.bundle.metadata.heads
        return isinstance(self.task, GenerativeTask) and has_head and self.bundle.family.can_decode

    @property
    def generative_task(self) -> GenerativeTask:
        if not isinstance(self.task, GenerativeTask):
            raise LmkitError(
                f"this model was trained for {self.bundle.metadata.task} and cannot generate "
                "text; apply it with `lmkit predict`"
            )
        return self.task

    def _require_vocabulary_head(self) -> None:
        if "vocabulary" not in self.bundle.metadata.heads:
            raise LmkitError(f"{self.name} has no head for predicting tokens")

    def __reduce__(self) -> NoReturn:
        raise LmkitError(
            "a loaded model cannot be sent to another process; call lmkit.load there, "
            "or keep it in a global variable of a process that forks"
        )


def load(model: str | PathLike[str] | list[str], **options: Any) -> LoadedModel:
    """Load anything that `--model` takes. Options are those for the device and for batches."""
    flags = parse_flags(options | {"model": model}, [*LOADING_GROUPS, EngineOptions], "load")
    opened = open_model(resolve(LoadConfig, flags))
    return opened.with_engine(opened.engine)


def open_model(config: LoadConfig, data: DataFolder | None = None) -> LoadedModel:
    """Like `load`, but the weights stay in their files until the model is first run."""
    placement, (name, *other_names) = place(config.device), config.model
    bundle, *others = (open_bundle(each, data) for each in config.model)
    if bundle.is_int8 and placement.is_host and not config.device.precision and has_int8():
        placement = place(replace(config.device, precision="int8"))
    for other_name, other in zip(other_names, others, strict=True):
        if _output_signature(other) != _output_signature(bundle):
            raise LmkitError(
                f"{name} and {other_name} cannot form an ensemble: "
                "they differ in tokenizer, family, task or labels"
            )
    return LoadedModel(name, task_of(bundle), placement, config.limits, (*others,))


def _output_signature(bundle: Bundle) -> tuple[Any, ...]:
    """Equal for models whose outputs can be averaged."""
    config, metadata = bundle.config, bundle.metadata
    tokens = (bundle.tokenizer.fingerprints, bundle.tokenizer.ids, config.vocab_size)
    outputs = (metadata.task, metadata.labels, RegressionState.of(bundle).mean)
    return (*tokens, config.family, config.causal, *outputs)


def make_metric(kind: type[Metric], flags: Flags) -> Metric:
    """A metric with the user's options, and with any model that it runs."""
    metric = kind(resolve(kind.Options, flags))
    metric.load_models(partial(load, device=flags.get("device"), precision="fp32"))
    return metric
