"""Options that every training run has. Where no default is shown, the paper's value is used."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from lmkit.checkpoints.model_folder import DEFAULT_SAVE_DIR
from lmkit.data.batching import BatchSize
from lmkit.errors import LmkitError
from lmkit.options import option


@dataclass(frozen=True)
class ObjectiveOptions:
    """Task"""

    task: str | None = option(
        None,
        "What to learn; `lmkit inspect` lists the names. Default: in pre-training the "
        "architecture's objective, in fine-tuning the data folder's or the --dataset's task.",
    )
    criterion: str | None = option(None, "The loss. Default: the task's own.")
    seed: int = option(
        1, "Decides new weights, order, noise and dropout.", minimum=0, maximum=2**63 - 1
    )


@dataclass(frozen=True)
class DurationOptions:
    """Duration"""

    max_update: int | None = option(None, "Stop after this many updates.", minimum=1)
    max_epoch: int | None = option(
        None,
        "Stop after this many passes over the data. Default, without --max-update: "
        "the paper's duration, and in pre-training at most 40 passes (GPT: 100).",
        aliases=("--epochs",),
        minimum=1,
    )
    patience: int | None = option(
        None, "Stop after this many validations with no new best.", minimum=1
    )
    stop_time_hours: float | None = option(
        None, "Save and stop after this much time; the same command continues.", minimum=0
    )


@dataclass(frozen=True)
class BatchOptions:
    """Batches"""

    batch_size: int | None = option(
        None,
        "Examples per device and micro-batch. Default: the paper's batch, split to fit in memory.",
        aliases=("--max-sentences",),
        minimum=1,
    )
    max_tokens: int | None = option(
        None, "Real tokens per device and micro-batch, on each example's longer side.", minimum=1
    )
    update_freq: int = option(1, "Micro-batches per device and update.", minimum=1)
    total_batch_size: int | None = option(
        None, "Examples per update over all devices, split to fit in memory.", minimum=1
    )
    total_tokens: int | None = option(None, "The same, counted in tokens.", minimum=1)


@dataclass(frozen=True)
class OptimizerOptions:
    """Optimiser (defaults follow the paper, scaled for small models and short runs)"""

    optimizer: Literal["adam", "muon", "quick-muon"] = option(
        "adam", "AdamW; or Muon for the blocks' matrices, and AdamW for the rest."
    )
    lr: float | None = option(None, "Peak learning rate.", minimum=0)
    head_lr: float | None = option(
        None,
        "Peak rate of a classifier's last layer. Default: 1.5e-3 for ModernBERT with no --lr, "
        "else the --lr.",
        minimum=1e-12,
    )
    embedding_lr_scale: float = option(
        1.0, "The token table's rate is so many times that of the other weights.", minimum=1e-6
    )
    warmup_updates: int | None = option(None, "Updates until the peak.", minimum=0)
    warmup_ratio: float | None = option(
        None, "The same, as a share of all updates.", minimum=0, maximum=1
    )
    lr_scheduler: (
        Literal[
            "linear",
            "cosine",
            "inverse-sqrt",
            "constant",
            "wsd",
            "bert",
            "gpt-linear",
            "gpt-cosine",
        ]
        | None
    ) = option(None, "The last three are the released programs' own; see docs/training.md.")
    decay_ratio: float = option(
        0.3,
        "For wsd: the last share of the updates, in which the rate falls to 0.",
        minimum=1e-6,
        maximum=1,
    )
    adam_betas: str | None = option(None, "Two numbers, such as 0.9,0.98.")
    adam_eps: float | None = option(None, "Adam's epsilon.", minimum=1e-30)
    bias_correction: bool = option(True, "Adam's bias correction, which BERT's code lacks.")
    weight_decay: float = option(0.01, "Decoupled weight decay.", minimum=0)
    decay_all: bool = option(False, "Decay biases and layer norms too, as fairseq does.")
    clip_norm: float | None = option(
        None, "Largest gradient norm; 0 turns clipping off.", minimum=0
    )

    @property
    def betas(self) -> tuple[float, float]:
        try:
            numbers = str(self.adam_betas).strip("()[] ").replace(",", " ")
            first, second = map(float, numbers.split())
        except ValueError:
            first = second = -1
        if not (0 <= first < 1 and 0 <= second < 1):
            raise LmkitError(f"--adam-betas takes two numbers below 1, not {self.adam_betas!r}")
        return first, second


@dataclass(frozen=True)
class SavingOptions:
    """Checkpoints and logs"""

    save_dir: str = option(
        DEFAULT_SAVE_DIR, "Holds the run. The same command again resumes it.", path="file"
    )
    save_interval: int = option(
        1, "Validate and save every this many epochs; 0 is never.", minimum=0
    )
    save_interval_updates: int = option(0, "And every this many updates.", minimum=0)
    save_interval_minutes: float = option(
        30.0, "Also save, without validating, this often.", minimum=0
    )
    validate_interval_updates: int = option(0, "Also validate every this many updates.", minimum=0)
    keep_checkpoints: int = option(
        0,
        "Also keep this many of the latest models, as checkpoint_UPDATE.",
        aliases=("--keep-interval-updates", "--keep-last-epochs"),
        minimum=0,
    )
    keep_every: int = option(
        0,
        "Validate every this many updates, and keep that model for good, as checkpoint_UPDATE.",
        aliases=("--keep-interval-updates-pattern",),
        minimum=0,
    )
    best_checkpoint_metric: str | None = option(
        None, "A loss or score from validation. Default: the task's main metric, else the loss."
    )
    log_interval: int = option(100, "Updates between log lines.", minimum=1)
    tensorboard_logdir: str | None = option(None, "Also write TensorBoard logs there.", path="file")
    wandb_project: str | None = option(None, "Also log to this project of Weights & Biases.")
    mlflow_experiment: str | None = option(None, "Also log to this experiment of MLflow.")
    dry_run: bool = option(False, "Print the run's options, time, memory and disk; write nothing.")


@dataclass(frozen=True)
class ScaleOptions:
    """Speed and memory"""

    sharding: Literal["ddp", "fsdp"] = option(
        "ddp", "Under torchrun: each worker holds the whole model, or a share of it."
    )
    checkpoint_activations: bool = option(False, "Save memory by running each block twice.")
    compile: bool | None = option(
        None, "Compile the blocks with torch.compile. Default: for a long run on a GPU."
    )
    num_workers: int | None = option(
        None, "Processes that build batches. Default: 1 with a GPU, else 0.", minimum=0, maximum=256
    )


@dataclass(frozen=True)
class SweepOptions:
    """Sweeps"""

    sweep: tuple[str, ...] = option(
        (),
        "NAME=A,B trains with each of these values of an option, in subfolders of --save-dir. "
        "Repeat it to try every combination.",
    )


SETTING_GROUPS = [DurationOptions, BatchOptions, OptimizerOptions, SavingOptions, ScaleOptions]


@dataclass(frozen=True)
class Settings:
    """A run's options with every default filled in."""

    seed: int
    updates: int
    batch: BatchSize
    duration: DurationOptions
    batches: BatchOptions
    optimizer: OptimizerOptions
    saving: SavingOptions
    scale: ScaleOptions

    def updates_at(self, fractions: tuple[float, ...]) -> list[int]:
        """The updates at which these shares of the run have been made, as where its phases end."""
        return [round(fraction * self.updates) for fraction in fractions]

    def adjustable(self) -> dict[str, Any]:
        """The options that shape the result, and may still change when a run resumes."""
        options = asdict(self.duration) | asdict(self.batches) | asdict(self.optimizer)
        return {name: value for name, value in options.items() if name != "stop_time_hours"}
