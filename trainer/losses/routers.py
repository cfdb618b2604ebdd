"""A mixture of experts' balance loss and z-loss, over a pack that several ranks share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..loader.borrowing import Borrowing
from .terms import BALANCE_LOSS, Z_LOSS, RouterLossConfig


class Tally(NamedTuple):
    """One router's statistics, summed over this rank's real tokens.

    `probabilities` and `picks` (tokens routed to each expert) are `[documents, experts]`.
    """

    probabilities: Tensor
    picks: Tensor
    squared_log_partition: Tensor


def tally(
    logits: Tensor,
    picks: Tensor,
    documents: Tensor,
    padding: Tensor,
    count: int,
    borrowing: Borrowing | None = None,
) -> Tally:
    """From `[T, E]` logits, `[T, k]` chosen experts, and each token's document of `count`.

    A token of a shared prefix counts once for each document that holds it.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    real = (~padding).to(logits.dtype).unsqueeze(1)
    chosen = torch.zeros_like(logits).scatter_(1, picks, 1.0)
    empty = logits.new_zeros(count, logits.shape[1])

    def by_document(values: Tensor) -> Tensor:
        return (borrowing.sums(values) if borrowing else empty).index_add(0, documents, values)

    squares = logits.logsumexp(-1, keepdim=True).square() * real
    z = squares.sum() + borrowing.sums(squares).sum() if borrowing else squares.sum()
    return Tally(by_document(logits.softmax(-1) * real), by_document(chosen * real), z)


class RouterLosses:
    """Both terms are means over layers, and sums over tokens for the trainer to divide.

    A sequence of T tokens, with c picks and P summed probability for each of E experts, has the
    balance loss `E · Σ c·P / (k·T²)`, and counts T times. The sequence is a document under
    `seq_aux_loss` and the whole pack under `aux_loss`. P enters linearly, so each rank can use
    its own part of it, and only c crosses ranks.
    """

    def __init__(self, config: RouterLossConfig, layers: int, default_weight: float) -> None:
        """`layers` counts the routers of all pipeline stages."""
        self._balance, self._layers = config.balance, layers
        weight = default_weight if config.balance_weight is None else config.balance_weight
        self.weights = {Z_LOSS: config.z_weight * layers}
        if config.balance != "none":
            self.weights[BALANCE_LOSS] = weight * layers

    def sums(
        self, tallies: Sequence[Tally], groups: Sequence[dist.ProcessGroup | None]
    ) -> dict[str, Tensor]:
        """`groups` hold the rest of the pack: the microbatch's own CP group, and tensor peers."""
        if not tallies:
            return {}
        probabilities, picks, z = (torch.stack(column) for column in zip(*tallies, strict=True))
        sums = {Z_LOSS: z.sum() / self._layers}
        if self._balance == "none":
            return sums
        if self._balance == "aux_loss":
            probabilities, picks = probabilities.sum(1, keepdim=True), picks.sum(1, keepdim=True)
        picks = picks.detach()
        for group in groups:
            if group is not None:
                dist.all_reduce(picks, group=group)
        shares = picks / picks.sum(-1, keepdim=True).clamp(min=1)  # c / (k·T)
        sums[BALANCE_LOSS] = picks.shape[-1] * (shares * probabilities).sum() / self._layers
        return sums
