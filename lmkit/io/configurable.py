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
_EITHER_OR = ({"arch", "model"}, {"valid", "valid_fraction"}, {"warmup_updates", "warmup_ratio"})
"""A flag for one of these overrules the file's value of the other too."""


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
            swept = parse_grid(given.pop("sweep", ()), declared)
            overruled = {*given, *swept}
            overruled |= {x for pair in _EITHER_OR if overruled & pair for x in pair}
            grid = {x: y for x, y in saved.pop("sweep", {}).items() if x not in overruled} | swept
            saved = {name: value for name, value in saved.items() if name not in overruled}
            saved |= {"sweep": grid} if grid else {}
            if output := (saved | given).get("output"):
                require_replaceable(Path(output), "--output", True, inputs=[file.path])
            return command(**saved | given)

        return cast(Command, configured)

    return decorate
