"""The bundle: a model together with its tokenizer and what it was trained for."""

import hashlib
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lmkit.models.building import family_of, model_from_weights
from lmkit.models.family import Family
from lmkit.models.model import Model
from lmkit.nn.config import ModelConfig
from lmkit.nn.lora import adapted_layers, is_adapter
from lmkit.runtime.lazy_weights import read_weights, values_of
from lmkit.tokenization.tokenizer import Tokenizer


@dataclass
class Metadata:
    """The task that a model was last trained for, and all that the task keeps with it."""

    task: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    heads: dict[str, int] = field(default_factory=dict)
    """Each head's number of outputs; 0 where that is the vocabulary."""
    labels: list[str] = field(default_factory=list)
    generation: dict[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    columns: list[str] = field(default_factory=list)
    """The text columns that the user named."""
    task_state: dict[str, Any] = field(default_factory=dict)
    """The task's `TaskState`, as it is stored."""
    base: dict[str, Any] = field(default_factory=dict)
    """For LoRA: the model that was adapted, as `Draft.as_base` describes it."""
    fast: bool = False
    """Its training began with --fast, whose high rates leave large weights."""
    table_scale: float = 1.0
    """Its token vectors began so many times larger than usual."""
    lineage: list[dict[str, Any]] = field(default_factory=list)
    """The runs that have made it, the earliest first; see training/provenance.py."""


@dataclass(frozen=True)
class Bundle:
    """What a checkpoint holds, in memory. It is read-only; training edits a `Draft` of it."""

    model: Model
    tokenizer: Tokenizer
    metadata: Metadata
    origin: str = ""
    """NAME@COMMIT of the model on the hub that it is, or that it started from."""
    has_new_pooler: bool = False
    """Its files had none. The one that was drawn for it may differ in another version of torch."""
    is_int8: bool = False
    """It was stored so, and runs so on a CPU unless the user names another precision."""

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def languages(self) -> list[str]:
        return self.family.languages(self.tokenizer)

    def in_languages(self, **languages: Any) -> "Bundle":
        """The same weights, with another source_lang or target_lang."""
        model = copy(self.model)
        model.config = replace(self.config, **languages)
        return replace(self, model=model)

    def digest(self) -> str:
        """A hash of the weights, which tells models apart."""
        weights = self.model.state_dict(keep_vars=True)
        left_out = ("pooler.",) if self.has_new_pooler else ()
        names = (name for name in sorted(weights) if not name.startswith(left_out))
        return hash_tensors(values_of(weights[name]) for name in names)

    def with_adapters_merged(self) -> "Bundle":
        if not self.config.lora_rank:
            return self
        read_weights(self.model)
        weights = {name: x for name, x in self.model.state_dict().items() if not is_adapter(name)}
        for path, layer in adapted_layers(self.model).items():
            weights[f"{path}.weight"] = layer.merged_weight()
        model = model_from_weights(weights, replace(self.config, lora_rank=0), self.metadata.heads)
        return Bundle(model, self.tokenizer, replace(self.metadata, base={}), self.origin)

    def has_role(self, role: str) -> bool:
        return self.tokenizer.ids.get(role, self.config.vocab_size) < self.config.vocab_size


def hash_tensors(tensors: Iterable[Tensor], prefix: bytes = b"") -> str:
    digest = hashlib.sha256(prefix)
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().numpy().data)
    return digest.hexdigest()
