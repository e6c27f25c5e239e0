"""Adds positions and segments to token vectors, and runs the blocks over them."""

from typing import Any

import torch
from torch import Tensor, nn

from lmkit.kernels.dropout import Dropout
from lmkit.nn.attention import AttentionPlan
from lmkit.nn.packed import PackedTokens
from lmkit.nn.parts import Parts


class Stack(nn.Module):
    """An encoder or a decoder, without its token embedding."""

    def __init__(self, parts: Parts, depth: int, has_cross_attention: bool = False) -> None:
        super().__init__()
        config, width = parts.config, parts.table_width
        self.depth, self.offset = depth, config.position_offset
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        self.positions = parts.positions()
        self.segments = nn.Embedding(config.segments, width) if config.segments else None
        self.input_norm = parts.norm(width) if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.input_projection = parts.input_projection()
        self.relative_positions = parts.relative_positions(has_cross_attention)
        self.blocks = nn.ModuleList(parts.blocks(depth, has_cross_attention))
        self.output_norm = parts.norm(config.width) if config.pre_norm else nn.Identity()

    def layers(self) -> list[Any]:
        """The block of each layer."""
        blocks = list(self.blocks)
        return [blocks[layer * len(blocks) // self.depth] for layer in range(self.depth)]

    def embed(self, x: Tensor, tokens: PackedTokens) -> Tensor:
        # The sums are taken in place, as each copy of a pass' states adds to the peak of memory.
        if self.positions:
            x = self.positions(tokens.positions + self.offset).to(x.dtype).add_(x, alpha=self.scale)
        else:
            x = x * self.scale
        if self.segments is not None:
            x += self.segments(tokens.segments.clamp(max=self.segments.num_embeddings - 1))
        # The states stay as wide as the tables' numbers, whatever the matmuls are taken in.
        return self.input_projection(self.dropout(self.input_norm(x))).to(x.dtype)

    def forward(
        self,
        vectors: Tensor,
        tokens: PackedTokens,
        plan: AttentionPlan,
        layers: tuple[int, ...] = (),
    ) -> Tensor:
        """The states of `layers`, side by side, or else of the last. The embeddings are layer 0."""
        wanted = [layer % (self.depth + 1) for layer in layers or (-1,)]
        x, last = self.embed(vectors, tokens), max(wanted)
        states = {}
        positions = self.relative_positions(tokens) if self.relative_positions else tokens.positions
        for layer, block in enumerate(self.layers()[:last], 1):
            if layer - 1 in wanted:
                states[layer - 1] = x.clone()  # A fused block overwrites its input.
            x = block(x, positions, plan, layer - 1, tokens.wanted if layer == last else None)
        states[last] = self.output_norm(x) if last == self.depth else x
        return states[last] if len(wanted) == 1 else torch.cat([states[n] for n in wanted], dim=1)
