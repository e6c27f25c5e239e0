"""Reads the tokenizers that Hugging Face models come with, as transformers does."""

import json
import sys
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from lmkit.checkpoints.hf import m2m_100_tokenizer, marian_tokenizer
from lmkit.checkpoints.hf import sentencepiece as hf_sentencepiece
from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.sentence_transformers import SENTENCE_SETTINGS
from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.errors import LmkitError
from lmkit.models.bundle import Bundle
from lmkit.models.hf_layout import CLASSIFIER_TASKS, HfLayout, hf_layouts
from lmkit.progress import log
from lmkit.tasks.base import TaskState
from lmkit.tokenization.tokenizer import SPELLINGS, Tokenizer, added_tokens, read_backend
from lmkit.tokenization.vocabulary import byte_bpe_backend, wordpiece_backend

TOKENIZER_SETTINGS = "tokenizer_config.json"
_BUILT_FROM_SETTINGS = [
    f"{name}Tokenizer"
    for name in ("Bert", "DistilBert", "Electra", "MPNet", "Roberta", "Bart", "GPT2", "OpenAIGPT")
]
_CUT_AS_TOKENIZED = (*CLASSIFIER_TASKS, "embedding", "seq2seq", "denoising")
_WITHOUT_SEGMENTS = ("DistilBertTokenizer", "RobertaTokenizer", "TokenizersBackend")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_SPELLINGS = {
    "bos": ("[CLS]", "<s>", "<|endoftext|>"),
    "eos": ("[SEP]", "</s>", "<|endoftext|>"),
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "mask": ("[MASK]", "<mask>", "<mask_2>"),
}


def tokenizer_class(files: HfFiles) -> str:
    named = files.settings(TOKENIZER_SETTINGS).get("tokenizer_class")
    return named or files.config.get("tokenizer_class") or ""


def import_tokenizer(files: HfFiles) -> Tokenizer:
    layout = hf_layouts().get(str(files.config.get("model_type")), HfLayout())
    settings, path = files.settings(TOKENIZER_SETTINGS), files.find("tokenizer.json")
    settings.applied.add("max_length")  # It records how the tokenizer was last called.
    if "added_tokens_decoder" not in settings:
        settings.update(files.json("special_tokens_map.json"))
    try:
        kind = tokenizer_class(files)
        class_name = kind.removesuffix("Fast") or layout.tokenizer_class
        if class_name == marian_tokenizer.CLASS and not path:
            return marian_tokenizer.import_marian(files, settings)
        backend = read_backend(path) if path else None
        if is_m2m_100 := class_name == m2m_100_tokenizer.CLASS and not path:
            backend = m2m_100_tokenizer.read_backend(files, settings)
        if class_name == "NllbTokenizer":
            settings.applied |= {"src_lang", "tgt_lang", "legacy_behaviour", "sp_model_kwargs"}
        is_known_class = class_name in hf_sentencepiece.CLASSES
        if not backend and is_known_class:
            backend = hf_sentencepiece.from_model_file(files, class_name, settings)
        backend = backend or _from_vocabulary(files, layout)
        # Other types keep their tokenizer.json as it is, since stored data was made with that.
        is_sentencepiece = is_known_class and isinstance(backend.model, models.Unigram)
        if is_rebuilt := is_sentencepiece and (layout.tokenizer_class or not path):
            hf_sentencepiece.apply_class(backend, class_name, settings)
        elif not kind or kind.removesuffix("Fast") in _BUILT_FROM_SETTINGS:
            _apply_settings(backend, settings)
        elif not (path or is_m2m_100):
            raise LmkitError(
                f"{files.name} names a {kind}, whose way of splitting words lmkit does not know; "
                "such a model needs a tokenizer.json"
            )
        if files.find("modules.json") and files.settings(SENTENCE_SETTINGS).get("do_lower_case"):
            own = [backend.normalizer] if backend.normalizer else []
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        _add_tokens(backend, files, settings)
        roles = _roles(backend, settings, layout)
        if is_rebuilt:
            hf_sentencepiece.keep_spellings_as_text(backend, list(roles.values()))
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise LmkitError(f"cannot use the {TOKENIZER_SETTINGS} of {files.name}: {error}") from error
    if settings.get("split_special_tokens"):
        return Tokenizer(backend, roles)
    return _with_markers(backend, roles, files.config.get("vocab_size", sys.maxsize))


