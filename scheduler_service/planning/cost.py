"""How long one microbatch takes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real

from scheduler_service.errors import InputError
from scheduler_service.planning.topology import Topology

_MAX_SECONDS = 1e12  # refuses infinity, and keeps every sum of costs finite


@dataclass(frozen=True)
class CostModel:
    """Seconds for forward plus backward through the whole model, on one rank.

    Attributes:
        per_token: Everything that is linear in tokens.
        per_token_squared: Causal attention, per squared sample length.
        per_microbatch: Fixed cost of a microbatch, also of one with zero weight.
        per_hop: Fixed cost of one ring step.
        hop_per_token_in_node: Passing one token's keys and values on, in a ring inside a node.
        hop_per_token_across_nodes: The same, in a ring that leaves its node.
    """

    per_token: float
    per_token_squared: float
    per_microbatch: float
    per_hop: float
    hop_per_token_in_node: float
    hop_per_token_across_nodes: float

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not (is_number and 0 <= value <= _MAX_SECONDS):
                raise InputError(
                    f"the cost {field.name} is {value!r}; give seconds from 0 to {_MAX_SECONDS:g}"
                )
            object.__setattr__(self, field.name, abs(float(value)))  # abs: no negative zero


def microbatch_seconds(
    lengths: Iterable[int], first_rank: int, cp_size: int, topology: Topology, cost: CostModel
) -> float:
    """Predicted time of one pack on one group, given its samples' unpadded lengths.

    A ring takes `cp_size` steps of attention. In all but one, the next keys and values travel
    meanwhile, and the step lasts as long as the slower of the two.
    """
    padded = [topology.padded_length(length, cp_size) for length in lengths]
    tokens = topology.pack_length(padded, cp_size) / cp_size
    attention = cost.per_token_squared * sum(n * n for n in padded) / (cp_size * cp_size)
    across = topology.spans_nodes(first_rank, cp_size)
    transfer = tokens * (cost.hop_per_token_across_nodes if across else cost.hop_per_token_in_node)
    ring = attention + (cp_size - 1) * (cost.per_hop + max(attention, transfer))
    return cost.per_microbatch + cost.per_token * tokens + ring
