"""Turns the fields of OpenAI's completions into a `GenerationConfig`."""

import secrets
from dataclasses import replace
from typing import Any

from lmkit.generation.config import GenerationConfig
from lmkit.serving.limits import Refusal, require_within
from lmkit.serving.protocol import SEARCH_FIELDS, CompletionRequest
from lmkit.serving.served import ServedModel

OPENAI_NAMES = {"max_len": "max_tokens", "nbest": "n"}
_NOT_HONOURED = ("frequency_penalty", "presence_penalty", "logit_bias", "suffix")


def config_of(body: CompletionRequest, served: ServedModel) -> tuple[GenerationConfig, int]:
    """A request's settings, and the number of choices for each prompt."""
    chosen, limits = _chosen(body), served.limits
    for name in ("beam", "nbest"):
        require_within(
            chosen.get(name, 0), limits.max_beam, OPENAI_NAMES.get(name, name), "outputs"
        )
    for name in ("max_len", "min_len"):
        require_within(chosen.get(name, 0), limits.max_len, OPENAI_NAMES.get(name, name), "tokens")
    own, count = served.model.bundle.metadata.generation, chosen.get("nbest", 1)
    _refuse_what_is_not_honoured(body, count)

    chosen = _with_way_of_search(chosen, own)
    chosen["seed"] = chosen.get("seed", secrets.randbits(64)) % (1 << 64)

    config = served.model.generation_config({"nbest": 1} | chosen)
    return replace(config, alternatives=body.logprobs or None), count


def _chosen(body: CompletionRequest) -> dict[str, Any]:
    chosen = body.model_dump(include={*SEARCH_FIELDS, "terms", "ban"}, exclude_none=True)
    if body.top_k == -1:  # Other servers' way to say all.
        chosen["top_k"] = 0
    for ours, theirs in OPENAI_NAMES.items():
        if (value := getattr(body, theirs)) and chosen.setdefault(ours, value) != value:
            raise Refusal(f"{theirs} and {ours} are one setting; give only one of them", ours)
    return chosen


def _with_way_of_search(chosen: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """OpenAI has no switch for sampling, so other fields imply it. `own` is the model's."""
    beam = chosen.get("beam", own.get("beam", 1))
    if chosen.get("temperature") == 0:
        if chosen.get("sampling"):
            raise Refusal("sampling needs a temperature above 0", "temperature")
        # The likeliest token is within every top-k and top-p, so they change nothing.
        kept = {x: chosen[x] for x in chosen.keys() - {"temperature", "top_k", "top_p"}}
        return kept | {"sampling": False} | ({"nbest": 1} if beam == 1 else {})
    narrows = chosen.get("top_p", 1) < 1 or chosen.get("top_k")
    wants_more = "beam" not in chosen and chosen.get("nbest", 1) > beam
    if "temperature" in chosen or narrows or wants_more:
        return {"sampling": True} | chosen
    if chosen.get("sampling", own.get("sampling") and "beam" not in chosen):
        return chosen
    # Clients send these in their neutral form unasked.
    return {x: chosen[x] for x in chosen.keys() - {"top_k", "top_p"}}


def _refuse_what_is_not_honoured(body: CompletionRequest, count: int) -> None:
    for name in _NOT_HONOURED:
        if getattr(body, name):
            raise Refusal(f"lmkit does not support {name}", name, code="unsupported_parameter")
    if body.best_of not in (None, count):
        raise Refusal("best_of can only equal n; to search more widely, set beam", "best_of")
    if body.max_tokens == 0 and not body.echo:
        raise Refusal("max_tokens can be 0 only with echo", "max_tokens")
    if body.stream_options and not body.stream:
        raise Refusal("stream_options needs stream to be true", "stream_options")
