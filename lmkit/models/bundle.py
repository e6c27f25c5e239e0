"""A model with all that it needs to work alone, and its folder."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmkit.data.store import DataFolder
from lmkit.errors import LmkitError
from lmkit.files import read_versioned, write_json
from lmkit.models import adapters
from lmkit.models.building import checked_config, family_of, initialise, skeleton
from lmkit.models.family import Family
from lmkit.models.model import Model
from lmkit.models.weights import TensorFiles, save_tensors
from lmkit.nn.config import ModelConfig
from lmkit.progress import log
from lmkit.tokenization.tokenizer import Tokenizer

FORMAT_VERSION = 1
CONFIG, WEIGHTS, ADAPTER = "config.json", "model.safetensors", "adapter.safetensors"


@dataclass
class Purpose:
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
    """For LoRA: the `name`, `digest` and number of `tokens` of the model that was adapted."""

    @classmethod
    def checked(cls, saved: dict[str, Any], config: ModelConfig) -> Self:
        purpose, usual = cls(**saved), vars(cls())
        for name, value in saved.items():
            kind = type(usual[name])
            if not isinstance(value, (str, kind) if usual[name] is None else kind):
                raise LmkitError(f"{name} cannot be {value!r}")
        for name, outputs in purpose.heads.items():
            if not (hasattr(family_of(config), f"{name}_head") and 0 <= outputs <= 1 << 24):
                raise LmkitError(f"there is no {name} head of {outputs} outputs")
        if config.output_layers and "bilstm" not in purpose.heads:
            raise LmkitError("only a BiLSTM reads output_layers")
        if config.lora_rank and not purpose.base.keys() >= {"name", "digest", "tokens"}:
            raise LmkitError("it does not name the model that it adapts")
        return purpose


@dataclass
class Bundle:
    model: Model
    tokenizer: Tokenizer
    purpose: Purpose

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def family(self) -> Family:
        return family_of(self.config)

    @classmethod
    def new(cls, config: ModelConfig, tokenizer: Tokenizer) -> Self:
        sizes = {"vocab_size": len(tokenizer), "source_vocab_size": len(tokenizer.source or ())}
        model = skeleton(checked_config(asdict(config) | sizes), {})
        initialise(model, family_of(config))
        return cls(model, tokenizer, Purpose())

    @classmethod
    def assemble(
        cls,
        config: ModelConfig,
        weights: Mapping[str, Tensor],
        tokenizer: Tokenizer,
        purpose: Purpose,
        origin: str,
    ) -> Self:
        """Build a model around existing weights, which must fit it exactly."""
        model = skeleton(config, purpose.heads)
        wanted = model.state_dict()
        for problem, names in (
            ("lacks", [name for name in wanted if name not in weights]),
            ("has no place for", [name for name in weights if name not in wanted]),
        ):
            if names:
                raise LmkitError(f"{origin} {problem} {len(names)} weights, such as {names[0]}")
        loaded = {}
        for name, slot in wanted.items():
            loaded[name] = weights[name].float().contiguous()
            if loaded[name].shape != slot.shape:
                raise LmkitError(
                    f"{origin}: {name} has the shape {list(loaded[name].shape)}, "
                    f"but its {CONFIG} calls for {list(slot.shape)}"
                )
        if bool(tokenizer.source) != bool(config.source_vocab_size):
            raise LmkitError(f"{origin}: only one of model and tokenizer has a source vocabulary")
        for side, rows in (
            (tokenizer, config.vocab_size),
            (tokenizer.for_sources, config.source_vocab_size or config.vocab_size),
        ):
            if side.ordinary_ids.max(initial=0) >= rows:
                raise LmkitError(f"{origin}: the tokenizer has more tokens than the model has rows")
        model.load_state_dict(loaded, assign=True)
        return cls(model.eval(), tokenizer, purpose)

    @classmethod
    def load(cls, folder: Path, find: Callable[[str], "Bundle"] | None = None) -> Self:
        """`find` loads the base model of a LoRA folder that has only its adapter."""
        saved = read_versioned(folder / CONFIG, FORMAT_VERSION)
        try:
            config = checked_config(saved["model"])
            purpose = Purpose.checked(saved["purpose"], config)
        except (KeyError, TypeError, AttributeError, LmkitError) as error:
            raise LmkitError(f"{folder / CONFIG} is damaged: {error}") from error
        weights: Mapping[str, Tensor]
        if config.lora_rank and find and not (folder / WEIGHTS).exists():
            base = find(purpose.base["name"]).model
            if adapters.digest_of(base) != purpose.base["digest"]:
                raise LmkitError(
                    f"{purpose.base['name']} is no longer the model that {folder} adapts"
                )
            weights = base.state_dict()
        else:
            weights = TensorFiles(folder / WEIGHTS)
        if config.lora_rank:
            weights = adapters.combine(
                weights, TensorFiles(folder / ADAPTER), "vocabulary" in purpose.heads
            )
        return cls.assemble(config, weights, Tokenizer.load(folder), purpose, str(folder))

    def save(self, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
        """`weights` stand in for the model's own, where those are spread over several workers."""
        weights = self.model.state_dict() if weights is None else weights
        if self.config.lora_rank:
            weights, added = adapters.divide(weights, self.purpose.base["tokens"])
            save_tensors(added, folder / ADAPTER)
        save_tensors(weights, folder / WEIGHTS)
        self.tokenizer.save(folder)
        settings = {"model": asdict(self.config), "purpose": asdict(self.purpose)}
        write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **settings})

    def interface(self) -> tuple[Any, ...]:
        """Equal for models whose outputs can be averaged."""
        config, purpose = self.config, self.purpose
        tokens = (self.tokenizer.fingerprints, self.tokenizer.ids, config.vocab_size)
        return (
            *tokens,
            config.family,
            config.causal,
            purpose.task,
            purpose.labels,
            purpose.fitted.get("mean"),
        )

    def reconfigure(self, **changes: Any) -> None:
        """Change settings that no weights depend on, but for a BiLSTM's, which is then dropped."""
        config = replace(self.config, **changes)
        if config.output_layers != self.config.output_layers:
            self.use_heads(
                {name: size for name, size in self.purpose.heads.items() if name != "bilstm"}
            )
        self._rebuild(config, self.model.state_dict())

    def add_source_encoder(self, layers: int) -> None:
        """For the source vocabulary that the tokenizer has been given."""
        size = len(self.tokenizer.for_sources)
        config = replace(self.config, source_vocab_size=size, source_layers=layers)
        encoder = skeleton(config, {}).get_submodule("source")
        initialise(encoder, self.family)
        self._rebuild(config, self.model.state_dict() | encoder.state_dict(prefix="source."))

    def attach_adapters(self, options: adapters.LoraOptions, base: str, tokens: int) -> None:
        """`base` names the model as it was loaded, when it had that many tokens."""
        self.purpose.base = {
            "name": base,
            "digest": adapters.digest_of(self.model),
            "tokens": tokens,
        }
        config = options.apply(self.config)
        self._rebuild(
            config, self.model.state_dict() | adapters.fresh_adapters(skeleton(config, {}))
        )

    def merge_adapters(self) -> None:
        if self.config.lora_rank:
            self._rebuild(replace(self.config, lora_rank=0), adapters.merged_weights(self.model))
            self.purpose.base = {}

    def has_role(self, role: str) -> bool:
        return self.tokenizer.ids.get(role, self.config.vocab_size) < self.config.vocab_size

    def require_roles(self, *roles: str) -> None:
        """Add the special tokens that a task needs and the model lacks."""
        if not (missing := [role for role in roles if not self.has_role(role)]):
            return
        for role in missing:
            if role not in self.tokenizer.ids:
                self.tokenizer.add_role(role)
        spellings = [self.tokenizer.roles[role] for role in missing]
        log.info("newly initialised: the tokens %s", " ".join(spellings))
        extra = len(self.tokenizer) - self.config.vocab_size
        if extra <= 0:
            return
        weights = self.model.state_dict()
        rows = torch.empty(extra, self.config.width)
        self.family.initialise_matrix("embedding.weight", rows)
        # GPT-2's logits all lie far below 0, where a row drawn around 0 would outscore every word.
        rows += weights["embedding.weight"].mean(0)
        for name, more in (
            ("embedding.weight", rows),
            ("heads.vocabulary.bias", torch.zeros(extra)),
        ):
            if name in weights:
                weights[name] = torch.cat([weights[name], more])
        self._rebuild(replace(self.config, vocab_size=len(self.tokenizer)), weights)

    def use_heads(self, wanted: dict[str, int], afresh: tuple[str, ...] = ()) -> None:
        """Keep the heads that a task needs, make those that are missing, and drop the others."""
        heads, trained = nn.ModuleDict(), self.purpose.task is not None
        for name, outputs in wanted.items():
            if self.purpose.heads.get(name) == outputs and name not in afresh:
                heads[name] = self.model.heads[name]
                continue
            heads[name] = self.family.head(name, outputs)
            initialise(heads[name], self.family)
            if trained and list(heads[name].parameters()):
                log.info("newly initialised: the %s head", name)
        self.model.heads, self.purpose.heads = heads, dict(wanted)

    def _rebuild(self, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        self.model = skeleton(config, self.purpose.heads).eval()
        self.model.load_state_dict(weights, assign=True)


Loader = Callable[[str, DataFolder | None], Bundle]
"""Loads whatever `--model` takes. A fairseq checkpoint may leave its dictionary to the data."""
