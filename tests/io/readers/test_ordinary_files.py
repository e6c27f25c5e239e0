"""Files as users have them. The commands show what was read."""

import csv
import gzip
import json
import random
import shutil
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import lmkit
from lmkit.data.store import DataFolder
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.labelled import read_labelled
from tests.support import sentences, write_lines


@pytest.fixture
def stored(cli, pretrained):
    """The texts and labels that `preprocess` keeps of a file."""
    lmkit.preprocess(
        train=write_lines("alphabet", ["a"]), tokenizer_type="byte-bpe", destdir="bytes"
    )

    def read(name, options="--task classification", split="train"):
        shutil.rmtree("data-bin", ignore_errors=True)
        read.notices = cli(f"preprocess --tokenizer bytes {options} --{split}", [name]).err
        folder = DataFolder(Path("data-bin"))
        columns = folder.open(split)
        texts = [folder.tokenizer.decode(columns["text"][n]) for n in range(len(columns["text"]))]
        second = (
            columns["label"].texts() if "label" in columns else columns["opens_document"].tolist()
        )
        return list(zip(texts, second, strict=True))

    return read


@pytest.fixture
def predicted(cli, classifier):
    """Checks that a file gives the results of these texts."""

    def check(name, lines, texts, options=""):
        result = cli("predict --input", write_lines(name, lines), options, "--model", classifier)
        assert list(map(json.loads, result.lines)) == lmkit.load(classifier).predict(texts)

    return check


def test_prose_with_commas_is_no_table(predicted, cli, classifier):
    prose = ["Comment, please", "Thanks, that was great", "Well, no"]
    predicted("in.txt", prose, prose)
    predicted("in.txt", ["id,text", "1,The cat"], ["The cat"])
    predicted("in.txt", ["id, comment", "1, The cat"], ["The cat"])
    predicted("in.txt", ["review, stars", "Thanks, 1"], ["Thanks"])
    prose = ["comment, please", "well, no"]
    assert "--input-format" in cli.fails(
        "predict --input", write_lines("in.txt", prose), "--model", classifier
    )
    predicted("in.txt", prose, prose, "--input-format lines")
    predicted("in.txt", prose, ["well"], "--input-format csv")
    predicted(
        "in.csv", ["text,id", '{"text": "a"}'], ["text,id", '{"text": "a"}'], "--input-format lines"
    )


@pytest.mark.parametrize(
    "texts", [["a; b", "c; d", "e; f; g"], ["Question, answer", "Well, no", "cat"]]
)
def test_one_column(texts, predicted):
    predicted("in.csv", ["text", *texts, '"quoted, ""twice"""'], [*texts, 'quoted, "twice"'])
    predicted("in.csv", ["Beitrag", *texts], texts, "--text-column Beitrag")


def test_decimal_commas(cli):
    write_lines("ref.csv", ["text;score", "a;2,333", "b;1,5E-03", "c;1.234,5", "d;-0,125", "e;7"])
    write_lines("sys", [2.333, 0.0015, 1234.5, -0.125, 7])
    assert lmkit.score(metric="pearson", sys="sys", ref="ref.csv")["pearson"] == pytest.approx(
        100, abs=1e-9
    )
    write_lines("ref.tsv", ["text\tscore", "a\t2,333"])
    assert "'2,333' is not a plain number" in cli.fails(
        "preprocess --task regression --train ref.tsv"
    )


@pytest.mark.parametrize(
    "title",
    ["Tickets, March 2024", "Review, March", "Exported,2024-03-01", 'The "new" set;v2', "Review"],
)
@pytest.mark.parametrize("mark", ",;\t")
def test_a_title_above_the_header(title, mark, stored):
    write_lines("t.csv", [title, "", f"text{mark}label", f"The cat{mark}yes", f"The dog{mark}no"])
    assert stored("t.csv") == [("The cat", "yes"), ("The dog", "no")]
    assert f"line 1: skipping the title {title!r}" in stored.notices


def test_a_label_is_one_however_its_accents_are_stored(cli, pretrained):
    write_lines("t.csv", ["text,label", "cat,café", "owl,café", "dog,cafe\u0301", "fox,thé"])
    cli(
        "finetune --task classification --train t.csv --valid t.csv --max-update 1 --model",
        pretrained("bert"),
    )
    assert list(lmkit.load("checkpoints").predict("cat")["scores"]) == ["café", "thé"]
    write_lines("sys", ["cafe\u0301", "café", "café", "the\u0301"])
    assert lmkit.score(metric="accuracy", sys="sys", ref="t.csv")["accuracy"] == 100


