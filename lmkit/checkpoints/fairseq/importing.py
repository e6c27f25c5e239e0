"""Turns a fairseq checkpoint of BART, RoBERTa or the plain Transformer into a bundle."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkit.checkpoints.fairseq.dictionary import find_dictionary, read_symbols
from lmkit.checkpoints.model_folder import assemble_bundle
from lmkit.checkpoints.pickles import settings_of, unpickle
from lmkit.errors import LmkitError
from lmkit.models.building import checked_config, meta_model
from lmkit.models.bundle import Bundle, Metadata
from lmkit.models.families.bart import BART_BLOCK, BartLayout
from lmkit.models.families.roberta import RobertaLayout
from lmkit.models.hf_layout import HfLayout
from lmkit.nn.config import ModelConfig
from lmkit.progress import log
from lmkit.tokenization.tokenizer import Tokenizer

CHECKPOINTS = ("model.pt", "checkpoint_best.pt", "checkpoint_last.pt")
_WEIGHT_ALIASES = {
    r"^(?:en|de)coder\.sentence_encoder\.": "encoder.",
    r"^(?:en|de)coder\.lm_head\.": "lm_head.",
    r"\.emb_layer_norm\.": ".layernorm_embedding.",
    r"^classification_heads\.[^.]+\.": "classifier.",
    r"^decoder\.embed_out$": "decoder.output_projection.weight",
}
_TIED = ("decoder.output_projection.weight", "lm_head.weight", "encoder.embed_tokens.weight")
_ACTIVATIONS = {"gelu_accurate": "gelu-tanh", "gelu_fast": "gelu-tanh"}
_GENERATION = {"rules": "fairseq", "beam": 5, "min_len": 1, "max_len": 200, "stop_when": "enough"}
_UNSUPPORTED = (
    *("no_token_positional_embeddings", "cross_self_attention"),
    *("no_cross_attention", "adaptive_input", "char_inputs"),
)
"""Settings that change a model's results and leave no trace in its weights."""
_MNLI = ["contradiction", "neutral", "entailment"]


class _EncoderDecoderLayout(HfLayout):
    heads = RobertaLayout.heads
    modules = BartLayout.modules | {
        "embedding": "decoder.embed_tokens",
        "source.embedding": "encoder.embed_tokens",
        "encoder.output_norm": "encoder.layer_norm",
        "stack.output_norm": "decoder.layer_norm",
    }


class _EncoderLayout(HfLayout):
    heads = RobertaLayout.heads
    modules = HfLayout.blocks("stack", "encoder.layers", BART_BLOCK) | {
        "embedding": "encoder.embed_tokens",
        "stack.positions": "encoder.embed_positions",
        "stack.input_norm": "encoder.layernorm_embedding",
        "stack.output_norm": "encoder.layer_norm",
    }


