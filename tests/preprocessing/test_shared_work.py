"""`preprocess` gives one result, however its work is shared or interrupted."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import lmkit
from lmkit.preprocessing import binarize as storing
from lmkit.preprocessing import pieces
from tests.serving.server import eventually
from tests.support import LMKIT, corpus_text, snapshot


def content(folder):
    return {path.name: data for path, data in snapshot(folder).items()}


@pytest.fixture
def files(corpus):
    Path("texts").mkdir()
    for number, documents in enumerate([900, 3, 2500, 40]):
        Path(f"texts/{number}.txt").write_text(corpus_text(documents, number))
    return {"train": "texts", "valid": "texts/1.txt", "tokenizer": corpus}


def test_neither_processes_nor_pieces_change_the_result(files, monkeypatch):
    lmkit.preprocess(**files, workers=1, destdir="one")
    monkeypatch.setattr(storing, "_SMALLEST_PIECE", 1)
    monkeypatch.setattr(storing, "_UNIT_BYTES", 1000)
    lmkit.preprocess(**files, workers=3, destdir="many")
    assert content("one") == content("many")
    assert not list(Path().glob(".*"))


def test_finished_pieces_are_not_made_again_unless_a_file_has_changed(files, monkeypatch):
    store, made, allowed = pieces._store, [], [99]

    def counting(encode, records, path):
        if len(made) == allowed[0]:
            raise OSError(28, "No space left on device")
        made.append(path.name)
        store(encode, records, path)

    monkeypatch.setattr(pieces, "_store", counting)
    lmkit.preprocess(**files, workers=1, destdir="whole")
    every = list(made)
    for name, repeated in (("same", []), ("changed", every[:2])):
        made[:], allowed[0] = [], 2
        with pytest.raises(lmkit.LmkitError, match="No space"):
            lmkit.preprocess(**files, workers=1, destdir=name)
        allowed[0] = 99
        if repeated:
            os.utime("texts/3.txt", (1, 1))
        lmkit.preprocess(**files, workers=1, destdir=name)
        assert made == repeated + every
        assert content(name) == content("whole")


def test_a_job_array_of_which_one_job_is_killed_and_one_is_late(files, monkeypatch):
    Path("texts/4.txt").write_text(corpus_text(6000))
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    command = [*LMKIT, "preprocess", *(f"--{name}={x}" for name, x in files.items()), "--workers=2"]
    jobs = [subprocess.Popen(command) for _ in range(2)]
    eventually(lambda: list(Path().glob(".data-bin.pieces/*/*.npz")))
    jobs[0].kill()
    lmkit.preprocess(**files, workers=1)
    assert [job.wait() for job in jobs] == [-9, 0]
    lmkit.preprocess(**files)
    lmkit.preprocess(**files, destdir="alone", shared=False)
    assert content("data-bin") == content("alone")
    other = files | {"train": "texts/1.txt"}
    with pytest.raises(lmkit.LmkitError, match="already exists"):
        lmkit.preprocess(**other)
    shutil.rmtree("data-bin")
    lmkit.preprocess(**other)
    with pytest.raises(lmkit.LmkitError, match="already exists"):
        lmkit.preprocess(**files)