def _apply_settings(backend: tokenizers.Tokenizer, settings: HfSettings) -> None:
    """Lets the settings and their defaults overrule tokenizer.json, as transformers' classes do."""
    is_wordpiece = isinstance(backend.model, models.WordPiece)
    if is_wordpiece and isinstance(backend.normalizer, normalizers.BertNormalizer):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        backend.model.unk_token = _spelling(settings.get("unk_token", backend.model.unk_token))
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = settings.get("add_prefix_space", False)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_tokens(backend: tokenizers.Tokenizer, files: HfFiles, settings: HfSettings) -> None:
    """Adds the tokens that the files beside tokenizer.json list, in the order of their ids."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    special = [*map(_spelling, extra.values() if isinstance(extra, dict) else extra)]
    special += settings.get("model_specific_special_tokens", {}).values()
    listed = settings.get("added_tokens_decoder") or {
        number: {"content": text} for text, number in files.json("added_tokens.json").items()
    }
    known = added_tokens(backend)
    for number in sorted(listed, key=int):
        if (text := listed[number]["content"]) not in known:
            flags = {name: value for name, value in listed[number].items() if name in _FLAGS}
            if text in special:
                flags["special"] = True
            backend.add_tokens([AddedToken(text, **flags)])
    known = added_tokens(backend)
    backend.add_special_tokens([text for text in special if text not in known])


def _roles(backend: tokenizers.Tokenizer, settings: HfSettings, layout: HfLayout) -> dict[str, str]:
    roles = {}
    for role in SPELLINGS:
        named = _spelling(settings.get(f"{layout.role_names.get(role, role)}_token"))
        for spelling in (named, *_USUAL_SPELLINGS.get(role, ())):
            if isinstance(spelling, str) and backend.token_to_id(spelling) is not None:
                roles[role] = spelling
                break
    return roles


def _with_markers(backend: tokenizers.Tokenizer, roles: dict[str, str], rows: int) -> Tokenizer:
    """Makes markers ordinary tokens: the library matches all special ones or none."""
    special = added_tokens(backend, only_special=True)
    markers = [text for text in special if text not in roles.values() and special[text] < rows]
    if markers:
        saved = json.loads(backend.to_str())
        for token in saved["added_tokens"]:
            token["special"] &= token["content"] not in markers
        backend = tokenizers.Tokenizer.from_str(json.dumps(saved))
    return Tokenizer(backend, roles, markers=markers)


def marks_second_text(files: HfFiles) -> bool:
    """Whether their tokenizer gives the model segment ids, with 1 for a pair's second text."""
    kind = tokenizer_class(files).removesuffix("Fast")
    # These two stopped giving any in version 5, which changed what models were tuned on.
    has_stopped = kind in ("AlbertTokenizer", "PreTrainedTokenizer")
    has_stopped &= not str(files.config.get("transformers_version", "4")).startswith(tuple("234"))
    usual = [] if has_stopped or kind in _WITHOUT_SEGMENTS else ["token_type_ids"]
    return "token_type_ids" in files.settings(TOKENIZER_SETTINGS).get("model_input_names", usual)


def import_framing(files: HfFiles, bundle: Bundle) -> None:
    """Imports the length limit, and checks the special tokens around a text against lmkit's."""
    settings = files.settings(TOKENIZER_SETTINGS)
    tokenizer, metadata = bundle.tokenizer, bundle.metadata
    longest = settings.get("model_max_length") or settings.get("max_len")
    is_lower = isinstance(longest, int) and 4 <= longest < bundle.config.positions
    cuts_start = metadata.task in _CUT_AS_TOKENIZED and settings.get("truncation_side") == "left"
    metadata.task_state |= TaskState(longest if is_lower else None, cuts_start).stored()
    framed = tokenizer.backend.encode("a")
    if tokenizer.backend.post_processor and 0 in framed.sequence_ids:
        start, size = framed.sequence_ids.index(0), framed.sequence_ids.count(0)
        theirs = framed.ids[:start], framed.ids[start + size :]
    else:
        theirs = [], []
    for side, role in zip(theirs, ("bos", "eos"), strict=True):
        if settings.get(f"add_{role}_token") and not files.find("tokenizer.json"):
            side[:] = [tokenizer[role]]
    template = bundle.family.template(tokenizer)
    if metadata.task == "causal-lm" and len(theirs[0]) == 1:
        metadata.generation["opening_token"] = theirs[0].pop()
    has_head = metadata.heads.keys() & {"classifier", "tagger", "span"}
    if has_head and (start := files.config.get("decoder_start_token_id")) is not None:
        _require_start(files.name, start, bundle)
    if any(theirs) and theirs != (template.opening, template.closing):
        opening, closing = (" ".join(tokenizer.pieces(side)) for side in theirs)
        problem = f"{files.name} frames a text as `{opening} TEXT {closing}`, and lmkit does not"
        if has_head or metadata.task in ("embedding", "seq2seq"):
            raise LmkitError(f"{problem}, so the model would give other answers")
        log.warning(problem)


def _require_start(name: str, start: int, bundle: Bundle) -> None:
    """Checks decoder_start_token_id, unless the decoder starts from a language's token."""
    if not bundle.config.decoder_layers or getattr(bundle.config, "source_lang", None):
        return
    if start != (ours := bundle.family.opening_tokens(bundle.tokenizer)["start_token"]):
        raise LmkitError(
            f"{name} has decoder_start_token_id = {start}, and lmkit starts from {ours}, "
            "so the model's head would give other answers"
        )


def _from_vocabulary(files: HfFiles, layout: HfLayout) -> tokenizers.Tokenizer:
    """The tokenizer of an older model, which has only a vocabulary and perhaps merges."""
    try:
        if pieces := files.find("vocab.txt"):
            return wordpiece_backend(models.WordPiece.read_file(str(pieces)))
        if (pieces := files.find("vocab.json")) and (merges := files.find("merges.txt")):
            lists = models.BPE.read_file(str(pieces), str(merges))
            if layout.marks_word_ends:
                return _word_bpe(*lists)
            return byte_bpe_backend(models.BPE(*lists))
        raise LmkitError(
            "it has no tokenizer.json, vocab.txt, or vocab.json with merges.txt, "
            "nor a SentencePiece model of a known tokenizer_class"
        )
    except Exception as error:  # The library raises nothing narrower.
        raise LmkitError(f"cannot read the tokenizer of {files.name}: {error}") from error


def _word_bpe(ids: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """GPT-1's tokenizer, with BERT's word splitting in the place of spaCy's, as in transformers."""
    model = models.BPE(ids, merges, unk_token="<unk>", end_of_word_suffix="</w>")
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=True)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.BPEDecoder(suffix="</w>")
    return backend
