"""Hugging Face's generation settings in lmkit's terms."""

from typing import Any

import numpy as np

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.models.bundle import Bundle
from lmkit.models.hf_layout import HfLayout
from lmkit.nn.config import ModelConfig
from lmkit.options import flag
from lmkit.progress import log

_SAME_MEANING = {
    "beam": "num_beams",
    "lenpen": "length_penalty",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "repetition_penalty": "repetition_penalty",
    "sampling": "do_sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "start_token": "decoder_start_token_id",
    "first_token": "forced_bos_token_id",
}
_CUTOFFS = ("min_p", "epsilon_cutoff", "eta_cutoff", "top_h")
_SAMPLING_ONLY = ("temperature", "top_k", "top_p", "typical_p", *_CUTOFFS)
_OPTIONAL = {
    **{name: (name, 0) for name in _CUTOFFS},
    "typical_p": ("typical_p", 1),
    "banned_first_tokens": ("begin_suppress_tokens", []),
    "input_no_repeat_ngram": ("encoder_no_repeat_ngram_size", 0),
    "input_reward": ("encoder_repetition_penalty", 1),
    "end_reward": ("exponential_decay_length_penalty", []),
    "stop_strings": ("stop_strings", []),
}
"""Their name, and the value at which it does nothing and is not kept."""
_APPLIED = {
    *(name for name, _ in _OPTIONAL.values()),
    *_SAME_MEANING.values(),
    *("early_stopping", "forced_eos_token_id", "force_bos_token_to_be_generated"),
    *("min_length", "max_length", "min_new_tokens", "max_new_tokens"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "renormalize_logits"),
}
_NOT_APPLIED = {"num_return_sequences"}
_HF_DEFAULTS: dict[str, Any] = {"beam": 1, "top_k": 50}
_STOPPING = {True: "enough", False: "unpromising", "never": "hopeless"}


def import_generation(files: HfFiles, config: ModelConfig, layout: HfLayout) -> dict[str, Any]:
    theirs = files.settings("generation_config.json")
    generates = config.causal or config.decoder_layers
    if theirs or not generates:
        # transformers then reads none of those that older models keep in config.json.
        files.config.applied |= _APPLIED | _NOT_APPLIED
    else:
        theirs = files.config
        theirs.update(layout.generation_defaults | theirs)
    if not generates:
        theirs.clear()
        return {}
    shared = {name: theirs.get(key) for name, key in _SAME_MEANING.items()}
    ours = _HF_DEFAULTS | {name: value for name, value in shared.items() if value is not None}
    if ours.get("repetition_penalty") == 1:
        del ours["repetition_penalty"]
    ours |= {
        name: theirs[key] for name, (key, off) in _OPTIONAL.items() if theirs.get(key, off) != off
    }
    if isinstance(ours.get("stop_strings"), str):
        ours["stop_strings"] = [ours["stop_strings"]]
    ours["stop_when"] = _STOPPING.get(theirs.get("early_stopping", False), "unpromising")
    if ours.get("sampling") and ours["beam"] > 1:
        theirs.mark_unapplied("num_beams")
    ours |= _imported_tokens(theirs, config)
    ends = [ours.get("end_token"), *ours.get("other_end_tokens", ())]
    ours |= _imported_bans(theirs, config, ends)
    if not config.decoder_layers and ours.pop("first_token", None) is not None:
        theirs.mark_unapplied("forced_bos_token_id")
    return ours | _imported_lengths(theirs, config, ours["force_end"])


def _imported_tokens(theirs: HfSettings, config: ModelConfig) -> dict[str, Any]:
    ends = np.ravel(theirs.get("eos_token_id", [])).tolist()
    forced = np.ravel(theirs.get("forced_eos_token_id", [])).tolist()
    ours: dict[str, Any] = {"force_end": bool(forced)}
    # A token that the model lacks is never written.
    if ends := [token for token in ends if token < config.vocab_size]:
        ours["end_token"] = ends[0]
    if ends[1:]:
        ours["other_end_tokens"] = ends[1:]
    if forced and forced[:1] != ends[:1]:
        ours["forced_token"] = min(forced)
    if forced[1:]:
        theirs.mark_unapplied("forced_eos_token_id")
    if config.decoder_layers and (opening := theirs.get("bos_token_id")) is not None:
        ours["start_token"] = theirs.get("decoder_start_token_id", opening)
        if theirs.get("force_bos_token_to_be_generated"):
            ours["first_token"] = opening
    return ours


