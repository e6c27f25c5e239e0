"""Finds sentences in any script, with no downloaded data."""

import regex

_CLOSERS = r"""[\p{Pe}\p{Pf}"'“]*+"""
# Most scripts put a space after a sentence. Chinese and Japanese do not.
_END = regex.compile(
    rf"""[\p{{STerm}}…](?:(?<=[。！？｡])[。！？｡]{{0,20}}+(?![。！？｡])[\p{{Pe}}\p{{Pf}}]*+(?=\s*\S)"""
    rf"""|[\p{{STerm}}…]{{0,20}}+{_CLOSERS}(?:\ ["”)](?=\ \p{{Lu}}))?(?=\s+(\S)))"""
)
_ABBREVIATION = regex.compile(
    r"""(?r)(?<![\p{L}\p{N}'’])(?:
        \p{Lu} | (?:\p{L}\.)+\p{L}
        | (?i:mr|mrs|ms|dr|prof|st|mt|jr|sr|gen|col|lt|sgt|capt|gov|sen|rep|rev|hon|messrs
             |vs|cf|fig|vol|pp|approx|jan|feb|aug|sept|oct|nov|dec|bzw|nr|mme|mlle|sra|dl|dna)
    )""",
    regex.VERBOSE,
)
_LONGEST_ABBREVIATION = 12
# Bounds here and in the patterns keep the work in proportion to the text.
_LOOKBACK = 1000
_CONTINUERS = ",;:"


def split_sentences(text: str) -> list[str]:
    """Sentences that join to give `text` again. Space between two opens the later one."""
    sentences, start = [], 0
    for end in _END.finditer(text):
        if _ends_sentence(text, start, end):
            sentences.append(text[start : end.end()])
            start = end.end()
    return [*sentences, text[start:]] if text else []


def _ends_sentence(text: str, start: int, end: regex.Match[str]) -> bool:
    stop, following = end.start(), end[1]
    if following is None:
        return True
    if following in _CONTINUERS or (following == "." and text[stop] == "."):
        return False
    if stop and text[stop - 1] == " ":
        # Tokenised text sets its full stops apart, and leaves those of abbreviations attached.
        return True
    if following.islower() and not text[max(start, stop - _LOOKBACK) : stop].islower():
        return False
    if end[0] != ".":
        return True
    if following.isdigit() and text.endswith("No", 0, stop):
        return False
    if stop - start < 4 and text[start:stop].strip().isdigit():
        return False
    window = max(0, stop - _LONGEST_ABBREVIATION)
    return not _ABBREVIATION.match(text, window, stop)
