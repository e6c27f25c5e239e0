"""ModernBERT (Warner et al., 2024): rotary positions, gates, no biases, mostly local attention."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.kernels.linear import Linear
from lmkit.models.families.bert import BertLayout, BertLike
from lmkit.models.family import INIT_DEVIATION, named_layers
from lmkit.models.hf_layout import HfLayout
from lmkit.models.sizes import Architecture, register_small_sizes, resized
from lmkit.nn.attention import AttentionRule
from lmkit.nn.block import FeedForward, RotaryAttention, SelfAttention
from lmkit.nn.config import ModelConfig
from lmkit.nn.layers import ACTIVATIONS, LayerNorm
from lmkit.nn.positions import Rotations
from lmkit.options import option
from lmkit.registry import register_architecture, register_family


@dataclass(frozen=True)
class ModernbertConfig(ModelConfig):
    ffn_ratio, built_in = 1.5, ("rotary", "gated_ffn", "pre_norm")

    window: int = option(128, "Tokens that a local layer sees, both sides together.", minimum=2)
    global_every: int = option(3, "The first of each so many layers sees all tokens.", minimum=1)
    global_base: float = option(160_000.0, "Of the rotary positions in global layers.", minimum=1)
    local_base: float = option(10_000.0, "Of those in local layers.", minimum=1)
    head_activation: Literal["gelu", "gelu-tanh", "relu", "silu"] = option("gelu", "In each head.")
    head_bias: bool = option(False, "The first layer of each head has a bias.")
    pooling: Literal["mean", "cls"] = option("mean", "What a classifier reads.")


MODERNBERT = ModernbertConfig(
    family="modernbert",
    vocab_size=50368,
    layers=22,
    ffn_width=1152,
    positions=8192,
    position_offset=0,
    pre_norm=True,
    dropout=0.0,
    attention_dropout=0.0,
)
_BLOCK = {
    "attention.norm": "attn_norm",
    "attention.qkv": "attn.Wqkv",
    "attention.output": "attn.Wo",
    "feed_forward.norm": "mlp_norm",
    "feed_forward.input": "mlp.Wi",
    "feed_forward.output": "mlp.Wo",
}
_BASES = {"global_base": "full_attention", "local_base": "sliding_attention"}


def _layer_types(layers: int, global_every: int) -> list[str]:
    return ["sliding_attention" if n % global_every else "full_attention" for n in range(layers)]


class ModernbertLayout(HfLayout):
    model_type, class_prefix, prefix = "modernbert", "ModernBert", "model."
    tasks, role_names = BertLayout.tasks, BertLayout.role_names
    defaults = replace(MODERNBERT, pooling="cls")
    settings = {
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "ffn_width": "intermediate_size",
        "positions": "max_position_embeddings",
        "norm_eps": "norm_eps",
        "activation": "hidden_activation",
        "dropout": "embedding_dropout",
        "attention_dropout": "attention_dropout",
        "activation_dropout": "mlp_dropout",
        "head_dropout": "classifier_dropout",
        "window": "local_attention",
        "global_every": "global_attn_every_n_layers",
        "global_base": "global_rope_theta",
        "local_base": "local_rope_theta",
        "pooling": "classifier_pooling",
        "head_activation": "classifier_activation",
        "head_bias": "classifier_bias",
    }
    fixed = (
        HfLayout.fixed
        | {"decoder_bias": True, "rope_scaling": None}
        | dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), False)
    )
    ignored_settings = (
        *("cls_token_id", "layer_norm_eps", "position_embedding_type", "initializer_cutoff_factor"),
        *("deterministic_flash_attn", "reference_compile", "repad_logits_with_grad"),
        *("sparse_prediction", "sparse_pred_ignore_index"),
    )
    modules = {
        "embedding": "embeddings.tok_embeddings",
        "stack.input_norm": "embeddings.norm",
        "stack.output_norm": "final_norm",
        **HfLayout.blocks("stack", "layers", _BLOCK),
    }
    heads = {
        "heads.vocabulary": "decoder",
        **{f"heads.{name}.output": "classifier" for name in ("classifier", "tagger", "span")},
        **{
            f"heads.{name}.transform.{part}": f"head.{part}"
            for name in ("vocabulary", "classifier", "tagger", "span")
            for part in ("dense", "norm")
        },
    }

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = super().imported_settings(theirs)
        for name, kind in _BASES.items():
            rotary = theirs.get("rope_parameters", {}).get(kind) or {}
            if rotary.get("rope_type", "default") != "default":
                raise LmkitError(f"lmkit has no model with rope_type = {rotary['rope_type']!r}")
            ours[name] = rotary.get("rope_theta", ours[name])
        kinds = theirs.get("layer_types")
        if kinds and kinds != _layer_types(ours["layers"], ours["global_every"]):
            ours["global_every"] = [*kinds, "full_attention"].index("full_attention", 1)
            if kinds != _layer_types(ours["layers"], ours["global_every"]):
                raise LmkitError(
                    "lmkit needs layer_types to be global at even steps from the first"
                )
        return ours

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        tokens = {"cls_token_id": ids.get("bos"), "sep_token_id": ids.get("eos")}
        return super().exported_settings(config, ids) | tokens


@register_family("modernbert")
class Modernbert(BertLike):
    Config, hf_layouts = ModernbertConfig, (ModernbertLayout(),)
    config: ModernbertConfig
    task_defaults = {"masked-lm": {"mask_prob": 0.3}}
    pretraining = {
        "batch_size": 4608,
        "max_update": 375_000,
        "lr": 8e-4,
        "warmup_updates": 3000,
        "adam_betas": "0.9,0.98",
        "adam_eps": 1e-6,
    }
    finetuning = BertLike.finetuning | {"lr": 5e-5, "adam_betas": "0.9,0.98"}
    # With one rate for all, a short run's accuracy varies by six points from seed to seed.
    finetuning_by_task = BertLike.finetuning_by_task | {
        "classification": {"lr": 3e-5, "head_lr": 1.5e-3}
    }

    @property
    def pools_every_token(self) -> bool:
        return self.config.pooling == "mean"

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return Linear(inputs, outputs, bias=False)

    def norm(self, width: int) -> nn.Module:
        return LayerNorm(width, self.config.norm_eps, bias=False)

    def positions(self) -> None:
        return None

    def relative_positions(self, in_decoder: bool) -> nn.Module:
        return Rotations(self.head_width, self.config.global_base, self.config.local_base)

    def attention_rule(self, layer: int) -> AttentionRule:
        window = self.config.window // 2 if layer % self.config.global_every else None
        return AttentionRule(self.config.attention_dropout, window=window)

    def self_attention(self, layer: int) -> SelfAttention:
        rule = self.attention_rule(layer)
        attention = RotaryAttention(self, rule, base=int(rule.window is not None))
        if layer == 0:
            # The embeddings have just been normalised.
            attention.norm = nn.Identity()
        return attention

    def feed_forward(self) -> nn.Module:
        return FeedForward(self, gated=True)

    def transform(self) -> nn.Module:
        config, width = self.config, self.config.width
        dense = Linear(width, width, config.head_bias)
        activation = ACTIVATIONS[config.head_activation]()
        return named_layers(dense=dense, activation=activation, norm=self.norm(width))

    def tagger_head(self, outputs: int) -> nn.Module:
        last = dict(super().tagger_head(outputs).named_children())
        return named_layers(transform=self.transform(), **last)

    span_head = tagger_head

    def initialise_matrix(self, name: str, weight: Tensor) -> None:
        # Without a norm after each sum, the branches' variances would add up with depth.
        ends_branch = ".blocks." in name and name.endswith("output.weight")
        deviation = INIT_DEVIATION / (2 * self.config.layers if ends_branch else 1) ** 0.5
        nn.init.trunc_normal_(weight, 0, deviation, -2 * deviation, 2 * deviation)


register_architecture("modernbert-base", "modernbert")(Architecture(MODERNBERT))
register_architecture("modernbert-large")(
    Architecture(replace(resized(MODERNBERT, 28, 1024), ffn_width=2624), {"lr": 5e-4})
)
register_small_sizes("modernbert", MODERNBERT)