def _imported_bans(theirs: HfSettings, config: ModelConfig, ends: list[Any]) -> dict[str, Any]:
    words = theirs.get("bad_words_ids", [])
    # transformers never takes an end for a bad word.
    tokens = [word[0] for word in words if len(word) == 1 and word[0] not in ends]
    tokens += theirs.get("suppress_tokens", [])
    ours = {
        "banned_tokens": sorted({token for token in tokens if token < config.vocab_size}),
        "banned_phrases": [x for x in words if len(x) > 1 and max(x) < config.vocab_size],
        "biases": [[amount, *run] for run, amount in theirs.get("sequence_bias", [])],
        "renormalize": theirs.get("renormalize_logits"),
    }
    return {name: value for name, value in ours.items() if value}


def _imported_lengths(theirs: HfSettings, config: ModelConfig, force_end: bool) -> dict[str, Any]:
    """The length limits. Theirs count a forced end and, unless of new tokens, the prompt."""
    fewest, most = theirs.get("min_new_tokens"), theirs.get("max_new_tokens")
    shortest, longest = theirs.get("min_length", 0), theirs.get("max_length")
    ours = {"min_len": fewest or 0}
    if config.decoder_layers:
        # The decoder's prompt is its start token.
        ours["min_len"] = max(shortest - 1, 0) if fewest is None else fewest
        most = most or (longest and longest - 1)
    else:
        ours |= {"min_total_len": shortest} if shortest and fewest is None else {}
        ours |= {"max_total_len": longest} if longest and not most else {}
    return ours | ({"max_len": max(most - force_end, 1)} if most else {})


def export_generation(bundle: Bundle) -> dict[str, Any]:
    ours = bundle.metadata.generation
    if ours.get("rules") == "fairseq":
        log.warning("transformers ranks beams a little differently from fairseq")
    theirs = {their_name: ours.get(name) for name, their_name in _SAME_MEANING.items()}
    # transformers refuses settings that the chosen kind of search does not use.
    unused = [] if ours.get("sampling") else list(_SAMPLING_ONLY)
    theirs |= {key: ours.get(name) for name, (key, _) in _OPTIONAL.items()}
    theirs["bad_words_ids"] = ours.get("banned_phrases")
    theirs["sequence_bias"] = [[run, amount] for amount, *run in ours.get("biases", ())] or None
    stopping = {name: value for value, name in _STOPPING.items()}
    theirs["early_stopping"] = stopping[ours.get("stop_when", "unpromising")]
    unused += ["length_penalty", "early_stopping"] * (ours.get("beam", 1) == 1)
    theirs |= {f"{role}_token_id": bundle.tokenizer.ids.get(role) for role in ("bos", "pad")}
    theirs["eos_token_id"], forced = ours.get("end_token"), ours.get("force_end", False)
    if forced:
        theirs["forced_eos_token_id"] = ours.get("forced_token", theirs["eos_token_id"])
    theirs["suppress_tokens"] = list(ours.get("banned_tokens", ())) or None
    theirs["renormalize_logits"] = ours.get("renormalize")
    if others := ours.get("other_end_tokens"):
        theirs["eos_token_id"] = [ours["end_token"], *others]
    if bundle.config.decoder_layers:
        steps = (ours.get("max_len") or bundle.config.positions) + forced
        theirs["max_length"] = min(steps, bundle.config.positions) + 1
        theirs["min_length"] = ours.get("min_len") and ours["min_len"] + 1
    else:
        for name in ("no_repeat_ngram", "repetition_penalty"):
            if bundle.metadata.task != "causal-lm" and theirs.pop(_SAME_MEANING[name]):
                log.warning("leaving out %s, which there would count the source too", flag(name))
        theirs["max_new_tokens"] = ours.get("max_len") and ours["max_len"] + forced
        theirs["min_new_tokens"] = ours.get("min_len") or None
        theirs["min_length"] = ours.get("min_total_len")
        if not ours.get("max_len"):
            theirs["max_length"] = ours.get("max_total_len", bundle.config.positions + 1)
    return {
        name: value for name, value in theirs.items() if value is not None and name not in unused
    }
