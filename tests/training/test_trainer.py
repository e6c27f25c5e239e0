import math
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lmkit.criteria.cross_entropy import CrossEntropy
from lmkit.kernels.dropout import dropout
from lmkit.nn.block import FeedForward
from lmkit.training import run_folder
from lmkit.training.optimizer import Optimizer, learning_rate
from lmkit.training.options import OptimizerOptions
from lmkit.training.parallel import ModelWithLoss
from lmkit.training.train_step import TrainStep
from tests.support import (
    SMALL,
    assert_same_weights,
    keep_all_states,
    logged,
    sentences,
    snapshot,
    weights_of,
    write_lines,
)


@pytest.fixture
def pretrain(corpus, cli):
    def run(*options, runner=cli):
        return runner(
            "pretrain",
            corpus,
            "--arch bart-tiny --tokens-per-sample 32 --log-interval 1",
            SMALL,
            *options,
        )

    return run


@pytest.mark.parametrize("arch", ["bart-tiny", "bert-tiny"])
@pytest.mark.parametrize(
    "split", ["--batch-size 3 --update-freq 4", "--total-batch-size 12 --max-tokens 70"]
)
def test_an_update_does_not_depend_on_how_it_is_split(arch, split, pretrain):
    common = f"--arch {arch} --dropout 0 --max-update 3 --adam-eps 1e-3"
    pretrain(common, "--batch-size 12 --save-dir one")
    pretrain(common, split, "--save-dir many")
    assert_same_weights("one", "many", 1e-6)
    for one, many in zip(logged("one", "train"), logged("many", "train"), strict=True):
        assert (one["loss"], one["grad_norm"]) == pytest.approx(
            (many["loss"], many["grad_norm"]), rel=1e-5
        )


@pytest.mark.parametrize("option", ["--checkpoint-activations", "--num-workers 2"])
def test_options_that_change_nothing_but_cost(option, pretrain):
    pretrain("--max-update 4 --save-dir plain")
    pretrain("--max-update 4 --save-dir other", option)
    assert_same_weights("plain", "other")


def test_compiled_training_agrees(pretrain):
    common = "--arch gpt-tiny --max-update 3 --dropout 0 --adam-eps 1e-3"
    pretrain(common, "--save-dir plain")
    pretrain(common, "--save-dir compiled --compile")
    assert_same_weights("plain", "compiled", 1e-5)


@pytest.mark.parametrize(
    ("precision", "build"), [("bf16", "torch"), ("fp16", "torch"), ("bf16", "native")]
)
def test_mixed_precision_follows_fp32(precision, build, pretrain, kernels, native_bf16):
    kernels(build)
    pretrain("--max-update 12 --batch-size 4 --save-dir full")
    pretrain("--max-update 12 --batch-size 4 --save-dir half --precision", precision)
    full, half = (logged(run, "valid")[-1]["loss"] for run in ("full", "half"))
    assert half != full
    assert half == pytest.approx(full, rel=0.03)
    assert {weight.dtype for weight in weights_of("half").values()} == {torch.float32}


def spoil(monkeypatch, calls):
    """Make the loss infinite in these training steps."""
    original, seen = CrossEntropy.__call__, []

    def spoiled(self, *arguments):
        seen.extend([None] * torch.is_grad_enabled())
        factor = math.inf if torch.is_grad_enabled() and len(seen) in calls else 1
        return {name: total * factor for name, total in original(self, *arguments).items()}

    monkeypatch.setattr(CrossEntropy, "__call__", spoiled)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_bad_gradient_skips_its_update(optimizer, pretrain, monkeypatch):
    spoil(monkeypatch, {2})
    result = pretrain("--max-update 4 --batch-size 4 --optimizer", optimizer)
    assert "update 2 skipped" in result.err
    assert logged("checkpoints", "train")[-1]["skipped"] == 1
    assert (
        load_file("checkpoints/checkpoint_last/optimizer.safetensors")["embedding.weight.step"] == 3
    )


