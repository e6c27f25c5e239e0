"""A text's sentences go out one by one, and come back into its layout."""

import random
import re

import pytest

from lmkit.text.layout import joined_outputs, sentences_of
from tests.support import sentences

WRAPPED = (
    "Annual report\n\n"
    "  The company grew by five percent last year, and it opened two new\n"
    "  offices in Berlin. Dr. Smith leads both of them.\r\n\r\n"
    "- Costs fell by a little more than anybody had expected\n"
    "- apples\n"
    "pears\n"
)


def through(text, change):
    parts = sentences_of(text)
    return joined_outputs(parts, [change(part.on_one_line) for part in parts])


def test_a_sentence_goes_on_only_across_a_wrapped_line():
    assert [part.on_one_line for part in sentences_of(WRAPPED)] == [
        "Annual report",
        "The company grew by five percent last year, and it opened two new offices in Berlin.",
        "Dr. Smith leads both of them.",
        "Costs fell by a little more than anybody had expected",
        "apples",
        "pears",
    ]


def test_code_and_columns_stay_in_place():
    text = "```\nfirst\n```\nRun it:\n\n```sh\n# a note\n```\n\nname\tprice\n```\nlast\n```\n"
    assert through(text, lambda x: f"<{x}>") == text.replace("Run it:", "<Run it:>").replace(
        "name\tprice", "<name>\t<price>"
    )


def test_markdowns_marks_and_code_never_reach_the_model():
    front = "---\ntitle: a\n---\n\n"
    text = front + "## Steps\n\n1. Run `git status` on X1.\n- [ ] Set `a` to `b`.\n> Go.\n"
    read = [part.on_one_line for part in sentences_of(text)]
    assert read == ["Steps", "Run X2 on X1.", "Set X1 to X2.", "Go."]
    assert through(text, str.upper) == (
        front + "## STEPS\n\n1. RUN `git status` ON X1.\n- [ ] SET `a` TO `b`.\n> GO.\n"
    )
    assert through("Set `a` to `b`.", lambda _: "X2 wird gesetzt.") == "`b` wird gesetzt. `a`"
    assert [part.on_one_line for part in sentences_of("3. Mai, ``so'' `a' `b'")] == [
        "3. Mai, ``so'' `a' `b'"
    ]


def test_any_layout_comes_back():
    rng, spaces = random.Random(0), [" ", "  ", "\n", "\n\n", "\r\n", "\n\t", " \n  \n   "]
    for seed in range(200):
        words = " ".join(sentences(rng.randint(1, 8), seed)).split()
        gaps = [rng.choice(spaces) if rng.random() < 0.15 else " " for _ in words]
        text = "".join(map(str.__add__, gaps, words)) + rng.choice(["", "\n"])
        same = through(text, str.upper)
        assert same.split() == text.upper().split()
        for output in (same, through(text, lambda x: f"{x} and so on and so forth")):
            assert re.findall(r"\s*\n\s*", output) == re.findall(r"\s*\n\s*", text)
    assert through(WRAPPED, str.upper) == WRAPPED.upper()


@pytest.mark.parametrize(
    ("source", "outputs", "expected"),
    [
        ("你好。再见！", ["Hello.", "Bye!"], "Hello. Bye!"),
        ("Hello. Bye!", ["你好。", "再见！"], "你好。再见！"),
        ("One. Two. Three.", ["Eins.", "", " Drei."], "Eins. Drei."),
        ("\n\n", [""], "\n\n"),
    ],
)
def test_the_space_between_sentences_suits_the_output(source, outputs, expected):
    assert joined_outputs(sentences_of(source), outputs) == expected
