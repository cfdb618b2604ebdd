"""The context that a model's layers get in place of a mask. All token mixing goes through it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scheduler_service.errors import InputError

from ..attention import PackLayout, attention
from ..recurrent import Stretch

KEYWORD = "dyncp_pack"
# With this keyword, recurrent kernels run on the CPU, where transformers uses plain PyTorch.
PLAIN = "dyncp_plain"
REACH = "_dyncp_reach"  # the attribute under which an attention module holds its `Reach`


class Reach(NamedTuple):
    """How far back a layer attends; by default through the whole document."""

    window: int | None = None
    chunk: int | None = None


class PackContext:
    """The documents of one call of the model. It is passed as a keyword, so recompute sees it too.

    It is not a dataclass, since FSDP would then hand each layer a copy.

    Attributes:
        positions: `[T]`, each token's position in its document.
        documents: `[T]`, the index of each row's document.
        lengths: `[T]`, the length of each token's document.
        packed_kernels: Recurrent layers may give their kernels many documents at once.
    """

    def __init__(
        self,
        layout: PackLayout,
        positions: Tensor,
        documents: Tensor,
        reaches: Mapping[nn.Module, Reach],
        *,
        packed_kernels: bool = False,
    ) -> None:
        self.layout, self.positions, self.documents = layout, positions, documents
        self._reaches = reaches
        self.lengths = layout.lengths_on_device[documents]
        self.packed_kernels = packed_kernels

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Takes `[T, heads, width]` tensors, and the other keywords of `attention`."""
        return attention(q, k, v, self.layout, **self.reach(layer)._asdict(), **options)

    def reach(self, layer: nn.Module) -> Reach:
        if torch.compiler.is_compiling():  # a look-up by identity would compile each layer apart
            return getattr(layer, REACH, Reach())
        if layer not in self._reaches and any(map(any, self._reaches.values())):
            raise InputError(
                f"a {type(layer).__name__} joined the model after its start-up check, so its "
                "window is unknown; change the model's layers before making the PackedCausalLM"
            )
        return self._reaches.get(layer, Reach())

    def enter(self, rows: Tensor) -> Tensor:
        """Moves rows from zigzag order to the contiguous order that a recurrent layer needs."""
        return Stretch.of(self.layout).enter(rows)

    def leave(self, rows: Tensor) -> Tensor:
        return Stretch.of(self.layout).leave(rows)

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        """Runs a recurrent layer's convolution or scan on this rank's `Stretch`."""
        return operation(Stretch.of(self.layout), *rows, packed=self.packed_kernels)
