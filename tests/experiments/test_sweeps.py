import csv
import json
import os
import signal
import statistics
import subprocess
import time
import tomllib
from pathlib import Path

import pytest
import torch
from scipy import stats

import lmkit
from lmkit.checkpoints.loading import load_bundle
from lmkit.metrics.significance import welch_p_value
from lmkit.runtime.devices import devices_for_trials
from lmkit.training import inputs
from lmkit.training.run_folder import RunFolder
from tests.support import (
    LMKIT,
    SMALL,
    assert_same_weights,
    logged,
    one_thread,
    sentences,
    write_lines,
)

TINY = {"arch": "gpt-tiny", "layers": 1, "width": 32, "batch_size": 4}


@pytest.fixture(scope="module")
def sweep(corpus, tmp_path_factory):
    """Two rates over three seeds."""
    grid, folder = {"lr": [1e-5, 1e-2], "seed": [1, 2, 3]}, tmp_path_factory.mktemp("sweep")
    return lmkit.pretrain(corpus, **TINY, max_update=6, sweep=grid, save_dir=folder)


def inspected(*targets, **options):
    return lmkit.inspect(targets, **options).data


def best_loss(run):
    return min(line["loss"] for line in logged(run, "valid"))


def write_tables():
    for name, seed in (("train", 0), ("dev", 1)):
        rows = [f"{text},{text.split()[1]}" for text in sentences(40, seed)]
        write_lines(f"{name}.csv", ["text,label", *rows])


def test_the_table_has_each_settings_mean_and_spread(sweep, cli):
    found = json.loads(cli("inspect --json", sweep).out)
    losses = [[best_loss(sweep / f"lr={lr},seed={n}") for n in (1, 2, 3)] for lr in (1e-2, 1e-5)]
    assert [each["options"] for each in found["settings"]] == [{"lr": 1e-2}, {"lr": 1e-5}]
    for each, own in zip(found["settings"], losses, strict=True):
        assert list(map(best_loss, each["runs"])) == own
        assert [each["mean"], each["std"]] == pytest.approx([sum(own) / 3, statistics.stdev(own)])
    assert found["p_value"] == pytest.approx(stats.ttest_ind(*losses, equal_var=False).pvalue)
    assert "is really ahead" in " ".join(cli("inspect", sweep).lines)

    rows = list(csv.DictReader(cli("inspect --format csv", sweep).lines))
    assert [float(row["mean"]) for row in rows] == [each["mean"] for each in found["settings"]]
    header, _, first, *_ = cli("inspect --format markdown --plot table.svg", sweep).lines
    assert header.startswith("| lr | mean | std |")
    assert first.startswith(f"| 0.01 | {sum(losses[0]) / 3:.4f} |")
    assert "lr=1e-05" in Path("table.svg").read_text()
    assert inspected(*sorted(sweep.glob("lr=*")))["settings"] == found["settings"]


def test_welchs_test_is_scipys():
    draw = torch.Generator().manual_seed(0)
    for sizes in [(2, 2), (3, 3), (2, 7), (30, 5)] * 5:
        first, second = ((n * torch.randn(n, generator=draw)).tolist() for n in sizes)
        expected = stats.ttest_ind(first, second, equal_var=False).pvalue
        assert welch_p_value(first, second) == pytest.approx(expected)
    assert [welch_p_value([1, 1], [x, x]) for x in (1, 2)] == [1, 0]


def test_seeds_of_one_setting_are_not_called_different(sweep, cli):
    seeds = [sweep / f"lr=0.01,seed={n}" for n in (1, 2)]
    assert "only one setting" in cli("inspect", seeds).out
    assert inspected(*seeds)["differences"] == {"--seed": [1, 2]}
    assert "one seed cannot show" in inspected(seeds[0], sweep / "lr=1e-05,seed=1")["verdict"]
    write_lines("a", ["one two"])
    assert "not the methods" in cli("score --sys a --sys a --ref a --trials 9").err


def test_a_trial_is_a_plain_run_and_its_repeat_is_no_new_seed(sweep, corpus):
    trial = sweep / "lr=0.01,seed=2"
    lmkit.pretrain(corpus, **TINY, max_update=6, lr=1e-2, seed=2, save_dir="plain")
    assert_same_weights(trial, "plain")
    found = inspected(sweep, "plain")
    assert [len(each["runs"]) for each in found["settings"]] == [3, 3]
    assert "the setting and the seed of" in found["left_out"]["plain"]


