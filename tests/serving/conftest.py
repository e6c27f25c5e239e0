import pytest

from tests.serving.server import MODELS, serving


@pytest.fixture(scope="session")
def models(pretrained, classifier):
    stored = ("answers", "bert", "choice", "embedding", "regression", "tagger", "transformer")
    own = {"gpt": pretrained("gpt"), "bart": pretrained("bart"), "classifier": classifier}
    return own | {name: MODELS / name for name in stored}


@pytest.fixture(scope="session")
def server(models):
    with serving(models) as running:
        yield running
        assert "failed with" not in running.log