def import_checkpoint(path: Path, data_tokenizer: Tokenizer | None) -> Bundle:
    """Loads a .pt file. `data_tokenizer` serves if it has no dictionary beside it."""
    saved = unpickle(path)
    tensors = saved.get("model") if isinstance(saved, dict) else None
    if not (isinstance(tensors, dict) and all(isinstance(t, Tensor) for t in tensors.values())):
        raise LmkitError(f"{path} is not a fairseq checkpoint")
    parts = settings_of(saved.get("cfg"))
    theirs = settings_of(saved.get("args")) | settings_of(parts.get("task"))
    theirs |= {name: v for name, v in settings_of(parts.get("model")).items() if v is not None}
    theirs["task"] = settings_of(parts.get("task")).get("_name", theirs.get("task"))
    tokenizer = _tokenizer(path, theirs, data_tokenizer)
    try:
        weights = _canonical_weights(tensors)
        config = _config(theirs, weights)
        is_mnli = "classification_heads.mnli.dense.bias" in tensors
        metadata = _trained_for(theirs, weights, config, path, is_mnli)
        ours = _renamed(weights, config, metadata)
    except (LmkitError, KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise LmkitError(
            f"cannot use {path} as BART, RoBERTa or a Transformer: {reason}"
        ) from error
    if config.source_vocab_size and not tokenizer.source:
        tokenizer = Tokenizer(tokenizer.backend, tokenizer.roles, tokenizer)
    if not 0 <= len(tokenizer) - config.vocab_size <= 1:
        raise LmkitError(
            f"{path} has {config.vocab_size} tokens, but its dictionary has {len(tokenizer) - 1}"
        )
    return assemble_bundle(config, ours, tokenizer, metadata, str(path))


def _tokenizer(path: Path, theirs: dict[str, Any], data_tokenizer: Tokenizer | None) -> Tokenizer:
    languages = theirs.get("source_lang"), theirs.get("target_lang")
    if found := find_dictionary(path.parent, *languages) or data_tokenizer:
        return found
    for folder in _data_folders(path, theirs):
        if found := find_dictionary(folder, *languages):
            log.info("using the dictionary in %s", folder)
            return found
    raise LmkitError(f"{path} needs its dictionary: put the dict*.txt files beside it")


def _data_folders(path: Path, theirs: dict[str, Any]) -> list[Path]:
    """Where the data of its training may be. The first is beside it."""
    named = Path(str(theirs.get("data", "")))
    places = (path.parent / named.name, path.parent.parent / named, named)
    return [folder for folder in places if folder.is_dir()]


def _canonical_weights(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        for old, new in _WEIGHT_ALIASES.items():
            name = re.sub(old, new, name)
        module, fused, kind = name.partition("in_proj_")
        if fused:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            weights |= {f"{module}{letter}_proj.{kind}": part for letter, part in parts}
        elif name in weights:
            raise LmkitError("it has several classification heads")
        elif not name.endswith((".version", "._float_tensor")):
            weights[name] = tensor
    return weights


def _config(theirs: dict[str, Any], weights: dict[str, Tensor]) -> ModelConfig:
    """The configuration, with sizes from the tensors, as old files leave out defaults."""

    def depth(stack: str) -> int:
        pattern = rf"{stack}\.layers\.\d+\.fc1\.bias"
        return sum(bool(re.fullmatch(pattern, name)) for name in weights)

    fixed: dict[str, object] = dict.fromkeys(_UNSUPPORTED, False)
    if "classifier.dense.bias" in weights:
        fixed["pooler_activation_fn"] = "tanh"
    for name, allowed in fixed.items():
        if str(theirs.get(name) or allowed) != str(allowed):
            raise LmkitError(f"lmkit has no model with {name} = {theirs[name]}")
    sources, has_decoder = weights["encoder.embed_tokens.weight"], depth("decoder") > 0
    embedding = weights["decoder.embed_tokens.weight"] if has_decoder else sources
    learned = weights.get("encoder.embed_positions.weight")
    positions = theirs.get("max_source_positions", 1024) if learned is None else len(learned) - 2
    heads = theirs["encoder_attention_heads"]
    if has_decoder and theirs.get("decoder_attention_heads", heads) != heads:
        raise LmkitError("its two stacks differ in their number of heads")
    pre_norm = "encoder.layer_norm.weight" in weights
    if has_decoder and bool(theirs.get("decoder_normalize_before", pre_norm)) != pre_norm:
        raise LmkitError("its decoder_normalize_before differs from its encoder's")
    # The first BART had no setting for this, and no scaling.
    is_bart = str(theirs.get("arch")).startswith("bart")
    activation = theirs.get("activation_fn", "relu")
    is_classifier = theirs["task"] == "sentence_prediction"
    values = {
        "family": "bart" if has_decoder else "roberta",
        "vocab_size": len(embedding),
        "source_vocab_size": 0 if torch.equal(sources, embedding) else len(sources),
        "layers": depth("encoder"),
        "decoder_layers": depth("decoder"),
        "width": embedding.size(1),
        "heads": heads,
        "ffn_width": len(weights["encoder.layers.0.fc1.bias"]),
        "positions": positions,
        "sinusoidal": learned is None,
        "separators": 1 if is_classifier and theirs.get("separator_token") is None else 2,
        "scale_embeddings": has_decoder and not theirs.get("no_scale_embedding", is_bart),
        "embedding_norm": "encoder.layernorm_embedding.weight" in weights,
        "pre_norm": pre_norm,
        "activation": _ACTIVATIONS.get(activation, activation),
        "dropout": theirs.get("dropout"),
        "attention_dropout": theirs.get("attention_dropout", 0.0),
        "activation_dropout": theirs.get("activation_dropout"),
        "head_dropout": theirs.get("pooler_dropout"),
    }
    return checked_config(values)


def _trained_for(
    theirs: dict[str, Any], weights: dict[str, Tensor], config: ModelConfig, path: Path, mnli: bool
) -> Metadata:
    if (bias := weights.get("classifier.out_proj.bias")) is not None:
        if len(bias) == 1:
            return Metadata("regression", heads={"classifier": 1}, task_state={"mean": 0.0})
        labels = _MNLI if mnli else _labels(path, theirs, len(bias))
        return Metadata("classification", heads={"classifier": len(bias)}, labels=labels)
    heads = {"vocabulary": 0}
    if not config.decoder_layers:
        return Metadata("masked-lm", heads=heads)
    generation = _GENERATION | {"start_token": 2, "end_token": 2, "force_end": True}
    if "denoising" in str(theirs["task"]):
        return Metadata("denoising", heads=heads, generation=generation | {"first_token": 0})
    return Metadata("translation", {"add_bos": False}, heads, generation=generation)


def _labels(path: Path, theirs: dict[str, Any], count: int) -> list[str]:
    for folder in (path.parent, *_data_folders(path, theirs)):
        if (names := folder / "label" / "dict.txt").is_file():
            return read_symbols(names)[4 : 4 + count]
    log.warning("%s has no label/dict.txt beside it, so its classes are numbered", path)
    return [f"LABEL_{number}" for number in range(count)]


def _renamed(
    weights: dict[str, Tensor], config: ModelConfig, metadata: Metadata
) -> dict[str, Tensor]:
    layout = _EncoderDecoderLayout() if config.decoder_layers else _EncoderLayout()
    sources = {name: layout.names(name) for name in meta_model(config, metadata.heads).state_dict()}
    ours = {name: torch.cat([weights[each] for each in names]) for name, names in sources.items()}
    for name in weights.keys() - {each for names in sources.values() for each in names}:
        is_copy = name in _TIED and torch.equal(weights[name], ours["embedding.weight"])
        if not is_copy and not (name.startswith("lm_head.") and "classifier" in metadata.heads):
            untied = "its output layer is not tied to its token table"
            raise LmkitError(untied if name in _TIED else f"lmkit has no place for {name}")
    return ours
