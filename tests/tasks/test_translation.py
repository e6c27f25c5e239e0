"""Translation in two stages, its vocabularies, and back-translated data."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lmkit
from lmkit.checkpoints.loading import load_bundle, load_tokenizer
from lmkit.data.cooccurrence import alignment_counts
from lmkit.data.store import DataFolder, Ragged
from lmkit.tasks.finetuning.translation import Translation, TranslationOptions
from tests.support import weights_of, write_lines

PAIRS = {
    "Pisica roșie vede câinele.": "The red cat sees the dog.",
    "Bufnița hrănește albina.": "The owl feeds the bee.",
    "Vulpea liniștită desenează.": "The quiet fox draws.",
    "Găina salută iacul și țapul.": "The hen greets the yak.",
}
SHARES = 1 / np.arange(1, 51) / sum(1 / np.arange(1, 51))
FILES = "--trainpref train -s ro -t en"
QUICK = "--source-layers 2 --max-update 3 --weight-decay 0.1"


@pytest.fixture(autouse=True)
def _files(_in_own_folder):
    write_lines("train.ro", PAIRS)
    write_lines("train.en", PAIRS.values())


@pytest.fixture
def bart(pretrained):
    return pretrained("bart") / "checkpoint_best"


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_stage_1_changes_exactly_the_named_weights_and_stage_2_all(cli, bart):
    stage_1 = f"finetune --task translation --stage 1 {FILES} {QUICK}"
    cli(stage_1, "--lr 0 --save-dir start --model", bart)
    cli(stage_1, "--save-dir one --model", bart)
    cli(f"finetune --task translation --stage 2 {FILES} --max-update 3 --model one --save-dir two")
    base, start, one, two = (weights_of(bart, ""), *map(weights_of, ["start", "one", "two"]))

    new = one.keys() - base.keys()
    assert {name.split(".")[0] for name in new} == {"source"}
    assert {name.split(".")[3] for name in new if ".blocks." in name} == {"0", "1"}
    opened = {
        "encoder.positions.weight",
        "stack.positions.weight",
        "encoder.blocks.0.attention.qkv.weight",
        "encoder.blocks.0.attention.qkv.bias",
    }
    assert changed(base, one) == opened
    assert changed(start, one) == opened | new
    with_state = {
        key.rpartition(".")[0] for key in load_file("one/checkpoint_last/optimizer.safetensors")
    }
    assert with_state == opened | new
    assert changed(one, two) == one.keys()


def test_two_stages_learn_and_the_model_works_alone_with_either_spelling(cli, bart):
    cli(f"preprocess --stage 1 {FILES} --validpref train --tokenizer", bart)
    settings = "--dropout 0 --save-interval 0 --lr 4e-3"
    cli(f"finetune --stage 1 {settings} --max-update 10 --save-dir one --model", bart)
    assert load_bundle("one").config.source_layers == 6
    cli(
        f"finetune --stage 1 {settings} --source-layers 1 --max-update 10 --save-dir 1 --model",
        bart,
    )
    cli(f"finetune --stage 2 {settings} --max-update 250 --model 1 --save-dir two")
    assert cli("generate data-bin --gen-subset valid --model two").lines == list(PAIRS.values())
    shutil.move("two/checkpoint_best", "moved")
    shutil.rmtree("data-bin")
    cedillas = [source.translate(str.maketrans("șț", "şţ")) for source in PAIRS]
    assert lmkit.load("moved").generate([*PAIRS, *cedillas]) == 2 * list(PAIRS.values())
    tokenizer = load_tokenizer("moved")
    assert tokenizer.source.encode(cedillas) == tokenizer.source.encode(list(PAIRS))
    assert tokenizer.fingerprint == load_tokenizer(str(bart)).fingerprint


@pytest.mark.parametrize("kind", ["unigram", "bpe", "wordpiece", "byte-bpe"])
def test_a_joint_vocabulary_joins_the_spellings_only_for_romanian(kind, cli):
    both = ["şi ţară Ş", "și țară Ș"]
    assert "ş and ţ" in cli(f"preprocess {FILES} --tokenizer-type {kind}").err
    first, second = load_tokenizer("data-bin").encode(both)
    assert first == second
    write_lines("turkish", ["Güneş doğmuş, kuşlar ötüşüyor."])
    cli(f"preprocess --train turkish --destdir turkish-bin --tokenizer-type {kind}")
    tokenizer = load_tokenizer("turkish-bin")
    assert tokenizer.decode(tokenizer.encode(["kuş"])[0]) == "kuş"


@pytest.mark.parametrize(("ratio", "real", "made"), [(None, 4, 12), (1, 12, 12), (5, 4, 20)])
def test_backtranslated_pairs_are_mixed_in_at_the_ratio(ratio, real, made, cli, bart):
    write_lines("made.ro", [f"elan {'a' * number}" for number in range(12)])
    write_lines("made.en", [f"elk {'a' * number}" for number in range(12)])
    cli(f"preprocess {FILES} --backtranslated made --tokenizer", bart)
    task = Translation(TranslationOptions(backtranslated_ratio=ratio), load_bundle(str(bart)))
    examples = task.examples(DataFolder(Path("data-bin")).open("train"))
    seen = Counter(
        task.tokenizer.decode(examples.example(1, 1, index).sequences[0].targets)
        for index in range(len(examples))
    )
    assert len(seen) == 16
    assert sum(count for text, count in seen.items() if text.startswith("The")) == real
    assert seen.total() == real + made


def test_mistakes(cli, bart, pretrained):
    tune = "finetune --task translation --max-update 1"
    assert "stage 1" in cli.fails(tune, FILES, "--stage 2 --model", bart)
    assert "BART" in cli.fails(tune, FILES, "--stage 1 --model", pretrained("gpt"))
    assert "BART" in cli.fails(tune, FILES, "--stage 1 --arch bart-tiny")
    assert "--lora-rank" in cli.fails(tune, FILES, "--stage 1 --lora-rank 2 --model", bart)
    assert "--backtranslated" in cli.fails(tune, FILES, "--backtranslated-ratio 1 --model", bart)
    cli(f"preprocess {FILES} --destdir shared --tokenizer", bart)
    assert "--stage 1" in cli.fails(tune, "shared --stage 1 --save-dir new --model", bart)
    cli(f"preprocess {FILES} --destdir own --stage 1 --tokenizer", bart)
    assert "--stage 1" in cli.fails(tune, "own --save-dir new --model", bart)
    cli(tune, "own --stage 1 --source-layers 1 --save-dir one --model", bart)
    assert "different tokenizers" in cli.fails(tune, "shared --stage 2 --model one --save-dir two")
    assert "only generates" in cli.fails("predict --task features --model one --input train.ro")


def test_a_run_of_an_earlier_release_keeps_the_rates_that_it_began_with(cli, bart):
    command = f"finetune --stage 1 {FILES} {QUICK} --model {bart}"
    cli(command, "--embedding-lr-scale 1")
    assert "embedding-lr-scale" in cli.fails(command)
    state = Path("checkpoints/checkpoint_last/training.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"edition": 2}))
    assert "is finished" in cli(command).err


def test_a_translator_may_repeat_what_the_model_before_it_could_not(cli, bart):
    cli(f"finetune --task seq2seq {FILES} --max-update 1 --no-repeat-ngram 3 --model", bart)
    tuning = f"finetune --task translation {FILES} --max-update 1 --model checkpoints --save-dir to"
    assert "no-repeat-ngram 0" in cli(tuning).err


def test_alignment_finds_each_words_translation_in_any_order():
    rng = np.random.default_rng(0)
    sources = [rng.choice(50, rng.integers(9), p=SHARES) for _ in range(1500)]
    # The targets have a frequent word, 50, that translates nothing.
    targets = [rng.permutation([*(49 - source), 50]) for source in sources]
    counts = alignment_counts(Ragged.of(sources, int), Ragged.of(targets, int), (50, 51))
    assert counts.to_dense().argmax(1).tolist() == list(range(49, -1, -1))
