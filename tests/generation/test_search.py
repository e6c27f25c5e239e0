import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import lmkit
from lmkit.engine.engine import EngineOptions
from lmkit.generation.logits_processors import NO_TOKEN, apply_repetition_penalty
from lmkit.nn.stack import Stack
from lmkit.options import given
from lmkit.pipeline.loaded_model import LOADING_GROUPS
from lmkit.progress import log
from lmkit.runtime import processor
from tests.peers import VOCABULARY, random_peer, set_generation
from tests.support import set_cpu_traits, write_lines

END = 2
INPUTS = [
    np.random.default_rng(size).integers(5, VOCABULARY, size) for size in (7, 1, 30, 3, 12, 7)
]
TEXTS = [" ".join(f"w{number}" for number in ids) for ids in INPUTS]
GRID = {
    "num_beams": [1, 2, 5],
    "no_repeat_ngram_size": [0, 1, 2, 3],
    "length_penalty": [0.0, 1.0, 2.0, -0.5],
    "repetition_penalty": [1.0, 1.6],
    "min_new_tokens": [0, 6],
    "max_new_tokens": [8, 25],
    "early_stopping": [True, False, "never"],
    "forced_eos_token_id": [None, END],
}
SETTINGS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


@pytest.fixture(scope="module", params=["bart", "gpt2"])
def peer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = random_peer(request.param, folder)
    with torch.no_grad():
        # Make the end likely enough that outputs finish at many different lengths.
        last = (
            model.transformer.ln_f
            if request.param == "gpt2"
            else model.model.decoder.layers[-1].final_layer_norm
        )
        last.bias *= 0.2
        end = model.get_input_embeddings().weight[END]
        last.bias += (1.2 if request.param == "gpt2" else 2.0) * end / end.square().sum()
    model.save_pretrained(folder)
    return model, folder


def our_search(folder, inputs=INPUTS, **options):
    loading = given(options, *LOADING_GROUPS, EngineOptions)
    model = lmkit.load(folder, **{name: options[name] for name in loading})
    found = model.generation(inputs, model.generation_config(options)).run()
    return [[output.hypothesis for output in outputs] for outputs in found]


def their_search(model, ids, settings):
    seq2seq = model.config.is_encoder_decoder
    prompt = torch.tensor([[0, *ids, END] if seq2seq else ids.tolist()])
    config = transformers.GenerationConfig(
        **settings, return_dict_in_generate=True, output_scores=True
    )
    model.generation_config = transformers.GenerationConfig()
    found = model.generate(prompt, attention_mask=torch.ones_like(prompt), generation_config=config)
    return found.sequences[0, 1 if seq2seq else len(ids) :].tolist(), found.get("sequences_scores")


@pytest.mark.parametrize("count", [24, pytest.param(60, marks=pytest.mark.slow)])
def test_tokens_and_scores_are_those_of_transformers(peer, kernels, count):
    model, folder = peer
    lengths = set()
    for number, settings in enumerate(random.Random(0).sample(SETTINGS, count)):
        settings = settings | {"eos_token_id": END, "pad_token_id": 1}
        if model.config.is_encoder_decoder:
            settings |= {
                "decoder_start_token_id": END,
                "forced_bos_token_id": [0, None][number % 2],
            }
        set_generation(folder, settings)
        inputs = [ids[:9] for ids in INPUTS] if settings["no_repeat_ngram_size"] == 1 else INPUTS
        expected = [their_search(model, ids, settings) for ids in inputs]
        for build in ["torch", *processor.usable_builds()[-1:]]:
            kernels(build)
            for (ours,), (tokens, score) in zip(our_search(folder, inputs), expected, strict=True):
                assert ours.tokens == tokens, (build, settings)
                if score is not None:
                    assert ours.score == pytest.approx(score.item(), rel=1e-4, abs=1e-4), settings
                lengths.add(len(tokens))
    assert len(lengths) > 10


@pytest.mark.parametrize("options", [{"beam": 1}, {"beam": 4, "nbest": 3, "no_repeat_ngram": 2}])
def test_results_depend_on_neither_batch_size_nor_order(peer, options, monkeypatch):
    # A small first cache has to grow, and small groups have to be split up.
    monkeypatch.setattr("lmkit.generation.scheduler._USUAL_STEPS", 1)
    set_cpu_traits(monkeypatch, padding_per_group=6)
    _, folder = peer
    set_generation(folder, {"eos_token_id": END})

    def tokens(inputs, size):
        found = our_search(folder, inputs, batch_size=size, max_len=30, **options)
        return [[hypothesis.tokens for hypothesis in each] for each in found]

    alone = tokens(INPUTS, 1)
    assert tokens(INPUTS, 4) == tokens(INPUTS, 6) == tokens(INPUTS[::-1], 5)[::-1] == alone


