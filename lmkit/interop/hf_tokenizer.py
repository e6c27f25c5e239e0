"""Reads and writes the tokenizers that Hugging Face models come with."""

import copy
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from lmkit.errors import LmkitError
from lmkit.files import write_json
from lmkit.interop.hf_files import HfFiles
from lmkit.models.bundle import Bundle
from lmkit.models.family import Template
from lmkit.models.hf_layout import HfLayout, hf_layouts
from lmkit.tokenization.tokenizer import SPELLINGS, Tokenizer, read_backend
from lmkit.tokenization.vocabulary import byte_bpe_backend, wordpiece_backend

_USUAL_SPELLINGS = {
    "bos": ("[CLS]", "<s>", "<|endoftext|>"),
    "eos": ("[SEP]", "</s>", "<|endoftext|>"),
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "mask": ("[MASK]", "<mask>"),
}


def import_tokenizer(files: HfFiles) -> Tokenizer:
    layout = hf_layouts().get(str(files.config.get("model_type")), HfLayout())
    settings = files.json("tokenizer_config.json")
    if path := files.find("tokenizer.json"):
        backend = read_backend(path)
    else:
        backend = _from_vocabulary(files, settings, layout)
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        # transformers lets the settings overrule tokenizer.json, and some models rely on that.
        backend.normalizer.lowercase = settings.get("do_lower_case", backend.normalizer.lowercase)
    roles = {}
    for role in SPELLINGS:
        named = settings.get(f"{layout.role_names.get(role, role)}_token")
        named = named.get("content") if isinstance(named, dict) else named
        for spelling in (named, *_USUAL_SPELLINGS.get(role, ())):
            if isinstance(spelling, str) and backend.token_to_id(spelling) is not None:
                roles[role] = spelling
                break
    return Tokenizer(backend, roles)


def _from_vocabulary(
    files: HfFiles, settings: dict[str, Any], layout: HfLayout
) -> tokenizers.Tokenizer:
    """Older models have only the lists that a tokenizer is made from."""
    try:
        if pieces := files.find("vocab.txt"):
            ids = models.WordPiece.read_file(str(pieces))
            backend = wordpiece_backend(ids, settings.get("do_lower_case", True))
        elif (pieces := files.find("vocab.json")) and (merges := files.find("merges.txt")):
            lists = models.BPE.read_file(str(pieces), str(merges))
            if layout.marks_word_ends:
                backend = _word_bpe(*lists)
            else:
                prefix_space = settings.get("add_prefix_space", False)
                backend = byte_bpe_backend(models.BPE(*lists), prefix_space)
        else:
            raise LmkitError("it has no tokenizer.json, vocab.txt, or vocab.json with merges.txt")
    except Exception as error:  # The library raises nothing narrower.
        raise LmkitError(f"cannot read the tokenizer of {files.name}: {error}") from error
    added = files.json("added_tokens.json")
    backend.add_tokens(sorted(added, key=added.__getitem__))
    return backend


def _word_bpe(ids: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """GPT-1's tokenizer, with BERT's word splitting in the place of spaCy's, as in transformers."""
    model = models.BPE(ids, merges, unk_token="<unk>", end_of_word_suffix="</w>")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.BPEDecoder(suffix="</w>")
    return backend


def export_tokenizer(bundle: Bundle, template: Template, layout: HfLayout, folder: Path) -> None:
    """Their tokenizer adds the template's tokens itself."""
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
    backend.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": bundle.config.positions,
        "model_input_names": ["input_ids", *["token_type_ids"] * bool(second), "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    spellings = {f"{role}_token": spelling for role, spelling in roles.items()}
    write_json(folder / "tokenizer_config.json", settings | spellings)
