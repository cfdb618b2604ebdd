"""How much of its forward pass a microbatch runs again in backward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, order=True)
class Recompute:
    """Backward recomputes the first `layers` decoder layers, and their attention if `attention`.

    In a model of L layers, no recompute is (0, False), keep-attention is (L, False), and full
    recompute is (L, True). The first layers are the ones to repeat, because their backward comes
    when the activations of the others have been freed.
    """

    layers: int
    attention: bool = False

    def kind(self, model_layers: int) -> str:
        """One of `RECOMPUTE_KINDS`, by which tokens are counted."""
        if not self.layers:
            return "none"
        if self.layers < model_layers:
            return "some-layers"
        return "full" if self.attention else "keep-attention"


def layers_of_stage(recompute: Recompute, stage_layers: int, model_layers: int) -> int:
    """How many of its own first layers a pipeline stage repeats: the same share, rounded up."""
    return -(-recompute.layers * stage_layers // model_layers)


RECOMPUTE_KINDS = ("none", "some-layers", "keep-attention", "full")


class RecomputeChoice(NamedTuple):
    """A recompute that a plan may give a microbatch, and the token budget that comes with it."""

    recompute: Recompute
    max_tokens_per_rank: int
