"""The public data sets as they are distributed, and small files with their oddities."""

import json
from pathlib import Path

import pytest

from lmkit import LmkitError
from lmkit.io.readers.choices import read_choices
from lmkit.io.readers.datasets import dataset_of
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.labelled import read_labelled
from lmkit.io.readers.pairs import read_pairs
from lmkit.io.readers.questions import read_questions
from lmkit.io.readers.records import Pair
from lmkit.io.readers.tagged import read_tagged
from lmkit.registry import tasks

COUNTS = [
    ("glue/mrpc", "glue/MRPC/dev.tsv", 408),
    ("mrpc", "glue/MRPC/test.tsv", 500),
    ("glue/cola", "glue/CoLA/train.tsv", 8551),
    ("glue/cola", "glue/CoLA/test.tsv", 1063),
    ("glue/sts-b", "glue/STS-B/train.tsv", 5749),
    ("glue/sst-2", "glue/SST-2/dev.tsv", 872),
    ("glue/rte", "glue/RTE/train.tsv", 2490),
    ("glue/wnli", "glue/WNLI/train.tsv", 635),
    ("glue/mnli", "glue/MNLI/train.tsv", 480),
    ("glue/mnli", "glue/MNLI/dev_matched.tsv", 1),
    ("glue/mnli", "glue/MNLI/test_matched.tsv", 1),
    ("glue/qnli", "glue/QNLI/dev.tsv", 5463),
    ("glue/qqp", "glue/QQP/train.tsv", 5000),
    ("snli", "snli/train.tsv", 480),
    ("snli", "snli/snli-dataset.tsv", 5000 - 88),
    ("snli", "snli/snli.jsonl", 3),
    ("scitail", "scitail/scitail_1.0_dev.tsv", 6),
    ("swag", "swag/val_rebuilt.csv", 751),
    ("story-cloze", "story_cloze", 1871 + 1571),
    ("race", "race/RACE", 61),
    ("squad", "squad/dev-v1.1.json", 10570),
    ("squad", "squad/dev-v2.0.json", 6078),
    ("conll2003", "conll2003/eng.testb", 3453),
    ("conll2003", "wnut17/wnut17train.conll", 1779),
    ("cnn-dm", "cnn_dm/stories", 20),
    ("cnn-dm", "cnn_dm/tokenized/cnndm_mini-dataset.tsv", 100),
    ("convai2", "convai2", 7801),
    ("eli5", "eli5", 500),
]


@pytest.mark.parametrize(("dataset", "name", "count"), COUNTS)
def test_real_files_give_all_their_records(dataset, name, count, real_data):
    answers = "optional" if "/test" in name else "needed"
    inputs = Inputs(ReadOptions(dataset=dataset), (str(real_data / name),), answers=answers)
    assert len(list(tasks[dataset_of(dataset).task].schema.read(inputs))) == count


def read(reader, name, text, answers="needed", **options):
    Path(name).write_text(text, encoding="utf-8", newline="")
    return list(reader(Inputs(ReadOptions(**options), (name,), answers=answers)))


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.tsv", 'sentence\tlabel\n"Hi," she said\t1\nb, "c\t0\n', {}),
        ("a.tsv", 'text\tlabel\n"""Hi,"" she said"\t1\n"b, ""c"\t0\n', {}),
        ("a.csv", ' Label ,TEXT\r\n1.0,"""Hi,"" she said"\r\n,\r\n0,"b, ""c"\r\n', {}),
        ("a.csv", 'text;label\n"""Hi,"" she said";1\n"b, ""c";0\n', {}),
        ("a.txt", '1\t"Hi," she said\n0\tb, "c\n', {"text_column": ("2",), "label_column": "1"}),
        (
            "a.jsonl",
            '{"text": "\\"Hi,\\" she said", "label": 1}\n\n{"label": 0.0, "text": "b, \\"c"}',
            {},
        ),
        (
            "a.json",
            json.dumps(
                [{"text": '"Hi," she said', "label": 1}, {"text": 'b, "c', "label": 0}], indent=1
            ),
            {},
        ),
    ],
)
def test_tables(name, text, options):
    records = read(read_labelled, name, text, **options)
    assert [(*each.texts, each.label) for each in records] == [
        ('"Hi," she said', "1"),
        ('b, "c', "0"),
    ]


@pytest.mark.parametrize(
    ("dataset", "text", "expected"),
    [
        (
            "mrpc",
            "\ufeffQuality\t#1 ID\t#1 String\t#2 String\n1\t7\ta\x12\tb\n",
            ("a\x12", "b", "1"),
        ),
        ("cola", "gj04\t1\t\ta\x08 b\xa0c\u200b.", ("a\x08 b\xa0c\u200b.", "1")),
        (
            "mnli",
            "sentence1\tsentence2\tlabel1\tgold_label\na\tb\tx\tx\tx\tneutral\n",
            ("a", "b", "neutral"),
        ),
        ("snli", "a b\tc\t-\nd\te\tneutral\n", ("d", "e", "neutral")),
        ("scitail", "a b\tc\tentails\n", ("a b", "c", "entails")),
    ],
)
def test_oddities_of_the_public_tables(dataset, text, expected):
    (record,) = read(read_labelled, "dev.tsv", text, dataset=dataset)
    assert (*record.texts, record.label) == expected


