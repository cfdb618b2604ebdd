"""Reads per-token values from a chunk of logits, and overwrites the logits with their gradient.

`plain_softmax` defines the readings. On GPUs, the kernel in `softmax_kernel` takes its place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

# The statistics that can be read from each row of logits. All but `correct` have a gradient.
READINGS = (
    "log_probs",  # of the label
    "log_sum_exp",  # of the logits
    "entropy",
    "mean_logit",
    "log_sum_sq_probs",  # the logarithm of the sum of squared probabilities
    "divergence",  # from the teacher
    "correct",  # whether the first of the largest logits is the label's
)
# The plain path holds several float32 copies of this many logits at a time.
_BLOCK_LOGITS = {"cpu": 2**22, "cuda": 2**24}


@dataclass(frozen=True)
class Logits:
    """`cap · tanh(scale · raw / cap)`, or without a cap `scale · raw`. `raw` is `[rows, V]`."""

    raw: Tensor
    scale: float = 1.0
    cap: float | None = None

    def values(self) -> Tensor:
        """In float32 or wider."""
        values = self.raw.to(torch.promote_types(self.raw.dtype, torch.float32))
        if self.cap is not None:
            return self.cap * torch.tanh(values * (self.scale / self.cap))
        return values if self.scale == 1 else values * self.scale


@dataclass(frozen=True)
class Chunk:
    """Some rows' logits, with their labels and whatever else the readings need.

    Attributes:
        labels: `[rows]`, each a token id.
        teacher, beta: For `divergence`, as in `head.Reader`.
        support: `[rows, K]` token ids or -1, over which `log_probs` is normalized.
    """

    logits: Logits
    labels: Tensor
    teacher: Logits | None = None
    beta: float = 0.0
    support: Tensor | None = None

    def __getitem__(self, rows: slice) -> Chunk:
        return Chunk(
            replace(self.logits, raw=self.logits.raw[rows]),
            self.labels[rows],
            self.teacher and replace(self.teacher, raw=self.teacher.raw[rows]),
            self.beta,
            None if self.support is None else self.support[rows],
        )


# Returns the named readings. The mapping holds a `[rows]` gradient for each of some of those
# names, and unless it is empty, `chunk.logits.raw` is overwritten with its own gradient.
Softmax = Callable[[Chunk, Collection[str], Mapping[str, Tensor]], dict[str, Tensor]]


def plain_softmax(
    chunk: Chunk, names: Collection[str], upstream: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A `Softmax` in PyTorch's operators, a few rows at a time."""
    raw = chunk.logits.raw
    step = max(_BLOCK_LOGITS["cuda" if raw.is_cuda else "cpu"] // raw.size(1), 1)
    parts = []
    for rows in (slice(start, start + step) for start in range(0, len(raw), step)):
        block = chunk[rows]
        with torch.set_grad_enabled(bool(upstream)):
            leaf = block.logits.raw.requires_grad_(bool(upstream))
            read = _read(block, names)
        if upstream:
            outputs, given = [read[name] for name in upstream], upstream.values()
            (raw[rows],) = torch.autograd.grad(outputs, leaf, [each[rows] for each in given])
        parts.append({name: read[name].detach() for name in names})
    return {name: torch.cat([part[name] for part in parts]) for name in names}


def _read(chunk: Chunk, names: Collection[str]) -> dict[str, Tensor]:
    logits = chunk.logits.values()
    log_p = logits.log_softmax(1)
    read = {"log_probs": log_p.gather(1, chunk.labels[:, None])[:, 0]}
    if chunk.support is not None:
        listed = log_p.gather(1, chunk.support.clamp(min=0))
        listed = listed.masked_fill(chunk.support < 0, torch.finfo(log_p.dtype).min)
        read["log_probs"] = read["log_probs"] - listed.logsumexp(1)
    if "log_sum_exp" in names:
        read["log_sum_exp"] = logits.logsumexp(1)
    if "entropy" in names:
        read["entropy"] = -(log_p.exp() * _finite(log_p)).sum(1)
    if "mean_logit" in names:
        read["mean_logit"] = logits.mean(1)
    if "log_sum_sq_probs" in names:
        read["log_sum_sq_probs"] = (2 * log_p).logsumexp(1)
    if "divergence" in names and chunk.teacher is not None:
        log_t = chunk.teacher.values().log_softmax(1)
        read["divergence"] = _divergence(_finite(log_p), _finite(log_t), chunk.beta)
    if "correct" in names:
        read["correct"] = chunk.logits.raw.argmax(1) == chunk.labels
    return read


def _finite(log_p: Tensor) -> Tensor:
    """A token that a logit of -inf rules out then adds 0 to a sum of p · log p, and not NaN."""
    return log_p.clamp(min=-1e30)


def _divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """The generalized Jensen-Shannon divergence, with the two KL divergences at its ends."""
    if beta == 0:
        return _kl(teacher, student)
    if beta == 1:
        return _kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)
