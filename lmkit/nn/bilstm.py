"""The recurrent layers that BERT's paper puts on top in two of its ablations."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn


class BiLstm(nn.LSTM):
    """Two layers. The two directions' outputs together have the model's width."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, (width + 1) // 2, num_layers=2, bidirectional=True)
        self.width = width

    def over(self, states: Tensor, lengths: np.ndarray) -> Tensor:
        """Packed rows in and out."""
        sequences = states.split(lengths[lengths > 0].tolist())
        if not sequences:
            return states[:, : self.width]
        outputs, _ = self(rnn.pack_sequence(list(sequences), enforce_sorted=False))
        return torch.cat(rnn.unpack_sequence(outputs))[:, : self.width]
