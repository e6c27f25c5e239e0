"""mBART (Liu et al., 2020): BART with its norms first, and a token that names each language."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from torch import Tensor

from lmkit.models.families.bart import Bart, BartLayout
from lmkit.models.family import Template
from lmkit.models.sizes import resized
from lmkit.nn.config import ModelConfig
from lmkit.options import option
from lmkit.registry import register_family
from lmkit.tokenization.tokenizer import Tokenizer, added_tokens


@dataclass(frozen=True)
class MbartConfig(ModelConfig):
    source_lang: str = option("", "The token of the language that it reads, if it has any.")
    target_lang: str = option("", "That of the one that it writes. Default: the same.")
    language_place: Literal["last", "first"] = option("last", "In a text; first in mBART-50.")


def _languages(tokenizer: Tokenizer) -> list[str]:
    added = added_tokens(tokenizer.backend)
    return sorted(token for token in added if re.fullmatch("[a-z]{2}_[A-Z]{2}", token))


class MbartLayout(BartLayout):
    model_type, class_prefix, tokenizer_class = "mbart", "MBart", "MBartTokenizer"
    defaults = replace(
        resized(MbartConfig(**asdict(BartLayout.defaults)), 12, 1024), family="mbart", pre_norm=True
    )
    settings_outside_config = ("source_lang", "target_lang", "language_place")
    ignored_settings = ("normalize_before", "add_final_layer_norm")
    modules = BartLayout.modules | {
        "encoder.output_norm": "encoder.layer_norm",
        "stack.output_norm": "decoder.layer_norm",
    }
    generation_defaults = {"eos_token_id": 2, "forced_eos_token_id": 2, "bos_token_id": 0}

    def inferred_settings(
        self, tokenizer: Tokenizer, extra: dict[str, Any], weights: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        if not (known := _languages(tokenizer)):
            return {}
        opening = tokenizer.pieces(extra[x] for x in ("first_token", "start_token") if x in extra)
        source, targets = extra.get("src_lang"), (*opening, extra.get("tgt_lang"))
        return {
            "source_lang": next(x for x in (source, "en_XX", known[0]) if x in known),
            "target_lang": next((x for x in targets if x in known), ""),
            "language_place": "first" if "50" in extra.get("tokenizer_class", "") else "last",
        }

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        return super().exported_settings(config, ids) | dict.fromkeys(self.ignored_settings, True)

    def exported_tokenizer_settings(self, config: Any) -> dict[str, Any]:
        if not config.source_lang:
            return {}
        kind = "MBart50Tokenizer" if config.language_place == "first" else "MBartTokenizer"
        target = config.target_lang or config.source_lang
        return {"tokenizer_class": kind, "src_lang": config.source_lang, "tgt_lang": target}


@register_family("mbart")
class Mbart(Bart):
    Config, hf_layouts = MbartConfig, (MbartLayout(),)
    config: MbartConfig

    def languages(self, tokenizer: Tokenizer) -> list[str]:
        return _languages(tokenizer)

    def template(self, tokenizer: Tokenizer) -> Template:
        return self._in_language(tokenizer, self.config.source_lang)

    def target_template(self, tokenizer: Tokenizer) -> Template:
        return self._in_language(tokenizer, self.config.target_lang or self.config.source_lang)

    def _in_language(self, tokenizer: Tokenizer, language: str) -> Template:
        # Some models of this type have BART's tokenizer.
        if (token := tokenizer.backend.token_to_id(language)) is None:
            return super().template(tokenizer)
        if self.config.language_place == "first":
            return Template([token], [], [tokenizer["eos"]])
        return Template([], [], [tokenizer["eos"], token])
