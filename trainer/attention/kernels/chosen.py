"""What a job runs each kind of layer on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..accumulate import PLAIN, Accumulator
from ..layer import AttentionLayer
from .base import Kernel


class LayerKind(NamedTuple):
    """Layers of one kind run the same binaries, whatever their scale, sinks and window size."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None
    has_window: bool
    has_chunks: bool
    softcap: float | None

    @classmethod
    def of(cls, layer: AttentionLayer) -> "LayerKind":
        sizes = layer.heads, layer.kv_heads, layer.head_dim, layer.value_dim
        return cls(*sizes, bool(layer.window), bool(layer.chunk), layer.softcap)

    def __str__(self) -> str:
        width = f"{self.head_dim}" + f" and {self.value_dim}" * (self.value_dim != self.head_dim)
        options = {"a window": self.has_window, "chunks": self.has_chunks}
        named = [name for name, has in (options | {"a soft cap": self.softcap}).items() if has]
        heads = f"{self.heads} query and {self.kv_heads} key heads of size {width}"
        return f"layers with {', '.join([heads, *named])}"


@dataclass(frozen=True)
class ChosenKernel:
    """The kernel of one kind of layer.

    Attributes:
        accumulator: Adds up the ring's blocks.
        flops: Operations per second, as measured at start-up. None on a CPU.
    """

    kernel: Kernel
    accumulator: Accumulator = PLAIN
    flops: float | None = None


ChosenKernels = Mapping[LayerKind, ChosenKernel]
