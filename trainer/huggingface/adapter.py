"""Runs a transformers model on microbatches, for the trainer and for a user's own loop alike."""

from __future__ import annotations

import functools
from typing import Any, Literal

from torch import Tensor
from torch.distributed.tensor import DTensor

from scheduler_service.errors import InputError

from ..attention import attention
from ..loader.packing import PackedMicrobatch
from ..losses.terms import RouterLossConfig
from . import limits
from .head import Head
from .interface import IMPLEMENTATION, Pack, call, implemented_by
from .routers import Routers
from .trial import Trial

Result = Literal["loss", "log_probs", "logits"]


class Adapter:
    """Not a module, so that it adds nothing to the names of parameters.

    Attributes:
        own_attention: The implementation that the model came with.
        is_random: Whether training draws random numbers, as dropout does.
    """

    def __init__(
        self, model: Any, longest_sample: int | None, router_losses: RouterLossConfig
    ) -> None:
        """Switches the model to our attention, or refuses it and leaves it as it was."""
        _check_loaded(model)
        limits.check_config(model.config)
        limits.check_modules(model)
        self._model = model
        self.own_attention: str = model.config._attn_implementation
        with implemented_by(model, IMPLEMENTATION):
            if model.config._attn_implementation != IMPLEMENTATION:
                raise limits.Unsupported("attention that bypasses transformers' AttentionInterface")
            trial = Trial(model)
            windows, self.is_random = trial.training_pass()
            found = [*limits.config_limits(model.config), *limits.position_limits(model)]
            self._limit = min([*found, *map(limits.LengthLimit.of_window, windows)], default=None)
            if self._limit is not None:
                self._limit.check(longest_sample)
            self._head = Head.identify(model, trial.run)
            trial.compare(self._limit.tokens if self._limit else None)
            self.routers = Routers(model, router_losses, trial.run)
        model.set_attn_implementation(IMPLEMENTATION)

    def run(self, microbatch: PackedMicrobatch, result: Result) -> tuple[Tensor, dict[str, Tensor]]:
        """The result asked for, and this rank's sum of each router loss."""
        layout = microbatch.layout
        if self._limit is not None:
            self._limit.check(max(layout.lengths))
        # Padding may lie beyond the end of a position table.
        positions = microbatch.positions.masked_fill(microbatch.padding_mask, 0)
        pack = Pack(functools.partial(attention, layout=layout))
        forward = functools.partial(call, self._model, microbatch.tokens, positions, pack)
        with self.routers.recording() as recorded:
            value = forward() if result == "logits" else self._head.hidden_states(forward)
        if result == "loss":
            value = self._head.summed_loss(value, microbatch.labels)
        elif result == "log_probs":
            value = self._head.log_probs(value, microbatch.labels)
        return value, self.routers.sums(recorded, microbatch)


def _check_loaded(model: Any) -> None:
    if not hasattr(model, "set_attn_implementation"):
        raise InputError(
            f"expected a transformers model, got {type(model).__name__}; make the PackedCausalLM "
            "first, and put DDP around it"
        )
    if model.get_output_embeddings() is None:
        raise InputError(
            f"{type(model).__name__} has no output layer; load it with AutoModelForCausalLM"
        )
    if model.config._attn_implementation == IMPLEMENTATION:
        raise InputError("this model already has a PackedCausalLM; use that one")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) or parameter.is_meta:
            raise InputError(
                f"{name} is sharded or not loaded, so the model cannot be tried out; make the "
                "PackedCausalLM after loading the weights and before fully_shard"
            )
