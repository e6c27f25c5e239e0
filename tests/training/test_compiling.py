"""Graphs are traced on the meta device, which knows FlashAttention's shapes."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import lmkit
from lmkit.checkpoints.loading import load_bundle
from lmkit.nn.block import Block
from lmkit.nn.packed import PackedTokens
from lmkit.runtime import devices
from lmkit.training import compiling, defaults, parallel
from tests.support import SMALL, set_cpu_traits


@pytest.mark.parametrize(("arch", "kinds"), [("gpt-tiny", 1), ("bert-tiny", 1), ("bart-tiny", 2)])
def test_each_kind_of_block_is_one_graph_for_batches_of_any_length(
    arch, kinds, corpus, monkeypatch
):
    run = lmkit.pretrain(corpus, arch=arch, layers=3, width=32, heads=2, max_update=1, batch_size=2)
    model = load_bundle(str(run)).model.to("meta", torch.bfloat16).train().requires_grad_()
    monkeypatch.setitem(devices._TRAITS, "meta", devices.DeviceTraits())
    monkeypatch.setattr("lmkit.nn.attention.has_flash", lambda device: True)
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    torch.compiler.reset()
    compiling.compile_blocks([each for each in model.modules() if isinstance(each, Block)], True)

    def packed(lengths):
        ids = torch.empty(sum(lengths), dtype=torch.int64, device="meta")
        return PackedTokens(
            ids=ids, positions=ids.clone(), segments=ids.clone(), lengths=np.array(lengths)
        )

    for lengths in ([5, 9, 21], [30, 7, 7, 12, 2], [11, 40], [6] * 20):
        source = packed([2 * length + 1 for length in lengths]) if kinds == 2 else None
        # With fullgraph, a break in a graph is an error, and so is a graph past this limit.
        with torch._dynamo.config.patch(recompile_limit=kinds):
            model(packed(lengths), source).sum().backward()
    assert counter.frame_count >= kinds


@pytest.mark.parametrize(
    ("options", "works", "is_compiled"),
    [
        ("--max-update 1", True, False),
        ("--max-update 1 --compile", True, True),
        ("--max-update 1 --compile", False, False),
        ("--max-update 1000000", True, True),
        ("--max-update 1000000", False, False),
        ("--max-update 1000000 --no-compile", True, False),
    ],
)
def test_a_long_run_is_compiled_by_default(options, works, is_compiled, corpus, cli, monkeypatch):
    set_cpu_traits(monkeypatch, work_that_repays_compiling=1e12)
    calls = []
    monkeypatch.setattr(defaults, "can_compile", lambda device: works)
    monkeypatch.setattr(parallel, "compile_blocks", lambda *given: calls.append(given))
    cli("pretrain", corpus, "--arch gpt-tiny --batch-size 2 --stop-time-hours 0", SMALL, options)
    assert bool(calls) == is_compiled