def test_the_folder_means_its_best_run(sweep, cli):
    best = min(sweep.glob("lr=*"), key=best_loss)
    assert lmkit.load(sweep).score("The cat.") == lmkit.load(best).score("The cat.")
    cli("pretrain --config", sweep / "config.toml", "--lr 0.01 --save-dir again")
    assert_same_weights(sweep / "lr=0.01,seed=3", "again/seed=3")
    cli(
        "pretrain --config", best / "config.toml", "--sweep lr=1e-5 --sweep seed=1 --save-dir other"
    )
    assert_same_weights(sweep / "lr=1e-05,seed=1", "other/lr=1e-05,seed=1")


def test_the_data_is_prepared_once_and_a_failure_stops_no_other_trial(cli, monkeypatch):
    write_tables()
    calls, binarize = [], inputs.binarize
    monkeypatch.setattr(inputs, "binarize", lambda *x: (calls.append(x), binarize(*x)))
    command = "finetune --task classification --arch bert-tiny --train train.csv --valid dev.csv"
    command += " --layers 1 --width 32 --max-update 2 --sweep heads=5,2 --sweep seed=1,2"
    assert "2 of 4 trials failed; the first is heads=5,seed=1: --width 32" in cli.fails(command)
    assert len(calls) == 1
    found = inspected("checkpoints")
    assert [len(each["runs"]) for each in found["settings"]] == [2]
    assert "heads=5,seed=2 has failed" in cli("inspect checkpoints").out
    assert lmkit.load("checkpoints").bundle.config.heads == 2

    cli(command.replace("5,2", "4"))
    assert len(calls) == 1
    assert {x["options"]["heads"] for x in inspected("checkpoints")["settings"]} == {2, 4}
    assert "is finished" in cli("finetune --config checkpoints/heads=2,seed=1/config.toml").err


def test_losses_of_different_things_are_not_ranked(corpus, cli):
    command = ["pretrain", corpus, SMALL, "--arch bart-tiny --max-update 1"]
    cli(*command, ['--sweep=noise="infill,permute",rotate'])
    assert Path("checkpoints/noise=infill+permute").is_dir()
    assert "--noise changes what loss measures" in inspected("checkpoints")["verdict"]
    assert "has no best run" in cli.fails("convert checkpoints out")

    smoothing = "--criterion label-smoothed-cross-entropy --sweep label-smoothing=0.01,0.3"
    cli(*command, smoothing, "--save-dir smooth")
    found = inspected("smooth")
    assert found["metric"] == "nll_loss"
    assert found["best_run"]


def test_scores_on_other_data_are_not_ranked(pretrained, cli):
    write_tables()
    command = "finetune --task classification --train train.csv --max-update 1 --model"
    cli(command, pretrained("bert"), "--sweep valid=dev.csv,train.csv")
    assert "differ in their validation data" in inspected("checkpoints")["verdict"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sweep lr", "as in lr=1e-5,2e-5"),
        ("--sweep rate=1", "no option 'rate'"),
        ("--sweep seeds=1,2", "Did you mean 'seed'?"),
        ("--sweep lr=1e-3,fast", "--lr takes a value of type float: 'fast'"),
        ("--sweep lr=1e-3,", "empty value"),
        ("--sweep lr=1,2 --lr 3", "give --lr or sweep it"),
        ("--sweep lr=1 --sweep lr=2", "twice"),
        ("--sweep save-dir=a,b", "cannot vary --save-dir"),
        ("--sweep keep-layers=none,1", "--keep-layers does not apply to --arch"),
    ],
)
def test_a_slip_is_refused_before_any_work(options, message, corpus, cli):
    assert message in cli.fails("pretrain --arch gpt-tiny", corpus, options)
    assert not Path("checkpoints").exists()


def test_sweeps_and_runs_keep_to_their_own_folders(sweep, corpus, cli):
    command = ["pretrain --arch gpt-tiny", corpus, "--save-dir"]
    assert "holds a sweep" in cli.fails(*command, sweep)
    assert "holds a single run" in cli.fails(*command, sweep / "lr=0.01,seed=1", "--sweep seed=1")
    write_lines("sweep.json", ['{"trials": "mine"}'])
    assert "already exists" in cli.fails(*command, ".", "--sweep seed=1")


