"""Everything that decides which Transformer is built."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lmkit.errors import LmkitError
from lmkit.options import option

_MAX_LAYERS = 1000
_MAX_WIDTH = 1 << 17


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture. The defaults are BART's."""

    ffn_ratio: ClassVar[float] = 4
    """How many times wider the feed-forward layer is than the states, in a resized model."""
    built_in: ClassVar[tuple[str, ...]] = ()
    """Those of rotary, gated_ffn and pre_norm that a family always has, in a form of its own."""

    family: str = option("bart", "Supplies the stacks, the heads and the input layouts.")
    vocab_size: int = option(50265, "Rows of the token table.", minimum=1, maximum=1 << 24)
    layers: int = option(6, "Blocks in the stack or encoder.", minimum=1, maximum=_MAX_LAYERS)
    decoder_layers: int = option(0, "Blocks in the decoder.", minimum=0, maximum=_MAX_LAYERS)
    source_vocab_size: int = option(
        0, "Rows of the sources' own token table; 0 is none.", minimum=0, maximum=1 << 24
    )
    source_layers: int = option(
        0, "Blocks between that table and the encoder.", minimum=0, maximum=_MAX_LAYERS
    )
    width: int = option(768, "Size of a token's state.", minimum=1, maximum=_MAX_WIDTH)
    heads: int = option(12, "Attention heads.", minimum=1, maximum=_MAX_WIDTH)
    ffn_width: int = option(3072, "Feed-forward size.", minimum=1, maximum=4 * _MAX_WIDTH)
    positions: int = option(1024, "Longest sequence.", minimum=4, maximum=1 << 20)
    position_offset: int = option(2, "Table row of the first position.", minimum=0, maximum=1024)
    sinusoidal: bool = option(False, "Fixed positions instead of learned ones.")
    segments: int = option(0, "Rows of the segment table.", minimum=0, maximum=1024)
    separators: int = option(2, "RoBERTa's and BART's ends between texts.", minimum=1, maximum=2)
    scale_embeddings: bool = option(False, "Multiply token vectors by the width's square root.")
    embedding_norm: bool = option(True, "Normalise the summed embeddings.")
    pre_norm: bool = option(False, "Normalise before each branch, and after the last block.")
    norm_eps: float = option(1e-5, "Epsilon of layer normalisation.", minimum=0)
    activation: Literal["gelu", "gelu-tanh", "relu", "silu"] = option(
        "gelu", "Of the feed-forward layer."
    )
    causal: bool = option(False, "A single stack reads left to right.")
    dropout: float = option(0.1, "On embeddings and branches.", minimum=0, maximum=1)
    attention_dropout: float = option(0.1, "On attention weights.", minimum=0, maximum=1)
    activation_dropout: float = option(0.0, "Inside the feed-forward layer.", minimum=0, maximum=1)
    head_dropout: float = option(0.0, "In a task's head.", minimum=0, maximum=1)
    output_layers: tuple[int, ...] = option(
        (), "Layers whose states are joined as the output; 0 is the embeddings. Empty: the last."
    )
    lora_rank: int = option(0, "Of the low-rank adapters; 0 is none.", minimum=0, maximum=4096)
    lora_alpha: float = option(0.0, "Adapters are scaled by alpha / rank.", minimum=0)
    lora_dropout: float = option(0.0, "On an adapter's input.", minimum=0, maximum=1)
    lora_targets: tuple[str, ...] = option((), "The matrices that have adapters.")
    rotary: bool = option(False, "Rotary positions in the place of the family's own.")
    gated_ffn: bool = option(False, "The feed-forward layer has a gate.")

    def check(self) -> None:
        """Refuse settings that do not go together."""
        if self.width % self.heads:
            raise LmkitError(f"--width {self.width} must be a multiple of --heads {self.heads}")
        if (self.rotary or "rotary" in self.built_in) and self.width // self.heads % 2:
            raise LmkitError("rotary positions need an even number as --width over --heads")
