"""Published weights have outliers and layouts that random ones lack."""

import pytest
import torch

import lmkit
from lmkit.kernels.cpu import packed_linear

PROMPTS = ["The United States of", "One, two, three, four,", "Monday, Tuesday, Wednesday,"]


@pytest.mark.hub
@pytest.mark.parametrize("build", ["native", "torch"])
def test_gpt2_writes_in_int8_what_it_is_sure_of_in_fp32(build, kernels, hub):
    kernels(build)
    if not packed_linear.has_int8():
        pytest.skip("this torch has no int8 kernel")
    name = hub("distilbert/distilgpt2")
    exact, rough = (
        lmkit.load(name, precision=each).generate(PROMPTS, max_len=1) for each in ("fp32", "int8")
    )
    assert rough == exact == [" America", " five", " Thursday"]


@pytest.mark.parametrize("few_rows", [False, True])
@pytest.mark.parametrize(
    ("build", "precision"), [("native", "fp32"), ("native", "int8"), ("torch", "int8")]
)
def test_a_transposed_weight_is_packed_as_its_copy_is(build, precision, few_rows, kernels):
    kernels(build)
    torch.manual_seed(0)
    weight, x = torch.randn(96, 50).T, torch.randn(5, 96)
    if not packed_linear.has_int8():
        pytest.skip("this torch lacks the kernel")
    view, copy = (
        packed_linear.packed_linear(each, None, precision, few_rows)
        for each in (weight, weight.contiguous())
    )
    assert torch.equal(view(x), copy(x))
