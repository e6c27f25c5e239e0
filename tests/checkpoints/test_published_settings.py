"""Seeded draws of settings for tiny models, against the libraries that publish such folders."""

import json
import random
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import regex
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import lmkit
from lmkit.data.store import DataFolder
from tests.peers import KINDS, VOCABULARY, random_peer, set_generation
from tests.support import write_lines

TEXTS = [
    "Schön schon, SCHÖN!",
    "The [E1] cat [E2] saw a <new> owl.",
    "東京の猫 and 北京",
    "Старый мост, Ελληνικά, שלום",
    "cafe\u0301 नमस्ते 👩‍🔬 it's",
]
SPECIALS = {
    "bert": ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    "roberta": ["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
    "gpt2": ["<|endoftext|>"],
}
SPECIALS["bart"] = SPECIALS["roberta"]
TOKENIZER_SETTINGS = {
    "do_lower_case": [True, False],
    "strip_accents": [True, False, None],
    "tokenize_chinese_chars": [True, False],
    "add_prefix_space": [True, False],
    "model_max_length": [9, 512, 10**30],
}
GENERATION_SETTINGS = {
    "num_beams": [1, 3],
    "eos_token_id": [2, [2, 11], [7, 2, 20, 31]],
    "forced_eos_token_id": [2, 9],
    "min_length": [6, 12],
    "min_new_tokens": [3],
    "max_new_tokens": [7],
    "no_repeat_ngram_size": [2],
    "length_penalty": [0.5, 2.0],
    "repetition_penalty": [1.4],
    "early_stopping": [True, "never"],
}


def drawn(choices, rng):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.6}


def edit(path, **changes):
    content = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    Path(path).write_text(json.dumps(content | changes))


def published(kind, model_class="Model", folder="theirs", **settings):
    """With a real vocabulary, in the lists that older models have."""
    config = getattr(transformers, KINDS[kind][0])(
        **KINDS[kind][2] | {"vocab_size": 500} | settings
    )
    torch.manual_seed(0)
    name = KINDS[kind][0].removesuffix("Config") + model_class
    model = getattr(transformers, name)(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    if kind == "bert":
        letters = sorted({*unicodedata.normalize("NFD", "".join(TEXTS).lower()), *"".join(TEXTS)})
        pieces = [mark + letter for letter in letters if letter != " " for mark in ("", "##")]
        write_lines(f"{folder}/vocab.txt", [*SPECIALS[kind], *pieces, "schon", "schön", "東京"])
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            TEXTS,
            trainers.BpeTrainer(
                vocab_size=320, special_tokens=SPECIALS[kind], initial_alphabet=alphabet
            ),
        )
        backend.model.save(folder)
    return model


def tokens_of(folder):
    return [each["tokens"] for each in lmkit.load(folder).predict(TEXTS, "features")]


