"""The mapping between a family's models and Hugging Face's files, for import and export."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from lmkit.errors import LmkitError
from lmkit.nn.config import ModelConfig
from lmkit.registry import families
from lmkit.tokenization.tokenizer import Tokenizer

CLASSIFIER_TASKS = ("classification", "multi-label", "regression", "reranking")
"""The tasks of transformers' ForSequenceClassification classes."""
TOKEN_HEADS = {"heads.tagger.output": "classifier", "heads.span": "qa_outputs"}


class HfLayout:
    """The names of settings and weights in one `model_type` of transformers.

    "Ours" are lmkit's names, and "theirs" are those of transformers.
    """

    model_type: str
    class_prefix: str
    """The start of transformers' class names, such as Bert."""
    lm_class_suffix = "LMHeadModel"
    body_class_suffix = "Model"
    published_task: str | None = None
    """What their language models are trained for, if not the family's objective."""
    tasks: tuple[str, ...] = (*CLASSIFIER_TASKS, "embedding")
    """The tasks that transformers has a class for."""

    defaults: ModelConfig
    """The values of whatever a config.json leaves out."""
    settings: dict[str, str]
    """Our setting to theirs."""
    fixed: dict[str, object] = {"tie_word_embeddings": True}
    """Their settings of which lmkit builds only this value."""
    ignored_settings: tuple[str, ...] = ()
    """Their settings that change no result."""
    activations = {"gelu": "gelu", "relu": "relu", "swish": "silu", "silu": "silu"} | dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu-tanh"
    )
    """Theirs to ours. An export writes the first that fits."""
    settings_outside_config: tuple[str, ...] = ()
    """Our settings that are read from their weights or tokenizer, and not from config.json."""

    generation_defaults: dict[str, Any] = {}
    """What their class of configuration adds to a model with no generation_config.json."""

    prefix: str
    """Their `base_model_prefix`, with its dot."""
    modules: dict[str, str]
    """Our module to theirs, with # for a block's number. `a|b` is several modules, joined."""
    heads: dict[str, str] = {}
    """The same, without the prefix. An entry may also name a single tensor."""
    weight_aliases: dict[str, str] = {}
    """Parts of weights' names that some files have, to the usual ones."""
    optional_weights: tuple[str, ...] = ()
    """Our weights that their files may lack, and that are then zero."""
    zero_weights: tuple[str, ...] = ()
    """Their weights that lmkit has no place for, and that must be zero."""

    role_names: dict[str, str] = {}
    """Their tokenizer's names for our roles, where those differ."""
    tokenizer_class = ""
    """The tokenizer class for a SentencePiece vocabulary, where the files name none."""
    reads_segments = False
    """Their model takes token_type_ids."""
    marks_word_ends = False
    """Its vocab.json holds pieces of words, and not bytes."""

    def matches_class(self, architecture: str) -> bool:
        """Whether this layout is for their class of that name, where two share a `model_type`."""
        return True

    def for_model(self, config: ModelConfig, task: str | None) -> "HfLayout":
        """The layout for one model, as weights' names may depend on a setting or on the task."""
        return self

    def imported_settings(self, theirs: dict[str, Any]) -> dict[str, Any]:
        """Our settings, from a config.json."""
        found = {name: theirs.get(their_name) for name, their_name in self.settings.items()}
        ours = {name: value for name, value in found.items() if value is not None}
        return asdict(self.defaults) | _with_activations_renamed(ours, self.activations)

    def inferred_settings(
        self, tokenizer: Tokenizer, extra: dict[str, Any], weights: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """Our settings that config.json lacks. `extra` has the tokenizer's and generation's."""
        return {}

    def imported_weight(self, ours: str, tensor: Tensor) -> Tensor:
        return tensor

    def exported_tokenizer_settings(self, config: ModelConfig) -> dict[str, Any]:
        return {}

    def exported_settings(self, config: ModelConfig, ids: dict[str, int]) -> dict[str, Any]:
        """The content of config.json. `ids` are the special tokens, by role."""
        back = {ours: theirs for theirs, ours in reversed(self.activations.items())}
        ours = _with_activations_renamed(asdict(config), back)
        theirs = {their_name: ours[name] for name, their_name in self.settings.items()}
        return theirs | {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}

    def exported_weights(
        self, weights: dict[str, Tensor], config: ModelConfig, ids: dict[str, int]
    ) -> dict[str, Tensor]:
        """The weights as their model needs them for the same outputs, still under our names."""
        return weights

    def names(self, ours: str) -> list[str]:
        """The names of their tensors that make up one of ours, without the body's prefix."""
        if ours in self.heads:
            return [self.heads[ours]]
        module, _, kind = ours.rpartition(".")
        number = re.search(r"blocks\.(\d+)", module)
        template = (self.modules | self.heads)[re.sub(r"blocks\.\d+", "blocks.#", module)]
        theirs = template.replace("#", number[1] if number else "")
        return [f"{name}.{kind}" for name in theirs.split("|")]

    @staticmethod
    def blocks(ours: str, theirs: str, parts: dict[str, str], inner: str = "") -> dict[str, str]:
        """The entries of `modules` for one stack's blocks. `inner` follows a block's number."""
        return {
            f"{ours}.blocks.#.{part}": "|".join(
                f"{theirs}.#{inner}.{name}" for name in names.split("|")
            )
            for part, names in parts.items()
        }


def _with_activations_renamed(settings: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    chosen = {key: name for key, name in settings.items() if key.endswith("activation")}
    return settings | {key: names.get(name, name) for key, name in chosen.items()}


def without(mapping: dict[str, str], *keys: str) -> dict[str, str]:
    return {key: value for key, value in mapping.items() if key not in keys}


def require_settings(theirs: dict[str, Any], allowed: Mapping[str, object]) -> None:
    """Refuses a config.json that gives any of these settings another value."""
    for name, value in allowed.items():
        if theirs.get(name) not in (None, value):
            raise LmkitError(f"lmkit has no model with {name} = {theirs[name]!r}")


def hf_layouts(architecture: str = "") -> dict[str, HfLayout]:
    """The layout of each `model_type`. `architecture` is the name of their class, if known."""
    listed = (layout for family in families.entries().values() for layout in family.hf_layouts)
    return {layout.model_type: layout for layout in listed if layout.matches_class(architecture)}
