"""Trackers, against their own libraries' local stores."""

import json
import threading
from pathlib import Path

import pytest

from lmkit.training import trackers
from tests.support import SMALL, logged

RUN = ("--arch gpt-tiny --tokens-per-sample 32 --max-update 4 --log-interval 1", SMALL)


def test_a_resumed_run_goes_on_in_the_same_run_of_mlflow(corpus, cli, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/store.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for more, status in (("--stop-time-hours 0", "KILLED"), ("", "FINISHED")):
        cli("pretrain", corpus, *RUN, "--mlflow-experiment owls", more)
        client = mlflow.MlflowClient()
        (run,) = client.search_runs([client.get_experiment_by_name("owls").experiment_id])
        assert run.info.status == status
    assert (run.data.params["arch"], run.info.run_name) == ("gpt-tiny", "checkpoints")
    for split in ("train", "valid"):
        history = client.get_metric_history(run.info.run_id, f"{split}/loss")
        expected = [(line["update"], line["loss"]) for line in logged("checkpoints", split)]
        assert sorted((each.step, each.value) for each in history) == expected


def losses_in(path):
    """From a file that `wandb sync` would upload."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place = path.read_bytes(), 7
    while place < len(content):
        size = int.from_bytes(content[place + 4 : place + 6], "little")
        record = Record.FromString(content[place + 7 : place + 7 + size])
        place += 7 + size
        row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
        if "train/loss" in row:
            yield row["update"], row["train/loss"]


def test_a_resumed_run_goes_on_in_the_same_run_of_wandb(corpus, cli, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for more in ("--stop-time-hours 0", ""):
        cli("pretrain", corpus, *RUN, "--wandb-project owls", more)
    wandb.teardown()
    files = sorted(Path("checkpoints/wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    expected = [(line["update"], line["loss"]) for line in logged("checkpoints", "train")]
    assert [each for path in files for each in losses_in(path)] == expected


@pytest.mark.parametrize("fault", ["fails", "hangs", "recovers"])
def test_a_tracker_at_fault_does_not_stop_training(fault, corpus, cli, monkeypatch):
    sent, attempts, released = [], [], threading.Event()

    def connect(tracker):
        attempts.append(fault == "hangs" and released.wait())
        if fault != "recovers" or len(attempts) == 1:
            raise ConnectionError("no route")

    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.1 if fault == "hangs" else 30)
    monkeypatch.setattr(trackers.MlflowTracker, "connect", connect)
    monkeypatch.setattr(trackers.MlflowTracker, "send", lambda _, update, x: sent.append(update))
    monkeypatch.setattr(trackers.MlflowTracker, "end", lambda *_: None)
    said = cli("pretrain", corpus, *RUN, "--mlflow-experiment owls").err
    assert said.count("mlflow failed") == (fault != "hangs")
    assert ("mlflow lacks some" in said) == (fault != "recovers")
    assert logged("checkpoints", "train")[-1]["update"] == 4
    assert sent == ([1, 2, 3, 4, 4] if fault == "recovers" else [])