def their_tokens(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    limit = min(tokenizer.model_max_length, 64)
    found = tokenizer(TEXTS, truncation=True, max_length=limit)["input_ids"]
    return list(map(tokenizer.convert_ids_to_tokens, found))


@pytest.mark.parametrize("kind", SPECIALS)
@pytest.mark.parametrize("seed", range(8))
def test_tokens(kind, seed):
    rng = random.Random(seed)
    published(kind)
    if seed % 4:
        tokenizer = transformers.AutoTokenizer.from_pretrained("theirs")
        tokenizer.add_special_tokens({"additional_special_tokens": ["[E1]", "[E2]"]})
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained("theirs")
    if seed % 4 == 1:
        # As transformers 4 saved a slow tokenizer.
        added = tokenizer.added_tokens_decoder.items()
        listed = {
            n: {"content": x.content, "special": x.special, "normalized": x.normalized}
            for n, x in added
        }
        edit("theirs/tokenizer_config.json", added_tokens_decoder=listed)
        Path("theirs/tokenizer.json").unlink()
    elif seed % 4 == 0:
        edit("theirs/special_tokens_map.json", additional_special_tokens=["[E1]"])
    edit("theirs/tokenizer_config.json", **drawn(TOKENIZER_SETTINGS, rng))
    expected = their_tokens("theirs")
    assert "[E1]" in expected[1]
    assert tokens_of("theirs") == expected
    assert tokens_of(lmkit.convert("theirs", "ours")) == expected
    assert their_tokens(lmkit.convert("ours", "back", to="hf")) == expected


def test_accents_that_are_kept_make_another_tokenizer(cli):
    for folder in ("strips", "keeps"):
        published("bert", "ForMaskedLM", folder)
    edit("keeps/tokenizer_config.json", strip_accents=False)
    assert [tokens_of(x)[0][1:3] for x in ("strips", "keeps")] == [
        ["schon", "schon"],
        ["schön", "schon"],
    ]
    cli("preprocess --tokenizer strips --train", write_lines("text", TEXTS))
    assert "different tokenizers" in cli.fails("pretrain --model keeps --max-update 1")


def their_texts(folder, prompts):
    is_seq2seq = "bart" in Path(folder, "config.json").read_text()
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model, texts = auto.from_pretrained(folder), []
    for prompt in prompts:
        ids = torch.tensor([[0, *prompt, 2] if is_seq2seq else prompt])
        found = model.generate(ids, attention_mask=torch.ones_like(ids))
        output = found[0, 1 if is_seq2seq else len(prompt) :]
        texts.append([f"w{token}" for token in output.tolist() if token >= 5])
    return texts


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@pytest.mark.parametrize("seed", range(12))
def test_generated_text(kind, seed, tmp_path):
    rng = random.Random(seed)
    random_peer(kind, "theirs")
    settings = {"eos_token_id": 2, "max_length": rng.choice([16, 22])} | drawn(
        GENERATION_SETTINGS, rng
    )
    if settings.get("num_beams", 1) == 1:
        settings = {x: settings[x] for x in settings.keys() - {"length_penalty", "early_stopping"}}
    settings |= {"pad_token_id": 1, "bos_token_id": 0} | (
        {"decoder_start_token_id": 2} if seed % 2 else {}
    )
    set_generation(tmp_path / "theirs", settings)
    prompts = [rng.choices(range(5, VOCABULARY), k=size) for size in (2, 5, 9)]
    texts = [" ".join(f"w{token}" for token in prompt) for prompt in prompts]
    expected = their_texts("theirs", prompts)
    assert [text.split() for text in lmkit.load("theirs").generate(texts)] == expected, settings
    assert their_texts(lmkit.convert("theirs", "back", to="hf"), prompts) == expected, settings


RARER_SETTINGS = {
    "bad_words_ids": lambda tokens: [tokens[:2], tokens[2:5], [tokens[-1]]],
    "sequence_bias": lambda tokens: [[tokens[1:3], -3.0], [[7], 1.5], [[tokens[0], 9], 4.0]],
    "begin_suppress_tokens": lambda tokens: [0, 1, 3, 4, *tokens[:2]],
    "encoder_no_repeat_ngram_size": lambda tokens: 1,
    "encoder_repetition_penalty": lambda tokens: 3.0,
    "exponential_decay_length_penalty": lambda tokens: [2, 2.5],
}


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", RARER_SETTINGS)
def test_a_rarer_setting_changes_the_text_as_it_does_there(name, beams, kind, tmp_path):
    random_peer(kind, "theirs")
    settings = {"eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 2}
    settings |= {"num_beams": beams, "max_new_tokens": 12, "no_repeat_ngram_size": 2}
    set_generation(tmp_path / "theirs", settings | {"repetition_penalty": 1.2})
    prompts = [random.Random(size).choices(range(5, VOCABULARY), k=size) for size in (6, 2, 25)]
    plain = their_texts("theirs", prompts)
    edit(
        "theirs/generation_config.json",
        **{name: RARER_SETTINGS[name]([int(x[1:]) for x in plain[0]])},
    )
    expected = their_texts("theirs", prompts)
    assert expected != plain
    texts = [" ".join(f"w{token}" for token in prompt) for prompt in prompts]
    assert [text.split() for text in lmkit.load("theirs").generate(texts)] == expected
    assert their_texts(lmkit.convert("theirs", "back", to="hf"), prompts) == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"min_p": 0.3},
        {"typical_p": 0.4},
        {"epsilon_cutoff": 0.04},
        {"eta_cutoff": 0.9},
        {"top_h": 0.5},
    ],
    ids=str,
)
def test_samples_come_from_the_tokens_that_transformers_leaves(setting, tmp_path):
    peer = random_peer("gpt2", "theirs")
    settings = {"do_sample": True, "temperature": 1.5, "top_p": 0.95, "max_new_tokens": 1} | setting
    set_generation(tmp_path / "theirs", settings | {"suppress_tokens": [0, 1, 2, 3, 4]})
    report = {"output_scores": True, "return_dict_in_generate": True}
    peer.generation_config = transformers.GenerationConfig.from_pretrained("theirs")
    (scores,) = peer.generate(torch.tensor([[5, 9]]), **report).scores[0]
    left = {f"w{token}" for token in scores.isfinite().nonzero().flatten().tolist()}
    assert 1 < len(left) < 25
    assert {x.strip() for x in lmkit.load("theirs").generate(["w5 w9"] * 600)} == left


