"""Longest common subsequences for ROUGE-L, a row of the table at a time and a bit for each cell.

rouge-score fills the table in Python. On texts of 1,000 words, ROUGE is then 8 times slower.
"""

from collections import Counter
from itertools import chain, compress

import numpy as np


def common_length(gold: list[str], output: list[str]) -> int:
    """A row is one integer, with a 0 in each column where the length grows."""
    places = Counter[str]()
    for place, word in enumerate(output):
        places[word] |= 1 << place
    row = full = (1 << len(output)) - 1
    for word in gold:
        matches = row & places[word]
        row = ((row + matches) | (row - matches)) & full
    return len(output) - row.bit_count()


def common_words(gold: list[list[str]], output: list[list[str]]) -> int:
    """How many words of the gold sentences lie in a longest subsequence with an output sentence.

    No word counts more often than the output has it. Ties fall as they do in rouge-score.
    """
    numbers = {word: number for number, word in enumerate({*chain(*gold, *output)})}
    # The output's sentences lie side by side, each after a column that matches nothing.
    joined = (n for words in output for n in (-1, *map(numbers.__getitem__, words)))
    columns = np.fromiter(joined, np.int32)
    found = Counter[str]()
    for words in gold:
        found.update(compress(words, _in_any([numbers[word] for word in words], columns)))
    return (found & Counter(chain(*output))).total()


def _in_any(words: list[int], columns: np.ndarray) -> list[bool]:
    places, is_start = np.arange(len(columns), dtype=np.int32), columns < 0
    # Each sentence counts from above all before it, so that a running maximum starts anew there.
    lengths, stops = np.maximum.accumulate(places * is_start), []
    for word in words:
        matches, above, lengths = np.flatnonzero(columns == word), lengths, lengths.copy()
        lengths[matches] = above[matches - 1] + 1
        np.maximum.accumulate(lengths, out=lengths)
        # The way back goes left until one of these columns, and then up.
        is_stop = is_start.copy()
        is_stop[1:] |= lengths[:-1] <= above[1:]
        is_stop[matches] = True
        stops.append(np.packbits(is_stop))
    ends, used = np.flatnonzero(np.roll(is_start, -1)), []
    for word, row in zip(reversed(words), reversed(stops), strict=True):
        found = np.flatnonzero(np.unpackbits(row).view(bool))
        ends = found[found.searchsorted(ends, "right") - 1]
        used.append((is_match := columns[ends] == word).any())
        ends = ends - is_match
    return used[::-1]
