"""Tokenizers that come as SentencePiece models, and mBART's languages, against transformers."""

import io
import json
import shutil
from functools import cache
from pathlib import Path

import ctranslate2
import pytest
import sentencepiece
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

import lmkit
from lmkit.checkpoints.loading import load_tokenizer
from tests.peers import random_peer, set_generation
from tests.support import sentences, write_lines

TEXTS = [
    *sentences(3, seed=9),
    "  The ``Owl''  sees\tthe ﬁve ÉLANS, 12½ of them! ",
    "Die Eule\nsieht 東京 und Москва.",
]
GERMAN = [f"Die {a} sieht {b} am Fluß." for a in ("Eule", "Katze") for b in ("Füchse", "Bienen")]
_ALBERT = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
_DEBERTA = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]"}
_DEBERTA |= {"bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
_T5 = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
MODELS = {
    "AlbertTokenizer": ("albert", "spiece", _ALBERT | {"control_symbols": "[CLS],[SEP],[MASK]"}),
    "DebertaV2Tokenizer": ("deberta", "spm", _DEBERTA),
    "XLMRobertaTokenizer": ("xlm-roberta", "sentencepiece.bpe", {}),
    "CamembertTokenizer": ("camembert", "sentencepiece.bpe", {}),
    "MBartTokenizer": ("mbart", "sentencepiece.bpe", {}),
    "MBart50Tokenizer": ("mbart", "sentencepiece.bpe", {}),
    "T5Tokenizer": ("t5", "spiece", _T5),
    "PegasusTokenizer": ("pegasus", "spiece", _T5),
}


@cache
def trained(german=False, **options):
    model, lines = io.BytesIO(), GERMAN * 9 if german else sentences(200)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, 'five élans 12 "of" them!']),
        model_writer=model,
        vocab_size=90,
        hard_vocab_limit=False,
        character_coverage=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def folder_with(name, **settings):
    kind, file, options = MODELS[name]
    peer = random_peer(kind, folder := Path("model"), vocab_size=200)
    (folder / "tokenizer.json").unlink()
    (folder / f"{file}.model").write_bytes(trained(**options))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name} | settings))
    return peer, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in MODELS),
        ("AlbertTokenizer", {"do_lower_case": False, "keep_accents": True}),
        ("DebertaV2Tokenizer", {"do_lower_case": True, "split_by_punct": True}),
        ("XLMRobertaTokenizer", {"add_prefix_space": False}),
    ],
    ids=str,
)
def test_ids_from_the_model_file_from_tokenizer_json_and_from_an_export(name, settings, caplog):
    _, theirs = folder_with(name, **settings)
    shutil.copytree("model", "saved")
    theirs.save_pretrained("saved")
    for folder in ("model", "saved"):
        ours = load_tokenizer(folder)
        assert ours.encode(TEXTS) == theirs(TEXTS, add_special_tokens=False).input_ids
        assert (ours["pad"], ours["eos"]) == (theirs.pad_token_id, theirs.sep_token_id or 1)
        assert ours.ids.get("mask") == theirs.mask_token_id
        assert ours["eos"] not in ours.encode([f"a{ours.roles['eos']} b"])[0]
        back = transformers.AutoTokenizer.from_pretrained(
            lmkit.convert(folder, f"{folder}2", to="hf")
        )
        assert back(TEXTS, TEXTS[::-1]).input_ids == theirs(TEXTS, TEXTS[::-1]).input_ids
    assert "WARNING" not in "".join(x for x in caplog.text.splitlines() if " lmkit:" in x)


def generated(peer, tokenizer, **search):
    found = peer.generate(**tokenizer(TEXTS[:3], padding=True, return_tensors="pt"), **search)
    return [text.strip() for text in tokenizer.batch_decode(found, skip_special_tokens=True)]


