"""Checks a GPU box in ten minutes with no network: tests, speed beside transformers, a profile.

    python benchmarks/gpu.py --pack    # with a network and the box's Python version: fills wheels/
    python benchmarks/gpu.py [PART...] [--report gpu_report.md] [--tiny]

The box needs only torch and transformers. lmkit runs from this checkout, and any other package that
is missing comes from wheels/, into a temporary folder.

Weights are random and the text is made up. Each part is a process with a time limit, and one that
fails does not stop the others. While the tests run, the other parts rehearse with two layers, which
compiles their kernels. They are then timed one after another, with the box to themselves.
--tiny is a size for a CPU, where nothing is compiled and a stand-in plays the card in the tests.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import metadata
from itertools import chain
from pathlib import Path

import torch

# Limits in seconds. Together they stay under ten minutes.
REHEARSAL = 220
LIMITS = {"tests": 0, "bert": 80, "bart": 90, "finetuning": 80, "embedding": 40, "generation": 80}
HERE = Path(__file__).resolve().parent
WHEELS = HERE.parent / "wheels"
SHOWN_LINES = 60
PIP = (sys.executable, "-m", "pip", "--quiet")


def pack() -> None:
    needed = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["project"]["dependencies"]
    others = [each for each in needed if not each.startswith("torch")]
    subprocess.run([*PIP, "wheel", "--wheel-dir", WHEELS, *others, "pytest-xdist"], check=True)
    for wheel in WHEELS.glob("numpy-*.whl"):  # It is large, and comes with transformers.
        wheel.unlink()


def environment_in(folder: Path) -> dict[str, str]:
    """One that finds this checkout's lmkit, and the wheels that are not installed."""
    installed = {each.name.lower().replace("-", "_") for each in metadata.distributions()}
    if wheels := [x for x in WHEELS.glob("*.whl") if x.name.split("-")[0].lower() not in installed]:
        offline = ("--no-index", "--no-deps", "--target", folder)
        subprocess.run([*PIP, "install", *offline, *wheels], check=True)
    (folder / "lmkit_cli").symlink_to(HERE.parent / "cli")
    paths = [str(HERE.parent), str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}


def test_command() -> list[str]:
    if not torch.cuda.is_available():
        # The two precisions take one path, and a CPU is slow in fp16.
        file = str(HERE.parent / "tests/training/test_on_a_gpu.py")
        return ["-m", "pytest", file, "--stand-in", "-q", "--tb=short", "-k", "not fp16"]
    # Other files import peers that a box may lack. The tests are small, and share the card.
    files = [str(x) for x in HERE.parent.glob("tests/**/*.py") if "mark.gpu" in x.read_text()]
    workers = str(min(max((os.cpu_count() or 1) // 2, 1), 8))
    return ["-m", "pytest", *files, "-m", "gpu", "-q", "--tb=short", "--numprocesses", workers]


class Part:
    """A process that rehearses, makes the file `ready`, and goes on when its input is closed."""

    def __init__(self, name: str, tiny: bool, folder: Path, environment: dict[str, str]) -> None:
        self.name, self._folder = name, folder / name
        self._folder.mkdir()
        timed = [str(HERE / "gpu_parts.py"), name, *["--tiny"] * tiny]
        with (self._folder / "out").open("w") as out, (self._folder / "err").open("w") as err:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *(test_command() if name == "tests" else timed)],
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                cwd=self._folder,
                env=environment,
                start_new_session=True,
            )

    @property
    def is_busy(self) -> bool:
        return self._process.poll() is None and not (self._folder / "ready").exists()

    def stop(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def finish(self, limit: float) -> tuple[str, str]:
        """The verdict, and what the part printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=limit)
        self.stop()
        verdicts = {0: "passed", -signal.SIGKILL: "OUT OF TIME OR MEMORY"}
        verdict = verdicts.get(self._process.returncode, "FAILED")
        streams = ("out",) if verdict == "passed" else ("out", "err")
        lines = [(self._folder / x).read_text().splitlines()[-SHOWN_LINES:] for x in streams]
        if self.name == "tests" and verdict == "passed" and not torch.cuda.is_available():
            verdict = "passed on the stand-in, as there is no GPU"
        return verdict, "\n".join(chain(*lines))


def sections(names: list[str], tiny: bool, patience: float) -> Iterator[tuple[str, bool]]:
    """Each part's piece of the report, and whether it passed."""
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as running:
        (packages := Path(temporary, "packages")).mkdir()
        environment, began = environment_in(packages), time.monotonic()
        parts = [Part(name, tiny, Path(temporary), environment) for name in names]
        for part in parts:
            running.callback(part.stop)
        while any(x.is_busy for x in parts) and time.monotonic() - began < REHEARSAL * patience:
            time.sleep(0.5)
        for part in (each for each in parts if each.is_busy):
            part.stop()
        yield f"\nThe tests and the rehearsals took {time.monotonic() - began:.0f} s.\n", True
        for part in parts:
            began, (verdict, output) = time.monotonic(), part.finish(LIMITS[part.name] * patience)
            heading = f"{part.name}: {verdict} ({time.monotonic() - began:.0f} s)"
            yield f"\n## {heading}\n\n```\n{output}\n```\n", not verdict.isupper()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(LIMITS))
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--pack", action="store_true", help="only fill wheels/")
    given = parser.parse_args()
    if given.pack:
        return pack()
    if unknown := set(given.parts) - set(LIMITS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not (given.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --tiny runs on a CPU")

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    report, is_clean = f"# lmkit on {card}, with torch {torch.__version__}\n", True
    for section, has_passed in sections(given.parts or [*LIMITS], given.tiny, given.patience):
        is_clean &= has_passed
        print(section, flush=True)
        given.report.write_text(report := report + section)
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
