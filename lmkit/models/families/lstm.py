"""The baseline of GPT's paper: one layer of 2,048 LSTM units in the Transformer's place."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.kernels.dropout import Dropout
from lmkit.models.families.gpt import GPT, Gpt
from lmkit.models.sizes import Architecture, resized
from lmkit.nn.config import ModelConfig
from lmkit.nn.packed import PackedTokens
from lmkit.nn.parts import Parts
from lmkit.nn.recurrent import Lstm
from lmkit.registry import register_architecture, register_family


@dataclass(frozen=True)
class LstmConfig(ModelConfig):
    """An LSTM's configuration, in which `ffn_width` is the number of units."""

    ffn_ratio: ClassVar[float] = 2048 / 768

    def check(self) -> None:
        if self.rotary or self.gated_ffn or self.pre_norm or self.lora_rank:
            raise LmkitError(
                "an LSTM takes none of --rotary, --gated-ffn, --pre-norm and --lora-rank"
            )


class _Recurrence(nn.Module):
    """An LSTM layer, projected to the width of the embedding so that it can give the logits."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        config = parts.config
        self.lstm = Lstm(config.width, config.ffn_width)
        self.dropout = Dropout(config.dropout)
        self.projection = parts.linear(config.ffn_width, config.width)
        self.norm = parts.norm(config.width)

    def forward(self, x: Tensor, tokens: PackedTokens, *_: Any) -> Tensor:
        states = self.dropout(self.lstm.over(x, tokens.lengths))
        return self.norm(self.projection(states).to(x.dtype))


@register_family("lstm")
class LstmBaseline(Gpt):
    Config, hf_layouts, can_decode = LstmConfig, (), False

    def positions(self) -> None:
        return None

    def relative_positions(self, in_decoder: bool) -> nn.Module:
        """A layer gets the tokens themselves, to see where their sequences end."""
        return nn.Identity()

    def self_attention(self, layer: int) -> Any:
        return _Recurrence(self)

    def feed_forward(self) -> nn.Module:
        return nn.Identity()


LSTM = replace(
    LstmConfig(**asdict(GPT)), family="lstm", layers=1, ffn_width=2048, embedding_norm=True
)
register_architecture("lstm")(Architecture(LSTM))
register_architecture("lstm-tiny")(Architecture(resized(LSTM, 1, 128)))
