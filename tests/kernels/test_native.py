"""Each build of the native kernels against torch, on seeded odd shapes."""

import platform
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lmkit
from lmkit.kernels import cached_attention, candidates
from lmkit.kernels.activations import activate
from lmkit.kernels.cpu import native
from lmkit.kernels.cpu.attention import native_attention, sequence_offsets
from lmkit.kernels.cpu.layers import FusedBlock, FusedLayers, NativeEmbedding, NativeLinear
from lmkit.nn.layers import ACTIVATIONS, LayerNorm, RmsNorm
from lmkit.runtime import processor

SIZES = [1, 2, 3, 7, 15, 16, 17, 63, 65, 130, 255, 257, 515, 1100]
PRECISIONS = ["fp32", "bf16", "int8"]
ROWS = [0, 1, 2, 5, 6, 7, 13, 73, 181, 400]


@pytest.fixture(params=processor.BUILDS)
def build(request, kernels):
    torch.manual_seed(0)
    return kernels(request.param)


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def draws(count, *choices):
    rng = random.Random(0)
    for _ in range(count):
        torch.set_num_threads(rng.choice([1, 1, 2, 3]))
        yield map(rng.choice, choices)


def test_products(build):
    for rows, inputs, outputs, format, is_turned in draws(
        90, ROWS, SIZES, SIZES, ["fp32", "fp16", "bf16"], [0, 1]
    ):
        weight = torch.randn(inputs, outputs).T if is_turned else torch.randn(outputs, inputs)
        weight = weight.half().float() if format == "fp16" else weight
        x, bias = torch.randn(rows, inputs + 3)[:, 3:], torch.randn(outputs) if rows % 2 else None
        layer = NativeLinear(weight, bias, "bf16" if format == "bf16" else "fp32")
        assert layer.packed.format == format
        a, w = ((each.bfloat16() if format == "bf16" else each).double() for each in (x, weight))
        expected = a @ w.T + (0 if bias is None else bias)
        torch.testing.assert_close(layer(x), expected.float(), rtol=1e-5, atol=3e-6 * inputs**0.5)
        assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@torch.no_grad()
def test_fused_layers_do_what_their_parts_do_whatever_the_batch(build):
    norms = [LayerNorm, RmsNorm, lambda width, eps: LayerNorm(width, eps, bias=False)]
    for rows, width, inner, precision, name, gated, make_norm, pre_norm in draws(
        40,
        ROWS,
        SIZES[3:-1],
        SIZES,
        ["fp32", "bf16", "int8"],
        [*ACTIVATIONS],
        [0, 1],
        norms,
        [0, 1],
    ):
        first, second = (
            NativeLinear(
                torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs), precision
            )
            for inputs, outputs in [(width, inner << gated), (inner, width)]
        )
        norm, x = make_norm(width, 0.01), torch.randn(rows, width) + 3
        for weight in norm.parameters():
            weight.normal_()
        sides = (norm, None) if pre_norm else (None, norm)
        fused = FusedLayers(second, first, name, gated, *sides)
        hidden = first(norm(x) if pre_norm else x)
        hidden = ACTIVATIONS[name]()(hidden[:, :inner]) * (hidden[:, inner:] if gated else 1)
        expected = x + second(hidden) if pre_norm else norm(x + second(hidden))
        # In a narrow precision, the last bit of an input can decide which way it is rounded.
        errors = (fused(x, x) - expected).abs()
        assert (errors < (1e-4 if precision == "fp32" else 0.2)).all()
        assert (errors > 1e-4).sum() <= 0.5 * errors.numel()
        assert torch.equal(fused(x, x)[-1:], fused(x[-1:], x[-1:]))


