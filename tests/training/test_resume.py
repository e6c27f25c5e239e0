import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.data.examples import Examples
from lmkit.engine.engine import Engine
from lmkit.training import run_folder as save_folder
from lmkit.training.train_step import TrainStep
from tests.support import (
    LMKIT,
    SMALL,
    assert_same_weights,
    logged,
    one_thread,
    sentences,
    snapshot,
    weights_of,
    write_lines,
)

RUN = [*SMALL, "--tokens-per-sample", "32", "--log-interval", "3"]


def without_times(run):
    timed = ("seconds", "tokens_per_second")
    lines = logged(run, "train") + logged(run, "valid")
    return [{name: value for name, value in line.items() if name not in timed} for line in lines]


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, "the run ended too soon"
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@pytest.mark.parametrize(
    "options",
    [
        "--arch bart-tiny --tokens-per-sample 32 --max-tokens 700 --update-freq 2",
        "--arch bert-tiny --batch-size 16 --no-bias-correction",
        "--arch gpt-tiny --tokens-per-sample 32 --batch-size 40 --precision fp16",
        "--arch gpt-tiny --tokens-per-sample 32 --batch-size 40 --optimizer muon",
    ],
)
def test_stopping_after_every_update_changes_nothing(options, corpus, cli, kernels):
    if "fp16" in options:
        kernels("torch")
    command = ("pretrain", corpus, SMALL, options, "--log-interval 3 --max-update 14")
    cli(*command, "--save-dir whole")
    for _ in range(14):
        cli(*command, "--save-dir broken --stop-time-hours 0")
    assert logged("whole", "train")[-1]["epoch"] > 1
    assert_same_weights("whole", "broken")
    assert without_times("whole") == without_times("broken")


def fork_run(arguments, before=lambda: None):
    """A new process without the seconds that importing torch takes."""
    if pid := os.fork():
        return pid
    try:
        before()
        from lmkit_cli.main import main

        main([str(word) for word in arguments])
    finally:
        os._exit(1)


def lines_logged(path):
    return path.read_bytes().count(b'"train"') if path.exists() else 0


@pytest.mark.parametrize("kills", [8, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_end_in_the_weights_of_an_unbroken_run(corpus, cli, kills):
    options = f"--arch bart-tiny --batch-size 4 --max-update {15 * kills} --save-interval-updates 4"
    command = ["pretrain", corpus, *RUN, *options.split(), "--keep-checkpoints", "2"]
    cli(command, "--save-dir whole")
    rng, folder, inside_a_save = random.Random(0), Path("broken"), 0
    for kill in range(kills):
        # Counted in updates, so that the run gets on however fast the machine is.
        lines, deadline = folder / "metrics.jsonl", time.monotonic() + 200
        wanted = lines_logged(lines) + rng.randint(1, 3)
        pid = fork_run([*command, "--save-dir", folder])
        try:
            while lines_logged(lines) < wanted:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.02))
            while kill % 2 and not (folder / ".checkpoint_last.partial").exists():
                assert time.monotonic() < deadline
        finally:
            os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        inside_a_save += any(folder.glob(".checkpoint_*"))
    assert inside_a_save >= 3 * kills // 20
    assert "resuming from" in cli(command, "--save-dir", folder).err
    assert_same_weights("whole", folder)
    assert without_times("whole") == without_times(folder)
    assert {path.name for path in folder.iterdir()} == {
        path.name for path in Path("whole").iterdir()
    }


def test_a_kill_between_the_two_renames_loses_nothing(corpus, cli):
    command = ("pretrain", corpus, "--arch gpt-tiny", RUN, "--max-update 2")
    cli(*command, "--stop-time-hours 0")
    before = lmkit.load("checkpoints").score("The cat sees the dog.")
    Path("checkpoints/checkpoint_last").rename("checkpoints/.checkpoint_last.previous")
    assert lmkit.load("checkpoints").score("The cat sees the dog.") == before
    assert "resuming from checkpoints/checkpoint_last at update 1" in cli(*command).err
    cli(*command, "--save-dir whole")
    assert_same_weights("whole", "checkpoints")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
