"""M2M100's tokenizer: a SentencePiece BPE model, a numbering of its own, and language tokens."""

import base64
import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.sentencepiece import model_proto, read_proto
from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.errors import LmkitError
from lmkit.io.files import write_json
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.tokenization.vocabulary import merges_of

CLASS = "M2M100Tokenizer"
_MODEL_FILE = "sentencepiece.bpe.model"
_LANGUAGES = {
    "m2m100": """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga
        gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk
        ml mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th
        tl tn tr uk ur uz vi wo xh yi yo zh zu""",
    "wmt21": "en ha is ja cs ru zh de",
}


def read_backend(files: HfFiles, settings: HfSettings) -> tokenizers.Tokenizer:
    settings.applied |= {"src_lang", "tgt_lang", "sp_model_kwargs", "num_madeup_words", "spm_file"}
    numbers, path = files.json("vocab.json"), files.find(_MODEL_FILE)
    if not (numbers and path):
        raise LmkitError(f"{files.name} needs a vocab.json and a {_MODEL_FILE}")
    proto = read_proto(path)
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise LmkitError(f"lmkit needs the {_MODEL_FILE} of {files.name} to be a BPE model")
    pieces = [x.piece for x in proto.pieces if x.type == x.NORMAL and x.piece in numbers]
    model = models.BPE(numbers, merges_of(pieces), unk_token="<unk>", fuse_unk=True)
    backend = tokenizers.Tokenizer(model)
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(words), decoders.Metaspace()
    codes = _LANGUAGES[settings.get("language_codes", "m2m100")].split()
    backend.add_special_tokens([f"__{code}__" for code in codes])
    return backend


def export_m2m_100(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path) -> None:
    saved, proto = json.loads(tokenizer.backend.to_str()), model_proto()
    proto.trainer_spec.model_type = proto.trainer_spec.BPE
    proto.pieces.add(piece=tokenizer.roles["unk"]).type = proto.SentencePiece.UNKNOWN
    numbers, merged = saved["model"]["vocab"], map("".join, saved["model"]["merges"])
    for rank, piece in enumerate(dict.fromkeys([*merged, *(x for x in numbers if len(x) == 1)])):
        proto.pieces.add(piece=piece, score=-rank)
    charsmap = (saved["normalizer"] or {}).get("precompiled_charsmap", "")
    proto.normalizer_spec.precompiled_charsmap = base64.b64decode(charsmap)
    (folder / _MODEL_FILE).write_bytes(proto.SerializeToString())
    write_json(folder / "vocab.json", numbers)
    added = sorted(saved["added_tokens"], key=lambda token: token["id"])
    codes = "m2m100" if "__zu__" in tokenizer.backend.get_vocab() else "wmt21"
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    listed = {x["id"]: {name: x[name] for name in flags} for x in added}
    for token in listed.values():
        token["special"] |= token["content"] in tokenizer.markers
    own = {"language_codes": codes, "added_tokens_decoder": listed}
    own["additional_special_tokens"] = [f"__{code}__" for code in _LANGUAGES[codes].split()]
    write_json(folder / "tokenizer_config.json", settings | own)
