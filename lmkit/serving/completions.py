"""`/v1/completions`, whole or as a stream."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lmkit.generation.config import GenerationConfig
from lmkit.generation.requests import EMPTY, Hypothesis, Request
from lmkit.io.readers.values import text_at
from lmkit.models.bundle import Bundle
from lmkit.pipeline.generation import Generation
from lmkit.pipeline.loaded_model import LoadedModel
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
        self._choices: dict[Request, list[StreamedChoice]] = {}
        with served.for_call(call) as model:
            self._generation = generation = _admitted(body, config, count, model, served.limits)
        for number, (written, ids, request) in enumerate(
            zip(_listed(body.prompt), generation.ids, generation.requests, strict=True)
        ):
            if body.max_tokens == 0:
                request.outputs, request.is_done = [replace(EMPTY, cut=True)], True
            echo = _echo(written, ids, task) if body.echo else ""
            details = (task, request.prompt, self._stops, body.logprobs is not None, echo)
            numbers = range(number * count, (number + 1) * count)
            self._choices[request] = [StreamedChoice(each, *details) for each in numbers]
        if body.echo and body.logprobs is not None:
            self._score_prompts(body.logprobs, count)
        else:
            served.tokens_read.inc(_prompt_tokens(generation))
        self._head = _head(served)

    def _score_prompts(self, alternatives: int, count: int) -> None:
        prompts, limit = self._generation.ids, self._served.limits.max_values
        values = sum(map(len, prompts)) * count * (1 + alternatives)
        require_within(values, limit, None, "tokens and alternatives")
        with self._served.for_call(self._call) as model:
            found = prompt_logprobs(prompts, alternatives, model)
        for choices, logprobs in zip(self._choices.values(), found, strict=True):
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
        unfinished, each_step = dict(self._choices), bool(self._body.stream or self._stops)
        scheduler = self._served.model.engine.scheduler
        assert scheduler
        for _ in self._served.worker.follow(self._call, scheduler, list(unfinished), each_step):
            for request, choices in list(unfinished.items()):
                yield from self._news_of(request, choices)
                if all(choice.is_finished for choice in choices):
                    request.cancel()
                    del unfinished[request]
            if not unfinished:
                return

    def _news_of(self, request: Request, choices: list[StreamedChoice]) -> Iterator[Json]:
        outputs = request.outputs
        settled = request.settled() if request.steps and not outputs else EMPTY
        for rank, choice in enumerate(choices):
            before = choice.tokens_given
            # Greedy search has one output, however many choices are asked for.
            state = (
                _ended(outputs[min(rank, len(outputs) - 1)], request.config)
                if outputs
                else (settled, None)
            )
            if news := choice.news(*state):
                self._served.tokens_written.inc(max(choice.tokens_given - before, 0))
                yield news

    def _usage(self) -> Json:
        written = sum(each.tokens_given for choices in self._choices.values() for each in choices)
        return _usage(self._generation, written)


def complete_in_windows(body: CompletionRequest, served: ServedModel, call: Call) -> Json:
    """Completions of long sources. Their windows' outputs are joined, so they cannot stream."""
    for name in ("stream", "echo", "stop", "logprobs"):
        if (value := getattr(body, name)) or (name == "logprobs" and value == 0):
            raise Refusal(f"{name} cannot go with long_texts windows", name)
    config, count = config_of(body, served)
    if count > 1:
        raise Refusal("long_texts windows gives one output for each prompt", "n")
    if not isinstance(_listed(body.prompt)[0], str):
        raise Refusal("long_texts windows takes texts, and not token ids", "prompt")
    with served.for_call(call) as model:
        generation = _admitted(body, config, count, model, served.limits)
        served.tokens_read.inc(_prompt_tokens(generation))
        found = generation.run()
    choices = [
        {"index": n, "text": text, "finish_reason": _ended(best, config)[1], "logprobs": None}
        for n, ((text, best),) in enumerate(found)
    ]
    written = sum(len(_ended(x.outputs[0], config)[0].tokens) for x in generation.requests)
    served.tokens_written.inc(written)
    return _head(served) | {"choices": choices, "usage": _usage(generation, written)}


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
    generation = model.generation(_checked(prompts, model.bundle), config, body.long_texts or "cut")
    require_within(len(requests := generation.requests), limits.max_inputs, "prompt", "inputs")
    for number, (ids, request) in enumerate(zip(generation.ids, requests, strict=True)):
        request.limit = min(request.limit, limits.max_len + config.force_end)
        if generation.was_cut[number]:
            notice = "prompt %d is too long for the model, and is cut from %d tokens to %d"
            log.warning(notice, number + 1, len(ids), request.prompt.size)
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


def _echo(written: str | list[int], ids: np.ndarray, task: GenerativeTask) -> str:
    return written if isinstance(written, str) else task.tokenizer.for_sources.decode(ids)


def _head(served: ServedModel) -> Json:
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": served.name,
    }


def _prompt_tokens(generation: Generation) -> int:
    return sum(request.prompt.size for request in generation.requests)


def _usage(generation: Generation, written: int) -> Json:
    read = _prompt_tokens(generation)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _listed(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt or ""]


def _ended(output: Hypothesis, config: GenerationConfig) -> tuple[Hypothesis, str]:
    """Without its end token, which `max_tokens` does not count."""
    has_end = output.tokens and output.tokens[-1] in (*config.end_tokens, config.forced_token)
    return output.start(len(output.tokens) - bool(has_end)), "length" if output.cut else "stop"


def _joined(parts: list[Json]) -> Json:
    whole = parts[-1] | {"text": "".join(part["text"] for part in parts)}
    if logprobs := whole["logprobs"]:
        whole["logprobs"] = {
            name: [x for part in parts for x in part["logprobs"][name]] for name in logprobs
        }
    return whole
