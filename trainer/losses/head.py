"""The output layer, its loss and all else that is read from logits, a chunk of tokens at a time.

Only the rows that are asked for get logits. For each chunk of them, the output layer makes the
logits, a softmax pass reads them and overwrites them with their gradient, and the layer's
backward adds that to sums in float32.

The summed loss has the same gradient whatever follows it, up to a factor. So its gradients are
taken in the forward pass, and each chunk is multiplied three times in all. The gradient of a
per-token reading is known only in backward, which has to make the logits a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from ..attention import PackLayout
from ..loader.packing import IGNORED
from .fast_paths import softmax_for
from .output_layer import OutputLayer
from .softmax import READINGS, Chunk, Logits
from .terms import TOKEN_LOSSES

CHUNK_LOGITS = 2**26  # 256 MB in float32: about 500 tokens of a 128,000-token vocabulary
# Each chunk reads and rewrites the weight's whole gradient. On a GPU that takes as long as
# multiplying 1,000 tokens, so chunks are larger there.
_GPU_FACTOR = 8
_TILE_ROWS = 128  # a GPU multiplies in tiles, and pays in full for one that is partly filled

_NEED_A_LABEL = {"log_probs", "divergence", "correct"}
# Beside the loss, these are usually only logged.
_METRICS = {"entropy", "mean_logit", "log_sum_sq_probs", "correct"}


@dataclass(frozen=True)
class ChunkedHead:
    """The logits are `cap · tanh(scale · layer(hidden) / cap)`, or just scaled without a cap.

    Attributes:
        gather: Makes the layer's parameters whole, if FSDP has sharded them again. It is called
            before each pass over the chunks, however many rows this rank has.
    """

    layer: OutputLayer
    scale: float = 1.0
    cap: float | None = None
    gather: Callable[[], None] = lambda: None


class Distribution:
    """A model's predictions for T tokens, held as hidden states. Its logits are never whole.

    It is no dataclass, so that DDP and FSDP pass it through untouched.
    """

    def __init__(self, hidden: Tensor, head: ChunkedHead, layout: PackLayout | None = None) -> None:
        self.hidden, self.head, self.layout = hidden, head, layout

    @property
    def vocabulary(self) -> int:
        return self.head.layer.vocabulary


@dataclass(frozen=True)
class Reader:
    """How logits are read.

    Attributes:
        temperature: Divides the logits, the teacher's too.
        teacher, beta: For `divergence`, which is KL(teacher ‖ model) at a `beta` of 0,
            KL(model ‖ teacher) at 1, and the generalized Jensen-Shannon divergence between them.
        targets_only: Every reading is 0 where there is no label, so those rows need no logits.
        support: `[T, K]` distinct token ids, padded with -1: those that a top-k or top-p sampler
            could have drawn. The loss and `log_probs` are then normalized over them alone.
        float32: The output layer multiplies in float32, whatever autocast says. One that is not
            a plain linear layer is given float32 inputs, and must accept them.
    """

    temperature: float = 1.0
    teacher: Distribution | None = None
    beta: float = 0.0
    targets_only: bool = False
    support: Tensor | None = None
    float32: bool = False

    def needs_all_rows(self, names: Collection[str]) -> bool:
        return not self.targets_only and any(n in names for n in set(READINGS) - _NEED_A_LABEL)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def read(
        self, own: Distribution, labels: Tensor, rows: Tensor | None, names: Collection[str]
    ) -> dict[str, Tensor]:
        """`loss`, summed over the targets, and each of `READINGS` in `names`, as `[T]`.

        `labels` is `[T]`, with -100 for no target. Logits are made for `rows`, which are distinct
        and include every target, or for all rows if it is None or if `needs_all_rows(names)`.
        Nothing here waits for the device. `token_losses` in `names` is `-log_probs` without a
        gradient, and so costs no second pass over the logits.
        """
        everywhere, is_target = self.needs_all_rows(names), labels != IGNORED
        if rows is None or everywhere:
            rows = None
        elif not len(rows):
            # One row without a target gives every parameter a gradient of zeros, as DDP and FSDP
            # expect, and takes this rank through the same steps as the others.
            rows = rows.new_zeros(1)

        def selected(values: Any) -> Any:
            return values if values is None or rows is None else values.index_select(0, rows)

        counted, targets = selected(is_target), selected(labels.masked_fill(~is_target, 0))
        _check_labels(targets, counted, is_target, own.vocabulary)
        wanted = [name for name in READINGS if name == "log_probs" or name in names]
        # Backward will most likely be asked for the loss's gradient alone.
        early = "loss" in names and not everywhere and _METRICS.issuperset({*names} & {*READINGS})
        teacher = self.teacher if "divergence" in names else None
        chunks = _Chunks(
            replace(self, teacher=None, support=selected(self.support)),
            own.head,
            (teacher or own).head,
            targets,
            counted,
            wanted,
        )
        loss, *columns = _Read.apply(  # type: ignore[no-untyped-call]
            chunks,
            early and torch.is_grad_enabled(),
            selected(own.hidden),
            teacher and selected(teacher.hidden.detach()),
            *own.head.layer.parameters,
        )
        results = {"loss": loss}
        for name, values in zip(wanted, columns, strict=True):
            is_logged = name == "log_probs" and TOKEN_LOSSES in names
            if name in names or is_logged:
                if name in _NEED_A_LABEL or not everywhere:
                    values = values.masked_fill(~counted, 0)
                if rows is not None:
                    values = values.new_zeros(len(labels)).index_copy(0, rows, values)
                if name in names:
                    results[name] = values
                if is_logged:
                    results[TOKEN_LOSSES] = -values.detach()
        return results


def _check_labels(targets: Tensor, counted: Tensor, is_target: Tensor, vocabulary: int) -> None:
    """The device raises these errors when it gets to them, so that the host need not wait."""
    torch._assert_async(
        ((targets >= 0) & (targets < vocabulary)).all(),
        f"a label is outside the vocabulary; give ids below {vocabulary}, or {IGNORED} for none",
    )
    torch._assert_async(
        counted.sum() == is_target.sum(),
        "the labels gained targets in a way that PyTorch does not record, such as through .data; "
        "edit the tensor itself, or replace it",
    )


class _Chunks:
    """One call's rows, which the forward pass and perhaps backward go through."""

    def __init__(
        self,
        reader: Reader,
        head: ChunkedHead,
        teacher: ChunkedHead,
        targets: Tensor,
        counted: Tensor,
        names: Sequence[str],
    ) -> None:
        self.counted, self.names = counted, names
        self._reader, self._head, self._teacher, self._targets = reader, head, teacher, targets
        kind = targets.device.type
        self._autocasts = torch.is_autocast_enabled(kind) and not reader.float32
        self._narrow = torch.get_autocast_dtype(kind)
        self._random_state = torch.get_rng_state(), get_device_states(targets)

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """A layer with dropout draws the numbers that it drew in the forward pass."""
        host, (devices, states) = self._random_state
        with torch.random.fork_rng(devices):
            torch.set_rng_state(host)
            set_device_states(devices, states)
            yield

    def run(
        self,
        hidden: Tensor,
        taught: Tensor | None,
        names: Collection[str],
        upstream: Mapping[str, Tensor],
        needed: Sequence[bool],
    ) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        """The named readings, and the `needed` gradients of `hidden` and of each parameter.

        `upstream` holds the gradients of some of the readings, or is empty if none is needed.
        """
        layer = self._ready(self._head, hidden)
        teacher = None if taught is None else self._ready(self._teacher, taught)
        d_hidden = torch.empty_like(hidden) if needed[0] else None
        sums = [
            torch.zeros_like(each, dtype=_at_least_float32(each.dtype)) if is_needed else None
            for each, is_needed in zip(self._head.layer.parameters, needed[1:], strict=True)
        ]

        # A function, so that one chunk's logits are freed before the next one's are made.
        def run_chunk(rows: slice) -> dict[str, Tensor]:
            raw, backward = layer.forward(self._inputs(hidden[rows]), training=bool(upstream))
            theirs = None
            if teacher is not None and taught is not None:
                made, _ = teacher.forward(self._inputs(taught[rows]), training=False)
                theirs = self._logits(self._teacher, made)
            support = None if self._reader.support is None else self._reader.support[rows]
            own = self._logits(self._head, raw)
            chunk = Chunk(own, self._targets[rows], theirs, self._reader.beta, support)
            read = softmax_for(chunk)(chunk, names, {n: each[rows] for n, each in upstream.items()})
            if upstream and (d_inputs := backward(sums, needed[0])) is not None:
                d_hidden[rows] = d_inputs  # type: ignore[index]
            return read

        footprint = layer.footprint + (teacher.footprint if teacher else 0)
        step = chunk_rows(layer.vocabulary * footprint, hidden.device)
        # A chunk's own graph is used at once, so it is kept from the hooks with which a caller
        # recomputes or offloads. Autocast's cache could hold casts that were made without a graph.
        with (
            saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            torch.autocast(hidden.device.type, self._narrow, self._autocasts, cache_enabled=False),
        ):
            parts = [run_chunk(slice(row, row + step)) for row in range(0, len(hidden), step)]
        read = {name: torch.cat([part[name] for part in parts]) for name in names}
        return read, [d_hidden, *sums]

    def _ready(self, head: ChunkedHead, hidden: Tensor) -> OutputLayer:
        head.gather()
        dtype = self._inputs(hidden[:0]).dtype
        return head.layer.cast(self._narrow if self._autocasts and dtype.itemsize < 8 else dtype)

    def _inputs(self, hidden: Tensor) -> Tensor:
        return hidden.to(_at_least_float32(hidden.dtype)) if self._reader.float32 else hidden

    def _logits(self, head: ChunkedHead, raw: Tensor) -> Logits:
        temperature = self._reader.temperature
        return Logits(raw, head.scale / temperature, head.cap and head.cap / temperature)


