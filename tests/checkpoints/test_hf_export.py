"""Models that lmkit trained, as transformers and CTranslate2 run them."""

import json
from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import torch
import transformers

import lmkit
from lmkit.checkpoints.loading import load_bundle
from lmkit.data.examples import joined, pack, pack_sources
from tests.support import corpus_text, sentences, write_lines

TEXTS = [*sentences(3, seed=5), "Zoë's  fox, 12 élans!"]
SIZE = {"layers": 2, "width": 32, "heads": 2, "positions": 128}
BRIEFLY = {"max_update": 4, "batch_size": 4, "lr": 3e-3}
LM_CLASSES = {"gpt": "CausalLM", "gpt2": "CausalLM", "bart": "Seq2SeqLM"}
ROWS = [
    {"text1": a, "text2": b, "label": str(n % 3)}
    for n, (a, b) in enumerate(zip(TEXTS, TEXTS[::-1], strict=True))
]


def pretrain(arch, tokenizer="unigram"):
    Path("corpus.txt").write_text(corpus_text(20))
    lmkit.preprocess(train="corpus.txt", tokenizer_type=tokenizer, vocab_size=300)
    return lmkit.pretrain(arch=arch, **SIZE, **BRIEFLY, tokens_per_sample=32)


def tune(model, task, rows, **options):
    write_lines("rows.jsonl", map(json.dumps, rows))
    return lmkit.finetune(
        model=model, task=task, train="rows.jsonl", save_dir=task, **BRIEFLY | options
    )


def exported(run, kind):
    folder = lmkit.convert(run, f"{run}-hf", to="hf")
    auto = getattr(transformers, f"AutoModel{kind and 'For'}{kind}")
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("arch", "kind"),
    [
        ("gpt", "bpe"),
        ("gpt2", "byte-bpe"),
        ("bert", "unigram"),
        ("bert", "wordpiece"),
        ("roberta", "wordpiece"),
        ("roberta", "byte-bpe"),
        ("albert", "unigram"),
        ("deberta", "wordpiece"),
        ("modernbert", "byte-bpe"),
        ("bart", "unigram"),
        ("bart", "wordpiece"),
    ],
)
def test_pretrained_and_fine_tuned_give_the_same_ids_and_logits(arch, kind):
    run = pretrain(arch, kind)
    peer, tokenizer = exported(run, LM_CLASSES.get(arch, "MaskedLM"))
    bundle = load_bundle(str(run))
    for text, ids in zip(TEXTS, bundle.tokenizer.encode(TEXTS), strict=True):
        sequence = bundle.family.frame(bundle.tokenizer, [joined(ids)])
        theirs = tokenizer(text, return_tensors="pt")
        assert theirs["input_ids"][0].tolist() == list(
            sequence.ids if arch != "bart" else sequence.source
        )
        logits = bundle.model.logits(bundle.model(pack([sequence]), pack_sources([sequence])))
        torch.testing.assert_close(logits, peer(**theirs).logits[0], atol=1e-4, rtol=0)
    masked = f"The {tokenizer.mask_token} sees."
    texts = [masked, "plain", "", masked * 2]
    theirs = tokenizer(texts, add_special_tokens=False).input_ids
    assert bundle.tokenizer.encode_with_masks(texts) == theirs

    tuned = tune(run, "classification", ROWS, lora_rank=2 if kind == "wordpiece" else None, lr=0.02)
    peer, tokenizer = exported(tuned, "SequenceClassification")
    batch = tokenizer(TEXTS, TEXTS[::-1], padding=True, return_tensors="pt")
    theirs = [
        dict(zip(peer.config.id2label.values(), row, strict=True))
        for row in peer(**batch).logits.softmax(1).tolist()
    ]
    for model in (tuned, f"{tuned}-hf"):
        for ours, expected in zip(lmkit.load(model).predict(ROWS), theirs, strict=True):
            assert ours["scores"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("arch", ["bart", "gpt2"])
def test_generation_settings_carry_over(arch):
    rows = [{"source": text, "target": " ".join(text.split()[:3])} for text in TEXTS]
    search = {
        "beam": 3,
        "no_repeat_ngram": 2 * (arch == "bart"),
        "min_len": 3,
        "max_len": 12,
        "lenpen": 2.0,
    }
    run = tune(pretrain(arch), "seq2seq", rows, **search, max_update=30, lossy_targets=True)
    peer, tokenizer = exported(run, LM_CLASSES[arch])
    ours = lmkit.load(run).generate(TEXTS)
    for text, expected in zip(TEXTS, ours, strict=True):
        prompt = tokenizer(text, return_tensors="pt")
        output = peer.generate(**prompt)[0, 0 if arch == "bart" else prompt["input_ids"].size(1) :]
        assert tokenizer.decode(output, skip_special_tokens=True) == expected

    ctranslate2.converters.TransformersConverter(f"{run}-hf").convert("ct2")
    if arch == "bart":
        source, target = (tokenizer.tokenize(TEXTS[n], add_special_tokens=True) for n in (0, 1))
        (scored,) = ctranslate2.Translator("ct2").score_batch([source], [target[:-1]])
        loss = lmkit.load(run).score(TEXTS[0], TEXTS[1])["nll_loss"]
        assert -np.mean(scored.log_probs[1:]) == pytest.approx(loss, abs=1e-3)


def test_other_heads(pretrained):
    bert, words = pretrained("bert"), ["The", "owl", "sees"]
    run = tune(
        pretrained("gpt"),
        "regression",
        [{"text": t, "value": 100 * n} for n, t in enumerate(TEXTS)],
    )
    peer, tokenizer = exported(run, "SequenceClassification")
    value = peer(**tokenizer(TEXTS[0], return_tensors="pt")).logits.item()
    assert lmkit.load(run).predict(TEXTS[0])["value"] == pytest.approx(value, rel=1e-4)

    question = {"question": "Who?", "context": TEXTS[0], "answer": "The"}
    for task, kind, row in (
        ("tagging", "TokenClassification", {"words": words, "tags": ["O", "B-X", "O"]}),
        ("span-qa", "QuestionAnswering", question),
        ("multiple-choice", "MultipleChoice", {"context": "Who?", "choices": words, "label": 1}),
    ):
        exported(tune(bert, task, [row]), kind)
        assert lmkit.load(f"{task}-hf").predict(row) == lmkit.load(task).predict(row)
    exported(tune(bert, "embedding", ROWS, pooling="max", normalize=True), "")
    assert lmkit.load("embedding-hf").predict("owl") == lmkit.load("embedding").predict("owl")


def test_a_model_with_no_counterpart_is_refused(cli, pretrained):
    pairs = [{"source": "cat", "target": "dog"}]
    for model, task, rows, options, reason in (
        ("bert", "seq2seq", pairs, {}, "two-stream"),
        ("bart", "translation", pairs, {"stage": 1, "source_layers": 1}, "vocabulary of their own"),
        ("gpt", "regression", ROWS, {}, "both orders"),
        ("bart", "tagging", [{"words": ["a"], "tags": ["O"]}], {}, "no head for tagging"),
        ("bert", "classification", ROWS, {"bilstm": True}, "BiLSTM"),
    ):
        assert reason in cli.fails(
            "convert --to hf", tune(pretrained(model), task, rows, **options), "out"
        )
        assert not Path("out").exists()
    assert "sinusoidal" in cli.fails("convert --to hf", pretrain("transformer"), "out")
