import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from lmkit import LmkitError
from lmkit.kernels.vocabulary_loss import vocabulary_loss
from lmkit.loading.locate import load_bundle, load_tokenizer
from lmkit.models.hf_layout import hf_layouts
from lmkit.nn.packed import Packed
from tests.peers import KINDS, VOCABULARY, padded, random_peer

TEXTS = [
    "Hello world! Naïve café prices rose 3.5% in 東京.",
    "A short one.",
    " Two  spaces\nand a break",
]


def both_outputs(bundle, peer, inputs, sources):
    """Our states, and their logits at the same tokens."""
    tokens = Packed.of(inputs)
    ids, real = padded(inputs, peer.config.to_dict().get("pad_token_id") or 0)
    if bundle.config.decoder_layers:
        source_ids, source_real = padded(sources)
        theirs = peer(source_ids, source_real.long(), decoder_input_ids=ids).logits
        return bundle.model(tokens, Packed.of(sources)), theirs[real]
    extra = {}
    if bundle.config.segments == 2:
        extra["token_type_ids"] = (torch.arange(ids.size(1)) > 2).long().expand_as(ids)
        tokens = replace(tokens, segments=extra["token_type_ids"][real])
    return bundle.model(tokens), peer(ids, attention_mask=real.long(), **extra)[0][real]


def assert_same_gradients(bundle, peer, states, their_logits, tolerance):
    model, head = bundle.model, bundle.model.vocabulary_head
    targets = torch.arange(len(states)) * 7 % VOCABULARY
    loss, _ = vocabulary_loss(head.transform(states), model.embedding.weight, head.bias, targets)
    (loss / len(targets)).backward()
    F.cross_entropy(their_logits, targets).backward()
    layout = hf_layouts()[peer.config.model_type]
    named = peer.named_parameters(remove_duplicate=False)
    theirs = {name.removeprefix(layout.prefix): weight.grad for name, weight in named}
    used = [(name, weight) for name, weight in model.named_parameters() if weight.grad is not None]
    assert len(used) >= len(list(model.parameters())) - 4
    for name, weight in used:
        expected = torch.cat([theirs[part] for part in layout.names(name)])
        expected = expected.T if layout.is_transposed(name, expected.ndim) else expected
        scale = max(expected.abs().max().item(), 1)
        torch.testing.assert_close(weight.grad, expected, rtol=0, atol=tolerance * scale, msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_small_models_agree_in_logits_and_gradients(kind, tmp_path):
    peer = random_peer(kind, tmp_path)
    bundle = load_bundle(str(tmp_path))
    rng = np.random.default_rng(0)
    inputs = [rng.integers(5, VOCABULARY, size) for size in (9, 60, 1, 4, 4, 5, 58, 3)]
    states, theirs = both_outputs(bundle, peer, inputs, inputs[::-1])
    torch.testing.assert_close(bundle.model.logits(states), theirs, rtol=0, atol=1e-4)
    assert_same_gradients(bundle, peer, states, theirs, 1e-4)


def test_next_sentence_head_agrees(tmp_path):
    peer = random_peer("bert", tmp_path)
    model, ids = load_bundle(str(tmp_path)).model, [0, 7, 8, 2, 9, 2]
    ours = model.heads["sentence"](model.pooler(model(Packed.of([ids]))[:1]))
    torch.testing.assert_close(ours, peer(torch.tensor([ids])).seq_relationship_logits)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("facebook/bart-base", "AutoModelForSeq2SeqLM"),
    ],
)
def test_published_models_agree(name, loader, hub):
    bundle = load_bundle(hub(name))
    peer = getattr(transformers, loader).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert bundle.tokenizer.encode(TEXTS) == tokenizer(TEXTS, add_special_tokens=False).input_ids
    inputs = tokenizer(TEXTS).input_ids
    states, theirs = both_outputs(bundle, peer, inputs, inputs)
    torch.testing.assert_close(bundle.model.logits(states), theirs, rtol=0, atol=1e-3)
    assert_same_gradients(bundle, peer, states, theirs, 1e-3)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
        ("facebook/bart-base", ["vocab.json", "merges.txt"]),
    ],
)
def test_tokenizer_from_its_lists_alone(name, files, hub, tmp_path):
    from huggingface_hub import hf_hub_download

    for file in ["config.json", *files]:
        (tmp_path / file).symlink_to(hf_hub_download(hub(name), file))
    built, published = load_tokenizer(str(tmp_path)), load_tokenizer(name)
    assert built.encode(TEXTS) == published.encode(TEXTS)
    assert built.ids == published.ids


@pytest.mark.hub
def test_mask_in_input_is_encoded_as_transformers_does(hub):
    text = "The <mask> sat on<mask> mat <mask>"
    theirs = transformers.AutoTokenizer.from_pretrained(hub("facebook/bart-base"))
    ours = load_tokenizer("facebook/bart-base").encode_with_masks(text)
    assert ours == theirs(text, add_special_tokens=False).input_ids


def test_loading_does_not_import_transformers(tmp_path):
    random_peer("bart", tmp_path)
    code = (
        "import sys, lmkit; lmkit.load('.').generate(''); assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_body_weight_is_refused(tmp_path):
    random_peer("bert", tmp_path)
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    del weights["bert.encoder.layer.1.output.dense.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(LmkitError, match=r"lacks 1 weights, such as encoder\.layer\.1\.output"):
        load_bundle(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "of the type 't5'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"hidden_size": 64}, "has the shape"),
        ({"hidden_act": "swish"}, "swish"),
        ({"num_hidden_layers": 10**9}, "at most"),
    ],
)
def test_models_that_lmkit_cannot_build_are_refused(change, message, tmp_path):
    random_peer("bert", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(LmkitError, match=message):
        load_bundle(str(tmp_path))
