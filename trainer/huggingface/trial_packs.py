"""The packs on which the trial runs a model. Each lays one kind of fault bare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_service.architectures import Obstacle, Unsupported

from ..attention import PackLayout
from ..groups import CpGroup
from ..recurrent import Stretch
from ..recurrent.scans import Scan
from .pack import PackContext, Reach

ALONE = CpGroup((0,), 0, None)
_KERNEL_TOLERANCE = 0.03  # a few roundings of bfloat16
_BROKEN_KERNEL = 0.1  # no rounding explains as much
_WORST_ROW = 10  # how far rounding may take one row beyond the median's tolerance


def row_error(ours: Tensor, theirs: Tensor, *, each: bool = False) -> float:
    """The median over rows of the relative error, since rounding can tip a router on a few.

    With `each`, the worst row counts too. One that is not finite always does.
    """
    ours, theirs = ours.flatten(1).float(), theirs.flatten(1).float()
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    if not errors.isfinite().all():
        return torch.inf
    return max(float(errors.median()), float(errors.max()) / _WORST_ROW if each else 0.0)


class Shuffled(PackContext):
    """Whole documents on one rank, with their rows in a random `order`.

    Only the pack knows the order, as only the ring knows the zigzag. So whatever else looks at a
    token's neighbours, or at its place in the tensor, shows.

    Attributes:
        meetings: The inputs and then the output of each attention, convolution and scan.
        descriptions: The shapes and options with which each attention layer was called.
    """

    def __init__(
        self, lengths: Sequence[int], order: Tensor, reaches: Mapping[nn.Module, Reach]
    ) -> None:
        self.order = order
        documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        positions = torch.cat([torch.arange(length) for length in lengths])
        self.documents = documents.to(order.device)[order]
        layout = PackLayout(lengths, lengths, ALONE, order.device)
        super().__init__(layout, positions.to(order.device)[order], self.documents, reaches)
        self.meetings: list[list[Tensor]] = []
        self.descriptions: list[dict[str, Any]] = []

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if not len(q) == len(k) == len(self.order):
            raise Unsupported("attention over other rows than its tokens")
        reach, positions = self.reach(layer), self.positions
        back = positions[:, None] - positions
        visible = (self.documents[:, None] == self.documents) & (back >= 0)
        if reach.window:
            visible &= back < reach.window
        if reach.chunk:
            visible &= positions[:, None] // reach.chunk == positions // reach.chunk
        self.meetings.append([q, k, v, _dense_attention(q, k, v, visible, **options)])
        shape = {"heads": q.size(1), "kv_heads": k.size(1), "head_dim": q.size(2)}
        options["sinks"] = options["sinks"] is not None
        self.descriptions.append(shape | {"value_dim": v.size(2)} | reach._asdict() | options)
        return self.meetings[-1][-1]

    def enter(self, rows: Tensor) -> Tensor:
        """Another order again, so that a mixer cannot use the positions that the model has."""
        return rows.flip(0)

    def leave(self, rows: Tensor) -> Tensor:
        return rows.flip(0)

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        inputs = [each.flip(0) for each in rows]
        output = super().recur(operation, *(each[self.order.argsort()] for each in inputs))
        self.meetings.append([*inputs, output[self.order]])
        return self.meetings[-1][-1].flip(0)


class Replayed(PackContext):
    """Some `rows` of a shuffled pack that has run, as one rank of a group would hold them.

    Wherever tokens meet, it answers from the record. So whatever else reads another token, even
    by its right position, shows.

    Attributes:
        error: The worst difference from the recorded inputs.
    """

    def __init__(self, whole: Shuffled, rows: Tensor) -> None:
        super().__init__(whole.layout, whole.positions[rows], whole.documents[rows], {})
        self._meetings = ([each[rows] for each in meeting] for meeting in whole.meetings)
        self.error = 0.0

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self._answer(q, k, v)

    def enter(self, rows: Tensor) -> Tensor:
        return rows

    def leave(self, rows: Tensor) -> Tensor:
        return rows

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        return self._answer(*rows)

    def _answer(self, *inputs: Tensor) -> Tensor:
        *recorded, output = next(self._meetings)
        self.error = max(self.error, *map(row_error, inputs, recorded))
        return output


class KernelCheck(Shuffled):
    """Runs the first scan of each kind with the packed kernel too, forward and backward.

    Refuses the model if the device's kernel is wrong even on one document at a time.

    Attributes:
        faults: For each kind, why its packed kernel cannot be used, or None if it can.
    """

    def __init__(
        self, lengths: Sequence[int], order: Tensor, reaches: Mapping[nn.Module, Reach]
    ) -> None:
        super().__init__(lengths, order, reaches)
        self.faults: dict[type, str | None] = {}

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        if isinstance(operation, Scan) and type(operation) not in self.faults:
            self.faults[type(operation)] = self._fault(operation, rows)
        return super().recur(operation, *rows)

    def _fault(self, scan: Scan, rows: Sequence[Tensor]) -> str | None:
        layout = PackLayout(self.layout.lengths, self.layout.lengths, ALONE)
        on_cpu = [each.cpu().float() for each in rows]
        plain = _outputs_and_gradients(scan.on_cpu(), layout, on_cpu, packed=False)

        def fault(packed: bool, tolerance: float) -> str | None:
            try:
                ours = _outputs_and_gradients(scan, self.layout, rows, packed=packed)
            except Exception as error:  # a missing package, and Triton's errors, have many types
                return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            for mine, theirs in zip(ours, plain, strict=True):
                if not (mine - theirs).norm() <= tolerance * theirs.norm():
                    return f"it is off by {(mine - theirs).norm() / theirs.norm():.0%}"
            return None

        found = fault(True, _KERNEL_TOLERANCE)
        if found and (also_alone := fault(False, _BROKEN_KERNEL)):
            fix = "upgrade or uninstall flash-linear-attention or mamba_ssm"
            raise Unsupported(Obstacle(f"a recurrent kernel that fails ({also_alone})", fix))
        return found


def _outputs_and_gradients(
    scan: Scan, layout: PackLayout, rows: Sequence[Tensor], *, packed: bool
) -> list[Tensor]:
    """Of whole documents, and of a piece that a state enters."""
    with torch.enable_grad(), torch.autocast(layout.device.type, enabled=False):
        inputs = [each.detach().clone().requires_grad_() for each in rows]
        entered = scan.entered(inputs, packed)
        results = [scan(Stretch.of(layout), *inputs, packed=packed), entered.output, entered.state]
        results.append(entered.effect_on_output(entered.state.float()))
        gradients = torch.autograd.grad([each.float().square().sum() for each in results], inputs)
    return [each.detach().float().cpu() for each in (*results, *gradients)]


def _dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
    q, k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1).to(wide) for t in (q, k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.size(2) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.to(total)[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - total).exp(), v).to(dtype).contiguous()
