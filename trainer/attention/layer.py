"""What one layer's attention computes, apart from any pack."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from scheduler_service.errors import InputError


@dataclass(frozen=True)
class AttentionLayer:
    """Query `i` of a document sees its keys `j <= i`, unless a window or a chunk hides them.

    Attributes:
        heads, kv_heads: this rank's query heads, and its key and value heads.
        head_dim, value_dim: the size of a key, and of a value; by default they are equal.
        scale: multiplies the scores; by default `head_dim ** -0.5`.
        window: query `i` sees only keys `j > i - window`.
        chunk: query `i` sees only keys with `j // chunk == i // chunk`.
        softcap: a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: whether each head has a learned score that joins every softmax, with no value.
    """

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    scale: float | None = None
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    sinks: bool = False

    def __post_init__(self) -> None:
        if self.value_dim is None:
            object.__setattr__(self, "value_dim", self.head_dim)
        sizes = {n: getattr(self, n) for n in ("heads", "kv_heads", "head_dim", "value_dim")}
        if min(sizes.values()) < 1 or self.heads % self.kv_heads:
            listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise InputError(f"{listed}: all must be positive, and kv_heads must divide heads")
        check_options(self.window, self.chunk, self.softcap)

    @property
    def score_scale(self) -> float:
        return float(self.head_dim**-0.5 if self.scale is None else self.scale)

    @property
    def width(self) -> int:
        """The larger of the two head sizes."""
        return max(self.head_dim, self.value_dim or 0)

    @property
    def is_local(self) -> bool:
        """Whether a query sees only keys near it."""
        return self.window is not None or self.chunk is not None


def options_of(layer: AttentionLayer) -> dict[str, Any]:
    """The keywords of `attention` for a layer, apart from the sinks."""
    return {name: getattr(layer, name) for name in ("scale", "window", "chunk", "softcap")}


def check_options(window: int | None, chunk: int | None, softcap: float | None) -> None:
    for name, span in ("window", window), ("chunk", chunk):
        whole = isinstance(span, Integral) and not isinstance(span, bool)
        if span is not None and not (whole and span >= 1):
            raise InputError(
                f"{name} is {span!r}; give a whole number of tokens from 1 up, which counts "
                "the query's own, or None"
            )
    if softcap is not None and not 0 < softcap < math.inf:
        raise InputError(f"softcap is {softcap}; give a positive number, or None")
