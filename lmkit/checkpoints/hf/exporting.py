"""Writes a bundle as a folder that transformers and CTranslate2's converter load."""

import copy
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, processors
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from lmkit.checkpoints.hf import m2m_100_tokenizer
from lmkit.checkpoints.hf.generation import export_generation
from lmkit.checkpoints.hf.marian_tokenizer import export_marian
from lmkit.checkpoints.hf.sentence_transformers import export_cross_encoder, export_embedding
from lmkit.checkpoints.tensor_files import save_tensors
from lmkit.errors import LmkitError
from lmkit.io.files import write_json
from lmkit.models.bundle import Bundle
from lmkit.models.family import Template
from lmkit.models.heads import DETECTION, PROJECTIONS
from lmkit.models.hf_layout import CLASSIFIER_TASKS, HfLayout
from lmkit.progress import log
from lmkit.tasks.base import TaskState, task_of
from lmkit.tasks.common.sequence_level import SequenceState
from lmkit.tasks.finetuning.classification import ClassificationState
from lmkit.tasks.finetuning.multi_label import MultiLabelState
from lmkit.tasks.finetuning.regression import RegressionState
from lmkit.tasks.finetuning.reranking import is_reranker
from lmkit.tasks.finetuning.seq2seq import keeps_source_end
from lmkit.tasks.finetuning.span_qa import SpanQaState
from lmkit.tasks.finetuning.tagging import TaggingState
from lmkit.tasks.generative import GenerativeState

_TASK_CLASSES = {
    **dict.fromkeys(CLASSIFIER_TASKS, "ForSequenceClassification"),
    "tagging": "ForTokenClassification",
    "span-qa": "ForQuestionAnswering",
    "multiple-choice": "ForMultipleChoice",
    "embedding": "Model",
}
_PROBLEM_TYPES = {"regression": "regression", "multi-label": "multi_label_classification"}
_OUTPUT_NAMES = {"regression": ["value"], "reranking": ["relevance"], "span-qa": ["start", "end"]}
# These do not change what a model's stacks compute, or are refused in other words.
_UNCHECKED = ("lora_", "source_", "separators", "output_layers")


def layout_for_export(bundle: Bundle) -> HfLayout:
    """Refuses a model that transformers cannot hold."""
    if not bundle.family.hf_layouts:
        raise LmkitError(
            f"the family {bundle.config.family} does not say how transformers stores it"
        )
    layout = min(bundle.family.hf_layouts, key=lambda each: len(_lost_settings(bundle, each)))
    if reason := _obstacle(bundle, layout):
        raise LmkitError(f"transformers has no counterpart of this model: {reason}")
    return layout


def export_bundle(bundle: Bundle, folder: Path) -> None:
    layout = layout_for_export(bundle)
    write_json(folder / "config.json", exported_settings(bundle, layout))
    weights = exported_weights(bundle, layout.for_model(bundle.config, bundle.metadata.task))
    save_tensors(weights, folder / "model.safetensors")
    export_beside_weights(bundle, layout, folder)


def export_beside_weights(bundle: Bundle, layout: HfLayout, folder: Path) -> None:
    """The tokenizer, and the settings for generation and for sentence-transformers."""
    if bundle.metadata.generation:
        write_json(folder / "generation_config.json", export_generation(bundle))
    export_tokenizer(bundle, layout, folder)
    if bundle.metadata.task == "embedding":
        export_embedding(bundle, folder)
        if not bundle.family.is_encoder:
            log.warning("if lmkit loads this export, it needs --task embedding and --pooling again")
    elif prompt := SequenceState.of(bundle).prompt:
        export_cross_encoder(prompt, folder)


def differences(bundle: Bundle) -> Iterator[str]:
    """What lmkit does around the model, and what an export "will" therefore do otherwise."""
    options = bundle.metadata.options
    if options.get("long_texts") == "windows":
        yield "cut a long text, which this model reads in windows"
    if prefix := options.get("source_prefix"):
        yield f"not put the prefix {prefix!r} before a source"
    if TaggingState.of(bundle).words:
        yield "not split raw text into words as this tagger learned to; give it lists of words"
    if options.get("context") == "document":
        yield "show this tagger one sentence at a time, and not its document"
    pairs = zip(bundle.metadata.labels, MultiLabelState.of(bundle).thresholds, strict=False)
    if thresholds := ", ".join(f"{least:.3f} for {label!r}" for label, least in pairs):
        yield f"not apply the thresholds to the logits' sigmoids, which are {thresholds}"
    if (null := options.get("null_threshold") or SpanQaState.of(bundle).null_threshold) is not None:
        yield f"not apply the threshold for giving no answer, which is {null}"
    if prompt := SequenceState.of(bundle).prompt:
        yield f"not put the prompt {prompt!r} before a text; sentence-transformers will"
    if GenerativeState.of(bundle).markers:
        yield (
            "leave out of its outputs the special tokens that this model learned to write, unless "
            "skip_special_tokens is off"
        )
    start = bundle.family.zero_token(bundle.tokenizer)
    if start is not None and bundle.model.embedding.weight[start].any():
        yield (
            "agree with lmkit, but CTranslate2 will not: it starts from a vector of zeros, and "
            "this model's has drifted in tuning"
        )


