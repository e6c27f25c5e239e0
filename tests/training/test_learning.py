"""New models beat their controls at the default settings. A falling loss would not show that."""

import json
import random
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import lmkit
from lmkit.data.store import DataFolder
from tests.support import logged, weights_of, write_lines

WORDS = ["".join(random.Random(n).sample(string.ascii_lowercase, 4)) for n in range(60)]
SIZE = {"layers": 1, "width": 64, "heads": 2, "tokens_per_sample": 32, "batch_size": 16}
WHOLE_WORDS = {"tokenizer_type": "wordpiece", "vocab_size": 400}


def chains(count, seed, strides):
    """All words are equally frequent. The next is one of `strides` further on in their list."""
    rng = random.Random(seed)
    steps = ([rng.randrange(60), *rng.choices(strides, k=11)] for _ in range(count))
    return [" ".join(WORDS[n % 60] for n in np.cumsum(each)) for each in steps]


def pretrained(folder, arch, strides, **options):
    files = {"train": chains(2000, 0, strides), "valid": chains(100, 1, strides)}
    paths = {name: write_lines(folder / f"{name}.txt", lines) for name, lines in files.items()}
    data = lmkit.preprocess(**paths, **WHOLE_WORDS, layout="documents", destdir=folder / "data-bin")
    return lmkit.pretrain(
        data, arch=arch, save_dir=folder / "run", save_interval=0, **SIZE | options
    )


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    return pretrained(folder, "bart-tiny", range(60), layers=2, max_update=400, device="cpu")


@pytest.mark.parametrize("arch", ["bert-tiny", "roberta-tiny"])
def test_an_encoder_reads_a_hidden_tokens_neighbours(arch, tmp_path):
    run = pretrained(tmp_path, arch, [1, 7], max_update=300, sentence_task="none")
    counts = np.bincount(DataFolder(Path("data-bin")).open("valid")["text"].values)
    shares = counts[counts > 0] / counts.sum()
    unigram_entropy = -(shares * np.log(shares)).sum()
    assert logged(run, "valid")[-1]["hidden_nll_loss"] < unigram_entropy - 1


def test_a_generator_of_replacements_reads_them_too(tmp_path):
    figures = logged(pretrained(tmp_path, "bert-tiny", [1, 7], max_update=300, task="rtd"), "valid")
    assert figures[-1]["nll_loss"] < figures[-1]["unigram_entropy"] - 1


def perplexities(run, sources, targets):
    """With the true sources, and with shuffled ones."""
    model = lmkit.load(run)
    return [model.score(x, targets)["perplexity"] for x in (sources, sources[1:] + sources[:1])]


def test_a_bart_copies_its_source(bart):
    true, shuffled = perplexities(bart, *[chains(50, 2, range(60))] * 2)
    assert 4 * true < shuffled


def in_a_made_up_language(texts):
    """Each word has one translation, which is spelled with other letters."""
    words = {word: f"{n * 7919:x}".rjust(5, "z") for n, word in enumerate(WORDS)}
    return [" ".join(map(words.get, text.split())) for text in texts]


def test_stage_1_reads_a_made_up_language_long_before_a_random_encoder_does(bart):
    english, held_out = chains(1000, 3, range(60)), chains(50, 2, range(60))
    write_lines("train.en", english)
    write_lines("train.xx", in_a_made_up_language(english))

    def gain(**options):
        pairs = {"trainpref": "train", "source_lang": "xx", "target_lang": "en"}
        run = lmkit.finetune(model=bart, stage=1, **pairs, **WHOLE_WORDS, max_update=10, **options)
        true, shuffled = perplexities(run, in_a_made_up_language(held_out), held_out)
        return shuffled / true

    assert gain(save_dir="usual") > 4 > gain(save_dir="random", paper_init=True)


def test_a_modernbert_classifiers_last_layer_has_its_own_rate(pretrained, cli):
    write_lines("in.csv", ["text,label", "cat,a", "dog,b"])

    def step(name, options):
        """Adam's first step moves each weight by its rate, and a new bias starts at zero."""
        command = "finetune --task classification --train in.csv --max-update 1 --warmup-updates 0"
        cli(command, "--lr-scheduler constant", options, "--save-dir", name, "--model", start)
        return weights_of(name)["heads.classifier.output.bias"].abs().max().item()

    start = pretrained("modernbert")
    assert step("usual", "") == pytest.approx(1.5e-3, rel=0.01)
    assert step("chosen", "--lr 1e-4") == pytest.approx(1e-4, rel=0.01)


def test_the_papers_first_weights_are_all_random(corpus, cli):
    command = "pretrain --arch bert-tiny --max-update 1 --lr 0 --batch-size 2", corpus
    cli(*command, "--paper-init")
    weights = load_file("checkpoints/checkpoint_last/model.safetensors")
    assert weights["embedding.weight"].all()
    assert not weights["heads.vocabulary.bias"].any()
    assert "--paper-init was True" in cli.fails(*command)
    tuning = "finetune --arch bert-tiny --paper-init --task classification --save-dir tuned --train"
    assert "--paper-init" in cli.fails(tuning, write_lines("in.csv", ["text,label", "a,b", "c,d"]))
    assert not Path("tuned/lmkit-data").exists()


def test_a_model_is_tuned_at_rates_that_suit_the_size_of_its_weights(corpus, cli):
    """An earlier release did not note --fast."""
    cli("pretrain --arch bert-tiny --fast --max-update 1 --save-dir fast", corpus)
    cli("pretrain --arch bert-tiny --max-update 1 --save-dir plain", corpus)
    cli("pretrain --arch bert-tiny --paper-init --max-update 1 --save-dir paper", corpus)
    shutil.copytree("fast/checkpoint_last", "earlier")
    config = json.loads(Path("earlier/config.json").read_text())
    del config["purpose"]["fast"]
    Path("earlier/config.json").write_text(json.dumps(config))
    write_lines("in.csv", ["text,label", "The cat.,a", "The dog.,b"])

    def rates(model):
        tuning = {"task": "classification", "train": "in.csv", "max_update": 1}
        run = lmkit.finetune(model=model, **tuning, save_dir=f"{model}-tuned")
        settings = json.loads((run / "run.json").read_text())["settings"]
        return settings["lr"], settings["embedding_lr_scale"]

    usual, of_table = rates("paper")
    assert of_table == 1
    sizes = [weights_of(run)["embedding.weight"][:, 32:].std() for run in ("plain", "paper")]
    assert rates("plain") == (usual, pytest.approx(float(sizes[0] / sizes[1]), rel=0.1))
    assert rates("fast") == rates("fast-tuned") == rates("earlier") == (4 * usual, 8)
