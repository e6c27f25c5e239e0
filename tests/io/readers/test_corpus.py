import json
import random
import textwrap

import pytest

from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.text.sentences import split_sentences
from tests.support import read_sentences, sentences

DOCUMENTS = [sentences(6, seed) for seed in range(4)]


def documents_in(*names, **options):
    found = []
    for sentence, opens in read_sentences(Inputs(ReadOptions(**options), tuple(map(str, names)))):
        found += [[]] * opens
        found[-1] = [*found[-1], sentence.strip()]
    return found


@pytest.mark.parametrize(
    "parts",
    [
        ["It rained.", " Did it?", " Yes!"],
        ["Dr. Ames met Mr. J. K. Pole of the U.S. Navy at 3.5 p.m. today.", " They left."],
        ['"Stop!" she said.', ' "Why?"', " Nobody knew."],
        ["the match ended .", " fans went home ."],
        ["all in lower case.", " and so is this."],
        ["今日は晴れです。", "「本当？」", "明日は雨です。"],
        ["यह घर है।", " वह पेड़ है।"],
        ["هل أنت هنا؟", " نعم."],
        ["Это дом.", " Там сад."],
    ],
)
def test_sentences(parts):
    assert split_sentences("".join(parts)) == parts


def test_splitting_loses_nothing():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "B", ".", "?", " ", '"', "。", "\n", "Mr", "1"], k=30))
        assert "".join(split_sentences(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join("\n".join(each) for each in DOCUMENTS),
        "\n \n\n".join(" ".join(each[:3]) + "\n" + " ".join(each[3:]) for each in DOCUMENTS),
        "\n".join(" ".join(each) for each in DOCUMENTS),
        "\n".join(json.dumps({"id": 1, "text": " ".join(each)}) for each in DOCUMENTS),
    ],
    ids=["sentence a line", "paragraph a line", "document a line", "jsonl"],
)
def test_layouts_are_recognised(text, tmp_path):
    (tmp_path / "corpus").write_text(text)
    assert documents_in(tmp_path / "corpus") == DOCUMENTS


def test_titles_open_documents_and_sections_do_not(tmp_path):
    article = " \n = Owls = \n \n They hunt . \n = x + y = \n They sleep . \n"
    article += " \n = = Diet = = \n \n Mice . \n"
    (tmp_path / "wiki").write_text(article * 2)
    expected = ["= Owls =", "They hunt .", "= x + y =", "They sleep .", "= = Diet = =", "Mice ."]
    assert documents_in(tmp_path / "wiki") == [expected] * 2


@pytest.mark.parametrize("width", [30, 1000], ids=["hard-wrapped", "paragraph a line"])
def test_each_file_of_a_folder_is_a_document(width, tmp_path):
    for number, each in enumerate(DOCUMENTS):
        paragraphs = [textwrap.fill(" ".join(part), width) for part in (each[:3], each[3:])]
        (tmp_path / f"{number}.txt").write_text("\n\n".join(paragraphs))
    assert documents_in(tmp_path) == DOCUMENTS


def test_the_user_can_name_the_layout(tmp_path):
    (tmp_path / "corpus").write_text("\n".join(DOCUMENTS[0]))
    assert documents_in(tmp_path / "corpus") == DOCUMENTS[:1]
    assert documents_in(tmp_path / "corpus", layout="documents") == [
        [each] for each in DOCUMENTS[0]
    ]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("wikitext-2-raw/wiki.valid.raw", 60),
        ("wikitext-2-raw/wiki.test.raw", 60),
        ("books", 17),
        ("speeches", 121),
    ],
)
def test_real_corpora_have_their_known_documents(name, count, real_data):
    inputs = Inputs(ReadOptions(encoding="auto"), (str(real_data / name),))
    assert sum(opens for _, opens in read_sentences(inputs)) == count


def test_finding_sentences_copies_text_in_proportion_to_its_length():
    class Counting(str):
        copied = 0

        def __getitem__(self, part):
            Counting.copied += len(piece := super().__getitem__(part))
            return piece

    text = Counting("mr. " * 20_000)
    assert split_sentences(text) == [text]
    assert Counting.copied < 300 * len(text)
