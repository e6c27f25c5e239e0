"""DeBERTa v2 and v3 (He et al., 2021): attention between tokens and their relative positions."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.kernels.dropout import Dropout
from lmkit.models.families.bert import BERT_BLOCK, BertLayout, BertLike
from lmkit.models.family import two_layer_classifier
from lmkit.models.hf_layout import HfLayout, require_settings, without
from lmkit.models.sizes import Architecture, register_small_sizes, resized
from lmkit.nn.attention import AttentionPlan, AttentionRule, Bias
from lmkit.nn.block import Block, SelfAttention
from lmkit.nn.config import ModelConfig
from lmkit.nn.packed import PackedTokens
from lmkit.nn.positions import at_distances
from lmkit.options import option
from lmkit.registry import register_architecture, register_family
from lmkit.runtime.devices import constant, to_device


@dataclass(frozen=True)
class DebertaConfig(ModelConfig):
    absolute: bool = option(False, "Add learned positions to the tokens.")
    relative: bool = option(True, "Attention reads a table of relative positions.")
    terms: tuple[Literal["c2p", "p2c"], ...] = option(
        ("c2p", "p2c"), "Scores of content against position, and of position against content."
    )
    buckets: int = option(
        256, "Table rows on each side; 0 is one a distance.", minimum=0, maximum=1 << 16
    )
    reach: int = option(
        0, "Distance of the last row; 0 is the positions.", minimum=0, maximum=1 << 20
    )
    table_norm: bool = option(True, "Normalise the table of relative positions.")
    shares_projections: bool = option(True, "Positions get the tokens' queries and keys.")
    convolution: int = option(0, "Tokens in one beside the first block.", minimum=0, maximum=255)
    convolution_activation: Literal["gelu", "tanh"] = option("tanh", "After that convolution.")

    def check(self) -> None:
        super().check()
        if self.convolution and not (self.relative and self.convolution % 2):
            raise LmkitError("a convolution needs relative attention and an odd conv_kernel_size")
        if self.relative and 0 < self.reach <= self.buckets // 2 + 1 < self.positions:
            raise LmkitError("max_relative_positions is too short for so many position_buckets")


DEBERTA = DebertaConfig(
    family="deberta",
    vocab_size=128100,
    layers=12,
    positions=512,
    position_offset=0,
    norm_eps=1e-7,
    head_dropout=0.1,
)


class Relations(NamedTuple):
    vectors: Tensor
    """The relative position embeddings that a batch can reach."""
    rows: Tensor
    """The row of `vectors` for each distance, as `at_distances` takes it."""
    tokens: PackedTokens


class RelativePositions(nn.Embedding):
    def __init__(self, family: "Deberta") -> None:
        config = family.config
        reach = config.reach or config.positions
        super().__init__(2 * (config.buckets or reach), config.width)
        self.reach, self.buckets, self.longest = reach, config.buckets, config.positions
        self.norm = family.norm(config.width) if config.table_norm else nn.Identity()

    def forward(self, tokens: PackedTokens) -> Relations:  # type: ignore[override]
        furthest = int(tokens.lengths.max()) - 1 if tokens.in_order else self.longest
        middle = max(furthest, self.longest)
        settings = middle, self.num_embeddings, self.buckets, self.reach
        reached = slice(middle - furthest, middle + furthest + 1)
        rows = constant(_embedding_rows, self.weight.device, *settings)[reached]
        first, last = 0, self.num_embeddings - 1
        if tokens.in_order:
            on_host = constant(_embedding_rows, torch.device("cpu"), *settings)[reached]
            first, last = int(on_host[-1]), int(on_host[0])
        return Relations(self.norm(self.weight[first : last + 1]), rows[None] - first, tokens)


def _embedding_rows(furthest: int, size: int, buckets: int, reach: int) -> Tensor:
    # The embedding counts from the key to the query.
    offsets = torch.arange(furthest, -furthest - 1, -1)
    if exact := buckets // 2:
        sizes = offsets.abs().clamp(min=exact)
        growth = (sizes / exact).log() / torch.tensor((reach - 1) / exact).log()
        shared = (growth * (exact - 1)).ceil().long() + exact
        offsets = offsets.where(sizes == exact, shared * offsets.sign())
    return (offsets + size // 2).clamp(0, size - 1)


class DisentangledAttention(SelfAttention):
    def __init__(self, family: "Deberta", rule: AttentionRule) -> None:
        super().__init__(family, rule)
        config = family.config
        self.terms, self.position_dropout = config.terms, Dropout(config.dropout)
        own = () if config.shares_projections else config.terms
        self.own = nn.ModuleDict({term: family.linear(config.width, config.width) for term in own})

    def position_bias(self, positions: Relations) -> Bias:
        vectors = self.position_dropout(positions.vectors)
        if self.own:
            projected = {term: self.own[term](vectors) for term in self.terms}
        else:
            projected = dict(zip(("p2c", "c2p"), self.qkv(vectors).chunk(3, 1), strict=False))
        # Each is (heads, head width, embedding rows).
        scaled = {
            term: (projected[term] * self.rule.scale).T.unflatten(0, (self.heads, -1))
            for term in self.terms
        }

        def bias(query: Tensor, key: Tensor, distances: Tensor) -> Tensor:
            rows = at_distances(positions.rows, distances).expand(*query.shape[:3], -1)
            scores = [
                _gathered_scores(query, each, rows)
                if term == "c2p"
                else _gathered_scores(key, each, rows.mT).mT
                for term, each in scaled.items()
            ]
            return sum(scores[1:], scores[0])

        return bias


def _gathered_scores(content: Tensor, projected: Tensor, rows: Tensor) -> Tensor:
    """One matmul for each head, over all the sequences, so that `projected` is not copied."""
    sequences, _, length, _ = content.shape
    scores = content.transpose(0, 1).flatten(1, 2) @ projected
    return scores.unflatten(1, (sequences, length)).transpose(0, 1).gather(3, rows)


class ConvolvingBlock(Block):
    """The first block of v2's largest models, which adds a convolution of its input."""

    def __init__(self, family: "Deberta") -> None:
        super().__init__(family.self_attention(0), None, family.feed_forward())
        config = family.config
        self.margin, self.causal = config.convolution // 2, config.causal
        self.convolution = nn.Conv1d(config.width, config.width, config.convolution)
        self.dropout, self.norm = Dropout(config.dropout), family.norm(config.width)
        self.activation = nn.GELU() if config.convolution_activation == "gelu" else nn.Tanh()

    def forward(
        self, x: Tensor, positions: Relations, plan: AttentionPlan, layer: int, rows: Tensor | None
    ) -> Tensor:
        lengths = positions.tokens.lengths
        if self.causal or positions.tokens.ranks is not None:
            raise LmkitError(
                "this DeBERTa has a convolution, which would show each token the next one; it can "
                "do --task masked-lm and every task that labels text, and v3 can do the others too"
            )
        # Rows of zeros keep the sequences apart.
        starts = np.arange(len(x)) + self.margin * np.repeat(np.arange(len(lengths)), lengths)
        places = to_device(starts, x.device)
        spaced = x.new_zeros(len(x) + self.margin * (len(lengths) + 1), x.size(1))
        mixed = self.convolution(spaced.index_copy(0, places + self.margin, x).T).T
        branch = self.activation(self.dropout(mixed.index_select(0, places)))
        return self.norm(super().forward(x, positions, plan, layer, rows) + branch)