def test_a_tab_is_text_in_a_parallel_file_and_a_third_column_is_left_alone():
    Path("t.de").write_bytes(b"ein\tHund\r\n")
    Path("t.en").write_bytes(b"(CNN) a dog . it runs .\r\n")
    inputs = Inputs(ReadOptions(), parallel=((Path("t.de"), Path("t.en")),))
    assert list(read_pairs(inputs)) == [Pair("ein\tHund", "(CNN) a dog . it runs .")]
    tatoeba = read(read_pairs, "ron.txt", "Hi.\tBună!\tCC\n", source_column="2", target_column="1")
    assert tatoeba == [Pair("Bună!", "Hi.")]


def test_squad_offsets_count_characters_and_all_answers_are_kept():
    answers = [{"answer_start": 8, "text": "owl"}, {"text": "owl.", "answer_start": 8}]
    paragraph = {
        "qas": [{"answers": answers, "id": "q", "question": "?"}],
        "context": "owl é 😀 owl.",
    }
    (record,) = read(read_questions, "a.json", json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    assert record.answers == (("owl", 8), ("owl.", 8))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "text\tlabel\na\t1\nb\tc\t0\n", "a.tsv, line 3: 3 columns"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "a.csv, line 3: the quotation marks"),
        ("a.csv", "foo,bar\na,1\n", "with --text-column. The columns are: 'foo', 'bar'"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: 'label' is missing"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": \n', "line 2: not valid JSON"),
    ],
)
def test_bad_tables(name, text, message):
    with pytest.raises(LmkitError, match=message):
        read(read_labelled, name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("swag.csv", ",sent1,sent2,ending0,ending1,label\n0,It rains.,He,runs.,sings.,1\n"),
        (
            "cloze.csv",
            "InputSentence1,InputSentence2,InputSentence3,InputSentence4,RandomFifthSentenceQuiz1,"
            "RandomFifthSentenceQuiz2,AnswerRightEnding\n,,It,rains.,He runs.,He sings.,2\n",
        ),
        (
            "race.txt",
            json.dumps(
                {
                    "article": "It rains.",
                    "questions": [""],
                    "options": [["He runs.", "He sings."]],
                    "answers": ["B"],
                }
            ),
        ),
        ("own.csv", "context,A,B,answer\nIt rains.,He runs.,He sings.,He sings.\n"),
    ],
)
def test_choices_count_as_their_layout_does(name, text):
    (record,) = read(read_choices, name, text)
    assert (record.context, record.choices, record.answer) == (
        "It rains.",
        ("He runs.", "He sings."),
        1,
    )


def test_conll_documents_and_conllu():
    text = "-DOCSTART- -X- O O\n\nAda NNP I-PER\n# SYM O\n\t\nran VBD O\n\n"
    text += "-DOCSTART- -X- -X- O\n\nRome NNP I-LOC"
    found = [(each.words, each.tags, each.opens_document) for each in read(read_tagged, "a", text)]
    assert found == [
        (("Ada", "#"), ("I-PER", "O"), True),
        (("ran",), ("O",), False),
        (("Rome",), ("I-LOC",), True),
    ]
    rows = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    text = "# text = don't\n" + "".join(
        f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in rows
    )
    (record,) = read(read_tagged, "a.conllu", text)
    assert (record.words, record.tags) == (("do", "n't"), ("AUX", "PART"))


def test_plain_sentences_are_split_into_words_for_tagging():
    records = read(read_tagged, "a.txt", "Ada's home, Rome.\n\nIt cost 3.5 euros\n", "ignored")
    assert [each.words for each in records] == [
        ("Ada", "'s", "home", ",", "Rome", "."),
        (),
        ("It", "cost", "3.5", "euros"),
    ]


def test_an_answer_is_placed_by_its_text_if_its_offset_is_off():
    row = {
        "question": "q",
        "context": "é owl, é owl",
        "answers": {"text": ["owl"], "answer_start": [11]},
    }
    assert read(read_questions, "a.jsonl", json.dumps(row))[0].answers == (("owl", 9),)
    with pytest.raises(LmkitError, match="line 1: the answer 'owl' is not in the context"):
        read(read_questions, "a.jsonl", json.dumps(row | {"context": "cat"}))


def test_stories_and_dialogues():
    story = "One.\n\nTwo.\n\n@highlight\n\nFirst\n\n@highlight\n\nSecond?\n"
    assert read(read_pairs, "a.story", story) == [Pair("One. Two.", "First. Second?")]
    dialogue = "1 your persona: i sing.\n2 hi\thello\t\ta|b\n3 ok\tbye\n1 new\tone\n"
    assert read(read_pairs, "a.txt", dialogue, dataset="convai2") == [
        Pair("your persona: i sing. | hi", "hello"),
        Pair("your persona: i sing. | hi | hello | ok", "bye"),
        Pair("new", "one"),
    ]
