"""A user's own loss for each target, in place of a trainer's cross-entropy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from scheduler_service.errors import InputError

from ..loader.microbatch import PackedMicrobatch
from .packed import PackedOutput

_READINGS = ("log_probs", "log_sum_exp", "entropy", "correct")


@dataclass(frozen=True)
class TokenLoss:
    """The trainer sums it over the global batch's targets, and divides by their number.

    Attributes:
        function: Takes the model's output and the microbatch, and returns `[local tokens]`. Rows
            without a target are ignored. Every rank calls it on each of its microbatches.
        returns: What the output must have besides `log_probs`: any of `log_sum_exp`, `entropy` and
            `correct`.
        per_sample, per_token: Columns of the dataset that have one value for each row, or for
            each of its tokens. `microbatch.at_labels(name)` lines either kind up with the output.
    """

    function: Callable[[PackedOutput, PackedMicrobatch], Tensor]
    _: KW_ONLY
    returns: Sequence[str] = ()
    per_sample: Sequence[str] = ()
    per_token: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                f"TokenLoss got {self.function!r}; give a function(output, microbatch)"
            )
        for field in ("returns", "per_sample", "per_token"):
            names = getattr(self, field)
            object.__setattr__(self, field, (names,) if isinstance(names, str) else tuple(names))
        if others := [name for name in self.returns if name not in _READINGS]:
            raise InputError(
                f"TokenLoss cannot return {others[0]!r}; choose from {', '.join(_READINGS)}, or "
                "write that loss with PackedCausalLM in your own loop"
            )
        if both := set(self.per_sample) & set(self.per_token):
            raise InputError(f"{min(both)!r} is in both per_sample and per_token; drop one")

    def _summed(self, output: PackedOutput, microbatch: PackedMicrobatch) -> Tensor:
        """The sum over this rank's targets."""
        losses, shape = self.function(output, microbatch), microbatch.labels.shape
        if not isinstance(losses, Tensor) or losses.shape != shape:
            got = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise InputError(
                f"token_loss returned {got}; return one loss for each token, of shape "
                f"{list(shape)}, and leave the sum and the mean to the trainer"
            )
        if output["log_probs"].requires_grad and not losses.requires_grad:
            raise InputError(
                "token_loss returned a tensor without a gradient; compute it from the output, also "
                "on a microbatch that has no targets"
            )
        return losses.masked_fill(~microbatch.loss_mask, 0).sum()
