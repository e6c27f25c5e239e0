"""Checks a GPU box in ten minutes with no network: tests, speed beside transformers, a profile.

    python benchmarks/gpu.py [PART...] [--report gpu_report.md] [--tiny]

Weights are random and the text is made up. Each part is a process with a time limit, and one that
fails does not stop the others. --tiny takes the same steps at a size for a CPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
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
SHOWN_LINES = 40


def run(part: str, tiny: bool, patience: float) -> tuple[str, str]:
    """The verdict, and what the part printed."""
    command = [str(HERE / "gpu_parts.py"), part, *["--tiny"] * tiny]
    if part == "tests":
        # Other files import peers that a box may lack. The tests are small, and share the card.
        files = [str(x) for x in HERE.parent.glob("tests/**/*.py") if "mark.gpu" in x.read_text()]
        command = ["-m", "pytest", *files, "-m", "gpu", "-q", "--tb=line"]
        command += [] if tiny else ["--numprocesses", "auto", "--maxprocesses", "12"]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, "-u", *command], stdout=output, stderr=errors, start_new_session=True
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
        verdict = "skipped, as there is no GPU"
    return verdict, "".join(lines[-SHOWN_LINES:]).rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(LIMITS))
    parser.add_argument("--report", type=Path, default=Path("gpu_report.md"))
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(LIMITS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if not (given.tiny or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --tiny runs on a CPU")

    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    report, is_clean = f"# lmkit on {card}, with torch {torch.__version__}\n", True
    for part in given.parts or LIMITS:
        began = time.monotonic()
        verdict, output = run(part, given.tiny, given.patience)
        is_clean &= not verdict.isupper()
        section = (
            f"\n## {part}: {verdict} ({time.monotonic() - began:.0f} s)\n\n```\n{output}\n```\n"
        )
        print(section, flush=True)
        given.report.write_text(report := report + section)
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