def _lost_settings(bundle: Bundle, layout: HfLayout) -> list[str]:
    """The settings that would not read back from the exported config.json as they went in."""
    back = layout.imported_settings(layout.exported_settings(bundle.config, bundle.tokenizer.ids))
    unchecked = (*_UNCHECKED, *layout.settings_outside_config)
    checked = (name for name in back if not (name.startswith(unchecked) or "dropout" in name))
    ours = asdict(bundle.config)
    return [f"{name} = {ours[name]}" for name in checked if back[name] != ours[name]]


def reads_both_orders(bundle: Bundle) -> bool:
    return getattr(task_of(bundle), "reads_both_orders", False)


def _obstacle(bundle: Bundle, layout: HfLayout) -> str | None:
    config, metadata, is_encoder = bundle.config, bundle.metadata, bundle.family.is_encoder
    lost, options, task = _lost_settings(bundle, layout), metadata.options, metadata.task
    pools_one = options.get("pooling") == "cls"
    reads_one = pools_one or "classifier" in metadata.heads
    other_heads = metadata.heads.keys() - {"vocabulary", "sentence", *DETECTION}
    lacking = _TASK_CLASSES.keys() - layout.tasks
    obstacles = {
        f"their {layout.model_type} cannot store {' or '.join(lost)}": lost,
        "its sources have a vocabulary of their own": config.source_vocab_size,
        "it has a BiLSTM": "bilstm" in metadata.heads,
        "it reads pairs in both orders; fine-tune with --no-symmetric": reads_both_orders(bundle),
        "it writes with two-stream attention": metadata.generation.get("query_token") is not None,
        "its decoder reads the source as a prefix": options.get("source_as_prefix"),
        "it is read at its last token": is_encoder and config.causal and reads_one,
        "it pools at its last token": pools_one and not is_encoder,
        f"their {layout.model_type} has no head for {task}": task in lacking,
        f"their {layout.model_type} has no such head for predicting tokens": is_encoder
        and task not in _TASK_CLASSES
        and "vocabulary" in metadata.heads
        and "heads.vocabulary" not in layout.heads,
        f"it has the heads of --task {task}": task not in _TASK_CLASSES and other_heads,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def class_ending(bundle: Bundle, layout: HfLayout) -> str:
    if ending := _TASK_CLASSES.get(str(bundle.metadata.task)):
        return ending
    if "vocabulary" not in bundle.metadata.heads:
        return "Model"
    if bundle.config.causal or bundle.config.decoder_layers:
        return layout.lm_class_suffix
    keeps_sentences = "heads.sentence" in layout.heads and "sentence" in bundle.metadata.heads
    return "ForPreTraining" if keeps_sentences else "ForMaskedLM"


def exported_settings(bundle: Bundle, layout: HfLayout) -> dict[str, Any]:
    ending = class_ending(bundle, layout)
    name = layout.class_prefix + (layout.body_class_suffix if ending == "Model" else ending)
    theirs: dict[str, Any] = {"architectures": [name], "model_type": layout.model_type}
    return (
        theirs
        | layout.exported_settings(bundle.config, bundle.tokenizer.ids)
        | label_settings(bundle)
    )


def label_settings(bundle: Bundle) -> dict[str, Any]:
    metadata, theirs = bundle.metadata, dict[str, Any]()
    if labels := metadata.labels or _OUTPUT_NAMES.get(str(metadata.task)):
        theirs["id2label"] = dict(enumerate(labels))
        theirs["label2id"] = {label: number for number, label in enumerate(labels)}
    if metadata.task in ("regression", "reranking"):  # sentence-transformers would add a sigmoid.
        theirs["sbert_ce_default_activation_function"] = "torch.nn.modules.linear.Identity"
    problem = None if is_reranker(bundle) else _PROBLEM_TYPES.get(str(metadata.task))
    return theirs | ({"problem_type": problem} if problem else {})


def with_final_outputs(bundle: Bundle) -> dict[str, Tensor]:
    """The weights, with the head's last layer doing the calibration, or the scaling of values."""
    weights, (shift, factor) = bundle.model.state_dict(), RegressionState.of(bundle).scale
    factor /= ClassificationState.of(bundle).temperature
    for head in ("heads.classifier.output.", "heads.probe."):
        if head + "weight" in weights:
            weights[head + "weight"] = weights[head + "weight"] * factor
            weights[head + "bias"] = weights[head + "bias"] * factor + shift
    return weights


def body_prefix(bundle: Bundle, layout: HfLayout) -> str:
    return "" if class_ending(bundle, layout) == "Model" else layout.prefix


def exported_weights(bundle: Bundle, layout: HfLayout) -> dict[str, Tensor]:
    metadata, ours = bundle.metadata, with_final_outputs(bundle)
    theirs: dict[str, Tensor] = {}
    unused = [f"heads.{name}." for name in ("pair", *DETECTION, *PROJECTIONS)]
    unused += ["heads.sentence."] * ("heads.sentence" not in layout.heads)
    unused += ["heads.vocabulary.", "heads.sentence."] * (metadata.task in _TASK_CLASSES)
    ours = {name: weight for name, weight in ours.items() if not name.startswith(tuple(unused))}
    prefix = body_prefix(bundle, layout)
    for name, tensor in layout.exported_weights(ours, bundle.config, bundle.tokenizer.ids).items():
        names = layout.names(name)
        for each, part in zip(names, tensor.chunk(len(names)), strict=True):
            theirs[each if name.startswith("heads.") else prefix + each] = part.clone()
    return theirs


def _template(bundle: Bundle) -> Template:
    """The special tokens that the exported tokenizer puts around an input."""
    metadata, template = bundle.metadata, bundle.family.template(bundle.tokenizer)
    if metadata.task == "causal-lm":
        opening = metadata.generation.get("opening_token")
        return Template([] if opening is None else [opening], [], [])
    if metadata.generation and not bundle.config.decoder_layers:
        # A prompt ends where the target begins.
        template = Template(template.opening, [], template.between)
    return replace(template, opening=[]) if metadata.options.get("add_bos") is False else template


def longest_input(bundle: Bundle) -> int:
    options = bundle.metadata.options
    longest = options.get("max_positions") or options.get("max_source_positions")
    return longest or TaskState.of(bundle).longest_input or bundle.config.positions


def export_tokenizer(bundle: Bundle, layout: HfLayout, folder: Path) -> None:
    """Writes a tokenizer that adds the template's tokens itself, as transformers expects."""
    template, longest = _template(bundle), longest_input(bundle)
    options, state = bundle.metadata.options, TaskState.of(bundle)
    own = layout.exported_tokenizer_settings(bundle.config)
    if own.get("tokenizer_class") == m2m_100_tokenizer.CLASS:
        m2m_100_tokenizer.export_m2m_100(
            bundle.tokenizer, own | {"model_max_length": longest}, folder
        )
        return
    if bundle.tokenizer.source:
        export_marian(bundle.tokenizer, longest, folder)
        return
    tokenizer = copy.deepcopy(bundle.tokenizer)
    backend, roles = tokenizer.backend, dict(tokenizer.roles)
    opening, between, closing = (
        tokenizer.pieces(ids) for ids in (template.opening, template.between, template.closing)
    )
    second = ":1" if layout.reads_segments else ""
    ids = {*template.opening, *template.between, *template.closing}
    backend.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *between, *(each + second for each in ("$B", *closing))],
        special_tokens=list(zip(tokenizer.pieces(ids), ids, strict=True)),
    )
    if "mask" in roles:
        # A mask stands for a word together with the space before it.
        backend.add_special_tokens([AddedToken(roles["mask"], lstrip=True, normalized=False)])
    if "eos" in roles:
        roles = dict.fromkeys(("pad", "unk"), roles["eos"]) | roles
    if "bos" in bundle.family.template_roles:
        roles |= {"cls": roles["bos"], "sep": roles["eos"]}
    is_spaced = bundle.metadata.task == "tagging" and not TaggingState.of(bundle).bare_words
    if is_spaced and isinstance(backend.pre_tokenizer, ByteLevel):
        # A tagger has learned each word with a space before it.
        backend.pre_tokenizer.add_prefix_space = True
    saved = json.loads(backend.to_str())
    for token in saved["added_tokens"]:
        token["special"] |= token["content"] in tokenizer.markers
    (folder / "tokenizer.json").write_text(json.dumps(saved, ensure_ascii=False), "utf-8")
    keeps_end = keeps_source_end(options.get("keep_source_end"), bundle.metadata.dataset)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": longest,
        "truncation_side": "left" if keeps_end or state.cuts_start else "right",
        "model_input_names": ["input_ids", *["token_type_ids"] * bool(second), "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    spellings = {f"{role}_token": spelling for role, spelling in roles.items()}
    write_json(folder / "tokenizer_config.json", settings | spellings | own)
