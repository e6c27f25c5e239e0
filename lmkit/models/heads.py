"""The heads that tasks put on a model, by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from lmkit.kernels.linear import Linear
from lmkit.models.family import Family, named_layers
from lmkit.models.model import Model
from lmkit.nn.recurrent import BiLstm, LayerSum

PROJECTIONS = ("projection", "tanh_projection")
"""The heads that a sentence's vector may pass through."""
DETECTION = ("generator", "detector")
"""The heads of replaced-token detection, which serve only to train the rest."""


def _linear(family: Family, outputs: int) -> nn.Module:
    return Linear(family.config.width, outputs)


def _generator(family: Family, layers: int) -> nn.Module:
    """The masked language model that finds replacements, in replaced-token detection."""
    generator = type(family)(replace(family.config, layers=layers)).body()
    generator.pooler, generator.heads["vocabulary"] = nn.Identity(), family.vocabulary_head(0)
    return generator


def _detector(family: Family, outputs: int) -> nn.Module:
    """The discriminator's head. Its `offsets` are added to the generator's token embeddings."""
    offsets = nn.Embedding(family.config.vocab_size, family.table_width)
    output = Linear(family.table_width, outputs)
    return nn.ModuleDict({"offsets": offsets, "dense": family.transform(), "output": output})


def _projection(family: Family, outputs: int) -> nn.Module:
    """sentence-transformers' Dense module."""
    return named_layers(linear=_linear(family, outputs))


def _tanh_projection(family: Family, outputs: int) -> nn.Module:
    return named_layers(linear=_linear(family, outputs), activation=nn.Tanh())


def _pair(family: Family, outputs: int) -> nn.Module:
    """Sentence-BERT's classifier, on two vectors and their difference."""
    return Linear(3 * family.config.width, outputs)


def _bilstm(family: Family, layers: int) -> nn.Module:
    """A BiLSTM over so many layers side by side; 0 stands for all that the model gives."""
    config = family.config
    return BiLstm((layers or len(config.output_layers) or 1) * config.width, config.width)


_COMMON_HEADS: dict[str, Callable[[Family, int], nn.Module]] = {
    "generator": _generator,
    "detector": _detector,
    "projection": _projection,
    "tanh_projection": _tanh_projection,
    "pair": _pair,
    "bilstm": _bilstm,
    "layer_sum": lambda _, layers: LayerSum(layers),
}


def make_head(family: Family, name: str, outputs: int) -> nn.Module:
    """A new head: from the family's method `NAME_head`, or a common one, or else a linear layer."""
    own = getattr(family, f"{name}_head", None)
    return own(outputs) if own else _COMMON_HEADS.get(name, _linear)(family, outputs)


def bilstm_if(wanted: bool) -> dict[str, int]:
    return {"bilstm": 0} if wanted else {}


def through_bilstm(model: Model, states: Tensor, lengths: np.ndarray) -> Tensor:
    heads: Any = model.heads
    return heads["bilstm"].over(states, lengths) if "bilstm" in heads else states
