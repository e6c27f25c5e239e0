"""A device that needs no hardware. It refuses tensors of the host, and counts the host's waits.

`python -m tests.stand_in FILE` runs each line of FILE on it as an lmkit command, and prints a JSON
object for each. A process can have only one such device, and cannot lose it again.
"""

import contextlib
import io
import json
import sys
import traceback
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

import torch
import torch.nn.functional as F
from lmkit_cli.main import main
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from lmkit.engine.engine import Engine
from lmkit.generation.scheduler import Scheduler
from lmkit.kernels.cuda import graphs as replay
from lmkit.runtime import devices
from lmkit.training.train_step import TrainStep
from lmkit.training.trainer import Trainer

aten, NAME = torch.ops.aten, "standin"
TRANSFERS = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# The host has to see the values for these, or the size of the result.
READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)
waits = Counter()


class Remote(torch.Tensor):
    """Its values lie in `values_on_host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        remote = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=f"{NAME}:0", **layout
        )
        remote.values_on_host = values
        return remote

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.values_on_host})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


class Graph:
    """Like CUDA's, it repeats the device's operations on the same memory, without the Python."""

    open = None

    @classmethod
    def capture(cls, work, pool):
        graph = cls.open = cls()
        graph.calls, graph.pool = [], lambda: None
        try:
            return graph, work()
        finally:
            cls.open = None

    def replay(self):
        waits["replays"] += 1
        with _disable_current_modes():
            for call, places in self.calls:
                for place, value in zip(tree_leaves(places), tree_leaves(call()), strict=True):
                    if place is not None and place.data_ptr() != value.data_ptr():
                        place.copy_(value)


class Event:
    """Waiting for it leaves the device idle only if no work was queued after it."""

    def record(self):
        self.place = waits["queued"]

    def synchronize(self):
        waits["all"] += self.place == waits["queued"]


def run(function, args, kwargs):
    kind, target = function.overloadpacket, kwargs.get("device")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    has_remote = any(isinstance(x, Remote) for x in tensors)
    is_for_device = target.type == NAME if target else has_remote
    if not (has_remote or is_for_device):
        return function(*args, **kwargs)
    # As on a GPU, the host may hold a single number, and the indices into a device's tensor.
    checked = [args[0], *args[2:3]] if kind in INDEXING else tensors
    strays = [x for x in checked if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim]
    if strays and kind not in TRANSFERS:
        raise RuntimeError(f"{function} got a tensor of the host, of shape {list(strays[0].shape)}")
    is_masked = kind is aten.index and any(x is not None and x.dtype == torch.bool for x in args[1])
    comes_back = kind in TRANSFERS and (args[0].is_cpu if kind is aten.copy_ else not is_for_device)
    is_awaited = kind in READS or is_masked or comes_back
    waits["all"] += is_awaited and not kwargs.get("non_blocking")
    waits["queued"] += kind not in (*TRANSFERS, aten.clone, aten.detach)
    if Graph.open and (is_awaited or strays or (kind in TRANSFERS and not has_remote)):
        raise RuntimeError(f"{function} needs the host, which a graph cannot have")

    plain_args, plain_kwargs = tree_map_only(Remote, lambda x: x.values_on_host, (args, kwargs))
    call = partial(function, *plain_args, **plain_kwargs | ({"device": "cpu"} if target else {}))
    result = call()
    if Graph.open:
        Graph.open.calls.append((call, result))
    if comes_back:
        return result
    wrapped = tree_map_only(torch.Tensor, Remote, result)
    return return_and_correct_aliasing(function, args, kwargs, wrapped) if has_remote else wrapped


class OnDevice(TorchDispatchMode):
    """Also sees the calls that make a device's first tensors."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


def count_waits_in(owner, name, found):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        before, result = waits["all"], original(*args, **kwargs)
        found[name].append(waits["all"] - before)
        return result

    setattr(owner, name, counted)


def lstm_cell(from_input, from_state, cell, input_bias=0, state_bias=0):
    opening, forgetting, news, showing = (from_input + from_state + input_bias + state_bias).chunk(
        4, 1
    )
    cell = forgetting.sigmoid() * cell + opening.sigmoid() * news.tanh()
    return showing.sigmoid() * cell.tanh(), cell, cell


def flash(
    query, key, value, query_edges, key_edges, most_queries, most_keys, rate, causal, _, **options
):
    """As the kernel is documented, a sequence at a time."""
    waits["flash"] += 1
    sizes = [edges.values_on_host.diff().tolist() for edges in (query_edges, key_edges)]
    assert (query_edges.dtype, query.dtype.itemsize) == (torch.int32, 2)
    assert [max(each) for each in sizes] == [most_queries, most_keys]
    left, right = (options.get(f"window_size_{side}", -1) % 10**6 for side in ("left", "right"))
    outputs = []
    for q, k, v in zip(
        query.split(sizes[0]), key.split(sizes[1]), value.split(sizes[1]), strict=True
    ):
        q, k, v = (each.float().transpose(0, 1) for each in (q, k, v))
        seen = (
            torch.ones(q.size(1), k.size(1), dtype=bool, device=q.device)
            .triu(-left)
            .tril(0 if causal else right)
        )
        scores = (q * (options.get("scale") or q.size(2) ** -0.5) @ k.mT).masked_fill(
            ~seen, -torch.inf
        )
        outputs.append((F.dropout(scores.softmax(2), rate) @ v).transpose(0, 1))
    return (torch.cat(outputs).to(query.dtype),) * 5


def register_kernels():
    """torch has these, and autocast's rules, only for its own devices."""

    def narrowed(function, *args, **kwargs):
        dtype = torch.get_autocast_dtype(NAME)
        with torch.autocast(NAME, enabled=False):
            return function(*tree_map_only(torch.Tensor, lambda x: x.to(dtype), args), **kwargs)

    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "scaled_dot_product_attention"):
        own.impl(name, partial(narrowed, getattr(aten, name)), "AutocastPrivateUse1")
    own.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
    own.impl("_flash_attention_forward", flash, "AutogradPrivateUse1")
    return others, own


def install():
    _setup_privateuseone_for_python_backend(NAME)
    module = getattr(torch, NAME)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda device: torch.get_rng_state()
    module.set_rng_state = lambda state, device: torch.set_rng_state(state)
    module.Event = Event
    module.max_memory_allocated = lambda device: 3e9
    devices._TRAITS[NAME] = devices.DeviceTraits(loader_processes=0, peak_matmul_size=64)
    replay.capture = Graph.capture
    devices._device = lambda name: torch.device("cpu") if name == "cpu" else torch.device(NAME, 0)


@cache
def _installed():
    install()
    return register_kernels()


@contextlib.contextmanager
def in_use():
    """Any --device but the CPU is this one."""
    _installed()
    with OnDevice(), torch.autograd.set_multithreading_enabled(False):
        yield


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = defaultdict(list)
    for owner, name in (
        (Trainer, "_advance"),
        (TrainStep, "losses"),
        (Engine, "outputs"),
        (Scheduler, "_take_turn"),
    ):
        count_waits_in(owner, name, found)
    for command in Path(sys.argv[1]).read_text().splitlines():
        found.clear()
        waits.clear()
        output, error = io.StringIO(), None
        try:
            with contextlib.redirect_stdout(output), in_use():
                main(command.split())
        except SystemExit as end:
            error = end.code or None
        except Exception:
            error = traceback.format_exc()
        print(
            json.dumps(
                {
                    "error": error,
                    "output": output.getvalue(),
                    "waits": found,
                    "flash": waits["flash"],
                    "replays": waits["replays"],
                }
            ),
            flush=True,
        )
