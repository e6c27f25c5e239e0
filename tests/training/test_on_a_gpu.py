"""What only a real card can show. `pytest --stand-in` shows that these tests would run on one."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lmkit.nn import attention
from lmkit.training.train_step import TrainStep
from tests import stand_in
from tests.device_commands import TRAINING, USING, make_inputs
from tests.release.runs import DURATION
from tests.support import SMALL, assert_same_weights, logged

pytestmark = pytest.mark.gpu
CARD = "--device cuda"
# These add a bias to the scores, or mask them in their own way, which the flash kernel cannot.
WITHOUT_FLASH = ("permuted", "multitask", "deberta", "mpnet", "t5")
# lmkit shards only among several workers, so this worker is told that it has company.
ALONE_BUT_SHARDED = """
import sys, torch.distributed as dist
from dataclasses import replace
from lmkit.training import parallel
from lmkit_cli.main import main

def as_if_among_many(self, objective, sample, options, workers, start=parallel.Parallel.__init__):
    start(self, objective, sample, options, replace(workers, world_size=2))

def with_one(objective, blocks, workers, shard=parallel._shard):
    shard(objective, blocks, replace(workers, world_size=1))

parallel.Parallel.__init__, parallel._shard = as_if_among_many, with_one
dist.init_process_group(sys.argv[1], store=dist.HashStore(), rank=0, world_size=1)
main(sys.argv[2:])
"""


@pytest.fixture
def is_real(request):
    return not request.config.getoption("--stand-in")


@pytest.fixture
def on_card(cli, is_real):
    def run(*parts):
        with contextlib.nullcontext() if is_real else stand_in.in_use():
            return cli(*parts, CARD)

    return run


def last_loss(run):
    return logged(run, "train")[-1]["loss"]


def with_wide_heads(command):
    """The stored models' two heads become one of width 8, the least that the flash kernel takes."""
    make_inputs(*command.split())
    for path in (*Path().glob("models/*/config.json"), Path("bart/config.json")):
        stored = json.loads(path.read_text())
        stored["model"]["heads"] = 1
        path.write_text(json.dumps(stored))
    return command.replace("--heads 2", "--heads 1")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [name for name in TRAINING if "16" not in name])
def test_each_task_learns_as_on_a_cpu(name, precision, cli, on_card, is_real, monkeypatch):
    run = (with_wide_heads(TRAINING[name]), DURATION, "--precision", precision)
    cli(*run, "--device cpu --save-dir host")
    calls, kernel = [], attention.flash_attention
    monkeypatch.setattr(
        attention, "flash_attention", lambda *x, **named: calls.append(1) or kernel(*x, **named)
    )
    on_card(*run, "--save-dir card")
    assert last_loss("card") == pytest.approx(last_loss("host"), rel=0.05, abs=0.01)
    has_kernel = not is_real or torch.cuda.get_device_capability() >= (8, 0)
    assert bool(calls) == (has_kernel and name not in WITHOUT_FLASH)


@pytest.mark.parametrize("name", USING)
def test_each_task_answers(name, cli, on_card):
    command = with_wide_heads(USING[name])
    assert len(on_card(command).lines) == len(cli(command, "--device cpu").lines) > 0


@pytest.mark.parametrize("arch", ["gpt-tiny", "bert-tiny", "bart-tiny"])
def test_a_run_resumes_with_its_dropout(arch, corpus, on_card):
    run = ("pretrain", corpus, SMALL, f"--arch {arch} {DURATION} --dropout 0.1")
    on_card(*run, "--save-dir whole")
    on_card(*run, "--save-dir resumed --stop-time-hours 0")
    on_card(*run, "--save-dir resumed")
    # A card adds gradients in no fixed order.
    assert_same_weights("whole", "resumed", 1e-4)


@pytest.mark.parametrize("arch", ["gpt-tiny", "bert-tiny", "bart-tiny"])
def test_a_run_compiles(arch, corpus, on_card, is_real):
    if not is_real:
        pytest.skip("the compiler has no code for the stand-in")
    run = ("pretrain", corpus, SMALL, f"--arch {arch} {DURATION}")
    torch.compiler.reset()
    on_card(*run, "--save-dir plain")
    on_card(*run, "--save-dir compiled --compile")
    assert last_loss("compiled") == pytest.approx(last_loss("plain"), rel=0.01)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_nccl_with_one_worker(sharding, corpus, cli, is_real):
    """With no card, the same program runs on the CPU over gloo."""
    device, backend = ("cuda", "nccl") if is_real else ("cpu", "gloo")
    run = ["pretrain", str(corpus), *SMALL, "--arch", "bart-tiny", "--device", device]
    cli(run, DURATION, "--save-dir alone")
    command = [sys.executable, "-c", ALONE_BUT_SHARDED, backend, *run, *DURATION.split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*command, "--sharding", sharding], check=True, env=environment)
    assert last_loss("checkpoints") == pytest.approx(last_loss("alone"), rel=0.01)


@pytest.mark.parametrize("arch", ["gpt-tiny", "bert-tiny", "bart-tiny"])
def test_gpu_is_not_waited_for_inside_an_update(arch, corpus, cli, is_real, monkeypatch):
    if not is_real:
        pytest.skip("the stand-in counts its waits in tests of its own")

    def switching(function, mode):
        return lambda *given: torch.cuda.set_sync_debug_mode(mode) or function(*given)

    # From an update's first forward pass until its gradient's norm is read, a wait is an error.
    monkeypatch.setattr(TrainStep, "_seed_dropout", switching(TrainStep._seed_dropout, "error"))
    monkeypatch.setattr(torch.Tensor, "tolist", switching(torch.Tensor.tolist, "default"))
    options = f"--arch {arch} --max-update 3 --batch-size 4 --update-freq 2 --log-interval 1"
    cli("pretrain", corpus, SMALL, options, CARD)
    assert len(logged("checkpoints", "train")) == 3


@pytest.mark.parametrize("arch", ["gpt-tiny", "bert-tiny", "bart-tiny"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_gpu_follows_cpu(arch, precision, corpus, cli, on_card):
    run = ("pretrain", corpus, SMALL, f"--arch {arch} --max-update 20 --dropout 0 --batch-size 8")
    cli(*run, "--tokens-per-sample 32 --device cpu --save-dir host")
    on_card(*run, f"--tokens-per-sample 32 --precision {precision} --save-dir card")
    host, card = (logged(each, "valid")[-1]["loss"] for each in ("host", "card"))
    assert card == pytest.approx(host, rel=0.03)
