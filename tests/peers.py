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


def random_peer(kind, folder, model_class=None, spread=0.2, **settings):
    config_class, usual_class, sizes = (KINDS | FROM_PLUGINS)[kind]
    config = getattr(transformers, config_class)(vocab_size=VOCABULARY, **sizes | settings)
    torch.manual_seed(0)
    model = getattr(transformers, model_class or usual_class)(config).eval()
    with torch.no_grad():
        # Fresh biases are 0 and gains 1, which would hide a mix-up among them.
        for weight in model.parameters():
            weight += spread * torch.randn_like(weight)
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
