"""One microbatch as attention sees it: its documents, its group and its backend."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes
from scheduler_service.planning.prefixes import check_prefixes

from ..device import Stopwatch, upload
from ..groups import CpGroup
from .kernels.chosen import ChosenKernels, LayerKind
from .pack import PackAttention
from .sharding import Ints, Lengths, Sharding, as_counts, running_sum
from .te_backend import TransformerEngine
from .tree import TreeSharding

_MAX_PACK_TOKENS = 2**31 - 1  # the kernels take int32 boundaries

T = TypeVar("T")


class Backend(Protocol):
    """What computes attention. `select_backend` returns one, and `PackLayout` takes it."""

    @property
    def name(self) -> str:
        """Either "torch" or "te"."""

    @property
    def reason(self) -> str:
        """Why this backend was chosen."""

    @property
    def kernel(self) -> str:
        """What full attention runs on, as `derive_cost` names it."""

    @property
    def engine(self) -> TransformerEngine | None:
        """Transformer Engine, if it was chosen. Our attention runs the layers that it cannot."""


@dataclass(frozen=True)
class Choice:
    """The `Backend` that `select_backend` returns.

    Attributes:
        kernels: What our attention runs each kind of layer on. Other kinds get PyTorch's kernel.
        engine_flops: The measured rate of `engine`, for each kind that it runs.
    """

    name: str
    reason: str
    kernel: str
    engine: TransformerEngine | None = None
    kernels: ChosenKernels = field(default_factory=dict, hash=False, repr=False)
    engine_flops: Mapping[LayerKind, float] = field(default_factory=dict, hash=False, repr=False)


class PackLayout:
    """One microbatch's documents and group, with the index tensors that attention needs.

    Make it once per microbatch, in any thread, and pass it to every layer. It communicates with
    no other rank and does not wait for the device.

    Attributes:
        lengths: real tokens in each document of the whole pack; 0 for one that is all padding.
        padded_lengths: the same with the padding at each document's end.
        group: the ranks that share the pack.
        prefixes: the documents' order and shared prefixes, or None. A prefix is stored only once.
        sharding: which rows each member holds.
        local_tokens: the rows that this rank holds, padding included.
        max_seqlen: the longest padded document.
        waits: a stopwatch that runs while this rank is blocked on the others.
        handle: a small CPU tensor that stands for this layout in the attention operator.
        engine: Transformer Engine, if it runs this pack's full attention.
    """

    def __init__(
        self,
        lengths: Lengths,
        padded_lengths: Lengths,
        group: CpGroup,
        device: torch.device | str = "cpu",
        backend: Backend | None = None,
        *,
        prefixes: Prefixes | None = None,
    ) -> None:
        self.sharding = Sharding(padded_lengths, group.size)
        self.sharding.check_member(group.index)
        padded = self.sharding.padded_lengths
        real = _checked_lengths(lengths, padded)
        if prefixes is not None:
            check_prefixes(prefixes, real)
            self.sharding = TreeSharding(padded, group.size, prefixes)
        self.prefixes = prefixes
        self.lengths: tuple[int, ...] = tuple(real.tolist())
        self.padded_lengths: tuple[int, ...] = tuple(padded.tolist())
        self.group = group
        self.backend = backend
        self.local_tokens = self.sharding.local_tokens
        self.max_seqlen = int(padded.max())
        self._bounds = upload(running_sum(real).astype(np.int32), torch.device(device))
        self.device = self._bounds.device  # "cuda" resolved to an index
        self._padded_bounds = upload(self.sharding.bounds.astype(np.int32), self.device)
        self.waits = Stopwatch(self.device)
        kernels = backend.kernels if isinstance(backend, Choice) else {}
        pack = PackAttention(self.sharding, group, self.device, self.waits, kernels)
        self.handle = pack.register()
        # Transformer Engine has only a flat ring, and no mask for a tree.
        self.engine = backend.engine if backend and not (group.inner or prefixes) else None
        self._cache: dict[Hashable, Any] = {}

    @property
    def cu_seqlens(self) -> torch.Tensor:
        """The running sum of `lengths`; int32, on the device."""
        require_whole_documents(self, "a kernel that takes cu_seqlens")
        return self._bounds

    @property
    def cu_seqlens_padded(self) -> torch.Tensor:
        """The same of `padded_lengths`."""
        require_whole_documents(self, "a kernel that takes cu_seqlens_padded")
        return self._padded_bounds

    @property
    def lengths_on_device(self) -> torch.Tensor:
        """`lengths`, as int32."""
        return self._bounds.diff()

    @property
    def wait_seconds(self) -> float:
        """How long this rank was blocked on transfers. On a GPU, 0 until the device is done."""
        return self.waits.seconds() or 0.0

    def cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """`build()`, called by the first layer that asks for `key` and kept for the others."""
        if key not in self._cache:
            with torch.inference_mode(False):  # a training pass may follow on the same layout
                self._cache[key] = build()
        result: T = self._cache[key]
        return result


def require_whole_documents(layout: PackLayout, user: str) -> None:
    """Refuses shared prefixes, for a `user` that needs each document's rows to be adjacent."""
    if layout.prefixes:
        raise InputError(
            f"{user} cannot share prefixes, since it needs every row of each document; "
            "plan without share_prefixes"
        )


def _checked_lengths(lengths: Lengths, padded: Ints) -> Ints:
    real = as_counts("lengths", lengths)
    if real.size != padded.size:
        raise InputError(
            f"{real.size} lengths but {padded.size} padded lengths; give one of each per document"
        )
    if (cut := np.flatnonzero(real > padded)).size:
        raise InputError(
            f"document {cut[0]} has {real[cut[0]]} tokens but a padded length of "
            f"{padded[cut[0]]}; the padded length includes the real tokens"
        )
    if not padded.any():
        raise InputError("the pack is empty; give an idle rank one document of padding, length 0")
    if padded.sum() > _MAX_PACK_TOKENS:
        raise InputError(
            f"the pack has {padded.sum()} tokens, above the limit of {_MAX_PACK_TOKENS}; split it"
        )
    return real
