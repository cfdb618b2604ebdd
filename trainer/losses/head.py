"""A fused linear cross-entropy: the output layer and its loss, a chunk of tokens at a time.

It also gives *readings*, which are per-token statistics of the logits, such as the label's
log-probability or the entropy. Only the rows that are asked for get logits. For each chunk of rows,
the output layer makes the logits, a softmax pass reduces them and overwrites them with their
gradient, and the layer's backward accumulates its own gradients in float32.

The summed loss is a scalar, so backward can only scale its gradients. They are therefore computed
in the forward pass, which takes the usual three matrix products for each chunk. A reading's
upstream gradient differs for each token and is known only in backward, which recomputes the logits.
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
# If these are asked for along with the loss, they are usually only logged, and need no gradient.
_METRICS = {"entropy", "mean_logit", "log_sum_sq_probs", "correct"}


@dataclass(frozen=True)
class ChunkedHead:
    """The logits are `cap · tanh(scale · layer(hidden) / cap)`, or just scaled without a cap.

    Attributes:
        gather: All-gathers the layer's parameters, if FSDP has resharded them. It is called
            before each pass over the chunks, however many rows this rank has.
    """

    layer: OutputLayer
    scale: float = 1.0
    cap: float | None = None
    gather: Callable[[], None] = lambda: None


class Distribution:
    """A model's predictions for T tokens, as hidden states and a head, in place of `[T, V]` logits.

    It is not a dataclass, since DDP and FSDP would then look inside it and rebuild it.
    """

    def __init__(self, hidden: Tensor, head: ChunkedHead, layout: PackLayout | None = None) -> None:
        self.hidden, self.head, self.layout = hidden, head, layout

    @property
    def vocabulary(self) -> int:
        return self.head.layer.vocabulary


@dataclass(frozen=True)
class Reader:
    """Computes the loss and the readings of a `Distribution`, with these options.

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
        all_rows, is_target = self.needs_all_rows(names), labels != IGNORED
        if rows is None or all_rows:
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
        with_grads = (
            "loss" in names and not all_rows and _METRICS.issuperset({*names} & {*READINGS})
        )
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
            with_grads and torch.is_grad_enabled(),
            selected(own.hidden),
            teacher and selected(teacher.hidden.detach()),
            *own.head.layer.parameters,
        )
        results = {"loss": loss}
        for name, values in zip(wanted, columns, strict=True):
            is_logged = name == "log_probs" and TOKEN_LOSSES in names
            if name in names or is_logged:
                if name in _NEED_A_LABEL or not all_rows:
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
    """The loop over one call's chunks. Forward runs it, and backward may run it again."""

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
    def same_random_state(self) -> Iterator[None]:
        """Restores the forward pass's random state, so that dropout in the layer draws the same."""
        host, (devices, states) = self._random_state
        with torch.random.fork_rng(devices):
            torch.set_rng_state(host)
            set_device_states(devices, states)
            yield

    def run(
        self,
        hidden: Tensor,
        teacher_hidden: Tensor | None,
        names: Collection[str],
        upstream: Mapping[str, Tensor],
        needed: Sequence[bool],
    ) -> tuple[dict[str, Tensor], list[Tensor | None]]:
        """The named readings, and the `needed` gradients of `hidden` and of each parameter.

        `upstream` holds the gradients of some of the readings, or is empty if none is needed.
        """
        layer = self._prepare(self._head, hidden)
        teacher = None if teacher_hidden is None else self._prepare(self._teacher, teacher_hidden)
        d_hidden = torch.empty_like(hidden) if needed[0] else None
        sums = [
            torch.zeros_like(each, dtype=_at_least_float32(each.dtype)) if is_needed else None
            for each, is_needed in zip(self._head.layer.parameters, needed[1:], strict=True)
        ]

        # A function, so that one chunk's logits are freed before the next one's are made.
        def run_chunk(rows: slice) -> dict[str, Tensor]:
            raw, backward = layer.forward(self._inputs(hidden[rows]), training=bool(upstream))
            theirs = None
            if teacher is not None and teacher_hidden is not None:
                made, _ = teacher.forward(self._inputs(teacher_hidden[rows]), training=False)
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
        # A chunk's autograd graph is used at once, so a caller's checkpointing or offloading hooks
        # are bypassed. Autocast's cache is off, as it could hold casts made under no_grad.
        with (
            saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            torch.autocast(hidden.device.type, self._narrow, self._autocasts, cache_enabled=False),
        ):
            parts = [run_chunk(slice(row, row + step)) for row in range(0, len(hidden), step)]
        read = {name: torch.cat([part[name] for part in parts]) for name in names}
        return read, [d_hidden, *sums]

    def _prepare(self, head: ChunkedHead, hidden: Tensor) -> OutputLayer:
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
        ctx: Any,
        chunks: _Chunks,
        with_grads: bool,
        hidden: Tensor,
        teacher_hidden: Tensor | None,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        """With `with_grads`, it also computes the loss's gradients. The parameters come last."""
        ctx.needed = [ctx.needs_input_grad[2], *ctx.needs_input_grad[4:]]
        with_grads = with_grads and any(ctx.needed)
        upstream = {"log_probs": -chunks.counted.float()} if with_grads else {}
        needed = [with_grads and each for each in ctx.needed]
        read, gradients = chunks.run(hidden, teacher_hidden, chunks.names, upstream, needed)
        ctx.chunks, ctx.gradients = chunks, gradients if with_grads else None
        ctx.save_for_backward(hidden, teacher_hidden)
        ctx.set_materialize_grads(False)
        return -read["log_probs"].masked_fill(~chunks.counted, 0).sum(), *read.values()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor | None, *others: Tensor | None) -> tuple[Any, ...]:
        chunks = ctx.chunks
        upstream = {n: d for n, d in zip(chunks.names, others, strict=True) if d is not None}
        # The gradients from forward are scaled in place and released, so that they can become
        # `.grad` without a copy. A second backward through a retained graph recomputes them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients and d_loss is not None and not upstream:
            # A 0-dimensional factor would be rounded to each gradient's dtype.
            gradients = [each if each is None else each.mul_(d_loss[None]) for each in gradients]
        else:
            gradients = None  # frees them before they are made again
            if d_loss is not None:
                upstream["log_probs"] = upstream.get("log_probs", 0) - d_loss * chunks.counted
            if not upstream:
                return (None,) * len(ctx.needs_input_grad)
            with chunks.same_random_state():
                _, gradients = chunks.run(*ctx.saved_tensors, [*upstream], upstream, ctx.needed)
        return None, None, gradients[0], None, *gradients[1:]
