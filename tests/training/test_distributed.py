"""Real torchrun processes over gloo."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmkit
from tests.peers import SUCCESSORS, random_peer
from tests.support import (
    SMALL,
    assert_same_weights,
    logged,
    one_thread,
    sentences,
    weights_of,
    write_lines,
)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# Several runs share one start of the workers, since starting takes most of the time.
DRIVER = """
import json, os, sys, lmkit
from lmkit.tasks.pretraining.masked_lm import MaskedLm
from lmkit.registry import register_task

@register_task("partly-frozen")
class PartlyFrozen(MaskedLm):
    def trains(self, name):
        return not name.startswith(("stack.blocks.0.attention", "stack.positions"))

from torch.distributed.tensor.debug import CommDebugMode
from lmkit.kernels.muon import Muon

def exchanging_each_matrix_once(muon, closure=None, step=Muon.step):
    with CommDebugMode() as exchanges:
        step(muon, closure)
    assert exchanges.get_total_counts() <= len(muon.param_groups[0]["params"])

Muon.step = exchanging_each_matrix_once

# As on a GPU, bf16 is autocast's.
from lmkit.runtime import processor
processor.cpu_precision, processor.has_native_bf16 = str, lambda: False

import torch.distributed as dist
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
for command, options in json.loads(sys.argv[1]):
    getattr(lmkit, command)(**options)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(*options):
    return [*TORCHRUN, "--master-addr", "127.0.0.1", "--master-port", free_port(), *options]


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    """Each case by one process with --update-freq 2, and by two under DDP and under FSDP2."""
    root = tmp_path_factory.mktemp("distributed")
    (root / "driver.py").write_text(DRIVER)
    pairs = write_lines(
        root / "pairs.tsv", ["source\ttarget", *(f"{s}\t{s[:12]}" for s in sentences(9))]
    )
    # An odd width and vocabulary make uneven shards. An epoch ends with one worker left idle.
    common = {
        "layers": 2,
        "width": 21,
        "heads": 3,
        "batch_size": 4,
        "max_epoch": 2,
        "log_interval": 1,
        "adam_eps": 1e-4,
    }
    text = {"data": str(corpus), "tokens_per_sample": 100}
    denoising = {"batch_size": None, "max_tokens": 1100, "checkpoint_activations": True}
    frozen = {"task": "partly-frozen", "sentence_task": "none", "batch_size": 17}
    translation = {"task": "translation", "train": str(pairs), "valid": str(pairs), "max_len": 5}
    matching = {"task": "embedding", "train": str(pairs), "valid": str(pairs)}
    matching["text_column"] = ["source", "target"]
    cases = {
        "denoising": ("pretrain", text | denoising | {"arch": "bart-tiny"}),
        "frozen": ("pretrain", text | frozen | {"arch": "bert-tiny"}),
        "translation": ("finetune", translation | {"arch": "bart-tiny"}),
        "in-batch": ("finetune", matching | {"arch": "bert-tiny"}),
        "fast": ("pretrain", text | {"arch": "gpt-tiny", "optimizer": "quick-muon"}),
        "muon": ("pretrain", text | {"arch": "gpt-tiny", "optimizer": "muon", "batch_size": 40}),
        "detection": ("pretrain", text | {"arch": "bert-tiny", "task": "rtd", "batch_size": 40}),
    }

    def listed(way, **options):
        return [
            (command, common | own | options | {"save_dir": str(root / f"{case}-{way}")})
            for case, (command, own) in cases.items()
        ]

    def families(way, **options):
        own = {"task": "seq2seq", "train": str(root / "words.csv"), "max_update": 2, "lr": 1e-3}
        own |= {"batch_size": 2, "adam_eps": 1e-4, "log_interval": 1} | options
        return [
            ("finetune", own | {"model": str(root / kind), "save_dir": str(root / f"{kind}-{way}")})
            for kind in SUCCESSORS
        ]

    write_lines(root / "words.csv", ["source,target", *(f"w{n} w5,w7 w{n}" for n in range(9, 17))])
    for kind in SUCCESSORS:
        random_peer(kind, root / kind)
    driver = str(root / "driver.py")
    alone = listed("one", update_freq=2) + families("one", update_freq=2)
    subprocess.run(
        [sys.executable, driver, json.dumps(alone)],
        env=one_thread(),
        check=True,
    )
    # The sharded runs stop and resume on the way, the last time under DDP.
    plan = (
        listed("ddp")
        + listed("fsdp", sharding="fsdp", stop_time_hours=0) * 2
        + listed("fsdp", sharding="fsdp")
    )
    plan += listed("mixed", sharding="fsdp", stop_time_hours=0) + listed("mixed")
    plan += families("fsdp", sharding="fsdp")
    for way in ("ddp", "fsdp"):
        plan.append(listed(f"{way}-bf16", sharding=way, precision="bf16")[2])
    command = torchrun("--nproc-per-node", "2", driver, json.dumps(plan))
    subprocess.run(
        command, env=one_thread() | {"CUDA_VISIBLE_DEVICES": ""}, check=True, timeout=400
    )
    return root


@pytest.mark.xdist_group("torchrun")
@pytest.mark.parametrize(
    "case", ["denoising", "frozen", "translation", "in-batch", "muon", "fast", "detection"]
)
@pytest.mark.parametrize("way", ["ddp", "fsdp", "mixed"])
def test_two_workers_make_the_updates_of_one(case, way, runs):
    one, two = runs / f"{case}-one", runs / f"{case}-{way}"
    assert_same_weights(one, two, 1e-5)
    for split in ("train", "valid"):
        for alone, together in zip(logged(one, split), logged(two, split), strict=True):
            for name in alone.keys() - {"split", "seconds", "tokens_per_second"}:
                assert together[name] == pytest.approx(alone[name], rel=1e-4), name


