"""The contract of `LoadedModel`: the command line, Python and the server give the same results."""

import json

import pytest

import lmkit
from lmkit.registry import tasks
from lmkit.tasks.catalogue import predicting_tasks
from lmkit.tasks.generative import GenerativeTask
from tests.release import runs, second_runs
from tests.serving.server import serving
from tests.support import sentences, write_lines

pytestmark = pytest.mark.xdist_group("callers")
FIRST = ("lora", "regression", "embedding", "tagger", "answers", "choice", "bert", "gpt2")
MODELS = {name: runs.FOLDER / "models" / name for name in (*FIRST, "transformer")}
SECOND = ("multi-label", "few-shot", "mixture", "t5", "lstm")
MODELS |= {name: second_runs.FOLDER / "models" / name for name in SECOND}
TEXTS = [*sentences(4), "  The cat rests. "]
ROWS = [{"text": text} for text in TEXTS]
PAIRS = [{"text1": "The cat.", "text2": text[:12]} for text in TEXTS]
CHOICES = [{"context": "The cat", "choices": ["it", "a dog"]}]
PREDICTIONS = [
    ("classification", "lora", ROWS, {"top_k": 1}),
    ("classification", "lora", [{"text": "The cat. " * 90}], {"long_texts": "windows"}),
    ("multi-label", "multi-label", ROWS, {}),
    ("few-shot", "few-shot", ROWS, {}),
    ("regression", "regression", PAIRS, {}),
    ("reranking", "reranker", PAIRS, {}),
    ("embedding", "embedding", PAIRS, {"similarity": "dot"}),
    ("embedding", "gpt2", ROWS, {"pooling": "max"}),
    ("embedding", "lstm", ROWS, {}),
    ("tagging", "tagger", [*ROWS, {"text": ""}], {}),
    ("span-qa", "answers", [{"id": "a", "question": "who", "context": TEXTS[0]}], {"nbest": 2}),
    ("multiple-choice", "choice", CHOICES, {}),
    ("fill-mask", "bert", [{"text": "The <mask> sees."}], {"top_k": 2}),
    ("features", "mixture", ROWS, {"layers": "0,-1"}),
    ("zero-shot", "gpt2", ROWS, {"labels": "cat,dog", "template": "A {}"}),
    ("zero-shot-choice", "gpt2", CHOICES, {}),
]
WRITERS = {
    "causal-lm": "gpt2",
    "denoising": "mixture",
    "seq2seq": "t5",
    "translation": "transformer",
}


@pytest.fixture(scope="module", autouse=True)
def _reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    train = write_lines(folder / "lists.csv", ["query,positive,negative", "cat,The cat.,A dog."])
    options = {"task": "reranking", "train": train, "max_update": 1, "device": "cpu"}
    MODELS["reranker"] = lmkit.finetune(model=MODELS["bert"], save_dir=folder / "run", **options)


@pytest.fixture(scope="module", params=["fp32", "int8"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def index(precision, tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    corpus = write_lines(folder / "corpus.txt", sentences(12, seed=1))
    files = {"corpus": corpus, "input": corpus, "output": folder / "hits.jsonl"}
    lmkit.search(
        model=MODELS["gpt2"], precision=precision, device="cpu", index=folder / "i", **files
    )
    return folder / "i"


@pytest.fixture(scope="module")
def server(precision, index):
    with serving(MODELS, f"--precision={precision}", f"--index={index}") as running:
        yield running


@pytest.fixture
def command_line(cli, precision):
    def run(command, model, options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        found = cli(command, "--model", MODELS[model], "--precision", precision, flags)
        return list(map(json.loads, found.lines))

    return run


def test_no_task_is_left_out():
    assert {task for task, *_ in PREDICTIONS} == predicting_tasks().keys()
    writing = {name for name, kind in tasks.entries().items() if issubclass(kind, GenerativeTask)}
    assert WRITERS.keys() == writing


@pytest.mark.parametrize(("task", "model", "rows", "options"), PREDICTIONS)
def test_predictions(task, model, rows, options, precision, server, command_line):
    write_lines("rows.jsonl", map(json.dumps, rows))
    expected = command_line(f"predict --input rows.jsonl --task {task}", model, options)
    in_python = lmkit.load(MODELS[model], precision=precision).predict(rows, task, **options)
    assert json.loads(json.dumps(in_python, default=lambda array: array.tolist())) == expected
    assert server("predict", model=model, inputs=rows, task=task, **options)["results"] == expected


@pytest.mark.parametrize("search", [{"beam": 1}, {"beam": 3}, {"beam": 1, "seed": 3}], ids=str)
@pytest.mark.parametrize("task", WRITERS)
def test_generation(task, search, precision, server, command_line):
    model, options = WRITERS[task], search | {"min_len": 4, "max_len": 6}
    texts = ["w5 w9 w7", " w30 w6 "] if model == "t5" else TEXTS
    write_lines("in.txt", texts)
    command = "generate --input in.txt --format jsonl" + " --sampling" * ("seed" in search)
    expected = [each["text"] for each in command_line(command, model, options)]
    options["sampling"] = "seed" in search
    loaded = lmkit.load(MODELS[model], precision=precision)
    assert (loaded.task.name, loaded.generate(texts, **options)) == (task, expected)
    answer = server("completions", model=model, prompt=texts, **options)
    assert [choice["text"] for choice in answer["choices"]] == expected
    assert any(expected)


@pytest.mark.parametrize("task", WRITERS)
def test_perplexity(task, precision, command_line):
    write_lines("in.txt", TEXTS[:4])
    (expected,) = command_line("score --json --input in.txt --ref in.txt", WRITERS[task], {})
    model = lmkit.load(MODELS[WRITERS[task]], precision=precision)
    assert model.score(TEXTS[:4], TEXTS[:4]) == expected


def test_search(index, server, command_line):
    write_lines("in.txt", TEXTS)
    options = {"index": index, "rerank_model": MODELS["regression"]}
    expected = command_line("search --input in.txt", "gpt2", options)
    assert server("search", query=TEXTS, rerank_model="regression")["results"] == expected
    expected = command_line("search --input in.txt", "gpt2", {"index": index})
    assert server("search", query=TEXTS)["results"] == expected
