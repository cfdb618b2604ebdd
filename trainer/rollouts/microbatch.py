"""A microbatch of rollouts: its fields, and differentiable sums over its samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.errors import InputError

from ..device import upload
from ..groups import CpGroup
from ..loader.packing import IGNORED, PackedMicrobatch, locate_shard
from .batch import FlatBatch

NOWHERE = -1


@dataclass(eq=False, kw_only=True)
class RolloutMicrobatch(PackedMicrobatch):
    """A `PackedMicrobatch` that also knows its samples' fields.

    Each token is on one rank of the group, and each sample is owned by one. So a plain `.sum()`
    of per-token or per-sample losses counts everything once, in value and in gradient. A rank
    that owns no sample gets empty tensors, and must still compute and backpropagate its loss.

    Attributes:
        loss_mask: `[local tokens]`; True where `labels` holds a target.
        owned_samples: Which samples of the batch the rows of per-sample tensors stand for.
        sample_scale: As `loss_scale`, for a mean over samples in place of a mean over targets.
    """

    loss_mask: Tensor
    owned_samples: tuple[int, ...]
    sample_scale: float
    _batch: FlatBatch
    # For each local token, or NOWHERE: its sample, and its own and its label's index in the batch.
    _sample_places: NDArray[np.int64]
    _token_places: NDArray[np.int64]
    _label_places: NDArray[np.int64]

    @classmethod
    def _extend(cls, packed: PackedMicrobatch, batch: FlatBatch, ranks: int) -> Self:
        layout, group = packed.layout, packed.layout.group
        rows = [] if packed.samples is None else packed.samples.rows.tolist()
        documents, positions = locate_shard(layout.padded_lengths, group.size, group.index)
        remaining = np.array(layout.lengths)[documents] - positions
        samples = np.array([*rows, NOWHERE])[documents]  # a pack may end in a filler document
        places = batch.starts[samples] + positions
        return cls(
            **vars(packed),
            loss_mask=packed.labels != IGNORED,
            owned_samples=tuple(rows) if group.index == 0 else (),
            sample_scale=ranks / len(batch.lengths),
            _batch=batch,
            _sample_places=np.where(remaining > 0, samples, NOWHERE),
            _token_places=np.where(remaining > 0, places, NOWHERE),
            _label_places=np.where(remaining > 1, places + 1, NOWHERE),
        )

    def at_labels(self, name: str) -> Tensor:
        """A field lined up with `labels`: each row describes the token that is predicted there.

        This suits log-probabilities and advantages. The result is `[local tokens, ...]`, with 0
        where a sample has no next token. A per-sample field repeats along its sample.
        """
        return self._along(name, self._label_places)

    def at_tokens(self, name: str) -> Tensor:
        """A field lined up with `tokens`, as a model's inputs are, with 0 on padding."""
        return self._along(name, self._token_places)

    def per_sample(self, name: str) -> Tensor:
        """A per-sample field, as `[owned samples, ...]`."""
        if name not in self._batch.per_sample:
            raise InputError(
                f"there is no per-sample field {name!r}, only {list(self._batch.per_sample)}; "
                "add it to the rollouts before planning them"
            )
        return self._take(self._batch.per_sample[name], np.array(self.owned_samples, np.int64))

    def sum_per_sample(self, values: Tensor, where: Tensor | None = None) -> Tensor:
        """Sum `[local tokens, ...]` over each whole sample, into `[owned samples, ...]`.

        Differentiable, and collective over the group. Only rows in `where` count: by default
        `loss_mask`, and never padding. Floats add up in float32 or wider, and the rest in int64.
        """
        require_rows("sum_per_sample", values, len(self.tokens), "local token")
        where = self.loss_mask if where is None else where
        if where.shape != self.tokens.shape or where.dtype != torch.bool:
            raise InputError(
                f"`where` is {where.dtype} of shape {list(where.shape)}; "
                f"give torch.bool of shape {list(self.tokens.shape)}"
            )
        inexact = values.is_floating_point() or values.is_complex()
        wide = torch.promote_types(values.dtype, torch.float32) if inexact else torch.int64
        counted = _keep(values.to(wide), where & ~self.padding_mask)
        sums = counted.new_zeros(len(self.layout.lengths), *values.shape[1:])
        sums = sums.index_add(0, self.documents, counted)[: self._pack_samples]
        return sums if self.layout.group.size == 1 else _to_owner(sums, self.layout.group)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat `[owned samples, ...]` along each sample, into `[local tokens, ...]`.

        Differentiable, and collective over the group. Padding gets 0.
        """
        require_rows("spread", values, len(self.owned_samples), "owned sample")
        if self.layout.group.size > 1:
            values = _from_owner(values, self.layout.group, self._pack_samples)
        filled = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return _keep(filled[self.documents], ~self.padding_mask)

    @property
    def _pack_samples(self) -> int:
        return 0 if self.samples is None else len(self.samples)

    def _along(self, name: str, places: NDArray[np.int64]) -> Tensor:
        batch = self._batch
        if name in batch.per_token:
            return self._take(batch.per_token[name], places)
        if name in batch.per_sample:
            samples = np.where(places == NOWHERE, NOWHERE, self._sample_places)
            return self._take(batch.per_sample[name], samples)
        raise InputError(
            f"there is no field {name!r}, only {[*batch.per_token, *batch.per_sample]}; "
            "add it to the rollouts before planning them"
        )

    def _take(self, values: Tensor, places: NDArray[np.int64]) -> Tensor:
        index = torch.from_numpy(places)
        return upload(_keep(values[index], index != NOWHERE), self.tokens.device)


def require_rows(call: str, values: Tensor, rows: int, unit: str) -> None:
    if not isinstance(values, Tensor) or values.shape[:1] != (rows,):
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{call} got {got}; give a tensor [{rows}, ...], one row per {unit}")


def _keep(values: Tensor, rows: Tensor) -> Tensor:
    """Zero the other rows, even if they hold NaN."""
    return torch.where(rows.view(-1, *[1] * (values.ndim - 1)), values, values.new_zeros(()))


def _to_owner(parts: Tensor, group: CpGroup) -> Tensor:
    sums: Tensor = _ToOwner.apply(parts, group)  # type: ignore[no-untyped-call]
    return sums


def _from_owner(owned: Tensor, group: CpGroup, rows: int) -> Tensor:
    copies: Tensor = _FromOwner.apply(owned, group, rows)  # type: ignore[no-untyped-call]
    return copies


class _ToOwner(torch.autograd.Function):
    """The group's sum on its first rank, and no rows on the others."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: CpGroup) -> Tensor:
        ctx.arguments = group, len(parts)
        sums = parts.clone(memory_format=torch.contiguous_format)
        if len(sums):
            dist.all_reduce(sums, group=group.process_group)
        return sums if group.index == 0 else sums[:0].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _from_owner(gradient, *ctx.arguments), None


class _FromOwner(torch.autograd.Function):
    """The first rank's rows on the whole group: the adjoint of `_ToOwner`."""

    @staticmethod
    def forward(ctx: Any, owned: Tensor, group: CpGroup, rows: int) -> Tensor:
        ctx.group = group
        copies = owned.new_empty(rows, *owned.shape[1:])
        if group.index == 0:
            copies.copy_(owned)
        if rows:
            dist.broadcast(copies, group.ranks[0], group.process_group)
        return copies

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _to_owner(gradient, ctx.group), None, None
