"""A classifier from a few examples of each class, after SetFit (Tunstall et al., 2022).

Training draws the vectors of each class together. A light head is then fitted to those vectors.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkit.data.examples import Batch, Example, Examples, LazyRandom
from lmkit.data.store import Columns
from lmkit.engine.engine import Engine
from lmkit.models.bundle import Bundle
from lmkit.models.model import Model
from lmkit.registry import register_task
from lmkit.tasks.common.labelled import label_numbers
from lmkit.tasks.common.windows import mean_over_windows, pooled_outputs
from lmkit.tasks.finetuning.classification import (
    CalibrationOptions,
    Classification,
    ClassificationState,
)
from lmkit.tasks.finetuning.embedding import PoolingOptions, prompt_size, sequence_vectors

_HEAD = "heads.probe"
_PENALTY = 0.01
"""On the head's squared weights, against the summed loss. It is low, as vectors have length 1."""


@dataclass(frozen=True)
class FewShotOptions(CalibrationOptions, PoolingOptions):
    """Embedding"""


@dataclass(frozen=True)
class FewShotState(ClassificationState):
    kept = ("prompt", "skips_prompt")

    skips_prompt: bool = False
    """The prompt's tokens are left out of the pooling."""


@register_task("few-shot")
class FewShot(Classification):
    Options = FewShotOptions
    State = FewShotState
    state: FewShotState
    criteria = ("in-batch",)
    advises_few_shot = False

    @classmethod
    def default_options(cls, bundle: Bundle) -> dict[str, Any]:
        """A sentence-embedding model, or an earlier one of this task, keeps its pooling."""
        own = bundle.metadata.options
        return {"pooling": own["pooling"]} if "pooling" in own else {}

    @property
    def _symmetric(self) -> bool:
        return False

    @property
    def reads_every_token(self) -> bool:
        return self.options.pooling != "cls"

    def training_defaults(self) -> dict[str, Any]:
        return {"batch_size": 16, "lr": 2e-5, "warmup_ratio": 0.1, "max_epoch": 1}

    def heads(self) -> dict[str, int]:
        return {"probe": len(self.labels)}

    def trains(self, name: str) -> bool:
        return not name.startswith(_HEAD)

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        """Each text goes with another of its class. To the loss, a class is like one text."""
        labels = np.array(label_numbers(columns, self.labels))
        members = {label: np.flatnonzero(labels == label) for label in np.unique(labels)}
        texts = self.inputs(columns, labels)

        def build(index: int, rng: LazyRandom) -> Example:
            alike = members[labels[index]]
            other = rng().choice(alike[alike != index]) if len(alike) > 1 else index
            own, partner = (texts.build(int(each), rng).sequences for each in (index, other))
            return Example([*own, *partner], [labels[index]] * 2)

        return replace(texts, sizes=2 * texts.sizes, build=build)

    def pool(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        skipped = prompt_size(self.bundle, self.state.prompt) if self.state.skips_prompt else 0
        return sequence_vectors(states, batch, self.options.pooling, [skipped])

    def head(self, model: Model, rows: Tensor, count: int) -> Tensor:
        return model.heads["probe"](F.normalize(rows))

    def readout(self, model: Model, states: Tensor, batch: Batch) -> Tensor:
        vectors = mean_over_windows(self.pool(model, states, batch), batch)
        return F.normalize(vectors).unflatten(0, (batch.size, -1))

    def fit_weights(self, train: Columns, engine: Engine) -> dict[str, Tensor]:
        found = pooled_outputs(
            engine, self.inputs(train), self.pool, lambda _, x, __: F.normalize(x)
        )
        vectors = torch.from_numpy(np.array(found))
        known = self.labels
        weight, bias = logistic_regression(
            vectors, torch.tensor(label_numbers(train, known)), len(known)
        )
        return {f"{_HEAD}.weight": weight, f"{_HEAD}.bias": bias}


def logistic_regression(vectors: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and the bias. It starts from zero each time, so that a run resumes exactly."""
    vectors = vectors.double()
    weight = vectors.new_zeros(classes, vectors.size(1), requires_grad=True)
    bias = vectors.new_zeros(classes, requires_grad=True)
    solver = torch.optim.LBFGS([weight, bias], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        total = F.cross_entropy(F.linear(vectors, weight, bias), labels, reduction="sum")
        total = (total + _PENALTY / 2 * weight.square().sum()) / len(labels)
        total.backward()
        return total

    solver.step(loss)
    return weight.detach().float(), bias.detach().float()
