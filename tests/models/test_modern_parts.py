"""Rotary positions, the gate and pre-norm in any family, and what goes with a fast recipe."""

import pytest
import torch

import lmkit
from lmkit.training.optimizer import learning_rate
from lmkit.training.options import OptimizerOptions
from tests.support import SMALL, assert_same_weights, logged, weights_of, write_lines

PARTS = "--rotary --gated-ffn --pre-norm"
STEPS = "--tokens-per-sample 32 --batch-size 4 --max-update 12 --lr 3e-3 --log-interval 3"


@pytest.mark.parametrize("family", ["gpt", "bert", "bart", "albert", "deberta", "modernbert"])
def test_each_family_learns_with_them_and_says_why_it_cannot_export(family, corpus, cli):
    cli("pretrain", corpus, f"--arch {family}-tiny --paper-init", SMALL, PARTS, STEPS)
    first, *_, last = logged("checkpoints", "train")
    assert last["loss"] < first["loss"]
    weights = weights_of("checkpoints")
    assert not any("positions" in name for name in weights)
    block = "stack.blocks.0.feed_forward"
    assert len(weights[f"{block}.input.weight"]) == 2 * weights[f"{block}.output.weight"].size(1)
    if family == "modernbert":
        cli("convert --to hf checkpoints exported")
        assert "--rotary" in cli.fails(
            "pretrain --arch modernbert-tiny --no-rotary --save-dir x", corpus
        )
    else:
        assert "rotary = True" in cli.fails("convert --to hf checkpoints exported")


def test_a_rotary_decoder_writes_what_it_has_learned(cli):
    write_lines("pairs.csv", ["source,target", "a b c,c b a b", "b a,a b c"])
    cli(
        "finetune --task seq2seq --train pairs.csv --arch bart-tiny ",
        "--max-update 200 --lr 1e-2 --save-interval 0 --dropout 0",
        "--optimizer muon --warmup-updates 10 --criterion cross-entropy",
        SMALL,
        PARTS,
    )
    assert lmkit.load("checkpoints").generate(["a b c", "b a"]) == ["c b a b", "a b c"]


def test_warm_up_stable_decay():
    options = OptimizerOptions(lr=1.0, warmup_updates=2, lr_scheduler="wsd", decay_ratio=0.4)
    rates = [learning_rate(options, update, 10) for update in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def test_averaging_the_last_checkpoints(corpus, cli):
    cli(
        "pretrain --arch gpt-tiny",
        corpus,
        SMALL,
        STEPS,
        "--save-interval-updates 4 --keep-checkpoints 3",
    )
    cli("convert checkpoints mean --average 2")
    a, b = (weights_of("checkpoints", f"checkpoint_{update}") for update in (8, 12))
    torch.testing.assert_close(weights_of(".", "mean"), {x: (a[x] + b[x]) / 2 for x in a})
    assert "has kept 3" in cli.fails("convert checkpoints more --average 4")


def test_fast_is_its_options_and_gives_way_to_the_users(corpus, cli):
    command = (
        "pretrain --arch bert-tiny --tokens-per-sample 32 --max-update 4 --no-pre-norm",
        corpus,
        SMALL,
    )
    cli(*command, "--fast")
    spelled = "--rotary --gated-ffn --dropout 0 --mask-prob 0.3 --sentence-task none --lr 0.008"
    cli(
        *command,
        spelled,
        "--optimizer quick-muon --embedding-lr-scale 4 --warmup-ratio 0.05 --save-dir b",
        "--paper-init",
    )
    assert_same_weights("checkpoints", "b")
    assert "--fast was True" in cli.fails(*command)
    assert "--fast" in cli.fails("pretrain --fast --model b --save-dir c", corpus)


def test_the_token_table_has_its_own_rate(corpus, cli):
    command = (
        "pretrain --arch gpt-tiny --max-update 1 --warmup-updates 0 --weight-decay 0",
        corpus,
        SMALL,
    )
    cli(*command, "--lr 0 --save-dir start")
    cli(*command, "--lr 0.01 --embedding-lr-scale 3")
    before, after = weights_of("start"), weights_of("checkpoints")
    for name, step in (("embedding.weight", 0.03), ("stack.positions.weight", 0.01)):
        assert (after[name] - before[name]).abs().max() == pytest.approx(step, rel=1e-3)
