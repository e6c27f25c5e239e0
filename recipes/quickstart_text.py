"""Writes the quickstart's text into the current folder, from the documentation that Python ships.

corpus.txt has a document a line. train.* and test.* pair shuffled words with the right order.
"""

import random
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

TEST_SENTENCES = 200
SKIPPED_FOLDERS = {"test", "tests", "site-packages", "dist-packages", "lib2to3", "pydoc_data"}
PLAIN_SENTENCE = re.compile(r"[A-Z][a-z]*(,? [A-Za-z]+){3,}\.")


def documents() -> list[list[str]]:
    """The plain sentences of each help topic and each docstring."""
    library, texts = Path(sysconfig.get_path("stdlib")), list(topics.values())
    for part in sorted(set(library.iterdir()) - {library / name for name in SKIPPED_FOLDERS}):
        for file in [part] if part.suffix == ".py" else sorted(part.rglob("*.py")):
            texts += file.read_text(encoding="utf-8", errors="ignore").split('"""')[1::2]
    split = (re.split(r"(?<=\.) ", " ".join(text.split())) for text in texts)
    return [[each for each in sentences if PLAIN_SENTENCE.fullmatch(each)] for sentences in split]


def write(name: str, lines: list[str]) -> None:
    Path(name).write_text("".join(f"{line}\n" for line in lines if line), encoding="utf-8")


def write_pairs(prefix: str, texts: list[str], rng: random.Random) -> None:
    write(
        f"{prefix}.source",
        [" ".join(rng.sample(words, len(words))) for words in map(str.split, texts)],
    )
    write(f"{prefix}.target", texts)


rng, found = random.Random(0), documents()
sentences = sorted({sentence for document in found for sentence in document})
test = rng.sample([each for each in sentences if len(each.split()) <= 8], TEST_SENTENCES)
train = sorted(set(sentences) - set(test))
write("corpus.txt", [" ".join(each for each in document if each not in test) for document in found])

# There are few short sentences, so short stretches of the long ones serve as examples too.
stretches = []
for words in map(str.split, train * 8):
    size = len(words) if len(words) <= 9 else rng.randint(4, 9)
    start = rng.randint(0, len(words) - size)
    stretches.append(" ".join(words[start : start + size]))
write_pairs("train", stretches, rng)
write_pairs("test", test, rng)
