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

from lmkit import LmkitError, convert
from lmkit.checkpoints.loading import load_bundle, load_tokenizer
from lmkit.kernels.vocabulary_loss import vocabulary_loss
from lmkit.models.hf_layout import hf_layouts
from lmkit.nn.packed import PackedTokens
from tests.peers import KINDS, SUCCESSORS, VOCABULARY, padded, random_peer

STATES = {"output_hidden_states": True}
TEXTS = [
    "Hello world! Naïve café prices rose 3.5% in 東京.",
    "A short one.",
    " Two  spaces\nand a break",
]


def both_outputs(bundle, peer, inputs, sources):
    """Our states, and their states and logits at the same tokens."""
    tokens = PackedTokens.of(inputs)
    ids, real = padded(inputs, peer.config.to_dict().get("pad_token_id") or 0)
    if bundle.config.decoder_layers:
        source_ids, source_real = padded(sources)
        found = peer(source_ids, source_real.long(), decoder_input_ids=ids, **STATES)
        states = bundle.model(tokens, PackedTokens.of(sources))
        return states, found.decoder_hidden_states[-1][real], found.logits[real]
    extra = {}
    if bundle.config.segments == 2:
        extra["token_type_ids"] = (torch.arange(ids.size(1)) > 2).long().expand_as(ids)
        tokens = replace(tokens, segments=extra["token_type_ids"][real])
    found = peer(ids, attention_mask=real.long(), **extra, **STATES)
    return bundle.model(tokens), found.hidden_states[-1][real], found[0][real]


def assert_same_gradients(bundle, peer, states, their_logits, tolerance):
    model, head = bundle.model, bundle.model.vocabulary_head
    targets = torch.arange(len(states)) * 7 % VOCABULARY
    loss, _ = vocabulary_loss(head.transform(states), model.output_embedding, head.bias, targets)
    (loss / len(targets)).backward()
    F.cross_entropy(their_logits, targets).backward()
    layout = hf_layouts()[peer.config.model_type].for_model(bundle.config, None)
    named = peer.named_parameters(remove_duplicate=False)
    theirs = {name.removeprefix(layout.prefix): weight.grad for name, weight in named}
    # albert-base-v2 has two biases that differ, and transformers uses the second.
    theirs |= {x.replace(".decoder.bias", ".bias"): theirs[x] for x in theirs if ".decoder.b" in x}
    used = [(name, weight) for name, weight in model.named_parameters() if weight.grad is not None]
    assert len(used) >= len(list(model.parameters())) - 4
    for name, weight in used:
        if layout.names(name) == ["final_logits_bias"]:
            continue  # transformers never trains it.
        expected = torch.cat([theirs[part] for part in layout.names(name)])
        expected = layout.imported_weight(name, expected)
        scale = max(expected.abs().max().item(), 1)
        assert weight.grad.shape == expected.shape
        assert weight.grad.sub_(expected).abs_().max() <= tolerance * scale, name


VARIANTS = [
    ("albert", {"num_hidden_layers": 5, "num_hidden_groups": 2}),
    ("deberta", {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2}),
    ("deberta", {"share_att_key": False, "position_buckets": -1, "max_relative_positions": 9}),
    ("deberta", {"pos_att_type": "c2p", "norm_rel_ebd": "none", "position_biased_input": True}),
    ("deberta", {"relative_attention": False, "pos_att_type": None}),
    ("electra", {"embedding_size": 32, "hidden_act": "relu"}),
    ("modernbert", {"global_attn_every_n_layers": 2, "local_rope_theta": 50.0}),
    ("modernbert", {"local_attention": 128, "classifier_bias": True, "hidden_activation": "silu"}),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("t5", {"feed_forward_proj": "gated-silu", "relative_attention_num_buckets": 8}),
]


@pytest.mark.parametrize(
    ("kind", "settings"), [*((kind, {}) for kind in KINDS | SUCCESSORS), *VARIANTS], ids=str
)
def test_small_models_agree_and_export_as_they_came(kind, settings, tmp_path, caplog):
    peer = random_peer(kind, tmp_path, **settings)
    bundle = load_bundle(str(tmp_path))
    rng = np.random.default_rng(0)
    inputs = [rng.integers(5, VOCABULARY, size) for size in (9, 60, 1, 4, 4, 5, 58, 3)]
    inputs += [rng.integers(5, VOCABULARY, 150)] * (kind == "modernbert")
    states, their_states, theirs = both_outputs(bundle, peer, inputs, inputs[::-1])
    torch.testing.assert_close(states, their_states, rtol=0, atol=1e-4)
    torch.testing.assert_close(bundle.model.logits(states), theirs, rtol=0, atol=1e-4)
    assert_same_gradients(bundle, peer, states, theirs, 1e-4)
    assert "does not apply" not in caplog.text

    folder = convert(tmp_path, tmp_path / "out", to="hf")
    back, report = type(peer).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert json.loads((folder / "config.json").read_text())["architectures"] == [
        type(peer).__name__
    ]
    torch.testing.assert_close(both_outputs(bundle, back, inputs, inputs[::-1])[2], theirs)


@pytest.mark.parametrize("kind", ["bert", "albert"])
def test_sentence_head_agrees(kind, tmp_path):
    peer = random_peer(kind, tmp_path)
    model, ids = load_bundle(str(tmp_path)).model, [0, 7, 8, 2, 9, 2]
    ours = model.heads["sentence"](model.pooler(model(PackedTokens.of([ids]))[:1]))
    torch.testing.assert_close(ours, peer(torch.tensor([ids]))[1])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("facebook/bart-base", "AutoModelForSeq2SeqLM"),
        ("openai-community/openai-gpt", "AutoModelForCausalLM"),
        ("albert/albert-base-v2", "AutoModelForMaskedLM"),
        pytest.param("answerdotai/ModernBERT-base", "AutoModelForMaskedLM", marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", "AutoModelForMaskedLM", marks=pytest.mark.slow),
        ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_published_models_agree(name, loader, hub):
    bundle = load_bundle(hub(name))
    peer = getattr(transformers, loader).from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert bundle.tokenizer.encode(TEXTS) == tokenizer(TEXTS, add_special_tokens=False).input_ids
    inputs = tokenizer(TEXTS).input_ids
    if "ModernBERT" in name:
        # In fp32, transformers' own logits are more than 1e-3 from the exact ones.
        bundle.model.double(), peer.double()
    states, _, theirs = both_outputs(bundle, peer, inputs, inputs)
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
    (ours,) = load_tokenizer("facebook/bart-base").encode_with_masks([text])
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
        ({"model_type": "xlnet"}, "of the type 'xlnet'; lmkit reads .*modernbert"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"hidden_size": 64}, "has the shape"),
        ({"hidden_act": "mish"}, "mish"),
        ({"num_hidden_layers": 10**9}, "at most"),
    ],
)
def test_models_that_lmkit_cannot_build_are_refused(change, message, tmp_path):
    random_peer("bert", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(LmkitError, match=message):
        load_bundle(str(tmp_path))