def spreadsheet(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.create_sheet("Notes").append(["Some notes"])
    book.save("t.xlsx")
    return "t.xlsx"


def test_a_spreadsheet(stored):
    rows = [
        ["Survey", 2024],
        [],
        ["Text", "Label"],
        ["The\ncat", 1],
        [],
        [12, 0.1 + 0.2],
        ["dog", True],
    ]
    assert stored(spreadsheet(rows)) == [("The\ncat", "1"), ("12", "0.3"), ("dog", "TRUE")]
    assert "and not 'Notes'" in stored.notices


def test_a_hidden_sheet_is_passed_over(stored):
    book = openpyxl.load_workbook(spreadsheet([["Text", "Label"], ["cat", "a"], ["dog", "b"]]))
    hidden = book.create_sheet("Old", 0)
    for row in (["Text", "Label"], ["owl", "a"], ["fox", "b"]):
        hidden.append(row)
    hidden.sheet_state, book.active = "hidden", 1
    book.save("t.xlsx")
    assert stored("t.xlsx") == [("cat", "a"), ("dog", "b")]


def test_a_table_that_goes_on_in_another_sheet_is_refused(stored, cli):
    book = openpyxl.load_workbook(spreadsheet([["Text", "Label"], ["cat", "a"], ["dog", "b"]]))
    later = book.create_sheet("June")
    for row in (["Answers in June"], [], ["label ", "TEXT"], ["a", "owl"]):
        later.append(row)
    book.save("t.xlsx")
    said = cli.fails("preprocess --tokenizer bytes --task classification --train t.xlsx")
    assert "'Sheet' and 'June' have the same columns" in said


def hub_file(rows, **features):
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(described)
    parquet.write_table(table, "hub.parquet")
    return "hub.parquet"


@pytest.mark.parametrize("options", ["--dataset sst-2", "--task classification"])
def test_the_hubs_test_sets_have_no_labels(options, stored, cli):
    rows = [{"sentence": text, "label": -1, "idx": 0} for text in ("cat", "dog")]
    name = hub_file(rows, label={"names": ["negative", "positive"]})
    assert stored(name, options, "test") == [("cat", ""), ("dog", "")]
    assert "2 dropped for having no label" in cli.fails(
        "preprocess --tokenizer bytes --destdir other", options, "--train", name
    )


WIKITEXT = [
    "",
    " = Cat = ",
    "",
    " A cat rests . It sleeps . ",
    "",
    " = = Food = = ",
    "",
    " = Dog = ",
    "",
    " Bark .",
]


@pytest.mark.parametrize("lines", [WIKITEXT, sentences(9)], ids=["wikitext", "bookcorpus"])
def test_the_hubs_corpora_have_a_line_in_each_row(lines, stored):
    name = hub_file([{"text": line + "\n" * line.startswith(" ")} for line in lines])
    assert stored(name, "") == stored(write_lines("corpus.txt", lines), "")
    assert sum(opens for _, opens in stored(name, "--layout documents")) == len(
        [*filter(None, lines)]
    )


@pytest.mark.parametrize(
    ("training", "raw", "words"),
    [
        (
            "L' homme dit aujourd'hui qu' il",
            "L'homme, aujourd’hui, jusqu'ici.",
            "L' homme , aujourd’hui , jusqu' ici .",
        ),
        ("a New York - based firm", "New York-based", "New York - based"),
        (
            "a well-known U.S. firm 's",
            "New York-based U.S. firm's.",
            "New York-based U.S. firm 's .",
        ),
        ("I do n't know", "We can't", "We ca n't"),
        ("我 爱 北京 天安门", "他爱北京。", "他 爱 北京 。"),
        ("我 爱 北 京 2 0", "北京2008", "北 京 2 0 0 8"),
        ("@john #nlp http://t.co/a", "@alice: #ai http://t.co/b", "@alice : #ai http://t.co/b"),
        ("he 's they 're we 've O'Brien", "O'Neill's", "O'Neill 's"),
        ("東京 タワー", "東京のコンピューター", "東京 の コンピューター"),
        ("a b", "cafe\u0301 नमस्ते! 👩‍🔬🇫🇷 3,5", "cafe\u0301 नमस्ते ! 👩‍🔬 🇫🇷 3,5"),
    ],
    ids=[
        "french",
        "parted",
        "joined",
        "clitic",
        "words",
        "characters",
        "tweets",
        "names",
        "katakana",
        "graphemes",
    ],
)
def test_raw_text_is_split_as_the_training_data_was(training, raw, words, cli, pretrained):
    write_lines("train.conll", [f"{word} {'OX'[n % 2]}" for n, word in enumerate(training.split())])
    cli("finetune --task tagging --train train.conll --max-update 1 --model", pretrained("bert"))
    found = json.loads(cli("predict --input", write_lines("raw.txt", [raw])).out)
    assert found["words"] == words.split()
    assert lmkit.load("checkpoints").predict(raw) == found


PARTS = [*"ab ,;|'\"", "text", "label", ", ", "é", "東", "👩‍🔬", "e\u0301", "12", "\t", "\n"]


@pytest.mark.parametrize("seed", range(60))
def test_a_table_in_any_usual_dialect_reads_back_whole(seed):
    rng = random.Random(seed)
    rows = [
        ("x" + "".join(rng.choices(PARTS, k=rng.randint(0, 6))) + "y", rng.choice(["yes", "no"]))
        for _ in range(rng.randint(1, 30))
    ]
    mark, order = rng.choice(",;\t|"), rng.choice([1, -1])
    name = "t.tsv" if mark == "\t" else "t.csv"
    with Path(name).open(
        "w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline=""
    ) as file:
        quoting, end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n"])
        writer = csv.writer(file, delimiter=mark, quoting=quoting, lineterminator=end)
        writer.writerows(
            rng.choice([[], [["Export"]], [["Export, March", ""], []], [["Made", "today"]]])
        )
        writer.writerow([rng.choice(["text", "Text", "TEXT "]), "label"][::order])
        for row in rows:
            writer.writerows([row[::order], *rng.choice([[], [], [[]], [["", ""]]])])
    found = read_labelled(Inputs(ReadOptions(), (name,)))
    assert [(*each.texts, each.label) for each in found] == rows


def whole_files():
    rows = [{"text": text, "label": str(n % 2)} for n, text in enumerate(sentences(4))]
    table = "text,label\n" + "".join(f'"{x["text"]}",{x["label"]}\n' for x in rows)
    question = {"id": "1", "question": "Who?", "answers": [{"text": "cat", "answer_start": 2}]}
    squad = {"data": [{"paragraphs": [{"context": "A cat.", "qas": [question]}]}]}
    return {
        "t.csv": ("classification", table.encode()),
        "t.csv.gz": ("classification", gzip.compress(table.encode("utf-16"), mtime=0)),
        "t.jsonl": ("classification", "\n".join(map(json.dumps, rows)).encode()),
        "t.json": ("span-qa", json.dumps(squad).encode()),
        "c.jsonl": ("multiple-choice", b'{"context": "a", "choices": ["b", "c"], "label": 1}'),
        "t.conll": ("tagging", b"-DOCSTART- O\n\nThe O\ncat B-X\n\nA O\n"),
        "t.parquet": ("classification", Path(hub_file(rows)).read_bytes()),
        "t.xlsx": ("classification", Path(spreadsheet([["text", "label"], ["a", 1]])).read_bytes()),
    }


def test_a_damaged_file_is_read_or_refused_by_name():
    rng, refused = random.Random(0), 0
    for name, (task, content) in whole_files().items():
        for _ in range(150):
            damaged, start = bytearray(content), rng.randrange(len(content))
            other = rng.choice([b"", rng.randbytes(3), bytes(rng.choices(b'"[]{},:\n\t-1', k=2))])
            damaged[start : start + rng.choice([1, 3, 10**6])] = other
            Path(name).write_bytes(damaged)
            try:
                list(lmkit.schema_of(task).read(Inputs(ReadOptions(), (name,))))
            except lmkit.LmkitError as error:
                assert name in str(error)
                refused += 1
    assert refused > 600


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"PK\3\4\0", "a zip archive"),
        (b"%PDF-1.7\n", "a PDF"),
        (b"version https://git-lfs.x\n", "git lfs pull"),
    ],
)
def test_a_file_of_another_kind_is_named(start, cause, cli):
    Path("file").write_bytes(start)
    assert cause in cli.fails("preprocess --train file")


