import pytest
import torch
from transformers import AutoConfig, AutoModel

from lmkit.checkpoints.loading import load_bundle
from lmkit.models.building import family_of, meta_model
from lmkit.registry import architectures

PUBLISHED = {
    "gpt": (116_534_784, 116_534_784),
    "gpt2": (124_439_808, 124_439_808),
    "bert-base": (109_482_240, 110_106_428),
    "bert-large": (335_141_888, 336_226_108),
    "roberta-base": (124_054_272, 124_696_665),
    "roberta-large": (354_309_120, 355_411_033),
    "bart-base": (139_420_416, 139_420_416),
    "bart_large": (406_291_456, 406_291_456),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts_are_the_papers(name):
    config = architectures[name].config
    heads = {"vocabulary": 0} | ({"sentence": 2} if config.family == "bert" else {})
    counts = [sum(w.numel() for w in meta_model(config, each).parameters()) for each in ({}, heads)]
    assert tuple(counts) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("albert-base", 12),
        ("albert-large", 18),
        ("deberta-base", 86 + 98),
        ("deberta-large", 304 + 131),
        ("modernbert-base", 149),
        ("modernbert-large", 395),
    ],
)
def test_successors_have_their_papers_counts_and_exactly_transformers(name, millions):
    config = architectures[name].config
    ours = sum(weight.numel() for weight in meta_model(config, {}).parameters())
    # DeBERTa v3's paper rounds the blocks and the token table apart.
    assert ours / 1e6 == pytest.approx(millions, abs=1 if "deberta" in name else 0.5)
    (layout,) = family_of(config).hf_layouts
    settings = layout.exported_settings(config, {"bos": 0, "pad": 1, "eos": 2})
    with torch.device("meta"):
        peer = AutoModel.from_config(AutoConfig.for_model(layout.model_type, **settings))
    assert ours == peer.num_parameters()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("albert", {"mask_prob": 0.15, "mask_whole_words": True, "mask_ngram": 3}),
        ("deberta", {"mask_prob": 0.15, "mask_whole_words": False, "mask_ngram": None}),
        ("modernbert", {"mask_prob": 0.3, "mask_whole_words": False, "mask_ngram": None}),
    ],
)
def test_a_successor_pretrains_with_its_papers_noise(family, options, pretrained):
    metadata = load_bundle(str(pretrained(family))).metadata
    assert metadata.options.items() >= options.items()
    assert ("sentence" in metadata.heads) == (family == "albert")


@pytest.mark.parametrize("family", ["gpt", "bert", "bart", "albert", "deberta", "modernbert"])
def test_small_sizes(family):
    configs = [architectures[f"{family}-{size}"].config for size in ("tiny", "mini", "small")]
    assert [(config.layers, config.width) for config in configs] == [(2, 128), (4, 256), (4, 512)]
    assert all(c.decoder_layers == (c.layers if family == "bart" else 0) for c in configs)


@pytest.mark.parametrize(
    ("name", "width", "heads"), [("transformer-base", 512, 8), ("transformer-large", 1024, 16)]
)
def test_translation_baselines_have_only_blocks_and_a_token_table(name, width, heads):
    config = architectures[name].config
    blocks = 12 * (12 * width**2 + 13 * width) + 6 * (4 * width**2 + 6 * width)
    assert (config.heads, config.activation, config.scale_embeddings) == (heads, "relu", True)
    assert (
        sum(w.numel() for w in meta_model(config, {}).parameters())
        == blocks + config.vocab_size * width
    )
