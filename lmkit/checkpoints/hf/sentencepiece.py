"""SentencePiece vocabularies, as transformers' tokenizer classes number and apply them."""

import base64
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.errors import LmkitError

Pieces = list[tuple[str, float]]

_MBART_25 = """ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR
    lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"""
_MBART_50 = f"""{_MBART_25} af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN
    mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"""
_FAIRSEQ = "<s> <pad> </s> <unk>"
_PEGASUS_SPARE = " ".join(f"<unk_{number}>" for number in range(2, 103))
_NUMBERING = {
    "AlbertTokenizer": ("", 0, ""),
    "CamembertTokenizer": ("<s>NOTUSED <pad> </s>NOTUSED <unk> <unk>NOTUSED", 1, "<mask>"),
    "DebertaV2Tokenizer": ("", 0, "[MASK]"),
    "MBartTokenizer": (_FAIRSEQ, 3, f"{_MBART_25} <mask>"),
    "MBart50Tokenizer": (_FAIRSEQ, 3, f"{_MBART_50} <mask>"),
    "PegasusTokenizer": (f"<pad> </s> <mask_1> <mask_2> {_PEGASUS_SPARE}", 2, ""),
    "T5Tokenizer": ("", 0, ""),
    "MT5Tokenizer": ("", 0, ""),
    "XLMRobertaTokenizer": (_FAIRSEQ, 3, "<mask>"),
}
"""The tokens before a model file's pieces, how many of its first they replace, and those after."""
CLASSES = _NUMBERING.keys()
_FILES = ("spiece.model", "spm.model", "sentencepiece.bpe.model")


def model_proto() -> Any:
    # Imported here, as few models need it.
    return import_module("sentencepiece.sentencepiece_model_pb2").ModelProto()


def read_proto(path: Path) -> Any:
    try:
        proto = model_proto().FromString(path.read_bytes())
    except Exception as error:  # Which class it is depends on protobuf's build.
        raise LmkitError(f"cannot read the tokenizer {path}: {error}") from error
    if not proto.pieces:
        raise LmkitError(f"the tokenizer {path} has no pieces")
    return proto


def unigram_backend(pieces: Pieces, unknown: str, charsmap: bytes) -> tokenizers.Tokenizer:
    number = [piece for piece, _ in pieces].index(unknown)
    backend = tokenizers.Tokenizer(models.Unigram(pieces, number, False))
    if charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(words), decoders.Metaspace()
    return backend


def from_model_file(files: HfFiles, kind: str, settings: HfSettings) -> tokenizers.Tokenizer | None:
    if not (path := next(filter(None, map(files.find, _FILES)), None)):
        return None
    proto, (before, replaced, after) = read_proto(path), _NUMBERING[kind]
    own = [(each.piece, each.score) for each in proto.pieces]
    known = {piece for piece, _ in own}
    later = after.split()
    if "T5" in kind:
        later = [f"<extra_id_{n}>" for n in reversed(range(settings.get("extra_ids", 100)))]
    first, last = before.split(), [token for token in later if token not in known]
    pieces = [*((x, 0.0) for x in first), *own[replaced:], *((x, 0.0) for x in last)]
    unknown = next(each.piece for each in proto.pieces if each.type == each.UNKNOWN)
    backend = unigram_backend(pieces, unknown, proto.normalizer_spec.precompiled_charsmap)
    controls = [x.piece for x in proto.pieces if x.type in (x.CONTROL, x.UNKNOWN)]
    backend.add_special_tokens([*first, *controls, *later])
    backend.add_tokens([x.piece for x in proto.pieces if x.type == x.USER_DEFINED])
    return backend


def apply_class(backend: tokenizers.Tokenizer, kind: str, settings: HfSettings) -> None:
    """Rebuilds all but the pieces and the character map, as the class in transformers does."""
    settings.applied |= {"extra_ids", "sp_model_kwargs", "src_lang", "tgt_lang", "vocab_type"}
    settings.applied |= {"remove_space", "language_codes", "unk_id", "keep_accents"}
    settings.applied |= {"offset", "mask_token_sent", "full_tokenizer_file"}
    saved = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    maps = (part.get("precompiled_charsmap") for part in saved.get("normalizers", [saved]))
    charsmap = [normalizers.Precompiled(base64.b64decode(each)) for each in maps if each]
    backend.normalizer = normalizers.Sequence(_normalizers(kind, charsmap, settings))
    scheme = "always"
    if not settings.get("add_prefix_space", True) and not kind.startswith(("T5", "MT5", "MBart")):
        scheme = "first" if kind == "DebertaV2Tokenizer" else "never"
    steps: list[Any] = [pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    if kind not in ("DebertaV2Tokenizer", "MBart50Tokenizer", "PegasusTokenizer"):
        steps.insert(0, pre_tokenizers.WhitespaceSplit())
    elif kind == "DebertaV2Tokenizer" and settings.get("split_by_punct"):
        steps.insert(0, pre_tokenizers.Punctuation())
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder, backend.post_processor = decoders.Metaspace(prepend_scheme=scheme), None


def keep_spellings_as_text(backend: tokenizers.Tokenizer, spellings: list[str]) -> None:
    """Splits a special token's spelling in two, so that text cannot reach it as a piece."""
    starts = (f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in sorted(set(spellings)))
    cut = pre_tokenizers.Split(Regex("|".join(starts)), "merged_with_previous")
    backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, cut])


def _normalizers(kind: str, charsmap: list[Any], settings: HfSettings) -> list[Any]:
    """The normalisation steps that a tokenizer class puts around the character map."""
    lower = [normalizers.Lowercase()]
    if kind == "AlbertTokenizer":
        steps: list[Any] = [normalizers.Replace(quotes, '"') for quotes in ("``", "''")]
        if not settings.get("keep_accents"):
            steps += [normalizers.NFKD(), normalizers.StripAccents()]
        return [*steps, *lower * settings.get("do_lower_case", True), *charsmap]
    space = "▁" if kind == "MBartTokenizer" else " "
    tidy_spaces = [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), space)]
    if kind == "DebertaV2Tokenizer":
        plain = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC()]
        return [*lower * settings.get("do_lower_case", False), *(charsmap or plain), *tidy_spaces]
    if kind == "PegasusTokenizer":
        return [*(charsmap or [normalizers.Replace("\n", " ")]), tidy_spaces[1]]
    return [*charsmap, *tidy_spaces] if kind.startswith("MBart") else charsmap