def test_the_users_word_holds_for_both_sides_of_a_score(cli):
    write_lines("both.txt", ["answer, please", "well, no"])
    assert "--input-format lines" in cli.fails("score --metric rouge --sys both.txt --ref both.txt")
    found = lmkit.score(metric="rouge", sys="both.txt", ref="both.txt", input_format="lines")
    assert found["rouge2"] == 100
    said = cli.fails(
        "score --sys",
        write_lines("t.csv", ["text", "a"]),
        "--ref t.csv --no-header --target-column 1",
    )
    assert "t.csv has 1 and t.csv as --ref has 2" in said


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (["text,label,channel", "cat,a,web", "lovely,comment,review", "dog,b,x"], ""),
        (["text, label", "cat, a", "lovely,comment", "dog,b"], ""),
        (["text,label", "cat,a", '"lovely","comment"', "dog,b"], ""),
        (
            ["Frage,Typ", "cat,a", "lovely,comment", "dog,b"],
            "--header --text-column 1 --label-column 2",
        ),
        (
            ['"Review, full",kind', "cat,a", "lovely,comment", "dog,b"],
            "--text-column review,full --label-column kind",
        ),
    ],
)
def test_a_row_of_data_never_takes_the_headers_place(lines, options, stored):
    found = stored(write_lines("t.csv", lines), f"--task classification {options}")
    assert found == [("cat", "a"), ("lovely", "comment"), ("dog", "b")]


def test_with_no_usual_header_a_row_of_data_is_not_made_one(cli, classifier):
    for lines in (["cat", "dog", "review", "owl"], ["utterance,tag", "send it,message", "bye,end"]):
        said = cli.fails("predict --input", write_lines("t.csv", lines), "--model", classifier)
        assert "--text-column" in said


def test_short_documents_in_parquet_stay_apart(stored):
    name = hub_file([{"text": text} for text in ("I love it", "Worst day ever", "ok then")])
    assert [opens for _, opens in stored(name, "")] == [True] * 3
