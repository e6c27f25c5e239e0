"""Writes the quickstart's text into the current folder, from the documentation that Python ships.

corpus.txt has a document a line. train.* and test.* pair texts without and with their vowels.
"""

import random
import re
import sysconfig
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

TEST_SENTENCES, LONGEST = 200, 40
SKIPPED_FOLDERS = {"test", "tests", "site-packages", "dist-packages", "lib2to3", "pydoc_data"}
PLAIN_SENTENCE = re.compile(r"[A-Z][a-z]*(,? [A-Za-z_]+){3,}\.")


def documents() -> list[list[str]]:
    """The plain sentences of each help topic and each docstring."""
    library, texts = Path(sysconfig.get_path("stdlib")), list(topics.values())
    for part in sorted(set(library.iterdir()) - {library / name for name in SKIPPED_FOLDERS}):
        for file in [part] if part.suffix == ".py" else sorted(part.rglob("*.py")):
            texts += file.read_text(encoding="utf-8", errors="ignore").split('"""')[1::2]
    split = (re.split(r"(?<=\.) ", " ".join(text.split())) for text in texts)
    return [
        [each.lower() for each in sentences if PLAIN_SENTENCE.fullmatch(each)]
        for sentences in split
    ]


def write(name: str, lines: list[str]) -> None:
    Path(name).write_text("".join(f"{line}\n" for line in lines if line), encoding="utf-8")


def write_pairs(prefix: str, texts: list[str]) -> None:
    write(f"{prefix}.source", [re.sub("[aeiou]", "_", text) for text in texts])
    write(f"{prefix}.target", texts)


found = documents()
sentences = sorted({sentence for document in found for sentence in document})
short = [each for each in sentences if len(each) <= LONGEST and "_" not in each]
test = random.Random(0).sample(short, TEST_SENTENCES)
train = sorted(set(sentences) - set(test))
write("corpus.txt", [" ".join(each for each in document if each not in test) for document in found])
write_pairs("train", [line for sentence in train for line in textwrap.wrap(sentence, LONGEST)])
write_pairs("test", test)
