import json
import os
import sys
from pathlib import Path

import pytest

import lmkit
from tests.support import SMALL, logged, write_lines


def test_no_epoch_is_logged_beyond_those_asked_for(corpus, cli):
    said = cli(
        "pretrain", corpus, "--arch bert-tiny --epochs 2 --log-interval 1 --batch-size 8", SMALL
    ).err
    assert {line["epoch"] for line in logged("checkpoints", "train")} == {1, 2}
    assert logged("checkpoints", "train")[-1]["epoch"] == 2
    assert "examples are now up to" in said
    assert max(map(len, said.splitlines())) <= 80
    assert "sentence_accuracy" in said


def test_a_table_of_documents_is_not_called_json(cli):
    write_lines("corpus.csv", ["text", "The cat sees the dog. It rests."])
    said = cli("preprocess --train corpus.csv").err
    assert "read 1 file as a table of documents" in said


def test_a_short_flag_for_the_output_is_pointed_to_the_long_one(cli):
    assert "write --output" in cli.fails("generate -o out.txt")


def test_a_test_file_may_lack_the_column_of_tags(cli):
    write_lines("train.conll", ["The DT B-NP O", "cat NN I-NP B-X"])
    write_lines("test.conll", ["The DT", "cat NN"])
    said = cli("preprocess --task tagging --train train.conll --test test.conll --label-column 4")
    assert "test: 1 sentence" in said.err


def test_a_label_that_only_looks_like_a_list_stays_text(cli):
    write_lines("train.csv", ["text,labels", "The cat rests.,[{[]}]"])
    assert "train: 1 example" in cli("preprocess --task multi-label --train train.csv").err


def test_preprocess_holds_out_a_share(cli):
    write_lines("train.csv", ["text,label", *(f"Cat {n} rests.,{n % 2}" for n in range(8))])
    said = cli("preprocess --task classification --train train.csv --valid-fraction 0.25").err
    assert "train: 6 examples" in said
    assert "valid: 2 examples" in said


def test_an_exported_dialogue_model_keeps_the_latest_turns(cli, pretrained):
    write_lines("talk.txt", ["1 your persona: i rest.", "2 the cat ?\tthe dog ."])
    cli("finetune --dataset convai2 --train talk.txt --max-update 1 --model", pretrained("bart"))
    cli("convert --to hf checkpoints exported")
    assert '"truncation_side": "left"' in Path("exported/tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    ("command", "reader"),
    [
        ("preprocess --train pipe", "training a tokenizer"),
        ("preprocess --train pipe --valid-fraction 0.5 --tokenizer MODEL", "--valid-fraction"),
        ("finetune --task classification --train pipe --model MODEL", "a run"),
        ("search --input in --corpus pipe --index kept --model MODEL", "a search with --index"),
    ],
)
def test_a_pipe_is_refused_where_it_would_be_read_twice(command, reader, cli, classifier):
    write_lines("in", ["The cat."])
    os.mkfifo("pipe")
    said = cli.fails([word.replace("MODEL", str(classifier)) for word in command.split()])
    assert f"{reader} reads pipe more than once; save it as a file" in said


def test_an_option_that_has_nothing_to_act_on_is_pointed_out(cli, classifier):
    write_lines("in", ["The cat."])
    assert "--trials has no effect" in cli("score --sys in --ref in --trials 5").err
    assert "no effect" not in cli("score --sys in --sys in --ref in --trials 5").err
    write_lines("texts.csv", ["a,b", "The cat.,The dog."])
    search = "search --input in --index kept --corpus-column a --model", classifier
    assert "no effect" not in cli(*search, "--corpus texts.csv").err
    assert "--corpus-column has no effect" in cli(*search).err


@pytest.mark.parametrize(
    ("output", "suited"),
    [
        ({"words": ["Paris"], "tags": ["B-LOC"], "entities": []}, "entity-f1"),
        ({"id": "1", "answer": "Paris", "start": 0}, "squad"),
    ],
)
def test_f1_of_other_outputs_than_labels_names_their_metric(output, suited):
    files = {"sys": write_lines("out.jsonl", [json.dumps(output)]), "ref": write_lines("ref", "a")}
    with pytest.raises(lmkit.LmkitError, match=f"scored with --metric {suited}$"):
        lmkit.score(metric="f1", **files)


def test_missing_tensorboard_is_reported_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    rows = write_lines("train.csv", ["text,label", "good,a", "bad,b"])
    with pytest.raises(lmkit.LmkitError, match="pip install tensorboard"):
        lmkit.finetune(task="classification", arch="bert-tiny", train=rows, tensorboard_logdir="b")
    assert not Path("checkpoints").exists()
