"""What only a real card can show."""

import os
import subprocess
import sys

import pytest
import torch

from tests.kernels.test_stand_in_device import TRAINING, USING
from tests.release.runs import DURATION, copy_inputs
from tests.support import ROOT, SMALL, assert_same_weights, logged

pytestmark = pytest.mark.gpu
CARD = "--device cuda"
# lmkit shards only among several workers, so this worker is told that it has company.
ALONE_BUT_SHARDED = """
import sys, torch.distributed as dist
from dataclasses import replace
from lmkit.training import parallel
from lmkit_cli.main import main

def as_if_among_many(self, objective, sample, options, workers, start=parallel.Parallel.__init__):
    start(self, objective, sample, options, replace(workers, count=2))

def with_one(objective, blocks, workers, shard=parallel._shard):
    shard(objective, blocks, replace(workers, count=1))

parallel.Parallel.__init__, parallel._shard = as_if_among_many, with_one
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
main(sys.argv[1:])
"""


def last_loss(run):
    return logged(run, "train")[-1]["loss"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [name for name in TRAINING if "16" not in name])
def test_each_task_learns_as_on_a_cpu(name, precision, cli):
    copy_inputs()
    cli(TRAINING[name], DURATION, "--device cpu --precision", precision, "--save-dir host")
    cli(TRAINING[name], DURATION, CARD, "--precision", precision, "--save-dir card")
    assert last_loss("card") == pytest.approx(last_loss("host"), rel=0.05, abs=0.01)


@pytest.mark.parametrize("name", USING)
def test_each_task_answers(name, cli):
    copy_inputs()
    assert len(cli(USING[name], CARD).lines) == len(cli(USING[name], "--device cpu").lines) > 0


@pytest.mark.parametrize("arch", ["gpt-tiny", "bert-tiny", "bart-tiny"])
def test_a_run_resumes_with_its_dropout_and_compiles(arch, corpus, cli):
    run = ("pretrain", corpus, SMALL, CARD, f"--arch {arch} {DURATION}")
    cli(*run, "--dropout 0.1 --save-dir whole")
    cli(*run, "--dropout 0.1 --save-dir resumed --stop-time-hours 0")
    cli(*run, "--dropout 0.1 --save-dir resumed")
    # A card adds gradients in no fixed order.
    assert_same_weights("whole", "resumed", 1e-4)
    torch.compiler.reset()
    cli(*run, "--save-dir plain")
    cli(*run, "--save-dir compiled --compile")
    assert last_loss("compiled") == pytest.approx(last_loss("plain"), rel=0.01)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_nccl_with_one_worker(sharding, corpus, cli):
    run = ["pretrain", str(corpus), *SMALL, *f"--arch bart-tiny {CARD} {DURATION}".split()]
    cli(run, "--save-dir alone")
    command = [sys.executable, "-c", ALONE_BUT_SHARDED, *run, "--sharding", sharding]
    subprocess.run(command, check=True, timeout=120, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert last_loss("checkpoints") == pytest.approx(last_loss("alone"), rel=0.01)
