"""One rank's shard of a pack, as every loader yields it."""

from __future__ import annotations

import warnings
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.data import Samples
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute

from ..attention import PackLayout, Sharding
from ..device import upload
from ..groups import CpGroup
from .borrowing import Borrowing, Conflicts
from .fields import Fields
from .visuals import PackedVisuals, StepVisuals

NOWHERE = -1
_AMBIGUOUS_STEP = (
    "a step whose samples share rows that only one of them has labels on. To say whose values "
    'those rows hold, pass shared_labels="all" if the values do not depend on the labels, as with '
    'entropies and rewards, or "owner" if they do, as with log-probabilities'
)
IGNORED = -100  # the label that cross_entropy skips
# torch 2.11 has no `where` for these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class HostCopy:
    """A host copy of a device tensor's values, which is valid until the tensor is edited in place.

    It is no dataclass, so that DDP and FSDP pass it through untouched.
    """

    def __init__(self, tensor: Tensor, values: NDArray[np.int64]) -> None:
        self._tensor, self.values = tensor, values
        # PyTorch counts a tensor's edits in place, unless it was made in inference mode.
        self._edits = None if tensor.is_inference() else tensor._version

    def matches(self, tensor: Tensor) -> bool:
        return tensor is self._tensor and self._edits is not None and self._edits == tensor._version


