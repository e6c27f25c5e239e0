"""Reads `--sweep`: the options that vary, and the values of each."""

import csv
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkit.errors import LmkitError
from lmkit.io.option_names import option_named
from lmkit.options import Option

Grid = dict[str, list[Any]]
"""Each option's values. None stands for leaving it out."""

UNSET = "none"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_FOR_THE_WHOLE_SWEEP = ("sweep", "save_dir", "dry_run", "device", "stop_time_hours")


def parse_grid(sweep: Any, declared: Mapping[str, Option]) -> Grid:
    """`sweep` has texts like lr=1e-5,2e-5, or is a mapping from names to lists."""
    texts = [sweep] if isinstance(sweep, str) else sweep
    grid: Grid = {}
    for name, values in sweep.items() if isinstance(sweep, Mapping) else map(_split, texts):
        option = option_named(name, declared, "--sweep")
        if option.name in _FOR_THE_WHOLE_SWEEP:
            raise LmkitError(f"--sweep cannot vary {option.flag}, which is for the whole sweep")
        if option.name in grid:
            raise LmkitError(f"--sweep names {option.flag} twice; give all its values at once")
        listed = values if isinstance(values, list | tuple | range) else [values]
        if not listed or "" in listed:
            raise LmkitError(f"--sweep {name} has an empty value; write {UNSET} to leave it out")
        grid[option.name] = list(dict.fromkeys(_value(each, option) for each in listed))
    return grid


def _split(text: Any) -> tuple[str, list[str]]:
    """A value that has commas itself stands in double quotes."""
    name, equals, values = str(text).partition("=")
    if not equals or "\n" in values:
        raise LmkitError(f"--sweep takes a name and values, as in lr=1e-5,2e-5, and not {text!r}")
    return name, next(csv.reader([values], skipinitialspace=True), [])


def _value(value: Any, option: Option) -> Any:
    if value is None or (str(value).lower() == UNSET and UNSET not in option.choices):
        return None
    if isinstance(value, str) and option.type is bool:
        value = _BOOLEANS.get(value.strip().lower(), value)
    elif isinstance(value, str):
        try:
            value = option.type(value)
        except ValueError:
            raise LmkitError(
                f"--sweep: {option.flag} takes a value of type {option.type.__name__}: {value!r}. "
                "List the values with commas between, as in seed=1,2,3"
            ) from None
    # Tasks may give one name different choices, so each run checks those itself.
    return replace(option, choices=(), splits=option.splits or bool(option.choices)).check(value)
