"""Runs and models of every family and task, and of a plug-in, as the first release stored them."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.release.runs import PLUGIN, RUNS, SCORES, UNFINISHED, copy_inputs, training
from tests.support import LMKIT, logged, one_thread


@pytest.fixture
def run(cli):
    """Gives what a command prints. A plug-in gets its own process, so that its names stay there."""
    copy_inputs()

    def output_of(command):
        if PLUGIN not in command:
            return cli(command).out
        return subprocess.check_output([*LMKIT, *command.split()], env=one_thread(), text=True)

    return output_of


def assert_as_recorded(text, name):
    """Other processors round differently, so numbers need not be equal bit for bit."""
    recorded = Path(f"outputs/{name}.jsonl").read_text()
    for ours, theirs in zip(text.splitlines(), recorded.splitlines(), strict=True):
        close = json.loads(theirs, parse_float=lambda x: pytest.approx(float(x), abs=1e-4))
        assert close.items() <= json.loads(ours).items()


@pytest.mark.parametrize("name", RUNS)
def test_a_half_finished_run_ends_as_it_did(name, run):
    before = logged(f"runs/{name}", "train")
    run(training(name, f"runs/{name}"))
    after = logged(f"runs/{name}", "train")
    assert after[:1] == before
    assert [line["update"] for line in after] == [2, 4, 6]
    for theirs in Path("models", name).glob("*.safetensors"):
        ours = load_file(f"runs/{name}/checkpoint_last/{theirs.name}")
        torch.testing.assert_close(ours, load_file(theirs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_model_gives_what_it_gave(name, run):
    assert_as_recorded(run(f"{RUNS[name][1]} --model models/{name}"), name)


@pytest.mark.parametrize("name", SCORES)
def test_a_plugin_scores_as_it_did(name, run):
    assert_as_recorded(run(SCORES[name]), name)


def test_an_unfinished_output_is_continued(run, cli):
    assert "after 2 inputs" in cli(UNFINISHED).err
    assert Path("unfinished.txt").read_text() == Path("outputs/unfinished.txt").read_text()
