"""For `torchrun -m lmkit_cli` and `python -m lmkit_cli`."""

from .main import start

start()
