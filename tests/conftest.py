import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from lmkit_cli.main import main

import lmkit
from lmkit.checkpoints.hf.files import HfFiles
from lmkit.kernels.cpu import native
from lmkit.runtime import processor
from tests.support import ROOT, corpus_text, sentences, write_lines

torch.set_num_threads(1)


def unavailable(reason):
    """Skips the test, except where everything has to run."""
    if os.environ.get("LMKIT_TEST_STRICT"):
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run `gpu` tests on tests/stand_in.py")


def pytest_runtest_setup(item):
    has_card = torch.cuda.is_available() or item.config.getoption("--stand-in")
    if item.get_closest_marker("gpu") and not has_card:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _in_own_folder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Peers raise the count again, and a forked process then waits for threads that it lacks.
    torch.set_num_threads(1)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
        # Cached like the original, which torch's compiler unwraps.
        monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: False))


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT / os.environ.get("LMKIT_TEST_DATA", "../shared/data")
    if not folder.is_dir():
        unavailable("needs the public data sets; set LMKIT_TEST_DATA")
    return folder.resolve()


@pytest.fixture(scope="session")
def hub():
    def require(name):
        try:
            if HfFiles(name, local=False).find("config.json"):
                return name
        except lmkit.LmkitError:
            pass
        return unavailable(f"cannot get {name} from the model hub")

    return require


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def lines(self):
        return self.out.splitlines()


class CommandLine:
    """Runs lmkit in this process. Text is split at spaces; paths and lists are taken whole."""

    def __init__(self, capsys):
        self._capsys = capsys

    def run(self, *parts):
        words = []
        for part in parts:
            words += (
                part.split()
                if isinstance(part, str)
                else part
                if isinstance(part, list)
                else [part]
            )
        self._capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in words])
        return Result(exit.value.code, *self._capsys.readouterr())

    def __call__(self, *parts):
        result = self.run(*parts)
        assert result.code == 0, result.err
        return result

    def fails(self, *parts):
        """The one message of a command that has to be refused."""
        result = self.run(*parts)
        messages = [line for line in result.err.splitlines() if line.lower().startswith("error: ")]
        assert result.code != 0
        assert len(messages) == 1, result.err
        assert not result.out
        return messages[0]


@pytest.fixture
def cli(capsys):
    return CommandLine(capsys)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A data folder of made-up sentences."""
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "train.txt").write_text(corpus_text(60))
    (folder / "valid.txt").write_text(corpus_text(7, seed=1))
    files = {split: folder / f"{split}.txt" for split in ("train", "valid")}
    return Path(lmkit.preprocess(**files, vocab_size=72, destdir=folder / "data"))


@pytest.fixture(scope="session")
def pretrained(corpus, tmp_path_factory):
    """A briefly pre-trained save folder for a family's name."""
    root = tmp_path_factory.mktemp("pretrained")

    @cache
    def run(family):
        size = {"layers": 2, "width": 48, "heads": 2, "positions": 96, "device": "cpu"}
        return lmkit.pretrain(
            corpus,
            arch=f"{family}-tiny",
            **size,
            max_update=20,
            batch_size=4,
            save_dir=root / family,
        )

    return run


@pytest.fixture(scope="session")
def classifier(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    rows = [f"{text},{number % 2}" for number, text in enumerate(sentences(8))]
    train = write_lines(folder / "train.csv", ["text,label", *rows])
    options = {"task": "classification", "max_update": 20, "lr": 3e-3, "device": "cpu"}
    return lmkit.finetune(model=pretrained("bert"), train=train, save_dir=folder / "run", **options)


@pytest.fixture
def kernels(monkeypatch):
    """Call it with a build of the native kernels, with `torch`, or with `native` for the best."""

    def choose(name):
        if name != "torch" and not processor.usable_builds():
            unavailable("needs the native kernels, which need a compiler")
        if name not in ("torch", "native", *processor.usable_builds()):
            pytest.skip(f"this processor cannot run the {name} kernels")
        monkeypatch.setenv(
            "LMKIT_KERNELS", processor.usable_builds()[-1] if name == "native" else name
        )
        processor.chosen_build.cache_clear()
        return native.library()

    yield choose
    processor.chosen_build.cache_clear()


@pytest.fixture
def native_bf16(monkeypatch):
    """Any build of the native kernels takes bf16. Those without the instruction emulate it."""
    monkeypatch.setattr(processor, "is_amd", lambda: True)
    monkeypatch.setattr(processor, "has_native_bf16", lambda: bool(native.library()))
