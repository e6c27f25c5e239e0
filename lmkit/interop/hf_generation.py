"""Hugging Face's generation settings in lmkit's terms."""

import logging
from typing import Any

from lmkit.interop.hf_files import HfFiles
from lmkit.nn.config import ModelConfig

log = logging.getLogger(__name__)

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
    ours: dict[str, Any] = _THEIR_DEFAULTS | {
        name: theirs[their_name]
        for name, their_name in _SAME_MEANING.items()
        if their_name in theirs
    }
    ours["stop_when"] = _STOPPING.get(theirs.get("early_stopping", False), "unpromising")
    ours["force_end"] = "forced_eos_token_id" in theirs
    if isinstance(end := theirs.get("eos_token_id"), int):
        ours["end_token"] = end
    # Their lengths count the start token, and their maximum counts a forced end as well.
    ours["min_len"] = theirs.get("min_new_tokens", max(theirs.get("min_length", 0) - 1, 0))
    if steps := theirs.get("max_new_tokens", theirs.get("max_length", 1) - 1):
        ours["max_len"] = steps - ours["force_end"]
    return ours
