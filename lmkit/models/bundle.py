"""A model with all that it needs to work alone, and its folder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Size, Tensor

from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.files import read_versioned, read_whole, write_json
from lmkit.kernels.unread import defer, read_weights
from lmkit.models import adapters
from lmkit.models.building import checked_config, family_of, model_from_weights, skeleton
from lmkit.models.digests import WHOLE, digest_of
from lmkit.models.family import Family
from lmkit.models.model import Model
from lmkit.models.weights import open_tensors, save_tensors
from lmkit.nn.config import ModelConfig
from lmkit.tokenization.tokenizer import Tokenizer

FORMAT_VERSION = 1
CONFIG, WEIGHTS, ADAPTER = "config.json", "model.safetensors", "adapter.safetensors"


@dataclass
class TrainedFor:
    """What a model was last trained for."""

    task: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    heads: dict[str, int] = field(default_factory=dict)
    """Each head's number of outputs; 0 where that is the vocabulary."""
    labels: list[str] = field(default_factory=list)
    generation: dict[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    columns: list[str] = field(default_factory=list)
    """The text columns that the user named."""
    fitted: dict[str, Any] = field(default_factory=dict)
    """Numbers that the task took from its data, such as a threshold."""
    base: dict[str, Any] = field(default_factory=dict)
    """For LoRA: the model that was adapted, as `Draft.as_base` describes it."""
    fast: bool = False
    """Its training began with --fast, whose high rates leave large weights."""
    table_scale: float = 1.0
    """Its token vectors began so many times larger than usual."""

    @classmethod
    def checked(cls, saved: dict[str, Any], config: ModelConfig) -> Self:
        # Earlier releases did not note --fast, but it leaves these three parts.
        saved = {"fast": config.rotary and config.gated_ffn and config.pre_norm} | saved
        trained_for, usual = cls(**saved), vars(cls())
        for name, value in saved.items():
            kind = type(usual[name])
            if not isinstance(value, (str, kind) if usual[name] is None else kind):
                raise LmkitError(f"{name} cannot be {value!r}")
        for name, outputs in trained_for.heads.items():
            if not (hasattr(family_of(config), f"{name}_head") and 0 <= outputs <= 1 << 24):
                raise LmkitError(f"there is no {name} head of {outputs} outputs")
        if config.output_layers and "bilstm" not in trained_for.heads:
            raise LmkitError("only a BiLSTM reads output_layers")
        if config.lora_rank and not trained_for.base.keys() >= {"name", "digest", "tokens"}:
            raise LmkitError("it does not name the model that it adapts")
        return trained_for


@dataclass(frozen=True)
class Bundle:
    model: Model
    tokenizer: Tokenizer
    trained_for: TrainedFor
    origin: str = ""
    """NAME@COMMIT of the model on the hub that it is, or that it started from."""
    has_new_pooler: bool = False
    """Its files had none. The one that was drawn for it may differ in another version of torch."""

    @property
    def purpose(self) -> TrainedFor:
        """The name that the first release's plug-ins use."""
        return self.trained_for

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @property
    def languages(self) -> list[str]:
        return self.family.languages(self.tokenizer)

    def family_in(self, **languages: Any) -> Family:
        """As it would be with another source_lang or target_lang."""
        return family_of(replace(self.config, **languages))

    @classmethod
    def assemble(
        cls,
        config: ModelConfig,
        weights: Mapping[str, Tensor],
        tokenizer: Tokenizer,
        trained_for: TrainedFor,
        origin: str,
    ) -> Self:
        """Build a model around weights that must fit it exactly. `read_weights` takes them in."""
        model = skeleton(config, trained_for.heads)
        wanted = model.state_dict(keep_vars=True)
        for problem, names in (
            ("lacks", [name for name in wanted if name not in weights]),
            ("has no place for", [name for name in weights if name not in wanted]),
        ):
            if names:
                raise LmkitError(f"{origin} {problem} {len(names)} weights, such as {names[0]}")
        for name, slot in wanted.items():
            defer(slot, partial(_fitting, weights, name, slot.shape, origin))
        is_missing = config.source_vocab_size and not tokenizer.source
        is_unused = tokenizer.has_source_vocabulary and not config.source_vocab_size
        if is_missing or is_unused:
            raise LmkitError(f"{origin}: only one of model and tokenizer has a source vocabulary")
        for side, rows in (
            (tokenizer, config.vocab_size),
            (tokenizer.for_sources, config.source_vocab_size or config.vocab_size),
        ):
            if side.ordinary_ids.max(initial=0) >= rows:
                raise LmkitError(f"{origin}: the tokenizer has more tokens than the model has rows")
        return cls(model.eval(), tokenizer, trained_for)

    @classmethod
    def open(cls, folder: Path, find: Callable[[str], "Bundle"] | None = None) -> Self:
        """`find` loads the base model of a LoRA folder that has only its adapter."""
        saved, tokenizer, files = read_whole(folder, _opened)
        try:
            config = checked_config(saved["model"])
            trained_for = TrainedFor.checked(saved["purpose"], config)
        except (KeyError, TypeError, AttributeError, LmkitError) as error:
            raise LmkitError(f"{folder / CONFIG} is damaged: {error}") from error
        if config.lora_rank and find and WEIGHTS not in files:
            base, digest = find(trained_for.base["name"]), str(trained_for.base["digest"])
            # Earlier releases left a base's heads out.
            if base.digest(len(digest), with_heads=len(digest) == WHOLE) != digest:
                raise LmkitError(
                    f"{trained_for.base['name']} is no longer the model that {folder} adapts"
                )
            files[WEIGHTS] = base.model.state_dict()
        if missing := {WEIGHTS, ADAPTER if config.lora_rank else WEIGHTS} - files.keys():
            raise LmkitError(f"cannot read the weights in {folder / min(missing)}: no such file")
        weights = files[WEIGHTS]
        if config.lora_rank:
            with_vocabulary = "vocabulary" in trained_for.heads
            weights = adapters.join_adapter(weights, files[ADAPTER], with_vocabulary)
        bundle = cls.assemble(config, weights, tokenizer, trained_for, str(folder))
        return replace(bundle, origin=str(saved.get("origin", "")))

    def digest(self, length: int = WHOLE, with_heads: bool = True) -> str:
        left_out = ("pooler.",) * self.has_new_pooler + ("heads.",) * (not with_heads)
        return digest_of(self.model, length, left_out)

    def save(self, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
        """`weights` stand in for the model's own, where those are spread over several workers."""
        weights = self.model.state_dict() if weights is None else weights
        if self.config.lora_rank:
            weights, added = adapters.split_off_adapter(weights, self.trained_for.base)
            save_tensors(added, folder / ADAPTER)
        save_tensors(weights, folder / WEIGHTS)
        self.tokenizer.save(folder)
        settings: dict[str, Any] = {
            "model": asdict(self.config),
            "purpose": asdict(self.trained_for),
        }
        settings |= {"origin": self.origin} if self.origin else {}
        write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **settings})

    def output_signature(self) -> tuple[Any, ...]:
        """Equal for models whose outputs can be averaged."""
        config, trained_for = self.config, self.trained_for
        tokens = (self.tokenizer.fingerprints, self.tokenizer.ids, config.vocab_size)
        outputs = (trained_for.task, trained_for.labels, trained_for.fitted.get("mean"))
        return (*tokens, config.family, config.causal, *outputs)

    def with_adapters_merged(self) -> "Bundle":
        if not self.config.lora_rank:
            return self
        read_weights(self.model)
        config, weights = replace(self.config, lora_rank=0), adapters.merged_weights(self.model)
        model = model_from_weights(weights, config, self.trained_for.heads)
        return Bundle(model, self.tokenizer, replace(self.trained_for, base={}), self.origin)

    def require_roles(self, *roles: str) -> None:
        if missing := [role for role in roles if not self.has_role(role)]:
            raise LmkitError(f"the model has no {missing[0]} token")

    def has_role(self, role: str) -> bool:
        return self.tokenizer.ids.get(role, self.config.vocab_size) < self.config.vocab_size


def _opened(folder: Path) -> tuple[dict[str, Any], Tokenizer, dict[str, Mapping[str, Tensor]]]:
    saved = read_versioned(folder / CONFIG, FORMAT_VERSION)
    present = [name for name in (WEIGHTS, ADAPTER) if (folder / name).exists()]
    return saved, Tokenizer.load(folder), {name: open_tensors(folder / name) for name in present}


def _fitting(weights: Mapping[str, Tensor], name: str, shape: Size, origin: str) -> Tensor:
    if (weight := weights[name].float()).shape != shape:
        raise LmkitError(
            f"{origin}: {name} has the shape {list(weight.shape)}, "
            f"but its {CONFIG} calls for {list(shape)}"
        )
    return weight


Loader = Callable[[str, DataFolder | None], Bundle]
"""Loads whatever `--model` takes. A fairseq checkpoint may leave its dictionary to the data."""
