"""What a recipe is going to download and to run."""

import shlex
import sys
from itertools import pairwise
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.io.readers.datasets import dataset_name
from lmkit.io.readers.hub_sets import BY_HAND, HUB_SETS, HubSet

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


def show(out: str, with_commands: str = "") -> None:
    """Standard input has a command in each line, with tabs between words. ! marks a problem."""
    lines = dict.fromkeys(filter(None, sys.stdin.read().splitlines()))
    commands = [line.removesuffix("\t").split("\t") for line in lines]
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
