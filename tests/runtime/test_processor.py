"""Which build and which precision each kind of processor gets."""

import pytest
import torch

import lmkit
from lmkit.runtime import processor
from lmkit.runtime.devices import DeviceOptions, place
from tests.peers import random_peer

ZEN_3 = "avx2 fma3 f16c"
ICE_LAKE = f"{ZEN_3} avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni"
ZEN_4 = f"{ICE_LAKE} avx512_bf16"


@pytest.mark.parametrize(
    ("maker", "features", "asked", "build", "used", "dtype"),
    [
        ("AMD", ZEN_3, "bf16", "avx2", "fp32", torch.float32),
        ("Intel", ICE_LAKE, "bf16", "vnni", "fp32", torch.float32),
        ("Intel", ZEN_4, "bf16", "bf16", "fp32", torch.float32),
        ("AMD", ZEN_4, "bf16", "bf16", "bf16", torch.float32),
        ("AMD", ZEN_4, "fp16", "bf16", "fp32", torch.float32),
        ("Intel", f"{ZEN_4} amx_bf16", "bf16", "bf16", "bf16", torch.bfloat16),
        ("Arm", "neon bf16", "bf16", "portable", "bf16", torch.bfloat16),
    ],
)
def test_a_slower_precision_gives_way_to_fp32_and_says_so(
    maker, features, asked, build, used, dtype, monkeypatch, caplog
):
    capabilities = dict.fromkeys(features.split(), True) | {"cpu_name": maker}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(processor, "file_of", str)
    monkeypatch.delenv("LMKIT_KERNELS", raising=False)
    for name in ("is_amd", "chosen_build"):
        monkeypatch.setattr(processor, name, getattr(processor, name).__wrapped__)
    processor._say_that_it_lacks.cache_clear()
    _, placement = (place(DeviceOptions("cpu", asked)) for _ in range(2))
    assert (processor.chosen_build(), placement.precision, placement.dtype) == (build, used, dtype)
    assert caplog.text.count(f"no fast {asked}") == (used != asked)


def test_a_model_in_native_bf16_is_near_fp32_whatever_its_batch(native_bf16, kernels, tmp_path):
    kernels("native")
    random_peer("t5", tmp_path)
    texts = ["w5 w6 w7 w8", "w9", "w10 w11"]
    exact, narrow = (lmkit.load(tmp_path, precision=each) for each in ("fp32", "bf16"))
    wanted, found = exact.encode(texts), narrow.encode(texts)
    assert 1e-5 < abs(found - wanted).max() < 0.05 * abs(wanted).max()
    assert (found[1] == narrow.encode(texts[1])).all()
    assert narrow.generate(texts, max_len=1) == exact.generate(texts, max_len=1)


@pytest.mark.parametrize("family", ["bert", "t5", "mpnet", "modernbert"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_no_bit_of_a_vector_depends_on_its_batch(family, precision, kernels, tmp_path):
    if kernels("native") and processor.chosen_build() == "portable":
        pytest.skip("an encoder's matmuls are torch's here")
    random_peer(family, tmp_path)
    texts = [" ".join(f"w{5 + n % 9}" for n in range(count)) for count in (1, 3, 20, 21, 29)]
    model = lmkit.load(tmp_path, precision=precision)
    assert (model.encode(texts) == [model.encode(text) for text in texts]).all()
