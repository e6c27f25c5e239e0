"""Cross-entropy over the vocabulary, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from lmkit.kernels.cpu import native
from lmkit.kernels.linear import add_weight_gradient, linear, sharing_weight
from lmkit.kernels.logits import for_matmul, fp32_matmul
from lmkit.kernels.self_check import agrees, has_triton
from lmkit.runtime.devices import traits_of

# Each chunk adds to the whole table's gradient, so very short chunks waste time.
_MIN_ROWS_PER_CHUNK = 256


def vocabulary_loss(
    states: Tensor,
    embedding: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float = 0.0,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss, and each target's unsmoothed loss, which has no gradient.

    `states` is (targets, width), and `embedding` (vocabulary, width). `weights` scale the targets.
    """
    return _Chunked.apply(
        states, embedding, bias, targets, smoothing, weights, torch.is_grad_enabled()
    )


class _Chunked(torch.autograd.Function):
    """Takes the gradients while a chunk's logits are at hand; backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        embedding: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        weights: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        grads = [
            torch.zeros_like(tensor) if training and needed and tensor is not None else None
            for tensor, needed in zip((states, embedding, bias), ctx.needs_input_grad, strict=False)
        ]
        grad_states, grad_embedding, grad_bias = grads
        nll = states.new_empty(len(states), dtype=torch.float32)
        spread = torch.zeros_like(nll)
        size = max(traits_of(states.device).logits_per_chunk // len(embedding), _MIN_ROWS_PER_CHUNK)
        (narrow, bias), tokens = for_matmul(embedding, bias), len(embedding)
        forward, back = sharing_weight(fp32_matmul, narrow), sharing_weight(linear, narrow.T)
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            grad_logits = forward(states[rows], bias)
            # The logits of any padding are 0, which is also their gradient.
            real = grad_logits[:, :tokens]
            _cross_entropy(real, targets[rows], smoothing, nll[rows], spread[rows], training)
            if not training:
                continue
            if weights is not None:
                grad_logits *= weights[rows, None]
            if grad_bias is not None:
                grad_bias += real.sum(0)
            grad_logits = grad_logits.to(narrow.dtype)
            if grad_states is not None:
                grad_states[rows] = back(grad_logits)
            if grad_embedding is not None:
                _add_embedding_gradient(grad_embedding, states[rows], grad_logits)
        ctx.grads = grads
        ctx.mark_non_differentiable(nll)
        losses = torch.lerp(nll, spread, smoothing)
        return (losses if weights is None else losses * weights).sum(), nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return (*(None if grad is None else grad.mul_(scale) for grad in grads), *[None] * 4)


def _cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, nll: Tensor, spread: Tensor, training: bool
) -> None:
    """Fills `nll` and `spread`. In training, the logits become their own gradient."""
    if (kernels := native.kernels_for(logits)) and logits.is_contiguous():
        if (
            not 0
            <= (targets := targets.long().contiguous()).min()
            <= targets.max()
            < logits.size(1)
        ):
            raise IndexError("a target is not in the vocabulary")
        places = (x.data_ptr() for x in (logits, targets, nll, spread))
        kernels.cross_entropy(*places, *logits.shape, torch.get_num_threads(), smoothing)
    elif has_triton(logits.device) and agrees("Triton's loss", logits.device, _try_triton):
        _in_triton(logits, targets, smoothing, nll, spread)
    else:
        _in_torch(logits, targets, smoothing, nll, spread, training)


def _in_triton(*given: Any) -> None:
    from lmkit.kernels.cuda.triton_loss import triton_cross_entropy

    triton_cross_entropy(*given)


def _try_triton(device: torch.device) -> None:
    logits = 9 * torch.arange(3 * 5056.0, device=device).square().sin().view(3, -1)
    targets, results = torch.arange(3, device=device) * 2500, []
    for way in (_in_triton, _in_torch):
        own, losses = logits.clone(), logits.new_zeros(2, 3)
        way(own[:, :5001], targets, 0.1, *losses)
        results.append((own, losses))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def _in_torch(
    logits: Tensor,
    targets: Tensor,
    smoothing: float,
    nll: Tensor,
    spread: Tensor,
    training: bool = True,
) -> None:
    # softmax writes only into a tensor that has no gaps.
    whole, gold = logits.contiguous(), targets[:, None]
    log_probs = logits.copy_(torch.log_softmax(whole, 1, out=whole))
    nll.copy_(-log_probs.gather(1, gold)[:, 0])
    if smoothing:
        spread.copy_(-log_probs.mean(1))
    if training:
        log_probs.exp_()
        if smoothing:
            logits -= smoothing / logits.size(1)
        logits.scatter_add_(1, gold, logits.new_full(gold.shape, smoothing - 1))


def _add_embedding_gradient(total: Tensor, states: Tensor, grad_logits: Tensor) -> None:
    """A frequent token's sum over many rows would overflow in fp16."""
    if grad_logits.dtype == torch.float32:
        add_weight_gradient(total, states, grad_logits)
    else:
        total += fp32_matmul(grad_logits.T, states.T.to(grad_logits.dtype))[: len(total)]
