"""Checks a GPU box in ten minutes with no network: tests, speed beside transformers, a profile.

    python benchmarks/gpu.py --pack    # with a network and the box's Python version: fills wheels/
    python benchmarks/gpu.py [PART...] [--report gpu_report.md] [--tiny]

The box needs only torch and transformers. lmkit runs from this checkout, and any other package that
is missing comes from wheels/, into a temporary folder.

Weights are random and the text is made up. Each part is a process with a time limit, and one that
fails does not stop the others. --tiny takes the same steps at a size for a CPU, where a stand-in
plays the card's part in the tests.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib import metadata
from pathlib import Path

import torch

# Each part's limit in seconds. Together they stay under ten minutes.
LIMITS = {
    "tests": 200,
    "bert": 80,
    "bart": 95,
    "finetuning": 75,
    "embedding": 40,
    "generation": 70,
    "profile": 30,
}
HERE = Path(__file__).resolve().parent
WHEELS = HERE.parent / "wheels"
SHOWN_LINES = 40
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


def run(part: str, tiny: bool, patience: float, environment: dict[str, str]) -> tuple[str, str]:
    """The verdict, and what the part printed."""
    command = [str(HERE / "gpu_parts.py"), part, *["--tiny"] * tiny]
    if part == "tests" and not torch.cuda.is_available():
        # The two precisions take one path, and a CPU is slow in fp16.
        command = ["-m", "pytest", str(HERE.parent / "tests/training/test_on_a_gpu.py")]
        command += ["--stand-in", "-q", "--tb=short", "-k", "not fp16"]
    elif part == "tests":
        # Other files import peers that a box may lack. The tests are small, and share the card.
        files = [str(x) for x in HERE.parent.glob("tests/**/*.py") if "mark.gpu" in x.read_text()]
        command = ["-m", "pytest", *files, "-m", "gpu", "-q", "--tb=line"]
        command += [] if tiny else ["--numprocesses", "auto", "--maxprocesses", "12"]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, "-u", *command],
            stdout=output,
            stderr=errors,
            env=environment,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(LIMITS[part] * patience) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = "OUT OF TIME"
        output.seek(0)
        errors.seek(0)
        lines = [*output, *(errors if verdict != "passed" else [])]
    if part == "tests" and verdict == "passed" and not torch.cuda.is_available():
        verdict = "passed on the stand-in, as there is no GPU"
    return verdict, "".join(lines[-SHOWN_LINES:]).rstrip()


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
    packages = tempfile.TemporaryDirectory()
    environment = environment_in(Path(packages.name))
    for part in given.parts or LIMITS:
        began = time.monotonic()
        verdict, output = run(part, given.tiny, given.patience, environment)
        is_clean &= not verdict.isupper()
        section = (
            f"\n## {part}: {verdict} ({time.monotonic() - began:.0f} s)\n\n```\n{output}\n```\n"
        )
        print(section, flush=True)
        given.report.write_text(report := report + section)
    packages.cleanup()
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
