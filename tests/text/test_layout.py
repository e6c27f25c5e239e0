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


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "block",
    [
        "~~~sh\nmake the house\n~~~",
        '    echo "the house"\n\n    # and more\n\tls',
        "<!-- Do not. Not\nat all. -->",
        '[site]: https://example.com/en "The site"',
    ],
)
def test_other_blocks_of_markup_stay_as_they_are(block, line_end):
    front = '+++\ntitle = "a"\n+++\n'
    text, expected = (
        f"{front}{a}\n\n{block}\n\n{b}\n".replace("\n", line_end)
        for a, b in (("Run:", "Done."), ("RUN:", "DONE."))
    )
    assert through(text, str.upper) == expected


@pytest.mark.parametrize(
    "prose",
    [
        "    An indented quotation",
        "    and so it goes on.",
        "    a) the first party;",
        "~~~\n\nA scene.\n\n~~~",
        "Usage\n~~~~~\nSome text.\n\nLimits\n~~~~~~",
        "[1]: Smith, and others",
        "So x < y and z > w, as shown[1][see there].",
    ],
)
def test_prose_that_looks_like_markup_is_translated(prose):
    assert through(f"So:\n\n{prose}\n", str.upper) == f"SO:\n\n{prose.upper()}\n"


def test_addresses_and_tags_stay_as_they_are():
    text = "See [news](a/en_(b).md), [it][site], <https://a.org/b> or <b>bold</b> https://a.org/en."
    assert [x.on_one_line for x in sentences_of(text)] == [
        "See [news](X1), [it][X2], X3 or X4 bold X5 X6."
    ]
    assert through(text, str.upper) == (
        "SEE [NEWS](a/en_(b).md), [IT][site], <https://a.org/b> OR <b>BOLD</b> https://a.org/en."
    )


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
