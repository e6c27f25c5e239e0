"""fairseq's dict.txt as a tokenizer."""

from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.errors import LmkitError
from lmkit.io.readers.lines import read_lines
from lmkit.progress import log
from lmkit.tokenization.tokenizer import Tokenizer
from lmkit.tokenization.vocabulary import ROLES, byte_bpe_backend

_IMPLICIT = list(ROLES.values())[:4]
_OVERWRITE = " #fairseq:overwrite"
_GPT2, _GPT2_TOKENS = "openai-community/gpt2", 50257


def read_symbols(path: Path) -> list[str]:
    """Each id's symbol, with the four that the file leaves out."""
    ids = {symbol: number for number, symbol in enumerate(_IMPLICIT)}
    for number, line in enumerate(read_lines(path), 1):
        symbol, _, count = line.rstrip().removesuffix(_OVERWRITE).rpartition(" ")
        if not count.isdecimal() or (symbol in ids and not line.rstrip().endswith(_OVERWRITE)):
            raise LmkitError(f"{path}, line {number}: expected a new symbol, a space and a count")
        if symbol in ids:
            # The id keeps its row, under a name that no word can have.
            ids[f"{symbol} {number}"] = ids[symbol]
        ids[symbol] = len(_IMPLICIT) + number - 1
    return sorted(ids, key=ids.__getitem__)


def read_dictionary(path: Path, source: Path | None = None) -> Tokenizer:
    """A dict.txt as a tokenizer. `source` is the sources' own, which counts only if it differs."""
    symbols = read_symbols(path)
    own = read_dictionary(source) if source and read_symbols(source) != symbols else None
    # fairseq's pre-training tasks put the mask last. Other models have no row for it.
    symbols += [ROLES["mask"]] * (ROLES["mask"] not in symbols)
    ids = {symbol: number for number, symbol in enumerate(symbols)}
    is_gpt2 = all(str(number) in ids for number in range(_GPT2_TOKENS))
    return Tokenizer(_gpt2(ids, path.parent) if is_gpt2 else _words(ids), ROLES, own)


def _words(ids: dict[str, int]) -> tokenizers.Tokenizer:
    """A word-level tokenizer, for text that comes split as it was for fairseq-preprocess."""
    backend = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=ROLES["unk"]))
    controls = Regex(r"(?<!\S)(</?s>|<pad>|<mask>)(?!\S)")
    backend.normalizer = normalizers.Replace(controls, ROLES["unk"])
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_tokens([AddedToken(ROLES["unk"], single_word=True, normalized=False)])
    return backend


def _gpt2(ids: dict[str, int], folder: Path) -> tokenizers.Tokenizer:
    """GPT-2's BPE and a dictionary of its ids, in decimal, as one tokenizer."""
    lists: list[Path | None] = [folder / "encoder.json", folder / "vocab.bpe"]
    if not all(path and path.is_file() for path in lists):
        log.info("%s has no encoder.json and vocab.bpe; taking GPT-2's from the hub", folder)
        lists = [HfFiles(_GPT2, local=False).find(name) for name in ("vocab.json", "merges.txt")]
    if not all(lists):
        raise LmkitError(f"put GPT-2's encoder.json and vocab.bpe into {folder}")
    try:
        theirs, merges = models.BPE.read_file(*map(str, lists))
        pieces = {str(number): piece for piece, number in theirs.items()}
        model = models.BPE({pieces.get(name, name): number for name, number in ids.items()}, merges)
    except Exception as error:  # The library raises nothing narrower.
        raise LmkitError(f"cannot read {lists[0]} and {lists[1]}: {error}") from error
    return byte_bpe_backend(model)


def find_dictionary(folder: Path, source: str | None, target: str | None) -> Tokenizer | None:
    """The tokenizer of the dictionaries in a folder, if it has any."""
    if not (source and target) and (pairs := language_pairs(folder)):
        source, target = pairs[0]
    for own, other in ((f"{target}.", f"{source}."), ("target.", "source."), ("", "")):
        if (path := folder / f"dict.{own}txt").is_file():
            sources = folder / f"dict.{other}txt"
            return read_dictionary(path, sources if sources.is_file() else None)
    if (path := folder / "input0" / "dict.txt").is_file():
        return read_dictionary(path)
    found = sorted(folder.glob("dict.*.txt"))
    return read_dictionary(found[0]) if len({path.read_bytes() for path in found}) == 1 else None


def language_pairs(folder: Path) -> list[tuple[str, str]]:
    """The languages that binarised files are named after."""
    names = (path.name.split(".")[1:3] for path in folder.glob("*.*-*.*.idx"))
    pairs = {
        (language, pair.removeprefix(f"{language}-"))
        for pair, language in names
        if pair.startswith(f"{language}-")
    }
    return sorted(pair for pair in pairs if pair[1] != "None")
