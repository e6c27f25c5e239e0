"""`/v1/completions`, through the official client."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serving.server import approximately
from tests.support import sentences, write_lines

pytestmark = pytest.mark.xdist_group("serving")
PROMPTS = [text[: 8 + 3 * n] for n, text in enumerate(sentences(5))]
SAMPLED = {"model": "gpt", "temperature": 1.0, "seed": 3, "max_tokens": 30}


def complete(server, **fields):
    own = ("beam", "no_repeat_ngram", "min_len", "top_k", "lenpen")
    extra = {name: fields.pop(name) for name in own if name in fields}
    return server.openai.completions.create(**fields, extra_body=extra)


def streamed(server, **fields):
    """The choices as a client puts them together, with the usage and the number of chunks."""
    *chunks, last = complete(server, **fields, stream=True, stream_options={"include_usage": True})
    choices = {}
    for (part,) in (chunk.choices for chunk in chunks):
        whole = choices.setdefault(part.index, {"index": part.index, "text": "", "logprobs": None})
        assert not whole.get("finish_reason")
        whole |= {"text": whole["text"] + part.text, "finish_reason": part.finish_reason}
        if part.logprobs:
            before = whole["logprobs"] or {}
            whole["logprobs"] = {x: before.get(x, []) + more for x, more in part.logprobs}
    assert not last.choices
    return [choices[index] for index in sorted(choices)], last.usage, len(chunks)


@pytest.mark.parametrize("model", ["gpt", "bart", "transformer"])
@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({}, ""),
        ({"temperature": 0, "top_p": 1, "beam": 1, "frequency_penalty": 0, "stop": ""}, "--beam 1"),
        ({"beam": 3, "n": 2, "no_repeat_ngram": 2}, "--beam 3 --nbest 2 --no-repeat-ngram 2"),
        (
            {"temperature": 0.8, "seed": 7, "n": 3},
            "--sampling --temperature 0.8 --seed 7 --nbest 3",
        ),
        ({"top_p": 0.7, "top_k": 9, "seed": 0}, "--sampling --top-p 0.7 --top-k 9 --seed 0"),
    ],
)
def test_texts_are_those_of_the_command_line(server, models, cli, model, fields, flags):
    write_lines("prompts", prompts := [*PROMPTS, ""])
    lines = cli(
        f"generate --input prompts --format jsonl --max-len 9 {flags} --model", models[model]
    ).lines
    expected = [[x["text"] for x in each.get("nbest", [each])] for each in map(json.loads, lines)]
    count = fields.get("n", 1)
    answer = complete(server, model=model, prompt=prompts, max_tokens=9, **fields)
    assert [each.text for each in answer.choices] == [
        x for each in expected for x in (each * count)[:count]
    ]
    assert [each.index for each in answer.choices] == list(range(len(prompts) * count))


@pytest.mark.parametrize("model", ["gpt", "bart"])
def test_usage_and_finish_reason(server, model):
    answer = complete(server, model=model, prompt=[[9, 10, 11], [12]], max_tokens=6, min_len=6)
    read = 4 if model == "gpt" else 8
    assert answer.usage.to_dict() == {
        "prompt_tokens": read,
        "completion_tokens": 12,
        "total_tokens": read + 12,
    }
    assert [each.finish_reason for each in answer.choices] == ["length"] * 2
    assert (answer.model, answer.object) == (model, "text_completion")
    samples = complete(server, model=model, prompt=PROMPTS, n=16, seed=1, max_tokens=20, logprobs=0)
    ends = {(each.finish_reason, len(each.logprobs.tokens) == 20) for each in samples.choices}
    assert ends == {("length", True), ("stop", False)}


def test_a_sample_is_fresh_without_a_seed(server):
    def texts(**fields):
        fields = SAMPLED | {"prompt": "The", "min_len": 30} | fields
        return {complete(server, **fields).choices[0].text for _ in range(3)}

    assert (len(texts(seed=None)), len(texts(seed=-5))) == (3, 1)


def test_greedy_choices_are_alike_and_echo_repeats_the_prompt(server):
    (plain,) = complete(server, model="gpt", prompt="The", max_tokens=4).choices
    answer = complete(
        server, model="gpt", prompt="The", max_tokens=4, n=2, temperature=0, echo=True
    )
    assert [each.text for each in answer.choices] == ["The" + plain.text] * 2


def test_a_stop_text_ends_the_output_wherever_it_falls(server):
    fields, rng = SAMPLED | {"prompt": "The", "min_len": 30, "logprobs": 1}, random.Random(0)
    whole = complete(server, **fields).choices[0].text
    for _ in range(20):
        stop = whole[(start := rng.randrange(len(whole))) : start + rng.randint(1, 9)]
        answer = complete(server, **fields, stop=[stop, stop[:-1] + "\0"])
        (choice,) = answer.choices
        assert (choice.text, choice.finish_reason) == (whole.partition(stop)[0], "stop")
        assert "".join(choice.logprobs.tokens) == choice.text
        assert answer.usage.completion_tokens == len(choice.logprobs.tokens)
        assert streamed(server, **fields, stop=stop)[0] == approximately([choice.model_dump()])


@pytest.mark.parametrize("model", ["gpt", "bart"])
@pytest.mark.parametrize(
    "fields", [{}, {"beam": 3, "n": 2}, {"n": 2, "seed": 1}, {"logprobs": 3, "stop": "e "}]
)
def test_a_stream_adds_up_to_the_whole(server, model, fields):
    fields = {"model": model, "prompt": [*PROMPTS[:2], ""], "max_tokens": 12} | fields
    whole, (choices, usage, _) = complete(server, **fields), streamed(server, **fields)
    assert choices == approximately([each.model_dump() for each in whole.choices])
    assert usage == whole.usage


def test_a_stream_comes_in_pieces(server):
    assert streamed(server, **SAMPLED | {"prompt": "The", "min_len": 90, "max_tokens": 90})[2] > 2


def test_a_prompt_that_is_cut_is_reported(server):
    fields = {"model": "bart", "prompt": ["Short.", "The cat. " * 200], "max_tokens": 2}
    assert not hasattr(complete(server, **fields), "warnings")
    fields["model"] = "gpt"
    (warning,) = complete(server, **fields).warnings
    assert warning.startswith("prompt 2 is too long")
    assert next(complete(server, **fields, stream=True)).warnings == [warning]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"suffix": "."}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"model": "bart", "echo": True, "logprobs": 0}, "echo"),
        ({"extra_body": {"min_p": 0.1}}, "min_p"),
        ({"extra_body": {"start_token": 3}}, "start_token"),
        ({"extra_body": {"target_lang": "de"}}, "target_lang"),
        ({"extra_body": {"beam": 2}, "n": 3}, "n"),
        ({"extra_body": {"max_len": 2}, "max_tokens": 3}, "max_len"),
        ({"extra_body": {"beam": 17}}, "beam"),
        ({"n": 17}, "n"),
        ({"max_tokens": 1025}, "max_tokens"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"stop": ["."] * 17}, "stop"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [5, 72]}, "prompt"),
        ({"prompt": ["a"] * 2049}, "prompt"),
    ],
)
def test_a_refusal_names_the_field(server, fields, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.openai.completions.create(**{"model": "gpt", "prompt": "The"} | fields)
    assert refusal.value.param == named
    assert named in refusal.value.body["message"]
    assert "--" not in refusal.value.body["message"]


def test_32_clients_with_mixed_settings_each_get_what_they_get_alone(server):
    rng = random.Random(0)
    ways = [{}, {"beam": 3, "lenpen": 2}, {"beam": 2, "n": 2, "no_repeat_ngram": 2}]
    ways += [{"temperature": 0.7, "n": 2}, {"top_p": 0.8, "stop": "."}, {"top_k": 4, "logprobs": 2}]

    def drawn(number):
        texts = sentences(rng.randint(1, 3), number)
        if number % 4 == 0:
            options = rng.choice(
                [{}, {"task": "embedding"}, {"task": "embedding", "pooling": "max"}]
            )
            return "predict", {"model": "classifier", "inputs": texts} | options
        fields = {"model": rng.choice(["gpt", "bart"]), "prompt": texts, "seed": number}
        return "completions", fields | {"max_tokens": rng.randint(5, 25)} | rng.choice(ways)

    def answer(question):
        found = server(question[0], **question[1])
        return found.get("choices") or found["results"], found["usage"]

    def shared_steps():
        return server.metric("lmkit_batch_size_count") - server.metric(
            "lmkit_batch_size_bucket", le="4.0"
        )

    questions = [drawn(number) for number in range(96)]
    alone, before = [list(answer(each)) for each in questions], shared_steps()
    with ThreadPoolExecutor(32) as clients:
        assert list(map(list, clients.map(answer, questions))) == approximately(alone)
    assert shared_steps() > before
