"""Mined negatives, cross-encoders, and in-batch negatives from the whole update."""

import json
from pathlib import Path

import pytest
import torch

import lmkit
from lmkit.training.train_step import TrainStep
from tests.peers import random_peer
from tests.support import assert_same_weights, logged, write_lines

ONE_STEP = {"max_update": 1, "dropout": 0, "log_interval": 1}
LISTS = [
    {"query": "w5", "positive": "w5 w20", "negatives": ["w6 w21", "w7"]},
    {"query": "w8 w9", "positive": "w8", "negatives": ["w10 w11"]},
]


def published_reranker():
    return random_peer("bert", Path("model"), "BertForSequenceClassification", num_labels=1)


def logit(peer, query, document):
    first, second = ([int(word[1:]) for word in text.split()] for text in (query, document))
    segments = [0] * (len(first) + 2) + [1] * (len(second) + 1)
    ids = torch.tensor([[0, *first, 2, *second, 2]])
    return peer(ids, token_type_ids=torch.tensor([segments])).logits[0, 0]


def test_a_published_reranker_keeps_its_head_and_learns_a_softmax_over_each_list():
    peer, train = published_reranker(), write_lines("lists.jsonl", map(json.dumps, LISTS))
    run = lmkit.finetune(model="model", train=train, lr=1e-9, **ONE_STEP)
    lists = [[logit(peer, x["query"], y) for y in (x["positive"], *x["negatives"])] for x in LISTS]
    loss = -sum(torch.stack(each).log_softmax(0)[0] for each in lists) / 2
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert lmkit.load(run).predict(("w5", "w7"))["value"] == pytest.approx(
        lists[0][2].item(), abs=1e-4
    )


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_no_other_task_spoils_a_reranker_by_default(task, cli):
    published_reranker()
    write_lines("rows.csv", ["query,document,label", "w5,w6,1", "w5,w7,0"])
    assert "--task reranking" in cli.fails("finetune --model model --train rows.csv --task", task)


def test_pairs_that_make_no_lists_are_learned_by_binary_cross_entropy():
    peer = published_reranker()
    write_lines(
        "rows.csv", ["Query;Passage;Relevance", "w5;w6;3", "w7;w8;0", "w9;w6;1", "Total;;4"]
    )
    run = lmkit.finetune(model="model", train="rows.csv", **ONE_STEP)
    logits = torch.stack([logit(peer, *x) for x in [("w5", "w6"), ("w7", "w8"), ("w9", "w6")]])
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([1, 0, 1 / 3]))
    assert logged(run, "train")[0]["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_a_new_reranker_learns_grades_and_reorders_a_search(cli):
    random_peer("bert", Path("model"), spread=0.02)
    rows = [f"w{n},w{30 + grade},{grade}" for n in range(5, 25) for grade in (1, 0, 2)]
    write_lines("rows.csv", ["query,document,grade", *rows])
    tuning = "finetune --task reranking --model model --lr 3e-3 --max-update 40"
    cli(tuning, "--train rows.csv --valid rows.csv")
    assert logged("checkpoints", "valid")[-1]["ndcg@10"] == 100
    write_lines("corpus", ["w30", "w32", "w31"])
    search = "search --model model --corpus corpus --rerank-model checkpoints --input"
    (line,) = cli(search, write_lines("queries", ["w26"])).lines
    assert [hit["text"] for hit in json.loads(line)["hits"]] == ["w32", "w31", "w30"]


def test_pairs_with_no_negatives_are_pointed_to_mining(cli):
    published_reranker()
    write_lines("rows.csv", ["query,positive", "w5,w6"])
    assert "--mine-negatives" in cli.fails("finetune --model model --train rows.csv")


def test_mining_finds_near_documents_that_answer_nothing_and_both_tasks_read_them(hub, cli):
    model = hub("sentence-transformers/all-MiniLM-L6-v2")
    answer = "Lisbon is the capital of Portugal and its largest city."
    others = [
        "Madrid is the capital of Spain.",
        "Porto is known for its wine.",
        "Owls hunt at night.",
    ]
    twins = [
        answer.upper(),
        f"{answer} It lies on the Tagus.",
        "The capital of Portugal is Lisbon.",
    ]
    second = "Portugal is governed from Lisbon."
    pairs = [
        {"question": "What is the capital of Portugal?", "answer": x} for x in (answer, second)
    ]
    write_lines("corpus.txt", [answer, second, *others, *twins, "Bread needs flour and water."])
    write_lines("pairs.jsonl", map(json.dumps, pairs))
    mining = "search --input pairs.jsonl --corpus corpus.txt --mine-negatives 2 --output out.jsonl"
    assert "passed over" in cli(mining, "--model", model).err
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert first == {"query": pairs[0]["question"], "positive": answer, "negatives": others[:2]}
    for task in ("embedding", "reranking"):
        cli(
            "finetune --train out.jsonl --max-update 1 --model",
            model,
            "--task",
            task,
            "--save-dir",
            task,
        )


def embedder(name, **options):
    rows = [f"w{n},w{n + 1} w{39 - n},w{n + 9}" for n in range(5, 21)]
    write_lines("rows.csv", ["query,positive,negative", *rows])
    steps = {"max_update": 2, "lr": 1e-2, "adam_eps": 1e-2, "warmup_updates": 0, "log_interval": 1}
    return lmkit.finetune(
        model="model", task="embedding", train="rows.csv", save_dir=name, **steps | options
    )


def test_in_batch_negatives_come_from_the_whole_update_however_it_is_split():
    random_peer("bert", Path("model"))
    whole = embedder("whole", batch_size=16, dropout=0)
    assert_same_weights(
        whole, split := embedder("split", batch_size=4, update_freq=4, dropout=0), 1e-5
    )
    for ours, theirs in zip(logged(split, "train"), logged(whole, "train"), strict=True):
        for figure in ("loss", "grad_norm"):
            assert ours[figure] == pytest.approx(theirs[figure], rel=1e-4)
    smaller = embedder("smaller", batch_size=4, dropout=0)
    assert logged(smaller, "train")[0]["loss"] < 0.8 * logged(whole, "train")[0]["loss"]


def test_both_passes_over_a_micro_batch_drop_out_the_same_units(monkeypatch):
    random_peer("bert", Path("model"))
    seen, outputs = [], TrainStep._readout
    monkeypatch.setattr(
        TrainStep, "_readout", lambda *given: seen.append(outputs(*given)) or seen[-1]
    )
    embedder("run", batch_size=4, update_freq=4, dropout=0.3, max_update=1)
    first, second = ([x for x in seen if x.requires_grad == wanted] for wanted in (False, True))
    torch.testing.assert_close(first[-4:], [x.detach() for x in second[-4:]])
