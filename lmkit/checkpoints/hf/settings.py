"""Tracks a Hugging Face folder's settings: each is applied, known to be harmless, or reported."""

import json
from typing import Any


class HfSettings(dict[str, Any]):
    """A JSON object that remembers which of its keys have been asked for."""

    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__(content)
        self.applied: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.applied.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        """Like `dict.get`, but a null counts as no value."""
        return default if key not in self or self[key] is None else self[key]

    def mark_unapplied(self, key: str) -> None:
        """Have a key reported that was read, but whose value lmkit cannot follow."""
        self.applied.discard(key)

    def unapplied(self) -> list[str]:
        """The settings that may change a result and that lmkit does not follow, as text."""
        return [
            f"{key} = {json.dumps(value, ensure_ascii=False)[:60]}"
            for key, value in self.items()
            if not (key in self.applied or key in HARMLESS or key.startswith("_"))
            and value not in (None, [], {}, NEUTRAL.get(key))
        ]


_RECORDS = """
    transformers_version torch_dtype dtype finetuning_task label2id use_cache return_dict
    gradient_checkpointing initializer_range init_std torchscript use_bfloat16 tf_legacy_loss
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    chunk_size_feed_forward reorder_and_upcast_attn task_specific_params is_encoder_decoder
    cache_implementation low_memory remove_invalid_values tie_encoder_decoder tokenizer_class
    bos_token_id eos_token_id pad_token_id sep_token_id eos_token_ids problem_type is_decoder
    summary_activation summary_first_dropout summary_proj_to_labels summary_type summary_use_proj
"""
_NO_LONGER_READ = """
    n_ctx n_special predict_special_tokens output_past directionality prefix num_hidden_layers
    pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
    classif_dropout extra_pos_embeddings do_blenderbot_90_layernorm
"""
_TOKENIZER_KEYS = """
    name_or_path special_tokens_map_file tokenizer_file full_tokenizer_file vocab_file merges_file
    backend is_local local_files_only padding_side pad_to_multiple_of pad_token_type_id
    stride trim_offsets clean_up_tokenization_spaces chat_template model_input_names legacy
    cls_token sep_token bos_token eos_token do_lower_case strip_accents tokenize_chinese_chars
    add_prefix_space
"""
_SBERT_KEYS = "word_embedding_dimension embedding_dimension unpad_inputs model_type"
HARMLESS = {*f"{_RECORDS} {_NO_LONGER_READ} {_TOKENIZER_KEYS} {_SBERT_KEYS}".split()}

NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["encoder_layerdrop", "decoder_layerdrop", "diversity_penalty"], 0),
    **dict.fromkeys(["num_beam_groups", "num_return_sequences", "guidance_scale"], 1),
    **dict.fromkeys(["token_healing", "add_bias_logits"], False),
    **dict.fromkeys(["normalize_before", "add_final_layer_norm"], False),
    **dict.fromkeys(["static_position_embeddings", "force_bos_token_to_be_generated"], False),
    **dict.fromkeys(["normalize_embedding", "do_basic_tokenize"], True),
    "errors": "replace",
    "truncation_side": "right",
    "truncation_strategy": "longest_first",
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity",
}
"""Settings that lmkit lacks, each with the value at which it does nothing."""
