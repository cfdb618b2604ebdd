"""What the ring and the halo need from an attention kernel."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..blocks import Block
from ..layer import AttentionLayer

Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(Protocol):
    """Attention over one block, on tensors that hold only that block's rows.

    q is `[Tq, Hq, D]`, k `[Tk, Hkv, D]`, v `[Tk, Hkv, Dv]` and out `[Tq, Hq, Dv]`, all contiguous
    and of one dtype. lse is `[Tq, Hq]`, with any strides, in float32 or better: the logarithm of
    each softmax's denominator. Of the layer, a kernel applies the scale, window and soft cap.

    Attributes:
        name: As `--attention-kernel` and the log spell it.
        document_counts: Empty unless the kernel compiles at first use. Calling it with each of
            these numbers of documents then compiles all its variants for one mask.
    """

    name: str
    document_counts: tuple[int, ...]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        """Return out and lse."""

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        block: Block,
        layer: AttentionLayer,
    ) -> Gradients:
        """Return this block's part of dq, dk and dv, given out and lse over all blocks."""


class FusedKernel(ABC):
    """A `Kernel` over a flash operator. Heads are padded to sizes that the operator takes."""

    name: str
    document_counts: tuple[int, ...] = ()
    width_multiple = 1

    @abstractmethod
    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        """Raise `InputError` if the operator cannot run there."""

    def obstacle(self, layer: AttentionLayer) -> str | None:
        """The feature of this layer that the operator does not support, or None."""
        return "a soft cap" if layer.softcap else None

    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        """The sizes that keys and values are padded to. By default they must be equal."""
        width = self.rounded(max(head_dim, value_dim))
        return width, width

    def rounded(self, width: int) -> int:
        return width + -width % self.width_multiple

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.widths(k.size(-1), v.size(-1))
        padded = list(map(_widened, (q, k, v), (keys, keys, values)))
        out, lse = self._forward(padded, block, layer)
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
        layer: AttentionLayer,
    ) -> Gradients:
        keys, values = self.widths(k.size(-1), v.size(-1))
        padded = list(map(_widened, (dout, q, k, v, out), (values, keys, keys, values, values)))
        dq, dk, dv = self._backward(padded, lse, block, layer)
        return _narrowed(dq, q), _narrowed(dk, k), _narrowed(dv, v)

    @abstractmethod
    def _forward(
        self, tensors: list[Tensor], block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        """`forward` on the padded q, k and v."""

    @abstractmethod
    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, layer: AttentionLayer
    ) -> Gradients:
        """`backward` on the padded dout, q, k, v and out."""


def _widened(tensor: Tensor, width: int) -> Tensor:
    # Zeros change no dot product, and adding them only here keeps them off the wire and out of
    # what is saved for backward.
    return tensor if tensor.size(-1) == width else pad(tensor, (0, width - tensor.size(-1)))


def _narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    width = like.size(-1)
    return (tensor if tensor.size(-1) == width else tensor[..., :width]).contiguous()


def strips(block: Block, window: int | None, height: int) -> Iterator[tuple[slice, slice]]:
    """Cuts a block into *strips*: up to `height` queries, with the keys that any of them sees.

    On the diagonal, a strip's last query is its last key's own token.
    """
    query_end = key_end = 0
    for queries, keys in zip(block.queries.lengths, block.keys.lengths, strict=True):
        query_end, key_end = query_end + queries, key_end + keys
        for start in range(query_end - queries, query_end, height):
            stop = min(start + height, query_end)
            first, last = key_end - keys, key_end
            if block.diagonal:
                last -= query_end - stop
                first = max(first, last - (stop - start) - window + 1) if window else first
            yield slice(start, stop), slice(first, last)


def masked_out(
    queries: int, keys: int, lag: int, window: int | None, device: torch.device
) -> Tensor:
    """`[queries, keys]`, True where masked. The last key is `lag` tokens before the last query."""
    distance = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    distance += keys - queries + lag
    return (distance < 0) | (distance >= window) if window else distance < 0
