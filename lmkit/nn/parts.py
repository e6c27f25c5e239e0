"""What a family may swap in the one block and the one stack."""

from torch import nn

from lmkit.nn.attention import AttentionRule
from lmkit.nn.block import Block, CrossAttention, FeedForward, RotaryAttention, SelfAttention
from lmkit.nn.layers import Layers
from lmkit.nn.positions import Rotations, Sinusoids

_ROTARY_BASE = 10_000.0


class Parts(Layers):
    """Makes each part. A family overrides the method of any part that differs."""

    def positions(self) -> nn.Module | None:
        """Gives what is added to the token vectors."""
        config = self.config
        if config.rotary:
            return None
        if config.sinusoidal:
            return Sinusoids(self.table_width)
        return nn.Embedding(config.positions + config.position_offset, self.table_width)

    def relative_positions(self, in_decoder: bool) -> nn.Module | None:
        """Runs once in a pass. Self-attention gets its result in the place of the positions."""
        return Rotations(self.head_width, _ROTARY_BASE) if self.config.rotary else None

    def input_projection(self) -> nn.Module:
        """Leads from the tables' width to the blocks'."""
        return nn.Identity()

    def attention_rule(self, layer: int) -> AttentionRule:
        return AttentionRule(self.config.attention_dropout)

    def self_attention(self, layer: int) -> SelfAttention:
        kind = RotaryAttention if self.config.rotary else SelfAttention
        return kind(self, self.attention_rule(layer))

    def cross_attention(self) -> nn.Module:
        return CrossAttention(self, AttentionRule(self.config.attention_dropout))

    def feed_forward(self) -> nn.Module:
        return FeedForward(self, self.config.gated_ffn)

    def blocks(self, depth: int, has_cross_attention: bool) -> list[Block]:
        """A stack's blocks. If they are fewer than `depth`, each serves a run of layers."""
        return [
            Block(
                self.self_attention(layer),
                self.cross_attention() if has_cross_attention else None,
                self.feed_forward(),
            )
            for layer in range(depth)
        ]
