"""A run is planned, watched, and kept safe from a lack of disk or memory and from divergence."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lmkit
from lmkit.training.divergence import LossTrend
from lmkit.training.parallel import ModelWithLoss
from lmkit.training.plan import bytes_in
from lmkit.training.train_step import TrainStep
from tests.serving.server import eventually
from tests.support import (
    LMKIT,
    SMALL,
    assert_same_weights,
    logged,
    one_thread,
    sentences,
    snapshot,
    write_lines,
)

GPT = ("--arch gpt-tiny --tokens-per-sample 32", SMALL)


@pytest.mark.parametrize(
    "options",
    [
        "--arch bert-tiny --max-update 10",
        "--arch bart-tiny --max-update 6 --save-interval-updates 2 --keep-checkpoints 9",
        "--arch gpt-tiny --max-epoch 3 --optimizer muon --keep-every 4 --keep-checkpoints 2",
    ],
)
def test_a_dry_run_writes_nothing_and_foretells_the_run(options, corpus, cli):
    command, before = ("pretrain", corpus, options, "--total-batch-size 16"), snapshot(corpus)
    plan = json.loads(cli(*command, "--dry-run --json").out)
    assert (list(Path().iterdir()), snapshot(corpus)) == ([], before)
    said = cli(*command).err
    assert plan["disk_bytes"] == pytest.approx(bytes_in(Path("checkpoints")), rel=0.02)
    assert plan["updates"] == logged("checkpoints", "train")[-1]["update"]
    assert f"{plan['parameters']:,} parameters" in said
    assert f"lr {plan['options']['lr']:.3g}," in said
    assert min(plan["seconds"], plan["memory_bytes"]) > 0


def test_a_dry_run_reads_raw_files_and_leaves_a_begun_run_as_it_is(pretrained, cli):
    write_lines("rows.csv", ["text,label", *(f"{x},{len(x) % 2}" for x in sentences(20))])
    command = "finetune --task classification --train rows.csv --valid-fraction 0.2 --max-update 4"
    command = command, "--model", pretrained("bert")
    assert re.search(r"^--lr \S+$.*^updates +4$", cli(*command, "--dry-run").out, re.M | re.S)
    assert [path.name for path in Path().iterdir()] == ["rows.csv"]
    cli(*command, "--stop-time-hours 0")
    before = snapshot(".")
    assert "resuming" in cli(*command, "--dry-run").err
    assert snapshot(".") == before
    assert "--dry-run" in cli.fails(*command, "--json")


def test_a_dry_run_measures_the_largest_batch_of_the_run(pretrained, cli, monkeypatch):
    rows = [f"{text},{len(text) % 2}" for text in [*sentences(40), " ".join(sentences(6))]]
    write_lines("rows.csv", ["text,label", *rows])
    sizes, plain = [], TrainStep._forward

    def noting(step, module, batch, scales):
        sizes.append(batch.input_tokens)
        return plain(step, module, batch, scales)

    monkeypatch.setattr(TrainStep, "_forward", noting)
    command = "finetune --task classification --train rows.csv --batch-size 2 --max-epoch 1 --model"
    cli(command, pretrained("bert"), "--dry-run")
    measured, sizes[:] = max(sizes), []
    cli(command, pretrained("bert"))
    assert measured == max(sizes) > 2 * sizes[0]


def test_the_options_of_a_plan_give_the_same_run(corpus):
    asked = {"arch": "gpt-tiny", "layers": 1, "width": 32, "tokens_per_sample": 32, "max_epoch": 1}
    options = lmkit.pretrain(corpus, **asked, dry_run=True).options
    lmkit.pretrain(corpus, **options | {"save_dir": "resolved"})
    assert_same_weights(lmkit.pretrain(corpus, **asked), "resolved")


def test_a_run_whose_checkpoints_cannot_fit_is_refused_before_any_update(corpus, cli, monkeypatch):
    command = "pretrain", corpus, *GPT, "--max-update 4"
    size = json.loads(cli(*command, "--dry-run --json").out)["disk_bytes"]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * size))
    assert "keep fewer checkpoints" in cli.fails(*command, "--keep-every 1")
    assert not Path("checkpoints").exists()
    cli(*command)


def test_milestones_outlast_the_latest_checkpoints(corpus, cli):
    often = "--save-interval-updates 1 --keep-checkpoints 2 --keep-every 3"
    cli("pretrain", corpus, *GPT, "--max-update 8", often)
    kept = sorted(path.name[-1] for path in Path("checkpoints").glob("checkpoint_?"))
    assert kept == ["3", "6", "7", "8"]


def test_an_update_that_lacks_memory_is_made_from_smaller_parts(corpus, cli, monkeypatch):
    command = "pretrain", corpus, *GPT, "--dropout 0 --attention-dropout 0 --adam-eps 1e-4"
    command += ("--max-update 3 --total-batch-size 16",)
    cli(*command, "--save-dir roomy")
    forward = ModelWithLoss.forward

    def cramped(self, batch, scales):
        loss, terms = forward(self, batch, scales)
        if batch.size > 5 and loss.requires_grad:
            loss.backward()  # Some gradients are there already when memory runs out.
            torch.empty(1 << 50)
        return loss, terms

    monkeypatch.setattr(ModelWithLoss, "forward", cramped)
    assert "micro-batches of 128 tokens" in cli(*command).err
    assert_same_weights("roomy", "checkpoints", 1e-5)
    assert "out of memory" in cli.fails(*command, "--max-tokens 512 --save-dir chosen")


def test_a_loss_that_blows_up_leaves_the_last_good_checkpoint(corpus, cli):
    command = "pretrain", corpus, *GPT, "--batch-size 4 --lr-scheduler constant --warmup-updates 0"
    command += ("--save-interval-updates 10 --keep-checkpoints 1",)
    cli(*command, "--max-update 20")
    good = {name: snapshot(f"checkpoints/checkpoint_{name}") for name in ("last", "best", 20)}
    assert "diverged" in cli.fails(*command, "--max-update 45 --lr 3")
    assert all(line["loss"] for line in logged("checkpoints", "train")), "it stayed finite"
    assert {name: snapshot(f"checkpoints/checkpoint_{name}") for name in good} == good
    assert "lower --lr to go on from update 20" in cli("inspect checkpoints").out
    assert "at update 20" in cli(*command, "--max-update 45").err


def test_a_spike_passes_and_noise_is_no_divergence():
    def is_above(losses):
        trend, found = LossTrend(), []
        for number, loss in enumerate(losses, 1):
            trend.add(loss)
            found.append(bool(trend.updates_above))
            if number % 5 == 0 and not found[-1]:
                trend.note_checkpoint()
        return found

    torch.manual_seed(0)
    assert not any(is_above((30 * torch.randn(3000) ** 2).tolist()))
    spiked = is_above([3.0] * 50 + [9.0] * 20 + [3.0] * 50)
    assert (spiked[49], spiked[69], spiked[-1]) == (False, True, False)
    assert is_above([5.5] * 50 + [7.3] * 100)[-1]


def test_inspect_tells_a_live_run_from_one_that_was_killed_or_has_finished(corpus, cli):
    options = ["pretrain", str(corpus), *GPT[0].split(), *SMALL, "--batch-size", "1"]
    command = [*LMKIT, *options, "--max-update", "1000000", "--log-interval", "50"]
    with subprocess.Popen(command, env=one_thread(), stderr=subprocess.PIPE, text=True) as run:
        try:
            assert re.search(r"\d (min|s|days) left", next(x for x in run.stderr if "train |" in x))
            live = r"running, at update [\d,]+ of 1,000,000 \(0%\), about .* left"
            eventually(lambda: re.search(live, cli("inspect checkpoints").out))
        finally:
            run.kill()
    assert "checkpoints: stopped" in cli("inspect checkpoints").out
    cli(options, "--max-update 2 --save-dir ended")
    assert not re.search("running|stopped", cli("inspect ended").out)


def test_a_curves_axis_has_its_real_values(cli):
    Path("run").mkdir()
    lines = ({"split": "train", "update": n, "loss": x} for n, x in enumerate((5.764, 5, 4.377)))
    write_lines("run/metrics.jsonl", map(json.dumps, lines))
    rows = [line for line in cli("inspect run").lines if line.startswith("│")]
    assert re.fullmatch(r"│ ?·.*│ 5\.764", rows[0])
    assert re.fullmatch(r"│.*· ?│ 4\.377", rows[-1])
