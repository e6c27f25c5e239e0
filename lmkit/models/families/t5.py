"""T5 (Raffel et al., 2020), and Flan-T5 and mT5, which gate its feed-forward layer."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.kernels.linear import Linear
from lmkit.models.families.bart import BartLayout, OpensWithPadding
from lmkit.models.family import Family
from lmkit.models.hf_layout import CLASSIFIER_TASKS, HfLayout
from lmkit.models.model import SingleStack, VocabularyHead
from lmkit.nn.attention import AttentionRule
from lmkit.nn.block import CrossAttention, DistanceBiasedAttention, FeedForward, SelfAttention
from lmkit.nn.config import ModelConfig
from lmkit.nn.layers import RmsNorm
from lmkit.nn.positions import BucketedDistances
from lmkit.options import option
from lmkit.registry import register_family
from lmkit.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class T5Config(ModelConfig):
    head_width: int = option(64, "Size of an attention head.", minimum=1, maximum=1 << 17)
    gated: bool = option(False, "The feed-forward layer has a gate.")
    buckets: int = option(32, "Groups of distances that share a bias.", minimum=4, maximum=1 << 16)
    reach: int = option(128, "Distance of the last bucket.", minimum=4, maximum=1 << 20)
    scales_output: bool = option(True, "The last states are divided by the width's square root.")
    own_output_table: bool = option(False, "Logits come from a token table of their own.")

    def check(self) -> None:
        if self.reach <= self.buckets // 2:
            raise LmkitError("relative_attention_max_distance is too short for so many buckets")


T5 = T5Config(
    family="t5",
    vocab_size=32128,
    decoder_layers=6,
    width=512,
    heads=8,
    ffn_width=2048,
    # No embedding limits the length, and the papers' longest inputs are of this many tokens.
    positions=2048,
    position_offset=0,
    embedding_norm=False,
    pre_norm=True,
    norm_eps=1e-6,
    activation="relu",
)
_ENCODER_CLASSES = ("EncoderModel", "ForTokenClassification")


class T5FeedForward(FeedForward):
    """Its outputs exceed fp16's range. It has no bias, so they can be worked out scaled down."""

    headroom = 64


def _stack_modules(ours: str, theirs: str, gated: bool) -> dict[str, str]:
    last = f"layer.{2 if theirs == 'decoder' else 1}"
    inputs = ("wi_0", "wi_1") if gated else ("wi",)
    block = {
        "attention.norm": "layer.0.layer_norm",
        "attention.qkv": "|".join(f"layer.0.SelfAttention.{part}" for part in "qkv"),
        "attention.output": "layer.0.SelfAttention.o",
        "source_attention.norm": "layer.1.layer_norm",
        "source_attention.query": "layer.1.EncDecAttention.q",
        "source_attention.kv": "layer.1.EncDecAttention.k|layer.1.EncDecAttention.v",
        "source_attention.output": "layer.1.EncDecAttention.o",
        "feed_forward.norm": f"{last}.layer_norm",
        "feed_forward.input": "|".join(f"{last}.DenseReluDense.{part}" for part in inputs),
        "feed_forward.output": f"{last}.DenseReluDense.wo",
    }
    first = f"{theirs}.block.0.layer.0.SelfAttention"
    return HfLayout.blocks(ours, f"{theirs}.block", block) | {
        f"{ours}.output_norm": f"{theirs}.final_layer_norm",
        f"{ours}.relative_positions": f"{first}.relative_attention_bias",
    }


