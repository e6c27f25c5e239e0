"""How Hugging Face names each family's settings and weights. Import and export share the tables."""

import re
from dataclasses import dataclass, field, replace

from lmkit.models.families.bart import BART
from lmkit.models.families.bert import BERT, ROBERTA
from lmkit.models.families.gpt import GPT, GPT2
from lmkit.nn.config import ModelConfig

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu-tanh",
    "gelu_fast": "gelu-tanh",
    "gelu_pytorch_tanh": "gelu-tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Layout:
    defaults: ModelConfig
    """Stands for whatever a config.json leaves out."""
    settings: dict[str, str]
    """Our setting to theirs."""
    prefix: str
    """Stands before the body's weights in a model that has a head."""
    modules: dict[str, str]
    """Our module to theirs, with # for a block's number. `a|b` is several modules, joined."""
    heads: dict[str, str] = field(default_factory=dict)
    fixed: dict[str, tuple[object, ...]] = field(default_factory=dict)
    """Their settings of which lmkit builds only these values."""
    transposed: bool = False
    """Matrices in blocks are stored as (inputs, outputs)."""

    def names(self, ours: str) -> list[str]:
        """Their tensors that make up one of ours, without the body's prefix."""
        module, _, kind = ours.rpartition(".")
        number = re.search(r"blocks\.(\d+)", module)
        template = (self.modules | self.heads)[re.sub(r"blocks\.\d+", "blocks.#", module)]
        theirs = template.replace("#", number[1] if number else "")
        return [f"{name}.{kind}" for name in theirs.split("|")]

    def is_transposed(self, ours: str, dimensions: int) -> bool:
        return self.transposed and ".blocks." in ours and dimensions == 2


def blocks(ours: str, theirs: str, parts: dict[str, str]) -> dict[str, str]:
    return {
        f"{ours}.blocks.#.{part}": "|".join(f"{theirs}.#.{name}" for name in names.split("|"))
        for part, names in parts.items()
    }


_GPT_BLOCKS = blocks(
    "stack",
    "h",
    {
        "attention.qkv": "attn.c_attn",
        "attention.output": "attn.c_proj",
        "attention.norm": "ln_1",
        "feed_forward.input": "mlp.c_fc",
        "feed_forward.output": "mlp.c_proj",
        "feed_forward.norm": "ln_2",
    },
)
_GPT_SETTINGS = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_TOKEN_HEADS = {"heads.tagger.output": "classifier", "heads.span": "qa_outputs"}
_GPT_HEADS = {"heads.classifier.output": "score", **_TOKEN_HEADS}
_GPT1 = Layout(
    GPT,
    _GPT_SETTINGS | {"activation": "afn"},
    "transformer.",
    {"embedding": "tokens_embed", "stack.positions": "positions_embed", **_GPT_BLOCKS},
    _GPT_HEADS,
    transposed=True,
)
_GPT2 = Layout(
    GPT2,
    _GPT_SETTINGS | {"activation": "activation_function", "ffn_width": "n_inner"},
    "transformer.",
    {"embedding": "wte", "stack.positions": "wpe", "stack.output_norm": "ln_f", **_GPT_BLOCKS},
    _GPT_HEADS,
    fixed={"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
    transposed=True,
)

_BERT = Layout(
    BERT,
    {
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
    },
    "bert.",
    {
        "embedding": "embeddings.word_embeddings",
        "stack.positions": "embeddings.position_embeddings",
        "stack.segments": "embeddings.token_type_embeddings",
        "stack.input_norm": "embeddings.LayerNorm",
        "pooler.dense": "pooler.dense",
        **blocks(
            "stack",
            "encoder.layer",
            {
                "attention.qkv": "attention.self.query|attention.self.key|attention.self.value",
                "attention.output": "attention.output.dense",
                "attention.norm": "attention.output.LayerNorm",
                "feed_forward.input": "intermediate.dense",
                "feed_forward.output": "output.dense",
                "feed_forward.norm": "output.LayerNorm",
            },
        ),
    },
    {
        "heads.vocabulary": "cls.predictions",
        "heads.vocabulary.transform.dense": "cls.predictions.transform.dense",
        "heads.vocabulary.transform.norm": "cls.predictions.transform.LayerNorm",
        "heads.sentence": "cls.seq_relationship",
        "heads.classifier.output": "classifier",
        **_TOKEN_HEADS,
    },
    fixed={"position_embedding_type": ("absolute",)},
)
_ROBERTA = replace(
    _BERT,
    defaults=replace(ROBERTA, segments=2, norm_eps=1e-12),
    prefix="roberta.",
    heads={
        "heads.vocabulary": "lm_head",
        "heads.vocabulary.transform.dense": "lm_head.dense",
        "heads.vocabulary.transform.norm": "lm_head.layer_norm",
        "heads.classifier.dense": "classifier.dense",
        "heads.classifier.output": "classifier.out_proj",
        **_TOKEN_HEADS,
    },
)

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
_BART = Layout(
    replace(BART, attention_dropout=0.0),
    {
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
    },
    "model.",
    {
        "embedding": "shared",
        "encoder.positions": "encoder.embed_positions",
        "encoder.input_norm": "encoder.layernorm_embedding",
        "stack.positions": "decoder.embed_positions",
        "stack.input_norm": "decoder.layernorm_embedding",
        **blocks("encoder", "encoder.layers", BART_BLOCK),
        **blocks("stack", "decoder.layers", BART_BLOCK),
    },
    {
        "heads.classifier.dense": "classification_head.dense",
        "heads.classifier.output": "classification_head.out_proj",
        **_TOKEN_HEADS,
    },
)

LAYOUTS = {"openai-gpt": _GPT1, "gpt2": _GPT2, "bert": _BERT, "roberta": _ROBERTA, "bart": _BART}