def tuned_and_exported(*options, cli):
    write_lines("pairs.en", TEXTS[:3])
    write_lines("pairs.de", GERMAN[:3])
    cli("preprocess --trainpref pairs -s en -t de --tokenizer model")
    tuning = "finetune data-bin --model model --max-update 2 --beam 2 --max-len 6 --lossy-targets"
    cli(tuning, *options)
    folder = lmkit.convert("checkpoints", "out", to="hf")
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours = lmkit.load("checkpoints")
    assert [text.strip() for text in ours.generate(TEXTS[:3])] == generated(peer, tokenizer)
    assert lmkit.load(folder).generate(TEXTS[:3]) == ours.generate(TEXTS[:3])
    batch = tokenizer(TEXTS[0], text_target=GERMAN[0], return_tensors="pt")
    losses = -peer(**batch).logits[0].log_softmax(1).gather(1, batch.labels.T)
    given = type(tokenizer).__name__ in ("MBart50Tokenizer", "M2M100Tokenizer", "NllbTokenizer")
    loss = ours.score(TEXTS[0], GERMAN[0])["nll_loss"]
    assert loss == pytest.approx(losses[given:].mean().item(), abs=1e-4)
    return tokenizer


@pytest.mark.parametrize("name", ["MBartTokenizer", "MBart50Tokenizer"])
def test_mbart_reads_and_writes_the_chosen_languages(name, cli):
    peer, tokenizer = folder_with(name)
    # As published, where only config.json names the class.
    config = json.loads(Path("model/config.json").read_text()) | {"tokenizer_class": name}
    Path("model/config.json").write_text(json.dumps(config))
    Path("model/tokenizer_config.json").write_text("{}")
    search = {"num_beams": 2, "max_new_tokens": 8, "decoder_start_token_id": 2, "eos_token_id": 2}
    set_generation(Path("model"), search)
    peer, tokenizer.src_lang = type(peer).from_pretrained("model"), "ro_RO"
    key = "forced_bos_token_id" if "50" in name else "decoder_start_token_id"
    theirs = generated(peer, tokenizer, **{key: tokenizer.convert_tokens_to_ids("de_DE")})
    command = ["generate --model model --input", write_lines("in", TEXTS[:3])]
    assert [
        x.strip() for x in cli(*command, "--source-lang ro_RO --target-lang de").lines
    ] == theirs
    assert "-lang xx: the model has only" in cli.fails(*command, "-t xx")

    exported = tuned_and_exported("-s fr_XX", cli=cli)
    assert (exported.src_lang, exported.tgt_lang) == ("fr_XX", "de_DE")
    again = "finetune data-bin --model model --max-update 2 --beam 2 --max-len 6 -s fr -t ro"
    assert "--target-lang was de_DE and is now ro_RO" in cli.fails(again)


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [("M2M100Tokenizer", "ro", "de"), ("NllbTokenizer", "ron_Latn", "deu_Latn")],
)
def test_m2m_100_and_nllb_translate_between_the_chosen_languages(name, source, target, cli):
    peer = random_peer("m2m_100", folder := Path("model"), vocab_size=300)
    (folder / "tokenizer.json").unlink()
    (folder / "sentencepiece.bpe.model").write_bytes(model := trained(model_type="bpe"))
    reader = sentencepiece.SentencePieceProcessor(model_proto=model)
    pieces = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        *map(reader.id_to_piece, range(len(reader) - 1, 2, -1)),
    ]
    languages = ["deu_Latn", "eng_Latn", "ron_Latn"]
    if name == "M2M100Tokenizer":
        (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(pieces)}))
        languages = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
    own = getattr(transformers, name).from_pretrained(folder, additional_special_tokens=languages)
    own.save_pretrained(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, src_lang=source)
    assert (
        load_tokenizer("model").encode(TEXTS) == theirs(TEXTS, add_special_tokens=False).input_ids
    )

    search = {"num_beams": 2, "max_new_tokens": 8, "decoder_start_token_id": 2, "eos_token_id": 2}
    set_generation(folder, search | {"suppress_tokens": list(range(len(pieces) + 100, 300))})
    token = target if "_" in target else f"__{target}__"
    peer = type(peer).from_pretrained(folder)
    expected = generated(peer, theirs, forced_bos_token_id=theirs.convert_tokens_to_ids(token))
    command = ["generate --model model --input", write_lines("in", TEXTS[:3])]
    assert [x.strip() for x in cli(*command, f"-s {source} -t {target}").lines] == expected
    assert "name the language to write with --target-lang" in cli.fails(*command)

    theirs.tgt_lang = target
    batch = theirs(TEXTS[0], text_target=GERMAN[0], return_tensors="pt")
    losses = -peer(**batch).logits[0].log_softmax(1).gather(1, batch.labels.T)
    files = {"input": write_lines("one", TEXTS[:1]), "ref": write_lines("ref", GERMAN[:1])}
    scores = lmkit.score(model="model", source_lang=source, target_lang=target, **files)
    assert scores["nll_loss"] == pytest.approx(losses[1:].mean().item(), abs=1e-4)
    assert "--target-lang" in cli.fails("score --model model --input one --ref ref")

    exported = tuned_and_exported(f"-s {source} -t {target}", cli=cli)
    assert (type(exported), exported.src_lang, exported.tgt_lang) == (type(theirs), source, target)
    assert exported(TEXTS).input_ids == theirs(TEXTS).input_ids


