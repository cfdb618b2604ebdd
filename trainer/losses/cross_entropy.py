"""The output layer and its loss, a chunk of tokens at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..loader.packing import IGNORED

CHUNK_LOGITS = 2**26  # 256 MB in float32: about 500 tokens of a 128,000-token vocabulary
# Each chunk reads the whole weight and rewrites its gradient. On a GPU that takes as long as
# multiplying 500 tokens, so chunks are larger there.
_GPU_FACTOR = 4


def chunk_rows(vocab_size: int, device: torch.device) -> int:
    """How many tokens' logits to hold at a time."""
    return max(CHUNK_LOGITS * (_GPU_FACTOR if device.type == "cuda" else 1) // vocab_size, 1)


def summed_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The sum over tokens of the loss of `hidden @ weight.T`, whose whole never exists.

    `hidden` is `[T, H]`, `weight` is `[V, H]` and `labels` is `[T]`, with -100 for no target.
    """
    loss: Tensor = _ChunkedLoss.apply(hidden, weight, labels, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return loss


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so backward only scales them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, train: bool) -> Tensor:
        kind = hidden.device.type
        narrow = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        wide = torch.promote_types(hidden.dtype, torch.float32)
        for_hidden, for_weight = (train and needed for needed in ctx.needs_input_grad[:2])
        d_hidden = torch.empty_like(hidden) if for_hidden else None
        d_weight = torch.zeros_like(weight, dtype=wide) if for_weight else None
        total = hidden.new_zeros((), dtype=wide)
        matrix = weight.to(narrow)
        rows = chunk_rows(len(weight), hidden.device)
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            inputs = hidden[chunk].to(narrow)
            counted = (labels[chunk] != IGNORED).unsqueeze(1)
            targets = labels[chunk].clamp(min=0).unsqueeze(1)
            log_probs = (inputs @ matrix.T).log_softmax(-1, dtype=wide)
            total -= log_probs.gather(1, targets).masked_fill(~counted, 0).sum()
            if for_hidden or for_weight:
                minus_one = torch.full_like(targets, -1, dtype=wide)
                d_logits = log_probs.exp_().scatter_add_(1, targets, minus_one).to(narrow)
                # Masking the narrow side of each product saves a pass over the logits.
                if d_hidden is not None:
                    d_hidden[chunk] = (d_logits @ matrix).masked_fill_(~counted, 0)
                if d_weight is not None:
                    d_weight += d_logits.T @ inputs.masked_fill(~counted, 0)
                del d_logits
            del log_probs  # or two chunks' logits would be alive at once
        ctx.save_for_backward(d_hidden, d_weight)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * scale for saved in ctx.saved_tensors)
        return (*gradients, None, None)