def test_a_fused_block_does_what_torch_does_whatever_the_batch(build):
    for count, heads, head_width, inner, pre_norm, causal in draws(
        20, [1, 2, 9], [1, 3], [5, 32, 41], SIZES[:-1], [False, True], [False, True]
    ):
        theirs = torch.nn.TransformerEncoderLayer(
            heads * head_width, heads, inner, 0, "gelu", norm_first=pre_norm
        ).requires_grad_(False)
        attention, norms = theirs.self_attn, (theirs.norm1, theirs.norm2)
        qkv = NativeLinear(attention.in_proj_weight, attention.in_proj_bias.normal_(), "fp32")
        output, first, second = (
            NativeLinear(each.weight, each.bias, "fp32")
            for each in (attention.out_proj, theirs.linear1, theirs.linear2)
        )
        before, after = (norms, [None] * 2) if pre_norm else ([None] * 2, norms)
        layers = (
            FusedLayers(qkv, before=before[0]),
            FusedLayers(output, after=after[0]),
            FusedLayers(second, first, "gelu", False, before[1], after[1]),
        )
        block = FusedBlock(layers, heads, None, False)
        lengths = np.array(SIZES)[torch.randint(len(SIZES) - 2, (count,)).tolist()]
        x = torch.randn(lengths.sum(), heads * head_width)
        found = block(x.clone(), sequence_offsets(lengths), causal).split(lengths.tolist())
        for ours, own in zip(found, x.split(lengths.tolist()), strict=True):
            hidden = torch.ones(len(own), len(own), dtype=torch.bool).triu(1) & causal
            torch.testing.assert_close(ours, theirs(own, hidden), rtol=1e-4, atol=2e-5)
            assert torch.equal(ours, block(own, sequence_offsets([len(own)]), causal))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_product_hands_on_what_is_not_a_number(precision, build):
    weight, x = torch.ones(3, 1000), torch.ones(3, 1000)
    weight[1], weight[2, 5], x[1, 7] = -1, torch.nan, torch.nan
    x.view(torch.int32)[2, 900] = -1  # Rounding this one up would wrap it around to zero.
    found = NativeLinear(weight, None, precision)(x)
    torch.testing.assert_close(found, x @ weight.T, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_as_exact_as_fp32_and_hand_on_nan(name, build):
    x = torch.cat([torch.linspace(-30, 30, 9001), torch.tensor([-1e9, -99, 99, 1e9, torch.nan])])
    activation = ACTIVATIONS[name]()
    found, expected = activate(x[None], activation, False)[0], activation(x.double()).float()
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("odd", [1 / 3, 1e5, 1e-9, 65536.0])
def test_a_weight_is_halved_only_if_no_number_changes(odd, build):
    weight = (torch.randn(50, 300) * torch.logspace(-7, 3, 50)[:, None]).half().float()
    halved = NativeLinear(weight, None, "fp32")
    assert halved.packed.format == "fp16"
    assert torch.equal(halved(torch.eye(300)), weight.T)
    assert torch.equal(NativeEmbedding(halved).weight, weight)
    weight[-1, -1] = odd
    whole = NativeLinear(weight, None, "fp32")
    assert torch.equal(whole(torch.eye(300)), weight.T)
    assert torch.equal(NativeEmbedding(whole).weight, weight)
    with pytest.raises(IndexError):
        whole.packed.rows(torch.tensor([50]))


def test_int8_is_close_in_every_row_whatever_its_neighbours_hold(build):
    for rows, inputs, outputs in draws(30, ROWS, SIZES[4:], SIZES[7:]):
        weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
        x = torch.randn(rows, inputs) * torch.logspace(-2, 3, rows)[:, None]
        layer, expected = NativeLinear(weight, bias, "int8"), F.linear(x, weight, bias)
        assert ((layer(x) - expected).norm(dim=1) < 0.03 * (expected - bias).norm(dim=1)).all()
        assert torch.equal(layer(x)[-1:], layer(x[-1:]))
        assert torch.equal(layer(torch.zeros(1, inputs))[0], bias)


def test_attention_in_sequences(build):
    for count, heads, width, causal, in_bf16 in draws(
        50, [1, 3], [1, 3], [1, 6, 41, 64, 260], [False, True], [False, True]
    ):
        lengths = np.array(SIZES)[torch.randint(len(SIZES) - 1, (count,)).tolist()]
        qkv, settings = torch.randn(lengths.sum(), 3, heads, width), (0, causal, None, in_bf16)
        found = native_attention(qkv.unbind(1), (lengths, lengths), *settings)
        for ours, part in zip(*(x.split(lengths.tolist()) for x in (found, qkv)), strict=True):
            expected = F.scaled_dot_product_attention(*part.permute(1, 2, 0, 3), is_causal=causal)
            tolerances = {"rtol": 1e-4, "atol": 0.04 if in_bf16 else 1e-5}
            torch.testing.assert_close(ours, expected.transpose(0, 1), **tolerances)
            assert (ours - expected.transpose(0, 1)).abs().mean() < 0.004
        assert torch.equal(ours, native_attention(part.unbind(1), (lengths[-1:],) * 2, *settings))


def test_attention_with_a_bias_by_distance_and_a_window(build):
    for heads, window, causal, in_bf16 in draws(
        20, [1, 3], [None, 0, 5, 64], [False, True], [False, True]
    ):
        lengths = np.array(SIZES)[torch.randint(len(SIZES) - 2, (3,)).tolist()]
        qkv, reach = torch.randn(lengths.sum(), 3, heads, 24), int(lengths.max()) - 1
        table = torch.randn(heads, 2 * reach + 1)
        if window is not None:
            table[:, torch.arange(-reach, reach + 1).abs() > window] = -torch.inf
        settings = (0, causal, None, in_bf16, table, window)
        found = native_attention(qkv.unbind(1), (lengths, lengths), *settings)
        for ours, part in zip(*(x.split(lengths.tolist()) for x in (found, qkv)), strict=True):
            distances = torch.arange(len(part)) - torch.arange(len(part))[:, None]
            bias = table[:, distances + reach].masked_fill((distances > 0) & causal, -torch.inf)
            expected = F.scaled_dot_product_attention(*part.permute(1, 2, 0, 3), bias)
            tolerances = {"rtol": 1e-4, "atol": 0.04 if in_bf16 else 1e-5}
            torch.testing.assert_close(ours, expected.transpose(0, 1), **tolerances)


def attention_cases(count, device="cpu"):
    """With plain softmax attention's results, a group at a time."""
    for groups, queries, heads, width, length, is_biased, is_half in draws(
        count,
        [1, 2, 9],
        [1, 2, 3, 4, 5, 7, 18],
        [1, 3, 17],
        [1, 6, 16, 41, 64, 64, 80],
        SIZES[:10],
        [0, 1],
        [0, 1],
    ):
        cache = torch.randn(50, 2, heads, width).to(torch.float16 if is_half else torch.float32)
        query = torch.randn(groups * queries, 3, heads, width)[:, 1]
        entries = torch.randint(1, 50, (groups, length))
        entries[torch.arange(length) < torch.randint(length, (groups, 1))] = cached_attention.BLANK
        bias = torch.randn(groups if length % 2 else 1, heads, length) * is_biased
        expected = []
        for own, numbers, added in zip(
            query.split(queries), entries, bias.expand(groups, -1, -1), strict=True
        ):
            keys, values = cache[numbers[numbers > 0]].float().permute(1, 2, 0, 3)
            scores = 0.4 * own.transpose(0, 1) @ keys.mT + added[:, None, numbers > 0]
            expected.append((scores.softmax(2) @ values).transpose(0, 1))
        given = (query.to(device), cache.to(device), entries.to(device), 0.4)
        yield (*given, bias.to(device) if is_biased else None), torch.cat(expected).to(device)


def test_attention(build):
    for (query, cache, entries, *rest), expected in attention_cases(60):
        found = cached_attention.native_attend(query, cache, entries, *rest)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        if rest[1] is None:
            alone = cached_attention.native_attend(
                query[-1:], cache, F.pad(entries[-1:], (3, 0)), *rest
            )
            assert torch.equal(found[-1:], alone)


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_remembering(dtype):
    for rows, heads, width in draws(20, ROWS, [1, 3], SIZES[:10]):
        cache, both = (
            torch.randn(500, 2, heads, width).to(dtype),
            torch.randn(rows, 2, heads, width),
        )
        entries = torch.randperm(500)[:rows]
        expected = cache.index_copy(0, entries, both.to(dtype))
        cached_attention.native_write_cache(cache, entries, *both.unbind(1))
        torch.testing.assert_close(cache, expected, rtol=0, atol=1e-7)


def test_torchs_attention_in_parts(monkeypatch):
    monkeypatch.setattr(cached_attention, "_GATHERED_ON_A_CPU", 2000)
    for given, expected in attention_cases(20):
        torch.testing.assert_close(
            cached_attention.reference(*given), expected, rtol=1e-4, atol=1e-5
        )


@pytest.mark.gpu
def test_tritons_attention():
    triton_attention = pytest.importorskip("lmkit.kernels.cuda.triton_attention")
    for given, expected in attention_cases(8, "cuda"):
        found = triton_attention.triton_attend(*given)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_log_softmax(build):
    for rows, tokens, spread in draws(40, [1, 2, 7], [*SIZES, 50265], [0.1, 3, 60]):
        logits = spread * torch.randn(rows, tokens) - 20
        logits[:, 1::5] = -torch.inf
        expected = logits.double().log_softmax(1).float()
        torch.testing.assert_close(candidates.native_log_softmax(logits.clone()), expected)
        for damage in (torch.nan, torch.inf):
            for place in (0, -1):
                damaged = logits.clone()
                damaged[-1, place] = damage
                assert candidates.native_log_softmax(damaged)[-1].isnan().all()


def test_candidates(build):
    for inputs, beams, tokens in draws(40, [1, 2, 7], [1, 2, 5, 33], SIZES[1:]):
        log_probs, sums = torch.randn(inputs, beams, tokens), torch.randn(inputs, beams)
        log_probs[log_probs < -0.3], sums[0, 1:] = -torch.inf, -torch.inf
        best, places = candidates.native_candidates(log_probs, sums, 2 * beams)
        expected, their_places = candidates.reference(log_probs.clone(), sums, 2 * beams)
        assert torch.equal(best, expected)
        assert torch.equal(places[best.isfinite()], their_places[best.isfinite()])
        log_probs[-1, -1, -1] = torch.nan
        assert candidates.native_candidates(log_probs, sums, 2)[0][-1, 0].isnan()


def test_inspect_names_the_kernels_and_a_wrong_name_is_refused(kernels, monkeypatch):
    kernels("portable")
    assert "native, portable" in str(lmkit.inspect())
    kernels("torch")
    assert "native, " not in str(lmkit.inspect())
    monkeypatch.setenv("LMKIT_KERNELS", "sse")
    processor.chosen_build.cache_clear()
    with pytest.raises(
        lmkit.LmkitError, match="LMKIT_KERNELS is sse; this machine has torch, port"
    ):
        lmkit.inspect()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only this kind has several builds")
def test_the_builds_for_other_processors_compile_too(kernels):
    kernels("native")
    built = {path.name.partition(".")[0] for path in Path(native.__file__).parent.glob("*.so")}
    assert built == {f"_{name}" for name in processor.BUILDS}