def chunk_rows(logits_per_row: int, device: torch.device) -> int:
    """How many tokens' logits to hold at a time."""
    rows = CHUNK_LOGITS * (_GPU_FACTOR if device.type == "cuda" else 1) // logits_per_row
    return rows - rows % _TILE_ROWS if rows > _TILE_ROWS else max(rows, 1)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Read(torch.autograd.Function):
    """Gives the summed loss, and then each of `chunks.names`."""

    @staticmethod
    def forward(
        ctx: Any, chunks: _Chunks, early: bool, hidden: Tensor, taught: Tensor | None, *_: Tensor
    ) -> tuple[Tensor, ...]:
        """With `early`, the loss's gradients are taken at once. The parameters come last."""
        ctx.needed = [ctx.needs_input_grad[2], *ctx.needs_input_grad[4:]]
        early = early and any(ctx.needed)
        upstream = {"log_probs": -chunks.counted.float()} if early else {}
        needed = [early and each for each in ctx.needed]
        read, gradients = chunks.run(hidden, taught, chunks.names, upstream, needed)
        ctx.chunks, ctx.gradients = chunks, gradients if early else None
        ctx.save_for_backward(hidden, taught)
        ctx.set_materialize_grads(False)
        return -read["log_probs"].masked_fill(~chunks.counted, 0).sum(), *read.values()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        chunks = ctx.chunks
        upstream = {n: d for n, d in zip(chunks.names, others, strict=True) if d is not None}
        # Scaled in place and given away, they can become `.grad` without a copy. A second
        # backward through a retained graph finds none, and computes them again.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients and d_loss is not None and not upstream:
            # Without a dimension, the factor would be rounded to each gradient's type.
            gradients = [each if each is None else each.mul_(d_loss[None]) for each in gradients]
        else:
            gradients = None  # frees them before they are made again
            if d_loss is not None:
                upstream["log_probs"] = upstream.get("log_probs", 0) - d_loss * chunks.counted
            if not upstream:
                return (None,) * len(ctx.needs_input_grad)
            with chunks.repeating():
                _, gradients = chunks.run(*ctx.saved_tensors, [*upstream], upstream, ctx.needed)
        return None, None, gradients[0], None, *gradients[1:]
