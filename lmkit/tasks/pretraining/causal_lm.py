"""Next-token prediction: GPT's objective, and BERT's left-to-right ablation."""

import math

import numpy as np

from lmkit.data.chunks import Corpus, Stream
from lmkit.data.examples import NO_TARGET, Example, Examples, LazyRandom, Sequence, joined
from lmkit.data.sizes import sizes_of
from lmkit.data.store import Columns
from lmkit.generation.config import GenerationConfig
from lmkit.models.bundle import Bundle
from lmkit.registry import register_task
from lmkit.tasks.generative import GenerativeTask, Prompts
from lmkit.tasks.pretraining.base import Pretraining

_ROOM_FOR_OUTPUT = 128


@register_task("causal-lm", "language-modeling")
class CausalLm(Pretraining, GenerativeTask):
    continues = True
    starts_short = True

    @classmethod
    def obstacle(cls, bundle: Bundle) -> str | None:
        return "a single stack, as GPT and BERT have" if bundle.config.decoder_layers else None

    def prepare(self, train: Columns) -> None:
        self.refuse_unfit_model()
        self.draft.require_roles("eos")
        self.draft.reconfigure(causal=True)
        self.bundle.metadata.generation |= {"end_token": self.tokenizer["eos"]}

    def examples(self, columns: Columns, phase: int = 0) -> Examples:
        stream, length = Stream(Corpus(columns), self.tokenizer["eos"]), self.length_in(phase)

        def build(index: int, _: LazyRandom) -> Example:
            window = stream.window(index * length, (index + 1) * length + 1)
            return Example([Sequence(window[:-1], targets=window[1:])])

        targets = len(stream) - 1
        count = math.ceil(targets / length)
        return Examples(
            sizes_of(count, lambda n: np.minimum(targets - n * length, length), length), build
        )

    def targets_per_byte(self, columns: Columns) -> float:
        """What turns the loss into bits per byte."""
        corpus, size = Corpus(columns), len(self.tokenizer)
        lengths = [len(spelling) for spelling in self.tokenizer.spellings(size)]
        token_bytes = np.average(lengths, weights=columns["text"].token_counts(size))
        targets = len(Stream(corpus, self.tokenizer["eos"])) - 1
        return targets / float(len(corpus.tokens) * token_bytes)

    @property
    def _separator(self) -> list[int]:
        """What stands between documents. GPT-1 has no such token."""
        return [self.tokenizer["eos"]] if self.bundle.has_role("eos") else []

    def prompts(self, inputs: list[np.ndarray], config: GenerationConfig) -> Prompts:
        positions = self.bundle.config.positions
        longest = positions + 1 - min(config.max_len or _ROOM_FOR_OUTPUT, positions // 2)
        if config.opening_token is not None:
            inputs = [joined(config.opening_token, ids) for ids in inputs]
        # A long prompt loses its start, since the output continues its end.
        prompts = [ids[-longest:] if len(ids) else joined(self._separator) for ids in inputs]
        return [Sequence(ids) for ids in prompts], [len(ids) > longest for ids in inputs]

    def text_of(self, prompt: Sequence, output: list[int]) -> str:
        return self.tokenizer.decode_after(prompt.ids[-1], output)

    def scored(self, inputs: list[np.ndarray], targets: list[np.ndarray] | None) -> Examples:
        """Each text is a document. One that is longer than the model is read in windows."""
        size, examples = self.bundle.config.positions, []
        contexts = inputs if targets is not None else [joined([])] * len(inputs)
        for context, text in zip(contexts, inputs if targets is None else targets, strict=True):
            given = joined(self._separator, context)
            ids = joined(given, text, self._separator)
            gold = np.where(np.arange(len(ids)) < len(given), NO_TARGET, ids)[1:]
            for start in range(0, len(gold), size):
                window = slice(start, start + size)
                examples.append(Example([Sequence(ids[:-1][window], targets=gold[window])]))
        return Examples.of(examples)
