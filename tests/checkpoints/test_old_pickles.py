"""Files in the format of torch before 1.6, as torch itself writes them."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from lmkit.checkpoints.pickles import settings_of, unpickle
from lmkit.errors import LmkitError


def saved(contents):
    torch.save(contents, "old.pt", _use_new_zipfile_serialization=False)
    return Path("old.pt")


def test_tensors_of_every_type_and_layout():
    whole = torch.arange(24.0).view(4, 6)
    kinds = "float64 float16 bfloat16 int64 int32 uint8 bool"
    tensors = torch.nn.Linear(3, 2).state_dict(keep_vars=True)
    tensors |= {kind: whole.to(getattr(torch, kind)) for kind in kinds.split()}
    tensors |= {"whole": whole, "part": whole[1:, ::2].T, "one": whole[2, 3], "none": torch.ones(0)}
    extras = {"args": Namespace(layers=2), "loss": np.float64(1), "seen": {1}, "shape": whole.shape}
    found = unpickle(saved({"model": tensors} | extras))
    torch.testing.assert_close(found["model"], tensors, rtol=0, atol=0)
    assert settings_of(found["args"]) == {"layers": 2}


def test_nothing_is_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    with pytest.raises(LmkitError, match="an object that lmkit does not know"):
        unpickle(saved({"model": Trap()}))
    assert not Path("sprung").exists()


def test_a_file_that_is_cut_anywhere_is_refused():
    path = saved({"a": torch.ones(3), "b": torch.ones(2).half()})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(LmkitError, match=r"old\.pt is damaged"):
            unpickle(path)