def test_a_stop_string_may_be_spread_over_the_bytes_of_a_character():
    published("gpt2", "LMHeadModel")
    first, second, third = transformers.AutoTokenizer.from_pretrained("theirs")("€").input_ids
    biases = [[[first], 50.0], [[first, second], 99.0], [[second, third], 99.0]]
    edit("theirs/generation_config.json", sequence_bias=biases, stop_strings=["€€"], max_length=30)
    assert lmkit.load("theirs").generate("cat") == "€€"


def test_an_old_bart_keeps_its_search_in_its_config():
    random_peer("bart", "theirs")
    Path("theirs/generation_config.json").unlink()
    edit("theirs/config.json", max_length=9, num_beams=2, force_bos_token_to_be_generated=True)
    assert [lmkit.load("theirs").generate("w5 w9").split()] == their_texts("theirs", [[5, 9]])


def test_a_tokenizer_that_opens_each_prompt():
    model = published("gpt2", "LMHeadModel")
    transformers.AutoTokenizer.from_pretrained("theirs", add_bos_token=True).save_pretrained(
        "theirs"
    )
    edit("theirs/generation_config.json", max_new_tokens=6, eos_token_id=0)
    for folder in ("theirs", lmkit.convert("theirs", "back", to="hf")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer(TEXTS[0], return_tensors="pt")
        assert prompt["input_ids"][0, 0] == 0
        output = model.generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].size(1) :]
        assert lmkit.load(folder).generate(TEXTS[0]) == tokenizer.decode(output)


@pytest.mark.parametrize("seed", range(10))
def test_sentence_vectors(seed):
    rng = random.Random(seed)
    published(rng.choice(["bert", "roberta"]), rng.choice(["Model", "ForMaskedLM"]))
    edit("theirs/tokenizer_config.json", do_lower_case=False)
    parts = ["Transformer", "Pooling", "Normalize"][: rng.choice([2, 3])]
    modules = [
        {"name": str(n), "path": f"{n}_{x}" * bool(n), "type": f"sentence_transformers.models.{x}"}
        for n, x in enumerate(parts)
    ]
    Path("theirs/modules.json").write_text(json.dumps(modules))
    Path("theirs/1_Pooling").mkdir()
    mode = {f"pooling_mode_{rng.choice(['mean_tokens', 'cls_token', 'max_tokens'])}": True}
    edit(
        "theirs/1_Pooling/config.json",
        word_embedding_dimension=32,
        include_prompt=seed % 3 > 0,
        **mode,
    )
    edit(
        "theirs/sentence_bert_config.json",
        max_seq_length=rng.choice([20, 60]),
        do_lower_case=seed % 2 > 0,
    )
    choices = {"similarity_fn_name": ["dot", "euclidean", "manhattan"], "truncate_dim": [8]}
    prompts = {"prompts": {"query": "the cat: "}, "default_prompt_name": "query"}
    edit("theirs/config_sentence_transformers.json", **drawn(choices, rng), **prompts)

    peer = SentenceTransformer("theirs", device="cpu")
    expected = peer.encode(TEXTS)
    value = peer.similarity(expected[0], expected[1]).item()
    for folder in ("theirs", lmkit.convert("theirs", "ours")):
        ours = lmkit.load(folder)
        np.testing.assert_allclose(
            [x["embedding"] for x in ours.predict(TEXTS, long_texts="cut")], expected, atol=1e-4
        )
        assert ours.predict((TEXTS[0], TEXTS[1]), long_texts="cut")["value"] == pytest.approx(
            value, abs=1e-3
        )
    back = SentenceTransformer(str(lmkit.convert("ours", "back", to="hf")), device="cpu")
    np.testing.assert_allclose(back.encode(TEXTS), expected, atol=1e-4)
    assert back.similarity_fn_name == peer.similarity_fn_name


def test_tuning_an_embedding_again_keeps_its_pooling(cli, pretrained):
    write_lines("pairs.csv", ["text1,text2,score", "cat,dog,1", "owl,fox,0"])
    tune = "finetune --task embedding --train pairs.csv --max-update 1 --lr 0 --save-dir"
    cli(tune, "first --pooling max --normalize --model", pretrained("bert"))
    cli(tune, "second --model first")
    assert lmkit.load("second").predict("owl") == lmkit.load("first").predict("owl")