class T5Layout(HfLayout):
    model_type, class_prefix, prefix, defaults = "t5", "T5", "", T5
    lm_class_suffix = "ForConditionalGeneration"
    # sentence-transformers would read the encoder's states, where lmkit pools the decoder's.
    tasks: tuple[str, ...] = (*CLASSIFIER_TASKS, "span-qa")
    published_task: str | None = "seq2seq"
    stacks = {"encoder": "encoder", "stack": "decoder"}
    settings = {
        "vocab_size": "vocab_size",
        "layers": "num_layers",
        "width": "d_model",
        "heads": "num_heads",
        "head_width": "d_kv",
        "ffn_width": "d_ff",
        "norm_eps": "layer_norm_epsilon",
        "buckets": "relative_attention_num_buckets",
        "reach": "relative_attention_max_distance",
        "dropout": "dropout_rate",
        "attention_dropout": "dropout_rate",
        "activation_dropout": "dropout_rate",
        "head_dropout": "classifier_dropout",
    }
    fixed = {}
    ignored_settings = ("initializer_factor", "n_positions", "dense_act_fn", "is_gated_act")
    settings_outside_config = ("own_output_table",)
    generation_defaults = {"eos_token_id": 1, "decoder_start_token_id": 0}
    heads = BartLayout.heads | {"heads.vocabulary.table": "lm_head"}
    weight_aliases, tokenizer_class = BartLayout.weight_aliases, "T5Tokenizer"

    def matches_class(self, architecture: str) -> bool:
        return architecture.endswith(_ENCODER_CLASSES) == (len(self.stacks) == 1)

    def for_model(self, config: Any, task: str | None) -> HfLayout:
        layout = copy(self)
        layout.modules = {"embedding": "shared"}
        for ours, theirs in self.stacks.items():
            layout.modules |= _stack_modules(ours, theirs, config.gated)
        layout.prefix = "transformer." if task in (*CLASSIFIER_TASKS, "tagging") else ""
        return layout

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = super().imported_settings(theirs)
        depth = theirs.get("num_decoder_layers", ours["layers"])
        is_tied = theirs.get("tie_word_embeddings", True)
        scales = theirs.get("scale_decoder_outputs", is_tied) and self.defaults.scales_output
        if kind := theirs.get("feed_forward_proj"):
            name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
            ours["activation"] = self.activations.get(name, name)
            ours["gated"] = kind.startswith("gated-")
        decoder_layers = depth if self.defaults.decoder_layers else 0
        return ours | {"decoder_layers": decoder_layers, "scales_output": scales}

    def inferred_settings(
        self, tokenizer: Tokenizer, extra: dict[str, Any], weights: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """Whether the output embedding is untied: as in transformers, the weights decide."""
        names = (f"{name}.weight" for name in ("shared", *self.weight_aliases))
        embedding = next((name for name in names if name in weights), None)
        if not embedding or "lm_head.weight" not in weights:
            return {"own_output_table": False}
        return {"own_output_table": not torch.equal(weights["lm_head.weight"], weights[embedding])}

    def exported_settings(self, config: Any, ids: dict[str, int]) -> dict[str, Any]:
        name = next(name for name, ours in self.activations.items() if ours == config.activation)
        kind = "gated-" * config.gated + name
        return super().exported_settings(config, ids) | {
            "num_decoder_layers": config.decoder_layers or config.layers,
            "feed_forward_proj": "gated-gelu" if kind == "gated-gelu_new" else kind,
            "dropout_rate": config.dropout,
            "tie_word_embeddings": config.scales_output and not config.own_output_table,
            "scale_decoder_outputs": config.scales_output,
            "decoder_start_token_id": ids["pad"],
            "is_encoder_decoder": bool(config.decoder_layers),
        }


class Mt5Layout(T5Layout):
    model_type, class_prefix = "mt5", "MT5"
    defaults = replace(
        T5,
        family="mt5",
        vocab_size=250112,
        layers=8,
        heads=6,
        ffn_width=1024,
        activation="gelu-tanh",
        gated=True,
        scales_output=False,
    )


class T5EncoderLayout(T5Layout):
    """T5's encoder alone, as sentence-T5 and GTR are published."""

    body_class_suffix, tasks, published_task = "EncoderModel", ("embedding", "tagging"), None
    stacks, heads = {"stack": "encoder"}, {"heads.tagger.output": "classifier"}
    defaults = replace(T5, family="t5-encoder", decoder_layers=0)


class Mt5EncoderLayout(T5EncoderLayout):
    model_type, class_prefix = "mt5", "MT5"
    defaults = replace(Mt5Layout.defaults, family="t5-encoder", decoder_layers=0)


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, states: Tensor) -> Tensor:
        return states * self.factor


@register_family("t5")
class T5Family(OpensWithPadding):
    Config = T5Config
    hf_layouts: tuple[HfLayout, ...] = (T5Layout(),)
    config: T5Config
    task_prefix = re.compile(
        r"(?i)\s*(?:(translate\b[^:\n]{0,60})|summari[sz]e\b[^:\n]{0,30}):[ \t]*"
    )
    # Its weights are far larger than BART's, and so need larger steps.
    finetuning = OpensWithPadding.finetuning | {"lr": 3e-4}
    finetuning_by_task = {task: {"lr": 3e-4} for task in ("seq2seq", "translation", "span-qa")}

    @property
    def head_width(self) -> int:
        return self.config.head_width

    def linear(self, inputs: int, outputs: int) -> nn.Module:
        return Linear(inputs, outputs, bias=False)

    def norm(self, width: int) -> nn.Module:
        return RmsNorm(width, self.config.norm_eps)

    def positions(self) -> None:
        return None

    def relative_positions(self, in_decoder: bool) -> nn.Module:
        config = self.config
        return BucketedDistances(config.buckets, config.heads, config.reach, not in_decoder)

    def attention_rule(self, layer: int) -> AttentionRule:
        return AttentionRule(self.config.attention_dropout, scale=1.0)

    def self_attention(self, layer: int) -> SelfAttention:
        return DistanceBiasedAttention(self, self.attention_rule(layer))

    def cross_attention(self) -> nn.Module:
        return CrossAttention(self, self.attention_rule(0))

    def feed_forward(self) -> nn.Module:
        return T5FeedForward(self, self.config.gated)

    def vocabulary_head(self, outputs: int) -> nn.Module:
        config = self.config
        scale = _Scale(config.width**-0.5) if config.scales_output else None
        untied = nn.Embedding(config.vocab_size, config.width) if config.own_output_table else None
        return VocabularyHead(scale, table=untied)


@register_family("mt5")
class Mt5(T5Family):
    hf_layouts = (Mt5Layout(),)


@register_family("t5-encoder")
class T5Encoder(T5Family):
    Body, hf_layouts = SingleStack, (T5EncoderLayout(), Mt5EncoderLayout())
    is_encoder, objective = True, "masked-lm"
    frame, vocabulary_head = Family.frame, Family.vocabulary_head
