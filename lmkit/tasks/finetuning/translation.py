"""Text to text, scored by BLEU. In two stages, BART learns to read another language."""

from dataclasses import dataclass
from typing import Any

from lmkit.data.store import Columns
from lmkit.errors import LmkitError
from lmkit.options import option, refuse
from lmkit.progress import log
from lmkit.registry import register_task
from lmkit.tasks.finetuning.seq2seq import Seq2seq, Seq2seqOptions

_SOURCE_LAYERS = 6
_TRAINED_IN_STAGE_1 = (
    "source.",
    "encoder.positions.",
    "stack.positions.",
    "encoder.blocks.0.attention.qkv.",
)


@dataclass(frozen=True)
class StageOptions:
    """Translation in two stages"""

    stage: int | None = option(
        None,
        "1 puts a new encoder with its own vocabulary before BART's, and trains little else. "
        "2 continues from that, and trains everything.",
        minimum=1,
        maximum=2,
    )


@dataclass(frozen=True)
class TranslationOptions(StageOptions, Seq2seqOptions):
    """Translation in two stages"""

    source_layers: int | None = option(
        None, "Blocks in the new encoder. Default: 6.", minimum=1, maximum=1000
    )


@register_task("translation")
class Translation(Seq2seq):
    Options = TranslationOptions
    metrics = ("bleu",)

    def training_defaults(self) -> dict[str, Any]:
        if self.options.stage != 1:
            return super().training_defaults()
        schedule = {"lr": 2e-4, "max_epoch": 10, "warmup_ratio": 0.1, "adam_betas": "0.9,0.98"}
        return schedule | {"embedding_lr_scale": 20.0}

    def translates(self, text: str) -> bool:
        return True

    def trains(self, name: str) -> bool:
        return self.options.stage != 1 or name.startswith(_TRAINED_IN_STAGE_1)

    def prepare(self, train: Columns) -> None:
        stage, has_encoder = self.options.stage, self.bundle.config.source_layers > 0
        if stage == 1 and not has_encoder:
            self._add_encoder()
        elif self.options.source_layers:
            refuse(["source_layers"], "a run that adds no encoder")
        if stage == 2 and not has_encoder:
            raise LmkitError("--stage 2 continues from stage 1; name that run with --model")
        if self.bundle.metadata.task != self.name:
            # The published BARTs ban repeats, but a translation has to repeat what its source does.
            self.bundle.metadata.generation.pop("no_repeat_ngram", None)
        super().prepare(train)

    def _add_encoder(self) -> None:
        if self._in_one_stack or not self.bundle.metadata.task:
            raise LmkitError("--stage 1 needs a pre-trained BART as its --model")
        if not self.tokenizer.has_source_vocabulary:
            raise LmkitError(
                "--stage 1 needs data with a source vocabulary; "
                "run `lmkit preprocess` again with --stage 1"
            )
        layers = self.options.source_layers or _SOURCE_LAYERS
        self.draft.add_source_encoder(layers)
        log.info("newly initialised: a source encoder of %d layers", layers)
