"""What the ring needs from a fused attention kernel."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks import Block

Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(ABC):
    """Attention over one block, on tensors that hold only that block's rows.

    q is `[Tq, Hq, D]`, k `[Tk, Hkv, D]`, v `[Tk, Hkv, Dv]` and out `[Tq, Hq, Dv]`, all contiguous
    and of one dtype. lse is `[Tq, Hq]`, with any strides, in float32 or better: the logarithm of
    each softmax's denominator.
    """

    @abstractmethod
    def check(
        self, device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int
    ) -> None:
        """Raise `InputError` if the kernel cannot run on such heads."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Return out and lse."""
        out, lse = self._forward(_widened(q, k, v), block, scale)
        return _narrowed(out, v), lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        block: Block,
        scale: float,
    ) -> Gradients:
        """Return this block's part of dq, dk and dv, given out and lse over all blocks."""
        dq, dk, dv = self._backward(_widened(dout, q, k, v, out), lse, block, scale)
        return _narrowed(dq, q), _narrowed(dk, k), _narrowed(dv, v)

    @abstractmethod
    def _forward(self, tensors: list[Tensor], block: Block, scale: float) -> tuple[Tensor, Tensor]:
        """`forward` where D equals Dv. The tensors are q, k and v."""

    @abstractmethod
    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        """`backward` where D equals Dv. The tensors are dout, q, k, v and out."""


def _widened(*tensors: Tensor) -> list[Tensor]:
    # PyTorch's kernels take one head size. Zeros change no dot product, and adding them only
    # here keeps them off the wire and out of what is saved for backward.
    width = max(t.size(-1) for t in tensors)
    return [t if t.size(-1) == width else pad(t, (0, width - t.size(-1))) for t in tensors]


def _narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    width = like.size(-1)
    return (tensor if tensor.size(-1) == width else tensor[..., :width]).contiguous()
