"""Other tools' files are read as their users mean them, or refused with the cause and the flag."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import lmkit
from lmkit.data.store import DataFolder
from lmkit.io.readers.inputs import Inputs, ReadOptions
from lmkit.io.readers.lines import read_lines
from lmkit.tasks.schema import schema_of
from tests.support import sentences, write_lines

EXPORTS = Path(__file__).with_name("exports")
SETS = [["card", "fee"], ["card"], ["fee"], ["transfer", "fee"], ["transfer"]]
WORDS = ("Ada", "Obi", "lives", "in", "Lagos", ".")
TAGS = ("B-PER", "I-PER", "O", "O", "B-LOC", "O")
LONG = ["The ferry left at noon today.", "A fee was taken from my card."]


def read(task, path, answers="needed", **options):
    return list(schema_of(task).read(Inputs(ReadOptions(**options), (str(path),), answers=answers)))


def saved(rows, name="in.jsonl"):
    return write_lines(name, map(json.dumps, rows))


@pytest.fixture
def search(cli, pretrained):
    return lambda *x: list(map(json.loads, cli("search --model", pretrained("bert"), *x).lines))


@pytest.mark.parametrize("options", ["", "--corpus-column 2 --query-column 2"])
@pytest.mark.parametrize("suffix", ["tsv", "txt"])
def test_ids_and_texts_with_no_header(suffix, options, search):
    for name in ("queries", "passages"):
        Path(f"{name}.{suffix}").write_text((EXPORTS / f"{name}-without-header.tsv").read_text())
    found = search(f"--input queries.{suffix} --corpus passages.{suffix}", options)
    assert [each["id"] for each in found] == ["4107", "52", "90311"]
    texts = {hit["id"]: hit["text"] for hit in found[0]["hits"]}
    assert texts.keys() == {"d7", "d12", "d3"}
    assert texts["d12"] == "Tax returns must be filed by the end of April."


def test_blank_lines_are_never_hits_and_keep_their_places(search):
    write_lines("corpus.txt", ["", "The cat.", "  ", "", 'A dog. "'])
    found, blank = search("--corpus corpus.txt --input", write_lines("q.txt", ["a", ""]))
    assert (sorted(hit["index"] for hit in found["hits"]), blank["hits"]) == ([1, 4], [])


def test_a_query_is_not_its_own_hit_but_may_share_an_id_with_another_text(search):
    rows = [{"_id": f"d{n}", "title": "T", "text": x} for n, x in enumerate(sentences(3))]
    saved([{"_id": "d0", "text": rows[0]["text"]}, {"_id": "d1", "text": "Who?"}], "q.jsonl")
    found = search("--input q.jsonl --corpus", saved(rows))
    assert [sorted(x["id"] for x in each["hits"]) for each in found] == [
        ["d1", "d2"],
        ["d0", "d1", "d2"],
    ]


def test_trecs_markup_is_refused(cli, pretrained):
    write_lines("topics.txt", ["<top>", "<num> Number: 301", "<title> Tides", "</top>"])
    assert "TREC" in cli.fails(
        "search --corpus topics.txt --input topics.txt --model", pretrained("bert")
    )


def test_alpacas_instructions(cli):
    pairs = read("seq2seq", EXPORTS / "instructions.json")
    assert len(pairs) == 6
    assert [x.source for x in pairs[:2]] == [
        "Name the capital of the country. Kenya",
        "Give a word for very large.",
    ]
    columns = "--source-column input --source-column instruction --tokenizer-type byte-bpe"
    cli("preprocess --train", EXPORTS / "instructions.json", columns)
    data = DataFolder(Path("data-bin"))
    assert data.tokenizer.decode(data.open("train")["source"][0]).startswith("Kenya Name the")
    assert data.text_columns == ["input", "instruction"]


@pytest.mark.parametrize(
    ("task", "row", "column", "flag"),
    [
        ("seq2seq", {"question": "Who?", "context": "Ada.", "answer": "Ada"}, "context", "source"),
        ("seq2seq", {"system": "Rhyme.", "prompt": "Hi", "completion": "Bye"}, "system", "source"),
        ("classification", {"query": "Who?", "text": "Ada.", "label": 1}, "query", "text"),
        ("classification", {"text": "Good.", "aspect": "food", "label": 1}, "aspect", "text"),
        ("classification", {"text": "Good.", "evidence": LONG, "label": 1}, "evidence", "text"),
        ("classification", {"text": "Good.", "sentiment": "a", "topic": "b"}, "topic", "label"),
        ("embedding", {"query": "a", "positive": "b", "negative_1": "c"}, "negative_1", "text"),
        ("multiple-choice", {"goal": LONG[0], "choices": ["a", "b"], "label": 0}, "goal", "text"),
    ],
)
def test_a_column_that_could_change_the_meaning_is_asked_about(task, row, column, flag, cli):
    message = cli.fails("preprocess --task", task, "--train", saved([row]))
    assert repr(column) in message
    assert f"--{flag}-column" in message


def test_ids_dates_and_notes_raise_no_question_and_a_flag_settles_one():
    aside = {"id": 3, "created_at": "2024-05-01T10:00:00Z", "source": "web form", "notes": LONG[0]}
    assert read("classification", saved([{"text": "a", "label": "x"} | aside]))[0].texts == ("a",)
    rows = saved([{"text": "a", "context": "b", "label": "x"}])
    assert read("classification", rows, text_column=("text",))[0].texts == ("a",)


@pytest.mark.parametrize("tool", ["label-studio", "numpy"])
def test_several_labels_in_a_cell(tool, cli):
    path = EXPORTS / f"labels-from-{tool}.csv"
    assert [json.loads(each.label) for each in read("multi-label", path)] == SETS
    assert "--task multi-label" in cli.fails("preprocess --task classification --train", path)
    said = cli("preprocess --task multi-label --train", path).err
    assert "3 labels: fee (3), card (2), transfer (2)" in said


@pytest.mark.parametrize("task", ["multi-label", "classification"])
def test_doccanos_separator_is_asked_about(task, cli):
    path = EXPORTS / "labels-from-doccano.csv"
    assert "--label-separator '#'" in cli.fails("preprocess --task", task, "--train", path)
    assert [json.loads(x.label) for x in read("multi-label", path, label_separator="#")] == SETS
    assert "card#fee" in read(task, path, label_separator="none")[0].label


@pytest.mark.parametrize(
    "spell",
    [
        str,
        tuple,
        set,
        np.array,
        json.dumps,
        lambda x: list(np.array(x)),
        lambda x: f"[{', '.join(x)}]",
    ],
)
def test_lists_as_a_data_frame_saves_them(spell):
    pd.DataFrame({"text": "a", "labels": [str(spell(each)) for each in SETS]}).to_csv("in.csv")
    assert [set(json.loads(x.label)) for x in read("multi-label", "in.csv")] == list(map(set, SETS))


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": 1, "label": ["yes"], "Comments": []}, {"id": 2, "label": ["no"], "Comments": []}],
        [{"cats": {"yes": 1.0, "no": 0.0}}, {"cats": {"yes": False, "no": True}}],
        [
            {"accept": [x], "answer": y}
            for x, y in (("yes", "accept"), ("yes", "ignore"), ("no", "accept"))
        ],
        [
            {"annotation_id": 1, "sentiment": "yes"},
            {"annotation_id": 2},
            {"annotation_id": 3, "sentiment": "no"},
        ],
    ],
    ids=["doccano", "spacy", "prodigy", "label-studio"],
)
def test_one_label_as_labelling_tools_export_it(rows):
    found = read("classification", saved({"text": "a"} | row for row in rows))
    assert [each.label for each in found] == ["yes", "no"]


@pytest.mark.parametrize(
    ("task", "row", "cause"),
    [
        (
            "classification",
            {"text": "a", "label": "x", "answer": "reject"},
            "--label-column answer",
        ),
        ("classification", {"text": "Ada", "label": "[[0, 3, 'PER']]"}, "spans"),
        ("classification", {"id": 1, "data": {"text": "a"}, "annotations": []}, "JSON-MIN"),
        ("multi-label", {"text": "a", "labels": [0, 1, 0]}, "list their names"),
        ("tagging", {"text": "Ada", "ents": [{"start": 0, "end": 3}]}, "and one label"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(task, row, cause, cli):
    assert cause in cli.fails("preprocess --task", task, "--train", saved([row]))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [None, 2])
def test_each_layout_of_a_data_frames_json(orient, indent):
    pd.DataFrame({"text": LONG, "label": ["a", "b"]}).to_json(
        "in.json", orient=orient, indent=indent
    )
    assert [(x.texts[0], x.label) for x in read("classification", "in.json")] == list(
        zip(LONG, "ab", strict=True)
    )


def test_answers_as_datasets_saves_them_in_a_csv():
    answers = {"text": np.array(["noon"], object), "answer_start": np.array([18], np.int32)}
    pd.DataFrame([{"question": "When?", "context": LONG[0], "answers": answers}]).to_csv("in.csv")
    assert read("span-qa", "in.csv")[0].answers == (("noon", 18),)


@pytest.mark.parametrize("name", ["tags-from-numpy.csv", "numbered-rows.iob2", "numbered-rows.tsv"])
def test_words_and_tags(name):
    first, _, last = read("tagging", EXPORTS / name)
    assert (first.words, first.tags, last.tags[3]) == (WORDS, TAGS, "B-LOC")
    assert read("tagging", EXPORTS / name, "ignored")[0].words == WORDS


PAIRS = list(zip(WORDS, TAGS, strict=True))
FORMS = {
    "germeval.tsv": [
        "#\thttp://a.example\t[2009]",
        *(f"{n}\t{w}\t{t}\t{'B-LOC' if n == 1 else 'O'}" for n, (w, t) in enumerate(PAIRS, 1)),
    ],
    "multiconer.conll": ["# id 5239\tdomain=en", *(f"{w} _ _ {t}" for w, t in PAIRS)],
    "label-studio.conll": ["-DOCSTART- -X- O", *(f"{w} -X- _ {t}" for w, t in PAIRS)],
    "named.tsv": ["id\ttoken\tner\tpos", *(f"s1\t{w}\t{t}\tNN" for w, t in PAIRS)],
    "spacy.iob": [" ".join(f"{w}|NN|{t}" for w, t in PAIRS)],
    "frame.tsv": ["tokens\tner_tags", f"{list(WORDS)}\t{np.array(TAGS)}"],
    "rows.csv": [
        "Sentence #,Word,Tag",
        *(f"{'Sentence: 1' * (w == 'Ada')},{w},{t}" for w, t in PAIRS),
    ],
}


@pytest.mark.parametrize("name", FORMS)
def test_other_forms_of_words_and_tags(name):
    (found,) = read("tagging", write_lines(name, FORMS[name]))
    assert (found.words, found.tags) == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("name", "lines", "remedy"),
    [
        ("a.conll", [f"{w} {t} 0.9" for w, t in PAIRS], "--label-column"),
        ("a.csv", ["word,tag", *map(",".join, PAIRS)], "sentence_id"),
    ],
)
def test_tags_that_are_in_doubt_are_asked_about(name, lines, remedy, cli):
    assert remedy in cli.fails("preprocess --task tagging --train", write_lines(name, lines))


def test_a_third_text_is_a_negative_among_those_of_the_batch(cli, pretrained):
    path = EXPORTS / "query-document-negative.csv"
    assert read("embedding", path)[0].texts[2] == "Tide is a brand of soap."
    cli("finetune --task embedding --max-update 1 --train", path, "--model", pretrained("bert"))
    assert (
        json.loads(Path("checkpoints/run.json").read_text())["identity"]["criterion"] == "in-batch"
    )


def test_a_run_that_the_second_release_began_with_triplets_goes_on_with_them(cli, pretrained):
    run = "finetune --task embedding --train", EXPORTS / "query-document-negative.csv"
    cli(*run, "--max-update 1 --criterion triplet --model", pretrained("bert"))
    state = Path("checkpoints/checkpoint_last/training.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"edition": 2}))
    assert "resuming" in cli(*run, "--max-update 2 --model", pretrained("bert")).err


@pytest.mark.parametrize("encoding", ["utf-8", "auto"])
def test_a_file_that_is_cut_inside_its_last_character_loses_only_that(encoding):
    Path("cut.txt").write_bytes("Grüße\n今天下雨".encode()[:-1])
    assert list(read_lines(Path("cut.txt"), encoding)) == ["Grüße", "今天下"]


def test_an_output_that_is_cut_inside_its_last_character_loses_only_that(cli):
    write_lines("corpus.txt", [f"{text} {n:x}" for n, text in enumerate(sentences(3000))])
    cli("preprocess --train corpus.txt --vocab-size 1000")
    tokenizer = DataFolder(Path("data-bin")).tokenizer
    (ids,) = tokenizer.encode(["The cat 今天下雨"])
    assert [tokenizer.decode(ids[:-cut]) for cut in (1, 2)] == ["The cat 今天下\ufffd"] * 2


def test_a_text_may_start_like_an_archive():
    assert list(read_lines(Path(write_lines("in.txt", ["BZh9 is a gene."])))) == ["BZh9 is a gene."]


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("cp1250", "Aceasta este o ţară frumoasă şi oamenii sunt buni. În oraş plouă."),
        ("cp1250", "Zażółć gęślą jaźń, powiedział wczoraj mój przyjaciel."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy celý večer."),
        ("cp1254", "Bugün hava çok güzel, ağaçların altında oturup şarkı söyledik."),
        ("cp1252", "Voilà une très belle journée, où l'on a mangé près de la forêt."),
        ("cp1252", "A situação não é fácil, são 20 m³ e o 1º andar."),
    ],
)
def test_a_code_page_is_guessed_by_its_languages_letters(page, text):
    Path("in.txt").write_bytes(text.encode(page))
    assert list(read_lines(Path("in.txt"), "auto")) == [text]


@pytest.mark.parametrize("blank", [True, False])
def test_a_late_empty_row_gives_every_result_its_line(blank, cli, classifier):
    write_lines("in.csv", ["text", *["cat"] * 1030, *[""] * blank, "dog"])
    rows = list(
        csv.DictReader(cli("predict --input in.csv --format csv --model", classifier).lines)
    )
    assert [rows[0].get("line"), rows[-1].get("line")] == (["2", "1033"] if blank else [None] * 2)


def test_a_header_of_blank_cells(cli, classifier):
    write_lines("in.csv", ["text" + "," * 2000, "The cat." + "," * 2000])
    (line,) = cli("predict --input in.csv --keep-column all --model", classifier).lines
    assert json.loads(line)["text"] == "The cat."


@pytest.mark.parametrize("place", ["ALL3000", "XFD1048576", "XFD1"])
def test_a_stray_cell_far_out_in_a_sheet(place):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["a b", 1], ["c", 2.0]):
        book.active.append(row)
    book.active[place] = "x"
    book.save("in.xlsx")
    assert [(*x.texts, x.label) for x in read("classification", "in.xlsx")] == [
        ("a b", "1"),
        ("c", "2"),
    ]


@pytest.mark.parametrize(
    ("metric", "lines"), [("rouge", LONG), ("accuracy", "ab"), ("pearson", "12")]
)
def test_blank_lines_at_the_end_of_a_file_are_not_records(metric, lines):
    clean, ragged = write_lines("a.txt", lines), write_lines("b.txt", [*lines, "", " "])
    scores = [
        lmkit.score(metric=metric, sys=x, ref=y)
        for x, y in ((clean, clean), (clean, ragged), (ragged, clean))
    ]
    assert scores[1:] == scores[:1] * 2


def test_blank_lines_at_the_end_of_one_parallel_file(cli):
    write_lines("a.s", LONG), write_lines("a.t", [*LONG, "", ""])
    assert "train: 2 pairs" in cli("preprocess --trainpref a -s s -t t").err


@pytest.mark.parametrize(
    "lines",
    [
        [f"{tag}\t{word}" for word, tag in zip(WORDS, TAGS, strict=True)],
        [" ".join(map("/".join, zip(WORDS, TAGS, strict=True)))],
        [f'"{n + 1}"\t"{WORDS[n]}"\t"{TAGS[n]}"' for n in range(6)],
    ],
    ids=["tags first", "slashes", "quoted"],
)
def test_tags_before_their_words_after_a_slash_or_in_quotes(lines):
    (record,) = read("tagging", write_lines("in.txt", lines))
    assert (record.words, record.tags) == (WORDS, TAGS)


def test_a_sentences_tags_on_each_line_are_scored_and_not_trained_on(cli):
    write_lines("ref.txt", ["B-PER I-PER O B-LOC", "O B-ORG O B-LOC"])
    write_lines("sys.txt", ["O O O B-LOC", "B-PER O O B-LOC"])
    assert lmkit.score(sys="sys.txt", ref="ref.txt")["f1"] == pytest.approx(400 / 7)
    assert "no words" in cli.fails("preprocess --task tagging --train ref.txt")


def test_tags_of_other_sentences_are_not_scored(cli):
    write_lines("ref.txt", ["Ada B-PER", "saw O", ". O"])
    write_lines("sys.txt", ["Obi B-PER", "ate O", ". O"])
    assert "sentence 1 differs" in cli.fails("score --sys sys.txt --ref ref.txt")


def test_what_a_data_frame_writes_for_nothing_is_no_label():
    frame = pd.DataFrame({"text": LONG, "label": [1, None]})
    for _ in range(2):
        frame.to_csv("in.csv", na_rep="NaN", mode="a")
    assert [x.label for x in read("classification", "in.csv")] == ["1", "1"]
    frame.assign(label=[{"fee"}, set()]).to_csv("sets.csv")
    assert [json.loads(x.label) for x in read("multi-label", "sets.csv")] == [["fee"], []]


def test_long_dates_and_authors_raise_no_question():
    row = {"text": LONG[0], "label": "a", "created_at": "Mon Jan 01 00:00:00 +0000 2024"}
    assert len(read("classification", saved([row | {"authors": "A. B, C. D and E. F"}]))) == 1


def test_instructions_with_no_input_or_with_the_whole_prompt_written_out():
    rows = [{"instruction": LONG[0], "output": "a"}, {"instruction": "Say", "input": "b"}]
    rows[1]["output"] = LONG[1]
    rows = [row | {"text": f"Below is a task. {' '.join(row.values())}"} for row in rows]
    assert [x.source for x in read("seq2seq", saved(rows))] == [LONG[0], "Say b"]


def test_documents_in_lists():
    (record,) = read("embedding", saved([{"query": "a", "pos": ["b"], "neg": ["c"]}]))
    assert record.texts == ("a", "b", "c")
    several = read("embedding", saved([{"query": "a", "pos": ["b"], "neg": ["c", "d"]}]))
    assert [each.texts for each in several] == [("a", "b", "c"), ("a", "b", "d")]


def test_ms_marcos_run_goes_by_its_ranks():
    write_lines("run.tsv", ["q1\td7\t10", "q1\td3\t2", "q1\td5\t1"])
    write_lines("qrels.txt", ["q1 0 d3 1"])
    assert lmkit.score(metric="retrieval", sys="run.tsv", ref="qrels.txt")["mrr@10"] == 50


def test_ids_and_texts_with_a_tab_at_each_lines_end(search):
    write_lines("in.tsv", [f"d{n}\t{text}\t" for n, text in enumerate(LONG)])
    (found,) = search("--corpus in.tsv --top-k 1 --input", write_lines("q.txt", LONG[1:]))
    assert found["hits"][0]["id"] == "d1"


def test_perplexity_takes_both_sides_from_one_table(pretrained):
    table = saved([{"article": LONG[0], "highlights": LONG[1]}])
    source, target = write_lines("a.txt", LONG[:1]), write_lines("b.txt", LONG[1:])
    scores = [
        lmkit.score(model=pretrained("bart"), input=x, ref=y)
        for x, y in ((table, table), (source, target))
    ]
    assert scores[0] == scores[1]
