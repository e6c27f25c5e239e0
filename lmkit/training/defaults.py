"""Fills in what the user left out: the paper's values, scaled for small models and short runs."""

import math
from dataclasses import replace
from typing import Any

from lmkit.data.batching import BatchSize, count_updates
from lmkit.data.examples import Examples
from lmkit.data.sizes import Sizes
from lmkit.errors import LmkitError
from lmkit.models.model import Model
from lmkit.nn.config import ModelConfig
from lmkit.options import Flags, flag, refuse
from lmkit.progress import log
from lmkit.registry import architectures
from lmkit.runtime.devices import Placement
from lmkit.runtime.distributed import Workers
from lmkit.tasks.base import Task
from lmkit.training.compiling import can_compile
from lmkit.training.config import TrainConfig
from lmkit.training.memory import tokens_that_fit
from lmkit.training.options import BatchOptions, DurationOptions, OptimizerOptions, Settings
from lmkit.training.state import State

_PAPER_WIDTH = 768
_COMMON: dict[str, Any] = {
    "lr_scheduler": "linear",
    "adam_betas": "0.9,0.999",
    "adam_eps": 1e-8,
    "clip_norm": 1.0,
}
_FROM_SCRATCH: dict[str, Any] = {
    "batch_size": 256,
    "max_epoch": 10,
    "lr": 3e-4,
    "warmup_updates": 4000,
    "adam_betas": "0.9,0.98",
}
_PRETRAINING_EPOCHS = 40
_MOST_FINETUNING_EPOCHS = 50
_FEWEST_FINETUNING_UPDATES = 200
_FEWEST_UPDATES_AN_EPOCH = 100
_SMALLEST_BATCH = 16
# After a shorter one, a post-norm model stays for long at the loss of word frequencies.
_ADAMS_WARMUP = 200


def resolve_settings(
    config: TrainConfig,
    task: Task,
    phases: list[Examples],
    workers: Workers,
    state: State,
    kept_defaults: Flags,
) -> Settings:
    """The final settings of a run. `kept_defaults` are any that a resumed one has to keep."""
    model, seed = task.bundle.model, config.objective.seed
    duration, batches, scale = config.duration, config.batches, config.scale
    paper = {**_paper_values(config, task), **kept_defaults}
    sizes, longest = phases[0].sizes, max(int(phase.sizes.max()) for phase in phases)
    if batches.max_tokens and longest > batches.max_tokens:
        log.warning("examples over --max-tokens (up to %d) get a batch of their own", longest)
    # Workers may differ in memory, but must divide an update alike.
    fitting = min(workers.all_gather(tokens_that_fit(model, longest, workers.placement, scale)))
    batch = _batch_size(batches, paper, sizes, model.config, workers.world_size, fitting)
    if phases[0].has_windows and not (batch.tokens or batch.micro_batch_tokens):
        # A --batch-size that suits cut texts may be far too much with all of their windows.
        batch = replace(batch, micro_batch_tokens=fitting)
    # The updates so far may have had another size. A later phase's epochs count for nothing.
    since = state if len(phases) == 1 else State()
    plan = f"{batch}, {duration.max_epoch} epochs, {duration.max_update} updates"
    updates = state.planned.get(plan) or _total_updates(
        duration, paper, config.pretraining, sizes, batch, seed, since
    )
    state.planned = {plan: updates}
    optimizer = _optimizer_options(config, paper, updates)
    if scale.compile is None:
        tokens = updates * batch.typical_tokens(sizes) / workers.world_size
        scale = replace(scale, compile=_repays_compiling(model, tokens, workers.placement))
    elif scale.compile:
        scale = replace(scale, compile=can_compile(workers.placement.device))
    return Settings(seed, updates, batch, duration, batches, optimizer, config.saving, scale)