def test_lasting_bad_gradients_stop_the_run_and_keep_the_good_checkpoint(
    pretrain, cli, monkeypatch
):
    pretrain("--max-update 50 --batch-size 4 --stop-time-hours 0")
    before = snapshot("checkpoints/checkpoint_last")
    spoil(monkeypatch, range(100))
    assert "diverged" in pretrain(
        "--max-update 50 --batch-size 4 --save-interval-updates 2", runner=cli.fails
    )
    assert snapshot("checkpoints/checkpoint_last") == before


def test_weights_that_overflow_never_replace_the_good_checkpoint(pretrain, cli, monkeypatch):
    """Validation cannot notice a weight that it does not read, and a run may have none."""
    pretrain("--max-update 1 --batch-size 4")
    before, original = snapshot("checkpoints/checkpoint_last"), TrainStep.update

    def overflowing(self, *arguments, **options):
        figures = original(self, *arguments, **options)
        self._objective.model.stack.positions.weight.data[-1] = math.inf
        return figures

    monkeypatch.setattr(TrainStep, "update", overflowing)
    assert "weights are not finite" in pretrain("--max-update 2 --batch-size 4", runner=cli.fails)
    assert snapshot("checkpoints/checkpoint_last") == before


def test_fp16_lowers_its_loss_scale_until_gradients_fit(pretrain, monkeypatch, kernels):
    kernels("torch")
    monkeypatch.setattr("lmkit.training.train_step._STEADY_UPDATES_BEFORE_DOUBLING", 1)
    pretrain("--max-update 25 --batch-size 2 --precision fp16")
    lines = logged("checkpoints", "train")
    assert 0 < lines[-1]["skipped"] < 20
    assert all(line["grad_norm"] is None or line["grad_norm"] < 100 for line in lines)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--batch-size 8 --update-freq 3", "--batch-size 4 --update-freq 6"),
        ("--batch-size 9", "--batch-size 3 --update-freq 3"),
        ("--max-tokens 400", "--max-tokens 200 --update-freq 2"),
        ("", "--checkpoint-activations"),
    ],
)
def test_running_out_of_memory_gives_advice_that_works(options, advice, pretrain, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ModelWithLoss, "forward", lambda *_: torch.empty(1 << 50))
        assert advice in pretrain("--max-update 1", options, runner=cli.fails)
    pretrain("--max-update 1", advice)


def test_dropout_is_off_for_the_last_tenth_of_denoising(pretrain, monkeypatch):
    original, modes = ModelWithLoss.forward, []

    def watched(self, *arguments):
        modes.extend([any(module.training for module in self.modules())] * torch.is_grad_enabled())
        return original(self, *arguments)

    monkeypatch.setattr(ModelWithLoss, "forward", watched)
    pretrain("--max-update 20 --batch-size 2")
    assert modes == [True] * 18 + [False] * 2


def test_each_micro_batch_of_each_update_and_seed_has_its_own_dropout(pretrain, monkeypatch):
    original, masks = ModelWithLoss.forward, set()

    def watched(self, *arguments):
        if torch.is_grad_enabled():
            masks.add(tuple(dropout(torch.ones(64), 0.5).tolist()))
        return original(self, *arguments)

    monkeypatch.setattr(ModelWithLoss, "forward", watched)
    for seed in (1, 2):
        pretrain(f"--max-update 3 --batch-size 2 --update-freq 2 --seed {seed} --save-dir {seed}")
    assert len(masks) == 3 * 2 * 2


def test_bert_has_two_phases_under_one_schedule(cli):
    Path("long.txt").write_text("The cat sees the dog.\n" * 3000)
    cli("preprocess --train long.txt")
    cli(
        "pretrain --arch bert-tiny --max-update 20 --batch-size 4 --short-seq-prob 0 "
        "--log-interval 1 --warmup-updates 2",
        SMALL,
    )
    lines = logged("checkpoints", "train")
    lengths = [(b["tokens"] - a["tokens"]) / 4 for a, b in pairwise(lines)]
    assert max(lengths[:17]) <= 128 < 300 < min(lengths[17:]) <= 512
    assert [line["lr"] for line in lines[2:]] == sorted(
        (line["lr"] for line in lines[2:]), reverse=True
    )
    assert lines[0]["loss"] == pytest.approx(lines[0]["mlm_loss"] + lines[0]["sentence_loss"])
    assert not Path("checkpoints/checkpoint_best").exists()


