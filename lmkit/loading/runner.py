"""A model, or an ensemble, that is loaded for inference."""

from collections import Counter, abc
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.examples import Sequence
from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.inference.engine import CacheOptions, Engine, InferenceBatchOptions
from lmkit.inference.requests import EMPTY, Hypothesis
from lmkit.inference.settings import Search
from lmkit.kernels.devices import InferenceDeviceOptions, place
from lmkit.loading.locate import open_bundle
from lmkit.options import UserOptions, option
from lmkit.progress import log
from lmkit.readers.inputs import Inputs
from lmkit.registry import tasks
from lmkit.tasks.base import task_of
from lmkit.tasks.roles import Generating, Predicting, predicting_tasks
from lmkit.tokenization.long_texts import joined_parts, parts_that_fit
from lmkit.tokenization.words import WordSplitter
from lmkit.training.save_folder import DEFAULT_SAVE_DIR


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    model: tuple[str, ...] = option(
        (DEFAULT_SAVE_DIR,),
        "A model folder, save folder or hub name. Several make an ensemble.",
        aliases=("--path",),
    )


LOADING_GROUPS = [ModelOptions, InferenceBatchOptions, InferenceDeviceOptions]


def model_paths(given: UserOptions) -> list[Path]:
    return [Path(name).expanduser() for name in given.take(ModelOptions).model]


class Output(NamedTuple):
    text: str
    hypothesis: Hypothesis


