"""Each family and task with seeded draws of all that its config and tokenizer allow.

A folder gives transformers' result, as published and as exported, or it is refused.
"""

import random
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import lmkit
from tests.peers import KINDS, SUCCESSORS, random_peer, set_generation
from tests.support import sentences

ACTIVATIONS = ["gelu", "relu", "gelu_new", "silu", "gelu_fast", "gelu_pytorch_tanh"]
BERT = {"hidden_act": ACTIVATIONS, "layer_norm_eps": [1e-3], "type_vocab_size": [2, 3]}
BERT |= {"num_attention_heads": [1, 2], "is_decoder": [False, False, True]}
BART = {"activation_function": ACTIVATIONS, "scale_embedding": [True]}
BART |= {"decoder_start_token_id": [0, 2], "decoder_ffn_dim": [48, 48, 24]}
T5 = {"feed_forward_proj": ["relu", "gated-gelu", "gated-silu"], "layer_norm_epsilon": [1e-3]}
T5 |= {"relative_attention_num_buckets": [8, 16], "decoder_start_token_id": [1, 1, 0]}
CONFIGS = {
    "gpt": {"afn": ["gelu", "relu", "swish"], "layer_norm_epsilon": [1e-3]},
    "gpt2": {
        "activation_function": ACTIVATIONS,
        "n_inner": [24],
        "layer_norm_epsilon": [1e-3],
        "reorder_and_upcast_attn": [True],
        "scale_attn_weights": [True, True, False],
    },
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert"], BERT),
    "albert": {"hidden_act": ACTIVATIONS, "num_hidden_groups": [2], "embedding_size": [32]},
    "deberta": {
        "hidden_act": ACTIVATIONS,
        "pooler_hidden_act": ["gelu", "tanh"],
        "type_vocab_size": [2],
        "position_biased_input": [True],
        "pos_att_type": [["c2p"], ["p2c"]],
        "share_att_key": [False],
        "norm_rel_ebd": ["none"],
        "position_buckets": [-1, 8],
        "max_relative_positions": [6, 12],
        "conv_kernel_size": [3],
    },
    "modernbert": {
        "hidden_activation": ACTIVATIONS,
        "classifier_activation": ["gelu", "silu"],
        "classifier_pooling": ["mean"],
        "local_attention": [2, 5],
        "global_attn_every_n_layers": [1, 2],
        "norm_eps": [1e-3],
        "classifier_bias": [False, False, True],
    },
    "distilbert": {"activation": ["gelu", "relu"], "sinusoidal_pos_embds": [True]},
    "mpnet": {"hidden_act": ACTIVATIONS, "layer_norm_eps": [1e-3]},
    "bart": BART,
    "t5": T5,
    "mt5": T5,
}
TOKENIZERS = {
    "add_prefix_space": [True, False],
    "model_max_length": [12, 20],
    "truncation_side": ["left"],
    "padding_side": ["left"],
    "model_input_names": [
        ["input_ids", "attention_mask"],
        ["input_ids", "token_type_ids", "attention_mask"],
    ],
}
HEADS = {
    "SequenceClassification": CONFIGS.keys(),
    "TokenClassification": CONFIGS.keys() - {"gpt", "bart", "t5", "mt5"},
}
WITH_SEGMENTS = ("bert", "albert", "deberta")
TEXTS = [*sentences(2, seed=3), "Élan, 12 owls!"]


def drawn(choices, rng):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}


def save_tokenizer(kind, settings):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(settings.get("add_prefix_space", False))
    backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    roles = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=[*roles.values()],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(sentences(50), trainer)
    if "gpt" not in kind:
        single = "$A </s>" if "t5" in kind else "<s> $A </s>"
        rest = "$B:1 </s>:1" if kind in WITH_SEGMENTS else "$B </s>"
        is_doubled = kind in ("roberta", "xlm-roberta", "camembert", "mpnet", "bart")
        backend.post_processor = processors.TemplateProcessing(
            single, f"{single} {'</s> ' * is_doubled}{rest}", [("<s>", 0), ("</s>", 2)]
        )
    if kind not in WITH_SEGMENTS:
        settings.pop("model_input_names", None)
    spellings = {f"{role}_token": x for role, x in (roles | {"cls": "<s>", "sep": "</s>"}).items()}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **spellings, **settings
    )
    tokenizer.save_pretrained("model")


