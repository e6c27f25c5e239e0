"""Tells models apart by their weights."""

import hashlib
from collections.abc import Iterable

from torch import Tensor

from lmkit.kernels.unread import values_of
from lmkit.models.model import Model
from lmkit.nn.lora import is_adapter

DIGEST_LENGTHS = WHOLE, _SAMPLED, _LAST_ROWS = 64, 32, 16
"""A stored digest's length tells its kind. Earlier releases took only a few rows of each weight."""


def digest_of(model: Model, length: int = WHOLE, left_out: tuple[str, ...] = ()) -> str:
    """`left_out` are the starts of the names of weights that do not count."""
    left_out += () if length == WHOLE else ("pooler.",)
    named = model.state_dict(keep_vars=True)
    weights = (values_of(named[name]) for name in sorted(named) if not name.startswith(left_out))
    if length == WHOLE:
        return _hashed(weights)
    stack = model.stack.state_dict(keep_vars=True)
    last_rows = (
        values_of(w)[-1] for name, w in stack.items() if w.ndim > 1 and not is_adapter(name)
    )
    sampled = (w[:: max(len(w) // 8, 1)] for w in weights)
    return (_hashed(last_rows)[:_LAST_ROWS] + _hashed(sampled))[:length]


def _hashed(parts: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.detach().contiguous().numpy().data)
    return digest.hexdigest()
