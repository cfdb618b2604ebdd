"""The packs on which the start-up check runs a model. They watch or replace its token mixing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_service.architectures import Obstacle, Unsupported

from ..attention import AttentionLayer, PackLayout
from ..attention.startup_check import causal_mask, dense_attention
from ..compare import (
    BROKEN_RECURRENT_KERNEL,
    IDENTICAL,
    LOGITS,
    RECURRENT_KERNEL,
    Difference,
    Tolerance,
    compare,
    compare_functions,
)
from ..recurrent import Stretch
from ..recurrent.scans import Scan
from ..transforms import ALONE
from .pack import PackContext, Reach


class RecordingPack(PackContext):
    """Whole documents on one rank, with their rows in a random `order`.

    The shuffle stands in for zigzag sharding. Attention and scans go through this class, which
    undoes it. Any other code that reads a token's neighbours, or its index in the tensor, gets a
    wrong result, as it would under context parallelism.

    Attributes:
        inexact: Modules whose rounding of one token depends on the other tokens.
        kept: `[T]`, the rows that `ReplayingPack` leaves unchanged: every second row, but none of
            the first document, and no document's first or last token.
        record: An entry for each call of attention, a convolution, a scan or an inexact module. It
            holds the kept rows of the tensors that a replay compares, and last the call's whole
            output.
        layers: What each call of attention asked for.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        order: Tensor,
        reaches: Mapping[nn.Module, Reach],
        inexact: Collection[nn.Module] = (),
    ) -> None:
        documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        positions = torch.cat([torch.arange(length) for length in lengths])
        layout = PackLayout(lengths, lengths, ALONE, order.device)
        super().__init__(layout, positions.to(order)[order], documents.to(order)[order], reaches)
        self.order, self.inexact = order, inexact
        is_inner = (self.documents > 0) & (self.positions > 0) & (self.positions < self.lengths - 1)
        self.kept = is_inner & (is_inner.cumsum(0) % 2 == 0)
        self.record: list[list[Tensor]] = []
        self.layers: list[AttentionLayer] = []

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if not len(q) == len(k) == len(self.order):
            raise Unsupported("attention over other rows than its tokens")
        sinks = options.pop("sinks")
        options |= self.reach(layer)._asdict() | {"sinks": sinks is not None}
        kind = AttentionLayer(q.size(1), k.size(1), q.size(2), v.size(2), **options)
        self.layers.append(kind)
        visible = causal_mask(self.positions, self.positions, kind)
        visible &= self.documents[:, None] == self.documents
        return self._recorded((q, k, v), dense_attention(q, k, v, visible, kind, sinks))

    def enter(self, rows: Tensor) -> Tensor:
        """Reverses the rows, so that a recurrent layer cannot rely on the model's positions."""
        return rows.flip(0)

    leave = enter

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        inputs = [each.flip(0) for each in rows]
        output = super().recur(operation, *(each[self.order.argsort()] for each in inputs))
        return self._recorded(inputs, output[self.order]).flip(0)

    def after_inexact_module(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        rows = _first(output).flatten(0, -2)
        self._recorded([rows], rows)

    def _recorded(self, compared: Sequence[Tensor], output: Tensor) -> Tensor:
        # It keeps copies, since the model may write to the originals.
        self.record.append([*(each[self.kept] for each in compared), output.clone()])
        return output


class ReplayingPack(PackContext):
    """A recorded pack again, in which only the `kept` rows keep their tokens and positions.

    Attention, convolutions and scans return what they did before. Nothing else may read another
    token, since that may be in another document or on another rank. So the kept rows must give
    the recorded results bit for bit, however coarse the arithmetic. The exception is the output of
    an inexact module: it need only be close, and is then replaced by the recorded one.

    Attributes:
        differences: Between the kept rows and the record.
    """

    def __init__(self, recorded: RecordingPack) -> None:
        self.kept, positions = recorded.kept, recorded.positions
        positions = positions.where(self.kept, positions.max().clamp(max=1))
        super().__init__(recorded.layout, positions, recorded.documents, {})
        self.inexact, self._record = recorded.inexact, recorded.record
        self.differences: list[Difference] = []

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self._replayed((q, k, v), is_exact=layer not in self.inexact)

    def enter(self, rows: Tensor) -> Tensor:
        return rows.flip(0)

    leave = enter

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        return self._replayed([each.flip(0) for each in rows], is_exact=True).flip(0)

    def after_inexact_module(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        rows = self._replayed([_first(output).flatten(0, -2)], is_exact=False)
        rows = rows.view_as(_first(output))
        return (rows, *output[1:]) if isinstance(output, tuple) else rows

    def require_identical(self, found: Tensor, recorded: Tensor) -> None:
        self.differences.append(compare("output", found[self.kept], recorded[self.kept], IDENTICAL))

    def _replayed(self, tensors: Sequence[Tensor], *, is_exact: bool) -> Tensor:
        *earlier, output = self._record.pop(0)
        tolerance, epsilon = IDENTICAL if is_exact else LOGITS, torch.finfo(output.dtype).eps
        for found, recorded in zip(tensors, earlier, strict=True):
            difference = compare("hidden state", found[self.kept], recorded, tolerance, epsilon)
            self.differences.append(difference)
        return output


class ScanCheckingPack(RecordingPack):
    """Compares the first scan of each kind with plain PyTorch on the CPU, forward and backward.

    It refuses the model if the device's kernel is wrong even on one document at a time.

    Attributes:
        faults: For each kind, why its kernel cannot take many documents at once, or else None.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.faults: dict[type, str | None] = {}

    def recur(self, operation: Callable[..., Tensor], *rows: Tensor) -> Tensor:
        if isinstance(operation, Scan) and type(operation) not in self.faults:
            fault = self._fault(operation, rows, RECURRENT_KERNEL, packed=True)
            self.faults[type(operation)] = fault
            if fault and (fault := self._fault(operation, rows, BROKEN_RECURRENT_KERNEL, False)):
                fix = "upgrade or uninstall flash-linear-attention or mamba_ssm"
                raise Unsupported(Obstacle(f"a recurrent kernel that fails ({fault})", fix))
        return super().recur(operation, *rows)

    def _fault(
        self, scan: Scan, rows: Sequence[Tensor], tolerance: Tolerance, packed: bool
    ) -> str | None:
        def plain(*inputs: Tensor) -> dict[str, Tensor]:
            layout = PackLayout(self.layout.lengths, self.layout.lengths, ALONE)
            return _scanned(scan.on_cpu(), layout, False, *(each.cpu().float() for each in inputs))

        fast = functools.partial(_scanned, scan, self.layout, packed)
        inputs = {f"input {number}": each for number, each in enumerate(rows)}
        try:
            with torch.autocast(self.layout.device.type, enabled=False):
                difference = compare_functions(fast, plain, inputs, tolerance)
        except Exception as error:  # a missing package, and Triton's errors, have many types
            return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        return None if difference.passed else str(difference)


def _scanned(scan: Scan, layout: PackLayout, packed: bool, *inputs: Tensor) -> dict[str, Tensor]:
    """The results for whole documents, and for a piece that starts from another rank's state."""
    piece = scan.entered(list(inputs), packed)
    return {
        "output": scan(Stretch.of(layout), *inputs, packed=packed),
        "output on a piece": piece.output,
        "final state": piece.state,
        "initial state's effect": piece.effect_on_output(piece.state.float()),
    }


def _first(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return output[0] if isinstance(output, tuple) else output
