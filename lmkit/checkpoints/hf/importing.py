"""Turns a Hugging Face model into a bundle, without transformers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.generation import import_generation
from lmkit.checkpoints.hf.peft_adapters import with_adapter
from lmkit.checkpoints.hf.sentence_transformers import (
    default_prompt,
    import_embedding,
    import_projection,
)
from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.checkpoints.hf.tokenizer import (
    TOKENIZER_SETTINGS,
    import_framing,
    import_tokenizer,
    marks_second_text,
    tokenizer_class,
)
from lmkit.checkpoints.model_folder import assemble_bundle
from lmkit.checkpoints.tensor_files import LazyTensors
from lmkit.errors import LmkitError
from lmkit.models.building import checked_config, family_of, initialise, meta_model
from lmkit.models.bundle import Bundle, Metadata
from lmkit.models.family import Family
from lmkit.models.hf_layout import HfLayout, hf_layouts, require_settings
from lmkit.models.model import Model
from lmkit.nn.config import ModelConfig
from lmkit.progress import log
from lmkit.tasks.finetuning.regression import RegressionState
from lmkit.tasks.finetuning.tagging import TaggingState

_SEGMENTS = "stack.segments.weight"
_MOST_UNNAMED_LABELS = 1 << 18


def import_bundle(files: HfFiles) -> Bundle:
    kind = files.config.get("model_type")
    if not (layout := hf_layouts(files.architecture).get(str(kind))):
        raise LmkitError(
            f"{files.name} is of the type {kind!r}; lmkit reads {', '.join(hf_layouts())}. "
            "A plug-in can add a type: see docs/plugins.md"
        )
    try:
        config = _config(files.config, layout)
        generation = import_generation(files, config, layout)
        metadata = _fine_tuned_for(files, family_of(config))
    except (LmkitError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise LmkitError(f"cannot use the config.json of {files.name}: {error}") from error
    tokenizer, tensors = import_tokenizer(files), with_adapter(files, files.weights())
    extra = files.settings(TOKENIZER_SETTINGS) | {"tokenizer_class": tokenizer_class(files)}
    inferred = layout.inferred_settings(tokenizer, extra | generation, tensors)
    config, task = replace(config, **inferred), metadata.task if metadata else None
    theirs = _HfWeights(files.name, tensors, layout.for_model(config, task))
    projection = import_projection(files, metadata) if metadata else {}
    if metadata is None or task == "embedding":
        usual = layout.published_task or family_of(config).objective
        metadata = metadata or Metadata(usual, generation=generation)
        # An embedding model may have kept the head that fills masks.
        metadata.heads |= {
            name: outputs
            for name, outputs in {"vocabulary": 0, "sentence": 2}.items()
            if theirs.has_all(f"heads.{name}.", meta_model(config, {name: outputs}))
        }
    weights = theirs.state_dict(meta_model(config, metadata.heads), projection)
    reads_pairs = metadata.heads.keys() & {"classifier", "span"}
    if reads_pairs and _SEGMENTS in weights and not marks_second_text(files):
        # It was tuned with the first segment's vector at every token.
        read = weights.readers[_SEGMENTS]
        weights.readers[_SEGMENTS] = lambda: (rows := read())[:1].expand_as(rows)
    bundle = assemble_bundle(config, weights, tokenizer, metadata, files.name)
    import_framing(files, bundle)
    files.report_unapplied()
    if files.origin:
        log.info("using %s", files.origin)
    return replace(bundle, origin=files.origin, has_new_pooler=theirs.has_new_pooler)


def _config(theirs: HfSettings, layout: HfLayout) -> ModelConfig:
    fixed = {"add_cross_attention": False, "quantization_config": None, **layout.fixed}
    theirs.applied.update(layout.ignored_settings)
    require_settings(theirs, fixed)
    config = checked_config(layout.imported_settings(theirs))
    # lmkit has one rate for the embeddings and the branches.
    if theirs.get("embd_pdrop", config.dropout) != config.dropout:
        theirs.mark_unapplied("embd_pdrop")
    return config


def _fine_tuned_for(files: HfFiles, family: Family) -> Metadata | None:
    """The task and heads of a fine-tuned model. None for a plain language model."""
    config = files.config
    kind = files.architecture.partition("For")[2]
    count = min(config.get("num_labels", 2), _MOST_UNNAMED_LABELS)
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
    labels = [str(names[str(number)]) for number in range(len(names))]
    # Results are keyed by name.
    repeated = {name for name, times in Counter(labels).items() if times > 1}
    labels = [f"{name}#{n}" if name in repeated else name for n, name in enumerate(labels)]
    if kind == "SequenceClassification":
        prompt = default_prompt(files) if files.find("modules.json") else ""
        classifier = _classifier(labels, config.get("problem_type"))
        # One output is a reranker's logit, unless the model says that it is a value.
        is_value = config.get("problem_type") == "regression"
        own = RegressionState(prompt=prompt, mean=0.0 if is_value else None)
        return replace(classifier, task_state=own.stored())
    if kind == "TokenClassification":
        # Whether a word gets a space before it is up to its tokenizer, as in transformers.
        state = TaggingState(bare_words=True).stored()
        return Metadata("tagging", {}, {"tagger": len(labels)}, labels, task_state=state)
    if kind == "QuestionAnswering":
        return Metadata("span-qa", heads={"span": 2})
    if kind == "MultipleChoice":
        return Metadata("multiple-choice", heads={"classifier": 1})
    if files.find("modules.json"):
        try:
            return import_embedding(files, family)
        except LmkitError as error:
            if family.is_encoder and not kind:
                raise
            log.warning("%s is read as a plain language model, as %s", files.name, error)
    return None


def _classifier(labels: list[str], problem: str | None) -> Metadata:
    heads = {"classifier": len(labels)}
    if problem == "multi_label_classification":
        return Metadata("multi-label", {"symmetric": False}, heads, labels)
    if len(labels) == 1 or problem == "regression":
        return Metadata("regression", {"symmetric": False}, heads, labels if labels[1:] else [])
    return Metadata("classification", heads=heads, labels=labels)


class _HfWeights:
    """A Hugging Face state dict, read under lmkit's names."""

    def __init__(self, origin: str, tensors: Mapping[str, Tensor], layout: HfLayout) -> None:
        self._origin, self._layout, self._tensors = origin, layout, tensors
        self._stored: dict[str, str] = {}
        self.has_new_pooler = False
        for stored in self._tensors:
            name = stored.removeprefix(layout.prefix)
            for old, new in layout.weight_aliases.items():
                name = name.replace(old, new)
            self._stored[name] = stored
        for name in layout.zero_weights:
            if name in self._tensors and self._tensors[name].any():
                raise LmkitError(f"{origin} has a {name}, which lmkit has no place for")

    def _names(self, ours: str) -> list[str]:
        return [name.removeprefix(self._layout.prefix) for name in self._layout.names(ours)]

    def _missing(self, ours: str) -> list[str]:
        try:
            return [name for name in self._names(ours) if name not in self._stored]
        except KeyError:
            return [ours]

    def has_all(self, part: str, model: torch.nn.Module) -> bool:
        needed = model.state_dict().keys() - self._layout.optional_weights
        return not any(self._missing(name) for name in needed if name.startswith(part))

    def state_dict(self, model: Model, given: dict[str, Tensor]) -> LazyTensors:
        """Exactly the model's weights, under its names. Those `given` come from other files."""
        slots, config = model.state_dict(), model.config
        zeros = filter(self._missing, slots.keys() & self._layout.optional_weights)
        made = given | {name: torch.zeros(slots[name].shape) for name in zeros}
        if "classifier" not in model.heads and not self.has_all("pooler.", model):
            # Models for masked LM, tagging and questions are published without BERT's pooler.
            log.info("%s has no pooler; a task that needs one gets a new one", self._origin)
            with torch.random.fork_rng([]):
                torch.manual_seed(0)
                initialise(model.pooler, family_of(config))
            made |= model.pooler.state_dict(prefix="pooler.")
            self.has_new_pooler = True
        for stack, depth in (("encoder", config.layers), ("stack", len(model.stack.blocks))):
            if not self._missing(f"{stack}.blocks.{depth}.attention.norm.weight"):
                raise LmkitError(f"{self._origin} has more layers than its config.json states")
        if missing := [each for name in slots if name not in made for each in self._missing(name)]:
            raise LmkitError(f"{self._origin} lacks {len(missing)} weights, such as {missing[0]}")
        readers = {name: partial(self._read, name) for name in slots}
        return LazyTensors(readers | {name: tensor.clone for name, tensor in made.items()})

    def _read(self, ours: str) -> Tensor:
        parts = [self._tensors[self._stored[name]] for name in self._names(ours)]
        if len({part.shape for part in parts}) > 1:
            raise LmkitError(f"{self._origin}: the parts of {ours} differ in shape")
        return self._layout.imported_weight(ours, torch.cat(parts) if parts[1:] else parts[0])
