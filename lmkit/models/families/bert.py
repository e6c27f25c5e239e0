"""BERT (Devlin et al., 2019)."""

from typing import Any

from torch import Tensor, nn

from lmkit.kernels.linear import Linear
from lmkit.models.family import INIT_DEVIATION, Family, Template, named_layers
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout
from lmkit.models.model import Model
from lmkit.models.sizes import Architecture, register_small_sizes, resized
from lmkit.nn.config import ModelConfig
from lmkit.registry import register_architecture, register_family
from lmkit.tokenization.tokenizer import Tokenizer

BERT = ModelConfig(
    family="bert",
    vocab_size=30522,
    layers=12,
    positions=512,
    position_offset=0,
    segments=2,
    norm_eps=1e-12,
    head_dropout=0.1,
)
BERT_BLOCK = {
    "attention.qkv": "attention.self.query|attention.self.key|attention.self.value",
    "attention.output": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "feed_forward.input": "intermediate.dense",
    "feed_forward.output": "output.dense",
    "feed_forward.norm": "output.LayerNorm",
}


class BertLayout(HfLayout):
    model_type, class_prefix, prefix, defaults = "bert", "Bert", "bert.", BERT
    tasks = (*HfLayout.tasks, "tagging", "span-qa", "multiple-choice")
    settings = {
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "ffn_width": "intermediate_size",
        "positions": "max_position_embeddings",
        "segments": "type_vocab_size",
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
        "causal": "is_decoder",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
    }
    fixed = HfLayout.fixed | {"position_embedding_type": "absolute"}
    modules = {
        "embedding": "embeddings.word_embeddings",
        "stack.positions": "embeddings.position_embeddings",
        "stack.segments": "embeddings.token_type_embeddings",
        "stack.input_norm": "embeddings.LayerNorm",
        "pooler.dense": "pooler.dense",
        **HfLayout.blocks("stack", "encoder.layer", BERT_BLOCK),
    }
    heads = TOKEN_HEADS | {
        "heads.vocabulary": "cls.predictions",
        "heads.vocabulary.transform.dense": "cls.predictions.transform.dense",
        "heads.vocabulary.transform.norm": "cls.predictions.transform.LayerNorm",
        "heads.sentence": "cls.seq_relationship",
        "heads.classifier.output": "classifier",
    }
    weight_aliases = {".gamma": ".weight", ".beta": ".bias", ".decoder.bias": ".bias"}
    role_names, reads_segments = {"bos": "cls", "eos": "sep"}, True

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours, is_unset = super().imported_settings(theirs), theirs.get("classifier_dropout") is None
        return ours | {"head_dropout": ours["dropout"]} if is_unset else ours


class BertLike(Family):
    """What BERT's descendants keep of it: its inputs, its first weights and its training."""

    is_encoder, objective = True, "masked-lm"
    pretraining = {
        "batch_size": 256,
        "max_update": 1_000_000,
        "lr": 1e-4,
        "warmup_updates": 10_000,
        "adam_eps": 1e-6,
    }
    finetuning = {
        "batch_size": 32,
        "max_epoch": 3,
        "lr": 3e-5,
        "warmup_ratio": 0.1,
        "adam_eps": 1e-6,
    }
    finetuning_by_task = {"multiple-choice": {"lr": 2e-5, "batch_size": 16}}

    def initialise_matrix(self, name: str, weight: Tensor) -> None:
        nn.init.trunc_normal_(weight, 0, INIT_DEVIATION, -2 * INIT_DEVIATION, 2 * INIT_DEVIATION)

    def template(self, tokenizer: Tokenizer) -> Template:
        return Template([tokenizer["bos"]], [tokenizer["eos"]], [tokenizer["eos"]])


@register_family("bert")
class Bert(BertLike):
    hf_layouts: tuple[HfLayout, ...] = (BertLayout(),)
    has_short_first_phase, sentence_task = True, "nsp"

    def body(self) -> Model:
        model, width = super().body(), self.config.width
        model.pooler = named_layers(dense=Linear(width, width), activation=nn.Tanh())
        return model


register_architecture("bert-base", "bert")(Architecture(BERT))
register_architecture("bert-large")(Architecture(resized(BERT, 24, 1024)))
register_small_sizes("bert", BERT)
