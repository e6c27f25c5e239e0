"""A folder is an input, and each of its files a document."""

import json
import shutil
from pathlib import Path

import pytest

import lmkit
from lmkit.pipeline.retrieval import Embedder
from tests.release.runs import FOLDER
from tests.support import sentences, write_lines

DOCUMENTS = {
    "a.txt": "The cat.\n\nThe red dog.",
    "empty.txt": "",
    "inner/b.md": "  The owl, the fox.\n" + " ".join(sentences(40)),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path):
    for name, text in (DOCUMENTS | {".hidden": "x"}).items():
        (path := tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n" * bool(text))


def records(result):
    return list(map(json.loads, result.lines))


def test_each_file_gets_one_prediction_under_its_path(cli, classifier):
    found = records(cli("predict --input docs --keep-column all --model", classifier))
    expected = lmkit.load(classifier).predict(list(DOCUMENTS.values()))
    assert [(x["id"], x["text"]) for x in found] == list(DOCUMENTS.items())
    assert [x["scores"] for x in found] == [pytest.approx(x["scores"], abs=1e-5) for x in expected]
    assert cli("predict --input docs --format csv --model", classifier).lines[0].startswith("id,")
    assert len(cli("predict --input docs --input-format lines --model", classifier).lines) == 5
    tagged = records(cli("predict --input docs --model", FOLDER / "models/tagger"))
    assert [x["id"] for x in tagged] == list(DOCUMENTS)


def test_a_folder_of_tables_is_still_read_by_rows(cli, classifier):
    Path("shards").mkdir()
    write_lines("shards/0.csv", ["text", "The cat.", "The dog."])
    write_lines("shards/part-1", ['{"text": "The owl."}', '{"text": "The fox."}'])
    found = records(cli("predict --input shards --model", classifier))
    assert [x.keys() for x in found] == [{"label", "scores"}] * 4


def test_each_file_gets_one_generated_text(cli, pretrained):
    found = records(cli("generate --input docs --max-len 5 --model", pretrained("bart")))
    sources = [" ".join(text.split()) for text in DOCUMENTS.values()]
    expected = lmkit.load(pretrained("bart")).generate(sources, max_len=5)
    assert [(x["id"], x["text"]) for x in found] == list(zip(DOCUMENTS, expected, strict=True))


def test_subfolders_are_classes(cli, pretrained):
    for number, text in enumerate(sentences(24)):
        (path := Path("train", ["neg", "pos/2020"][number % 2])).mkdir(parents=True, exist_ok=True)
        write_lines(path / f"{number}.txt", [["yak yak", "bee bee"][number % 2], "", text[:9]])
    write_lines("train/README", ["These are reviews."])
    command = "finetune --train train --max-update 40 --lr 3e-3 --model", pretrained("bert")
    assert "README is in no class's subfolder" in cli(*command).err
    cli("predict --input train --output found.jsonl")
    assert json.loads(cli("score --json --sys found.jsonl --ref train").out)["accuracy"] == 100
    Path("train/pos").rename("train/plus")
    assert "different run" in cli.fails(*command)


def test_an_index_embeds_only_what_is_new_and_forgets_what_is_gone(cli, pretrained, monkeypatch):
    embedded, vectors = [], Embedder.vectors

    def noting(embedder, texts, side):
        embedded.extend(texts * (side == "document"))
        return vectors(embedder, texts, side)

    def hits(index):
        embedded.clear()
        command = f"search --corpus docs --input q.txt --index {index} --model", pretrained("bert")
        (found,) = records(cli(*command))
        return found["hits"]

    monkeypatch.setattr(Embedder, "vectors", noting)
    write_lines("q.txt", ["The cat."])
    assert {x["id"] for x in hits("index")} == {"a.txt", "inner/b.md"}
    assert len(embedded) > 5
    Path("docs/a.txt").unlink()
    shutil.move("docs/inner/b.md", "docs/moved.md")
    write_lines("docs/new.txt", ["The hen."])
    updated = hits("index")
    assert embedded == ["The hen."]
    assert {x["id"] for x in updated} == {"moved.md", "new.txt"}
    assert updated == [x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in hits("fresh")]
    for hit in updated:
        assert Path("docs", hit["id"]).read_text()[hit["start"] : hit["end"]] == hit["text"]


@pytest.mark.hub
def test_search_finds_a_fact_on_a_last_page(hub, cli):
    fact = "The spare key to the boiler room is kept under the blue vase."
    for number in range(4):
        write_lines(f"docs/{number}.txt", [*sentences(120, number), *[fact] * (number == 2)])
    write_lines("rows.txt", [" ".join(Path(f"docs/{n}.txt").read_text().split()) for n in range(4)])
    write_lines("q.txt", ["Where is the key to the boiler room?"])
    command = "search --input q.txt --model", hub("sentence-transformers/all-MiniLM-L6-v2")
    ((best, *others),) = (x["hits"] for x in records(cli(*command, "--corpus docs")))
    assert (best["id"], best["text"].endswith(fact), len(others)) == ("2.txt", True, 5)
    ((row, *_),) = (x["hits"] for x in records(cli(*command, "--corpus rows.txt")))
    assert (row["index"], row["start"] > 0) == (2, True)
    assert row["text"][row["start"] : row["end"]].endswith(fact)
    ((cut, *_),) = (x["hits"] for x in records(cli(*command, "--corpus docs --long-texts cut")))
    assert cut["score"] < best["score"]
