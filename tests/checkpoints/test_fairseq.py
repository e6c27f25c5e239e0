"""fairseq's data, checkpoints, flags and output lines."""

import argparse
import json
import os
import random
import shutil
import struct
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from lmkit_cli.fairseq_flags import translate

import lmkit
from lmkit.checkpoints.fairseq.data import FairseqData, read_indexed
from lmkit.checkpoints.fairseq.dictionary import read_dictionary
from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.loading import load_bundle, load_tokenizer
from lmkit.data.chunks import Corpus
from lmkit.nn.packed import PackedTokens
from tests.peers import VOCABULARY, random_peer
from tests.support import SMALL, logged, write_lines

WORDS = [f"w{number}" for number in range(4, VOCABULARY - 1)]


def write_indexed(prefix, lines):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    lengths = np.array([len(line) + 1 for line in lines], "<i4")
    Path(f"{prefix}.bin").write_bytes(
        np.array([i for line in lines for i in [*line, 2]], "<u2").tobytes()
    )
    starts = (2 * (lengths.cumsum() - lengths)).astype("<i8")
    header = struct.pack("<9sQBQ", b"MMIDIDX\0\0", 1, 8, len(lines))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + starts.tobytes())


def write_dictionary(path, words=WORDS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_lines(path, [f"{word} 1" for word in words])


def some_lines(seed, count=30, shortest=1):
    rng = random.Random(seed)
    return [rng.choices(range(4, 30), k=rng.randint(shortest, 6)) for _ in range(count)]


def tagged(lines):
    return dict(line.split("\t", 1) for line in lines if "\t" in line)


@pytest.mark.parametrize("build", ["torch", "native"])
def test_the_lines_are_those_that_fairseq_printed(build, kernels, real_data, cli):
    kernels(build)
    folder = real_data / "fairseq"
    theirs = (folder / "generate-valid.txt").read_text(encoding="utf-8").splitlines()
    flags = "--gen-subset valid --format fairseq --cpu --path"
    ours = cli("generate", folder / "data-bin", flags, folder / "model.pt").lines
    assert ours[-1] == theirs[-1]
    assert tagged(ours).keys() == tagged(theirs).keys()
    for tag, line in tagged(ours).items():
        expected = tagged(theirs)[tag]
        if tag[0] in "HD":
            (score, line), (their_score, expected) = line.split("\t"), expected.split("\t")
            assert float(score) == pytest.approx(float(their_score), abs=1e-3)
        if tag[0] == "P":
            np.testing.assert_allclose(
                *(np.array(each.split(), float) for each in (line, expected)), atol=1e-3
            )
        else:
            assert line == expected

    texts = [tagged(theirs)[f"D-{number}"].split("\t")[1] for number in range(50)]
    cli("convert", folder / "model.pt", "own")
    assert cli("generate --model own --input", folder / "valid.de").lines == texts
    assert "<unk>" not in cli("generate --model own --unkpen 100 --input", folder / "valid.de").out


def test_a_fairseq_command_goes_on_training_its_model(real_data, cli):
    folder = real_data / "fairseq"
    flags = (
        "--restore-file", folder / "model.pt", "--reset-optimizer --reset-meters -s de -t en "
        "--task translation --criterion label_smoothed_cross_entropy --optimizer adam --cpu "
        "--lr-scheduler=polynomial_decay --total-num-update 3 --max-tokens 300 --lr 1e-4 "
        "--share-all-embeddings --required-batch-size-multiple 1 --no-add-bos",
    )  # fmt: skip
    notices = cli("finetune", folder / "data-bin", *flags).err
    assert "no need of fairseq's --share-all-embeddings" in notices
    before, figures = logged("checkpoints", "valid")
    assert (before["update"], figures["update"]) == (0, 3)
    assert figures["bleu"] > 5


@pytest.mark.parametrize("seed", range(10))
def test_any_slice_of_the_tokens_lacks_only_the_ends(seed):
    lines = some_lines(seed, shortest=0)
    write_indexed("train", lines)
    stored, flat = read_indexed(Path("train"), 30), [i for line in lines for i in line]
    assert [stored[index].tolist() for index in range(len(lines))] == lines
    for start, stop in np.random.default_rng(seed).integers(len(flat) + 2, size=(50, 2)):
        assert stored.values[start:stop].tolist() == flat[start:stop]


@pytest.mark.parametrize("arch", ["gpt-tiny", "bert-tiny", "bart-tiny"])
def test_a_corpus_keeps_its_documents_and_trains(arch, cli):
    write_dictionary("data-bin/dict.txt")
    write_indexed("data-bin/train", [[4, 5], [6], [], [], [7, 8, 9], [], [10]])
    corpus = Corpus(FairseqData(Path("data-bin")).open("train"))
    assert (corpus.sentences.tolist(), corpus.documents.tolist()) == ([0, 2, 3, 6, 7], [0, 3, 6, 7])
    cli("pretrain --max-update 2 --arch", arch, SMALL)
    assert "w7" in cli("inspect data-bin --task causal-lm").out


def test_two_dictionaries_and_either_direction(cli):
    write_dictionary("data-bin/dict.a.txt", [f"a{word}@@" for word in WORDS])
    write_dictionary("data-bin/dict.b.txt", WORDS[:30])
    for split in ("train", "test"):
        write_indexed(f"data-bin/{split}.a-b.a", some_lines(0))
        write_indexed(f"data-bin/{split}.a-b.b", some_lines(1))
    cli("finetune -s b -t a --arch transformer --max-update 2", SMALL)
    lines = tagged(
        cli("generate data-bin -s b -t a --format fairseq --remove-bpe --max-len 3").lines
    )
    assert lines["S-0"] == " ".join(f"w{i}" for i in some_lines(1)[0])
    assert lines["T-0"] == "".join(f"aw{i}" for i in some_lines(0)[0])
    assert "different tokenizers" in cli.fails("generate data-bin")
    assert "holds a-b" in cli.fails("generate data-bin -s a -t c")


def test_sentence_prediction_data(cli):
    write_dictionary("data-bin/input0/dict.txt")
    write_dictionary("data-bin/label/dict.txt", ["yes", "no", "madeupword0000"])
    for part in ("input0", "input1"):
        write_indexed(f"data-bin/{part}/train", some_lines(0, 4))
    write_indexed("data-bin/label/train", [[4], [5], [5], [4]])
    cli("finetune --task sentence_prediction --arch bert-tiny --max-update 1", SMALL)
    assert lmkit.load("checkpoints").predict(("w5", "w6"))["scores"].keys() == {"yes", "no"}


def test_damaged_data_is_refused(cli):
    write_dictionary("data-bin/dict.txt", WORDS[:3])
    write_indexed("data-bin/train", some_lines(0))
    assert "its dictionary lacks" in cli.fails("pretrain --arch gpt-tiny")
    os.truncate("data-bin/train.bin", 10)
    assert "train.bin" in cli.fails("pretrain --arch gpt-tiny")
    Path("data-bin/train.idx").write_bytes(b"TNTIDX\0\0")
    assert "--dataset-impl" in cli.fails("pretrain --arch gpt-tiny")
    write_dictionary("data-bin/dict.txt", ["a", "a"])
    assert "dict.txt, line 2" in cli.fails("pretrain --arch gpt-tiny")


def test_a_dictionary_gives_no_control_token_for_text():
    write_lines("dict.txt", ["a 3", "b 2", "a 1 #fairseq:overwrite"])
    tokenizer = read_dictionary(Path("dict.txt"))
    assert tokenizer.encode(["a b </s> c <mask>"]) == [[6, 5, 3, 3, 3]]
    assert tokenizer.decode([0, 5, 3, 2]) == "b <unk>"


@pytest.mark.hub
def test_gpt2s_two_layers_of_ids_are_barts_tokenizer(hub):
    theirs, gpt2 = (
        json.loads(HfFiles(hub(name), local=False).find("vocab.json").read_text(encoding="utf-8"))
        for name in ("facebook/bart-base", "openai-community/gpt2")
    )
    write_dictionary(
        "dict.txt", [gpt2.get(piece, piece) for piece in sorted(theirs, key=theirs.get)[4:-1]]
    )
    tokenizer = load_tokenizer("dict.txt")
    assert tokenizer.encode(["Hello world!"]) == [[31414, 232, 328]]
    assert tokenizer.fingerprint == load_tokenizer("facebook/bart-base").fingerprint


def old_roberta(peer):
    """The names of 2019: a `decoder`, and one matrix for queries, keys and values."""
    theirs, top = peer.state_dict(), "decoder.sentence_encoder."
    names = {
        "embed_tokens": "embeddings.word_embeddings",
        "embed_positions": "embeddings.position_embeddings",
        "emb_layer_norm": "embeddings.LayerNorm",
    }
    block = {
        "self_attn.out_proj": "attention.output.dense",
        "self_attn_layer_norm": "attention.output.LayerNorm",
        "fc1": "intermediate.dense",
        "fc2": "output.dense",
        "final_layer_norm": "output.LayerNorm",
    }
    weights = {
        f"decoder.{name}": each for name, each in theirs.items() if name.startswith("lm_head")
    }
    weights["decoder.lm_head.weight"] = weights.pop("decoder.lm_head.decoder.weight")
    del weights["decoder.lm_head.decoder.bias"]
    for kind in ("weight", "bias"):
        for n in range(2):
            names |= {f"layers.{n}.{a}": f"encoder.layer.{n}.{b}" for a, b in block.items()}
            parts = [
                f"roberta.encoder.layer.{n}.attention.self.{p}.{kind}"
                for p in ("query", "key", "value")
            ]
            weights[f"{top}layers.{n}.self_attn.in_proj_{kind}"] = torch.cat(
                [theirs[p] for p in parts]
            )
        found = {ours: theirs.get(f"roberta.{name}.{kind}") for ours, name in names.items()}
        weights |= {f"{top}{name}.{kind}": each for name, each in found.items() if each is not None}
    return weights


def test_an_old_roberta_with_its_meters(monkeypatch):
    peer = random_peer("roberta", "peer", layer_norm_eps=1e-5)
    peer.roberta.embeddings.token_type_embeddings.weight.data.zero_()
    meters = types.ModuleType("fairseq.meters")
    meters.AverageMeter = type("AverageMeter", (), {"__module__": "fairseq.meters"})
    (meter := meters.AverageMeter()).val = np.float64(1.5)
    saved = {
        "args": argparse.Namespace(
            arch="roberta_base", task="masked_lm", encoder_attention_heads=4, activation_fn="gelu"
        ),
        "model": old_roberta(peer),
        "extra_state": {"train_meters": {"loss": meter}, "sizes": np.arange(3)},
    }
    write_dictionary("old/dict.txt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fairseq", types.ModuleType("fairseq"))
        patch.setitem(sys.modules, "fairseq.meters", meters)
        torch.save(saved, "old/model.pt", _use_new_zipfile_serialization=False)
    model, ids = load_bundle("old").model, [0, 7, VOCABULARY - 1, 9, 2]
    ours = model.logits(model(PackedTokens.of([ids])))
    torch.testing.assert_close(ours, peer(torch.tensor([ids])).logits[0], atol=1e-4, rtol=0)


def test_a_bart_classifier_takes_its_labels_and_one_separator(cli):
    peer = random_peer("bart", "peer", "BartForSequenceClassification", num_labels=3)
    weights = {
        name.removeprefix("model.").replace(
            "classification_head", "classification_heads.mnli"
        ): each
        for name, each in peer.state_dict().items()
        if "shared" not in name
    }
    settings = argparse.Namespace(
        arch="bart_large", encoder_attention_heads=4, activation_fn="gelu"
    )
    saved = {"args": None, "cfg": {"model": settings, "task": {"_name": "sentence_prediction"}}}
    write_dictionary("mnli/dict.txt")
    torch.save(saved | {"model": weights}, "mnli/model.pt")
    expected = peer(torch.tensor([[0, 5, 6, 2, 7, 2]])).logits[0].softmax(0).tolist()
    scores = lmkit.load("mnli").predict(("w5 w6", "w7"))["scores"]
    assert scores == pytest.approx(
        dict(zip(["contradiction", "neutral", "entailment"], expected, strict=True)), abs=1e-5
    )

    torch.save(
        saved | {"model": weights | {"decoder.output_projection.weight": torch.ones(40, 32)}},
        "mnli/model.pt",
    )
    assert "not tied" in cli.fails("inspect mnli")
    shutil.move("mnli/model.pt", "alone.pt")
    assert "dict*.txt" in cli.fails("inspect alone.pt")


def test_no_code_runs_from_a_checkpoint(cli):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({"model": {}, "args": MakesFolder()}, "model.pt")
    assert "runs no code" in cli.fails("inspect model.pt")
    assert not Path("made").exists()


def test_flags(cli, corpus):
    own = {"--path", "--device", "--precision", "--remove-bpe", "--beam"}
    theirs = ["--path", "a.pt:b.pt", "--fp16", "--remove-bpe", "--beam", "2", "--log-format=json"]
    ours = "--path|a.pt|--path|b.pt|--precision|fp16|--remove-bpe|@@ |--beam|2"
    assert "|".join(translate(theirs, own)) == ours
    assert "--noise" in cli.fails("pretrain --mask-length span-poisson")
    assert "adam, muon" in cli.fails("pretrain --optimizer sgd --arch gpt-tiny", corpus)
    assert "lmkit finetune" in cli.fails("train data-bin")
    assert "--max-update alone" in cli.fails("pretrain --max-update 5 --total-num-update 9")
    assert translate(["--task", "translation", "--sampling-topk", "-1"], {"--sampling-topk"}) == []


def test_a_corpus_that_was_given_a_language():
    write_dictionary("data-bin/dict.de.txt")
    write_indexed("data-bin/train.de-None.de", [[4, 5]])
    assert FairseqData(Path("data-bin")).open("train")["text"][0].tolist() == [4, 5]


@pytest.mark.parametrize(
    "setting",
    [
        {"no_token_positional_embeddings": True},
        {"pooler_activation_fn": "relu"},
        {"cross_self_attention": True},
        {"decoder_normalize_before": True},
    ],
    ids=str,
)
def test_a_setting_that_leaves_no_trace_in_the_weights_is_refused(setting, cli):
    peer = random_peer("bart", "peer", "BartForSequenceClassification", num_labels=3)
    weights = {
        name.removeprefix("model.").replace("classification_head", "classification_heads.a"): each
        for name, each in peer.state_dict().items()
        if "shared" not in name
    }
    write_dictionary("bart/dict.txt")
    usual = {"arch": "bart_large", "task": "sentence_prediction", "encoder_attention_heads": 4}
    torch.save({"args": argparse.Namespace(**usual, **setting), "model": weights}, "bart/model.pt")
    assert min(setting) in cli.fails("inspect bart")
