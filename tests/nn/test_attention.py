"""Each plan, under each rule that a block can state, against one mask over all the tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lmkit.generation.kv_cache import DecodeAttention, PrefillAttention, QueryRows
from lmkit.nn.attention import AttentionRule, PackedAttention
from lmkit.nn.packed import NEVER_A_KEY, PackedTokens
from tests.support import assert_agree, leaves

SLOPES = torch.tensor([0.3, -0.1])[:, None, None]


def position_bias(query, key, distances):
    """It uses all that DeBERTa's and T5's do."""
    return SLOPES * distances.clamp(-4, 4) + query[..., :1] * key[..., :1].mT * distances.sign()


RULES = {
    "usual": {},
    "scale": {"scale": 1.0},
    "window": {"window": 5},
    "bias": {"bias": position_bias},
    "all": {"scale": 0.2, "window": 9, "bias": position_bias},
}


def asked(rate, bias=None, **rule):
    return AttentionRule(rate, **rule), bias


def reference(qkv, visible, positions, scale=0.5, window=10_000, bias=lambda *_: 0):
    query, key, value = qkv.permute(1, 2, 0, 3)
    distances = positions - positions[:, None]
    scores = scale * query @ key.mT + bias(query, key, distances)
    weights = scores.masked_fill(~visible | (distances.abs() > window), -torch.inf).softmax(-1)
    return (weights @ value).transpose(0, 1)


@pytest.mark.parametrize("order", ["bidirectional", "causal", "ranked"])
@pytest.mark.parametrize(("rate", "build"), [(0.0, "native"), (0.0, "torch"), (0.1, "torch")])
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_whole_sequences(order, rate, build, rule, monkeypatch, kernels):
    kernels(build)
    # With dropout the other kernel runs; it must agree too, if nothing is in fact dropped.
    monkeypatch.setattr("lmkit.kernels.attention.dropout", lambda x, rate: x)
    lengths = [3, 200, 1, 17, 190, 17, 60]
    tokens, owner = (
        PackedTokens.of([[0] * size for size in lengths]),
        np.repeat(np.arange(7), lengths),
    )
    positions = tokens.positions.numpy()
    as_query = as_key = positions * (order == "causal")
    if order == "ranked":
        as_query = np.random.default_rng(0).integers(5, size=len(owner)) * (positions % 5 > 0)
        as_key = np.where(positions % 5 == 3, NEVER_A_KEY, as_query)
        tokens = replace(tokens, ranks=np.stack([as_query, as_key]))
    (qkv,) = leaves((len(owner), 3, 2, 4))
    plan = PackedAttention(tokens, order == "causal")
    assert len(plan.padding.rows) > 1
    visible = torch.tensor((owner[:, None] == owner) & (as_key <= as_query[:, None]))
    ours = plan.attend(0, qkv.unbind(1), *asked(rate, **rule))
    assert_agree(ours, reference(qkv, visible, tokens.positions, **rule), [qkv])


def test_a_window_scores_pairs_in_proportion_to_the_length(monkeypatch):
    pairs = []

    def counting(query, key, *rest):
        pairs.append(len(query) * query.size(2) * key.size(2))
        return query

    monkeypatch.setattr("lmkit.nn.attention.attention", counting)
    for length in (1024, 8192):
        plan = PackedAttention(PackedTokens.of([[0] * length]), False)
        plan.attend(0, torch.zeros(3, length, 2, 4).unbind(), AttentionRule(0, window=64))
    assert pairs == [1024 * 192, 8192 * 192]


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("build", ["torch", "native"])
def test_the_cache_as_beams_branch_and_inputs_leave(rule, build, kernels):
    kernels(build)
    torch.manual_seed(0)
    beams, lengths, cache = 3, [7, 2, 4], [torch.zeros(200, 2, 2, 4)]
    prompts, free = torch.randn(sum(lengths), 3, 2, 4), torch.randperm(199) + 1
    first, free = free.tensor_split([len(prompts)])
    prefill = PrefillAttention(
        PackedTokens.of([[0] * size for size in lengths]), True, None, cache, first
    )
    prefill.attend(0, prompts.unbind(1), *asked(0, **rule))
    entries = torch.nn.utils.rnn.pad_sequence(first.split(lengths), True, padding_side="left")
    entries = entries.repeat_interleave(beams, 0)
    pasts = [prompt for prompt in prompts.split(lengths) for _ in range(beams)]
    for step in range(14):
        new, (fresh, free) = torch.randn(len(pasts), 3, 2, 4), free.tensor_split([len(pasts)])
        entries = torch.cat([entries, fresh[:, None]], 1)
        plan = DecodeAttention(cache, [QueryRows(entries, entries[:0], fresh)])
        ours = plan.attend(0, new.unbind(1), *asked(0, **rule))
        pasts = [torch.cat([past, each[None]]) for past, each in zip(pasts, new, strict=True)]
        expected = [
            reference(x, torch.tensor(True), torch.arange(len(x)), **rule)[-1] for x in pasts
        ]
        torch.testing.assert_close(ours, torch.stack(expected))
        parents = torch.arange(len(pasts)) // beams * beams + torch.randint(beams, (len(pasts),))
        parents = parents[beams if step == 6 else 0 :]
        entries, pasts = entries[parents], [pasts[parent] for parent in parents]
