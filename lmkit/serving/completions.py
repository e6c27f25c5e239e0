"""`/v1/completions`, whole or as a stream."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lmkit.generation.config import GenerationConfig
from lmkit.generation.requests import EMPTY
from lmkit.io.readers.values import text_at
from lmkit.models.bundle import Bundle
from lmkit.pipeline.generation import Generation
from lmkit.pipeline.loaded_model import LoadedModel
from lmkit.pipeline.python_inputs import as_prefixes
from lmkit.progress import log
from lmkit.serving.choices import StreamedChoice
from lmkit.serving.echo import prompt_logprobs
from lmkit.serving.limits import Limits, Refusal, require_within
from lmkit.serving.protocol import CompletionRequest
from lmkit.serving.served import ServedModel
from lmkit.serving.settings import config_of
from lmkit.serving.worker import Call
from lmkit.tasks.generative import GenerativeTask

Json = dict[str, Any]


class CompletionRun:
    """One request's completions. Making it checks the request, so a stream is refused up front."""

    def __init__(self, body: CompletionRequest, served: ServedModel, call: Call) -> None:
        self._body, self._served, self._call = body, served, call
        (config, count), task = config_of(body, served), served.model.generative_task
        self._stops = [x for x in (body.stop if isinstance(body.stop, list) else [body.stop]) if x]
        self._choices: list[list[StreamedChoice]] = []
        with served.for_call(call) as model:
            self._generation = generation = _admitted(body, config, count, model, served.limits)
        pairs = zip(_listed(body.prompt), generation.documents, strict=True)
        for number, (written, document) in enumerate(pairs):
            for request in document.requests if body.max_tokens == 0 else ():
                request.outputs, request.is_done = [replace(EMPTY, cut=True)], True
            details = (
                self._stops,
                body.logprobs is not None,
                _echo(written, task) if body.echo else "",
            )
            self._choices.append(
                [
                    StreamedChoice(number * count + n, task, document, n, *details)
                    for n in range(count)
                ]
            )
        if body.echo and body.logprobs is not None:
            self._score_prompts(body.logprobs, count)
        else:
            served.tokens_read.inc(_prompt_tokens(generation))
        self._head = _head(served)

    def _score_prompts(self, alternatives: int, count: int) -> None:
        prompts = [document.ids[0] for document in self._generation.documents]
        limit = self._served.limits.max_values
        values = sum(map(len, prompts)) * count * (1 + alternatives)
        require_within(values, limit, None, "tokens and alternatives")
        with self._served.for_call(self._call) as model:
            found = prompt_logprobs(prompts, alternatives, model)
        for choices, logprobs in zip(self._choices, found, strict=True):
            for choice in choices:
                choice.echoed_logprobs = logprobs

    def whole(self) -> Json:
        parts: dict[int, list[Json]] = {}
        for news in self._news():
            parts.setdefault(news["index"], []).append(news)
        choices = [_joined(parts[index]) for index in sorted(parts)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        wants_usage = self._body.stream_options and self._body.stream_options.include_usage
        for news in self._news():
            yield self._head | {"choices": [news]} | ({"usage": None} if wants_usage else {})
        if wants_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _news(self) -> Iterator[Json]:
        generation, each_step = self._generation, bool(self._body.stream or self._stops)
        unfinished = list(zip(generation.documents, self._choices, strict=True))
        scheduler = self._served.model.engine.scheduler
        assert scheduler
        for _ in self._served.worker.follow(self._call, scheduler, generation.requests, each_step):
            for document, choices in unfinished:
                yield from self._news_of(choices)
                for request in document.requests if _are_finished(choices) else ():
                    request.cancel()
            if not (unfinished := [each for each in unfinished if not _are_finished(each[1])]):
                return

    def _news_of(self, choices: list[StreamedChoice]) -> Iterator[Json]:
        for choice in choices:
            before = choice.tokens_given
            if news := choice.news():
                self._served.tokens_written.inc(max(choice.tokens_given - before, 0))
                yield news

    def _usage(self) -> Json:
        read = _prompt_tokens(self._generation)
        written = sum(each.tokens_given for choices in self._choices for each in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _are_finished(choices: list[StreamedChoice]) -> bool:
    return all(choice.is_finished for choice in choices)


def _admitted(
    body: CompletionRequest,
    config: GenerationConfig,
    count: int,
    model: LoadedModel,
    limits: Limits,
) -> Generation:
    """The request's prompts as a `Generation` that keeps within the server's limits."""
    prompts = _listed(body.prompt)
    require_within(len(prompts), limits.max_inputs, "prompt", "inputs")
    characters = sum(map(len, prompts)) * (count if body.echo else 1)
    model.engine.caller.admit_texts(len(prompts), characters)
    checked, starts = _checked(prompts, model.bundle), as_prefixes(body.prefix, len(prompts))
    generation = model.generation(checked, config, starts=starts)
    for request in (requests := generation.requests):
        request.limit = min(request.limit, limits.max_len + config.force_end)
    for number, document in enumerate(generation.documents, 1):
        if document.was_cut:
            notice = "prompt %d is too long for the model, and is cut from %d tokens to %d"
            log.warning(notice, number, len(document.ids[0]), document.requests[0].prompt.size)
    require_within(_prompt_tokens(generation), limits.max_request_tokens, "prompt", "tokens")
    values = sum(each.limit for each in requests) * count * (1 + (body.logprobs or 0))
    require_within(values, limits.max_values, None, "output tokens and alternatives")
    return generation


def _checked(prompts: list[Any], bundle: Bundle) -> list[Any]:
    """Texts, or lists of token ids."""
    if isinstance(prompts[0], str):
        return [text_at({"prompt": x}, "prompt", f"input {n}") for n, x in enumerate(prompts, 1)]
    rows = bundle.config.source_vocab_size or bundle.config.vocab_size
    size = min(len(bundle.tokenizer.for_sources), rows)
    if not all(min(ids) >= 0 and max(ids) < size for ids in prompts):
        raise Refusal(f"prompt has a token id outside 0 to {size - 1}", "prompt")
    return prompts


def _echo(written: str | list[int], task: GenerativeTask) -> str:
    return written if isinstance(written, str) else task.tokenizer.for_sources.decode(written)


def _head(served: ServedModel) -> Json:
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": served.name,
    }


def _prompt_tokens(generation: Generation) -> int:
    return sum(request.prompt.size for request in generation.requests)


def _listed(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt or ""]


def _joined(parts: list[Json]) -> Json:
    whole = parts[-1] | {"text": "".join(part["text"] for part in parts)}
    if logprobs := whole["logprobs"]:
        whole["logprobs"] = {
            name: [x for part in parts for x in part["logprobs"][name]] for name in logprobs
        }
    return whole
