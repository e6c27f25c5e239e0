"""Documents of several parts, and constraints, through the server."""

import pytest

import lmkit
from tests.support import sentences

DOCUMENT = "  {} {}\n\n{}\n".format(*sentences(3))
OPTIONS = {"long_texts": "sentences", "min_len": 3, "max_len": 6}


def test_parts_stream_in_order_with_their_log_probabilities(server, models):
    expected = lmkit.load(models["bart"]).generate([DOCUMENT, "\n"], **OPTIONS)
    body = {"model": "bart", "prompt": [DOCUMENT, "\n"], "logprobs": 1}
    choices = server("completions", **body, **OPTIONS)["choices"]
    assert [each["text"] for each in choices] == expected
    assert "".join(choices[0]["logprobs"]["tokens"]) == expected[0]
    chunks = server.openai.completions.create(**body, stream=True, extra_body=OPTIONS)
    streamed = [x.choices[0].text for x in chunks if x.choices[0].index == 0]
    assert "".join(streamed) == expected[0]
    (stopped,) = server("completions", model="bart", prompt=DOCUMENT, stop="\n", **OPTIONS)[
        "choices"
    ]
    assert (stopped["text"], stopped["finish_reason"]) == (expected[0].partition("\n")[0], "stop")


@pytest.mark.parametrize(
    "options",
    [{"terms": {"cat": "red yak"}}, {"ban": ["the"]}, {"prefix": "A hen"}, {"source_prefix": "a:"}],
)
def test_constraints_are_pythons(options, server, models):
    body = {"model": "bart", "prompt": "The cat.", "max_len": 20}
    (choice,) = server("completions", **body, **options)["choices"]
    assert choice["text"] == lmkit.load(models["bart"]).generate("The cat.", max_len=20, **options)


def test_a_client_cannot_name_a_file(server):
    for name in ("terms", "ban"):
        assert (
            server.refusal("completions", model="bart", prompt="a", **{name: "x.txt"})["param"]
            == name
        )
