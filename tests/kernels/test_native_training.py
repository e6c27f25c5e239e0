"""The native kernels of a training step against torch, gradients included."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lmkit.kernels import linear
from lmkit.kernels.activations import activate
from lmkit.kernels.cpu.attention import native_attention
from lmkit.kernels.cpu.matmul import PackedWeight, native_matmul
from lmkit.kernels.muon import Muon, roughly_orthogonal
from lmkit.kernels.rotary import rotated_qkv
from lmkit.nn.layers import ACTIVATIONS
from tests.kernels.test_native import build, draws, same_threads_afterwards
from tests.support import assert_agree, leaves

__all__ = ["build", "same_threads_afterwards"]
SIZES = [1, 2, 15, 17, 64, 181, 257, 400]


def test_products(build):
    for rows, inputs, outputs in draws(40, SIZES, SIZES, SIZES):
        x, weight, bias = given = leaves((rows, inputs), (outputs, inputs), (outputs,))
        ours = linear._Native.apply(x, weight / 20, bias, "fp32")
        assert_agree(ours, F.linear(x, weight / 20, bias), given)
        total = native_matmul(x, PackedWeight(weight / 20), total=torch.ones(rows, outputs))
        torch.testing.assert_close(total, 1 + x @ weight.T / 20, rtol=1e-4, atol=1e-4)


def test_products_in_bf16_round_both_sides_and_nothing_else(build):
    for rows, inputs, outputs in draws(20, SIZES, SIZES, SIZES):
        x, weight, bias = given = leaves((rows, inputs), (outputs, inputs), (outputs,))
        ours, grad = linear._Native.apply(x, weight, bias, "bf16"), torch.randn(rows, outputs)
        a, w, g = (each.detach().bfloat16().float() for each in (x, weight, grad))
        torch.testing.assert_close(
            (ours, *torch.autograd.grad(ours, given, grad)),
            (a @ w.T + bias, g @ w, g.T @ a, grad.sum(0)),
            rtol=1e-4,
            atol=1e-4,
        )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name, build):
    activation, (x,) = ACTIVATIONS[name](), leaves((700, 2 * 37))
    assert_agree(activate(3 * x, activation, False), activation(3 * x), [x])
    assert_agree(activate(x, activation, True), activation(x[:, :37]) * x[:, 37:], [x])


def test_rotations(build):
    for width in (2, 24, 64, 70):
        (x,), angles = leaves((9, 3, 2, width)), torch.randn(9, width // 2)
        turn = torch.stack([angles.cos(), angles.sin()]).tile(2)
        turned = torch.complex(*x[:, :2].chunk(2, 3)) * (1j * angles).exp()[:, None, None]
        expected = torch.cat([torch.cat([turned.real, turned.imag], 3), x[:, 2:]], 1)
        assert_agree(torch.stack(rotated_qkv(x, turn), 1), expected, [x])


def plain_attention(qkv, lengths, causal, kept=None):
    sides = (lengths[0], lengths[1], lengths[1])
    results = []
    for q, k, v in zip(
        *(x.split(n.tolist()) for x, n in zip(qkv, sides, strict=True)), strict=True
    ):
        scores = torch.einsum("qhw,khw->hqk", q, k) / q.size(2) ** 0.5
        if causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        weights = scores.softmax(2) * (1 if kept is None else kept)
        results.append(torch.einsum("hqk,khw->qhw", weights, v))
    return torch.cat(results)


def test_attention_to_itself_and_to_a_source(build):
    rng = np.random.default_rng(0)
    for heads, width, kind in draws(24, [1, 3], [3, 16, 64, 70], ["free", "causal", "source"]):
        lengths = rng.choice([1, 2, 7, 16, 49, 65, 130], (2, 3))
        lengths[1] = lengths[1] if kind == "source" else lengths[0]
        qkv = leaves(*((lengths[side].sum(), heads, width) for side in (0, 1, 1)))
        ours = native_attention(qkv, tuple(lengths), 0, kind == "causal")
        assert_agree(ours, plain_attention(qkv, lengths, kind == "causal"), qkv)


def test_attention_drops_the_same_weights_in_both_passes(build):
    qkv, lengths = leaves(*[(100, 2, 100)] * 3), (np.array([100]),) * 2
    # With even weights and these values, the result is the mask itself.
    zeros, each_key = torch.zeros(100, 2, 100), torch.eye(100)[:, None].repeat(1, 2, 1)
    torch.manual_seed(1)
    kept = 100 * native_attention([zeros, zeros, each_key], lengths, 0.3).transpose(0, 1)
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.02)
    assert kept.mean() == pytest.approx(1, abs=0.03)
    assert not torch.equal(*kept)
    torch.manual_seed(1)
    ours = native_attention(qkv, lengths, 0.3)
    assert_agree(ours, plain_attention(qkv, lengths, False, kept), qkv)


def test_muon_takes_the_same_step_with_either_matmul(build, kernels):
    found = []
    for _ in range(2):
        weights = leaves((40, 90), (90, 40))
        sum(weight.sin().sum() for weight in weights).backward()
        Muon(weights, lr=1.0).step()
        kernels("torch")
        found.append(weights)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(40, 90), (90, 40), (40, 40)])
def test_quick_muon_keeps_the_directions_and_evens_their_strengths(shape):
    left, _, right = torch.linalg.svd(leaves(shape)[0].detach(), full_matrices=False)
    strengths = torch.logspace(-3, -4.9, 40)
    found = left.T @ roughly_orthogonal(left * strengths @ right) @ right.T
    torch.testing.assert_close(found, found.diag().diag(), rtol=0, atol=0.01)
    assert 0.1 < found.diag().min() < found.diag().max() < 1.9
    assert not roughly_orthogonal(torch.zeros(shape)).any()
