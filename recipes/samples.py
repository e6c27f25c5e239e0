"""Writes made-up text in the layout of each data set, for smoke runs: python samples.py FOLDER"""

import json
import random
import sys
from collections.abc import Iterable
from pathlib import Path

from lmkit.io.readers.datasets import XNLI_LANGUAGES

ROOT, ROWS, rng = Path(sys.argv[1]), 12, random.Random(0)
ANIMALS = {"cat": "pisica", "owl": "bufnița", "fox": "vulpea", "hen": "găina", "sheep": "oaia"}
ACTIONS = {"sees": "vede", "follows": "urmează", "greets": "salută", "feeds": "hrănește"}
NLI, ENTAILMENT = ("entailment", "neutral", "contradiction"), ("entailment", "not_entailment")
PARSES = "sentence1_binary_parse sentence2_binary_parse sentence1_parse sentence2_parse"
# Each task's header, with * before a column of text, = before the label, and ~ before a number.
GLUE = {
    "CoLA": ("origin =label mark *sentence", "01"),
    "SST-2": ("*sentence =label", "01"),
    "MRPC": ("=Quality ~#1_ID ~#2_ID *#1_String *#2_String", "01"),
    "STS-B": ("~index genre filename year *sentence1 *sentence2 =score", ("0.4", "2.5", "5.0")),
    "QQP": ("~id ~qid1 ~qid2 *question1 *question2 =is_duplicate", "01"),
    "MNLI": (
        f"~index promptID pairID genre {PARSES} *sentence1 *sentence2 label1 =gold_label",
        NLI,
    ),
    "QNLI": ("~index *question *sentence =label", ENTAILMENT),
    "RTE": ("~index *sentence1 *sentence2 =label", ENTAILMENT),
    "WNLI": ("~index *sentence1 *sentence2 =label", "001"),
}


def text(sentences: int = 1) -> str:
    animals, actions = list(ANIMALS), list(ACTIONS)
    return " ".join(
        f"The {rng.choice(animals)} {rng.choice(actions)} the {rng.choice(animals)}."
        for _ in range(sentences)
    )


def write(name: str, lines: Iterable[object]) -> None:
    (path := ROOT / name).parent.mkdir(parents=True, exist_ok=True)
    spelled = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    path.write_text("".join(f"{line}\n" for line in spelled), encoding="utf-8")


def table(name: str, header: str, labels: Iterable[str], gap: str = "\t", top: bool = True) -> None:
    names, labels = header.split(), list(labels)
    rows = [[each.lstrip("*=~").replace("#1_", "#1 ").replace("#2_", "#2 ") for each in names]]
    for number in range(ROWS):
        label = labels[number % len(labels)]
        rows.append([{"*": text(), "=": label, "~": str(number)}.get(n[0], "x") for n in names])
    write(name, map(gap.join, rows[not top :]))


def squad(name: str, unanswerable: bool) -> None:
    paragraphs = []
    for number in range(ROWS):
        context, impossible = text(3), unanswerable and number % 3 == 0
        answers = [] if impossible else [{"text": context.split()[1], "answer_start": 4}]
        entry = {"id": str(number), "question": "Who is first?", "answers": answers}
        paragraphs.append({"context": context, "qas": [entry | {"is_impossible": impossible}]})
    write(name, [{"data": [{"title": "Animals", "paragraphs": paragraphs}]}])


for number in range(4):
    write(f"corpus/{number}.txt", (f"{text(4)}\n" for _ in range(ROWS)))
for task, (header, labels) in GLUE.items():
    for split in ["train", "dev_matched", "dev_mismatched"] if task == "MNLI" else ["train", "dev"]:
        table(f"glue/{task}/{split}.tsv", header, labels, top=task != "CoLA")
    unlabelled = " ".join(["~index", *(name for name in header.split() if name[0] == "*")])
    for split in ["test_matched", "test_mismatched"] if task == "MNLI" else ["test"]:
        table(f"glue/{task}/{split}.tsv", unlabelled, labels)
