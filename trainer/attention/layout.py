"""Where a pack's documents begin and end, and which of their tokens each rank holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from scheduler_service.errors import InputError

from ..device import Stopwatch, upload
from ..groups import CpGroup
from .backend import Backend
from .blocks import concatenated_ranges, ring_blocks, running_sum

Lengths = Sequence[int] | NDArray[np.integer]

_MAX_PACK_TOKENS = 2**31 - 1  # the kernels take int32 boundaries


def shard_indices(padded_lengths: Lengths, cp_size: int, cp_rank: int) -> NDArray[np.int64]:
    """The positions in the padded pack that one rank of a group holds, in its own order.

    Each document is cut into `2 * cp_size` equal chunks, and the rank takes chunk `cp_rank` from
    the front and chunk `cp_rank` from the back. A group of one holds the whole pack.
    """
    padded = _checked_padding(padded_lengths, cp_size, cp_rank)
    if cp_size == 1:
        return np.arange(padded.sum(), dtype=np.int64)
    bounds, chunks = running_sum(padded), padded // (2 * cp_size)
    starts = np.stack([bounds[:-1] + cp_rank * chunks, bounds[1:] - (cp_rank + 1) * chunks], axis=1)
    return concatenated_ranges(starts.ravel(), np.repeat(chunks, 2))


class PackLayout:
    """One microbatch's documents and group, with every index tensor that attention needs.

    Make it once per microbatch, in any thread, and pass it to every layer. It communicates with
    no other rank and does not wait for the device.

    Attributes:
        lengths: real tokens in each document of the whole pack; 0 for one that is all padding.
        padded_lengths: the same with the padding at each document's end.
        group: the ranks that share the pack.
        local_tokens: the rows that this rank holds, padding included.
        max_seqlen: the longest padded document.
        cu_seqlens, cu_seqlens_padded: running sums of the two lengths; int32, on the device.
    """

    def __init__(
        self,
        lengths: Lengths,
        padded_lengths: Lengths,
        group: CpGroup,
        device: torch.device | str = "cpu",
        backend: Backend | None = None,
    ) -> None:
        padded = _checked_padding(padded_lengths, group.size, group.index)
        real = _checked_lengths(lengths, padded)
        self.lengths: tuple[int, ...] = tuple(real.tolist())
        self.padded_lengths: tuple[int, ...] = tuple(padded.tolist())
        self.group = group
        self.backend = backend
        self.local_tokens = int(padded.sum()) // group.size
        self.max_seqlen = int(padded.max())
        self.cu_seqlens = upload(running_sum(real).astype(np.int32), torch.device(device))
        self.device = self.cu_seqlens.device  # "cuda" resolved to an index
        self.cu_seqlens_padded = upload(running_sum(padded).astype(np.int32), self.device)
        self._waits = Stopwatch(self.device)
        # No kernel may see an empty document: the CPU one divides by its length.
        local_lengths = padded[padded > 0] // group.size
        self._blocks = ring_blocks(local_lengths, group.size, group.index, self.device)
        self._prepared: Any = None if backend is None else backend._prepare(self)

    @property
    def wait_seconds(self) -> float:
        """How long our ring was blocked on transfers. On a GPU, 0 until the device is done."""
        return self._waits.seconds() or 0.0


def _as_counts(name: str, values: Lengths) -> NDArray[np.int64]:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError(
            f"{name} must be one integer per document, not {array.dtype} of shape {array.shape}"
        )
    if array.size and array.min() < 0:
        raise InputError(f"{name}[{array.argmin()}] is {array.min()}; it must be at least 0")
    return array.astype(np.int64)


def _checked_padding(padded_lengths: Lengths, cp_size: int, cp_rank: int) -> NDArray[np.int64]:
    if not 0 <= cp_rank < cp_size:
        raise InputError(
            f"rank {cp_rank} is not in a group of {cp_size}; count from 0 in the group"
        )
    padded = _as_counts("padded_lengths", padded_lengths)
    multiple = 2 * cp_size if cp_size > 1 else 1
    if (uneven := np.flatnonzero(padded % multiple)).size:
        length = padded[uneven[0]]
        raise InputError(
            f"document {uneven[0]} is padded to {length} tokens, but a group of {cp_size} needs a "
            f"multiple of {multiple}; pad it to {length + -length % multiple}"
        )
    return padded


def _checked_lengths(lengths: Lengths, padded: NDArray[np.int64]) -> NDArray[np.int64]:
    real = _as_counts("lengths", lengths)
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
