"""How long one microbatch takes.

`pack_seconds` is the formula. The lower bound, the simulation and calibration all call it. The
compiled search needs a Numba copy, `search.problem.seconds_with`, which must be kept equal.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError
from scheduler_service.planning.recompute import Recompute

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MAX_SECONDS = 1e12  # refuses infinity, and keeps every sum of costs finite
_MAX_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class CostModel:
    """Seconds for forward plus backward through the whole model, on one rank.

    Attributes:
        per_token: Everything that is linear in tokens, recurrent layers included.
        per_token_squared: Full causal attention, per squared sample length.
        per_microbatch: Fixed cost of a microbatch, also of one with zero weight.
        per_hop: Fixed cost of one ring step.
        hop_per_token_in_node: Passing one token's keys and values on, inside a node.
        hop_per_token_across_nodes: The same, from one node to another.
        window: How many keys a query sees in a window layer. It is in tokens, not seconds.
        window_per_token_squared: As `per_token_squared`, for the window layers. Pairs of tokens
            that lie outside the window are not charged.
        halo_per_token_in_node: Fetching one token's keys and values for the window layers, in a
            group inside a node.
        halo_per_token_across_nodes: The same, in a group that leaves its node.
        per_exchange: Fixed cost of the halos and the recurrent layers' exchanges, in any group
            above one rank.
        exchange_per_token_in_node: Moving one token to another member and back for the recurrent
            layers, in a group inside a node.
        exchange_per_token_across_nodes: The same, in a group that leaves its node.
        weight_traffic: Gathering sharded weights and reducing their gradients, as FSDP does. It
            overlaps compute, so it is the least time that a microbatch takes. The part that cannot
            overlap belongs in `per_microbatch`.
        recompute_layer_share: The fraction of `per_token`, and of the recurrent layers' exchanges,
            that the second forward pass takes. This and the next three fields lie between 0 and 1.
            They apply under planned recompute, where the rates above are those of full recompute.
        recompute_attention_share: The same fraction of attention's compute, in full and in window
            layers.
        recompute_transfer_share: The same fraction of the time to pass keys and values, in rings
            and halos.
        recompute_hop_share: The same fraction of `per_hop` and `per_exchange`.
        per_patch: Everything in the vision tower that is linear in patches.
        per_patch_squared: The tower's attention, per squared number of an image's patches.
    """

    per_token: float
    per_token_squared: float
    per_microbatch: float
    per_hop: float
    hop_per_token_in_node: float
    hop_per_token_across_nodes: float
    window: int = 0
    window_per_token_squared: float = 0.0
    halo_per_token_in_node: float = 0.0
    halo_per_token_across_nodes: float = 0.0
    per_exchange: float = 0.0
    exchange_per_token_in_node: float = 0.0
    exchange_per_token_across_nodes: float = 0.0
    weight_traffic: float = 0.0
    recompute_layer_share: float = 0.0
    recompute_attention_share: float = 0.0
    recompute_transfer_share: float = 0.0
    recompute_hop_share: float = 0.0
    per_patch: float = 0.0
    per_patch_squared: float = 0.0

    def __post_init__(self) -> None:
        for name in RATES:
            value = getattr(self, name)
            if not _is_between(value, Real, MAX_SECONDS):
                raise InputError(
                    f"the cost {name} is {value!r}; give seconds from 0 to {MAX_SECONDS:g}"
                )
            object.__setattr__(self, name, abs(float(value)))  # abs: no negative zero
        for name in RECOMPUTE_SHARES:
            value = getattr(self, name)
            if not _is_between(value, Real, 1):
                raise InputError(f"the cost's {name} is {value!r}; give a share from 0 to 1")
            object.__setattr__(self, name, abs(float(value)))
        if not _is_between(self.window, Integral, _MAX_WINDOW):
            raise InputError(
                f"the cost's window is {self.window!r}; give a whole number of tokens from 0 to "
                f"{_MAX_WINDOW:,}"
            )
        object.__setattr__(self, "window", int(self.window))
        halo = self.halo_per_token_in_node or self.halo_per_token_across_nodes
        if (self.window_per_token_squared or halo) and not self.window:
            raise InputError("the cost prices window layers but its window is 0; give the window")

    @property
    def idle_seconds(self) -> float:
        """The time of a microbatch of zero weight."""
        return max(self.per_microbatch, self.weight_traffic)

    def without_transfers(self) -> CostModel:
        """The same costs with infinitely fast links between a group's members."""
        return replace(self, **dict.fromkeys(TRANSFERS, 0))


