"""The contract of a family: it does each task, from a folder that transformers saved."""

import json
from pathlib import Path

import numpy as np
import pytest

import lmkit
from lmkit.criteria.base import token_losses
from lmkit.registry import families
from tests import peers
from tests.peers import random_peer
from tests.support import assert_same_weights, logged, write_lines

TEXTS = [" ".join(f"w{5 + (n * step) % 35}" for n in range(step + 2)) for step in (1, 2, 3, 11)]
PAIRS = [{"text1": text, "text2": "w9", "label": n % 2} for n, text in enumerate(TEXTS)]
ROWS = {
    "classification": PAIRS,
    "regression": PAIRS,
    "embedding": PAIRS,
    "tagging": [{"words": x.split(), "tags": ["B-X"] + ["O"] * x.count(" ")} for x in TEXTS],
    "span-qa": [{"question": "w7", "context": text, "answer": "w5"} for text in TEXTS],
    "multiple-choice": [{"context": x, "choices": ["w7", "w8 w9"], "label": 1} for x in TEXTS],
    "seq2seq": [{"source": text, "target": "w7 w8"} for text in TEXTS],
}
OF_ENCODERS = [
    "masked-lm",
    "permuted-lm",
    "multitask-masked-lm",
    "causal-lm",
    "replaced-token-detection",
]
OF_ENCODER_DECODERS = ["denoising", "masked-seq2seq"]
# These differ from RoBERTa and T5 only in their names and defaults.
TWINS = ("xlm-roberta", "camembert", "mt5")
LIKE_BART = ("mbart", "marian", "m2m_100", "pegasus")
EVERY_KIND = (*peers.KINDS, *peers.SUCCESSORS, "t5-encoder", "lstm")
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in TWINS)) for kind in EVERY_KIND]
STEPS = {
    "max_update": 6,
    "lr": 3e-3,
    "dropout": 0,
    "warmup_updates": 0,
    "log_interval": 1,
    "save_interval": 0,
}


def model_of(kind):
    if kind == "lstm":  # transformers has none.
        lmkit.preprocess(train=write_lines("t.txt", TEXTS), tokenizer=model_of("gpt2"), destdir="t")
        return lmkit.pretrain("t", arch="lstm-tiny", width=32, max_update=1, save_dir="lstm")
    name = "T5EncoderModel" if kind == "t5-encoder" else None
    depths = {"t5": "num_decoder_layers"} | dict.fromkeys(LIKE_BART, "decoder_layers")
    shallow = {depths[kind]: 1} if kind in depths else {}
    random_peer(kind.removesuffix("-encoder"), Path("model"), name, spread=0.05, **shallow)
    return "model"


def family_of(kind):
    return kind.rstrip("2").replace("_", "-")


def numbers_in(predictions):
    numbers = []
    json.loads(json.dumps(predictions), parse_float=lambda text: numbers.append(float(text)))
    return numbers


def assert_learned(run):
    losses = [line["loss"] for line in logged(run, "train")]
    assert losses[-1] < losses[0], run


def test_no_family_is_left_out():
    assert families.entries().keys() <= set(map(family_of, EVERY_KIND))


@pytest.mark.parametrize("kind", KINDS)
def test_each_task_learns_and_runs_in_fp32_and_int8(kind):
    model = model_of(kind)
    for task, rows in ROWS.items():
        if (kind, task) == ("lstm", "seq2seq"):
            continue
        files = {"train": write_lines(f"{task}.jsonl", map(json.dumps, rows)), "save_dir": task}
        lora = {"lora_rank": 2, "lora_targets": "query,value,feed-forward"}
        options = STEPS | (lora if task in ("classification", "seq2seq") and kind != "lstm" else {})
        assert_learned(lmkit.finetune(model=model, task=task, **files, **options))
        found = {}
        for precision in ("fp32", "int8"):
            tuned = lmkit.load(task, precision=precision)
            if task == "seq2seq":
                found[precision] = tuned.score(TEXTS, TEXTS)["nll_loss"]
                assert len(tuned.generate(TEXTS, beam=2)) == len(TEXTS)
            else:
                found[precision] = numbers_in(tuned.predict(rows))
        assert found["int8"] == pytest.approx(found["fp32"], abs=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_each_objective_learns_or_is_refused_with_those_that_fit(kind):
    model, has_two_stacks = model_of(kind), kind in ("bart", *LIKE_BART, "t5", "mt5")
    lmkit.preprocess(train=write_lines("corpus.txt", [*TEXTS, ""] * 2), tokenizer=model)
    fitting = OF_ENCODER_DECODERS if has_two_stacks else OF_ENCODERS
    fitting = ["causal-lm"] if kind in ("gpt", "gpt2", "lstm") else fitting
    for task in fitting:
        options = STEPS | {"max_update": 15, "lr": 1e-2}
        assert_learned(lmkit.pretrain(model=model, task=task, save_dir=task, **options))
    unfit = "masked-lm" if has_two_stacks else "denoising"
    with pytest.raises(
        lmkit.LmkitError, match=f"{unfit} needs .* {family_of(kind)} .*: "
    ) as refusal:
        lmkit.pretrain(model=model, task=unfit)
    assert str(refusal.value).endswith(", ".join(sorted(fitting)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_exactly_with_dropout_and_recomputed_activations(kind):
    train = write_lines("rows.jsonl", map(json.dumps, PAIRS))
    options = {"model": model_of(kind), "task": "classification", "train": train, "batch_size": 2}
    options |= STEPS | {"dropout": 0.1, "lr_scheduler": "constant"}
    lmkit.finetune(**options, save_dir="whole")
    for updates in (3, 6):
        lmkit.finetune(**options | {"max_update": updates}, checkpoint_activations=True)
    assert_same_weights("whole", "checkpoints")


@pytest.mark.parametrize("kind", ["albert", "deberta", "modernbert", "mpnet"])
def test_an_encoder_writes_with_its_cache_as_it_scores_whole_texts(kind):
    """Two-stream attention has positions that are out of order."""
    random_peer(kind, Path("model"))
    train = write_lines("pairs.csv", ["source,target", "w5,w6"])
    run = lmkit.finetune(model="model", task="seq2seq", train=train, max_update=1)
    model = lmkit.load(run)
    config = model.generation_config({"beam": 2, "min_len": 10, "max_len": 10})
    (((_, written),),) = (generation := model.generation(TEXTS[-1:], config)).run()
    examples = model.task.scored(generation.documents[0].ids, [np.array(written.tokens[:10])])
    (losses,) = model.engine.outputs(examples, lambda *given: [token_losses(*given)[1]])
    assert written.score * 11 == pytest.approx(-losses[:10].sum(), abs=1e-3)
    in_bf16 = lmkit.load(run, precision="bf16").generate(TEXTS[0], max_len=1, beam=1)
    assert in_bf16 == lmkit.load(run).generate(TEXTS[0], max_len=1, beam=1)
