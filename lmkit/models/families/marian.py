"""Marian's translation models (Junczys-Dowmunt et al., 2018), such as those of OPUS-MT."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.models.families.bart import BartLayout, OpensWithPadding
from lmkit.models.hf_layout import HfLayout
from lmkit.models.model import VocabularyHead
from lmkit.models.sizes import resized
from lmkit.nn.config import ModelConfig
from lmkit.nn.positions import Sinusoids
from lmkit.registry import register_family
from lmkit.tokenization.tokenizer import Tokenizer

_BIAS = "heads.vocabulary.bias"


def marian_sinusoids(width: int) -> Sinusoids:
    return Sinusoids(width, span=2 * ((width - 1) // 2) / width)


class MarianLayout(BartLayout):
    model_type, class_prefix, lm_class_suffix = "marian", "Marian", "MTModel"
    tasks, published_task, tokenizer_class = (), "seq2seq", "MarianTokenizer"
    defaults = replace(
        resized(BartLayout.defaults, 12, 1024),
        family="marian",
        vocab_size=58101,
        position_offset=0,
        sinusoidal=True,
        embedding_norm=False,
    )
    fixed = HfLayout.fixed | {"share_encoder_decoder_embeddings": True}
    ignored_settings = ("static_position_embeddings", "normalize_embedding")
    heads = {_BIAS: "final_logits_bias"}
    optional_weights, zero_weights = (_BIAS,), ()
    generation_defaults = {"eos_token_id": 0, "forced_eos_token_id": 0}

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = super().imported_settings(theirs)
        if theirs.get("decoder_vocab_size", ours["vocab_size"]) != ours["vocab_size"]:
            raise LmkitError("lmkit needs its decoder_vocab_size to be its vocab_size")
        return ours

    def imported_weight(self, ours: str, tensor: Tensor) -> Tensor:
        return tensor.flatten() if ours == _BIAS else tensor

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        return super().exported_settings(config, ids) | {"decoder_start_token_id": ids["pad"]}

    def exported_weights(
        self, weights: dict[str, Tensor], config: ModelConfig, ids: dict[str, int]
    ) -> dict[str, Tensor]:
        return weights | {name: weights[name][None] for name in weights.keys() & {_BIAS}}


@register_family("marian")
class Marian(OpensWithPadding):
    hf_layouts = (MarianLayout(),)
    translates = True

    def zero_token(self, tokenizer: Tokenizer) -> int | None:
        """Marian itself and CTranslate2 start the decoder from zeros, and have no such token."""
        return tokenizer.ids.get("pad")

    def positions(self) -> nn.Module:
        return marian_sinusoids(self.config.width)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        return VocabularyHead(bias_size=self.config.vocab_size)
