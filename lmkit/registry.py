"""Names of families, architectures, tasks, noises, criteria and metrics, for all subcommands."""

import importlib
import pkgutil
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from lmkit.errors import LmkitError, unknown
from lmkit.plugins import load_installed

T = TypeVar("T")
_IMPORTING = threading.RLock()


def canonical(name: str) -> str:
    """fairseq writes `bart_large` where lmkit writes `bart-large`."""
    return name.lower().replace("_", "-")


class Registry:
    """Maps names to things. Every module of `package` is imported on first use."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind = kind
        self._package, self._imported = package, False
        self._entries: dict[str, Any] = {}
        self.aliases: dict[str, str] = {}

    def register(self, name: str, *aliases: str) -> Callable[[T], T]:
        def add(entry: T) -> T:
            if canonical(name) in self._entries:
                raise LmkitError(f"the {self.kind} {name!r} is registered twice")
            self._entries[canonical(name)] = entry
            self.aliases.update({canonical(alias): canonical(name) for alias in aliases})
            return entry

        return add

    def _complete(self) -> dict[str, Any]:
        with _IMPORTING:
            if not self._imported:
                # Set first, as a plug-in may look up a name while it is being imported.
                package, self._imported = importlib.import_module(self._package), True
                for module in pkgutil.walk_packages(package.__path__, f"{self._package}."):
                    importlib.import_module(module.name)
                load_installed()
        return self._entries

    def entries(self) -> dict[str, Any]:
        return dict(sorted(self._complete().items()))

    def resolve(self, name: str) -> str:
        """The registered spelling of a name or alias."""
        entries = self._complete()
        resolved = self.aliases.get(canonical(name), canonical(name))
        if resolved not in entries:
            known = unknown(self.kind, name, sorted(entries))
            raise LmkitError(f"{known}. A plug-in's names need its --user-dir")
        return resolved

    def __getitem__(self, name: str) -> Any:
        resolved = self.resolve(name)
        return self._entries[resolved]


architectures = Registry("architecture", "lmkit.models.families")
families = Registry("model family", "lmkit.models.families")
tasks = Registry("task", "lmkit.tasks")
noises = Registry("noise", "lmkit.data")
criteria = Registry("criterion", "lmkit.criteria")
metrics = Registry("metric", "lmkit.metrics")

register_architecture = architectures.register
register_family = families.register
register_task = tasks.register
register_noise = noises.register
register_criterion = criteria.register
register_metric = metrics.register