def test_regression_with_several_outputs():
    names = {"id2label": {0: "joy", 1: "fear", 2: "anger"}, "problem_type": "regression"}
    model = published("bert", "ForSequenceClassification", **names)
    tokenizer = transformers.AutoTokenizer.from_pretrained("theirs")
    logits = model(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0].tolist()
    expected = dict(zip(["joy", "fear", "anger"], logits, strict=True))
    for folder in ("theirs", lmkit.convert("theirs", "back", to="hf")):
        assert lmkit.load(folder).predict(TEXTS[0]) == {"values": pytest.approx(expected, abs=1e-5)}


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_multiple_choice_goes_in_and_out(kind):
    model, question = (
        published(kind, "ForMultipleChoice"),
        {"context": "The cat", "choices": ["saw", "owl"]},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("theirs")
    batch = tokenizer(["The cat"] * 2, [" saw", " owl"], padding=True, return_tensors="pt")
    batch = {name: values[None] for name, values in batch.items()}
    back = type(model).from_pretrained(lmkit.convert("theirs", "back", to="hf"))
    for peer in (model, back):
        expected = peer(**batch).logits[0].softmax(0).tolist()
        assert lmkit.load("theirs").predict(question)["scores"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "file", "key", "value"),
    [
        ("gpt2", "config", "embd_pdrop", 0.3),
        ("gpt2", "config", "never_heard_of", False),
        ("bart", "config", "encoder_layerdrop", 0.1),
        ("bart", "config", "normalize_before", True),
        ("bart", "config", "pruned_heads", {"0": [1]}),
        ("gpt2", "tokenizer_config", "truncation_side", "left"),
        ("gpt2", "tokenizer_config", "never_heard_of", 1),
        ("gpt2", "generation_config", "never_heard_of", 1),
        ("gpt2", "generation_config", "forced_bos_token_id", 5),
        ("gpt2", "generation_config", "guidance_scale", 1.5),
    ],
)
def test_a_setting_that_is_not_applied_is_named(kind, file, key, value, cli):
    random_peer(kind, "theirs")
    assert "does not apply" not in cli("inspect theirs").err
    edit(f"theirs/{file}.json", **{key: value})
    assert f"settings of {file}.json: {key} = {json.dumps(value)}" in cli("inspect theirs").err


@pytest.mark.hub
def test_a_published_gpt_stops_at_any_of_its_end_tokens(hub, cli):
    name, prompt = hub("distilbert/distilgpt2"), "The old bridge over the river was"
    assert "does not apply" not in cli("convert --to hf", name, "copy").err
    edit("copy/generation_config.json", eos_token_id=[13, 50256], max_length=60)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained("copy")
    expected = tokenizer.decode(peer.generate(**tokenizer(prompt, return_tensors="pt"))[0])
    assert prompt + lmkit.load("copy").generate(prompt) == expected
    assert expected.count(".") == 1


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_an_answer_never_parts_a_character_from_its_marks(kind):
    published(kind, "ForQuestionAnswering")
    model = lmkit.load("theirs")
    for context in ("cafe\u0301 au lait", "नमस्ते दुनिया", "a 👩‍🔬 in 🇫🇷", "東京の猫", "น้ำที่นี่"):
        characters = regex.findall(r"\X", context)
        ends = range(len(characters) + 1)
        whole = {"".join(characters[start:end]) for start in ends for end in ends}
        found = model.predict(("Who?", context), nbest=400)["nbest"]
        assert found
        assert {each["answer"] for each in found} <= whole


def test_an_exported_tagger_gets_the_tokens_that_it_learned(cli):
    published("roberta", "ForMaskedLM")
    words = ["The", "cat", "saw"]
    write_lines("rows.conll", [f"{word} {tag}" for word, tag in zip(words, "OXO", strict=True)])
    cli("finetune --task tagging --model theirs --train rows.conll --max-update 1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        lmkit.convert("checkpoints", "back", to="hf")
    )
    learned = DataFolder(Path("checkpoints/lmkit-data")).open("train")["text"][0].tolist()
    assert tokenizer(words, is_split_into_words=True)["input_ids"][1:-1] == learned


def test_what_transformers_would_read_otherwise_is_pointed_out(cli):
    published("bert", "ForSequenceClassification", id2label={0: "no", 1: "no", 2: "yes"})
    result = cli("predict --model theirs --input", write_lines("in", ["cat [SEP] owl"]))
    assert "has [SEP], which is read as plain text" in result.err
    assert list(json.loads(result.out)["scores"]) == ["no#0", "no#1", "yes"]


def test_data_from_before_a_marker_was_kept_whole_still_trains(cli):
    published("bert", "ForMaskedLM")
    edit(
        "theirs/tokenizer_config.json",
        additional_special_tokens=["[E1]"],
        split_special_tokens=True,
    )
    cli("preprocess --tokenizer theirs --train", write_lines("text", TEXTS))
    edit("theirs/tokenizer_config.json", split_special_tokens=False)
    assert "has any [E1] in pieces" in cli("pretrain --model theirs --max-update 1").err