_BLOCK = BERT_BLOCK | {
    "attention.qkv": "|".join(f"attention.self.{x}_proj" for x in ("query", "key", "value")),
    "attention.own.c2p": "attention.self.pos_key_proj",
    "attention.own.p2c": "attention.self.pos_query_proj",
}


class DebertaLayout(BertLayout):
    model_type, class_prefix, prefix = "deberta-v2", "DebertaV2", "deberta."
    defaults = replace(
        resized(DEBERTA, 24, 1536),
        absolute=True,
        relative=False,
        shares_projections=False,
        buckets=0,
    )
    settings = without(BertLayout.settings, "causal") | {
        "head_dropout": "cls_dropout",
        "absolute": "position_biased_input",
        "relative": "relative_attention",
        "buckets": "position_buckets",
        "reach": "max_relative_positions",
        "shares_projections": "share_att_key",
        "convolution": "conv_kernel_size",
        "convolution_activation": "conv_act",
    }
    fixed = HfLayout.fixed | {"pooler_hidden_act": "gelu", "conv_groups": 1}
    ignored_settings = ("legacy", "pooler_dropout")
    modules = BertLayout.modules | {
        "stack.relative_positions": "encoder.rel_embeddings",
        "stack.relative_positions.norm": "encoder.LayerNorm",
        "stack.blocks.#.convolution": "encoder.conv.conv",
        "stack.blocks.#.norm": "encoder.conv.LayerNorm",
        **HfLayout.blocks("stack", "encoder.layer", _BLOCK),
    }
    heads = without(BertLayout.heads, "heads.sentence") | {"heads.classifier.dense": "pooler.dense"}
    weight_aliases = BertLayout.weight_aliases | {
        "lm_predictions.lm_head.bias": "cls.predictions.bias",
        "lm_predictions.lm_head": "cls.predictions.transform",
    }
    tokenizer_class = "DebertaV2Tokenizer"

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = HfLayout.imported_settings(self, theirs)
        width, terms = ours["width"], theirs.get("pos_att_type") or []
        sizes = {"embedding_size": width, "pooler_hidden_size": width}
        require_settings(theirs, sizes | {"attention_head_size": width // ours["heads"]})
        return ours | {
            "terms": tuple(term for term in DEBERTA.terms if term in terms),
            "table_norm": "layer_norm" in theirs.get("norm_rel_ebd", "none") and ours["relative"],
            "buckets": max(ours["buckets"], 0),
            "reach": max(ours["reach"], 0),
            "head_dropout": theirs.get("cls_dropout", ours["dropout"]),
        }

    def exported_settings(self, config: Any, ids: dict[str, int]) -> dict[str, Any]:
        return super().exported_settings(config, ids) | {
            "pos_att_type": list(config.terms),
            "norm_rel_ebd": "layer_norm" if config.table_norm else "none",
            "position_buckets": config.buckets or -1,
            "max_relative_positions": config.reach or -1,
        }


@register_family("deberta")
class Deberta(BertLike):
    Config, hf_layouts = DebertaConfig, (DebertaLayout(),)
    config: DebertaConfig
    pretraining = BertLike.pretraining | {"batch_size": 2048, "lr": 2e-4}
    finetuning = BertLike.finetuning | {"lr": 2e-5}

    def positions(self) -> nn.Module | None:
        return super().positions() if self.config.absolute else None

    def relative_positions(self, in_decoder: bool) -> nn.Module | None:
        if self.config.relative and not self.config.rotary:
            return RelativePositions(self)
        return super().relative_positions(in_decoder)

    def attention_rule(self, layer: int) -> AttentionRule:
        if self.config.rotary:
            return super().attention_rule(layer)
        scale = 1 / math.sqrt(self.head_width * (1 + len(self.config.terms)))
        return AttentionRule(self.config.attention_dropout, scale)

    def self_attention(self, layer: int) -> SelfAttention:
        if self.config.relative and self.config.terms and not self.config.rotary:
            return DisentangledAttention(self, self.attention_rule(layer))
        return super().self_attention(layer)

    def blocks(self, depth: int, has_cross_attention: bool) -> list[Block]:
        blocks = super().blocks(depth, has_cross_attention)
        return [ConvolvingBlock(self), *blocks[1:]] if self.config.convolution else blocks

    def classifier_head(self, outputs: int) -> nn.Module:
        return two_layer_classifier(self.config, outputs, nn.GELU())


register_architecture("deberta-base", "deberta")(Architecture(DEBERTA))
register_architecture("deberta-large")(Architecture(resized(DEBERTA, 24, 1024)))
register_small_sizes("deberta", DEBERTA)
