"""What a recipe is going to download and to run, and what that will take."""

import json
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import dataset_name
from lmkit.io.readers.hub_sets import BY_HAND, HUB_SETS, HubSet
from lmkit.progress import amount_of_bytes, amount_of_time

_NAME_A_MODEL = ("--model", "--tokenizer", "--rerank-model", "--bertscore-model", "acceptability")
_SETS = {found.address(split): found for found in HUB_SETS.values() for split in found.files}


def address(dataset: str, split: str) -> None:
    """Prints where the split is, or else fails with what the user has to get."""
    if (name := dataset_name(dataset)) in BY_HAND:
        print(f"{name} cannot be fetched: {BY_HAND[name]}")
        sys.exit(1)
    if split not in HUB_SETS[name].files:
        print(f"the hub's {name} has no files for {split}")
        sys.exit(1)
    print(HUB_SETS[name].address(split))


def _commands() -> list[list[str]]:
    """Standard input has a command in each line, with tabs between words.

    ! marks a problem, and > the record of what a data folder was made from.
    """
    lines = dict.fromkeys(filter(None, sys.stdin.read().splitlines()))
    return [line.removesuffix("\t").split("\t") for line in lines]


def estimate(out: str) -> None:
    """Prepares the data, and makes a dry run of each training whose inputs are there."""
    plans, waiting = [], 0
    for words in _commands():
        is_training, missing = "--save-dir" in words, _missing_input(words, out)
        if words[0] == ">":
            record, *sources = words[1:]
            if Path(record.removesuffix(".sources")).is_dir():
                Path(record).write_text("\n".join(" ".join(sources).split()) + "\n", "utf-8")
        elif words[:2] == ["lmkit", "preprocess"] and not missing:
            _output_of(words)
        elif is_training and missing:
            print(f"{shlex.join(words)}\n    cannot be planned until {missing} is there")
            waiting += 1
        elif is_training:
            plans.append(plan := json.loads(_output_of([*words, "--dry-run", "--json"])))
            size = ", ".join(f"{plan[x]:,} {x}" for x in ("parameters", "updates", "tokens"))
            print(f"{shlex.join(words)}\n    {size}\n    {_costs([plan])}", flush=True)
    others = f", and {waiting} not yet" * bool(waiting)
    print(f"trainings planned: {len(plans)}{others}; in all {_costs(plans)}")


def _missing_input(words: list[str], out: str) -> str | None:
    """A path in OUT that an earlier step has yet to make. A mixture has several, with weights."""
    inputs = (word for flag, word in pairwise(words) if flag not in ("--save-dir", "--destdir"))
    paths = (path for word in inputs for path in re.split(r":[\d.]+(?:,|$)", word))
    own = (Path(path) for path in paths if path.startswith(f"{out}/"))
    # A prefix stands for the files that add a language to it.
    return next(
        (str(x) for x in own if not (x.exists() or any(x.parent.glob(f"{x.name}.*")))), None
    )


def _output_of(words: list[str]) -> str:
    done = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def _costs(plans: list[dict]) -> str:
    seconds, disk = (sum(plan[name] for plan in plans) for name in ("seconds", "disk_bytes"))
    memory = amount_of_bytes(max((plan["memory_bytes"] for plan in plans), default=0))
    return (
        f"about {amount_of_time(seconds)}, {memory} of memory and {amount_of_bytes(disk)} of disk"
    )


def show(out: str, with_commands: str = "") -> None:
    commands = [words for words in _commands() if words[0] != ">"]
    if not commands:
        raise LmkitError("nothing is chosen; see --help for the names that TASKS and the like take")
    if problems := [words[1] for words in commands if words[0] == "!"]:
        raise LmkitError(problems[0])
    if downloads := dict.fromkeys(x for words in commands for x in _downloads(words, out)):
        print("# These are downloaded, unless they are there from an earlier run:")
        print(*(f"#   {each}" for each in downloads), sep="\n")
    if with_commands:
        print(*map(shlex.join, commands), sep="\n")


def _downloads(words: list[str], out: str) -> list[str]:
    found = []
    for flag, value in pairwise(words):
        if flag == "--dataset" and words[1] == "preprocess" and not _names_files(words):
            found.append(_described(HUB_SETS[dataset_name(value)]))
        elif value in _SETS:
            found.append(_described(_SETS[value]))
        elif "://" in value:
            found.append(value)
        elif flag in _NAME_A_MODEL and not (value.startswith((out, "/")) or Path(value).exists()):
            found.append(f"the model {value}")
    return found


def _names_files(words: list[str]) -> bool:
    return "--train" in words or "--trainpref" in words


def _described(found: HubSet) -> str:
    size, folder = found.megabytes, Path(next(iter(found.files.values()))).parent.name
    amount = f"{size / 1000:.3g} GB" if size >= 1000 else f"{size:g} MB"
    return f"the data {found.repository}{'/' * bool(folder)}{folder}, up to about {amount}"
