"""Replaced-token detection, which ELECTRA and DeBERTa v3 are pre-trained with."""

from dataclasses import dataclass
from typing import Any

from numpy.random import Generator
from torch import Tensor

from lmkit.data.chunks import Corpus
from lmkit.data.examples import Examples, Sequence
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.options import option
from lmkit.registry import register_task
from lmkit.tasks.base import inherited_options
from lmkit.tasks.pretraining.base import Pretraining
from lmkit.tasks.pretraining.masked_lm import MaskOptions, masked

_TABLE, _OFFSETS = "embedding.weight", "heads.detector.offsets.weight"


@dataclass(frozen=True)
class GeneratorOptions(MaskOptions):
    """Objective"""

    generator_layers: int | None = option(
        None,
        "Of the model that replaces tokens. Default: half the model's.",
        minimum=1,
        maximum=1000,
    )


@register_task("replaced-token-detection", "rtd", "electra")
class ReplacedTokenDetection(Pretraining):
    Options = GeneratorOptions
    criteria = ("replaced-token-detection",)

    @classmethod
    def default_options(cls, bundle: Bundle) -> dict[str, Any]:
        return super().default_options(bundle) | inherited_options(cls, bundle, "generator_layers")

    def prepare(self, train: Columns) -> None:
        super().prepare(train)
        if self.bundle.metadata.heads != (heads := self.heads()):
            self.draft.use_heads(heads, afresh=tuple(heads))
            weights = self.bundle.model.state_dict()
            weights[f"heads.generator.{_TABLE}"].copy_(weights[_TABLE])
            weights[_OFFSETS].zero_()

    def heads(self) -> dict[str, int]:
        layers = self.options.generator_layers or max(self.bundle.config.layers // 2, 1)
        return {"generator": layers, "detector": 1}

    def trains(self, name: str) -> bool:
        if self.bundle.config.lora_rank:
            raise LmkitError(
                f"--task {self.name} trains a whole generator, and so takes no --lora-rank"
            )
        return name != _TABLE

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        return self.per_chunk(columns, self._build)

    def _build(self, corpus: Corpus, start: int, end: int, rng: Generator) -> Sequence:
        clean = self.bundle.family.frame(self.tokenizer, [corpus.text(start, end)])
        return masked(clean, self.tokenizer, self.options, rng)

    def fit_weights(self, train: Columns, engine: Engine) -> dict[str, Tensor]:
        weights = engine.models[0].state_dict()
        return {_TABLE: weights[f"heads.generator.{_TABLE}"] + weights[_OFFSETS]}
