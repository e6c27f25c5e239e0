"""A stand-in for the hub's data sets. It has the made-up samples, in each set's layout there."""

import csv
import json
import re
import shutil
from urllib.parse import unquote

import pyarrow
from pyarrow import parquet

from tests.stand_in_hub import HubHandler

MAIN = "f" * 40
NLI = ["entailment", "neutral", "contradiction"]
TAGS = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC"]
SPLITS = {"train": "train", "validation": "dev", "test": "test"}
PAIR = {"sentence1": "sentence1", "sentence2": "sentence2"}
PREMISE = {"premise": "sentence1", "hypothesis": "sentence2"}
# The download's folder, the hub's columns by the download's, the label's column and the classes.
GLUE = {
    "cola": ("CoLA", {"sentence": "sentence"}, "label", ["unacceptable", "acceptable"]),
    "sst2": ("SST-2", {"sentence": "sentence"}, "label", ["negative", "positive"]),
    "mrpc": (
        "MRPC",
        {"sentence1": "#1 String", "sentence2": "#2 String"},
        "Quality",
        ["not_equivalent", "equivalent"],
    ),
    "qqp": (
        "QQP",
        {"question1": "question1", "question2": "question2"},
        "is_duplicate",
        ["not_duplicate", "duplicate"],
    ),
    "stsb": ("STS-B", PAIR, "score", None),
    "mnli": ("MNLI", PREMISE, "gold_label", NLI),
    "qnli": (
        "QNLI",
        {"question": "question", "sentence": "sentence"},
        "label",
        ["entailment", "not_entailment"],
    ),
    "rte": ("RTE", PAIR, "label", ["entailment", "not_entailment"]),
    "wnli": ("WNLI", PAIR, "label", ["not_entailment", "entailment"]),
    "ax": ("diagnostic", PREMISE, "label", NLI),
}


class Handler(HubHandler):
    """The server has a `root`, and `faults`: a status and an error code for any part of a path."""

    def do_HEAD(self):
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        route = r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        if not (parts := re.fullmatch(route, path)):
            self.send_error(404)
            return b""
        name, kind, revision, inside = parts.groups()
        folder, commit = self.server.root / name, revision if len(revision or "") == 40 else MAIN
        files = [x for x in sorted(folder.rglob("*")) if x.is_file()]
        listed = [(str(x.relative_to(folder)), x.stat().st_size) for x in files]
        if kind == "resolve":
            body = (folder / inside).read_bytes()
        elif kind == "tree":
            tree = [{"type": "file", "path": x, "size": size, "oid": MAIN} for x, size in listed]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": x} for x, _ in listed]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        faults = (fault for part, fault in self.server.faults.items() if part in path)
        status, code = next(faults, (200, "") if files else (404, "RepoNotFound"))
        body = body if status == 200 else b"{}"
        return self.answer(status, code, commit, body)


def lines(path):
    return path.read_text("utf-8").splitlines()


def table(path, names=None):
    delimiter = "," if path.suffix == ".csv" else "\t"
    return list(csv.DictReader(lines(path), names, delimiter=delimiter))