def _paper_values(config: TrainConfig, task: Task) -> dict[str, Any]:
    arch, fast = config.start.arch, config.start.fast
    optimizer = config.options_of(OptimizerOptions).optimizer
    family, width, from_scratch = task.bundle.family, task.bundle.config.width, bool(arch)
    if config.pretraining:
        values = _COMMON | family.pretraining
    elif from_scratch:
        values = _COMMON | _FROM_SCRATCH
    else:
        values = _COMMON | family.finetuning | task.training_defaults()
        values |= family.finetuning_by_task.get(task.name, {})
    rate = min(0.256 / width, 2e-3) * (1 if optimizer == "adam" else 4)
    if width < _PAPER_WIDTH and (from_scratch or config.pretraining):
        values |= {"lr": rate, "adam_betas": "0.9,0.98", "clip_norm": 1.0}
    elif width < _PAPER_WIDTH:
        values["lr"] = min(values["lr"] * (_PAPER_WIDTH / width) ** 1.5, 1e-3)
    if config.pretraining and not from_scratch:
        # The rate that trains random weights would wash out trained ones.
        values["lr"] /= 4
    elif task.bundle.metadata.fast and not from_scratch:
        # Its matrices are some four times the usual size, and its token vectors larger still.
        values = {"embedding_lr_scale": 8.0} | values | {"lr": min(4 * values["lr"], 2e-3)}
    if not config.pretraining:
        values.setdefault("embedding_lr_scale", task.bundle.metadata.table_scale)
    if "lr" in config.flags:  # The user's rate is meant for all the weights.
        values.pop("head_lr", None)
    if task.bundle.config.lora_rank:
        values["lr"] = min(10 * values["lr"], 3e-3)
    return values | (architectures[arch].training if arch else {}) | ({"lr": rate} if fast else {})


def _batch_size(
    options: BatchOptions,
    paper: dict[str, Any],
    sizes: Sizes,
    config: ModelConfig,
    workers: int,
    fitting: int,
) -> BatchSize:
    per_device = [name for name in ("batch_size", "max_tokens") if getattr(options, name)]
    total = [name for name in ("total_batch_size", "total_tokens") if getattr(options, name)]
    if total and (options.batch_size or options.update_freq > 1):
        raise LmkitError(f"{flag(total[0])} takes the place of --batch-size and --update-freq")
    if total:
        at_once = options.max_tokens or fitting
        return BatchSize(options.total_batch_size, options.total_tokens, 1, at_once)
    if per_device:
        return BatchSize(options.batch_size, options.max_tokens, options.update_freq * workers)
    examples = paper["batch_size"]
    if examples > 2 * _SMALLEST_BATCH:
        examples = min(examples, max(len(sizes) // _FEWEST_UPDATES_AN_EPOCH, _SMALLEST_BATCH))
        if config.width < _PAPER_WIDTH:
            examples = min(examples, max(round(32 * config.width / sizes.mean()), 4))
    return BatchSize(examples, None, options.update_freq, fitting)


def _total_updates(
    options: DurationOptions,
    paper: dict[str, Any],
    pretraining: bool,
    sizes: Sizes,
    batch: BatchSize,
    seed: int,
    since: State,
) -> int:
    epochs, most = options.max_epoch, options.max_update
    if most and not epochs:
        return most
    if pretraining and not epochs:
        epochs, most = paper.get("max_epoch", _PRETRAINING_EPOCHS), paper.get("max_update")
    elif not epochs:
        fewest = max(_FEWEST_FINETUNING_UPDATES, paper.get("fewest_updates", 0))
        enough = math.ceil(fewest / count_updates(sizes, batch, seed, 1))
        epochs = max(paper["max_epoch"], min(enough, _MOST_FINETUNING_EPOCHS))
    total = since.update + count_updates(sizes, batch, seed, epochs, since.epoch, since.position)
    return min(total, most or total)


def _optimizer_options(
    config: TrainConfig, paper: dict[str, Any], updates: int
) -> OptimizerOptions:
    """With the warm-up as a number of updates."""
    chosen = config.given(OptimizerOptions)
    if "warmup_updates" in chosen and "warmup_ratio" in chosen:
        raise LmkitError("give --warmup-updates or --warmup-ratio, not both")
    options = config.options_of(OptimizerOptions, paper)
    if options.head_lr and not options.lr:
        refuse(["head_lr"], "a run with --lr 0")
    if options.lr_scheduler != "wsd":
        refuse({"decay_ratio"} & set(chosen), f"--lr-scheduler {options.lr_scheduler}")
    if "warmup_updates" in chosen:
        warmup = options.warmup_updates
    elif options.warmup_ratio is not None:
        warmup = round(options.warmup_ratio * updates)
    else:
        needed = min(_ADAMS_WARMUP, updates // 2) if options.optimizer == "adam" else 0
        warmup = min(paper["warmup_updates"], max(updates // 10, needed))
    betas = ",".join(map(str, options.betas))
    return replace(options, warmup_updates=warmup, warmup_ratio=None, adam_betas=betas)


def _repays_compiling(model: Model, tokens: float, placement: Placement) -> bool:
    """Judged by the work and not by a clock, so that a resumed run rounds as before."""
    operations = 6 * tokens * sum(weight.numel() for weight in model.parameters())
    is_long = operations > placement.traits.work_that_repays_compiling
    return is_long and can_compile(placement.device)
