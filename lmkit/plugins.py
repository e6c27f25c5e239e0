"""Imports code that adds to the registry: installed packages' entry points, and `--user-dir`."""

import functools
import importlib
import importlib.util
import sys
from os import PathLike
from pathlib import Path
from typing import Any

from lmkit.errors import LmkitError

ENTRY_POINTS = "lmkit.plugins"
user_dirs: list[str] = []
"""Those that have been imported. A run needs them to be repeated."""


def installed_plugins() -> list[Any]:
    # Imported here, as `lmkit --help` has no need of it.
    from importlib.metadata import entry_points

    return list(entry_points(group=ENTRY_POINTS))


@functools.cache
def load_installed() -> None:
    for entry in installed_plugins():
        try:
            entry.load()
        except ImportError as error:
            raise LmkitError(f"cannot import the plug-in {entry.value}: {error}") from error


def load_plugins(user_dir: str | PathLike[str]) -> None:
    """Import a Python file, or a folder as a package and then each of its modules, once."""
    path = Path(user_dir).expanduser().resolve()
    if not (path.is_dir() or (path.suffix == ".py" and path.is_file())):
        raise LmkitError(f"--user-dir {user_dir} is neither a folder nor a Python file")
    name, package = path.stem, path.is_dir()
    modules = [
        ".".join(file.relative_to(path).with_suffix("").parts)
        for pattern in ("*.py", "tasks/*.py", "models/*.py", "criteria/*.py")
        for file in sorted(path.glob(pattern))
        if not file.name.startswith(("_", ".")) and file.name != "setup.py"
    ]
    if package and not modules and not (path / "__init__.py").exists():
        raise LmkitError(f"--user-dir {user_dir} holds no Python files")
    if str(path.parent) not in sys.path:
        # At the end, so that nothing beside the plug-in can hide an installed package.
        sys.path.append(str(path.parent))
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name) if "." not in name else None
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    if path not in [Path(place).resolve() for place in places or ()]:
        raise LmkitError(f"--user-dir {user_dir}: Python cannot import it as {name!r}; rename it")
    for module in (name, *(f"{name}.{each}" for each in modules)):
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise LmkitError(
                f"cannot import {module} from --user-dir {user_dir}: {error}"
            ) from error
    if str(path) not in user_dirs:
        user_dirs.append(str(path))
