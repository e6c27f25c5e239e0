"""Tells models apart by a few rows of each weight, which is quick even for a large one."""

import hashlib
from collections.abc import Iterable

from torch import Tensor

from lmkit.models.model import Model
from lmkit.nn.lora import is_adapter

SHORT = 16
"""Older files hold only so many characters, and count as the same model if those agree."""
_ROWS = 8


def digest_of(model: Model, with_heads: bool = True) -> str:
    # A pooler that an imported model lacks is drawn anew at each loading.
    left_out = ("pooler.",) if with_heads else ("pooler.", "heads.")
    stack, whole = model.stack.state_dict(), model.state_dict()
    last_rows = (w[-1] for name, w in stack.items() if w.ndim > 1 and not is_adapter(name))
    weights = (whole[name] for name in sorted(whole) if not name.startswith(left_out))
    return _hashed(last_rows) + _hashed(w[:: max(len(w) // _ROWS, 1)] for w in weights)


def _hashed(parts: Iterable[Tensor]) -> str:
    return hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()[:SHORT]
