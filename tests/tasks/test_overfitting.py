"""Every task and family learns a few examples, and gives them back from a moved model folder."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkit
from tests.support import logged, weights_of, write_lines

FAMILIES = ["gpt", "bert", "bart"]
TEXTS = [
    "The red cat sees the dog.",
    "The owl feeds the bee near the river.",
    "The quiet fox draws.",
    "The hen greets the yak.",
]
PAIRS = list(zip(TEXTS, TEXTS[1:] + TEXTS[:1], strict=True))
LABELS = ["yes", "no", "maybe", "no"]
# With AdamW a model this small can stall with two classes merged, as rounding decides.
MUON = "--optimizer muon --lr 1e-2"
BILSTM = f"--bilstm {MUON} --lr 3e-3"
TAGS = [
    ["O", "B-ANIMAL", "I-ANIMAL", "O", "O", "B-ANIMAL"],
    ["O", "B-ANIMAL", "O", "O", "B-ANIMAL", "O", "O", "B-PLACE"],
    ["O", "B-ANIMAL", "I-ANIMAL", "O"],
    ["O", "B-ANIMAL", "O", "O", "B-ANIMAL"],
]


def write_rows(rows, name="data.jsonl"):
    write_lines(name, map(json.dumps, rows))


@pytest.fixture
def learn(cli, pretrained):
    def run(family, options, updates=60):
        cli(
            "finetune --train data.jsonl --valid data.jsonl --save-dir run --lr 3e-3 --dropout 0 "
            "--save-interval 0",
            f"--max-update {updates} {options} --model",
            pretrained(family),
        )
        shutil.move("run/checkpoint_best", "moved")
        return logged("run", "valid")[-1]

    return run


@pytest.fixture
def predicted(cli):
    def run(field, options=""):
        return [
            json.loads(line)[field]
            for line in cli("predict --model moved --input data.jsonl", options).lines
        ]

    return run


@pytest.mark.parametrize(
    ("family", "options", "updates"),
    [
        *((family, MUON, 100) for family in FAMILIES),
        *((family, "--lora-rank 4 --lr 1e-2", 150) for family in FAMILIES),
        ("gpt", BILSTM, 200),
        *(pytest.param(family, BILSTM, 200, marks=pytest.mark.slow) for family in ("bert", "bart")),
    ],
)
def test_classification(family, options, updates, learn, predicted):
    write_rows(
        {"premise": a, "hypothesis": b, "label": label}
        for (a, b), label in zip(PAIRS, LABELS, strict=True)
    )
    figures = learn(family, f"--task classification {options}", updates)
    assert figures["accuracy"] == 100
    assert ("lm_loss" in figures) == (family == "gpt")
    assert predicted("label") == LABELS
    assert all(sum(scores.values()) == pytest.approx(1) for scores in predicted("scores"))


@pytest.mark.parametrize("family", FAMILIES)
def test_windows_see_the_end_of_a_long_text(family, learn, predicted):
    write_rows(
        {"text": TEXTS[0] * 4 + text, "label": label}
        for text, label in zip(TEXTS[1:], LABELS, strict=False)
    )
    learn(family, f"--task classification --max-positions 24 --long-texts windows {MUON}", 150)
    assert predicted("label") == LABELS[:3]
    assert len(set(predicted("label", "--long-texts cut"))) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_regression(family, learn, predicted):
    values = [1000, 2500, 4000, 3000]
    write_rows(
        {"sentence1": a, "sentence2": b, "score": value}
        for (a, b), value in zip(PAIRS, values, strict=True)
    )
    learn(family, "--task regression", 100)
    assert predicted("value") == pytest.approx(values, abs=200)
    forward, backward = lmkit.load("moved").predict([PAIRS[0], PAIRS[0][::-1]])
    assert (forward["value"] == pytest.approx(backward["value"], abs=0.01)) == (family == "gpt")


@pytest.mark.parametrize("family", FAMILIES)
def test_multiple_choice(family, learn, predicted):
    answers = [1, 0, 2, 1]
    choices = [
        ["cat", "dog"],
        ["bee", "elk", "fox"],
        ["red", "small", "quiet"],
        ["river", "meadow"],
    ]
    write_rows(
        {"context": c, "question": "Who?", "choices": each, "label": a}
        for c, each, a in zip(TEXTS, choices, answers, strict=True)
    )
    assert learn(family, "--task multiple-choice")["accuracy"] == 100
    assert predicted("choice") == answers


@pytest.mark.parametrize("family", FAMILIES)
def test_span_qa_across_windows_and_without_an_answer(family, learn, predicted):
    context = "  ".join(TEXTS)
    answers = {"cat": "red cat", "yak": "greets the yak.", "elk": "", "bee": "the bee near"}
    write_rows(
        {"id": key, "question": key, "context": context, "answer": answer}
        for key, answer in answers.items()
    )
    figures = learn(family, "--task span-qa --max-positions 32 --doc-stride 9 --batch-size 32", 200)
    assert (figures["exact_match"], figures["f1"]) == (100, 100)
    assert dict(zip(predicted("id"), predicted("answer"), strict=True)) == answers
    assert all(predicted("answer", "--null-threshold 1000"))
    assert [
        len({each["answer"] for each in nbest}) for nbest in predicted("nbest", "--nbest 3")
    ] == [3] * 4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    ["--max-positions 10", "--context document --max-positions 30", "--feature-based --lr 2e-2"],
)
def test_tagging(family, options, learn, predicted, pretrained):
    write_rows(
        {"words": text.split(), "tags": tags} for text, tags in zip(TEXTS, TAGS, strict=True)
    )
    assert learn(family, f"--task tagging {options}", 150)["f1"] == 100
    assert predicted("tags") == TAGS
    name = "stack.blocks.0.attention.qkv.weight"
    frozen = torch.equal(
        weights_of(".", "moved")[name], weights_of(pretrained(family), "checkpoint_best")[name]
    )
    assert frozen == ("feature" in options)


@pytest.mark.parametrize(
    ("family", "options"), [*((each, "") for each in FAMILIES), ("bart", "--source-as-prefix")]
)
def test_seq2seq(family, options, learn, cli):
    write_rows({"source": source, "target": target} for source, target in PAIRS)
    assert learn(family, f"--task translation {options} --lr 6e-3", 200)["bleu"] == pytest.approx(
        100
    )
    for search in ("--beam 1", "--beam 4"):
        assert cli("generate --model moved --input data.jsonl", search).lines == [
            b for _, b in PAIRS
        ]


@pytest.mark.parametrize("family", FAMILIES)
def test_embedding_on_similarities(family, learn, predicted):
    values = [0, 5, 1.5, 3.5]
    write_rows(
        {"sentence1": a, "sentence2": b, "score": value}
        for (a, b), value in zip(PAIRS, values, strict=True)
    )
    assert learn(family, "--task embedding")["spearman"] == pytest.approx(100)
    assert predicted("value") == pytest.approx([value / 5 for value in values], abs=0.2)


@pytest.mark.parametrize("family", FAMILIES)
def test_embedding_on_labels(family, learn):
    write_rows(
        {"premise": a, "hypothesis": b, "label": label}
        for (a, b), label in zip(PAIRS, LABELS, strict=True)
    )
    assert learn(family, "--task embedding --pooling max")["accuracy"] == 100
    assert len(lmkit.load("moved").predict(TEXTS[0])["embedding"]) == 48


@pytest.mark.parametrize("family", FAMILIES)
def test_embedding_on_triplets(family, learn):
    write_rows(
        [dict(zip(["anchor", "positive", "negative"], TEXTS[i:], strict=False)) for i in (0, 1)]
    )
    assert learn(family, "--task embedding --pooling cls --margin 3")["loss"] == 0
    model = lmkit.load("moved")
    anchor, positive, negative = (
        torch.tensor(each["embedding"]) for each in model.predict(TEXTS[:3])
    )
    assert (anchor - positive).norm() + 3 <= (anchor - negative).norm()


LORA_ROWS = {
    "regression": [{"text": text, "value": number} for number, text in enumerate(TEXTS)],
    "multiple-choice": [
        {"context": text, "choices": ["cat", "dog"], "label": n % 2} for n, text in enumerate(TEXTS)
    ],
    "span-qa": [{"question": "Who?", "context": text, "answer": text.split()[1]} for text in TEXTS],
    "tagging": [
        {"words": text.split(), "tags": tags} for text, tags in zip(TEXTS, TAGS, strict=True)
    ],
    "embedding": [{"text1": a, "text2": b, "score": n} for n, (a, b) in enumerate(PAIRS)],
    "seq2seq": [{"source": a, "target": b} for a, b in PAIRS],
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", LORA_ROWS)
def test_lora_trains_a_small_adapter_that_works_beside_its_base(
    family, task, learn, cli, pretrained
):
    write_rows(LORA_ROWS[task])
    last = learn(family, f"--task {task} --lora-rank 2 --validate-interval-updates 10", 30)
    assert last["loss"] < logged("run", "valid")[0]["loss"]
    base, frozen = weights_of(pretrained(family), "checkpoint_best"), weights_of(".", "moved")
    assert all(torch.equal(weight, base[name]) for name, weight in frozen.items())
    assert (
        Path("moved/adapter.safetensors").stat().st_size
        < Path("moved/model.safetensors").stat().st_size / 8
    )

    cli("convert moved merged")
    Path("moved/model.safetensors").unlink()
    command = "generate --format jsonl --max-len 5" if task == "seq2seq" else "predict"
    outputs = [cli(command, "--input data.jsonl --model", name).out for name in ("moved", "merged")]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", LORA_ROWS)
def test_merged_adapters_give_the_loss_that_training_saw(family, task, cli, pretrained):
    def loss(*options):
        cli(f"finetune --task {task} --train data.jsonl --valid data.jsonl --lr 0", *options)
        return logged(options[-1], "valid")[-1]["loss"]

    write_rows(LORA_ROWS[task])
    adapted = ("--lora-rank 2 --model", pretrained(family), "--save-dir", "run")
    loss("--max-update 1", *adapted)
    # A short run's adapters and head are too small for a wrong merge to show.
    torch.manual_seed(0)
    path = "run/checkpoint_last/adapter.safetensors"
    large = {name: x + torch.randn_like(x) / 2 for name, x in load_file(path).items()}
    save_file({name: x * ("lora_b" not in name) for name, x in large.items()}, path)
    without = loss("--max-update 2", *adapted)
    save_file(large, path)
    apart = loss("--max-update 3", *adapted)
    merged = loss("--max-update 1 --model run/checkpoint_last --save-dir", "merged")
    assert abs(merged - apart) < abs(without - apart) / 100


def test_an_adapter_is_refused_once_its_base_has_changed(cli, pretrained, classifier):
    write_rows({"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True))
    cli("convert", pretrained("bert"), "base")
    tune = "finetune --task classification --train data.jsonl --max-update 1"
    cli(tune, "--model base --lora-rank 2")
    Path("checkpoints/checkpoint_last/model.safetensors").unlink()
    cli("predict --input data.jsonl")
    Path("base").rename("earlier")
    cli("convert", classifier, "base")
    assert "is no longer the model" in cli.fails("predict --input data.jsonl")


def test_tuning_again_keeps_a_head_only_for_the_same_labels_and_models_form_an_ensemble(
    learn, cli, predicted
):
    write_rows({"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True))
    learn("bert", "--task classification")
    again = "finetune --task classification --model moved --max-update 3 --lr 1e-2 --save-dir"
    assert "newly initialised" not in cli(again, "same --train data.jsonl").err
    write_rows(
        ({"text": text, "label": label} for text, label in zip(TEXTS, "abca", strict=True)),
        "other.jsonl",
    )
    assert "newly initialised: the classifier head" in cli(again, "other --train other.jsonl").err

    first, second = (lmkit.load(name).predict(TEXTS[0])["scores"] for name in ("moved", "same"))
    mean = {label: (first[label] + second[label]) / 2 for label in first}
    assert predicted("scores", "--model same")[0] == pytest.approx(mean, abs=1e-5)
    assert "cannot form an ensemble" in cli.fails(
        "predict --input data.jsonl --model moved --model other"
    )


def test_gpts_choices_share_the_heads_dropout(cli, pretrained):
    write_rows([{"context": text, "choices": ["cat", "cat"], "label": 0} for text in TEXTS])
    only_the_head = "--dropout 0 --head-dropout 0.5 --max-update 1 --model"
    cli("finetune --task multiple-choice --train data.jsonl", only_the_head, pretrained("gpt"))
    assert logged("checkpoints", "train")[0]["task_loss"] == pytest.approx(math.log(2), abs=1e-6)
