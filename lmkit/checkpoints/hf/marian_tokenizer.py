"""Marian's tokenizer: a SentencePiece model for each side, and one numbering for both."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.sentencepiece import (
    keep_spellings_as_text,
    model_proto,
    read_proto,
    unigram_backend,
)
from lmkit.checkpoints.hf.settings import HfSettings
from lmkit.errors import LmkitError
from lmkit.io.files import write_json
from lmkit.tokenization.tokenizer import SPELLINGS, Tokenizer

CLASS = "MarianTokenizer"
_ROLES = ("eos", "unk", "pad")
_FOREIGN = -1e4
"""For each character of a piece that only the other side has, which makes it the last resort."""


def import_marian(files: HfFiles, settings: HfSettings) -> Tokenizer:
    if settings.get("separate_vocabs"):
        raise LmkitError(f"{files.name} has separate_vocabs, and lmkit needs one for both sides")
    settings.applied |= {"source_lang", "target_lang", "sp_model_kwargs", "source_spm"}
    settings.applied |= {"target_spm", "vocab", "target_vocab_file"}
    numbers = files.json("vocab.json")
    if not numbers or sorted(numbers.values()) != list(range(len(numbers))):
        raise LmkitError(f"{files.name} needs a vocab.json that numbers its pieces from 0 on")
    pieces = sorted(numbers, key=numbers.__getitem__)
    return _side(files, "target.spm", pieces, _side(files, "source.spm", pieces, None))


def _side(files: HfFiles, name: str, pieces: list[str], source: Tokenizer | None) -> Tokenizer:
    if not (path := files.find(name)):
        raise LmkitError(f"{files.name} lacks {name}")
    proto = read_proto(path)
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise LmkitError(f"lmkit needs the {name} of {files.name} to be a unigram model")
    scores = {each.piece: each.score for each in proto.pieces if each.type == each.NORMAL}
    scored = [(piece, scores.get(piece, _FOREIGN * len(piece))) for piece in pieces]
    roles = {role: SPELLINGS[role] for role in _ROLES}
    if missing := set(roles.values()) - set(pieces):
        raise LmkitError(f"the vocab.json of {files.name} lacks {min(missing)}")
    backend = unigram_backend(scored, roles["unk"], proto.normalizer_spec.precompiled_charsmap)
    keep_spellings_as_text(backend, list(roles.values()))
    # A model for several languages is told which to write by a code such as >>fra<<.
    codes = [piece for piece in pieces if piece.startswith(">>") and piece.endswith("<<")]
    backend.add_tokens([AddedToken(code, normalized=False) for code in codes])
    return Tokenizer(backend, roles, source)


def export_marian(tokenizer: Tokenizer, longest: int, folder: Path) -> None:
    for name, side in (("source.spm", tokenizer.for_sources), ("target.spm", tokenizer)):
        saved, proto = json.loads(side.backend.to_str()), model_proto()
        proto.pieces.add(piece=side.roles["unk"]).type = proto.SentencePiece.UNKNOWN
        for piece, score in saved["model"]["vocab"]:
            if score > _FOREIGN:
                proto.pieces.add(piece=piece, score=score)
        charsmap = (saved["normalizer"] or {}).get("precompiled_charsmap", "")
        proto.normalizer_spec.precompiled_charsmap = base64.b64decode(charsmap)
        (folder / name).write_bytes(proto.SerializeToString())
    numbers = tokenizer.backend.get_vocab()
    write_json(folder / "vocab.json", dict(sorted(numbers.items(), key=lambda entry: entry[1])))
    settings = {"tokenizer_class": CLASS, "model_max_length": longest}
    write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})
