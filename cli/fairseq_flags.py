"""Translates fairseq's flags into lmkit's, and says what to use for those that have no match."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

from lmkit.errors import LmkitError
from lmkit.progress import log

COMMANDS = {
    "train": "`lmkit pretrain` or `lmkit finetune`",
    "interactive": "`lmkit generate`, which reads standard input",
    "eval-lm": "`lmkit score --metric perplexity`",
}
_SWITCHES = {
    "--cpu": "--device cpu",
    "--bf16": "--precision bf16",
    "--fp16": "--precision fp16",
    "--amp": "--precision fp16",
    "--memory-efficient-fp16": "--precision fp16",
    "--unnormalized": "--lenpen 0",
    "--regression-target": "--task regression",
}
_RENAMED = {
    "--total-num-update": "--max-update",
    "-o": "--order",
    "--srcdict": "--tokenizer",
    "--post-process": "--remove-bpe",
}
_VALUES = {
    "--lr-scheduler": {
        "inverse_sqrt": "inverse-sqrt",
        "polynomial_decay": "linear",
        "fixed": "constant",
    },
}
# How fairseq says that an option is not set.
_UNSET = {
    "--max-update": "0",
    "--max-epoch": "0",
    "--patience": "-1",
    "--sampling-topk": "-1",
    "--sampling-topp": "-1",
    "--keep-last-epochs": "-1",
    "--keep-interval-updates": "-1",
}
# lmkit does these unasked. A flag that takes a value lists the ones that hold; "" is any.
_IMPLIED_SWITCHES = """
    --joined-dictionary --only-source --share-all-embeddings --share-decoder-input-output-embed
    --layernorm-embedding --truncate-source --skip-invalid-size-inputs-valid-test
    --add-prev-output-tokens --find-unused-parameters --no-epoch-checkpoints --no-progress-bar
    --maximize-best-checkpoint-metric --eval-bleu --sacrebleu
"""
_RESETS = "--reset-optimizer --reset-lr-scheduler --reset-dataloader --reset-meters"
_IMPLIED_WITH_ANY_VALUE = """
    --log-format --required-batch-size-multiple --num-classes --ddp-backend --padding-factor
    --fp16-init-scale --fp16-scale-window --threshold-loss-scale
    --task --seed --log-interval --num-workers
"""
_IMPLIED_VALUES = {
    "--dataset-impl": ("mmap",),
    "--valid-subset": ("valid",),
    "--scoring": ("bleu",),
    "--order": ("4",),
    "--end-learning-rate": ("0", "0.0"),
    "--power": ("1", "1.0"),
    "--init-token": ("0",),
    "--separator-token": ("2",),
    **dict.fromkeys(_IMPLIED_WITH_ANY_VALUE.split(), ("",)),
}
_ADVICE = {
    "--restore-file": "--model starts from its weights; the same command again resumes a run",
    _RESETS: "--model with a new --save-dir, which takes the weights alone",
    "--tgtdict": "--tokenizer DATA, which reuses both dictionaries of a data folder",
    "--nwordssrc --nwordstgt --thresholdsrc --thresholdtgt": "--vocab-size",
    "--bpe --tokenizer --sentencepiece-model --bpe-codes --gpt2-encoder-json --gpt2-vocab-bpe": (
        "the tokenizer that the model has; GPT-2's is recognised, and other text comes split"
    ),
    "--encoder-layers --decoder-layers": "--layers",
    "--encoder-embed-dim --decoder-embed-dim": "--width",
    "--encoder-ffn-embed-dim --decoder-ffn-embed-dim": "--ffn-width",
    "--encoder-attention-heads --decoder-attention-heads": "--heads",
    "--mask-length --replace-length --permute-sentences --rotate --insert": (
        "--noise with mask, delete, infill, permute or rotate, and --mask-whole-words"
    ),
    "--sample-break-mode": "--tokens-per-sample; examples are whole sentences of one document",
    "--validate-interval": "--save-interval or --validate-interval-updates",
    "--disable-validation --no-save": "--save-interval 0, to do both only at the end",
    "--keep-best-checkpoints": "--keep-checkpoints; the best is always kept",
    "--upsample-primary": "--backtranslated-ratio",
    "--distributed-world-size": "torchrun --nproc-per-node",
    "--results-path --quiet": "--output",
    "--score-reference": "`lmkit score --metric perplexity --input SOURCES --ref TARGETS`",
    "--eval-bleu-args": "--beam, --lenpen and --max-len",
    "--sentence-bleu --order --scoring": "`lmkit score --metric`; BLEU is sacrebleu's",
    "--valid-subset": "the split named valid",
    "--sentence-avg --prefix-size --left-pad-source --power --end-learning-rate --dataset-impl "
    "--init-token --separator-token": "",
}


def translate(arguments: list[str], own: Collection[str]) -> list[str]:
    """Rewrite a subcommand's arguments in lmkit's spelling. `own` are the flags that it has."""
    words = _resolve_dependent([part for word in arguments for part in _split_at_equals(word, own)])
    result, implied = [], []
    while words:
        word = words.pop(0)
        value = words[0] if words and not words[0].startswith("-") else None
        if word == "-o" and "--output" in own:
            raise LmkitError("there is no -o; write --output")
        word = word if word in own else _RENAMED.get(word, word)
        if word in _UNSET and words[:1] == [_UNSET[word]]:
            words.pop(0)
        elif word in own and value:
            result += _with_value(word, words.pop(0))
        elif word in own:
            result += [word, "@@ "] if word == "--remove-bpe" else [word]
        elif word in _SWITCHES and _SWITCHES[word].split()[0] in own:
            result += _SWITCHES[word].split()
        elif word in (*_SWITCHES, *_IMPLIED_SWITCHES.split()):
            implied.append(word)
        elif value and {"", value} & set(_IMPLIED_VALUES.get(word, ())):
            implied.append(f"{word} {words.pop(0)}")
        else:
            _advise(word)
            result.append(word)
    if implied:
        log.warning("lmkit has no need of fairseq's %s; see docs/migration.md", ", ".join(implied))
    return result


def _resolve_dependent(words: list[str]) -> list[str]:
    """Rewrite or refuse the flags whose meaning depends on another's."""
    totals = {b for a, b in pairwise(words) if a in ("--max-update", "--total-num-update")} - {"0"}
    if "--total-num-update" in words and len(totals) > 1:
        raise LmkitError("lmkit's schedule ends with the run; give --max-update alone")
    if "--restore-file" not in words or "--reset-optimizer" not in words:
        return words
    return ["--model" if w == "--restore-file" else w for w in words if w not in _RESETS.split()]


def _with_value(flag: str, value: str) -> list[str]:
    if flag == "--path" and not Path(value).exists():
        return [part for each in value.split(":") for part in (flag, each)]
    return [flag, _VALUES.get(flag, {}).get(value, value)]


def _split_at_equals(word: str, own: Collection[str]) -> list[str]:
    name, equals, value = word.partition("=")
    theirs = name.startswith("--") and (name not in own or name in (*_VALUES, "--path"))
    return [name, value] if equals and theirs else [word]


def _advise(word: str) -> None:
    for flags, advice in _ADVICE.items():
        if word in flags.split():
            remedy = f"use {advice}" if advice else "lmkit has no equivalent"
            raise LmkitError(f"{word} is fairseq's; {remedy}. See docs/migration.md")
