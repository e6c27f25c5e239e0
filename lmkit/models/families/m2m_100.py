"""M2M100 (Fan et al., 2021) and NLLB (NLLB Team, 2022): translation among many languages."""

from dataclasses import replace
from typing import Any

from lmkit.models.families.bart import BartLayout
from lmkit.models.families.mbart import Mbart, MbartLayout
from lmkit.models.hf_layout import HfLayout
from lmkit.registry import register_family


class M2m100Layout(MbartLayout):
    model_type, class_prefix, tokenizer_class = "m2m_100", "M2M100", "M2M100Tokenizer"
    tasks, published_task = (), "seq2seq"
    defaults = replace(
        MbartLayout.defaults,
        family="m2m-100",
        vocab_size=128112,
        activation="relu",
        sinusoidal=True,
        scale_embeddings=True,
        embedding_norm=False,
        attention_dropout=0.1,
    )
    fixed = HfLayout.fixed | {"pad_token_id": 1}  # Its positions count on from there.
    settings = {x: y for x, y in BartLayout.settings.items() if x != "head_dropout"}
    generation_defaults = {"eos_token_id": 2, "decoder_start_token_id": 2, "bos_token_id": 0}
    language_token = r"__[a-z]{2,3}__|[a-z]{3}_[A-Z][a-z]{3}"
    usual_languages = ("__en__", "eng_Latn")

    def language_place(self, tokenizer_settings: dict[str, Any]) -> str:
        return "last" if tokenizer_settings.get("legacy_behaviour") else "first"

    def tokenizer_class_settings(self, config: Any) -> dict[str, Any]:
        if config.source_lang.startswith("__"):
            return {"tokenizer_class": self.tokenizer_class}
        is_legacy = config.language_place == "last"
        return {"tokenizer_class": "NllbTokenizer", "legacy_behaviour": is_legacy}


@register_family("m2m-100")
class M2m100(Mbart):
    hf_layouts = (M2m100Layout(),)
    translates = True
