"""GPT-1 (Radford et al., 2018), and GPT-2, which moves the layer normalisation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.data.examples import NO_TARGET, Batch, Sequence, joined
from lmkit.errors import LmkitError
from lmkit.models.family import INIT_DEVIATION, Family, Template
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout
from lmkit.models.sizes import Architecture, register_small_sizes
from lmkit.nn.config import ModelConfig
from lmkit.registry import register_architecture, register_family
from lmkit.tokenization.tokenizer import Tokenizer

GPT = ModelConfig(
    family="gpt",
    vocab_size=40478,
    layers=12,
    positions=512,
    position_offset=0,
    embedding_norm=False,
    activation="gelu-tanh",
    causal=True,
    head_dropout=0.1,
)
GPT2 = replace(GPT, vocab_size=50257, positions=1024, pre_norm=True)
_SETTINGS = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "positions": "n_positions",
    "norm_eps": "layer_norm_epsilon",
    "dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_BLOCK = {
    "attention.qkv": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "attention.norm": "ln_1",
    "feed_forward.input": "mlp.c_fc",
    "feed_forward.output": "mlp.c_proj",
    "feed_forward.norm": "ln_2",
}
_BLOCKS = HfLayout.blocks("stack", "h", _BLOCK)
_WEIGHT, _BIAS = "heads.classifier.output.weight", "heads.classifier.output.bias"


class _GptLayout(HfLayout):
    prefix = "transformer."
    heads = {"heads.classifier.output": "score", **TOKEN_HEADS}
    optional_weights = (_BIAS,)

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = super().imported_settings(theirs)
        return ours if theirs.get("n_inner") else ours | {"ffn_width": 4 * ours["width"]}

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        more = {"embd_pdrop": config.dropout, "pad_token_id": ids.get("pad", ids.get("eos"))}
        return super().exported_settings(config, ids) | more

    def imported_weight(self, ours: str, tensor: Tensor) -> Tensor:
        """Their Conv1D layers store a matrix as (inputs, outputs)."""
        return tensor.T if ".blocks." in ours and tensor.ndim == 2 else tensor

    def exported_weights(
        self, weights: dict[str, Tensor], config: ModelConfig, ids: dict[str, int]
    ) -> dict[str, Tensor]:
        weights = {name: self.imported_weight(name, tensor) for name, tensor in weights.items()}
        if _BIAS not in weights:
            return weights
        # The last norm feeds nothing but a classifier, so it can carry that one's bias.
        last = "output_norm" if config.pre_norm else f"blocks.{config.layers - 1}.feed_forward.norm"
        matrix, bias = weights[_WEIGHT].double(), weights.pop(_BIAS).double()
        shift = torch.linalg.pinv(matrix) @ bias
        if not torch.allclose(matrix @ shift, bias, atol=1e-5):
            raise LmkitError("transformers' GPT classifier has no bias, and this one needs it")
        return weights | {f"stack.{last}.bias": weights[f"stack.{last}.bias"] + shift.float()}


class Gpt1Layout(_GptLayout):
    model_type, class_prefix, defaults = "openai-gpt", "OpenAIGPT", GPT
    settings = _SETTINGS | {"activation": "afn"}
    activations = HfLayout.activations | {"gelu": "gelu-tanh"}
    modules = {"embedding": "tokens_embed", "stack.positions": "positions_embed", **_BLOCKS}
    marks_word_ends = True


class Gpt2Layout(_GptLayout):
    model_type, class_prefix, defaults = "gpt2", "GPT2", GPT2
    tasks = (*HfLayout.tasks, "tagging", "span-qa")
    settings = _SETTINGS | {"activation": "activation_function", "ffn_width": "n_inner"}
    generation_defaults = {"eos_token_id": 50256}
    fixed = HfLayout.fixed | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    modules = {"embedding": "wte", "stack.positions": "wpe", "stack.output_norm": "ln_f", **_BLOCKS}


@register_family("gpt")
class Gpt(Family):
    hf_layouts: tuple[HfLayout, ...] = (Gpt1Layout(), Gpt2Layout())
    objective = "causal-lm"
    has_auxiliary_lm = reads_both_orders = True
    template_roles = ("start", "delimiter", "extract")
    pretraining = {
        "batch_size": 64,
        "max_epoch": 100,
        "lr": 2.5e-4,
        "warmup_updates": 2000,
        "lr_scheduler": "cosine",
    }
    finetuning = {
        "batch_size": 32,
        "max_epoch": 3,
        "lr": 6.25e-5,
        "warmup_ratio": 0.002,
    }

    def score_choices(self, head: Any, states: Tensor, batch: Batch) -> Tensor:
        """An example's choices share one dropout mask, as in the authors' code.

        GPT-2's states have a few huge values. Dropping those for one choice would drown the rest.
        """
        kept = head.dropout(states.new_ones(batch.size, states.size(1)))
        return head.output(states * kept[batch.example_indices])

    def initialise_matrix(self, name: str, weight: Tensor) -> None:
        # Without a norm after each sum, the branches' variances would add up with depth.
        scaled = self.config.pre_norm and ".blocks." in name and name.endswith("output.weight")
        branches = 2 * self.config.layers if scaled else 1
        nn.init.normal_(weight, std=INIT_DEVIATION / branches**0.5)

    def template(self, tokenizer: Tokenizer) -> Template:
        """Those of the three tokens that the model has. One never fine-tuned here needs none."""
        roles = self.template_roles
        return Template(*([tokenizer[role]] if role in tokenizer.ids else [] for role in roles))

    def frame(self, tokenizer: Tokenizer, texts: list[np.ndarray]) -> Sequence:
        ids = self.template(tokenizer).fill(texts)
        if not len(ids):
            ids = joined(tokenizer.ids.get("eos", 0))
        return Sequence(ids, targets=joined(ids[1:], NO_TARGET), pooled_position=len(ids) - 1)


register_architecture("gpt", "gpt1", "gpt-1", "openai-gpt")(Architecture(GPT))
register_architecture("gpt2", "gpt-2")(Architecture(GPT2))
register_small_sizes("gpt", GPT)
