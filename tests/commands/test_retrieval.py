"""`lmkit search`, its index, and `lmkit score --metric retrieval`."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
import torch
from scipy.spatial.distance import cdist
from sentence_transformers import CrossEncoder, SentenceTransformer, util

import lmkit
from lmkit.pipeline import nearest
from tests.support import sentences, snapshot, write_lines

DOCUMENTS, QUERIES = list(dict.fromkeys(sentences(30))), ["Which owl is at the river?", "a red fox"]


@pytest.fixture
def search(cli):
    write_lines("corpus.txt", DOCUMENTS)
    write_lines("queries.txt", QUERIES)
    return lambda *options: cli("search --input queries.txt", *options)


def ranked(hits, key):
    return [(hit[key], pytest.approx(float(hit["score"]), abs=1e-4)) for hit in hits]


@pytest.mark.hub
def test_hits_are_those_of_sentence_transformers_with_the_models_prompts(hub, search):
    peer = SentenceTransformer(hub("sentence-transformers/all-MiniLM-L6-v2"))
    peer.prompts = {"query": "question: ", "document": "passage: "}
    peer.save("model")
    expected = util.semantic_search(
        peer.encode_query(QUERIES), peer.encode_document(DOCUMENTS), top_k=6
    )
    found = [
        json.loads(x)["hits"] for x in search("--model model --corpus corpus.txt --top-k 6").lines
    ]
    assert [[(x["index"], x["score"]) for x in hits] for hits in found] == [
        ranked(hits, "corpus_id") for hits in expected
    ]

    name = hub("cross-encoder/ms-marco-MiniLM-L6-v2")
    lines = search(
        "--model model --corpus corpus.txt --top-k 3 --rerank-depth 6 --rerank-model", name
    ).lines
    for query, hits, line in zip(QUERIES, found, lines, strict=True):
        theirs = CrossEncoder(name).rank(
            query, [x["text"] for x in hits], top_k=3, return_documents=True
        )
        assert [(x["text"], x["score"]) for x in json.loads(line)["hits"]] == ranked(theirs, "text")


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_blocks_give_the_exact_answer(similarity, monkeypatch):
    monkeypatch.setattr(nearest, "_NUMBERS_AT_ONCE", 70)
    queries, stored = np.split(np.random.default_rng(0).standard_normal((108, 7), np.float32), [5])
    distance = {"euclidean": "euclidean", "manhattan": "cityblock"}.get(similarity)
    every = -cdist(queries, stored, distance) if distance else queries @ stored.T
    for count in (1, 12, 200):
        scores, rows = nearest.nearest(queries, stored, count, similarity, torch.device("cpu"))
        assert rows.tolist() == np.argsort(-every)[:, :count].tolist()
        np.testing.assert_allclose(scores, np.take_along_axis(every, rows, 1), atol=1e-5)


def test_an_index_is_used_only_while_it_matches(search, cli, classifier, pretrained):
    model = "--index kept --model", classifier
    first, files = search("--corpus corpus.txt", *model), snapshot("kept")
    made = Path("kept").stat().st_ino
    assert search(*model).out == search("--corpus corpus.txt", *model).out == first.out
    assert (snapshot("kept"), Path("kept").stat().st_ino) == (files, made)

    for other in (
        ["--index kept --model", pretrained("bert")],
        [*model, "--pooling max"],
        [*model, "--document-prompt a"],
    ):
        assert "another model" in cli.fails("search --input queries.txt", *other)
    write_lines("corpus.txt", DOCUMENTS[:2])
    again = search("--corpus corpus.txt", *model)
    assert "embedded 0 passages, and kept 2" in again.err
    assert len(json.loads(again.lines[0])["hits"]) == 2

    Path("kept/vectors.f32").write_bytes(bytes(8))
    assert "damaged" in cli.fails("search --input queries.txt", *model)
    shutil.rmtree("kept")
    Path("kept").mkdir()
    write_lines("kept/notes.txt", ["mine"])
    assert "is no index" in cli.fails("search --input queries.txt --corpus corpus.txt", *model)
    assert Path("kept/notes.txt").exists()


def test_beirs_files_from_search_to_score(cli, classifier):
    rows = [{"_id": f"d{n}", "title": "The", "text": x[4:]} for n, x in enumerate(DOCUMENTS)]
    write_lines("corpus.jsonl", map(json.dumps, rows))
    write_lines("queries.jsonl", [json.dumps({"_id": "q", "text": DOCUMENTS[4], "note": 1})])
    write_lines("qrels.tsv", ["query-id\tcorpus-id\tscore", "q\td4\t1"])
    cli(
        "search --corpus corpus.jsonl --input queries.jsonl",
        "--keep-column note --output out.jsonl --model",
        classifier,
    )
    found = json.loads(Path("out.jsonl").read_text())
    assert found["hits"][0] == {
        "index": 4,
        "id": "d4",
        "text": DOCUMENTS[4],
        "score": pytest.approx(1),
        "start": 0,
        "end": len(DOCUMENTS[4]),
    }
    assert found["note"] == 1
    assert lmkit.score(sys="out.jsonl", ref="qrels.tsv")["ndcg@10"] == 100
    write_lines("qrels.csv", ["My judgements", "Score,note,Corpus ID,query_id", "1.0,,d4,q"])
    assert lmkit.score(sys="out.jsonl", ref="qrels.csv")["ndcg@10"] == 100
    write_lines("qrels.tsv", ["query-id\tcorpus-id\tscore", "q\td1\tn/a", "q\td4\t1"])
    assert "line 2" in cli.fails("score --sys out.jsonl --ref qrels.tsv")


def test_scores_are_those_of_trec_eval():
    rng = random.Random(0)
    runs = [rng.sample(range(150), 120) for _ in range(40)]
    grades = {
        str(n): {str(x): rng.randrange(3) for x in rng.sample(range(150), rng.randint(1, 25))}
        for n in range(40)
    }
    write_lines("run.jsonl", [json.dumps({"hits": [{"index": x} for x in run]}) for run in runs])
    write_lines("qrels", [f"{q} 0 {x} {grade}" for q in grades for x, grade in grades[q].items()])

    def theirs(measure, depth):
        run = {
            str(n): {str(x): -float(rank) for rank, x in enumerate(each[:depth])}
            for n, each in enumerate(runs)
        }
        found = pytrec_eval.RelevanceEvaluator(grades, {measure}).evaluate(run)
        return 100 * np.mean([each[measure] for each in found.values()])

    expected = {
        "ndcg@10": theirs("ndcg_cut_10", 120),
        "mrr@10": theirs("recip_rank", 10),
        "recall@100": theirs("recall_100", 120),
    }
    assert lmkit.score(sys="run.jsonl", ref="qrels") == pytest.approx(expected)


def test_ten_hits_are_not_passed_off_as_a_recall_at_100():
    write_lines("run.jsonl", [json.dumps({"hits": [{"id": n} for n in range(10)]})])
    scores = lmkit.score(sys="run.jsonl", ref=write_lines("qrels", ["0 0 3 1", "0 0 50 1"]))
    assert list(scores) == ["ndcg@10", "mrr@10", "recall@10"]
    assert scores["recall@10"] == 50


def test_a_document_that_is_found_twice_counts_once():
    """As when several passages have their document's id."""
    write_lines("run.jsonl", [json.dumps({"hits": [{"id": x} for x in "aab"]})])
    write_lines("qrels", ["0 0 a 1", "0 0 b 1"])
    assert lmkit.score(sys="run.jsonl", ref="qrels") == pytest.approx(
        dict.fromkeys(("ndcg@10", "mrr@10", "recall@100"), 100)
    )


def test_an_index_whose_documents_were_cut_is_refused(search, cli, pretrained):
    model = ("--index index --model", pretrained("bert"))
    search("--corpus corpus.txt", *model)
    (documents := Path("index/documents.jsonl")).write_bytes(documents.read_bytes()[:-9])
    assert "is damaged" in cli.fails("search --input queries.txt", *model)