def test_marian_splits_each_side_in_its_own_way(cli):
    models, numbers = {"source": trained(), "target": trained(german=True)}, {}
    pieces = ["<s>", "<pad>", "</s>", "<unk>", ">>deu<<"]
    for model in models.values():
        reader = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces += map(reader.id_to_piece, range(len(reader)))
    for piece in pieces:
        numbers.setdefault(piece, len(numbers))
    peer = random_peer("marian", folder := Path("model"), vocab_size=len(numbers))
    (folder / "tokenizer.json").unlink()
    for side, model in models.items():
        (folder / f"{side}.spm").write_bytes(model)
    (folder / "vocab.json").write_text(json.dumps(numbers))
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_tokenizer("model")
    texts = [*TEXTS, ">>deu<< The owl sees."]
    assert ours.for_sources.encode(texts) == theirs(texts, add_special_tokens=False).input_ids
    assert ours.encode(GERMAN) == theirs(text_target=GERMAN, add_special_tokens=False).input_ids
    assert ours.encode(TEXTS[:1]) != ours.for_sources.encode(TEXTS[:1])
    found = lmkit.load("model").generate(TEXTS[:3], max_len=6)
    assert [text.strip() for text in found] == generated(peer, theirs, max_new_tokens=7)
    assert tuned_and_exported(cli=cli)(texts).input_ids == theirs(texts).input_ids
    refusal = cli.fails("predict --task features --model model --input pairs.en")
    assert "can do --task seq2seq and translation, but not features" in refusal


def test_a_tuned_marian_writes_the_same_in_ctranslate2(cli):
    """As in OPUS-MT, the last token is the padding, whose vector is zero."""
    reader = sentencepiece.SentencePieceProcessor(model_proto=trained())
    pieces = dict.fromkeys(["</s>", "<unk>", *map(reader.id_to_piece, range(len(reader))), "<pad>"])
    pad, folder = len(pieces) - 1, Path("model")
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0}
    peer = random_peer("marian", folder, vocab_size=len(pieces), **ids, forced_eos_token_id=0)
    peer.get_input_embeddings().weight.data[pad] = 0
    peer.save_pretrained(folder)
    set_generation(folder, ids | {"bad_words_ids": [[pad]], "renormalize_logits": True})
    (folder / "tokenizer.json").unlink()
    for side in ("source", "target"):
        (folder / f"{side}.spm").write_bytes(trained())
    (folder / "vocab.json").write_text(json.dumps({piece: n for n, piece in enumerate(pieces)}))
    write_lines("pairs.a", sentences(20)), write_lines("pairs.b", sentences(20, seed=1))
    cli("finetune --model model --trainpref pairs -s a -t b --max-update 4 --lr 2e-2")
    assert "CTranslate2" not in cli("convert --to hf checkpoints tuned").err
    ctranslate2.converters.TransformersConverter("tuned").convert("ct2")
    tokenizer, (source, target) = transformers.AutoTokenizer.from_pretrained("tuned"), TEXTS[:2]
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    logits = transformers.MarianMTModel.from_pretrained("tuned")(**batch).logits[0, :, :pad]
    ours = logits.log_softmax(1).gather(1, batch["labels"].T).flatten().tolist()
    sides = [tokenizer.convert_ids_to_tokens(batch[name][0]) for name in ("input_ids", "labels")]
    (theirs,) = ctranslate2.Translator("ct2").score_batch([sides[0]], [sides[1][:-1]])
    assert theirs.log_probs == pytest.approx(ours, abs=1e-4)
