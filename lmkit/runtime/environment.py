"""Settings that a library reads once from the environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def environment(**values: object) -> Iterator[None]:
    """The process' own environment comes back at the end."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})
