"""Starts `lmkit serve` on a loopback port of its own, and talks to it."""

import http.client
import json
import re
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.release.runs import FOLDER
from tests.support import LMKIT, ROOT, one_thread

MODELS = FOLDER / "models"
JSON = {"Content-Type": "application/json"}


def eventually(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        self.headers = JSON | ({"Authorization": f"Bearer {key}"} if key else {})
        self.port = int(eventually(self._announced)[1])
        url = f"http://127.0.0.1:{self.port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(
            base_url=url, api_key=key or "-", max_retries=0, http_client=direct
        )

    def _announced(self):
        assert self.process.poll() is None, self.log
        return re.search(r"listening on http://127.0.0.1:(\d+)\n", self.log)

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, connection, route, body=None, headers=None):
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = self.headers if headers is None else headers
        connection.request("GET" if body is None else "POST", route, content, headers)

    def ask(self, route, body=None, headers=None):
        """The status, and the answer as an object if it is JSON."""
        with self.connect() as connection:
            self.send(connection, route, body, headers)
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, (json.loads if is_json else bytes.decode)(response.read())

    def __call__(self, route, **body):
        status, answer = self.ask(f"/v1/{route}", body)
        assert status == 200, answer
        return answer

    def refusal(self, route, status=400, **body):
        found, answer = self.ask(f"/v1/{route}", body)
        assert found == status, answer
        assert answer["error"].keys() == {"message", "type", "param", "code"}
        return answer["error"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [each for family in families for each in family.samples if each.name == name]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


@contextmanager
def serving(models, *options, key=None, program=LMKIT):
    named = [f"--model={name}={folder}" for name, folder in models.items()]
    environment = one_thread() | {"PYTHONPATH": str(ROOT)}
    environment |= {"LMKIT_API_KEY": key} if key else {}
    with tempfile.NamedTemporaryFile() as log:
        command = [*program, "serve", "--port", "0", "--device", "cpu", *named, *options]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
            process.wait()


def approximately(answer, tolerance=1e-4):
    """Equal to any answer whose numbers are this close."""
    return json.loads(
        json.dumps(answer), parse_float=lambda x: pytest.approx(float(x), abs=tolerance)
    )
