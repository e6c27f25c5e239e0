"""Each fast path against a plain reference, gradients included."""

import pytest
import torch
import torch.nn.functional as F

from lmkit.kernels import linear
from lmkit.kernels import vocabulary_loss as chunked
from lmkit.kernels.cpu import packed_linear
from lmkit.kernels.dropout import dropout
from lmkit.runtime import processor
from tests.support import assert_agree, leaves, set_cpu_traits


@pytest.mark.parametrize("rows", [0, 1, 33, 300])
def test_int8_is_close_in_every_row_whatever_its_neighbours_hold(rows, monkeypatch):
    if not packed_linear.safe_levels():
        pytest.skip("this torch lacks the kernel")
    monkeypatch.setattr(packed_linear, "_NUMBERS_PER_PASS", 1)
    torch.manual_seed(0)
    layer, x = linear.Linear(96, 50), torch.randn(rows, 96) * torch.logspace(-3, 3, rows)[:, None]
    quantised, expected = (
        packed_linear.Int8Linear(layer.weight, layer.bias),
        layer(x).detach(),
    )
    errors = (quantised(x) - expected).norm(dim=1) / (expected - layer.bias).norm(dim=1)
    assert (errors < 0.02).all()
    assert torch.equal(quantised(x)[:1], quantised(x[:1]))
    assert torch.equal(quantised(torch.zeros(1, 96))[0], layer.bias)


def test_without_native_kernels_layers_stay_as_they_are(kernels):
    kernels("torch")
    model, x = torch.nn.Sequential(linear.Linear(24, 50)), torch.randn(5, 24)
    packed_linear.pack_linear_layers(model)
    assert torch.equal(model(x), F.linear(x, model[0].weight, model[0].bias))


@pytest.mark.parametrize("build", ["torch", *processor.BUILDS])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_vocabulary_loss(smoothing, weighted, build, kernels, monkeypatch):
    kernels(build)
    set_cpu_traits(monkeypatch, logits_per_chunk=1)
    inputs = leaves((600, 8), (30, 8), (30,))
    targets, weights = torch.randint(30, (600,)), torch.rand(600) if weighted else None
    loss, each = chunked.vocabulary_loss(*inputs, targets, smoothing, weights)
    logits = F.linear(*inputs)
    reference = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(each, F.cross_entropy(logits, targets, reduction="none"))
    assert_agree(loss, (reference * weights if weighted else reference).sum(), inputs)


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("build", ["torch", *processor.BUILDS])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate, build, kernels):
    kernels(build)
    torch.manual_seed(0)
    x = torch.ones(999, 1001, requires_grad=True)
    y = dropout(x, rate)
    dropped = (y == 0).flatten()
    assert dropped.float().mean() == pytest.approx(rate, abs=0.002)
    assert y.mean().item() == pytest.approx(1, abs=0.004)
    for lane in range(4):
        assert dropped[lane::4].float().mean() == pytest.approx(rate, abs=0.004)
    assert (dropped[1:] & dropped[:-1]).float().mean() == pytest.approx(rate**2, abs=0.002)
    for other in (y.roll(1, 0), y.roll(16, 1), dropout(x, rate)):
        assert ((y == 0) & (other == 0)).float().mean() == pytest.approx(rate**2, abs=0.002)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    torch.manual_seed(0)
    assert_agree(dropout(x, rate, 2 * x), y.detach() * x + 2 * x, [x])


def test_onednn_meets_few_shapes_and_gives_the_same_rows():
    shapes = set()
    for rows in [0, 1, 63, *range(1024, 2048, 3)]:
        x = torch.randn(rows, 8)
        doubled = packed_linear._in_few_shapes(lambda x: shapes.add(x.shape) or 2 * x, x)
        torch.testing.assert_close(packed_linear.GeluInPlace()(doubled), F.gelu(2 * x))
    assert len(shapes) <= 36
