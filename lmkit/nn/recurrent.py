"""The LSTMs of the papers' ablations, over packed rows, and what feeds BERT's."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from lmkit.nn.packed import starts_of
from lmkit.runtime.devices import to_device


class Lstm(nn.LSTM):
    def over(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """Packed rows in and out. Their order is worked out here, as torch would wait for it."""
        longest_first = torch.tensor(lengths[lengths > 0]).sort(descending=True).indices.numpy()
        starts, sizes = (each[lengths > 0][longest_first] for each in (starts_of(lengths), lengths))
        steps = np.arange(sizes[0])[:, None]
        order, counts = (starts + steps)[steps < sizes], (steps < sizes).sum(1)
        by_step = states.index_select(0, to_device(order, states.device))
        outputs, _ = self(rnn.PackedSequence(by_step, torch.from_numpy(counts)))
        return outputs.data.index_select(0, to_device(order.argsort(), states.device))


class BiLstm(Lstm):
    """Two layers. The two directions' outputs together have the model's width."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, (width + 1) // 2, num_layers=2, bidirectional=True)
        self.width = width

    def over(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        return (super().over(states, lengths) if len(states) else states)[:, : self.width]


class LayerSum(nn.Module):
    """Adds layers that stand side by side, with weights that are learned and sum to 1."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(layers))

    def forward(self, states: Tensor) -> Tensor:
        layers = states.unflatten(1, (len(self.logits), -1))
        return (layers * self.logits.softmax(0)[:, None]).sum(1)
