"""Writes a bundle as a folder that transformers and CTranslate2's converter load."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.errors import LmkitError
from lmkit.files import write_json
from lmkit.interop.hf_generation import export_generation
from lmkit.interop.hf_layouts import LAYOUTS
from lmkit.interop.hf_purpose import export_pooling
from lmkit.interop.hf_tokenizer import export_tokenizer
from lmkit.models.bundle import Bundle
from lmkit.models.family import Template
from lmkit.models.weights import save_tensors

_CLASS_NAMES = {"openai-gpt": "OpenAIGPT", "gpt2": "GPT2"}
_LM_CLASSES = {"bart": "ForConditionalGeneration", "roberta": "ForCausalLM"}
# For each task: the end of their class's name, and the model types that have such a class.
_HEADS = {
    "classification": ("ForSequenceClassification", tuple(LAYOUTS)),
    "regression": ("ForSequenceClassification", tuple(LAYOUTS)),
    "tagging": ("ForTokenClassification", ("gpt2", "bert", "roberta")),
    "span-qa": ("ForQuestionAnswering", ("gpt2", "bert", "roberta", "bart")),
    "multiple-choice": ("ForMultipleChoice", ("bert", "roberta")),
    "embedding": ("Model", tuple(LAYOUTS)),
}
_FIXED = ("sinusoidal", "embedding_norm", "pre_norm", "scale_embeddings", "norm_eps", "causal")


def export_bundle(bundle: Bundle, folder: Path, symmetric: bool) -> None:
    """`symmetric` says that the model reads each pair in both orders."""
    config = bundle.config
    kind = (
        ("gpt2" if config.pre_norm else "openai-gpt") if config.family == "gpt" else config.family
    )
    if reason := _obstacle(bundle, kind, symmetric):
        raise LmkitError(f"transformers has no counterpart of this model: {reason}")
    name = _CLASS_NAMES.get(kind, kind.title()) + _class_ending(bundle, kind)
    settings, weights = _settings(bundle, kind), _weights(bundle, kind)
    write_json(folder / "config.json", {"architectures": [name], "model_type": kind, **settings})
    save_tensors(weights, folder / "model.safetensors")

    template = bundle.family.template(bundle.tokenizer)
    if bundle.purpose.generation:
        write_json(folder / "generation_config.json", export_generation(bundle))
        if not config.decoder_layers:
            # A prompt ends where the target begins.
            template = Template(template.opening, [], template.between)
    if bundle.purpose.task == "causal-lm":
        template = Template([], [], [])
    elif bundle.purpose.options.get("add_bos") is False:
        template = Template([], template.between, template.closing)
    export_tokenizer(copy.deepcopy(bundle.tokenizer), template, kind, config.positions, folder)
    if bundle.purpose.task == "embedding":
        export_pooling(bundle, folder)


def _obstacle(bundle: Bundle, kind: str, symmetric: bool) -> str | None:
    config, purpose = bundle.config, bundle.purpose
    if kind not in LAYOUTS:
        return f"it is of the family {kind}"
    layout, options = LAYOUTS[kind], purpose.options
    fixed = [name for name in _FIXED if name not in layout.settings]
    odd = [name for name in fixed if getattr(config, name) != getattr(layout.defaults, name)]
    reads_last = "classifier" in purpose.heads or options.get("pooling") == "cls"
    obstacles = {
        f"their {kind} has no such {' or '.join(odd)}": odd,
        "its sources have a vocabulary of their own": config.source_vocab_size,
        "it has a BiLSTM": "bilstm" in purpose.heads,
        "it reads pairs in both orders; fine-tune with --no-symmetric": symmetric,
        "it writes with two-stream attention": purpose.generation.get("query_token") is not None,
        "its decoder reads the source as a prefix": options.get("source_as_prefix"),
        "it is read at its last token": kind in ("bert", "roberta")
        and config.causal
        and reads_last,
        "it pools at its last token": options.get("pooling") == "cls"
        and kind not in ("bert", "roberta"),
        "their GPT-1 has a feed-forward layer of 4 x width, with GELU": kind == "openai-gpt"
        and (config.ffn_width, config.activation) != (4 * config.width, "gelu-tanh"),
        f"their {kind} has no head for {purpose.task}": purpose.task in _HEADS
        and kind not in _HEADS[str(purpose.task)][1],
        f"it has the heads of --task {purpose.task}": purpose.task not in _HEADS
        and purpose.heads.keys() - {"vocabulary", "sentence"},
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _class_ending(bundle: Bundle, kind: str) -> str:
    if bundle.purpose.task in _HEADS:
        return _HEADS[str(bundle.purpose.task)][0]
    if "vocabulary" not in bundle.purpose.heads:
        return "Model"
    if bundle.config.causal or bundle.config.decoder_layers:
        return _LM_CLASSES.get(kind, "LMHeadModel")
    return (
        "ForPreTraining" if kind == "bert" and "sentence" in bundle.purpose.heads else "ForMaskedLM"
    )


def _settings(bundle: Bundle, kind: str) -> dict[str, Any]:
    config, purpose, ids = bundle.config, bundle.purpose, bundle.tokenizer.ids
    theirs = {name: getattr(config, ours) for ours, name in LAYOUTS[kind].settings.items()}
    if config.activation == "gelu-tanh":
        theirs[LAYOUTS[kind].settings["activation"]] = (
            "gelu" if kind == "openai-gpt" else "gelu_new"
        )
    theirs |= {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
    if config.family == "gpt":
        theirs |= {"embd_pdrop": config.dropout, "pad_token_id": ids.get("pad", ids.get("eos"))}
    if kind == "roberta":
        positions = config.positions + ids["pad"] + 1
        theirs |= {"max_position_embeddings": positions, "type_vocab_size": max(config.segments, 1)}
    if kind == "bart":
        theirs |= {
            "decoder_attention_heads": config.heads,
            "decoder_ffn_dim": config.ffn_width,
            "decoder_start_token_id": ids["eos"],
            "forced_eos_token_id": None,
            "is_encoder_decoder": True,
            # CTranslate2's converter asks for this.
            "normalize_before": False,
        }
    labels = {"regression": ["value"], "span-qa": ["start", "end"]}.get(str(purpose.task))
    if labels := labels or purpose.labels:
        theirs["id2label"] = dict(enumerate(labels))
        theirs["label2id"] = {label: number for number, label in enumerate(labels)}
    return theirs | ({"problem_type": "regression"} if purpose.task == "regression" else {})


def _weights(bundle: Bundle, kind: str) -> dict[str, Tensor]:
    layout, ours = LAYOUTS[kind], _adjusted(bundle, kind)
    prefix = "" if _class_ending(bundle, kind) == "Model" else layout.prefix
    weights = {}
    for name, tensor in ours.items():
        names = layout.names(name)
        tensor = tensor.T if layout.is_transposed(name, tensor.ndim) else tensor
        for theirs, part in zip(names, tensor.chunk(len(names)), strict=True):
            weights[theirs if name.startswith("heads.") else prefix + theirs] = part.clone()
    return weights


def _adjusted(bundle: Bundle, kind: str) -> dict[str, Tensor]:
    """The weights that their class has a place for, changed so that it gives the same outputs."""
    config, purpose = bundle.config, bundle.purpose
    unused = ["heads.pair."] + ["heads.sentence."] * (kind != "bert")
    unused += ["heads.vocabulary."] * (purpose.task in _HEADS)
    weights = {
        name: weight
        for name, weight in bundle.model.state_dict().items()
        if not name.startswith(tuple(unused))
    }
    head = "heads.classifier.output."
    if "deviation" in purpose.fitted:
        weights[head + "weight"] = weights[head + "weight"] * purpose.fitted["deviation"]
        bias = weights[head + "bias"]
        weights[head + "bias"] = bias * purpose.fitted["deviation"] + purpose.fitted["mean"]
    if config.family == "gpt" and "classifier" in purpose.heads:
        # Their classifier has no bias. The last norm feeds nothing else, so it can carry one.
        last = "output_norm" if config.pre_norm else f"blocks.{config.layers - 1}.feed_forward.norm"
        matrix, bias = weights[head + "weight"].double(), weights.pop(head + "bias").double()
        shift = torch.linalg.pinv(matrix) @ bias
        if not torch.allclose(matrix @ shift, bias, atol=1e-5):
            raise LmkitError("transformers' GPT classifier has no bias, and this one needs it")
        weights[f"stack.{last}.bias"] = weights[f"stack.{last}.bias"] + shift.float()
    if kind == "roberta":
        # Their first position is the row after the padding token's number.
        table = weights["stack.positions.weight"][config.position_offset :]
        spare = table.new_zeros(bundle.tokenizer["pad"] + 1, config.width)
        weights["stack.positions.weight"] = torch.cat([spare, table])
        weights.setdefault("stack.segments.weight", spare[:1])
    return weights
