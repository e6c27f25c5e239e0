"""BART (Lewis et al., 2020), and the translation baselines of Vaswani et al. (2017)."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from lmkit.data.examples import Sequence, joined
from lmkit.models.family import Family, Template, two_layer_classifier
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout, require_settings
from lmkit.models.model import EncoderDecoder, Model
from lmkit.models.sizes import Architecture, register_small_sizes, resized
from lmkit.nn.config import ModelConfig
from lmkit.registry import register_architecture, register_family
from lmkit.tokenization.tokenizer import Tokenizer

BART = ModelConfig(decoder_layers=6)
BART_BLOCK = {
    "attention.qkv": "self_attn.q_proj|self_attn.k_proj|self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "attention.norm": "self_attn_layer_norm",
    "source_attention.query": "encoder_attn.q_proj",
    "source_attention.kv": "encoder_attn.k_proj|encoder_attn.v_proj",
    "source_attention.output": "encoder_attn.out_proj",
    "source_attention.norm": "encoder_attn_layer_norm",
    "feed_forward.input": "fc1",
    "feed_forward.output": "fc2",
    "feed_forward.norm": "final_layer_norm",
}

OUTPUT_NORMS = {
    "encoder.output_norm": "encoder.layer_norm",
    "stack.output_norm": "decoder.layer_norm",
}
"""Of its descendants that have their norms first."""


class BartLayout(HfLayout):
    model_type, class_prefix, prefix = "bart", "Bart", "model."
    lm_class_suffix, tasks = "ForConditionalGeneration", (*HfLayout.tasks, "span-qa")
    defaults = replace(BART, attention_dropout=0.0)
    settings = {
        "vocab_size": "vocab_size",
        "layers": "encoder_layers",
        "decoder_layers": "decoder_layers",
        "width": "d_model",
        "heads": "encoder_attention_heads",
        "ffn_width": "encoder_ffn_dim",
        "positions": "max_position_embeddings",
        "scale_embeddings": "scale_embedding",
        "activation": "activation_function",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "activation_dropout",
        "head_dropout": "classifier_dropout",
    }
    modules = {
        "embedding": "shared",
        "encoder.positions": "encoder.embed_positions",
        "encoder.input_norm": "encoder.layernorm_embedding",
        "stack.positions": "decoder.embed_positions",
        "stack.input_norm": "decoder.layernorm_embedding",
        **HfLayout.blocks("encoder", "encoder.layers", BART_BLOCK),
        **HfLayout.blocks("stack", "decoder.layers", BART_BLOCK),
    }
    heads = TOKEN_HEADS | {
        "heads.classifier.dense": "classification_head.dense",
        "heads.classifier.output": "classification_head.out_proj",
    }
    weight_aliases = {"decoder.embed_tokens": "shared", "encoder.embed_tokens": "shared"}
    generation_defaults = dict.fromkeys(
        ("eos_token_id", "forced_eos_token_id", "decoder_start_token_id"), 2
    )
    zero_weights: tuple[str, ...] = ("final_logits_bias",)

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        for size in ("attention_heads", "ffn_dim"):
            require_settings(theirs, {f"decoder_{size}": theirs.get(f"encoder_{size}")})
        return super().imported_settings(theirs)

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        return super().exported_settings(config, ids) | {
            "decoder_attention_heads": config.heads,
            "decoder_ffn_dim": config.ffn_width,
            "decoder_start_token_id": ids["eos"],
            "forced_eos_token_id": None,
            "is_encoder_decoder": True,
            # CTranslate2's converter asks for this.
            "normalize_before": False,
        }


@register_family("bart")
class Bart(Family):
    Body: type[Model] = EncoderDecoder
    hf_layouts: tuple[HfLayout, ...] = (BartLayout(),)
    objective = "denoising"
    pretraining = {
        "batch_size": 8000,
        "max_update": 500_000,
        "lr": 4e-4,
        "warmup_updates": 10_000,
        "clip_norm": 0.1,
    }
    finetuning = {
        "batch_size": 32,
        "max_epoch": 10,
        "lr": 1e-5,
        "warmup_ratio": 0.06,
        "adam_betas": "0.9,0.98",
        "clip_norm": 0,
    }

    def classifier_head(self, outputs: int) -> nn.Module:
        return two_layer_classifier(self.config, outputs, nn.Tanh(), drops_input=True)

    def initialise_matrix(self, name: str, weight: Tensor) -> None:
        if not self.config.scale_embeddings:
            super().initialise_matrix(name, weight)
        elif name.endswith("embedding.weight"):
            # Once scaled, token vectors are then about as large as the sinusoids.
            nn.init.normal_(weight, std=self.config.width**-0.5)
        else:
            nn.init.xavier_uniform_(weight)

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        source = (template := self.template(tokenizer)).fill(texts)
        read = len(source) - len(template.closing)
        return Sequence(self.decoder_input(tokenizer, source), source=source, pooled_position=read)


class OpensWithPadding(Bart):
    """For T5, Marian and Pegasus: texts have only an end token, and decoding starts at padding."""

    template_roles = ("eos", "pad")

    def template(self, tokenizer: Tokenizer) -> Template:
        return Template([], [tokenizer["eos"]], [tokenizer["eos"]])

    def decoder_input(self, tokenizer: Tokenizer, target: np.ndarray) -> np.ndarray:
        return joined(tokenizer["pad"], target[:-1])


TRANSFORMER = replace(
    resized(BART, 6, 512),
    activation="relu",
    sinusoidal=True,
    scale_embeddings=True,
    embedding_norm=False,
    attention_dropout=0.0,
)
_VASWANI = {
    "lr": 7e-4,
    "warmup_updates": 4000,
    "lr_scheduler": "inverse-sqrt",
    "adam_betas": "0.9,0.98",
    "adam_eps": 1e-9,
    "weight_decay": 0,
}

register_architecture("bart-base", "bart")(Architecture(BART))
register_architecture("bart-large")(Architecture(resized(BART, 12, 1024)))
register_small_sizes("bart", BART)
register_architecture("transformer-base", "transformer")(Architecture(TRANSFORMER, _VASWANI))
register_architecture("transformer-large", "transformer-big")(
    Architecture(replace(resized(TRANSFORMER, 6, 1024), dropout=0.3), _VASWANI | {"lr": 5e-4})
)
