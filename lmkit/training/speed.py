"""How fast a run goes: tokens a second, and on a GPU its share of the peak and its memory."""

from torch import nn

from lmkit.data.examples import Batch
from lmkit.models.model import EncoderDecoder, Model
from lmkit.nn.block import CrossAttention
from lmkit.runtime.devices import Placement, peak_memory, peak_rate
from lmkit.training.state import State


class FlopCounter:
    """The operations of a forward and backward pass in matmuls with the blocks and the table."""

    def __init__(self, model: Model) -> None:
        blocks = model.stack.layers()
        encoder = model.encoder.layers() if isinstance(model, EncoderDecoder) else []
        parts = [part for block in blocks for part in block.children()]
        kv_projections = [part.kv for part in parts if isinstance(part, CrossAttention)]
        self._token = _per_row(blocks) - _per_row(kv_projections)
        self._source_token = _per_row(encoder + kv_projections)
        self._target = _per_row([model.embedding])

    def of(self, batch: Batch) -> int:
        tokens, sources = len(batch.tokens.ids), batch.input_tokens - len(batch.tokens.ids)
        targets = len(batch.targets)
        return tokens * self._token + sources * self._source_token + targets * self._target


def _per_row(modules: list[nn.Module]) -> int:
    """A weight serves the forward pass, the input's gradient and, unless frozen, its own."""
    matrices = [weight for each in modules for weight in each.parameters() if weight.ndim == 2]
    return sum(2 * (2 + weight.requires_grad) * weight.numel() for weight in matrices)


class Speedometer:
    """Measures throughput over the updates since it was last reset."""

    def __init__(self, model: Model, placement: Placement, state: State) -> None:
        self._flops, self._device, self._state = FlopCounter(model), placement.device, state
        size = placement.traits.peak_matmul_size
        self._peak = peak_rate(placement, size) if size else None
        self.reset()

    def reset(self) -> None:
        self._tokens, self._seconds, self._work = self._state.tokens, self._state.seconds, 0

    def count(self, batches: list[Batch]) -> None:
        self._work += sum(map(self._flops.of, batches))

    @property
    def tokens_per_second(self) -> float:
        return self._rate(self._state.tokens - self._tokens)

    def figures(self) -> dict[str, float]:
        figures = {"tokens_per_second": self.tokens_per_second}
        if self._peak:
            figures["share_of_peak"] = self._rate(self._work) / self._peak
            figures["peak_memory_gb"] = peak_memory(self._device) / 1e9
        return figures

    def _rate(self, amount: int) -> float:
        return amount / max(self._state.seconds - self._seconds, 1e-9)