def their_results(folder, head, inputs):
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder).eval()
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), []
    for each in inputs:
        if head == "TokenClassification":
            batch = tokenizer(each["words"], is_split_into_words=True, return_tensors="pt")
            firsts = [batch.word_ids().index(n) for n in range(len(each["words"]))]
            best = model(**batch).logits[0, firsts].argmax(1).tolist()
            found.append([f"LABEL_{number}" for number in best])
        else:
            longest = min(tokenizer.model_max_length, 64)
            batch = tokenizer(*each, truncation=True, max_length=longest, return_tensors="pt")
            found.append(model(**batch).logits[0].softmax(0).tolist())
    return found


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 15), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("head", "kind"), [(x, kind) for x in HEADS for kind in sorted(HEADS[x])])
@torch.no_grad()
def test_a_folder_gives_what_transformers_does_or_is_refused(head, kind, seeds):
    compared = 0
    for seed in seeds:
        rng = random.Random(f"{head} {kind} {seed}")
        # The first draw has the usual architecture, so that some folder is always compared.
        config = drawn(CONFIGS[kind], rng) if seed != seeds[0] else {}
        settings = drawn(TOKENIZERS, rng)
        name = (KINDS | SUCCESSORS)[kind][0].removesuffix("Config") + "For" + head
        if head == "TokenClassification":
            settings.pop("model_max_length", None)
            inputs = [{"words": text.replace(".", " .").split()} for text in TEXTS]
        else:
            # There such a classifier reads a token that has seen no text; lmkit reads the last.
            config.pop("is_decoder", None)
            inputs = [(text,) for text in TEXTS] + [(TEXTS[0], TEXTS[2])] * ("gpt" not in kind)
        random_peer(kind, "model", name, vocab_size=320, num_labels=3, **config)
        save_tokenizer(kind, settings)
        try:
            model = lmkit.load("model")
        except lmkit.LmkitError:
            continue
        cut = {"long_texts": "cut"} if hasattr(model.task.options, "long_texts") else {}
        found = [
            model.predict(x[0] if len(x) == 1 and "words" not in x else x, **cut) for x in inputs
        ]
        ours = [x.get("tags") or pytest.approx(list(x["scores"].values()), abs=1e-4) for x in found]
        assert their_results("model", head, inputs) == ours, (config, settings)
        exported = lmkit.convert("model", f"exported{seed}", to="hf")
        assert their_results(exported, head, inputs) == ours, (config, settings)
        compared += 1
    assert compared


def test_a_head_whose_tokenizer_frames_texts_in_another_way_is_refused(cli):
    random_peer("bert", "model", "BertForSequenceClassification", vocab_size=320)
    save_tokenizer("t5", {})
    assert "frames a text as ` TEXT </s>`" in cli.fails("inspect model")


def test_a_tokenizer_that_splits_words_in_an_unknown_way_is_refused(cli):
    random_peer("bert", "model")
    Path("model/tokenizer.json").unlink()
    Path("model/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    Path("model/tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    assert "BertJapaneseTokenizer, whose way of splitting" in cli.fails("inspect model")


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_stop_strings_end_a_text_where_transformers_ends_it(kind, beams):
    peer = random_peer(kind, "model", vocab_size=320)
    save_tokenizer(kind, {})
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    not_plain = [n for n in range(320) if not tokenizer.decode([n]).strip().isalnum()]
    settings = {"eos_token_id": 2, "pad_token_id": 1, "decoder_start_token_id": 2}
    settings |= {"num_beams": beams, "max_new_tokens": 12, "no_repeat_ngram_size": 1}
    settings |= {"suppress_tokens": not_plain}

    def theirs(folder):
        peer.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        batch = tokenizer(TEXTS[0], return_tensors="pt", return_token_type_ids=False)
        (ids,) = peer.generate(**batch, tokenizer=tokenizer)
        return tokenizer.decode(ids[1 if kind == "bart" else batch.input_ids.size(1) :]).strip()

    set_generation(Path("model"), settings)
    plain = theirs("model")
    set_generation(Path("model"), settings | {"stop_strings": [plain[5:9], "never"]})
    expected = theirs("model")
    assert len(expected) < len(plain)
    assert lmkit.load("model").generate(TEXTS[0]).strip() == expected
    assert theirs(lmkit.convert("model", "back", to="hf")) == expected
