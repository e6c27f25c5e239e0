"""A subcommand's flags, as the library's option dataclasses declare them.

Finding them imports torch. Help and completion have to be quick, so they read a stored copy.
"""

import builtins
import functools
import importlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkit import registry
from lmkit.options import Option, describe

STORED_FLAGS = Path(__file__).with_name("flags.json")


@dataclass(frozen=True)
class Flag:
    name: str
    spellings: list[str]
    type: type
    repeated: bool
    help: str
    section: str
    suggestions: list[str]
    """The values that completion offers."""


def declared_flags(subcommand: str) -> list[Flag]:
    declared: dict[str, dict[type, Option]] = {}
    for group in importlib.import_module(f"lmkit.commands.{subcommand}").option_groups():
        for option in describe(group):
            declared.setdefault(option.name, {})[group] = option
    return [_flag(subcommand, same) for same in declared.values()]


def stored_flags(subcommand: str) -> list[Flag]:
    return [
        Flag(name, spellings, getattr(builtins, kind), *rest)
        for name, spellings, kind, *rest in _stored()[subcommand]
    ]


@functools.cache
def _stored() -> dict[str, list[list[Any]]]:
    return json.loads(STORED_FLAGS.read_text("utf-8"))


def _registered_values(subcommand: str, name: str) -> Iterable[str]:
    """For an option that takes a name, and so has no fixed choices."""
    from lmkit.io.readers.datasets import DATASETS
    from lmkit.tasks.catalogue import predicting_tasks, trainable_tasks

    if name == "task" and subcommand == "predict":
        return predicting_tasks()
    if name == "task":
        return trainable_tasks({"pretrain": True, "finetune": False}.get(subcommand))
    tables = {
        "arch": registry.architectures,
        "criterion": registry.criteria,
        "metric": registry.metrics,
        "noise": registry.noises,
    }
    if name in tables:
        return tables[name].entries()
    return DATASETS if name == "dataset" else ()


def _flag(subcommand: str, declared: dict[type, Option]) -> Flag:
    """Several tasks may declare one name, each with its own default."""
    option, *_ = same = list(declared.values())
    spellings = [option.flag, *dict.fromkeys(alias for each in same for alias in each.aliases)]
    if option.type is bool and any(each.default is not False for each in same):
        spellings[0] += f"/--no-{option.flag[2:]}"
    choices = dict.fromkeys(choice for each in same for choice in each.choices)
    text = f"[{', '.join(choices)}] {option.help}" if choices else option.help
    if "Default" not in text and (defaults := _shown_defaults(declared)):
        text += f" Default: {defaults}."
    section = (next(iter(declared)).__doc__ or "Options").splitlines()[0]
    values = [*(choices or _registered_values(subcommand, option.name))]
    return Flag(option.name, spellings, option.type, option.repeated, text, section, values)


def _shown_defaults(declared: dict[type, Option]) -> str:
    shown = {group: _shown(option.default) for group, option in declared.items()}
    if len(distinct := set(shown.values()) - {""}) < 2:
        return "".join(distinct)
    owners = {task.Options: name for name, task in registry.tasks.entries().items()}
    return ", ".join(f"{text} for {owners.get(group, 'others')}" for group, text in shown.items())


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, tuple):
        return ",".join(default)
    if isinstance(default, float):
        return f"{default:.3g}"
    return "" if default is None else str(default)
