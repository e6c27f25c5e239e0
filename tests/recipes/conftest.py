import os
import subprocess
import sys
import tempfile
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.recipes.hub import Handler, publish
from tests.stand_in_hub import replace_hub
from tests.support import ROOT, one_thread


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke") / "samples"
    subprocess.run([sys.executable, ROOT / "recipes/samples.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def _server(samples, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.address = (
            tmp_path_factory.mktemp("hub"),
            f"http://127.0.0.1:{server.server_port}",
        )
        publish(samples, server.root)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def stand_in(_server, monkeypatch, tmp_path):
    """It takes the hub's place in this process, with an empty cache."""
    _server.faults, _server.requests = {}, []
    replace_hub(monkeypatch, _server.address, tmp_path / "cache")
    return _server


@pytest.fixture(scope="session")
def _warm(_server, tmp_path_factory):
    """The environment in which a recipe finds `warm.py`'s programs, and the stand-in."""
    script, cache = Path(__file__).with_name("warm.py"), tmp_path_factory.mktemp("cache")
    hub = {"HF_ENDPOINT": _server.address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
    environment = one_thread() | hub | {"NO_PROXY": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    # A socket's path has to be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name, first in (("lmkit", "lmkit"), ("python", "")):
            call = f'exec "{sys.executable}" -IS "{script}" {folder}/socket {first} "$@"'
            Path(folder, name).write_text(f"#!/bin/sh\n{call}\n")
            Path(folder, name).chmod(0o755)
        command, pipes = [sys.executable, script, f"{folder}/socket"], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipes, stdout=pipes, env=environment) as server:
            assert server.stdout.readline() == b"ready\n"
            yield environment | {"PATH": f"{folder}:{os.environ['PATH']}", "GPUS": "1"}


@pytest.fixture
def recipe(_warm, stand_in, samples):
    def run(name, *arguments, fails=False, smoke=True, **settings):
        own = {"SMOKE": "with-arguments", "SMOKE_DIR": str(samples.parent)} if smoke else {}
        done = subprocess.run(
            [ROOT / f"recipes/{name}.sh", *arguments],
            env=_warm | own | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert bool(done.returncode) == fails, done.stdout[-1000:] + done.stderr[-3000:]
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    return run
