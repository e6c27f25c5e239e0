"""DistilBERT (Sanh et al., 2019): half of BERT's stack, with no segments and no pooler."""

from dataclasses import replace

from torch import nn

from lmkit.models.families.bert import BERT, BertLayout, BertLike
from lmkit.models.family import two_layer_classifier
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout
from lmkit.registry import register_family

_BLOCK = {
    "attention.qkv": "attention.q_lin|attention.k_lin|attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention.norm": "sa_layer_norm",
    "feed_forward.input": "ffn.lin1",
    "feed_forward.output": "ffn.lin2",
    "feed_forward.norm": "output_layer_norm",
}


class DistilbertLayout(HfLayout):
    model_type, class_prefix, prefix = "distilbert", "DistilBert", "distilbert."
    tasks, role_names = BertLayout.tasks, BertLayout.role_names
    defaults = replace(BERT, family="distilbert", layers=6, segments=0, head_dropout=0.2)
    settings = {
        "vocab_size": "vocab_size",
        "layers": "n_layers",
        "width": "dim",
        "heads": "n_heads",
        "ffn_width": "hidden_dim",
        "positions": "max_position_embeddings",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
    }
    # Sinusoids are stored among the weights.
    ignored_settings = ("sinusoidal_pos_embds", "tie_weights_", "qa_dropout")
    modules = {
        "embedding": "embeddings.word_embeddings",
        "stack.positions": "embeddings.position_embeddings",
        "stack.input_norm": "embeddings.LayerNorm",
        **HfLayout.blocks("stack", "transformer.layer", _BLOCK),
    }
    heads = TOKEN_HEADS | {
        "heads.vocabulary": "vocab_projector",
        "heads.vocabulary.transform.dense": "vocab_transform",
        "heads.vocabulary.transform.norm": "vocab_layer_norm",
        "heads.classifier.dense": "pre_classifier",
        "heads.classifier.output": "classifier",
    }


@register_family("distilbert")
class Distilbert(BertLike):
    hf_layouts = (DistilbertLayout(),)

    def classifier_head(self, outputs: int) -> nn.Module:
        return two_layer_classifier(self.config, outputs, nn.ReLU())
