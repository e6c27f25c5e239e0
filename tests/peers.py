"""Small random transformers models, saved with a tokenizer as published ones are."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 40
SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_BERT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 66,
}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
_BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 64,
}
_NEO = {
    "hidden_size": 32,
    "num_layers": 2,
    "num_heads": 4,
    "max_position_embeddings": 64,
    "attention_types": [[["global", "local"], 1]],
    "window_size": 4,
    "bos_token_id": 2,
    "eos_token_id": 2,
}
FROM_PLUGINS = {"gpt-neo": ("GPTNeoConfig", "GPTNeoForCausalLM", _NEO)}
KINDS = {
    "gpt": ("OpenAIGPTConfig", "OpenAIGPTLMHeadModel", _GPT),
    "gpt2": ("GPT2Config", "GPT2LMHeadModel", _GPT | {"bos_token_id": 2, "eos_token_id": 2}),
    "bert": ("BertConfig", "BertForPreTraining", _BERT | {"pad_token_id": 1}),
    "roberta": ("RobertaConfig", "RobertaForMaskedLM", _BERT | {"type_vocab_size": 1}),
    "bart": ("BartConfig", "BartForConditionalGeneration", _BART),
}
_V3 = {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
_MODERN = {"num_hidden_layers": 4, "local_attention": 8, "max_position_embeddings": 200}
_MODERN |= {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0}
_MODERN |= {"eos_token_id": 2, "sep_token_id": 2}
_DISTIL = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "pad_token_id": 1}
_ENDS = {"pad_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
_T5 = {"d_model": 32, "d_kv": 6, "num_heads": 3, "d_ff": 48, "num_layers": 2} | _ENDS
_T5 |= {"num_decoder_layers": 3, "relative_attention_max_distance": 40}
_ALBERT = _BERT | {"embedding_size": 12, "pad_token_id": 1}
_MARIAN = _BART | _ENDS | {"forced_eos_token_id": 2, "scale_embedding": True}
_NO_LAYERDROP = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
SUCCESSORS = {
    "albert": ("AlbertConfig", "AlbertForPreTraining", _ALBERT),
    "deberta": ("DebertaV2Config", "DebertaV2ForMaskedLM", _BERT | _V3 | {"pad_token_id": 1}),
    "modernbert": ("ModernBertConfig", "ModernBertForMaskedLM", _BERT | _MODERN),
    "distilbert": ("DistilBertConfig", "DistilBertForMaskedLM", _DISTIL),
    "xlm-roberta": ("XLMRobertaConfig", "XLMRobertaForMaskedLM", KINDS["roberta"][2]),
    "camembert": ("CamembertConfig", "CamembertForMaskedLM", KINDS["roberta"][2]),
    "mpnet": ("MPNetConfig", "MPNetForMaskedLM", _BERT),
    "mbart": ("MBartConfig", "MBartForConditionalGeneration", _BART),
    "marian": ("MarianConfig", "MarianMTModel", _MARIAN | {"activation_function": "swish"}),
    "electra": ("ElectraConfig", "ElectraForMaskedLM", _ALBERT),
    "m2m_100": ("M2M100Config", "M2M100ForConditionalGeneration", _BART | _NO_LAYERDROP),
    "pegasus": ("PegasusConfig", "PegasusForConditionalGeneration", _MARIAN),
    "t5": ("T5Config", "T5ForConditionalGeneration", _T5),
    "mt5": ("MT5Config", "MT5ForConditionalGeneration", _T5),
}


def random_peer(kind, folder, model_class=None, spread=0.2, **settings):
    config_class, usual_class, sizes = (KINDS | SUCCESSORS | FROM_PLUGINS)[kind]
    config = getattr(transformers, config_class)(**{"vocab_size": VOCABULARY} | sizes | settings)
    torch.manual_seed(0)
    model = getattr(transformers, model_class or usual_class)(config).eval()
    with torch.no_grad():
        # Fresh biases are 0 and gains 1, which would hide a mix-up among them.
        for name, weight in model.named_parameters():
            is_sinusoid = kind in ("marian", "pegasus") and "embed_positions" in name
            weight += 0 if is_sinusoid else spread * torch.randn_like(weight)
        if kind == "marian":
            model.final_logits_bias.normal_()
    model.save_pretrained(folder)
    words = [*SPECIALS, *(f"w{number}" for number in range(len(SPECIALS), VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(f"{folder}/tokenizer.json")
    return model


def set_generation(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def padded(sequences, pad=1):
    tensors = [torch.as_tensor(sequence) for sequence in sequences]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=pad)
    real = torch.arange(ids.size(1)) < torch.tensor([len(each) for each in tensors])[:, None]
    return ids, real