RECOMPUTE_SHARES = {
    "recompute_layer_share": (
        "per_token",
        "exchange_per_token_in_node",
        "exchange_per_token_across_nodes",
    ),
    "recompute_attention_share": ("per_token_squared", "window_per_token_squared"),
    "recompute_transfer_share": (
        "hop_per_token_in_node",
        "hop_per_token_across_nodes",
        "halo_per_token_in_node",
        "halo_per_token_across_nodes",
    ),
    "recompute_hop_share": ("per_hop", "per_exchange"),
}
"""Each share, and the rates that it is a share of."""

RATES = tuple(f.name for f in fields(CostModel) if f.name not in {"window", *RECOMPUTE_SHARES})
"""The fields that are seconds. Scaling them all scales every prediction alike."""

TRANSFERS = tuple(name for name in RATES if name.endswith(("_in_node", "_across_nodes")))
"""The rates that measure communication between the ranks of a CP group."""


class Repeats(NamedTuple):
    """For each pack, the fractions of layers that are recomputed, and that recompute attention."""

    layers: Floats
    attention: Floats

    @classmethod
    def of(cls, recomputes: Sequence[Recompute | None], model_layers: int) -> Repeats:
        shares = [repeated_shares(each, model_layers) for each in recomputes]
        return cls(*np.array(shares).reshape(-1, 2).T)

    def take(self, indices: Ints) -> Repeats:
        """An index past the end stands for the last entry."""
        return Repeats(
            self.layers.take(indices, mode="clip"), self.attention.take(indices, mode="clip")
        )


def repeated_shares(recompute: Recompute | None, model_layers: int) -> tuple[float, float]:
    """One pack's `Repeats`. None stands for the recompute that the cost's rates describe."""
    if recompute is None or not model_layers:
        return 1.0, 1.0
    share = recompute.layers / model_layers
    return share, share * recompute.attention


def rates_of(cost: CostModel, repeats: Repeats | None) -> CostModel:
    """The rates of `cost` as arrays with an entry for each pack, reduced by the recompute it skips.

    The result has the fields of a `CostModel`, but not its methods.
    """
    if repeats is None or not prices_recompute(cost):
        return cost
    rates = dict(vars(cost))
    for share, names in RECOMPUTE_SHARES.items():
        repeated = repeats.layers if share == "recompute_layer_share" else repeats.attention
        factor = 1 - rates[share] * (1 - repeated)
        rates |= {name: rates[name] * factor for name in names if rates[name]}
    return cast(CostModel, SimpleNamespace(**rates))


def prices_recompute(cost: CostModel) -> bool:
    """Whether a microbatch that recomputes less is any faster."""
    return any(getattr(cost, name) for name in RECOMPUTE_SHARES)


def with_recompute(cost: CostModel, recompute: Recompute, model_layers: int) -> CostModel:
    """The costs of a job in which every microbatch has this recompute."""
    rates = rates_of(cost, Repeats.of([recompute], model_layers))
    fixed: dict[str, Any] = {name: np.asarray(getattr(rates, name)).item() for name in RATES}
    return replace(cost, **fixed, **dict.fromkeys(RECOMPUTE_SHARES, 0))


