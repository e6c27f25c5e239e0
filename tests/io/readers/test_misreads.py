"""Files that invite a silent misreading."""

import io
import json
import sys

import pytest

import lmkit
from lmkit.io.readers.choices import read_choices
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.labelled import read_labelled
from lmkit.io.readers.pairs import read_side
from lmkit.io.readers.questions import read_questions
from lmkit.io.readers.tagged import read_tagged
from tests.io.readers.test_datasets import read
from tests.support import read_sentences, write_lines

BY_POSITION = {"text_column": ("1",), "label_column": "2"}


def sources(inputs):
    return read_side(inputs, targets=False)


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("a.csv", 'text,value\nflat,"250,000"\ncar,"9,0"\n', {}, ["flat 250,000", "car 9"]),
        ("a.csv", "good film;4,5\nbad film;1,5\n", BY_POSITION, ["good film 4,5", "bad film 1,5"]),
        ("a.tsv", 'text\tlabel\n"a\t1\nb\t0\n6 ft"\t1\n', {}, ['"a 1', "b 0", '6 ft" 1']),
    ],
)
def test_cells(name, text, options, expected):
    found = read(read_labelled, name, text, **options)
    assert [f"{each.texts[0]} {each.label}" for each in found] == expected


def test_escapes_that_come_late_get_a_notice(cli):
    write_lines("a.tsv", ["text\tlabel", *["a\t1", "b\t0"] * 150, '"He said ""hi"""\t1'])
    assert "line 302: keeping quot" in cli("preprocess --task classification --train a.tsv").err


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        (
            "a.txt",
            "Question; what is it?\nHello; there",
            {},
            ["Question; what is it?", "Hello; there"],
        ),
        ("a.csv", 'text\nfirst\n""\nthird\n', {}, ["first", "", "third"]),
        ("a.tsv", "Hallo\t\nGuten Tag\tGood day\n", {"source_column": "1"}, ["Hallo", "Guten Tag"]),
    ],
)
def test_every_input_is_kept_whole(name, text, options, expected):
    assert read(sources, name, text, **options) == expected


@pytest.mark.parametrize("text", ['[\n{"text": "a"}\n]', "id, text\n1, a\n", '\n{"text": "a"}\n'])
def test_a_piped_table_is_a_table(text, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert list(sources(Inputs(ReadOptions(), ("-",)))) == ["a"]


def test_a_key_that_the_first_object_lacks_is_not_overlooked():
    text = '{"text": "a", "label": 1}\n{"text": "a", "text_pair": "b", "label": 0}'
    with pytest.raises(lmkit.LmkitError, match="line 1: 'text_pair' is missing"):
        read(read_labelled, "a.jsonl", text)


def test_a_named_column_makes_a_corpus_a_table():
    assert read(read_sentences, "a.txt", "id\ttext\n1\tHi.\n", text_column=("text",)) == [
        ("Hi.", True)
    ]


def test_sentences_that_end_in_capitals_are_not_columns():
    found = read(read_tagged, "a.txt", "Flights to NYC\nI love LA\n", "ignored")
    assert [each.words for each in found] == [("Flights", "to", "NYC"), ("I", "love", "LA")]


def test_a_header_is_no_word_and_bioes_stays():
    (found,) = read(read_tagged, "a.tsv", "Word\tTag\nNew\tB-LOC\nYork\tE-LOC\nAda\tS-PER\n")
    assert (found.words, found.tags) == (("New", "York", "Ada"), ("B-LOC", "E-LOC", "S-PER"))


def test_an_answer_that_is_both_a_text_and_a_place():
    def answer(choices, given):
        row = json.dumps({"context": "c", "choices": choices, "answer": given})
        return read(read_choices, "a.jsonl", row)[0].answer

    assert (answer(["the", "an", "a"], "a"), answer(["1", "2", "3"], 2)) == (2, 2)
    with pytest.raises(lmkit.LmkitError, match="line 1: the answer '2' is the text of one"):
        answer(["1", "2", "3"], "2")


def test_questions_are_numbered_across_files_and_placed_by_a_float():
    row = {"question": "?", "context": "cat and cat", "answer": "cat", "answer_start": 8.0}
    names = tuple(write_lines(name, [json.dumps(row)]) for name in ("a.jsonl", "b.jsonl"))
    found = [(each.id, each.answers) for each in read_questions(Inputs(ReadOptions(), names))]
    assert found == [("0", (("cat", 8),)), ("1", (("cat", 8),))]


def test_one_file_can_hold_outputs_and_references():
    both = write_lines("a.csv", ["text,label,prediction", "a,x,x", "b,y,x"])
    assert lmkit.score(metric="accuracy", sys=both, ref=both)["accuracy"] == 50
    both = write_lines("a.csv", ["source,target,output", "a,b c,b d"])
    assert lmkit.score(metric="unigram-f1", sys=both, ref=both)["unigram_f1"] == 50


def test_an_answer_in_lower_case_is_the_contexts_own_text():
    row = {"question": "?", "context": "The Cat.", "answer": "cat", "answer_start": 4}
    assert read(read_questions, "a.jsonl", json.dumps(row))[0].answers == (("Cat", 4),)
