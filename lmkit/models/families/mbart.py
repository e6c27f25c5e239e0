"""mBART (Liu et al., 2020): BART with its norms first, and a token that names each language."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from torch import Tensor

from lmkit.models.families.bart import OUTPUT_NORMS, Bart, BartLayout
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


class MbartLayout(BartLayout):
    model_type, class_prefix, tokenizer_class = "mbart", "MBart", "MBartTokenizer"
    defaults = replace(
        resized(MbartConfig(**asdict(BartLayout.defaults)), 12, 1024), family="mbart", pre_norm=True
    )
    settings_outside_config = ("source_lang", "target_lang", "language_place")
    ignored_settings: tuple[str, ...] = ("normalize_before", "add_final_layer_norm")
    modules = BartLayout.modules | OUTPUT_NORMS
    generation_defaults = {"eos_token_id": 2, "forced_eos_token_id": 2, "bos_token_id": 0}
    language_token = "[a-z]{2}_[A-Z]{2}"
    usual_languages: tuple[str, ...] = ("en_XX",)

    def languages(self, tokenizer: Tokenizer) -> list[str]:
        added = added_tokens(tokenizer.backend)
        return sorted(token for token in added if re.fullmatch(self.language_token, token))

    def language_place(self, tokenizer_settings: dict[str, Any]) -> str:
        return "first" if "50" in tokenizer_settings.get("tokenizer_class", "") else "last"

    def tokenizer_class_settings(self, config: Any) -> dict[str, Any]:
        is_50 = config.language_place == "first"
        return {"tokenizer_class": "MBart50Tokenizer" if is_50 else "MBartTokenizer"}

    def inferred_settings(
        self, tokenizer: Tokenizer, extra: dict[str, Any], weights: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        if not (known := self.languages(tokenizer)):
            return {}
        opening = tokenizer.pieces(extra[x] for x in ("first_token", "start_token") if x in extra)
        sources = (extra.get("src_lang"), *self.usual_languages, known[0])
        tokens = {name: token for token in known for name in (token, token.strip("_"))}
        return {
            "source_lang": next(tokens[x] for x in sources if x in tokens),
            "target_lang": next(
                (tokens[x] for x in (*opening, extra.get("tgt_lang")) if x in tokens), ""
            ),
            "language_place": self.language_place(extra),
        }

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        return super().exported_settings(config, ids) | dict.fromkeys(self.ignored_settings, True)

    def exported_tokenizer_settings(self, config: Any) -> dict[str, Any]:
        if not config.source_lang:
            return {}
        codes = {
            "src_lang": config.source_lang,
            "tgt_lang": config.target_lang or config.source_lang,
        }
        return self.tokenizer_class_settings(config) | {x: codes[x].strip("_") for x in codes}


@register_family("mbart")
class Mbart(Bart):
    Config = MbartConfig
    hf_layouts: tuple[MbartLayout, ...] = (MbartLayout(),)
    config: MbartConfig

    def languages(self, tokenizer: Tokenizer) -> list[str]:
        return self.hf_layouts[0].languages(tokenizer)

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