class Load(NamedTuple):
    """All that the formula needs to know of samples, with one entry for each sample or pack.

    A pack's load is the sum of its samples'. Floats hold the counts exactly and do not overflow.
    """

    tokens: Floats  # with padding
    squares: Floats  # of the padded lengths
    window_squares: Floats  # the part of `squares` that lies inside the window
    halo_tokens: Floats  # that one member fetches for the window layers

    def times(self, factor: float | Floats) -> Load:
        return Load(*(part * factor for part in self))

    def take(self, indices: Ints) -> Load:
        return Load(*(part[indices] for part in self))

    def padded(self, pack_unit: int | Ints) -> Load:
        """With each entry's tokens rounded up, as those of a whole pack are."""
        return self._replace(tokens=self.tokens + -self.tokens % pack_unit)

    def summed(self, owner: Ints, owners: int) -> Load:
        """Adds up the entries that have the same `owner`, in order."""
        return Load(*(np.bincount(owner, part, owners).astype(np.float64) for part in self))


def sample_loads(
    lengths: Ints, cp_size: int | Ints, unit: int | Ints, window: int, borrowed: Ints | None = None
) -> Load:
    """Each sample's load in a group of `cp_size`, where it pads to a multiple of `unit`.

    A sample does not compute the tokens that it has `borrowed`, rounded down to such a multiple.
    Its other tokens still attend to them.
    """

    def causal(counts: Ints) -> tuple[Floats, Floats, Floats]:
        tokens = counts.astype(np.float64)
        outside = np.maximum(tokens - window, 0)
        return tokens, tokens * tokens, tokens * tokens - outside * outside

    tokens, squares, inside = whole = causal(lengths + -lengths % unit)
    if borrowed is not None:
        tokens, squares, inside = np.subtract(whole, causal(borrowed - borrowed % unit))
    # A rank holds two zigzag chunks of the sample, and each needs the `window` keys before it. But
    # the rank cannot fetch more tokens than the other ranks hold.
    halo = np.minimum(2.0 * window, tokens - tokens / cp_size)
    return Load(tokens, squares, inside, halo)


def pack_seconds(
    load: Load,
    cp_size: int | Ints,
    inner: int | Ints,
    cost: CostModel,
    repeats: Repeats | None = None,
) -> Floats:
    """Predicted time of packs on groups of `cp_size`, with inner rings of `inner` members.

    A ring takes `cp_size` steps of attention, in laps of `inner` steps inside a node. During a
    step, the next step's keys travel inside the node. During a lap, the next lap's keys travel
    between nodes. So a step or a lap takes the longer of its compute and its transfer. The
    transfers of window and recurrent layers do not overlap compute.
    """
    cost = rates_of(cost, repeats)
    tokens, hops, across = load.tokens / cp_size, cp_size - 1, inner < cp_size
    step = cost.per_token_squared * load.squares / (cp_size * cp_size)
    lap = step + (inner - 1) * np.maximum(step, cost.hop_per_token_in_node * tokens)
    crossing = cost.hop_per_token_across_nodes * tokens
    ring = lap + (cp_size // inner - 1) * np.maximum(lap, crossing) + hops * cost.per_hop

    windows = window_seconds(load, cp_size, inner, cost)
    moved = np.where(across, cost.exchange_per_token_across_nodes, cost.exchange_per_token_in_node)
    exchanges = (hops > 0) * cost.per_exchange + moved * tokens * hops / cp_size

    busy = cost.per_microbatch + cost.per_token * tokens + ring + windows + exchanges
    return np.asarray(np.maximum(busy, cost.weight_traffic))


def window_seconds(
    load: Load,
    cp_size: int | Ints,
    inner: int | Ints,
    cost: CostModel,
    repeats: Repeats | None = None,
) -> Floats:
    """The window layers' part of `pack_seconds`, which adds up over a pack's samples."""
    cost = rates_of(cost, repeats)
    halo = np.where(inner < cp_size, cost.halo_per_token_across_nodes, cost.halo_per_token_in_node)
    return cost.window_per_token_squared * load.window_squares / cp_size + halo * load.halo_tokens


def tower_seconds(patches: Floats, squares: Floats, cost: CostModel) -> Floats:
    """The vision tower's time on a group's busiest member, which adds to `pack_seconds`.

    The decoder cannot start before all features are there, nor the tower's backward before the
    decoder's has ended. So nothing overlaps.
    """
    return cost.per_patch * patches + cost.per_patch_squared * squares


def _is_between(value: Any, kind: type, most: float) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and bool(0 <= value <= most)