def test_samples_follow_the_seed_and_not_the_batch(peer):
    _, folder = peer
    set_generation(folder, {"eos_token_id": END})
    options = {"sampling": True, "nbest": 3, "max_len": 10}
    first = lmkit.load(folder, batch_size=1).generate(TEXTS, **options)
    assert lmkit.load(folder).generate(TEXTS, **options) == first
    assert lmkit.load(folder).generate(TEXTS, **options, seed=2) != first
    assert all(len(outputs) == 3 for outputs in first)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, {"top_k": 4}, {"top_p": 0.6, "temperature": 1.5}]
)
def test_samples_have_the_distribution_of_transformers(options, tmp_path):
    model = random_peer("gpt2", tmp_path)
    found = our_search(tmp_path, [INPUTS[0]] * 16, sampling=True, nbest=250, max_len=1, **options)
    counts = Counter(hypothesis.tokens[0] for each in found for hypothesis in each)
    prompt = torch.tensor(INPUTS[0])[None]
    scores = model.generate(
        prompt,
        do_sample=True,
        max_new_tokens=1,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    ).scores[0][0]
    shares = torch.tensor([counts[token] / 4000 for token in range(VOCABULARY)])
    torch.testing.assert_close(shares, scores.softmax(0), rtol=0, atol=0.025)
    assert not shares[scores == -torch.inf].any()


def test_length_limits_count_generated_tokens(peer):
    _, folder = peer
    set_generation(folder, {"eos_token_id": END})
    for (best,) in our_search(folder, beam=3, min_len=5, max_len=7):
        assert 5 <= len([token for token in best.tokens if token != END]) <= 7


def test_output_stops_at_the_models_last_position(peer):
    model, folder = peer
    set_generation(folder, {"eos_token_id": END})
    for ids, (best,) in zip(INPUTS, our_search(folder, min_len=63), strict=True):
        assert len(best.tokens) == (64 if model.config.is_encoder_decoder else 65 - len(ids))


def test_explicit_maximum_lowers_an_inherited_minimum(peer, cli):
    _, folder = peer
    set_generation(folder, {"eos_token_id": END, "min_new_tokens": 19})
    result = cli(
        "generate --max-len 4 --format jsonl --input",
        write_lines("in.txt", TEXTS),
        "--model",
        folder,
    )
    assert "lowers the model's minimum length of 19" in result.err
    assert "6 of 6 outputs reached the length limit" in result.err
    assert all(len(json.loads(line)["text"].split()) <= 4 for line in result.lines)


@pytest.mark.parametrize("beam", [1, 3])
def test_an_ensemble_averages_the_probabilities_of_transformers(peer, beam):
    first, folder = peer
    is_seq2seq = first.config.is_encoder_decoder
    second = random_peer("bart" if is_seq2seq else "gpt2", "second", spread=0.4)
    set_generation(folder, {"eos_token_id": END, "decoder_start_token_id": END})

    def probabilities(model, ids, output):
        if is_seq2seq:
            source, target = torch.tensor([[0, *ids, END]]), torch.tensor([[END, *output]])
            logits = model(source, decoder_input_ids=target).logits
        else:
            logits = model(torch.tensor([[*ids, *output]])).logits
        return logits[0, -len(output) - 1 : -1].softmax(1).detach()

    together = our_search([folder, "second"], beam=beam, max_len=8)
    for ids, (best,) in zip(INPUTS, together, strict=True):
        mean = sum(probabilities(model, ids, best.tokens) for model in (first, second)) / 2
        expected = mean[range(len(mean)), best.tokens].log().tolist()
        assert best.log_probs == pytest.approx(expected, abs=1e-4)
        assert beam > 1 or best.tokens == mean.argmax(1).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"beam": 4, "no_repeat_ngram": 2}, {"sampling": True}])
def test_a_gpu_finds_what_the_cpu_does(peer, options, monkeypatch):
    notices = []
    monkeypatch.setattr(log, "warning", lambda text, *values: notices.append(text % values))
    found = [
        our_search(peer[1], device=device, precision="fp32", max_len=12, **options)
        for device in ("cpu", "cuda")
    ]
    on_cpu, on_gpu = ([outputs[0].tokens for outputs in each] for each in found)
    assert on_gpu == on_cpu
    assert len(our_search(peer[1], device="cuda", precision="bf16", max_len=12, **options)) == 6
    assert not [notice for notice in notices if "a slower way" in notice]


def test_a_batch_that_runs_out_of_memory_is_halved(peer, cli, monkeypatch):
    set_generation(peer[1], {"eos_token_id": END, "max_new_tokens": 6})
    commands = [["generate --beam 2"], ["predict --task features"]]
    inputs = ["--input", write_lines("in", TEXTS), "--model", peer[1]]
    expected, forward = (
        [cli(*each, *inputs, "--batch-size 1").lines for each in commands],
        Stack.forward,
    )

    def cramped(self, vectors, tokens, *rest):
        return (
            torch.empty(1 << 50)
            if len(tokens.lengths) > 2
            else forward(self, vectors, tokens, *rest)
        )

    monkeypatch.setattr(Stack, "forward", cramped)
    generated, features = (cli(*each, *inputs) for each in commands)
    assert generated.lines == expected[0]
    assert "halving the batch" in generated.err
    for ours, theirs in zip(features.lines, expected[1], strict=True):
        np.testing.assert_allclose(*(json.loads(x)["features"] for x in (ours, theirs)), atol=1e-4)


def test_the_repetition_penalty_counts_a_token_once_and_padding_never():
    scores = torch.tensor([[[-1.0, -1.0, 4.0, -1.0]]])
    apply_repetition_penalty(scores, torch.tensor([[[NO_TOKEN, 1, 2, 1]]]), 2.0)
    assert scores.tolist() == [[[-1.0, -2.0, 2.0, -1.0]]]
