"""MPNet (Song et al., 2020): RoBERTa's stack, with a learned bias for each distance."""

from dataclasses import replace

from torch import nn

from lmkit.models.families.bert import BERT_BLOCK
from lmkit.models.families.roberta import ROBERTA, Roberta, RobertaLayout
from lmkit.models.hf_layout import HfLayout, without
from lmkit.nn.block import DistanceBiasedAttention, SelfAttention
from lmkit.nn.positions import BucketedDistances
from lmkit.registry import register_family

_BUCKETS, _REACH = 32, 128
_BLOCK = BERT_BLOCK | {
    "attention.qkv": "attention.attn.q|attention.attn.k|attention.attn.v",
    "attention.output": "attention.attn.o",
    "attention.norm": "attention.LayerNorm",
}


class MpnetLayout(RobertaLayout):
    model_type, class_prefix, prefix = "mpnet", "MPNet", "mpnet."
    defaults = replace(ROBERTA, family="mpnet", norm_eps=1e-12)
    settings = without(RobertaLayout.settings, "segments", "causal", "head_dropout")
    fixed = HfLayout.fixed | {"relative_attention_num_buckets": _BUCKETS}
    modules = RobertaLayout.modules | {
        "stack.relative_positions": "encoder.relative_attention_bias",
        **HfLayout.blocks("stack", "encoder.layer", _BLOCK),
    }

    def first_position(self, pad: int) -> int:
        return 2


@register_family("mpnet")
class Mpnet(Roberta):
    hf_layouts = (MpnetLayout(),)

    def relative_positions(self, in_decoder: bool) -> nn.Module:
        return BucketedDistances(_BUCKETS, self.config.heads, _REACH, two_sided=True)

    def self_attention(self, layer: int) -> SelfAttention:
        return DistanceBiasedAttention(self, self.attention_rule(layer))