def test_a_sweep_grows_by_its_config_and_refuses_other_settings(corpus, cli):
    lmkit.pretrain(corpus, **TINY, max_update=1, sweep={"lr": [0.1, 0.2], "seed": [1]})
    cli("pretrain --config checkpoints/config.toml --sweep seed=2")
    text = Path("checkpoints/config.toml").read_text()
    assert tomllib.loads(text)["sweep"] == {"lr": [0.1, 0.2], "seed": [1, 2]}
    again = "pretrain --config checkpoints/config.toml"
    assert "--dropout was unset and is now 0.3" in cli.fails(again, "--dropout 0.3")
    assert "it is over --seed and --lr" in cli.fails(again, "--lr 0.1")
    assert Path("checkpoints/config.toml").read_text() == text
    assert [len(each["runs"]) for each in inspected("checkpoints")["settings"]] == [2, 2]

    Path("copy.toml").write_text(text)
    assert "different sweep" in cli.fails("pretrain --config copy.toml --lr 0.1")
    assert not Path("sweep.json").exists()


def test_a_plan_is_for_all_the_trials(corpus):
    grid = ["seed=1,2,3", "max-update=2,5"]
    plan = lmkit.pretrain(corpus, **TINY, sweep=grid, dry_run=True)
    assert plan.updates == 21
    assert not Path("checkpoints").exists()


def test_the_time_limit_is_for_the_whole_sweep(corpus):
    options = {**TINY, "max_update": 3, "sweep": "seed=1,2", "stop_time_hours": 0}
    for updates in ([1], [2], [3], [3, 1]):
        runs = sorted(lmkit.pretrain(corpus, **options).glob("seed=*"))
        assert [RunFolder(run).read_state().update for run in runs] == updates
    assert inspected("checkpoints")["left_out"] == {"checkpoints/seed=2": "it is unfinished"}


def test_each_gpu_gets_a_trial(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert devices_for_trials(None) == devices_for_trials("cuda") == ["cuda:0", "cuda:1", "cuda:2"]
    assert devices_for_trials("cuda:0,cuda:2") == ["cuda:0", "cuda:2"]
    assert devices_for_trials("cpu") == ["cpu"]


def wait_until(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_a_killed_sweep_ends_as_an_unbroken_one(devices, cli):
    write_tables()
    command = ["finetune", "--task=classification", "--arch=bert-tiny", *SMALL, "--train=train.csv"]
    command += ["--valid=dev.csv", "--batch-size=20", "--max-epoch=25", "--sweep=seed=1,2"]
    cli(command, "--save-dir whole")
    killed = [*LMKIT, *command, "--device", devices]
    with subprocess.Popen(killed, env=one_thread(), stderr=subprocess.DEVNULL) as process:
        wait_until(Path("checkpoints/seed=2/checkpoint_last").exists)
        os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not any(RunFolder(x).is_locked() for x in Path().glob("checkpoints/seed=*")))
    assert "checkpoints/seed=2" in inspected("checkpoints")["left_out"]
    cli(command, "--device", devices)
    for trial in ("seed=1", "seed=2"):
        assert_same_weights(f"whole/{trial}", f"checkpoints/{trial}")
    assert Path("whole/sweep.json").read_text() == Path("checkpoints/sweep.json").read_text()
    assert (
        inspected("whole")["settings"][0]["scores"]
        == inspected("checkpoints")["settings"][0]["scores"]
    )


def test_a_models_line_of_descent_goes_with_it(sweep, cli):
    write_tables()
    cli("finetune --task classification --train train.csv --max-update 1 --model", sweep)
    cli("finetune --config checkpoints/config.toml --max-update 2")
    cli("convert checkpoints shipped")
    first, second = inspected("shipped")["lineage"]
    assert (first["options"]["arch"], first["options"]["lr"]) == ("gpt-tiny", 0.01)
    assert (second["data"], second["options"]["max_update"]) == (["train.csv"], 2)
    assert second["digests"]["model"] == load_bundle(str(sweep)).digest()
    assert (
        "random weights for gpt-tiny\n  -> pretrain: causal-lm on data"
        in cli("inspect shipped").out
    )
    assert str(sweep.parent) not in Path("shipped/config.json").read_text()
    origins = inspected("checkpoints")["origins"]
    assert (origins["lmkit"], origins["torch"]) == (lmkit.__version__, torch.__version__)
