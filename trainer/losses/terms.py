"""The names of the loss terms, and the settings that weigh them. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

LOSS = "loss"
BALANCE_LOSS = "load_balancing_loss"
Z_LOSS = "z_loss"
TOKEN_LOSSES = "token_losses"  # not a term, but each token's cross-entropy, for the metrics


def mtp_loss(depth: int) -> str:
    return f"mtp_{depth}_loss"


@dataclass(frozen=True)
class RouterLossConfig:
    """Each weight applies to every layer's loss."""

    balance: Literal["seq_aux_loss", "aux_loss", "none"] = "seq_aux_loss"
    balance_weight: float | None = None  # None leaves it to the model
    z_weight: float = 0.0
