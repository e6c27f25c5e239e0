"""Makes one `GenerationConfig` of the user's options and a model's own settings."""

from itertools import chain
from typing import Any

from lmkit.errors import LmkitError
from lmkit.generation.config import GenerationConfig, resolve_generation
from lmkit.generation.stop_strings import matcher_for
from lmkit.models.bundle import Bundle
from lmkit.models.languages import LanguageOptions
from lmkit.options import Flags, refuse, resolve
from lmkit.pipeline.constraints import constraint_settings
from lmkit.tasks.generative import GenerativeTask


def generation_config_for(task: GenerativeTask, flags: Flags, model_name: str) -> GenerationConfig:
    """What the model cannot do is refused."""
    bundle = task.bundle
    settings = _model_settings(task, resolve(LanguageOptions, flags))
    config = resolve_generation(flags, settings | constraint_settings(flags, bundle))
    if not bundle.family.can_decode:
        raise LmkitError(f"{model_name} can score text and be fine-tuned, but cannot generate")
    if task.continues:
        unfit = {"long_texts": config.long_texts != "cut", "terms": config.glossary}
        refuse([name for name in unfit if unfit[name]], "a model that continues its prompt")
    if config.sampling and config.glossary:
        refuse(["terms"], "--sampling")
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


def chosen_languages(bundle: Bundle, options: LanguageOptions) -> dict[str, str]:
    """A model that only translates, and has no target language of its own, has to be given one."""
    chosen = options.codes(known := bundle.languages)
    has_target = resolve(LanguageOptions, vars(bundle.config), chosen).target_lang
    has_target = has_target or bundle.metadata.generation.get("first_token")
    if known and bundle.family.translates and not has_target:
        examples = " or ".join(code.strip("_") for code in known[:2])
        raise LmkitError(f"name the language to write with --target-lang, such as {examples}")
    return chosen


def _model_settings(task: GenerativeTask, languages: LanguageOptions) -> dict[str, Any]:
    bundle, tokenizer = task.bundle, task.tokenizer
    tokens = {"pad_token": tokenizer.ids.get("pad"), "unknown_token": tokenizer.ids.get("unk")}
    settings: dict[str, Any] = bundle.metadata.generation | tokens
    settings["source_prefix"] = getattr(task.options, "source_prefix", None)
    settings["long_texts"] = "cut" if task.continues else getattr(task, "long_texts", None)
    chosen = chosen_languages(bundle, languages)
    settings["source_language"] = chosen.get("source_lang")
    if "target_lang" in chosen:
        settings |= bundle.in_languages(**chosen).family.opening_tokens(tokenizer)
    if bundle.languages and not settings["long_texts"]:
        used = resolve(LanguageOptions, vars(bundle.config), chosen)
        if used.target_lang and used.target_lang != used.source_lang:
            settings["long_texts"] = "sentences"
    if strings := tuple(settings.get("stop_strings", ())):
        settings["stop_matcher"] = matcher_for(strings, tokenizer, bundle.config.vocab_size)
    return settings
