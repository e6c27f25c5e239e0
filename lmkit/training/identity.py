"""The facts that make a run the run that it is. A folder that holds another run is refused."""

import os
from typing import Any

from lmkit.training.config import TrainConfig
from lmkit.training.run_folder import RunFolder


class Identity:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.record = folder, folder.earlier_run() or {}
        """The run.json of a run that has left a checkpoint in the folder."""
        self.earlier: dict[str, Any] = self.record.get("identity", {})
        self.facts: dict[str, Any] = {}

    def note(self, facts: dict[str, Any]) -> None:
        self.facts |= facts
        self._folder.require_same(self.earlier, facts)

    def note_start(self, config: TrainConfig) -> None:
        """The model counts as the same if it has moved along with the run, or has since gone."""
        start, path = config.start, config.model_path
        route = path and os.path.relpath(path, self._folder.path.resolve())
        name, pinned = config.model_name, self.record.get("revisions", {}).get("model")
        name = self.earlier["model"] if pinned and name == pinned else name
        self.facts |= {"model": name, "route_to_model": route}
        if self.earlier.get("route_to_model") != route:
            self.note({"model": name})
        self.note({"arch": start.arch, "fast": start.fast, "seed": config.objective.seed})
        cuts = ("pretrained_layers", "keep_layers", "keep_decoder_layers")
        self.note({name: getattr(start, name) for name in cuts})
        self.note({"paper_init": bool(start.paper_init)})
        for group in (config.size, config.dropout, config.lora):
            self.note(vars(group))
