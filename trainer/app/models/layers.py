"""The built-in model's attention and MLP. Hidden states are `[local tokens, hidden size]`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...attention import PackLayout, attention
from ...device import in_compute_dtype
from ...sharding import local
from ..parallel.tensor import TensorPeers

ROPE_BASE = 10_000.0
NORM_EPS = 1e-5


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """What layers need to know of the microbatch.

    It is an argument and never a module's state, so that a recomputed layer sees its own.
    `documents` and `padding` cover this tensor peer's tokens, and the rest all of its DP×CP rank's.
    """

    layout: PackLayout
    cos: Tensor
    sin: Tensor
    documents: Tensor
    padding: Tensor


def rotary_tables(positions: Tensor, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines, `[T, 1, head_dim / 2]`. Angles need float64 at long positions."""
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float64, device=positions.device)
    angles = positions[:, None, None] * ROPE_BASE ** (-exponents / head_dim)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _rotate(heads: Tensor, pack: LayerInputs) -> Tensor:
    first, second = heads.chunk(2, -1)
    halves = (first * pack.cos - second * pack.sin, second * pack.cos + first * pack.sin)
    return torch.cat(halves, -1).to(heads.dtype)


class Projection(nn.Module):
    """A linear map without bias. Tensor peers split the weight's dimension `split`, if any."""

    def __init__(self, inputs: int, outputs: int, split: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.split = split

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, local(self.weight))


class SelfAttention(nn.Module):
    def __init__(self, hidden_size: int, heads: int, kv_heads: int, peers: TensorPeers) -> None:
        super().__init__()
        self.head_dim, self.peers = hidden_size // heads, peers
        self.query = Projection(hidden_size, hidden_size, split=0)
        self.key = Projection(hidden_size, kv_heads * self.head_dim, split=0)
        self.value = Projection(hidden_size, kv_heads * self.head_dim, split=0)
        self.output = Projection(hidden_size, hidden_size, split=1)

    def forward(self, hidden: Tensor, pack: LayerInputs) -> Tensor:
        hidden = self.peers.enter(in_compute_dtype(hidden))
        query, key, value = (
            project(hidden).unflatten(-1, (-1, self.head_dim))
            for project in (self.query, self.key, self.value)
        )
        mixed = attention(_rotate(query, pack), _rotate(key, pack), value, pack.layout).flatten(1)
        return self.peers.leave(self.output(mixed))


class Mlp(nn.Module):
    def __init__(self, hidden_size: int, width: int, peers: TensorPeers) -> None:
        super().__init__()
        self.peers = peers
        self.gate = Projection(hidden_size, width, split=0)
        self.up = Projection(hidden_size, width, split=0)
        self.down = Projection(width, hidden_size, split=1)

    def forward(self, hidden: Tensor, pack: LayerInputs) -> tuple[Tensor, None]:
        hidden = self.peers.enter(in_compute_dtype(hidden))
        inner = functional.silu(self.gate(hidden)) * self.up(hidden)
        return self.peers.leave(self.down(inner)), None
