"""The manual's plug-in, in a process of its own so that its names stay there."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lmkit
from tests.release.pages import TODAY, blocks
from tests.support import (
    LMKIT,
    SMALL,
    assert_same_weights,
    logged,
    one_thread,
    sentences,
    write_lines,
)

CRITERION = """
import lmkit
from lmkit.criteria.cross_entropy import CrossEntropy

@lmkit.register_criterion("doubled")
class Doubled(CrossEntropy):
    fits = ("reversal",)
    weights = {"nll_loss": 2.0}
"""


def test_user_dir_and_entry_points(corpus, cli):
    example = blocks(TODAY["plugins.md"], "python")[0]
    Path("mine/tasks").mkdir(parents=True)
    Path("mine/tasks/reversal.py").write_text(example)
    Path("site/extra-1.dist-info").mkdir(parents=True)
    Path("site/extra.py").write_text(CRITERION)
    Path("site/extra-1.dist-info/METADATA").write_text("Name: extra\nVersion: 1\n")
    Path("site/extra-1.dist-info/entry_points.txt").write_text("[lmkit.plugins]\nextra = extra\n")
    options = (
        "--arch bart-slim --task reversal --reverse-prob 0.5 --criterion doubled --max-update 3"
    )
    command = [*LMKIT, "pretrain", corpus, "--user-dir", "mine", *options.split()]
    subprocess.run(command, env=one_thread() | {"PYTHONPATH": "site"}, check=True)
    (figures,) = logged("checkpoints", "valid")
    assert figures["loss"] == 2 * figures["nll_loss"]
    assert "--user-dir" in cli.fails("generate --input mine/tasks/reversal.py")


def test_the_manuals_task_and_criterion_learn(pretrained):
    (example,) = (x for x in blocks(TODAY["plugins.md"], "python") if "register_criterion" in x)
    Path("opening.py").write_text(example)
    for name, seed in (("train", 0), ("dev", 1)):
        rows = [f"{text},{text.split()[1]}" for text in sentences(100, seed)]
        write_lines(f"{name}.csv", ["text,label", *rows])
    (shell,) = (x for x in blocks(TODAY["plugins.md"], "sh") if "opening.py" in x)
    shell = shell.replace("\\\n", "").replace("roberta-base", str(pretrained("bert")))
    tuning, predicting = (line.split()[1:] for line in shell.splitlines())
    quickly = ["--lr", "3e-3", "--max-update", "80", "--save-interval", "0"]
    subprocess.run([*LMKIT, *tuning, *quickly], env=one_thread(), check=True)
    (figures,) = logged("checkpoints", "valid")
    assert figures["accuracy"] > 90 > 2 * figures["majority_accuracy"]
    assert figures["loss"] == figures["focal_loss"]
    lines = subprocess.check_output([*LMKIT, *predicting], env=one_thread()).splitlines()
    labels = [json.loads(line)["label"] for line in lines]
    right = sum(
        label == text.split()[1] for label, text in zip(labels, sentences(100, 1), strict=True)
    )
    assert right == pytest.approx(figures["accuracy"])


def test_mistakes(cli):
    assert "neither" in cli.fails("inspect --user-dir absent")
    Path("json.py").write_text("raise SystemExit")
    assert "rename it" in cli.fails("inspect --user-dir json.py")


NOISE_DRIVER = """
import shlex, sys
from lmkit_cli.main import main
from contextlib import suppress

for line in sys.argv[1:]:
    with suppress(SystemExit):
        main(shlex.split(line)[1:])
"""


def test_the_manuals_noise_mixes_with_the_others(corpus, cli):
    (example,) = (x for x in blocks(TODAY["plugins.md"], "python") if "register_noise" in x)
    Path("swap.py").write_text(example)
    shutil.copytree(corpus, "data-bin")
    (shell,) = (x for x in blocks(TODAY["plugins.md"], "sh") if "swap.py" in x)
    showing, training = shell.splitlines()
    lines = [
        showing,
        f"{training} {' '.join(SMALL)} --max-update 2",
        "lmkit pretrain --config checkpoints/config.toml --swap-prob 0 --save-dir unswapped",
    ]
    shown = subprocess.check_output([sys.executable, "-c", NOISE_DRIVER, *lines], env=one_thread())
    rows = [line.split() for line in shown.decode().splitlines()]
    source, target = (
        next(x[1:] for x in rows if x[:1] == [name]) for name in ("encoder", "decoder")
    )
    assert source[1:-1] != [x for x in target if x not in ("<s>", "</s>")]
    assert sorted(source[1:-1]) == sorted(x for x in target if x not in ("<s>", "</s>"))
    assert logged("checkpoints", "train")[0]["loss"] != logged("unswapped", "train")[0]["loss"]
    subprocess.run(
        [*LMKIT, "pretrain", "--config", "checkpoints/config.toml", "--save-dir", "again"],
        env=one_thread(),
        check=True,
    )
    assert_same_weights("checkpoints", "again")
    assert lmkit.load("checkpoints").generate("The cat.", max_len=2) is not None
    assert "unknown noise 'swap'" in cli.fails(
        "pretrain --arch bart-tiny --noise swap --save-dir x"
    )
