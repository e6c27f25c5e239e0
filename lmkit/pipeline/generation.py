"""From inputs to generated texts: split them, tokenise them, queue them, and join the outputs."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lmkit.data.examples import Sequence
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.generation.config import GenerationConfig, resolve_generation
from lmkit.generation.requests import EMPTY, Hypothesis, Request
from lmkit.generation.stop_strings import matcher_for
from lmkit.models.bundle import Bundle
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, resolve
from lmkit.progress import log
from lmkit.tasks.generative import GenerativeTask
from lmkit.tokenization.long_texts import joined_parts, parts_that_fit


class Output(NamedTuple):
    """A generated text, with its tokens and scores."""

    text: str
    hypothesis: Hypothesis


class Generation:
    """Some inputs on their way to texts. Each has one request, or one for each of its windows.

    `run` waits for all of them. The server, which streams, follows the `requests` itself.
    """

    def __init__(
        self,
        task: GenerativeTask,
        engine: Engine,
        inputs: list[Any],
        config: GenerationConfig,
        long_texts: str,
        first_number: int,
    ) -> None:
        """`first_number` is the first input's place among all. Places seed any sampling."""
        self._task, self._engine, self._in_windows = task, engine, long_texts == "windows"
        if self._in_windows and config.nbest > 1:
            raise LmkitError("--long-texts windows gives one output, and so takes no --nbest")
        self._parts = self._split(inputs) if self._in_windows else [[each] for each in inputs]
        self.ids = self._tokenised(list(chain(*self._parts)))
        prompts, self.was_cut = task.prompts(self.ids, config)
        numbers = (number for number, own in enumerate(self._parts, first_number) for _ in own)
        positions = min(model.config.positions for model in engine.models)
        self.requests = [
            Request(prompt, config, number, positions)
            for prompt, number in zip(prompts, numbers, strict=True)
        ]
        for ids, request in zip(self.ids, self.requests, strict=True):
            # Nothing can be said of an empty source. An empty prompt asks for any text at all.
            if not len(request.prompt.ids if task.continues else ids):
                request.outputs, request.is_done = [EMPTY], True
        self.cuts = Counter(inputs=sum(self.was_cut))
        """How many inputs, and after `run` how many outputs, were too long."""

    def run(self, on_done: Callable[[int], None] | None = None) -> list[list[Output]]:
        """Each input's outputs, the best first. `on_done` gets counts of finished requests."""
        found = self._engine.generate(self.requests, on_done)
        outputs = [
            [Output(self._text_of(request.prompt, each), each) for each in hypotheses]
            for request, hypotheses in zip(self.requests, found, strict=True)
        ]
        if self._in_windows:
            best = (first for first, *_ in outputs)
            outputs = [[_joined(islice(best, len(own)))] for own in self._parts]
        self.cuts["outputs"] = sum(first.hypothesis.cut for first, *_ in outputs)
        return outputs

    def _split(self, texts: list[Any]) -> list[list[Any]]:
        tokenizer, room = self._task.tokenizer.for_sources, self._task.source_room()
        return [parts_that_fit(text.strip(), tokenizer, room) for text in texts]

    def _tokenised(self, inputs: list[Any]) -> list[np.ndarray]:
        """Training strips a source, so inference does too. A prompt's spaces are part of it."""
        if not (inputs and isinstance(inputs[0], str)):
            return [np.array(ids, np.int64) for ids in inputs]
        task = self._task
        task.tokenizer.for_sources.warn_of_special_tokens(inputs)
        return task.encode_inputs(inputs if task.continues else [text.strip() for text in inputs])

    def _text_of(self, prompt: Sequence, hypothesis: Hypothesis) -> str:
        return self._task.text_of(prompt, hypothesis.tokens) if hypothesis.tokens else ""


def _joined(outputs: Iterable[Output]) -> Output:
    """The windows' texts in turn, with the mean of their scores."""
    texts, hypotheses = zip(*outputs, strict=True)
    score, cut = fmean(x.score for x in hypotheses), any(x.cut for x in hypotheses)
    return Output(joined_parts(texts), replace(EMPTY, score=score, cut=cut))


def generation_config_for(task: GenerativeTask, flags: Flags, model_name: str) -> GenerationConfig:
    """The user's options over a model's own settings. What the model cannot do is refused."""
    bundle = task.bundle
    config = resolve_generation(flags, _model_settings(bundle, resolve(LanguageOptions, flags)))
    if not bundle.family.can_decode:
        raise LmkitError(f"{model_name} can score text and be fine-tuned, but cannot generate")
    # A task may have reasons of its own to refuse, which should come before any input is read.
    task.prompts([], config)
    tokens = [config.start_token, config.first_token, config.query_token, *config.end_tokens]
    tokens += [config.forced_token, config.opening_token, *config.banned_tokens]
    tokens += [*config.banned_first_tokens, *chain(*config.banned_phrases)]
    tokens += [token for _, *run in config.biases for token in run]
    if any(token is not None and token >= bundle.config.vocab_size for token in tokens):
        raise LmkitError(f"the generation settings of {model_name} name a token that it lacks")
    if config.min_len >= (positions := bundle.config.positions):
        raise LmkitError(f"--min-len {config.min_len} is beyond the model's {positions} positions")
    return config


def _model_settings(bundle: Bundle, languages: LanguageOptions) -> dict[str, Any]:
    tokenizer = bundle.tokenizer
    tokens = {"pad_token": tokenizer.ids.get("pad"), "unknown_token": tokenizer.ids.get("unk")}
    settings: dict[str, Any] = bundle.metadata.generation | tokens
    chosen = languages.codes(bundle.languages)
    settings["source_language"] = chosen.get("source_lang")
    if "target_lang" in chosen:
        settings |= bundle.family_in(**chosen).opening_tokens(tokenizer)
    if strings := tuple(settings.get("stop_strings", ())):
        settings["stop_matcher"] = matcher_for(strings, tokenizer, bundle.config.vocab_size)
    return settings


def report_cuts(cuts: Counter[str], total: int) -> None:
    if count := cuts["inputs"]:
        log.warning(f"{count:,} of {total:,} inputs were too long for the model, and were cut")
    if count := cuts["outputs"]:
        log.warning(f"{count:,} of {total:,} outputs reached the length limit (--max-len)")
