"""What a run is going to take: updates, tokens and disk, and in a dry run time and memory."""

import math
import shutil
from dataclasses import asdict, dataclass
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

from lmkit.data.examples import Examples
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.models.sizes import DropoutOptions, SizeOptions
from lmkit.options import flag, names
from lmkit.progress import amount_of_bytes, amount_of_time
from lmkit.registry import criteria
from lmkit.runtime.distributed import Workers
from lmkit.tasks.base import Task
from lmkit.training.config import TrainConfig
from lmkit.training.memory import splits_freely
from lmkit.training.optimizer import state_bytes
from lmkit.training.options import Settings
from lmkit.training.run_folder import RunFolder


@dataclass(frozen=True)
class Plan:
    """What `--dry-run` returns."""

    parameters: int
    updates: int
    tokens: int
    """In all the updates, on each example's longer side."""
    seconds: float
    """For the updates that are left, with their validations."""
    memory_bytes: int
    """The peak of one worker: on a GPU that of its tensors, and else that of the process."""
    disk_bytes: int
    """The save folder at the end."""
    options: dict[str, Any]

    def __str__(self) -> str:
        is_off = {name: x is None or x is False or x == () for name, x in self.options.items()}
        options = {flag(name): x for name, x in self.options.items() if not is_off[name]}
        figures = {
            "parameters": f"{self.parameters:,}",
            "updates": f"{self.updates:,}",
            "tokens": f"{self.tokens:,}",
            "time left": f"about {amount_of_time(self.seconds)}",
            "peak memory": f"about {amount_of_bytes(self.memory_bytes)}",
            "disk": f"about {amount_of_bytes(self.disk_bytes)}",
        }
        lines = [f"{name} {_shown(value)}".rstrip() for name, value in options.items()]
        return "\n".join([*lines, "", *(f"{name:<12} {x}" for name, x in figures.items())])


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "" if value is True else f"{value:.6g}" if isinstance(value, float) else str(value)


def resolved_options(
    config: TrainConfig, task: Task, settings: Settings, workers: Workers
) -> dict[str, Any]:
    """Each option's value, with every default filled in."""
    model, batch, placement = asdict(task.bundle.config), settings.batch, workers.placement
    options = asdict(config.start) | asdict(config.objective)
    sizes = names(SizeOptions) if config.start.arch else []
    options |= {name: model[name] for name in sizes if model.get(name)}
    options |= {name: model[name] for name in names(DropoutOptions) if name in model}
    for group in (
        *[config.lora] * bool(config.lora.lora_rank),
        *[config.distillation] * bool(config.distillation.teacher),
        *[config.weighting] * bool(config.weighting.class_weights),
        *(task.options, config.options_of(criteria[task.criterion].Options)),
        *(settings.duration, settings.batches, settings.optimizer, settings.saving, settings.scale),
    ):
        options |= vars(group)
    if batch.examples and splits_freely(settings) and not settings.batches.batch_size:
        options |= {"total_batch_size": batch.examples * batch.count, "update_freq": 1}
        options |= {"max_tokens": batch.micro_batch_tokens}
    del options["dry_run"]
    if settings.optimizer.lr_scheduler != "wsd":
        del options["decay_ratio"]
    options |= {"task": task.name, "criterion": task.criterion, "max_update": settings.updates}
    return options | {"device": str(placement.device), "precision": placement.precision}


class Workload:
    """Counts a run's work from any update on."""

    def __init__(self, phases: list[Examples], ends: tuple[float, ...], settings: Settings) -> None:
        self._settings, sizes = settings, phases[0].sizes
        self._spans = list(pairwise([0, *settings.updates_at(ends)]))
        self.tokens_an_update = [settings.batch.typical_tokens(each.sizes) for each in phases]
        an_epoch = len(sizes) * float(sizes.mean()) / self.tokens_an_update[0]
        self._updates_an_epoch = math.ceil(round(an_epoch, 6))

    def updates_after(self, update: int) -> list[int]:
        """In each phase."""
        return [max(end - max(start, update), 0) for start, end in self._spans]

    def tokens_after(self, update: int) -> float:
        pairs = zip(self.updates_after(update), self.tokens_an_update, strict=True)
        return sum(count * tokens for count, tokens in pairs)

    def saves_after(self, update: int, *other_intervals: int) -> int:
        """Those that come with a validation. `other_intervals` are counted in too."""
        saving, last = self._settings.saving, self._settings.updates
        epochs = saving.save_interval * self._updates_an_epoch
        given = (epochs, saving.save_interval_updates, saving.keep_every, last, *other_intervals)
        intervals = [each for each in given if each]
        # An update that is due for two reasons counts once.
        return sum(
            (-1) ** (size + 1) * (last // math.lcm(*some) - update // math.lcm(*some))
            for size in range(1, len(intervals) + 1)
            for some in combinations(intervals, size)
        )


@dataclass(frozen=True)
class DiskUse:
    """In bytes."""

    model: int
    last: int
    """checkpoint_last, with the optimiser's state. It is there twice while it is replaced."""
    total: int
    """All the checkpoints, at the end."""

    def require_room(self, folder: RunFolder) -> None:
        place = next(x for x in (folder.path, *folder.path.absolute().parents) if x.exists())
        present = min(sum(map(bytes_in, folder.path.glob("checkpoint_*"))), self.total)
        needed, free = self.total + self.last - present, shutil.disk_usage(place).free
        if needed > free:
            fewer = ", or keep fewer checkpoints" * (self.total > self.last + self.model)
            raise LmkitError(
                f"the checkpoints need {amount_of_bytes(needed)} more, and the disk of --save-dir "
                f"{folder.path} has {amount_of_bytes(free)} free. Make room, or choose "
                f"another --save-dir{fewer}"
            )


def disk_use(bundle: Bundle, settings: Settings, workload: Workload, validates: bool) -> DiskUse:
    saving, tokenizer = settings.saving, len(bundle.tokenizer.backend.to_str(pretty=True))
    model = tokenizer + sum(weight.nbytes for weight in bundle.model.state_dict().values())
    last = model + state_bytes(bundle.model, settings.optimizer)
    milestones = settings.updates // saving.keep_every if saving.keep_every else 0
    latest = min(saving.keep_checkpoints, workload.saves_after(0) - milestones)
    return DiskUse(model, last, last + model * (validates + milestones + latest))


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