class Runner:
    """Serves every command that runs a model. What belongs to a request is passed in."""

    def __init__(
        self, given: UserOptions, data: DataFolder | None = None, cache: CacheOptions | None = None
    ) -> None:
        names = given.take(ModelOptions).model
        self.placement = place(given.take(InferenceDeviceOptions))
        self.limits, self._cache = given.take(InferenceBatchOptions), cache or CacheOptions()
        self.bundle, *others = [open_bundle(name, data) for name in names]
        for name, other in zip(names[1:], others, strict=True):
            if other.output_signature() != self.bundle.output_signature():
                raise LmkitError(
                    f"{names[0]} and {name} cannot form an ensemble: "
                    "they differ in tokenizer, family, task or labels"
                )
        self.name, self.task = names[0], task_of(self.bundle)
        self.bundle, self._bundles = self.task.bundle, [self.task.bundle, *others]

    def build_engine(
        self, generating: bool = False, one_row: bool = False, lasting: bool = False
    ) -> Engine:
        """The last step of loading. It takes a while, so check the options first."""
        models = [bundle.model for bundle in self._bundles]
        settings = (self.placement, self.limits, generating, one_row, self._cache, lasting)
        return Engine.for_inference(models, *settings)

    @property
    def can_generate(self) -> bool:
        return self.task.generates() and "vocabulary" in self.bundle.trained_for.heads

    @property
    def generating_task(self) -> Generating:
        if not (isinstance(self.task, Generating) and self.task.generates()):
            raise LmkitError(
                f"this model was trained for {self.bundle.trained_for.task} and cannot generate "
                "text; apply it with `lmkit predict`"
            )
        return self.task

    def identity(self, digest_length: int) -> tuple[list[str], str]:
        """Equal for runners that give the same outputs. Take it before the engine is built."""
        return [each.digest(digest_length) for each in self._bundles], self.placement.precision

    def predicting_task(self, name: str | None, given: UserOptions) -> Predicting:
        """Choose what `predict` does: the model's own task, or one that any model can do."""
        trained_for = self.bundle.trained_for
        own = type(self.task)
        kind = predicting_tasks().get(tasks.resolve(name or self.task.name))
        if not kind or not (kind is own or kind.fits_any_model):
            others = [name for name, each in predicting_tasks().items() if each.fits_any_model]
            advice = "use `lmkit generate`, or " if own.generates() else "fine-tune it first, or "
            raise LmkitError(
                f"{self.name} was trained for {trained_for.task}; {advice}choose a --task from: "
                f"{', '.join(others)}"
            )
        stored = trained_for.options if kind is own else {}
        asked: Any = given.take(kind.PredictOptions, stored)
        task = kind(UserOptions(stored | asdict(asked)).take(kind.Options), self.bundle)
        task.asked = asked
        return task

    def with_models_reading(self, inputs: Inputs, task: Predicting) -> Inputs:
        """A model's own task reads new inputs as it read its training data."""
        if task.name != (trained_for := self.bundle.trained_for).task:
            return inputs
        options = replace(inputs.options, dataset=inputs.options.dataset or trained_for.dataset)
        splitter = WordSplitter(**trained_for.fitted.get("words", {}))
        columns = tuple(trained_for.columns)
        return replace(inputs, options=options, trained_columns=columns, split_words=splitter)

    def require_vocabulary(self) -> None:
        if "vocabulary" not in self.bundle.trained_for.heads:
            raise LmkitError(f"{self.name} has no head for predicting tokens")

    def search_settings(self, given: UserOptions) -> Search:
        search = self.generating_task.search(given)
        if not self.bundle.family.can_decode:
            raise LmkitError(f"{self.name} can score text and be fine-tuned, but cannot generate")
        # A task may have reasons of its own to refuse, which should come before any input is read.
        self.generating_task.prompts([], search)
        self.require_vocabulary()
        config = self.bundle.config
        tokens = [search.start_token, search.first_token, search.query_token, *search.end_tokens]
        tokens += [search.forced_token, search.opening_token, *search.banned_tokens]
        tokens += [*search.banned_first_tokens, *chain(*search.banned_phrases)]
        tokens += [token for _, *run in search.biases for token in run]
        if any(token is not None and token >= config.vocab_size for token in tokens):
            raise LmkitError(f"the generation settings of {self.name} name a token that it lacks")
        if search.min_len >= config.positions:
            raise LmkitError(
                f"--min-len {search.min_len} is beyond the model's {config.positions} positions"
            )
        return search

    def encode_inputs(self, texts: list[str]) -> list[np.ndarray]:
        """Training strips a source, so inference does too. A prompt's spaces are part of it."""
        task = self.generating_task
        task.tokenizer.for_sources.note_spelled_roles(texts)
        return task.encode_inputs(texts if task.continues else [text.strip() for text in texts])

    def has_output(self, ids: np.ndarray, prompt: Sequence) -> bool:
        """Nothing can be said of an empty source. An empty prompt asks for any text at all."""
        return bool(len(prompt.ids if self.generating_task.continues else ids))

    def generate_from_ids(
        self,
        inputs: list[np.ndarray],
        numbers: abc.Sequence[int],
        search: Search,
        engine: Engine,
        cuts: Counter[str],
        on_batch: Callable[[int], None] = lambda size: None,
    ) -> list[list[Output]]:
        prompts, cut = self.generating_task.prompts(inputs, search)
        cuts["inputs"] += cut
        asked = [i for i, ids in enumerate(inputs) if self.has_output(ids, prompts[i])]
        found = engine.generate(
            [prompts[i] for i in asked], [numbers[i] for i in asked], search, on_batch
        )
        outputs = [[Output("", EMPTY)] for _ in inputs]
        for i, hypotheses in zip(asked, found, strict=True):
            outputs[i] = [
                Output(self.generating_task.text_of(prompts[i], each.tokens), each)
                for each in hypotheses
            ]
            cuts["outputs"] += hypotheses[0].cut
        return outputs

    def parts_of(self, texts: list[str]) -> list[list[str]]:
        task = self.generating_task
        room = task.source_room()
        return [parts_that_fit(text.strip(), task.tokenizer.for_sources, room) for text in texts]

    def generate_in_parts(
        self,
        texts: list[str],
        first_number: int,
        search: Search,
        engine: Engine,
        cuts: Counter[str],
    ) -> list[list[Output]]:
        """A text's output is its parts' outputs in turn, and its score is the mean of theirs."""
        if search.nbest > 1:
            raise LmkitError("--long-texts windows gives one output, and so takes no --nbest")
        parts = self.parts_of(texts)
        numbers = [number for number, own in enumerate(parts, first_number) for _ in own]
        ids, cut_parts = self.encode_inputs(list(chain(*parts))), Counter[str]()
        found = iter(self.generate_from_ids(ids, numbers, search, engine, cut_parts))
        joined = [_joined([best for best, *_ in islice(found, len(own))]) for own in parts]
        cuts.update(inputs=cut_parts["inputs"], outputs=sum(x.hypothesis.cut for x in joined))
        return [[each] for each in joined]


def _joined(outputs: list[Output]) -> Output:
    texts, hypotheses = zip(*outputs, strict=True)
    score, cut = fmean(x.score for x in hypotheses), any(x.cut for x in hypotheses)
    return Output(joined_parts(texts), replace(EMPTY, score=score, cut=cut))


def report_cuts(cuts: Counter[str], total: int) -> None:
    if count := cuts["inputs"]:
        log.warning(f"{count:,} of {total:,} inputs were too long for the model, and were cut")
    if count := cuts["outputs"]:
        log.warning(f"{count:,} of {total:,} outputs reached the length limit (--max-len)")
