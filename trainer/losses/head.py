"""The output layer, its loss and all else that is read from logits, a chunk of tokens at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention import PackLayout
from ..loader.packing import IGNORED

READINGS = ("log_probs", "entropy", "correct", "divergence")
CHUNK_LOGITS = 2**26  # 256 MB in float32: about 500 tokens of a 128,000-token vocabulary
# Each chunk reads the whole weight and rewrites its gradient. On a GPU that takes as long as
# multiplying 500 tokens, so chunks are larger there.
_GPU_FACTOR = 4


class Distribution:
    """A model's predictions for T tokens, held as hidden states. Its logits are never whole.

    It is no dataclass, so that DDP and FSDP pass it through untouched.
    """

    def __init__(
        self,
        hidden: Tensor,
        logits: Callable[[Tensor], Tensor],
        vocabulary: int,
        layout: PackLayout | None = None,
    ) -> None:
        self.hidden, self.logits, self.vocabulary, self.layout = hidden, logits, vocabulary, layout

    @property
    def chunk_rows(self) -> int:
        return max(CHUNK_LOGITS * (_GPU_FACTOR if self.hidden.is_cuda else 1) // self.vocabulary, 1)


@dataclass(frozen=True)
class Reader:
    """Divides logits by `temperature`. `beta` leads from the forward to the reverse divergence."""

    temperature: float = 1.0
    teacher: Distribution | None = None
    beta: float = 0.0

    def summed_loss(self, own: Distribution, labels: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The cross-entropy over all targets. `weights` are those that `own.logits` uses."""

        def loss_of(hidden: Tensor, rows: slice) -> Tensor:
            read = self._chunk(own.logits, ["log_probs"], hidden, labels[rows], hidden)
            return -read["log_probs"].sum()

        if not torch.is_grad_enabled():
            return -self.read(own, labels, ["log_probs"])["log_probs"].sum()
        loss: Tensor = _Sum.apply(loss_of, own.chunk_rows, own.hidden, *weights)  # type: ignore[no-untyped-call]
        return loss

    def read(self, own: Distribution, labels: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Each of `READINGS` in `names`, as `[T]`. Backward computes a chunk's logits again."""
        wanted = [name for name in READINGS if name in names]
        # A divergence keeps several tensors of the logits' size.
        rows = max(own.chunk_rows // (4 if "divergence" in wanted else 1), 1)
        taught = labels if self.teacher is None else self.teacher.hidden
        chunks = zip(own.hidden.split(rows), labels.split(rows), taught.split(rows), strict=True)
        parts = [
            checkpoint(self._chunk, own.logits, wanted, *chunk, use_reentrant=False)
            for chunk in chunks
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in wanted}

    def _chunk(
        self,
        logits: Callable[[Tensor], Tensor],
        wanted: list[str],
        hidden: Tensor,
        labels: Tensor,
        taught: Tensor,
    ) -> dict[str, Tensor]:
        log_p, unlabelled = self._log_softmax(logits(hidden)), labels == IGNORED
        read = {}
        if "log_probs" in wanted:
            picked = log_p.gather(1, labels.clamp(min=0)[:, None])[:, 0]
            read["log_probs"] = picked.masked_fill(unlabelled, 0)
        if "entropy" in wanted:
            read["entropy"] = -(log_p.exp() * log_p).sum(1)
        if "correct" in wanted:
            read["correct"] = log_p.argmax(1) == labels
        if "divergence" in wanted and self.teacher is not None:
            with torch.no_grad():
                log_t = self._log_softmax(self.teacher.logits(taught))
            read["divergence"] = self._divergence(log_p, log_t).masked_fill(unlabelled, 0)
        return read

    def _log_softmax(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(1)

    def _divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The generalised Jensen-Shannon divergence, with the two KL divergences at its ends."""
        if self.beta == 0:
            return _kl(teacher, student)
        if self.beta == 1:
            return _kl(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)


class _Sum(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so backward only scales them."""

    @staticmethod
    def forward(ctx: Any, loss_of: Any, rows: int, hidden: Tensor, *weights: Tensor) -> Tensor:
        trained = [weight for weight in weights if weight.requires_grad]
        wide = torch.promote_types(hidden.dtype, torch.float32)
        total, d_hidden = hidden.new_zeros((), dtype=wide), torch.empty_like(hidden)
        sums = {weight: torch.zeros_like(weight, dtype=wide) for weight in trained}
        for chunk in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            with torch.enable_grad():
                loss = loss_of(inputs := hidden[chunk].detach().requires_grad_(), chunk)
            d_hidden[chunk], *parts = torch.autograd.grad(loss, [inputs, *trained])
            for weight in trained:
                sums[weight] += parts.pop(0)
            total += loss.detach()
        ctx.save_for_backward(d_hidden, *map(sums.get, weights))
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if each is None else each * scale for each in ctx.saved_tensors)