@pytest.mark.xdist_group("torchrun")
def test_each_worker_saves_its_own_share_of_the_optimiser_and_one_can_go_on(runs, corpus, cli):
    shutil.copytree(runs / "muon-fsdp", "checkpoints")
    shutil.copytree(runs / "muon-one", "one")
    files = sorted(Path("checkpoints/checkpoint_last/optimizer").iterdir())
    whole = Path("one/checkpoint_last/optimizer.safetensors").stat().st_size
    assert [file.stat().st_size / whole for file in files] == pytest.approx([0.5, 0.5], abs=0.1)
    command = "pretrain --arch gpt-tiny --optimizer muon --layers 2 --width 21 --heads 3", corpus
    command += ("--tokens-per-sample 100 --batch-size 40 --update-freq 2 --adam-eps 1e-4",)
    shutil.copytree("checkpoints", "short")
    Path("short", *files[1].parts[1:]).unlink()
    assert "incomplete" in cli.fails(*command, "--max-epoch 4 --save-dir short")
    for run in ("checkpoints", "one"):
        cli(*command, "--max-epoch 4 --save-dir", run)
    assert_same_weights("one", "checkpoints", 1e-5)


@pytest.mark.xdist_group("torchrun")
@pytest.mark.parametrize("kind", SUCCESSORS)
def test_each_later_family_shards(kind, runs):
    assert_same_weights(runs / f"{kind}-one", runs / f"{kind}-fsdp", 1e-5)


@pytest.mark.xdist_group("torchrun")
def test_weights_that_are_gathered_in_bf16_learn_alike_and_are_kept_in_fp32(runs):
    whole, sharded = (runs / f"translation-{way}-bf16" for way in ("ddp", "fsdp"))
    for theirs, ours in zip(logged(whole, "train"), logged(sharded, "train"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=0.03)
    assert {weight.dtype for weight in weights_of(sharded).values()} == {torch.float32}


@pytest.mark.xdist_group("torchrun")
def test_frozen_weights_stay_and_a_sharded_model_loads_on_one_device(runs):
    weights = weights_of(runs / "frozen-fsdp")
    assert torch.equal(weights["stack.blocks.0.attention.norm.weight"], torch.ones(21))
    assert not torch.equal(weights["stack.blocks.1.attention.norm.weight"], torch.ones(21))
    outputs = [
        lmkit.load(runs / f"translation-{way}").generate("The cat.") for way in ("one", "fsdp")
    ]
    assert outputs[0] == outputs[1]


def test_two_nodes_end_when_one_is_killed_and_one_worker_goes_on(corpus, cli):
    # Its own process numbers too, so that nothing outlives the test.
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"]).returncode:
        pytest.skip("needs Linux's namespaces")
    options = ["pretrain", str(corpus), "--arch", "gpt-tiny", *SMALL, "--tokens-per-sample", "32"]
    options += ["--batch-size", "2", "--max-update", "150", "--save-interval-updates", "5"]
    options += ["--adam-eps", "1e-4", "--sharding", "fsdp"]
    command = [*apart, sys.executable, Path(__file__).with_name("two_nodes.py"), "first", *options]
    ended = subprocess.run(command, env=one_thread(), capture_output=True, text=True, timeout=200)
    assert ended.stdout.split() == ["1"], ended.stderr
    assert "2 workers" in ended.stderr
    assert "lost contact with another worker" in ended.stderr
    assert "resuming from" in cli(options, "--update-freq 2").err
    cli(options, "--update-freq 2 --save-dir alone")
    assert_same_weights("alone", "checkpoints", 1e-5)


@pytest.mark.parametrize("name", ["generate", "predict"])
def test_two_workers_write_what_one_does(name, pretrained, classifier, cli):
    write_lines("in", sentences(23))
    command = f"{name} --input in --buffer-size 5 --output out --model".split()
    if name == "generate":
        command += [str(pretrained("bart")), *["--sampling", "--max-len", "9", "--format", "jsonl"]]
    else:
        command += [str(classifier)]
    alone = cli(command)
    expected = Path("out").read_bytes()
    if name == "generate":
        # It goes on from the first two windows, which a bad line leaves behind.
        Path("in").write_bytes("".join(f"{x}\n" for x in sentences(10)).encode() + b"\xff")
        cli.fails(command, "--overwrite")
        write_lines("in", sentences(23))
    else:
        Path("out").unlink()
    started = torchrun("--nproc-per-node", "2", "-m", "lmkit_cli", *command)
    said = subprocess.run(started, env=one_thread(), capture_output=True, text=True, check=True)
    assert Path("out").read_bytes() == expected
    assert [x for x in said.stderr.splitlines() if x.startswith("note:")] == [
        x for x in alone.err.splitlines() if x.startswith("note:")
    ]


def test_idle_cards_are_pointed_out(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert "torchrun --nproc-per-node 8" not in cli.run("predict --device cpu").err
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert "`torchrun --nproc-per-node 8 -m lmkit_cli predict ...`" in cli.run("predict").err
    monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert "all workers on one card" in cli.fails("predict --device cuda:0")