def test_signals_save_and_exit(name, corpus, cli):
    command = [
        "pretrain",
        str(corpus),
        "--arch",
        "gpt-tiny",
        *RUN,
        "--max-update",
        "100000",
        "--save-interval",
        "0",
    ]
    process = subprocess.Popen(
        [*LMKIT, *command, "--num-workers", "1"],
        env=one_thread(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        wait_for(Path("checkpoints/metrics.jsonl").exists, process)
        assert "another run is writing to checkpoints" in cli.fails(command)
        os.killpg(process.pid, getattr(signal, name))
        _, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 128 + getattr(signal, name)
    assert "Traceback" not in errors
    update = json.loads(Path("checkpoints/checkpoint_last/training.json").read_text())["update"]
    assert f"saved at update {update}" in errors
    assert f"at update {update}" in cli(command, "--stop-time-hours 0").err


def test_full_disk_keeps_the_previous_checkpoint(corpus, cli, monkeypatch):
    command = ("pretrain", corpus, "--arch gpt-tiny", RUN, "--max-update 4")
    cli(*command, "--save-dir whole")
    cli(*command, "--stop-time-hours 0")
    before = snapshot("checkpoints/checkpoint_last")
    with monkeypatch.context() as patch:

        def fill_up(tensors, path):
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        patch.setattr(save_folder, "save_tensors", fill_up)
        message = cli.fails(*command)
    assert "No space left on device" in message
    assert "previous checkpoint is intact" in message
    assert snapshot("checkpoints/checkpoint_last") == before
    assert not list(Path("checkpoints").glob(".checkpoint*"))
    cli(*command)
    assert_same_weights("whole", "checkpoints")


def test_the_systems_own_refusal_to_write_is_explained(corpus, cli):
    resource = pytest.importorskip("resource")
    command = ["pretrain", str(corpus), "--arch", "gpt-tiny", *RUN, "--max-update", "4"]
    cli(command, "--stop-time-hours 0")
    before = snapshot("checkpoints/checkpoint_last")
    result = subprocess.run(
        [*LMKIT, *command],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert result.returncode == 1
    assert "error: cannot save to checkpoints" in result.stderr
    assert "File too large" in result.stderr
    assert snapshot("checkpoints/checkpoint_last") == before


def test_resuming_builds_no_earlier_batch(corpus, cli, monkeypatch):
    command = ("pretrain", corpus, "--arch bart-tiny", RUN, "--batch-size 2")
    cli(*command, "--max-update 30")
    built = []
    original = lmkit.training.data_loader.DataLoader._built
    monkeypatch.setattr(
        "lmkit.training.data_loader.DataLoader._built",
        lambda feed, plan: built.append(plan) or original(feed, plan),
    )
    cli(*command, "--max-update 31")
    assert [plan.position for plan in built] == [62]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--seed 2", "--seed was 1 and is now 2"),
        ("--optimizer muon", "--optimizer was adam"),
        ("--arch bart-mini", "--arch was bart-tiny"),
        ("--dropout 0.3", "--dropout was unset"),
        ("--noise delete", "--noise was infill,permute and is now delete"),
        ("--task masked-seq2seq", "--task was denoising"),
        ("--criterion label-smoothed-cross-entropy", "--criterion was cross-entropy"),
        ("--best-checkpoint-metric hidden_nll_loss", "--best-checkpoint-metric was loss"),
    ],
)
def test_a_change_that_makes_another_run_is_refused_by_name(change, named, corpus, cli):
    command = ("pretrain", corpus, "--arch bart-tiny", RUN, "--max-update 3")
    cli(*command, "--stop-time-hours 0")
    before = snapshot("checkpoints")
    assert named in cli.fails(*command, change)
    assert snapshot("checkpoints") == before


def test_a_run_resumes_after_moving_with_its_model_and_without_it(corpus, cli, pretrained):
    def run(home, options="", model="base", runner=cli):
        places = f"--model {home}/{model} --save-dir {home}/run"
        return runner("pretrain", corpus, "--max-update 3", places, options)

    for name in ("base", "other"):
        shutil.copytree(pretrained("gpt"), f"here/{name}")
    run("here", "--stop-time-hours 0")
    Path("here").rename("there")
    assert "--model was" in run("there", model="other", runner=cli.fails)
    assert "at update 1" in run("there", "--stop-time-hours 0").err
    shutil.rmtree("there/base")
    assert "at update 2" in run("there").err


def test_other_changes_are_honoured(corpus, cli, monkeypatch):
    command = ("pretrain", corpus, "--arch gpt-tiny", RUN, "--lr-scheduler constant")
    cli(*command, "--max-update 3 --batch-size 2")
    assert "is finished" in cli(*command, "--max-update 3 --batch-size 2").err
    assert "--lr was" in cli.fails(*command, "--max-update 3 --batch-size 2 --lr 0.5")
    result = cli(*command, "--max-update 6 --batch-size 5 --lr 0.0123")
    assert "--batch-size was 2 and is now 5" in result.err
    first, second = logged("checkpoints", "train")
    assert (second["lr"], second["tokens"] - first["tokens"]) == (0.0123, 3 * 5 * 32)
    monkeypatch.setattr(TrainStep, "update", None)
    cli(*command, "--max-update 6 --batch-size 5 --lr 0.0123")


@pytest.mark.parametrize("sizes", [(2, 8), (8, 2)])
def test_epochs_stay_epochs_when_the_batch_changes(sizes, corpus, cli):
    run = ("pretrain", corpus, "--arch gpt-tiny --max-epoch 2 --tokens-per-sample 512", SMALL)
    cli(*run, f"--batch-size {sizes[0]} --save-dir whole")
    for size in (*sizes[:1] * 3, sizes[1]):
        cli(*run, f"--batch-size {size} --stop-time-hours 0")
    cli(*run, f"--batch-size {sizes[1]}")
    ends = [logged(name, "valid")[-1] for name in ("whole", "checkpoints")]
    assert [(end["epoch"], end["tokens"]) for end in ends] == [(2, ends[0]["tokens"])] * 2


@pytest.mark.parametrize("update", [2, 4])
@pytest.mark.parametrize("part", ["losses", "scores"])
def test_a_stop_does_not_wait_for_validation_which_is_made_up_for(part, update, cli, monkeypatch):
    write_lines("pairs.tsv", ["source\ttarget", *(f"{text}\t{text}" for text in sentences(400))])
    command = (
        "finetune --task translation --arch bart-tiny --train pairs.tsv --valid pairs.tsv",
        "--max-update 4 --batch-size 50 --save-interval-updates 2 --max-len 2 --beam 2",
        SMALL,
    )
    cli(*command, "--save-dir whole")
    owner, name = (Examples, "batch") if part == "losses" else (Engine, "generate")
    original = getattr(owner, name)

    def signalling(self, *given):
        has_begun = part == "scores" or not torch.is_grad_enabled()
        done = Path("checkpoints/metrics.jsonl").exists() and logged("checkpoints", "valid")
        if has_begun and bool(done) == (update == 4):
            signal.raise_signal(signal.SIGTERM)
        return original(self, *given)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, signalling)
        stopped = cli.run(*command)
    assert stopped.code == 128 + signal.SIGTERM
    assert f"saved at update {update}" in stopped.err
    assert f"valid | update {update}" not in stopped.err
    cli(*command)
    assert_same_weights("whole", "checkpoints")
    assert without_times("whole") == without_times("checkpoints")
    torch.testing.assert_close(
        *(weights_of(x, "checkpoint_best") for x in ("whole", "checkpoints"))
    )
