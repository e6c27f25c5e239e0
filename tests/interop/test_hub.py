"""The real huggingface_hub, against a server of our own that has one model and can fail."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import lmkit
from tests.support import write_lines

COMMAND = "generate --input in --max-len 3 --model"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, model, _, _, name = self.path.split("/", 5)
        path = Path(model, name)
        usual = (200, "") if path.exists() else (404, "EntryNotFound")
        usual = usual if model == "tiny" else (401, "RepoNotFound")
        status, code = self.server.faults.get(name, usual)
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def faults(pretrained, monkeypatch, tmp_path):
    lmkit.convert(pretrained("gpt"), "tiny", to="hf")
    write_lines("in", ["The cat"])
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.faults = {}
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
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
