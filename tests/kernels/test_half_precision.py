import pytest
import torch
import torch.nn.functional as F

import lmkit
from lmkit.kernels import logits
from lmkit.kernels import vocabulary_loss as loss_kernels
from lmkit.kernels.cuda import flash_attention as flash
from lmkit.kernels.logits import for_matmul, fp32_matmul
from lmkit.kernels.self_check import agrees
from lmkit.kernels.vocabulary_loss import vocabulary_loss
from lmkit.progress import log
from tests.support import leaves, set_cpu_traits


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_far_from_zero_keep_their_differences(dtype):
    states, table = leaves((200, 16), (50, 16))
    with torch.no_grad():
        states[:, 0], table[:, 0] = 100, -1
    targets = torch.randint(50, (200,))
    expected = F.cross_entropy(states @ table.T, targets, reduction="none")
    with torch.autocast("cpu", dtype):
        assert (vocabulary_loss(states, table, None, targets)[1] - expected).abs().max() < 0.1


def test_a_frequent_tokens_gradient_does_not_overflow_in_fp16():
    states, table = torch.full((256, 4), 900.0), torch.zeros(9, 4, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        vocabulary_loss(states, table, None, torch.zeros(256, dtype=torch.long))[0].backward()
    assert table.grad[0].tolist() == pytest.approx([-256 * 900 * 8 / 9] * 4, rel=1e-3)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_padded_vocabulary_gives_the_same_loss_and_gradients(smoothing, monkeypatch):
    given, targets = leaves((40, 16), (50, 16), (50,)), torch.randint(50, (40,))
    results = []
    for multiple in (1, 64):
        set_cpu_traits(monkeypatch, vocabulary_multiple=multiple)
        with torch.autocast("cpu", torch.bfloat16):
            assert len(for_matmul(*given[1:])[0]) == max(multiple, 50)
            loss, each = vocabulary_loss(*given, targets, smoothing)
        results.append((loss, each, *torch.autograd.grad(loss, given)))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)


@pytest.mark.hub
def test_flan_t5_does_not_overflow_in_fp16(hub, kernels):
    kernels("torch")
    question, name = "Translate to German: The house is small.", hub("google/flan-t5-small")
    narrow, wide = (lmkit.load(name, precision=x).generate(question) for x in ("fp16", "fp32"))
    assert narrow == wide


def test_the_trial_of_a_matmul_asks_for_no_other_precision_than_the_one_in_use(monkeypatch):
    def without_bf16(x, weight):
        assert x.dtype == torch.float16
        return x.float() @ weight.float().T

    monkeypatch.setattr(logits, "_with_fp32_result", without_bf16)
    assert agrees("It", torch.device("cpu"), logits._trial_in(torch.float16))
    assert not agrees("It", torch.device("cpu"), logits._trial_in(torch.bfloat16))


@pytest.mark.gpu
def test_tritons_loss_passes_its_trial():
    pytest.importorskip("triton")
    loss_kernels._try_triton(torch.device("cuda", 0))


def test_a_fast_path_that_fails_its_trial_is_reported_once(monkeypatch):
    def wrong(device):
        torch.testing.assert_close(torch.ones(1), torch.zeros(1))

    notices, cpu = [], torch.device("cpu")
    monkeypatch.setattr(log, "warning", lambda *given: notices.append(given))
    assert [agrees("It", cpu, trial) for trial in (wrong, wrong, lambda _: None)] == [
        False,
        False,
        True,
    ]
    assert len(notices) == 1


@pytest.mark.gpu
def test_a_gpu_gives_a_product_in_fp32():
    x, weight = (each.detach().bfloat16() for each in leaves((33, 64), (50, 64)))
    found = fp32_matmul(x.cuda(), weight.cuda()).cpu()
    torch.testing.assert_close(found, x.float() @ weight.float().T, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flash_attention_passes_its_trial(dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    with torch.autocast("cuda", dtype):
        flash._try_flash(torch.device("cuda", 0))
        flash._try_compiled_flash(torch.device("cuda", 0))
