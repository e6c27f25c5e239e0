"""From a step's logits to the best ways to extend each input's beams."""

import torch
from torch import Tensor

from lmkit.kernels.cpu import native


def log_softmax(logits: Tensor) -> Tensor:
    """Of each row, in fp32. The logits may be overwritten."""
    if _is_native(logits) and logits.dtype == torch.float32:
        return native_log_softmax(logits)
    return logits.log_softmax(1, dtype=torch.float32)


def native_log_softmax(logits: Tensor) -> Tensor:
    logits, kernels = logits.contiguous(), native.library()
    assert kernels
    kernels.log_softmax(logits.data_ptr(), *logits.shape, torch.get_num_threads())
    return logits


def best_candidates(log_probs: Tensor, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest of log-probability plus its beam's sum, and their places among all.

    `log_probs` is (inputs, beams, vocabulary), and may be overwritten. A NaN comes first.
    """
    return (native_candidates if _is_native(log_probs) else reference)(log_probs, sums, count)


def reference(log_probs: Tensor, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    best, places = log_probs.add_(sums[:, :, None]).flatten(1).topk(count)
    return best, places


def native_candidates(log_probs: Tensor, sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    log_probs, sums, kernels = log_probs.contiguous(), sums.contiguous(), native.library()
    assert kernels
    assert log_probs.dtype == sums.dtype == torch.float32
    best = sums.new_empty(len(sums), count)
    places = torch.empty_like(best, dtype=torch.int64)
    kernels.candidates(
        *(log_probs.data_ptr(), sums.data_ptr(), *log_probs.shape, count),
        *(best.data_ptr(), places.data_ptr(), torch.get_num_threads()),
    )
    return best, places


def _is_native(x: Tensor) -> bool:
    return bool(x.is_cpu and native.library())
