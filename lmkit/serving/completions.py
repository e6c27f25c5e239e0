"""`/v1/completions`, whole or as a stream."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from lmkit.inference.requests import EMPTY, Hypothesis, Request
from lmkit.inference.settings import Search
from lmkit.progress import log
from lmkit.readers.values import text_at
from lmkit.serving.choices import Choice
from lmkit.serving.echo import prompt_logprobs
from lmkit.serving.limits import Refusal, require_within
from lmkit.serving.protocol import CompletionRequest
from lmkit.serving.served import ServedModel
from lmkit.serving.settings import search_of
from lmkit.serving.worker import Call
from lmkit.tokenization.long_texts import joined_parts

Json = dict[str, Any]


class Completing:
    """Making one checks the request, so that a stream is refused before it starts."""

    def __init__(
        self,
        body: CompletionRequest,
        model: ServedModel,
        call: Call,
        places: list[int] | None = None,
    ) -> None:
        """`places` stand for the prompts' own places in the list, which seed any sampling."""
        self._body, self._model, self._call = body, model, call
        (search, count), task = search_of(body, model), model.runner.generating_task
        given = _listed(body.prompt)
        require_within(len(given), model.limits.max_inputs, "prompt", "inputs")
        self._stops = [x for x in (body.stop if isinstance(body.stop, list) else [body.stop]) if x]
        self._choices: dict[Request, list[Choice]] = {}
        with model.tokenising(sum(map(len, given)) * (count if body.echo else 1)):
            encoded = self._encoded(given)
        for number, (written, ids) in enumerate(zip(given, encoded, strict=True)):
            request = self._request(ids, search, places[number] if places else number)
            echo = (
                ""
                if not body.echo
                else written
                if isinstance(written, str)
                else task.tokenizer.for_sources.decode(ids)
            )
            details = (task, request.prompt, self._stops, body.logprobs is not None, echo)
            self._choices[request] = [Choice(number * count + n, *details) for n in range(count)]
        self._prompt_tokens = sum(request.prompt.size for request in self._choices)
        require_within(self._prompt_tokens, model.limits.max_request_tokens, "prompt", "tokens")
        values = sum(x.limit for x in self._choices) * count * (1 + (body.logprobs or 0))
        require_within(values, model.limits.max_values, None, "output tokens and alternatives")
        model.tokens_read.inc(self._prompt_tokens)
        if body.echo and body.logprobs is not None:
            scored = sum(map(len, encoded)) * count * (1 + body.logprobs)
            require_within(scored, model.limits.max_values, None, "tokens and alternatives")
            found = prompt_logprobs(encoded, body.logprobs, model, call)
            for choices, logprobs in zip(self._choices.values(), found, strict=True):
                for choice in choices:
                    choice.echoed_logprobs = logprobs
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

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

    def _encoded(self, prompts: list[Any]) -> list[np.ndarray]:
        runner = self._model.runner
        if isinstance(prompts[0], str):
            return runner.encode_inputs(_checked(prompts))
        config = runner.bundle.config
        size = min(
            len(runner.bundle.tokenizer.for_sources), config.source_vocab_size or config.vocab_size
        )
        if not all(min(ids) >= 0 and max(ids) < size for ids in prompts):
            raise Refusal(f"prompt has a token id outside 0 to {size - 1}", "prompt")
        return [np.array(ids, np.int64) for ids in prompts]

    def _request(self, ids: np.ndarray, search: Search, number: int) -> Request:
        model, task = self._model, self._model.runner.generating_task
        (prompt,), is_cut = task.prompts([ids], search)
        if is_cut:
            log.warning(
                "prompt %d is too long for the model, and is cut from %d tokens to %d",
                number + 1,
                len(ids),
                prompt.size,
            )
        request = model.engine.request(prompt, search, number)
        request.limit = min(request.limit, model.limits.max_len + search.force_end)
        if (is_unwanted := self._body.max_tokens == 0) or not model.runner.has_output(ids, prompt):
            request.outputs, request.is_done = [replace(EMPTY, cut=is_unwanted)], True
        return request

    def _news(self) -> Iterator[Json]:
        unfinished, each_step = dict(self._choices), bool(self._body.stream or self._stops)
        for _ in self._model.generate(self._call, list(unfinished), each_step):
            for request, choices in list(unfinished.items()):
                yield from self._news_of(request, choices)
                if all(choice.is_finished for choice in choices):
                    request.cancel()
                    del unfinished[request]
            if not unfinished:
                return

    def _news_of(self, request: Request, choices: list[Choice]) -> Iterator[Json]:
        outputs = request.outputs
        settled = request.settled() if request.steps and not outputs else EMPTY
        for rank, choice in enumerate(choices):
            before = choice.tokens_given
            # Greedy search has one output, however many choices are asked for.
            state = (
                _ended(outputs[min(rank, len(outputs) - 1)], request.search)
                if outputs
                else (settled, None)
            )
            if news := choice.news(*state):
                self._model.tokens_written.inc(max(choice.tokens_given - before, 0))
                yield news

    def _usage(self) -> Json:
        read = self._prompt_tokens
        written = sum(each.tokens_given for choices in self._choices.values() for each in choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def in_parts(body: CompletionRequest, model: ServedModel, call: Call) -> Json:
    """Each part of a long source is a prompt of its own, and their outputs are joined."""
    for name in ("stream", "echo", "stop", "logprobs"):
        if (value := getattr(body, name)) or (name == "logprobs" and value == 0):
            raise Refusal(f"{name} cannot go with long_texts windows", name)
    if search_of(body, model)[1] > 1:
        raise Refusal("long_texts windows gives one output for each prompt", "n")
    if not isinstance((given := _listed(body.prompt))[0], str):
        raise Refusal("long_texts windows takes texts, and not token ids", "prompt")
    require_within(len(given), model.limits.max_inputs, "prompt", "inputs")
    with model.tokenising(sum(map(len, given))):
        parts = model.runner.parts_of(_checked(given))
    places = [number for number, own in enumerate(parts) for _ in own]
    flat = body.model_copy(update={"prompt": list(chain(*parts))})
    answer = Completing(flat, model, call, places).whole()
    found, choices = iter(answer["choices"]), []
    for number, own in enumerate(parts):
        texts, endings = zip(
            *((x["text"], x["finish_reason"]) for x in islice(found, len(own))), strict=True
        )
        ending = "length" if "length" in endings else "stop"
        text = joined_parts(texts)
        choices.append({"index": number, "text": text, "finish_reason": ending, "logprobs": None})
    return answer | {"choices": choices}


def _checked(prompts: list[str]) -> list[str]:
    return [text_at({"prompt": x}, "prompt", f"input {n}") for n, x in enumerate(prompts, 1)]


def _listed(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt or ""]


def _ended(output: Hypothesis, search: Search) -> tuple[Hypothesis, str]:
    """Without its end token, which `max_tokens` does not count."""
    has_end = output.tokens and output.tokens[-1] in (*search.end_tokens, search.forced_token)
    return output.start(len(output.tokens) - bool(has_end)), "length" if output.cut else "stop"


def _joined(parts: list[Json]) -> Json:
    whole = parts[-1] | {"text": "".join(part["text"] for part in parts)}
    if logprobs := whole["logprobs"]:
        whole["logprobs"] = {
            name: [x for part in parts for x in part["logprobs"][name]] for name in logprobs
        }
    return whole
