"""Initial weights with which a new model attends to neighbours, and knows which tokens are alike.

From the papers' random weights, a masked token has nothing to attend by until the position
embedding has learned which positions are neighbours, and that learns nothing until one attends.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmkit.data.cooccurrence import neighbour_information
from lmkit.data.store import Ragged
from lmkit.models.draft import Draft
from lmkit.models.family import INIT_DEVIATION
from lmkit.nn.block import CrossAttention, SelfAttention
from lmkit.nn.stack import Stack

_AMPLITUDE = 2 * INIT_DEVIATION
"""The positions then have about as much of a state's length as the token has."""
_LARGEST_PAPER_WIDTH = 1024
_MOST_DIRECTIONS = 96
_SVD_FRACTION = 0.8
"""Of an embedding's variance. The rest stays random, so that no two tokens start as one."""


@torch.no_grad()
def init_from_corpus(draft: Draft, texts: Ragged) -> None:
    """Initialises a Transformer that predicts tokens. Those of --fast learn soon as they are."""
    model, config = draft.model, draft.config
    stacks: list[Any] = [each for each in model.modules() if isinstance(each, Stack)]
    # In replaced-token detection, the generator has the token vectors that both models use.
    predictor: Any = dict(model.heads.items()).get("generator", model)
    is_plain = all(
        isinstance(x.positions, nn.Embedding) and type(x.layers()[0].attention) is SelfAttention
        for x in stacks
    )
    predicts_tokens = "vocabulary" in predictor.heads
    is_relative = not (is_plain or config.decoder_layers or config.causal or draft.metadata.fast)
    if config.scale_embeddings or not (predicts_tokens and (is_plain or is_relative)):
        return
    if (bias := predictor.vocabulary_head.bias) is not None:
        logits = torch.from_numpy(np.log1p(texts.token_counts(len(bias))))
        bias.copy_(logits - logits.mean())
    embedding = predictor.embedding.weight
    ends = math.log10(math.pi / 2), math.log10(math.pi / config.positions)
    if not len(rates := torch.logspace(*ends, embedding.size(1) // 8)):
        return
    # With relative positions a model finds its neighbours by itself, and needs only the tokens.
    rates, stacks = (rates, stacks) if is_plain else (rates[:0], [])
    # A quarter of a vector is kept for the position. Over all of it, sinusoids drown the token.
    embedding[:, : 2 * len(rates)] = 0
    _embed_by_cooccurrence(embedding[:, 2 * len(rates) :], texts.sampled_values())
    for stack in stacks:
        is_decoder = bool(config.decoder_layers or config.causal) and stack is model.stack
        _attend_by_position(stack, rates, config.width, is_decoder)
    # A narrow model has a high rate, whose first steps would wipe out embeddings of the usual size.
    draft.metadata.table_scale = max(_LARGEST_PAPER_WIDTH / embedding.size(1), 1) ** 0.5
    for weight in (embedding, *(x.positions.weight for x in stacks)):
        weight *= draft.metadata.table_scale


def _embed_by_cooccurrence(vectors: Tensor, tokens: np.ndarray) -> None:
    """Give like vectors to tokens with the same neighbours: an SVD of their mutual information."""
    size, width = vectors.shape
    information = neighbour_information(tokens, size)
    directions, strengths, _ = torch.svd_lowrank(information, min(_MOST_DIRECTIONS, width, size))
    seen = torch.from_numpy(np.bincount(tokens, minlength=size) > 0)
    found = (directions * strengths.sqrt())[seen]
    spread = nn.init.orthogonal_(torch.empty(len(strengths), width), INIT_DEVIATION * width**0.5)
    found = nn.functional.normalize(found - found.mean(0)) @ spread
    vectors[seen] = _SVD_FRACTION**0.5 * found + (1 - _SVD_FRACTION) ** 0.5 * vectors[seen]


def _attend_by_position(stack: Any, rates: Tensor, width: int, is_decoder: bool) -> None:
    positions = stack.positions.weight.zero_()
    angles = torch.arange(len(positions))[:, None] * rates
    positions[:, : 2 * len(rates)] = _AMPLITUDE * torch.cat([angles.sin(), angles.cos()], 1)
    if stack.segments is not None:
        stack.segments.weight.zero_()
    inverse = _unprojection(stack, width)[: 2 * len(rates)]
    _attend_nearby(stack.layers()[0].attention, rates, inverse, is_decoder)
    for part in stack.modules():
        if isinstance(part, CrossAttention):
            _attend_to_same_position(part, inverse)


def _unprojection(stack: Stack, width: int) -> Tensor:
    """The matrix from a block's input back to the embeddings, which ALBERT has widened."""
    if not isinstance(stack.input_projection, nn.Linear):
        return torch.eye(width)
    weight = stack.input_projection.weight
    nn.init.orthogonal_(weight, gain=max(1, width / weight.size(1)) ** 0.5)
    return torch.linalg.pinv(weight)


def _attend_nearby(attention: Any, rates: Tensor, inverse: Tensor, is_decoder: bool) -> None:
    """Each head gets one distance: -1, 1, -2, 2 and so on, or in a decoder -1, -2 and so on."""
    heads = torch.arange(attention.heads)
    distances = -1 - heads if is_decoder else (heads // 2 + 1) * (2 * (heads % 2) - 1)
    keys = torch.randn(attention.heads, attention.head_width, len(inverse)) / len(inverse) ** 0.5
    # Turning a position's sinusoids by these angles gives those of the one so far from it.
    angles, (sin_part, cos_part) = distances[:, None, None] * rates, keys.chunk(2, 2)
    sin, cos = angles.sin(), angles.cos()
    queries = torch.cat([sin_part * cos - cos_part * sin, sin_part * sin + cos_part * cos], 2)
    for weight, wanted in zip(attention.qkv.weight.chunk(3), (queries, keys), strict=False):
        weight.copy_(wanted.flatten(0, 1) @ inverse)


def _attend_to_same_position(attention: Any, inverse: Tensor) -> None:
    """A decoder's position attends to the same one in the source, which is how copying starts."""
    keys = attention.kv.weight.chunk(2)[0]
    keys.copy_(torch.randn(len(keys), len(inverse)) / len(inverse) ** 0.5 @ inverse)
    attention.query.weight.copy_(keys)
