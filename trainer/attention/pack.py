"""What runs inside the attention operator: one rank's attention over one pack, for any layer."""

import itertools
import weakref
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..device import Stopwatch
from ..groups import CpGroup
from .accumulate import PLAIN
from .blocks import ring_blocks
from .halo import Halo
from .kernels import kernel_for
from .kernels.base import Gradients
from .layer import AttentionLayer
from .ring import Ring
from .sharding import Sharding

_numbers = itertools.count()
_registered: dict[int, "PackAttention"] = {}


class PackAttention:
    """Gives each layer the ring or a halo, and its kernel. Tensors are contiguous."""

    def __init__(
        self, sharding: Sharding, group: CpGroup, device: torch.device, waits: Stopwatch
    ) -> None:
        self.local_tokens = sharding.local_tokens
        self._sharding, self._group, self._device, self._waits = sharding, group, device, waits
        self._longest = int(sharding.padded_lengths.max())
        self._ring = Ring(ring_blocks(sharding, group.index, device), group, waits, PLAIN)
        self._halos: dict[tuple[int | None, int | None], Halo] = {}

    def register(self) -> Tensor:
        """A handle: a CPU tensor that holds this object's number.

        A compiled graph takes it as an input, and so serves every pack. The object lives exactly
        as long as the handle's memory does, so a graph that saves the handle for backward keeps it.
        """
        number = next(_numbers)
        memory = np.array([number])
        _registered[number] = self
        weakref.finalize(memory, _registered.pop, number)
        with torch.inference_mode(False):  # a training pass may follow on the same layout
            return torch.from_numpy(memory)

    @staticmethod
    def of(handle: Tensor) -> "PackAttention":
        (number,) = handle.tolist()
        if number not in _registered:
            raise InputError(
                "attention was given a copy of the handle of a PackLayout that no longer exists; "
                "keep the microbatch until its backward pass has run"
            )
        return _registered[number]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        """Out and lse. A sink only enlarges the denominator, so backward needs no change for it."""
        kernel = kernel_for(q.device, q.dtype, layer)
        scheme, layer = self._scheme(layer)
        out, lse = scheme.forward(q, k, v, kernel, layer)
        if sinks is not None:
            scores = sinks.to(lse.dtype)
            out.mul_(torch.sigmoid(lse - scores).unsqueeze(-1))
            lse = torch.logaddexp(lse, scores)
        return out, lse

    def backward(self, dout: Tensor, saved: tuple[Tensor, ...], layer: AttentionLayer) -> Gradients:
        """`saved` is q, k, v, out and lse."""
        kernel = kernel_for(dout.device, dout.dtype, layer)
        scheme, layer = self._scheme(layer)
        return scheme.backward(dout, saved, kernel, layer)

    def _scheme(self, layer: AttentionLayer) -> tuple[Ring | Halo, AttentionLayer]:
        """A window or chunk that no document exceeds hides nothing, and the ring is faster then."""
        if not layer.is_local:
            return self._ring, layer
        window, chunk = (
            n if n and n < self._longest else None for n in (layer.window, layer.chunk)
        )
        layer = replace(layer, window=window, chunk=chunk)
        if not layer.is_local:
            return self._ring, layer
        if (window, chunk) not in self._halos:
            with torch.inference_mode(False):
                halo = Halo(self._sharding, self._group, self._device, self._waits, layer)
            self._halos[window, chunk] = halo
        return self._halos[window, chunk], layer
