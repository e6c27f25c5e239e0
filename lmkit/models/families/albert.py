"""ALBERT (Lan et al., 2020): BERT with narrow embeddings, and one block for every layer."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from lmkit.models.families.bert import BERT, Bert, BertLayout
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout, without
from lmkit.models.sizes import Architecture, register_small_sizes, resized
from lmkit.nn.block import Block
from lmkit.nn.config import ModelConfig
from lmkit.options import option
from lmkit.registry import register_architecture, register_family


@dataclass(frozen=True)
class AlbertConfig(ModelConfig):
    table_width: int = option(128, "Size of a token's vector.", minimum=1, maximum=1 << 17)
    groups: int = option(1, "Blocks with weights of their own.", minimum=1, maximum=1000)


ALBERT = replace(
    AlbertConfig(**asdict(BERT)),
    family="albert",
    vocab_size=30000,
    activation="gelu-tanh",
    dropout=0.0,
    attention_dropout=0.0,
)
_BLOCK = {
    "attention.qkv": "attention.query|attention.key|attention.value",
    "attention.output": "attention.dense",
    "attention.norm": "attention.LayerNorm",
    "feed_forward.input": "ffn",
    "feed_forward.output": "ffn_output",
    "feed_forward.norm": "full_layer_layer_norm",
}


class AlbertLayout(HfLayout):
    model_type, class_prefix, prefix = "albert", "Albert", "albert."
    tasks, defaults = BertLayout.tasks, resized(ALBERT, 12, 4096)
    settings = without(BertLayout.settings, "causal") | {
        "table_width": "embedding_size",
        "groups": "num_hidden_groups",
        "head_dropout": "classifier_dropout_prob",
    }
    fixed = BertLayout.fixed | {"inner_group_num": 1}
    ignored_settings = ("down_scale_factor", "gap_size", "net_structure_type", "num_memory_blocks")
    modules = BertLayout.modules | {
        "stack.input_projection": "encoder.embedding_hidden_mapping_in",
        "pooler.dense": "pooler",
        **HfLayout.blocks("stack", "encoder.albert_layer_groups", _BLOCK, ".albert_layers.0"),
    }
    heads = TOKEN_HEADS | {
        "heads.vocabulary": "predictions",
        "heads.vocabulary.transform.dense": "predictions.dense",
        "heads.vocabulary.transform.norm": "predictions.LayerNorm",
        "heads.sentence": "sop_classifier.classifier",
        "heads.classifier.output": "classifier",
    }
    weight_aliases = BertLayout.weight_aliases
    role_names, reads_segments, tokenizer_class = BertLayout.role_names, True, "AlbertTokenizer"


@register_family("albert")
class Albert(Bert):
    Config, hf_layouts = AlbertConfig, (AlbertLayout(),)
    config: AlbertConfig
    has_short_first_phase, sentence_task = False, "sop"
    task_defaults = {"masked-lm": {"mask_whole_words": True, "mask_ngram": 3}}
    # The paper's rate of 1.76e-3 is LAMB's. This is BERT's, raised with the root of the batch.
    pretraining: dict[str, Any] = Bert.pretraining | {
        "batch_size": 4096,
        "max_update": 125_000,
        "lr": 4e-4,
        "warmup_updates": 3125,
    }
    finetuning = Bert.finetuning | {"lr": 2e-5}

    @property
    def table_width(self) -> int:
        return self.config.table_width

    def input_projection(self) -> nn.Module:
        return self.linear(self.table_width, self.config.width)

    def blocks(self, depth: int, has_cross_attention: bool) -> list[Block]:
        return super().blocks(min(self.config.groups, depth), has_cross_attention)


register_architecture("albert-base", "albert")(Architecture(ALBERT))
register_architecture("albert-large")(Architecture(resized(ALBERT, 24, 1024)))
register_small_sizes("albert", ALBERT)
