"""An option is a dataclass field. Flags, help, checks and saved settings all derive from it."""

import dataclasses
import functools
import math
import os
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from lmkit.errors import LmkitError, unknown

T = TypeVar("T")
Flags = Mapping[str, Any]
"""Values of options by name, before they are resolved into dataclasses."""
PathKind = Literal["file", "model", "named", "mixture"]
"""A file or folder; that or a name on the hub; either after NAME=; or folders with weights."""


@dataclass(frozen=True)
class Option:
    """One field of an options dataclass, with its type taken apart."""

    name: str
    type: type
    default: Any
    help: str
    repeated: bool
    choices: tuple[str, ...]
    aliases: tuple[str, ...]
    minimum: float | None
    maximum: float | None
    path: PathKind | None
    splits: bool

    @property
    def flag(self) -> str:
        return flag(self.name)

    def check(self, value: Any) -> Any:
        """The value in this option's type, or an error that names the flag."""
        if not self.repeated:
            return self._check_one(value)
        values = value if isinstance(value, list | tuple) else [value]
        if self.choices or self.splits:
            values = [part for item in values for part in str(item).replace(",", " ").split()]
        return tuple(self._check_one(item) for item in values)

    def _check_one(self, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if type(value) is list and self.type is tuple:  # JSON has no tuples.
            value = tuple(value)
        if type(value) is int and self.type in (float, str):
            value = self.type(str(value))  # A number too large for a float so becomes infinite.
        if not isinstance(value, self.type) or (type(value) is bool and self.type is int):
            raise LmkitError(f"{self.flag} takes a value of type {self.type.__name__}: {value!r}")
        if self.choices and value not in self.choices:
            raise unknown(self.flag, str(value), self.choices)
        if isinstance(value, int | float):
            if isinstance(value, float) and not math.isfinite(value):
                raise LmkitError(f"{self.flag} must be a finite number, not {value}")
            if self.minimum is not None and value < self.minimum:
                raise LmkitError(f"{self.flag} must be at least {self.minimum}, not {value}")
            if self.maximum is not None and value > self.maximum:
                raise LmkitError(f"{self.flag} must be at most {self.maximum}, not {value}")
        return value


def option(
    default: Any,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    path: PathKind | None = None,
    splits: bool = False,
) -> Any:
    """Declare a field of an options dataclass.

    A `Literal` type lists the choices, and a `tuple` type makes the flag repeatable. One that has
    choices, or that `splits`, also takes several values with commas between. In a config file, a
    `path` is relative to that file.
    """
    details = {"help": help, "aliases": aliases, "minimum": minimum, "maximum": maximum}
    return dataclasses.field(default=default, metadata=details | {"path": path, "splits": splits})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@functools.cache
def describe(group: type) -> tuple[Option, ...]:
    """The options that a dataclass declares."""
    hints = typing.get_type_hints(group)
    described = []
    for field in dataclasses.fields(group):
        hint = hints[field.name]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        repeated = typing.get_origin(hint) is tuple
        if repeated:
            hint = typing.get_args(hint)[0]
        choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
        details = field.metadata or option(None, "").metadata
        kind = str if choices else hint
        described.append(
            Option(field.name, kind, field.default, repeated=repeated, choices=choices, **details)
        )
    return tuple(described)


def argument(name: str, path: PathKind, repeated: bool = False) -> Option:
    """A command's positional argument, which a config file names as it does an option."""
    return Option(name, str, None, "", repeated, (), (), None, None, path, False)


def by_name(groups: Iterable[type], *arguments: Option) -> dict[str, Option]:
    """Where several groups declare a name, the first one counts."""
    declared: dict[str, Option] = {}
    for each in (*arguments, *(each for group in groups for each in describe(group))):
        declared.setdefault(each.name, each)
    return declared


def names(*groups: type) -> list[str]:
    return [field.name for group in groups for field in dataclasses.fields(group)]


def resolve(group: type[T], *layers: Flags) -> T:
    """A checked, frozen value of an options dataclass. Later layers overrule earlier ones.

    A field that is itself a group of options, and has no default, is resolved in the same way.
    """
    values = {name: x for layer in layers for name, x in layer.items() if x is not None}
    resolved = {}
    for each in describe(typing.cast(type, group)):
        if each.default is dataclasses.MISSING and dataclasses.is_dataclass(each.type):
            resolved[each.name] = resolve(each.type, values)
        elif each.name in values:
            resolved[each.name] = each.check(values[each.name])
    return group(**resolved)


def parse_flags(keywords: Flags, groups: Iterable[type], context: str) -> Flags:
    """The keywords that are set. One that no group declares is refused, and never ignored."""
    flags, known = {name: x for name, x in keywords.items() if x is not None}, names(*groups)
    refuse((name for name in flags if name not in known), context)
    return types.MappingProxyType(flags)


def given(flags: Flags, *groups: type) -> list[str]:
    """The names of these groups' options that the user gave."""
    return [name for name in dict.fromkeys(names(*groups)) if name in flags]


def refuse(option_names: Iterable[str], context: str) -> None:
    if flags := [flag(name) for name in option_names]:
        verb = "does" if len(flags) == 1 else "do"
        raise LmkitError(f"{', '.join(flags)} {verb} not apply to {context}")


@dataclass(frozen=True)
class NoOptions:
    """For a task, criterion or metric that has none."""


def optional_subset_of(group: type, **notes: str) -> Any:
    """A base class with some of a group's options, unset. Notes replace their helps' defaults."""
    fields = []
    for field in dataclasses.fields(group):
        if note := notes.get(field.name):
            text = f"{field.metadata['help'].partition(' Default:')[0]} {note}"
            unset = dataclasses.field(default=None, metadata=field.metadata | {"help": text})
            fields.append((field.name, field.type, unset))
    return dataclasses.make_dataclass(group.__name__, fields, frozen=True)