@pytest.mark.parametrize(
    ("options", "peak", "warm_up"),
    [
        ("--max-update 100", 0.002, 50),
        ("--max-update 1000", 0.002, 200),
        ("--max-update 5000", 0.002, 500),
        ("--max-update 500000", 0.002, 10000),
        ("--max-update 100 --optimizer muon", 0.008, 10),
    ],
)
def test_default_warm_up(options, peak, warm_up, pretrain):
    announced = pretrain(options, "--weight-decay 0 --stop-time-hours 0").err
    assert f"lr {peak}, linear, warm-up {warm_up};" in announced
    assert logged("checkpoints", "train")[0]["lr"] == pytest.approx(peak / warm_up)
    # Adam's first step moves a weight by the rate, and this one starts at 0.
    moved = weights_of("checkpoints")["stack.input_norm.bias"].abs().max().item()
    assert moved == pytest.approx(peak / warm_up, rel=1e-3)


def test_early_stopping_keeps_the_best(pretrain):
    options = "--max-update 50 --lr 0 --patience 2 --validate-interval-updates 2"
    assert "stopped early" in pretrain(options).err
    assert [line["update"] for line in logged("checkpoints", "valid")] == [2, 4, 6]
    assert "is finished" in pretrain(options).err


def test_best_and_kept_checkpoints(pretrain):
    run = (
        "--max-update 12 --batch-size 2 --save-interval-updates 2 --lr 0.3 --lr-scheduler constant"
    )
    pretrain(f"{run} --keep-checkpoints 5")
    kept = sorted(int(path.name[11:]) for path in Path("checkpoints").glob("checkpoint_[0-9]*"))
    assert kept == [4, 6, 8, 10, 12]
    best = min(logged("checkpoints", "valid"), key=lambda line: line["loss"])["update"]
    pretrain(f"{run} --keep-checkpoints 6 --save-dir all")
    torch.testing.assert_close(
        weights_of("checkpoints", "checkpoint_best"), weights_of("all", f"checkpoint_{best}")
    )


def test_tensorboard_gets_the_logged_figures(pretrain):
    pretrain("--max-update 3 --tensorboard-logdir board")
    events = EventAccumulator("board").Reload().Scalars("train/loss")
    assert [e.value for e in events] == pytest.approx(
        [line["loss"] for line in logged("checkpoints", "train")]
    )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.5, 1 / 90]),
        ("cosine", [0.5, 1, 1, 0.5, 0.0003]),
        ("inverse-sqrt", [0.5, 1, (10 / 11) ** 0.5, (10 / 56) ** 0.5, 0.1**0.5]),
        ("constant", [0.5, 1, 1, 1, 1]),
        ("bert", [0.5, 1, 0.9, 0.45, 0.01]),
        ("gpt-linear", [0.5 * 0.96, 0.91, 0.9, 0.45, 0.01]),
    ],
)
def test_schedules(kind, expected):
    options = OptimizerOptions(lr=1.0, warmup_updates=10, lr_scheduler=kind)
    rates = [learning_rate(options, update, 100) for update in (5, 10, 11, 56, 100)]
    assert rates == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("corrected", [True, False])
