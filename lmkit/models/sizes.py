"""Named architectures, and the options that choose and resize a model to train."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from lmkit.errors import LmkitError
from lmkit.models.building import checked_config
from lmkit.nn.config import ModelConfig
from lmkit.options import flag, option, refuse
from lmkit.registry import register_architecture

Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Architecture:
    """What a name for `--arch` stands for: a model configuration, and how to train it."""

    config: ModelConfig
    training: dict[str, Any] = field(default_factory=dict)
    """Training options for a start from random weights, where they differ from the family's."""


def resized(config: Config, layers: int, width: int) -> Config:
    """The same design at another size, with heads of 64."""
    return replace(
        config,
        layers=layers,
        decoder_layers=layers if config.decoder_layers else 0,
        width=width,
        heads=max(width // 64, 1),
        ffn_width=round(config.ffn_ratio * width),
    )


def register_small_sizes(prefix: str, config: ModelConfig) -> None:
    for size, (layers, width) in {"tiny": (2, 128), "mini": (4, 256), "small": (4, 512)}.items():
        register_architecture(f"{prefix}-{size}")(Architecture(resized(config, layers, width)))


@dataclass(frozen=True)
class StartOptions:
    """Model"""

    arch: str | None = option(
        None, "Start from random weights; `lmkit inspect` lists the names.", aliases=("-a",)
    )
    model: str | None = option(
        None,
        "Start from this model folder, save folder or hub name.",
        aliases=("--finetune-from-model",),
        path="model",
    )
    keep_layers: int | None = option(
        None,
        "Make a student of so many evenly spaced blocks of the --model, or of its encoder. "
        "The --model may then be left out, if it is the --teacher.",
        minimum=1,
    )
    keep_decoder_layers: int | None = option(None, "The same for its decoder.", minimum=1)
    pretrained_layers: int | None = option(
        None,
        "Keep only the embeddings and so many first blocks of the --model; the rest start afresh.",
        minimum=0,
    )
    fast: bool = option(
        False, "Train the --arch with modern parts and Muon, and not as its paper did."
    )
    paper_init: bool | None = option(
        None, "In pretrain or --stage 1, draw all new weights at random, as the paper did."
    )


@dataclass(frozen=True)
class SizeOptions:
    """Model"""

    layers: int | None = option(None, "Blocks in each stack.", minimum=1)
    decoder_layers: int | None = option(
        None, "Blocks in the decoder, if not as many as in the encoder.", minimum=1
    )
    width: int | None = option(None, "Size of a token's state.", minimum=1)
    heads: int | None = option(None, "Attention heads. Default: one per 64 of width.", minimum=1)
    ffn_width: int | None = option(
        None, "Feed-forward size. Default: in proportion to the width.", minimum=1
    )
    positions: int | None = option(None, "Longest sequence that the model can read.", minimum=8)
    rotary: bool | None = option(None, "Rotary positions in the place of the family's own.")
    gated_ffn: bool | None = option(
        None, "A gate in the feed-forward layer, which by default is then a third narrower."
    )
    pre_norm: bool | None = option(None, "Normalise before each branch, and not after its sum.")

    def apply(self, config: ModelConfig) -> ModelConfig:
        chosen = {name: value for name, value in asdict(self).items() if value is not None}
        if self.decoder_layers and not config.decoder_layers:
            refuse(["decoder_layers"], f"the family {config.family}, which has one stack")
        for name in config.built_in:
            if chosen.pop(name, True) is False:
                raise LmkitError(f"the family {config.family} cannot do without {flag(name)}")
        sized = resized(config, self.layers or config.layers, self.width or config.width)
        if not self.width:
            sized = replace(sized, heads=config.heads, ffn_width=config.ffn_width)
        if not self.layers:
            sized = replace(sized, decoder_layers=config.decoder_layers)
        if chosen.get("gated_ffn"):
            # Its three matrices then hold about as many weights as the usual two.
            sized = replace(sized, ffn_width=16 * max(round(sized.ffn_width / 24), 1))
        return checked_config(asdict(sized) | chosen)


@dataclass(frozen=True)
class DropoutOptions:
    """Model"""

    dropout: float | None = option(
        None, "Rate of each dropout that the model has; 0 turns all off.", minimum=0, maximum=0.99
    )
    attention_dropout: float | None = option(None, "On attention weights.", minimum=0, maximum=0.99)
    activation_dropout: float | None = option(
        None, "Inside the feed-forward layer.", minimum=0, maximum=0.99
    )
    head_dropout: float | None = option(
        None, "In a task's head.", aliases=("--pooler-dropout",), minimum=0, maximum=0.99
    )

    def changes(self, config: ModelConfig) -> dict[str, float]:
        given = {name: rate for name, rate in asdict(self).items() if rate is not None}
        in_use = ["dropout", *(name for name in asdict(self) if getattr(config, name))]
        return ({} if self.dropout is None else dict.fromkeys(in_use, self.dropout)) | given
