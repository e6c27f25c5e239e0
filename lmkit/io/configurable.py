"""Gives a command its `config` option."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from lmkit.io.config_file import ConfigFile
from lmkit.io.grid import parse_grid
from lmkit.io.ownership import require_replaceable
from lmkit.options import Option, by_name

Command = TypeVar("Command", bound=Callable[..., Any])


def configurable(
    groups: Callable[[], list[type]], *arguments: Option
) -> Callable[[Command], Command]:
    """The command gets the file's options and `arguments`, with those that it is given on top."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def configured(*values: Any, config: Any = None, **options: Any) -> Any:
            if config is None:
                return command(*values, **options)
            (file := ConfigFile(config)).load_plugins()
            declared = by_name(groups(), *arguments)
            saved = file.options(declared)
            given = {name: value for name, value in options.items() if value is not None}
            given |= {each.name: x for each, x in zip(arguments, values, strict=False) if x}
            # A flag overrules the file, whichever of the two sweeps that option.
            if "sweep" in given:
                swept = parse_grid(given["sweep"], declared)
                saved = {name: value for name, value in saved.items() if name not in swept}
            elif "sweep" in saved:
                saved["sweep"] = {x: each for x, each in saved["sweep"].items() if x not in given}
            if output := (saved | given).get("output"):
                require_replaceable(Path(output), "--output", True, inputs=[file.path])
            return command(**saved | given)

        return cast(Command, configured)

    return decorate