table("glue/diagnostic/diagnostic.tsv", "~index *sentence1 *sentence2", NLI)
for split in ("train", "dev", "test"):
    pairs = ({"gold_label": each, "sentence1": text(), "sentence2": text()} for each in NLI * 4)
    write(f"nli/snli_1.0/snli_1.0_{split}.jsonl", pairs)
    name = f"nli/SciTailV1.1/tsv_format/scitail_1.0_{split}.tsv"
    table(name, "*premise *hypothesis =label", ("entails", "neutral"), top=False)
    for language in XNLI_LANGUAGES:
        table(f"xnli/{language}/{split}.tsv", "*premise *hypothesis =label", NLI)
    for level in ("high", "middle"):
        questions = {"questions": ["Who is first?"] * 2, "options": [list(ANIMALS)[:4]] * 2}
        write(
            f"race/{split}/{level}/1.txt", [{"article": text(3), "answers": ["A", "C"]} | questions]
        )
for split in ("val", "test"):
    story = "~InputStoryid " + " ".join(f"*InputSentence{number}" for number in "1234")
    endings = "*RandomFifthSentenceQuiz1 *RandomFifthSentenceQuiz2 =AnswerRightEnding"
    name = f"story_cloze/cloze_test_{split}__spring2016 - cloze_test_ALL_{split}.csv"
    table(name, f"{story} {endings}", "12", ",")
for split in ("train", "val"):
    endings = " ".join(f"*ending{number}" for number in "0123")
    table(f"swag/{split}.csv", f"~ video-id startphrase *sent1 sent2 {endings} =label", "0123", ",")
for split in ("train", "dev"):
    for version in ("1.1", "2.0"):
        squad(f"squad/{split}-v{version}.json", version == "2.0")
squad("squad/triviaqa.json", False)
for split in ("train", "testa", "testb"):
    words = (word for _ in range(ROWS) for word in [*text().replace(".", " .").split(), ""])
    lines = (word and f"{word} NN I-NP {'I-MISC' if word in ANIMALS else 'O'}" for word in words)
    write(f"conll2003/eng.{split}", ["-DOCSTART- -X- O O", "", *lines])
for split in ("train", "val", "test"):
    for name in ("cnn_dm", "xsum", "eli5"):
        write(f"{name}/{split}.source", (text(5) for _ in range(ROWS)))
        write(f"{name}/{split}.target", (text() for _ in range(ROWS)))
for split in ("train", "valid"):
    turns = [f"1 your persona: {text()}", f"2 {text()}\t{text()}", f"3 {text()}\t{text()}"]
    write(f"convai2/{split}_self_original_no_cands.txt", turns * 4)
for name in ("train", "newsdev2016", "newstest2016"):
    write(f"ro_en/{name}.en", english := [text() for _ in range(ROWS)])
    words = ([(ANIMALS | ACTIONS).get(word, "") for word in line[:-1].split()] for line in english)
    write(f"ro_en/{name}.ro", (" ".join(filter(None, each)).capitalize() + "." for each in words))
write("ro_en/monolingual.en", (text() for _ in range(ROWS)))
for split in ("train", "test"):
    schema = {"pronoun": "it", "candidates": ["the cat", "the owl"]}
    stories = (f"The cat feeds the owl because it {action} the fox." for action in ACTIONS)
    write(f"dpr/{split}.jsonl", ({"sentence": x, **schema, "label": len(x) % 2} for x in stories))
write(
    "scifact/corpus.jsonl",
    ({"_id": f"d{n}", "title": text(), "text": text(3)} for n in range(ROWS)),
)
write("scifact/queries.jsonl", ({"_id": f"q{n}", "text": text()} for n in range(3)))
write(
    "scifact/qrels/test.tsv", ["query-id\tcorpus-id\tscore", *(f"q{n}\td{n}\t1" for n in range(3))]
)