@pytest.mark.parametrize("decay_all", [True, False])
def test_optimizer_against_the_formulas(corrected, decay_all):
    torch.manual_seed(0)
    layer = torch.nn.Linear(3, 2)
    options = OptimizerOptions(
        adam_betas="(0.9, 0.99)",
        adam_eps=1e-6,
        weight_decay=0.5,
        clip_norm=0.1,
        bias_correction=corrected,
        decay_all=decay_all,
    )
    optimizer, weights = Optimizer(layer, options, {}), list(layer.parameters())
    expected = [weight.detach().clone() for weight in weights]
    first, second = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    for step in (1, 2, 3):
        grads = [torch.randn_like(weight) for weight in weights]
        norm = math.sqrt(sum(grad.square().sum() for grad in grads))
        for weight, grad, value, m, v in zip(weights, grads, expected, first, second, strict=True):
            weight.grad = 8 * grad
            m.lerp_(grad * 0.1 / norm, 0.1)
            v.lerp_((grad * 0.1 / norm) ** 2, 0.01)
            value *= 1 - 0.01 * 0.5 * (decay_all or weight.ndim > 1)
            value -= (
                0.01
                * (m / (1 - corrected * 0.9**step))
                / ((v / (1 - corrected * 0.99**step)).sqrt() + 1e-6)
            )
        scaler = torch.amp.GradScaler("cpu", 8)
        scaler.scale(torch.ones(()))
        assert optimizer.clip(scaler).item() == pytest.approx(norm)
        optimizer.step(0.01)
    torch.testing.assert_close([weight.detach() for weight in weights], expected)


def test_muon_takes_the_blocks_matrices_alone(pretrain):
    pretrain("--max-update 1 --lr 0 --save-dir before")
    pretrain("--max-update 1 --lr 0.01 --weight-decay 0 --optimizer muon")
    state = load_file("checkpoints/checkpoint_last/optimizer.safetensors")
    before, after = weights_of("before"), weights_of("checkpoints")
    for name, weight in after.items():
        is_hidden = ".blocks." in name and weight.ndim == 2
        assert (f"{name}.momentum_buffer" in state) == is_hidden != (f"{name}.exp_avg" in state)
    name = "stack.blocks.0.feed_forward.input.weight"
    # An orthogonal step moves as far in its middle direction as in its first.
    strengths = torch.linalg.svdvals(after[name] - before[name])
    assert strengths.median() > strengths.max() / 2


@pytest.mark.parametrize("task", ["masked-lm", "classification"])
def test_skipping_unread_rows_in_the_last_block_changes_nothing(task, corpus, cli, monkeypatch):
    write_lines("data.tsv", ["text\tlabel", *(f"{s}\t{len(s) % 2}" for s in sentences(9))])
    command = ("pretrain", corpus) if task == "masked-lm" else ("finetune --train data.tsv",)
    command += (f"--task {task} --arch bert-tiny --max-update 3 --dropout 0 --adam-eps 1e-3", SMALL)
    forward, rows = FeedForward.forward, []
    monkeypatch.setattr(FeedForward, "forward", lambda *a: rows.append(len(a[1])) or forward(*a))
    cli(*command, "--save-dir few")
    few = sum(rows)
    keep_all_states(monkeypatch)
    cli(*command, "--save-dir all")
    assert few < sum(rows) / 4
    assert_same_weights("few", "all", 1e-6)


def test_training_goes_on_during_a_write_which_holds_its_own_update(corpus, cli, monkeypatch):
    command = (
        "pretrain --arch gpt-tiny --tokens-per-sample 16 --lr-scheduler constant",
        corpus,
        SMALL,
    )
    command += ("--batch-size 2 --warmup-updates 0 --save-interval 0",)
    cli(*command, "--max-update 2 --save-dir short")
    update, save, has_gone_on = TrainStep.update, run_folder.save_model_folder, threading.Event()

    def noting(train_step, wanted, state, dropout):
        figures = update(train_step, wanted, state, dropout)
        if state.update == 3:
            has_gone_on.set()
        return figures

    def late(*given):
        assert has_gone_on.wait(60)
        save(*given)

    monkeypatch.setattr(TrainStep, "update", noting)
    monkeypatch.setattr(run_folder, "save_model_folder", late)
    cli(*command, "--max-update 3 --save-interval-updates 2 --keep-checkpoints 2")
    torch.testing.assert_close(
        weights_of("checkpoints", "checkpoint_2"), weights_of("short"), rtol=0, atol=0
    )
