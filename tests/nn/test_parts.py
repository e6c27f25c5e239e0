"""The seams that no built-in family uses yet."""

import re
from dataclasses import replace

import torch

from lmkit.nn.attention import WholeSequences
from lmkit.nn.block import Parts, SelfAttention
from lmkit.nn.config import ModelConfig
from lmkit.nn.packed import Packed
from lmkit.nn.stack import Stack

CONFIG = ModelConfig(width=8, heads=2, ffn_width=8, dropout=0.0, attention_dropout=0.0)


def states_of(stack, vectors, first_position=0):
    tokens = Packed.of([[0] * len(vectors)])
    tokens = replace(tokens, positions=tokens.positions + first_position)
    return stack(vectors, tokens, WholeSequences(tokens, False))


def test_a_shared_block_acts_as_copies_of_it_do():
    class Shared(Parts):
        def blocks(self, depth, reads_source):
            return super().blocks(1, reads_source)

    shared, copies, vectors = Stack(Shared(CONFIG), 3), Stack(Parts(CONFIG), 3), torch.randn(5, 8)
    weights = shared.state_dict()
    copies.load_state_dict({x: weights[re.sub(r"\d", "0", x)] for x in copies.state_dict()})
    assert len(weights) < len(copies.state_dict()) / 2
    assert torch.equal(states_of(shared, vectors), states_of(copies, vectors))


def test_rotary_positions_see_order_and_distance_but_not_the_start():
    class Rotating(SelfAttention):
        def project(self, x, positions):
            query, key, value = super().project(x, positions)
            turn = torch.polar(torch.ones(()), positions[:, None, None] * torch.tensor([1, 0.1]))
            pairs = (torch.complex(*each.chunk(2, -1)) * turn for each in (query, key))
            return *(torch.cat([each.real, each.imag], -1) for each in pairs), value

    class Rotary(Parts):
        def positions(self):
            return None

        def self_attention(self, layer):
            return Rotating(self, self.attention_rule(layer))

    torch.manual_seed(0)
    stack, vectors = Stack(Rotary(CONFIG), 2), torch.randn(5, 8)
    states = states_of(stack, vectors)
    torch.testing.assert_close(states_of(stack, vectors, first_position=7), states)
    assert not torch.allclose(states_of(stack, vectors.flip(0)).flip(0), states, atol=1e-3)
