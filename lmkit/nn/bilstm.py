"""The recurrent layers that BERT's paper puts on top in two of its ablations."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from lmkit.kernels.devices import to_device
from lmkit.nn.packed import starts_of


class BiLstm(nn.LSTM):
    """Two layers. The two directions' outputs together have the model's width."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, (width + 1) // 2, num_layers=2, bidirectional=True)
        self.width = width

    def over(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """Packed rows in and out. Their order is worked out here, as torch would wait for it."""
        if not len(states):
            return states[:, : self.width]
        longest_first = torch.tensor(lengths[lengths > 0]).sort(descending=True).indices.numpy()
        starts, sizes = (each[lengths > 0][longest_first] for each in (starts_of(lengths), lengths))
        steps = np.arange(sizes[0])[:, None]
        order, counts = (starts + steps)[steps < sizes], (steps < sizes).sum(1)
        by_step = states.index_select(0, to_device(order, states.device))
        outputs, _ = self(rnn.PackedSequence(by_step, torch.from_numpy(counts)))
        return outputs.data.index_select(0, to_device(order.argsort(), states.device))[
            :, : self.width
        ]
