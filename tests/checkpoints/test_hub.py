"""The real huggingface_hub, against a server of our own that has one model and can fail."""

import threading
from http.server import HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import lmkit
from tests.stand_in_hub import HubHandler, replace_hub
from tests.support import write_lines

FIRST, SECOND = "0" * 40, "1" * 40
COMMAND = "generate --input in --max-len 3 --model"


class Hub(HubHandler):
    def do_HEAD(self):
        _, _, model, _, revision, name = self.path.split("/", 5)
        commit = self.server.faults.get("branches", {"main": FIRST}).get(revision, revision)
        self.server.faults.get("after each request", dict)()
        path = Path(model if commit == FIRST else "later", name)
        usual = (200, "") if path.exists() else (404, "EntryNotFound")
        usual = usual if model == "tiny" else (401, "RepoNotFound")
        status, code = self.server.faults.get(name, usual)
        body = path.read_bytes() if status == 200 else b""
        return self.answer(status, code, commit, body)


@pytest.fixture
def faults(pretrained, monkeypatch, tmp_path):
    lmkit.convert(pretrained("gpt"), "tiny", to="hf")
    write_lines("in", ["The cat"])
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.faults = {}
        replace_hub(monkeypatch, f"http://127.0.0.1:{server.server_port}", tmp_path / "cache")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.faults
        server.shutdown()


def test_a_downloaded_model_then_loads_offline(faults, cli, monkeypatch):
    expected = cli(COMMAND, "tiny").out
    assert cli(COMMAND, "someone/tiny").out == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = cli(COMMAND, "someone/tiny")
    assert offline.out == expected
    assert "out of reach" not in offline.err
    assert "cannot be reached" in cli.fails(COMMAND, "someone/other")


def test_a_missing_and_a_gated_model(faults, cli):
    assert "cannot find the model someone/other" in cli.fails(COMMAND, "someone/other")
    faults["config.json"] = (401, "GatedRepo")
    assert "is gated" in cli.fails(COMMAND, "someone/tiny")


@pytest.mark.parametrize("fault", [(403, ""), (401, "RepoNotFound")])
def test_a_file_that_cannot_be_fetched_does_not_pass_for_absent(fault, faults, cli, monkeypatch):
    faults["generation_config.json"] = fault
    assert "cannot download generation_config.json" in cli.fails(COMMAND, "someone/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "had no generation_config.json" in cli.run(COMMAND, "someone/tiny").err


def test_all_files_come_from_one_commit_which_is_recorded(faults, cli, pretrained):
    lmkit.convert(pretrained("bart"), "later", to="hf")
    branches = faults["branches"] = {"main": FIRST, "v2": SECOND}
    faults["after each request"] = lambda: (
        branches.update(main=SECOND) if Path("cache").exists() else None
    )
    assert f"someone/tiny@{FIRST}" in cli("convert someone/tiny copy").err
    assert cli(COMMAND, "copy").out == cli(COMMAND, "tiny").out
    assert f"someone/tiny@{FIRST}" in cli("inspect copy").out
    for revision in ("v2", SECOND):
        assert cli(COMMAND, f"someone/tiny@{revision}").out == cli(COMMAND, "later").out


def test_a_refusal_suggests_logging_in(faults, cli):
    assert "hf auth login" in cli.fails(COMMAND, "someone/private")
    faults["tokenizer.json"] = (401, "")
    assert "hf auth login" in cli.fails(COMMAND, "someone/tiny")
