"""Writes a tokenizer as transformers reads it."""

import copy
import json
from pathlib import Path

from tokenizers import AddedToken, processors
from tokenizers.pre_tokenizers import ByteLevel

from lmkit.checkpoints.hf.marian_tokenizer import export_marian
from lmkit.io.files import write_json
from lmkit.models.bundle import Bundle
from lmkit.models.family import Template
from lmkit.models.hf_layout import HfLayout
from lmkit.tasks.base import TaskState
from lmkit.tasks.finetuning.seq2seq import keeps_source_end
from lmkit.tasks.finetuning.tagging import TaggingState


def export_tokenizer(bundle: Bundle, template: Template, layout: HfLayout, folder: Path) -> None:
    """Their tokenizer adds the template's tokens itself."""
    options, state = bundle.metadata.options, TaskState.of(bundle)
    longest = options.get("max_positions") or options.get("max_source_positions")
    longest = longest or state.longest_input or bundle.config.positions
    if bundle.tokenizer.source:
        export_marian(bundle.tokenizer, longest, folder)
        return
    tokenizer = copy.deepcopy(bundle.tokenizer)
    backend, roles = tokenizer.backend, dict(tokenizer.roles)
    opening, between, closing = (
        tokenizer.pieces(ids) for ids in (template.opening, template.between, template.closing)
    )
    second = ":1" if layout.reads_segments else ""
    ids = {*template.opening, *template.between, *template.closing}
    backend.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A", *closing],
        pair=[*opening, "$A", *between, *(each + second for each in ("$B", *closing))],
        special_tokens=list(zip(tokenizer.pieces(ids), ids, strict=True)),
    )
    if "mask" in roles:
        # A mask stands for a word together with the space before it.
        backend.add_special_tokens([AddedToken(roles["mask"], lstrip=True, normalized=False)])
    if "eos" in roles:
        roles = dict.fromkeys(("pad", "unk"), roles["eos"]) | roles
    if "bos" in bundle.family.template_roles:
        roles |= {"cls": roles["bos"], "sep": roles["eos"]}
    is_spaced = bundle.metadata.task == "tagging" and not TaggingState.of(bundle).bare_words
    if is_spaced and isinstance(backend.pre_tokenizer, ByteLevel):
        # A tagger has learned each word with a space before it.
        backend.pre_tokenizer.add_prefix_space = True
    saved = json.loads(backend.to_str())
    for token in saved["added_tokens"]:
        token["special"] |= token["content"] in tokenizer.markers
    (folder / "tokenizer.json").write_text(json.dumps(saved, ensure_ascii=False), "utf-8")
    keeps_end = keeps_source_end(options.get("keep_source_end"), bundle.metadata.dataset)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": longest,
        "truncation_side": "left" if keeps_end or state.cuts_start else "right",
        "model_input_names": ["input_ids", *["token_type_ids"] * bool(second), "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    spellings = {f"{role}_token": spelling for role, spelling in roles.items()}
    own = layout.exported_tokenizer_settings(bundle.config)
    write_json(folder / "tokenizer_config.json", settings | spellings | own)
