"""The S, T, H, D and P lines of fairseq-generate. Their scores are in base 2."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from tokenizers import models

from lmkit.generation.requests import Hypothesis
from lmkit.io.readers.lines import as_cell, on_one_line
from lmkit.metrics.bleu import tokenizer_for
from lmkit.tokenization.tokenizer import Tokenizer

_ORDERS = range(4)


def without_bpe(text: str, mark: str | None) -> str:
    if mark == "sentencepiece":
        return text.replace(" ", "").replace("▁", " ").strip()
    mark = "@@ " if mark == "subword_nmt" else mark
    return f"{text} ".replace(mark, "").rstrip() if mark else text


class FairseqLines:
    """Formats outputs as fairseq-generate does, and adds up BLEU's statistics in `tallies`."""

    def __init__(
        self, tokenizer: Tokenizer, mark: str | None, tallies: Counter[str], references: list[str]
    ) -> None:
        """`references` are a sample, whose script decides BLEU's tokenizer."""
        # Imported here, as it takes a while.
        from sacrebleu import BLEU

        self._tokenizer, self._mark, self._tallies = tokenizer, mark, tallies
        self._in_words = isinstance(tokenizer.backend.model, models.WordLevel)
        tokenize = "none" if self._in_words else tokenizer_for(references)
        self._bleu = BLEU(force=True, tokenize=tokenize)

    def lines(
        self,
        number: int,
        source: Iterable[int],
        reference: str | None,
        outputs: Sequence[tuple[str, Hypothesis]],
    ) -> list[str]:
        outputs = [(as_cell(text), found) for text, found in outputs]
        fields = [("S", without_bpe(self._tokenizer.for_sources.decode(source), self._mark))]
        if reference is not None:
            # Spelled apart, an unknown word in the reference matches none in the output.
            reference = reference.replace("<unk>", "<<unk>>") if self._in_words else reference
            fields.append(("T", reference := without_bpe(reference, self._mark)))
            self._count(outputs[0][0], reference)
        ends = {self._tokenizer.ids.get(role) for role in ("bos", "eos")}
        for text, found in outputs:
            symbols = " ".join(self._tokenizer.pieces(i for i in found.tokens if i not in ends))
            score = found.score / math.log(2)
            fields += [
                ("H", f"{score}\t{without_bpe(symbols, self._mark)}"),
                ("D", f"{score}\t{text}"),
                ("P", " ".join(f"{each / math.log(2):.4f}" for each in found.log_probs)),
            ]
        cells = ((tag, as_cell(text) if tag in "ST" else on_one_line(text)) for tag, text in fields)
        return [f"{tag}-{number}\t{text}" for tag, text in cells]

    def _count(self, output: str, reference: str) -> None:
        score = self._bleu.corpus_score([output], [[reference]])
        self._tallies.update(syslen=score.sys_len, reflen=score.ref_len)
        for n in _ORDERS:
            self._tallies.update({f"matched{n}": score.counts[n], f"written{n}": score.totals[n]})

    def closing(self, split: str, beam: int) -> list[str]:
        tallies = self._tallies
        if not tallies["reflen"]:
            return []
        matched = [tallies[f"matched{n}"] for n in _ORDERS]
        written = [tallies[f"written{n}"] for n in _ORDERS]
        score = self._bleu.compute_bleu(matched, written, tallies["syslen"], tallies["reflen"])
        precisions = "/".join(f"{each:.1f}" for each in score.precisions)
        return [
            f"Generate {split} with beam={beam}: BLEU4 = {score.score:.2f}, {precisions} "
            f"(BP={score.bp:.3f}, ratio={score.ratio:.3f}, "
            f"syslen={score.sys_len}, reflen={score.ref_len})"
        ]
