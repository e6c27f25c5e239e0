"""Hugging Face's generation settings in lmkit's terms."""

from typing import Any

from lmkit.interop.hf_files import HfFiles
from lmkit.models.bundle import Bundle
from lmkit.nn.config import ModelConfig
from lmkit.progress import log

_SAME_MEANING = {
    "beam": "num_beams",
    "lenpen": "length_penalty",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "sampling": "do_sample",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "start_token": "decoder_start_token_id",
    "first_token": "forced_bos_token_id",
}
_THEIR_DEFAULTS = {"beam": 1, "top_k": 50}
_STOPPING = {True: "enough", False: "unpromising", "never": "hopeless"}
_UNSUPPORTED = {
    "repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "typical_p": 1.0,
    "bad_words_ids": None,
    "suppress_tokens": None,
}


def import_generation(files: HfFiles, config: ModelConfig) -> dict[str, Any]:
    if not (config.causal or config.decoder_layers):
        return {}
    # Older models keep these settings in config.json.
    theirs = files.json("generation_config.json") or files.config
    theirs = {name: value for name, value in theirs.items() if value is not None}
    for name, neutral in _UNSUPPORTED.items():
        if theirs.get(name, neutral) != neutral:
            log.warning("%s sets %s, which lmkit does not apply", files.name, name)
    shared = {name: theirs[key] for name, key in _SAME_MEANING.items() if key in theirs}
    ours: dict[str, Any] = _THEIR_DEFAULTS | shared
    ours["stop_when"] = _STOPPING.get(theirs.get("early_stopping", False), "unpromising")
    ours["force_end"] = "forced_eos_token_id" in theirs
    if isinstance(end := theirs.get("eos_token_id"), int):
        ours["end_token"] = end
    # Their lengths count the start token, and their maximum counts a forced end as well.
    ours["min_len"] = theirs.get("min_new_tokens", max(theirs.get("min_length", 0) - 1, 0))
    if steps := theirs.get("max_new_tokens", theirs.get("max_length", 1) - 1):
        ours["max_len"] = steps - ours["force_end"]
    return ours


def export_generation(bundle: Bundle) -> dict[str, Any]:
    ours = bundle.trained_for.generation
    if ours.get("rules") == "fairseq":
        log.warning("transformers ranks beams a little differently from fairseq")
    theirs = {their_name: ours.get(name) for name, their_name in _SAME_MEANING.items()}
    # transformers refuses settings that the chosen kind of search does not use.
    unused = [] if ours.get("sampling") else ["temperature", "top_k", "top_p"]
    stopping = {name: value for value, name in _STOPPING.items()}
    theirs["early_stopping"] = stopping[ours.get("stop_when", "unpromising")]
    unused += ["length_penalty", "early_stopping"] * (ours.get("beam", 1) == 1)
    theirs |= {f"{role}_token_id": bundle.tokenizer.ids.get(role) for role in ("bos", "pad")}
    theirs["eos_token_id"], forced = ours.get("end_token"), ours.get("force_end", False)
    theirs["forced_eos_token_id"] = theirs["eos_token_id"] if forced else None
    if bundle.config.decoder_layers:
        steps = (ours.get("max_len") or bundle.config.positions) + forced
        theirs["max_length"] = min(steps, bundle.config.positions) + 1
        theirs["min_length"] = ours.get("min_len") and ours["min_len"] + 1
    else:
        if bundle.trained_for.task != "causal-lm" and theirs.pop("no_repeat_ngram_size"):
            log.warning(
                "leaving out --no-repeat-ngram, which there would ban the source's words too"
            )
        theirs["max_new_tokens"] = ours.get("max_len") and ours["max_len"] + forced
        theirs["min_new_tokens"] = ours.get("min_len") or None
    return {
        name: value for name, value in theirs.items() if value is not None and name not in unused
    }
