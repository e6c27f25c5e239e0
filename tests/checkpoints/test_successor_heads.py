"""Each head of each later family, against transformers: as published, and as exported."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers.processors import TemplateProcessing

import lmkit
from tests.peers import SUCCESSORS, random_peer, set_generation
from tests.support import write_lines

ENCODERS = ["albert", "deberta", "modernbert", "distilbert", "xlm-roberta", "camembert", "mpnet"]
ENCODERS += ["electra"]
OPENING = dict.fromkeys(["t5", "mt5"], ())
BETWEEN = dict.fromkeys(["xlm-roberta", "camembert", "mpnet", "mbart"], (2, 2))


def inputs(kind, first, second=None):
    ids = [*OPENING.get(kind, [0]), *first]
    segments = [0] * (len(ids) + 1)
    ids += [2] if second is None else [*BETWEEN.get(kind, [2]), *second, 2]
    segments += [1] * (len(ids) - len(segments))
    given = {"input_ids": ids} | (
        {"token_type_ids": segments} if kind in ("albert", "electra") else {}
    )
    return {name: torch.tensor([each]) for name, each in given.items()}


def published_and_exported(kind, head, **settings):
    """The peer, and what lmkit loads. Its export has to be the same model."""
    name = SUCCESSORS[kind][0].removesuffix("Config") + head
    peer = random_peer(kind, Path("model"), name, **settings)
    back, report = type(peer).from_pretrained(
        lmkit.convert("model", "out", to="hf"), output_loading_info=True
    )
    assert not report["missing_keys"]
    given = inputs(kind, [5, 9], [7])
    given = {k: v[None] for k, v in given.items()} if "Choice" in head else given
    torch.testing.assert_close(back(**given)[0], peer(**given)[0])
    return peer, lmkit.load("model")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in (*ENCODERS, "mbart", "t5", "mt5")),
        ("modernbert", {"classifier_pooling": "mean"}),
    ],
    ids=str,
)
def test_classifiers(kind, settings):
    peer, model = published_and_exported(
        kind, "ForSequenceClassification", num_labels=3, **settings
    )
    found = model.predict([("w5 w6", "w7"), ("w8", "w9 w10 w11")])
    for ours, pair in zip(found, [([5, 6], [7]), ([8], [9, 10, 11])], strict=True):
        theirs = peer(**inputs(kind, *pair)).logits[0].softmax(0).tolist()
        assert list(ours["scores"].values()) == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("kind", [*ENCODERS, "t5", "mt5"])
def test_taggers(kind):
    peer, model = published_and_exported(kind, "ForTokenClassification", num_labels=9)
    ids = list(range(5, 30))
    best = peer(**inputs(kind, ids)).logits[0, -len(ids) - 1 : -1].argmax(1).tolist()
    assert model.predict({"words": [f"w{n}" for n in ids]})["tags"] == [f"LABEL_{n}" for n in best]


@pytest.mark.parametrize("kind", [*ENCODERS, "mbart", "t5"])
def test_answers(kind):
    peer, model = published_and_exported(kind, "ForQuestionAnswering")
    found = peer(**inputs(kind, [5], range(10, 22)))
    starts, ends = (each[0, -13:-1].tolist() for each in (found.start_logits, found.end_logits))
    best = max(starts[a] + ends[b] for a in range(12) for b in range(a, 12))
    ours = model.predict({"question": "w5", "context": " ".join(f"w{n}" for n in range(10, 22))})
    assert ours["score"] == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize("kind", ENCODERS)
def test_choices(kind):
    peer, model = published_and_exported(kind, "ForMultipleChoice")
    each = [inputs(kind, [5, 6], [choice]) for choice in (7, 8, 9)]
    logits = peer(**{name: torch.stack([x[name] for x in each], 1) for name in each[0]}).logits
    ours = model.predict({"context": "w5 w6", "choices": ["w7", "w8", "w9"]})
    assert ours["scores"] == pytest.approx(logits[0].softmax(0).tolist(), abs=1e-5)


def test_electras_discriminator_is_a_body_to_fine_tune(cli):
    peer = random_peer("electra", Path("model"), "ElectraForPreTraining")
    theirs = peer.electra(**inputs("electra", [5, 9])).last_hidden_state[0].mean(0).detach()
    np.testing.assert_allclose(lmkit.load("model").encode("w5 w9"), theirs, atol=1e-5)
    write_lines("rows.csv", ["text,label", "w5,a", "w6,b"])
    tuning = cli("finetune --task classification --model model --train rows.csv --max-update 1")
    assert "discriminator" not in tuning.err


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mbart", {"decoder_start_token_id": 2, "forced_bos_token_id": 9}),
        (
            "marian",
            {"bad_words_ids": [[1], [2]], "suppress_tokens": [7], "renormalize_logits": True},
        ),
        ("m2m_100", {"decoder_start_token_id": 2, "forced_bos_token_id": 9}),
        ("pegasus", {"length_penalty": 0.6, "forced_eos_token_id": 2}),
        ("t5", {}),
        ("mt5", {"no_repeat_ngram_size": 2}),
    ],
)
def test_beam_search(kind, settings, cli):
    # transformers' cache fails for a T5 whose decoder is the deeper stack.
    random_peer(kind, Path("model"), **{"num_layers": 3} if "t5" in kind else {})
    search = {"num_beams": 3, "min_new_tokens": 5, "max_new_tokens": 24, "eos_token_id": 2}
    set_generation(Path("model"), search | {"decoder_start_token_id": 1} | settings)
    sources = [list(range(5, 35)), [9], [30, 6, 6, 11]]
    write_lines("in", [" ".join(f"w{n}" for n in each) for each in sources])
    result = cli("generate --model model --input in --format jsonl")
    assert "does not apply" not in result.err
    for folder in ("model", lmkit.convert("model", "out", to="hf")):
        peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        for source, ours in zip(sources, map(json.loads, result.lines), strict=True):
            ids = torch.tensor([[0] * (kind in ("mbart", "m2m_100")) + source + [2]])
            theirs = peer.generate(ids, return_dict_in_generate=True, output_scores=True)
            assert ours["text"].split() == [f"w{n}" for n in theirs.sequences[0].tolist() if n >= 5]
            assert ours["score"] == pytest.approx(theirs.sequences_scores.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "name", "dense"),
    [
        ("distilbert", "DistilBertModel", {}),
        ("t5", "T5EncoderModel", {"bias": False, "activation_function": torch.nn.Identity()}),
        ("mpnet", "MPNetModel", None),
        ("modernbert", "ModernBertModel", None),
    ],
)
def test_sentence_transformers_modules_load_train_and_export(kind, name, dense):
    random_peer(kind, Path("body"), name)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    Path("body/tokenizer_config.json").write_text(json.dumps(settings))
    body = modules.Transformer("body")
    body.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "$A </s>" if kind == "t5" else "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    later = [] if dense is None else [modules.Dense(32, 7, **dense)]
    peer = SentenceTransformer(modules=[body, modules.Pooling(32), *later, modules.Normalize()])
    peer.save("model")
    texts = ["w5 w6 w7", "w20"]

    def vectors(folder):
        return [each["embedding"] for each in lmkit.load(folder).predict(texts)]

    np.testing.assert_allclose(vectors("model"), peer.encode(texts), atol=1e-5)
    write_lines("pairs.csv", ["text1,text2,score", "w5,w6,1", "w7 w8,w9,0"])
    run = lmkit.finetune(model="model", task="embedding", train="pairs.csv", max_update=2, lr=1e-4)
    assert 0 < np.abs(vectors(run) - peer.encode(texts)).max() < 0.05
    back = SentenceTransformer(str(lmkit.convert(run, "out", to="hf")))
    np.testing.assert_allclose(vectors(run), back.encode(texts), atol=1e-5)


@pytest.mark.parametrize("table", ["shared", "decoder.embed_tokens"])
def test_flan_t5s_own_output_table_is_kept_through_lora(table):
    peer = random_peer("t5", Path("model"), tie_word_embeddings=False)
    peer.lm_head.weight = torch.nn.Parameter(torch.randn(40, 32))
    weights = {k: v for k, v in peer.state_dict().items() if "embed_tokens" not in k}
    weights[f"{table}.weight"] = weights.pop("shared.weight")
    save_file(weights, "model/model.safetensors")
    write_lines("pairs.csv", ["source,target", "w5 w6,w7"])
    run = lmkit.finetune(
        model="model", task="seq2seq", train="pairs.csv", lora_rank=2, max_update=2
    )
    back = type(peer).from_pretrained(lmkit.convert(run, "out", to="hf"))
    assert torch.equal(back.lm_head.weight, peer.lm_head.weight)
    loss = back(torch.tensor([[5, 6, 2]]), labels=torch.tensor([[7, 2]])).loss.item()
    assert lmkit.load(run).score("w5 w6", "w7")["nll_loss"] == pytest.approx(loss, abs=1e-4)


def test_a_whole_t5_is_not_exported_as_sentence_transformers_would_read_it_otherwise(cli):
    random_peer("t5", Path("model"))
    write_lines("pairs.csv", ["text1,text2,score", "w5,w6,1", "w7 w8,w9,0"])
    cli("finetune --model model --task embedding --train pairs.csv --max-update 1")
    assert "no head for embedding" in cli.fails("convert --to hf checkpoints out")


def test_bertscore_scores_every_word_where_no_token_opens_a_text():
    random_peer("t5", Path("model"), "T5EncoderModel")
    files = {"sys": write_lines("sys", ["w5", ""]), "ref": write_lines("ref", ["w5", "w6"])}
    scores = lmkit.score(metric="bertscore", bertscore_model="model", bertscore_layer=2, **files)
    assert scores["bertscore"] == pytest.approx(50, abs=1e-3)
