"""The recipes' helpers: python recipes/tools COMMAND ARGUMENTS..."""

import sys
from importlib.util import find_spec

import plan
import scores
import tables
import texts

from lmkit.errors import LmkitError

COMMANDS = {
    "address": plan.address,
    "plan": plan.show,
    "estimate": plan.estimate,
    "best": scores.best,
    "best-run": scores.best_run,
    "mean": scores.mean,
    "pick": scores.pick,
    "table": tables.show,
    "can-draw": lambda: sys.exit(not find_spec("matplotlib")),
    "bars": tables.bars,
    "curves": tables.curves,
    "lead": texts.lead,
    "rest": texts.rest,
    "split-fifths": texts.split_fifths,
    "majority": texts.majority,
    "acceptability": texts.acceptability,
}

try:
    COMMANDS[sys.argv[1]](*sys.argv[2:])
except LmkitError as error:
    sys.exit(f"error: {error}")
