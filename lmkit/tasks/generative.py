"""The base of the tasks whose models write text, and have a perplexity."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from lmkit.data.examples import Examples, Sequence
from lmkit.generation.config import GenerationConfig
from lmkit.tasks.base import Task, TaskState

Prompts = tuple[list[Sequence], list[bool]]
"""What generation starts from for each input, and whether that input had to be cut."""


@dataclass(frozen=True)
class GenerativeState(TaskState):
    markers: list[str] = field(default_factory=list)
    """The special tokens that the model was taught to write. Decoding leaves out all others."""


class GenerativeTask(Task):
    """Frames inputs as prompts, and turns outputs into text. pipeline/generation.py drives it."""

    State = GenerativeState
    state: GenerativeState
    continues: ClassVar[bool] = False
    """It generates by continuing its input."""

    def encode_inputs(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array(ids, np.int64) for ids in self.tokenizer.for_sources.encode(texts)]

    def prompts(self, inputs: list[np.ndarray], config: GenerationConfig) -> Prompts:
        raise NotImplementedError

    def source_room(self) -> int:
        """The most tokens of a source that the model reads in one piece."""
        raise NotImplementedError

    def whole_room(self) -> int:
        """The most tokens of a source that one output can draw on."""
        raise NotImplementedError

    def translates(self, text: str) -> bool:
        """Whether a source that starts with this text is to be translated."""
        family = self.bundle.family
        asked = family.task_prefix and family.task_prefix.match(text)
        return family.translates or bool(asked and asked[1])

    def prefix_of(self, text: str, source_prefix: str | None) -> tuple[str, str]:
        """What goes before each part of a source, and the rest of that source."""
        if source_prefix:
            return source_prefix + " " * (not source_prefix[-1].isspace()), text
        pattern = self.bundle.family.task_prefix
        found = pattern and pattern.match(text)
        return (found[0].lstrip(), text[found.end() :]) if found else ("", text)

    def text_of(self, prompt: Sequence, output: list[int]) -> str:
        return self.tokenizer.decode(output, self.state.markers)

    def scored(self, inputs: list[np.ndarray], targets: list[np.ndarray] | None) -> Examples:
        """The examples whose targets give a perplexity."""
        raise NotImplementedError
