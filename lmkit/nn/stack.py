"""Adds positions and segments to token vectors, and runs the blocks over them."""

from itertools import cycle

import torch
from torch import Tensor, nn

from lmkit.kernels.dropout import Dropout
from lmkit.nn.attention import Plan
from lmkit.nn.block import Parts
from lmkit.nn.packed import Packed


class Stack(nn.Module):
    def __init__(self, parts: Parts, depth: int, reads_source: bool = False) -> None:
        super().__init__()
        config = parts.config
        self.depth, self.offset = depth, config.position_offset
        self.scale = config.width**0.5 if config.scale_embeddings else 1.0
        self.positions = parts.positions()
        self.segments = nn.Embedding(config.segments, config.width) if config.segments else None
        self.input_norm = parts.norm() if config.embedding_norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(parts.blocks(depth, reads_source))
        self.output_norm = parts.norm() if config.pre_norm else nn.Identity()

    def embed(self, x: Tensor, tokens: Packed) -> Tensor:
        added = (
            self.positions(tokens.positions + self.offset) if self.positions else x.new_zeros(())
        )
        x = torch.add(added.to(x.dtype), x, alpha=self.scale)
        if self.segments is not None:
            x = x + self.segments(tokens.segments.clamp(max=self.segments.num_embeddings - 1))
        return self.dropout(self.input_norm(x))

    def forward(
        self, vectors: Tensor, tokens: Packed, plan: Plan, layers: tuple[int, ...] = ()
    ) -> Tensor:
        """The states of `layers`, side by side, or else of the last. The embeddings are layer 0."""
        wanted = [layer % (self.depth + 1) for layer in layers or (-1,)]
        x, last = self.embed(vectors, tokens), max(wanted)
        states = {0: x}
        for layer, block in zip(range(1, last + 1), cycle(self.blocks)):
            x = block(
                x, tokens.positions, plan, layer - 1, tokens.wanted if layer == last else None
            )
            if layer in wanted:
                states[layer] = self.output_norm(x) if layer == self.depth else x
        return states[last] if len(wanted) == 1 else torch.cat([states[n] for n in wanted], dim=1)
