"""What RL and distillation read from each token's logits, a chunk of tokens at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..attention import PackLayout
from ..loader.packing import IGNORED
from . import cross_entropy

READINGS = ("log_probs", "entropy", "correct", "divergence")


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


@dataclass(frozen=True)
class Reader:
    """Divides logits by `temperature`. `beta` leads from the forward to the reverse divergence."""

    temperature: float = 1.0
    teacher: Distribution | None = None
    beta: float = 0.0

    def read(self, own: Distribution, labels: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Each of `READINGS` in `names`, as `[T]`. Backward computes a chunk's logits again."""
        wanted = [name for name in READINGS if name in names]
        # A divergence keeps several tensors of the logits' size.
        logits = cross_entropy.CHUNK_LOGITS // (4 if "divergence" in wanted else 1)
        rows = max(logits // own.vocabulary, 1)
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