@dataclass(eq=False)
class PackedMicrobatch:
    """This rank's zigzag shard of a pack, in THD order. Tensors are `[local tokens]`.

    Each token is on one rank of the group, and the group's first rank owns the samples. So a plain
    `.sum()` of per-token or per-sample losses counts everything once, in value and in gradient. A
    rank that owns no sample gets empty tensors, and must still compute and backpropagate its loss.

    Where samples share a prefix, its rows belong to the one sample that may have labels there.

    Attributes:
        tokens: Token ids; 0 on padding.
        positions: Each token's position in its own document.
        labels: Each token's target, already shifted; -100 where it has none.
        padding_mask: True on padding.
        documents: Which document of the pack each token belongs to.
        layout: Boundaries and group; what `attention` takes.
        future_tokens, future_labels: `[depths, local tokens]`, for multi-token prediction.
            Row d holds `tokens` and `labels` from d + 1 tokens later in the document.
        samples: The datasets and rows in the whole pack; None on a zero-weight microbatch.
        loss_scale: Multiply the summed loss by this, if gradients are averaged over ranks.
        is_last: This rank's last microbatch of the step, so reduce gradients in its backward.
        may_overlap: Gradient reduction may overlap this backward pass, since no other rank of the
            group has a later microbatch.
        loss_mask: True where `labels` holds a target.
        owned_samples: The dataset row or batch index of each entry of a per-sample tensor. It is
            empty except on the group's first rank.
        sample_scale: As `loss_scale`, for a mean over samples in place of a mean over targets.
        recompute: What the model must run again in backward, for the pack to fit in memory.
            None if the plan leaves that to the model's own setting.
        visuals: This rank's part in the pack's images and videos. None if the pack has none.
    """

    tokens: Tensor
    positions: Tensor
    labels: Tensor
    padding_mask: Tensor
    documents: Tensor
    layout: PackLayout
    future_tokens: Tensor
    future_labels: Tensor
    samples: Samples | None = None
    round: int = 0
    loss_scale: float = 0.0
    is_last: bool = False
    may_overlap: bool = False
    _: KW_ONLY
    loss_mask: Tensor = None  # type: ignore[assignment]
    owned_samples: tuple[int, ...] = ()
    sample_scale: float = 0.0
    recompute: Recompute | None = None
    visuals: PackedVisuals | None = None
    _step_visuals: StepVisuals = field(default_factory=StepVisuals)
    _fields: Fields = field(default_factory=Fields)
    _host_labels: tuple[HostCopy, ...] = ()  # of `labels` and `future_labels`
    # Sharing was asked for. What cannot share then fails in the first step, and on every rank.
    _may_share_prefixes: bool = False
    _conflicts: Conflicts = field(default_factory=Conflicts)

    def __post_init__(self) -> None:
        if self.loss_mask is None:
            self.loss_mask = self.labels != IGNORED

    def _target_rows(self, depth: int = 0, within: slice = slice(None)) -> Tensor:
        """The indices of the rows of `labels[within]` that have a target, on its device.

        A `depth` above 0 stands for `future_labels[depth - 1]`. The host knows the answer without
        waiting for the device, unless the labels have been edited or replaced.
        """
        labels = self.future_labels if depth else self.labels
        known = (copy.values for copy in self._host_labels if copy.matches(labels))
        if (values := next(known, None)) is None:
            values = labels.cpu().numpy()
        values = values[depth - 1] if depth else values
        return upload(np.flatnonzero(values[within] != IGNORED), labels.device)

    def at_labels(self, name: str) -> Tensor:
        """A field lined up with `labels`: each row describes the token that is predicted there.

        This suits log-probabilities and advantages. The result is `[local tokens, ...]`, with 0
        where a sample has no next token. A per-sample field repeats along its sample.
        """
        return self._along(name, ahead=1)

    def at_tokens(self, name: str) -> Tensor:
        """A field lined up with `tokens`, as a model's inputs are, with 0 on padding."""
        if name in self._conflicts.fields:
            raise InputError(
                f"at_tokens({name!r}) has no one value on a shared prefix, where samples differ "
                "in that field; read it with at_labels, or plan without share_prefixes"
            )
        return self._along(name, ahead=0)

    def per_sample(self, name: str) -> Tensor:
        """A per-sample field, as `[owned samples, ...]`."""
        if name not in self._fields.per_sample:
            raise InputError(
                f"there is no per-sample field {name!r}, only {list(self._fields.per_sample)}; "
                "add it to the samples before they are planned"
            )
        return self._take(self._fields.per_sample[name], np.arange(len(self.owned_samples)))

    def spread(self, values: Tensor) -> Tensor:
        """Repeat `[owned samples, ...]` along each sample, into `[local tokens, ...]`.

        Differentiable, and collective over the group. Padding gets 0.
        """
        require_rows("spread", values, len(self.owned_samples), "owned sample")
        if self.layout.group.size > 1:
            values = _from_owner(values, self.layout.group, self._pack_samples)
        filled = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return _keep_rows(filled[self.documents], ~self.padding_mask)

    def sum_per_sample(
        self,
        values: Tensor,
        where: Tensor | None = None,
        *,
        shared_labels: Literal["all", "owner"] | None = None,
    ) -> Tensor:
        """Sum `[local tokens, ...]` over each whole sample, into `[owned samples, ...]`.

        The group's first rank owns the pack's samples, and the others get no rows. Differentiable,
        and collective over the group. Only rows in `where` count: by default those with a label,
        and never padding. Floats add up in float32 or wider, and the rest in int64.

        A shared row counts for every sample that holds it. But one with a label, as in a chat's
        earlier turn, would have had no label in the other samples. In a step with such rows, any
        `where` but `loss_mask` needs `shared_labels`, and in other steps its lack is a warning. It
        is "all" for values that do not depend on the label, such as entropies, and "owner" for
        those that do, such as log-probabilities.
        """
        require_rows("sum_per_sample", values, len(self.tokens), "local token")
        if shared_labels not in (None, "all", "owner"):
            raise InputError(f'shared_labels is {shared_labels!r}; give "all" or "owner"')
        on_labels = where is None or where is self.loss_mask
        if self._may_share_prefixes and not on_labels and shared_labels is None:
            if self._conflicts.has_labels:
                raise InputError(f"sum_per_sample cannot go on, since this is {_AMBIGUOUS_STEP}")
            warnings.warn(f"sum_per_sample will fail in {_AMBIGUOUS_STEP}", stacklevel=2)
        borrowing = None if on_labels else Borrowing.of(self.layout)
        where = self.labels != IGNORED if where is None else where
        if where.shape != self.tokens.shape or where.dtype != torch.bool:
            raise InputError(
                f"`where` is {where.dtype} of shape {list(where.shape)}; "
                f"give torch.bool of shape {list(self.tokens.shape)}"
            )
        inexact = values.is_floating_point() or values.is_complex()
        wide = torch.promote_types(values.dtype, torch.float32) if inexact else torch.int64
        counted = _keep_rows(values.to(wide), where & ~self.padding_mask)
        sums = counted.new_zeros(len(self.layout.lengths), *values.shape[1:])
        if borrowing:
            for_all = shared_labels == "all"
            sums = borrowing.sums(counted if for_all else _keep_rows(counted, ~self.loss_mask))
        sums = sums.index_add(0, self.documents, counted)[: self._pack_samples]
        return sums if self.layout.group.size == 1 else _to_owner(sums, self.layout.group)

    @property
    def _pack_samples(self) -> int:
        return 0 if self.samples is None else len(self.samples)

    def _locate(self, ahead: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each local token, its sample in the pack and the position `ahead` of its own.

        The sample is `NOWHERE` if that position lies beyond the sample's end.
        """
        layout = self.layout
        documents, positions = locate_shard(layout.sharding, layout.group.index)
        is_inside = positions + ahead < np.array(layout.lengths)[documents]
        return np.where(is_inside, documents, NOWHERE), positions + ahead

    def _along(self, name: str, ahead: int) -> Tensor:
        fields, (samples, positions) = self._fields, self._locate(ahead)
        if name in fields.per_sample:
            return self._take(fields.per_sample[name], samples)
        if name not in fields.per_token:
            raise InputError(
                f"there is no field {name!r}, only {[*fields.per_token, *fields.per_sample]}; "
                "add it to the samples before they are planned"
            )
        starts = np.cumsum(self.layout.lengths) - self.layout.lengths
        index = np.where(samples == NOWHERE, NOWHERE, starts[samples] + positions)
        return self._take(fields.per_token[name], index)

    def _take(self, values: Tensor, index: NDArray[np.int64]) -> Tensor:
        rows = torch.from_numpy(index)
        return upload(_keep_rows(values[rows], rows != NOWHERE), self.tokens.device)


def locate_shard(sharding: Sharding, cp_rank: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each token that a rank holds, its document and its position in that document."""
    documents = np.repeat(sharding.documents, sharding.padded_lengths // sharding.cp_size)
    return documents, sharding.positions(cp_rank)


def require_rows(call: str, values: Tensor, rows: int, unit: str) -> None:
    if not isinstance(values, Tensor) or values.shape[:1] != (rows,):
        got = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise InputError(f"{call} got {got}; give a tensor [{rows}, ...], one row per {unit}")


def _keep_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Zero the other rows, even if they hold NaN."""
    if signed := _SIGNED.get(values.dtype):
        return _keep_rows(values.view(signed), rows).view(values.dtype)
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
