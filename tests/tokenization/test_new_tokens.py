"""--add-tokens, for each kind of tokenizer and of token table."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmkit
from lmkit.checkpoints.loading import load_bundle, load_tokenizer
from lmkit.tokenization.new_tokens import with_tokens
from tests.peers import VOCABULARY, random_peer
from tests.support import SMALL, corpus_text, sentences, write_lines

TOKENS = ["[E1]", "<sép>", "Remdesivir", "Ærøskøbing", "San Remo", "tri"]
TEXT = "Remdesivir helps [E1] in San Remo and <sép> in Ærøskøbing today"


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        "google-t5/t5-small",
        "albert/albert-base-v2",
    ],
)
def test_each_is_one_token_and_other_text_is_read_as_before(name, hub):
    old = load_tokenizer(hub(name))
    old.add_role("start")
    with_tokens(old, TOKENS).save(Path())
    new = load_tokenizer(".")
    assert all(len(ids) == 1 for ids in new.encode(TOKENS))
    assert new.decode(new.encode([TEXT])[0]).lower() == TEXT.lower()
    others = ["The trial of a tribe in San Remondo.", *sentences(20)]
    assert (new.encode(others), new.ids) == (old.encode(others), old.ids)


@pytest.mark.hub
def test_spellings_that_an_uncased_tokenizer_reads_alike_share_a_token(hub):
    old = load_tokenizer(hub("google-bert/bert-base-uncased"))
    new = with_tokens(old, ["imatinib", "Imatinib", "IMATINÍB", "##lotinib"])
    assert len(new) == len(old) + 2
    assert new.pieces(new.encode(["Imatinib nilotinib"])[0]) == ["imatinib", "ni", "##lotinib"]


def write_inputs(words):
    write_lines("tokens.txt", ["[E1]", "", "w5w6 ", "[E1]"])
    rows = [f"{words} {'[E1] w5w6' if n % 2 else 'w5w6 [E1]'},{words} [E1]" for n in range(8)]
    write_lines("train.csv", ["source,target", *rows])


@pytest.mark.parametrize("family", ["bert", "gpt", "bart"])
def test_a_vector_starts_as_the_mean_of_its_pieces(family, pretrained, cli):
    write_lines("tokens.txt", ["owlfox", "[cat]"])
    Path("text").write_text(corpus_text(3) + "The owlfox sees the [cat].\n")
    cli("preprocess --train text --add-tokens tokens.txt --tokenizer", pretrained(family))
    cli("pretrain --lr 0 --max-update 1 --model", pretrained(family))
    old, new = (load_bundle(str(x)) for x in (pretrained(family), "checkpoints"))
    assert len(new.tokenizer) == len(old.tokenizer) + 2
    for token in ("owlfox", "[cat]"):
        ((number,),), (pieces,) = (x.tokenizer.encode([token]) for x in (new, old))
        expected = old.model.output_embedding[pieces].mean(0)
        torch.testing.assert_close(new.model.output_embedding[number], expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bart", {}),
        ("gpt2", {}),
        ("t5", {"tie_word_embeddings": False, "vocab_size": VOCABULARY + 5}),
    ],
)
@pytest.mark.parametrize("lora", ["", "--lora-rank 2 --decay-all"])
def test_new_rows_train_and_the_export_agrees(kind, settings, lora, cli):
    random_peer(kind, "base", **settings)
    write_inputs("w7 w8")
    command = "finetune --task seq2seq --model base --train train.csv --add-tokens tokens.txt"
    cli(command, lora, "--max-update 1 --lr 0 --save-dir start")
    cli(command, lora, "--max-update 2 --lr 1e-2")
    cli(command, lora, "--max-update 3 --lr 1e-2")
    start, tuned = load_bundle("start"), load_bundle("checkpoints")
    for table in (lambda x: x.model.embedding.weight, lambda x: x.model.output_embedding):
        moved = (table(start) != table(tuned)).any(1)
        assert moved[VOCABULARY : VOCABULARY + 2].all()
        assert moved[:VOCABULARY].any() == (not lora)
    if lora:
        moments = load_file("checkpoints/checkpoint_last/optimizer.safetensors")
        assert len(moments["embedding.weight.exp_avg"]) < 6
        Path("checkpoints/checkpoint_last/model.safetensors").unlink()
        assert load_bundle("checkpoints").digest() == tuned.digest()

    cli("convert --to hf checkpoints exported")
    text, reader = "w7 [E1] w5w6 w9", transformers.AutoTokenizer.from_pretrained("exported")
    ids = reader(text, add_special_tokens=False).input_ids
    assert ids == [7, VOCABULARY, VOCABULARY + 1, 9] == tuned.tokenizer.encode([text])[0]
    auto = (
        transformers.AutoModelForCausalLM if kind == "gpt2" else transformers.AutoModelForSeq2SeqLM
    )
    inputs = reader(text, return_tensors="pt")
    peer = auto.from_pretrained("exported")
    output = peer.generate(**inputs, max_new_tokens=8, num_beams=1, use_cache=False)[0]
    output = output[inputs.input_ids.size(1) :] if kind == "gpt2" else output
    ours = lmkit.load("checkpoints").generate(text, beam=1, max_len=8)
    assert ours.split()[:3] == reader.decode(output, skip_special_tokens=True).split()[:3]


def test_with_lora_markers_teach_what_the_old_tokens_cannot(cli):
    random_peer("bert", "base")
    write_lines("tokens.txt", ["[A]", "[B]"])
    write_lines(
        "t.csv", ["text,label", *(f"w{5 + n // 2} [{'AB'[n % 2]}],{n % 2}" for n in range(40))]
    )
    options = {"task": "classification", "model": "base", "train": "t.csv", "valid": "t.csv"}
    options |= {"lora_rank": 2, "max_update": 40, "lr": 2e-2, "save_interval": 0}
    sweep = lmkit.finetune(**options, sweep="add-tokens=none,tokens.txt")
    settings = lmkit.inspect(sweep).data["settings"]
    assert {x["options"]["add_tokens"]: x["mean"] for x in settings} == {
        "tokens.txt": 100,
        None: 50,
    }
    assert "added.embedding.weight" in load_file(
        "checkpoints/add-tokens=tokens.txt/checkpoint_last/adapter.safetensors"
    )


def test_a_model_with_a_generator_grows_all_its_tables(corpus, cli):
    cli("pretrain", corpus, SMALL, "--arch bert-tiny --task rtd --max-update 1 --save-dir first")
    write_lines("tokens.txt", ["owlfox"])
    Path("text").write_text(corpus_text(3) + "The owlfox.\n")
    cli("preprocess --train text --add-tokens tokens.txt --tokenizer first")
    assert (
        "added 1 token" in cli("pretrain --model first --add-tokens tokens.txt --max-update 1").err
    )


def test_mistakes(corpus, pretrained, cli):
    shutil.copytree(corpus, "data-bin")
    command = ["pretrain --max-update 1 --add-tokens tokens.txt --model", pretrained("bert")]
    assert "tokens.txt" in cli.fails(*command)
    for lines, message in (([], "holds no tokens"), (["owlfox"], "without the token 'owlfox'")):
        write_lines("tokens.txt", lines)
        assert message in cli.fails(*command)
    write_lines("tokens.txt", ["<mask>"])
    write_lines("text", sentences(9))
    assert "own special" in cli.fails("preprocess --train text --add-tokens tokens.txt --destdir d")
