"""Config files: a command's options in TOML, with paths that are relative to the file."""

import hashlib
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from lmkit import plugins
from lmkit.errors import LmkitError
from lmkit.io.files import explaining_os_errors, replacing_file
from lmkit.io.grid import UNSET, parse_grid
from lmkit.io.option_names import key_of, option_named
from lmkit.io.ownership import require_replaceable
from lmkit.options import Flags, Option, argument

CONFIG_NAMES = ("config.toml", "lmkit-config.toml")
"""A run writes the second if the first is the user's."""
_USER_DIR = argument("user_dir", "file", repeated=True)
_JSON = replace(argument("json", "file"), type=bool, path=None)
_FOLDER_IN_MIXTURE = re.compile(r"[^,\s][^,]*(?=:\s*[\d.e-]+\s*(,|$))")
_SEAL = "# lmkit replaces this file only while it is unchanged: "

Move = Callable[[str, bool], str]
"""Takes a path, and whether it could be a name on the hub instead. Returns it for a new place."""


class ConfigFile:
    """The file that `--config` names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        try:
            with explaining_os_errors(f"read --config {path}"):
                self._text = self.path.read_text("utf-8-sig")
            self._values = tomllib.loads(self._text)
        except ValueError as error:
            raise LmkitError(f"--config {path} is not valid TOML in UTF-8: {error}") from error

    def load_plugins(self) -> None:
        """This comes before `options`, as a plug-in declares some."""
        for folder in self._only(_USER_DIR) or ():
            plugins.load_plugins(folder)

    def switch(self, name: str) -> bool | None:
        """The value of an option that is true or false."""
        return self._only(replace(_JSON, name=name))

    def options(self, declared: Mapping[str, Option]) -> dict[str, Any]:
        """Its values by their options' names, with paths that hold from the current folder."""
        known, found = {**declared, "user_dir": _USER_DIR, "json": _JSON}, dict[str, Any]()
        for key, value in self._values.items():
            negated = known.get(key_of(key).removeprefix("no-").replace("-", "_"))
            if negated and negated.type is bool and key_of(key) != key_of(negated.name):
                option, value = negated, not self._checked(key, value, negated, declared)
            elif isinstance(value, dict) and key_of(key) != "sweep":
                raise LmkitError(
                    f"{self._where(key)}: write the options with no [{key}] above them"
                )
            else:
                option = option_named(key, known, self._where(key))
            if option.name in found:
                raise LmkitError(f"{self._where(key)}: {option.flag} is set twice")
            found[option.name] = self._checked(key, value, option, declared)
        is_copy = _SEAL in self._text and not any(map(self._is_beside, ("run.json", "sweep.json")))
        if is_copy and self._values.get("save-dir") == ".":
            del found["save_dir"]  # It meant the run's folder, and not wherever the copy lies.
        return {name: value for name, value in found.items() if name in declared}

    def _is_beside(self, name: str) -> bool:
        return self.path.with_name(name).exists()

    def _only(self, option: Option) -> Any:
        keys = (key for key in self._values if key_of(key) == key_of(option.name))
        return next((self._checked(key, self._values[key], option, {}) for key in keys), None)

    def _checked(self, key: str, value: Any, option: Option, declared: Mapping[str, Option]) -> Any:
        try:
            if option.name == "sweep":
                return _moved_grid(parse_grid(value, declared), declared, self._from_here)
            if (
                isinstance(value, list)
                and option.type is str
                and not (option.repeated or option.path)
            ):
                value = ",".join(map(str, value))  # As for adam-betas.
            # Tasks may give one name different choices, so the command checks those itself.
            return _moved(replace(option, choices=()).check(value), option, self._from_here)
        except LmkitError as error:
            is_list = isinstance(value, list) and not option.repeated and "sweep" in declared
            hint = "; to try several values, put the line under [sweep]" * is_list
            raise LmkitError(f"{self._where(key)}: {error}{hint}") from error

    def _from_here(self, value: str, may_be_on_hub: bool) -> str:
        if (path := Path(value).expanduser()).is_absolute():
            return str(path)
        beside = os.path.normpath(self.path.parent.resolve() / value)
        is_local = value.startswith(".") or Path(beside).exists() or path.exists()
        return value if may_be_on_hub and not is_local else os.path.relpath(beside)

    def _where(self, key: str) -> str:
        found = re.search(rf"""(?m)^[ \t\["']*{re.escape(key)}["']?\s*[=\].]""", self._text)
        line = found and self._text.count("\n", 0, found.start()) + 1
        return f"{self.path}, line {line}" if line else str(self.path)


def _moved(value: Any, option: Option, move: Move) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_moved(each, option, move) for each in value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (option.path and value) or value == "-" or "://" in value:
        return value
    if option.path == "mixture" and _FOLDER_IN_MIXTURE.search(value):
        return _FOLDER_IN_MIXTURE.sub(lambda folder: move(folder[0], False), value)
    if option.path == "named" and (parts := re.fullmatch(r"([^=/]+=)(.+)", value)):
        return parts[1] + move(parts[2], True)
    return move(value, option.path in ("model", "named"))


def _moved_grid(grid: Flags, declared: Mapping[str, Option], move: Move) -> dict[str, Any]:
    return {name: _moved(values, declared[name], move) for name, values in grid.items()}


def write_config(
    folder: Path,
    flags: Flags,
    declared: Mapping[str, Option],
    remarks: Iterable[str],
    defaults: Flags,
) -> None:
    """Writes the folder's config.toml. The `remarks` and the `defaults` are only comments."""

    def from_folder(value: str, may_be_on_hub: bool) -> str:
        path = Path(value)
        if path.is_absolute() or value.startswith("~") or (may_be_on_hub and not path.exists()):
            return value
        return os.path.relpath(path.parent.resolve() / path.name, folder.resolve())

    values = {x: _moved(flags[x], declared[x], from_folder) for x in flags if x != "sweep"}
    values["save_dir"] = "."
    if plugins.user_dirs:
        values["user_dir"] = plugins.user_dirs
    if "sweep" in flags:
        grid = _moved_grid(flags["sweep"], declared, from_folder).items()
        values["sweep"] = {
            key_of(name): [UNSET if x is None else x for x in xs] for name, xs in grid
        }
    text = _as_comments(remarks) + "\n" + _as_toml(values) + "\n"
    if defaults := {name: x for name, x in defaults.items() if x not in (None, ())}:
        text += _as_comments(["The other options came to these values:"])
        text += _as_comments(_as_toml(defaults).splitlines()) + "\n"
    path, spare = (folder / name for name in CONFIG_NAMES)
    if not _is_replaceable(path):
        require_replaceable(path := spare, "--save-dir", _is_replaceable(spare))
    with replacing_file(path) as partial:
        partial.write_bytes(_sealed(text.encode()))


def _as_toml(values: Flags) -> str:
    single = {x: y[0] if isinstance(y, tuple) and len(y) == 1 else y for x, y in values.items()}
    return tomli_w.dumps({key_of(name): value for name, value in single.items()})


def _as_comments(lines: Iterable[str]) -> str:
    return "".join(f"# {' '.join(line.split())}\n" for line in lines)


def _sealed(content: bytes) -> bytes:
    return content + f"{_SEAL}{hashlib.sha256(content).hexdigest()[:8]}\n".encode()


def _is_replaceable(path: Path) -> bool:
    if not path.exists():
        return True
    content = path.read_bytes()
    return content == _sealed(content.rpartition(_SEAL.encode())[0])
