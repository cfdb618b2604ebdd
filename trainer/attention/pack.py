"""What runs inside the attention operator: one rank's attention over one pack, for any layer."""

import functools
import itertools
import logging
import weakref
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..device import Stopwatch
from ..groups import CpGroup
from .blocks import ring_blocks
from .halo import Halo
from .kernels import kernel_for
from .kernels.base import Gradients, Kernel
from .kernels.chosen import ChosenKernel, ChosenKernels, LayerKind
from .layer import AttentionLayer
from .ring import Ring
from .sharding import Sharding
from .tree import TreeSharding, ancestor_blocks
from .tree_halo import TreeHalo

_numbers = itertools.count()
_registered: dict[int, "PackAttention"] = {}
_log = logging.getLogger(__name__)


class PackAttention:
    """Runs each layer on its kernel: full attention on the ring, local attention with a halo."""

    def __init__(
        self,
        sharding: Sharding,
        group: CpGroup,
        device: torch.device,
        waits: Stopwatch,
        kernels: ChosenKernels,
    ) -> None:
        self.local_tokens = sharding.local_tokens
        self._sharding, self._group, self._device, self._waits = sharding, group, device, waits
        self._longest = sharding.longest
        self._blocks, self._kernels = ring_blocks(sharding, group.index, device), kernels
        if isinstance(sharding, TreeSharding):
            ancestors = ancestor_blocks(sharding, device)
            self._blocks = [[*blocks, *ancestors] for blocks in self._blocks]
        self._halos: dict[tuple[int | None, int | None], Halo | TreeHalo] = {}

    def register(self) -> Tensor:
        """Returns a handle: a CPU tensor that holds the number under which `of` finds this object.

        A compiled graph takes the handle as an input, so one graph serves every pack. This object
        lives as long as the handle's storage, so autograd keeps it alive by saving the handle.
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
        scheme, kernel, layer = self._route(q, layer)
        out, lse = scheme.forward(q, k, v, kernel, layer)
        if sinks is not None:
            scores = sinks.to(lse.dtype)
            out.mul_(torch.sigmoid(lse - scores).unsqueeze(-1))
            lse = torch.logaddexp(lse, scores)
        return out, lse

    def backward(self, dout: Tensor, saved: tuple[Tensor, ...], layer: AttentionLayer) -> Gradients:
        """`saved` is q, k, v, out and lse."""
        scheme, kernel, layer = self._route(dout, layer)
        return scheme.backward(dout, saved, kernel, layer)

    def _route(
        self, q: Tensor, layer: AttentionLayer
    ) -> tuple[Ring | Halo | TreeHalo, Kernel, AttentionLayer]:
        built_in, kind = kernel_for(q.device, q.dtype, layer), LayerKind.of(layer)
        if (chosen := self._kernels.get(kind)) is None:
            chosen = ChosenKernel(built_in)
            if any(each.flops for each in self._kernels.values()):
                _warn_of_undescribed(kind, built_in.name)
        if layer.is_local:
            # A window or chunk that no document exceeds hides nothing, and the ring is faster.
            spans = layer.window, layer.chunk
            window, chunk = (n if n and n < self._longest else None for n in spans)
            layer = replace(layer, window=window, chunk=chunk)
        if layer.is_local:
            return self._halo(layer), chosen.kernel, layer
        ring = Ring(self._blocks, self._group, self._waits, chosen.accumulator)
        return ring, chosen.kernel, layer

    def _halo(self, layer: AttentionLayer) -> Halo | TreeHalo:
        if (spans := (layer.window, layer.chunk)) not in self._halos:
            sharding, given = self._sharding, (self._group, self._device, self._waits, layer)
            with torch.inference_mode(False):
                if isinstance(sharding, TreeSharding):
                    self._halos[spans] = TreeHalo(sharding, *given)
                else:
                    self._halos[spans] = Halo(sharding, *given)
        return self._halos[spans]


@functools.cache
def _warn_of_undescribed(kind: LayerKind, kernel: str) -> None:
    _log.warning(
        "%s run on %s, which may be slow, because no kernel was chosen for them; add them to the "
        "`layers` of select_backend",
        *(kind, kernel),
    )