def save(stem, rows, classes=None, shards=1):
    """A class is stored as its number, and the names in the file's metadata."""
    features = {"label": {"names": classes, "_type": "ClassLabel"}} if classes else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    stem.parent.mkdir(parents=True, exist_ok=True)
    size = -(-len(rows) // shards)
    for shard in range(shards):
        part = pyarrow.Table.from_pylist(rows[shard * size :][:size], metadata=metadata)
        parquet.write_table(part, f"{stem}-{shard:05}-of-{shards:05}.parquet")


def numbered(label, classes):
    if label is None:
        return -1 if classes else -1.0
    return float(label) if not classes else classes.index(label) if label in classes else int(label)


def save_labelled(stem, rows, columns, label, classes):
    rows = [
        {ours: row[theirs] for ours, theirs in columns.items()}
        | {"label": numbered(row.get(label), classes), "idx": number}
        for number, row in enumerate(rows)
    ]
    save(stem, rows, classes)


def publish(samples, root):
    for part in (_classification, _choices, _offsets, _texts, _corpora):
        part(samples, root)


def _classification(samples, root):
    for name, (folder, *layout) in GLUE.items():
        for file in (samples / "glue" / folder).iterdir():
            split = file.stem.replace("dev", "validation").replace("diagnostic", "test")
            is_bare = name == "cola" and split != "test"
            rows = table(file, ["origin", "label", "mark", "sentence"] if is_bare else None)
            save_labelled(root / "nyu-mll/glue" / name / split, rows, *layout)
    for split, own in SPLITS.items():
        rows = map(json.loads, lines(samples / f"nli/snli_1.0/snli_1.0_{own}.jsonl"))
        save_labelled(
            root / "stanfordnlp/snli/plain_text" / split, rows, PREMISE, "gold_label", NLI
        )
        file = samples / f"nli/SciTailV1.1/tsv_format/scitail_1.0_{own}.tsv"
        save(root / "allenai/scitail/tsv_format" / split, table(file, [*PREMISE, "label"]))
        for folder in (samples / "xnli").iterdir():
            rows = [x | {"label": NLI.index(x["label"])} for x in table(folder / f"{own}.tsv")]
            save(root / "facebook/xnli" / folder.name / split, rows, NLI)


def _choices(samples, root):
    for split, own in SPLITS.items():
        rows = table(samples / f"swag/{'train' if own == 'train' else 'val'}.csv")
        rows = [x | {"label": -1 if own == "test" else int(x["label"])} for x in rows]
        kept = [{name: value for name, value in row.items() if name} for row in rows]
        save(root / "allenai/swag/regular" / split, kept, list("0123"))
        for level in ("all", "high", "middle"):
            files = sorted((samples / "race" / own / level.replace("all", "")).rglob("*.txt"))
            rows = [
                {
                    "example_id": "1",
                    "article": x["article"],
                    "answer": a,
                    "question": q,
                    "options": o,
                }
                for x in (json.loads(file.read_text()) for file in files)
                for a, q, o in zip(x["answers"], x["questions"], x["options"], strict=True)
            ]
            save(root / "ehovy/race" / level / split, rows)
    for split in ("train", "test"):
        rows = list(map(json.loads, lines(samples / f"dpr/{split}.jsonl")))
        folder = root / "community-datasets/definite_pronoun_resolution/plain_text"
        save(folder / split, rows, ["0", "1"])


def _questions(path):
    (article,) = json.loads(path.read_text())["data"]
    return [(x["context"], entry) for x in article["paragraphs"] for entry in x["qas"]]


def _offsets(samples, root):
    for split, own in (("train", "train"), ("validation", "dev")):
        for version, folder in (("1.1", "squad/plain_text"), ("2.0", "squad_v2/squad_v2")):
            rows = [
                {"id": x["id"], "title": "Animals", "context": context, "question": x["question"]}
                | {"answers": {k: [a[k] for a in x["answers"]] for k in ("text", "answer_start")}}
                for context, x in _questions(samples / f"squad/{own}-v{version}.json")
            ]
            save(root / "rajpurkar" / folder / split, rows)
        rows = []
        for subset in ("SQuAD", "TriviaQA-web"):
            for context, entry in _questions(samples / "squad/triviaqa.json"):
                text = entry["answers"][0]["text"]
                found = {"text": [text], "char_spans": [{"start": [4], "end": [3 + len(text)]}]}
                row = {"subset": subset, "context": context, "qid": entry["id"]}
                answers = {"detected_answers": found, "answers": ["an alias", text]}
                rows.append(row | {"question": entry["question"]} | answers)
        save(root / "mrqa-workshop/mrqa/plain_text" / split, rows, shards=2)
    for split, own in {"train": "train", "validation": "testa", "test": "testb"}.items():
        blocks = (samples / f"conll2003/eng.{own}").read_text().strip().split("\n\n")[1:]
        sentences = [[line.split() for line in block.splitlines()] for block in blocks]
        rows = [
            {"id": str(number), "tokens": [x[0] for x in words], "pos_tags": [21] * len(words)}
            | {"ner_tags": [TAGS.index(x[-1].replace("I-", "B-")) for x in words]}
            for number, words in enumerate(sentences)
        ]
        save(root / "lhoestq/conll2003/data" / split, rows)


def _side_by_side(prefix, suffixes, names):
    sides = (lines(prefix.with_suffix(suffix)) for suffix in suffixes)
    return [dict(zip(names, pair, strict=True)) for pair in zip(*sides, strict=True)]


def _texts(samples, root):
    for split, own, news in (
        ("train", "train", "train"),
        ("validation", "val", "newsdev2016"),
        ("test", "test", "newstest2016"),
    ):
        for name, folder, columns in (
            ("cnn_dm", "abisee/cnn_dailymail/3.0.0", ("article", "highlights")),
            ("xsum", "EdinburghNLP/xsum/data", ("document", "summary")),
        ):
            rows = _side_by_side(samples / name / own, (".source", ".target"), columns)
            save(root / folder / split, [x | {"id": "1"} for x in rows], shards=3)
        rows = _side_by_side(samples / "ro_en" / news, (".en", ".ro"), ("en", "ro"))
        save(root / "wmt/wmt16/ro-en" / split, [{"translation": row} for row in rows])
    (folder := root / "bavard/personachat_truecased").mkdir(parents=True)
    for split in ("train", "valid"):
        persona, *turns = lines(samples / f"convai2/{split}_self_original_no_cands.txt")[:3]
        said = [part for turn in turns for part in turn[2:].split("\t")]
        utterances = [{"candidates": ["No.", said[n]], "history": said[:n]} for n in (1, 3)]
        dialogue = {"personality": [persona.partition(": ")[2]], "utterances": utterances}
        (folder / f"personachat_truecased_full_{split}.json").write_text(json.dumps([dialogue] * 4))


def _corpora(samples, root):
    texts = [file.read_text() for file in sorted((samples / "corpus").iterdir())]
    for folder in (
        "wikimedia/wikipedia/20231101.en",
        "Skylion007/openwebtext/plain_text",
        "vblagoje/cc_news/plain_text",
    ):
        save(root / folder / "train", [{"title": "Animals", "text": x} for x in texts], shards=2)
    for split in SPLITS:
        books = [{"short_book_title": "A", "text": x.replace(" the ", "\nthe ")} for x in texts]
        save(root / "emozilla/pg19/data" / split, books)
        articles = [line for x in texts for line in ["", " = Animals = \n", *x.splitlines(True)]]
        save(
            root / "Salesforce/wikitext/wikitext-103-raw-v1" / split,
            [{"text": x} for x in articles],
        )
    (root / "mteb").mkdir()
    shutil.copytree(samples / "scifact", root / "mteb/scifact")
