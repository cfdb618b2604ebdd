"""A transformers model in a training loop of your own."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from scheduler_service.errors import InputError

from ..loader.packing import PackedMicrobatch
from ..losses.terms import RouterLossConfig
from .adapter import Adapter, Result
from .interface import implemented_by

Balance = Literal["seq_aux_loss", "aux_loss", "none"]


@dataclass
class PackedOutput(ModelOutput):
    """For this rank's T tokens. Of the first three, only the one asked for is set.

    Attributes:
        loss: The cross-entropy, summed over the targets.
        log_probs: `[T]`, of each of the microbatch's `labels`; 0 where there is none.
        logits: `[T, V]`.
        router_loss: The weighted balance loss and z-loss, summed over real tokens; 0 if dense.
    """

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    logits: Tensor | None = None
    router_loss: Tensor | None = None


class PackedCausalLM(nn.Module):
    """Makes a causal LM take the loader's microbatches. Put DDP or FSDP around this.

    Attributes:
        model: The model itself, for `save_pretrained`. Calling it directly is now an error.
    """

    def __init__(
        self,
        model: Any,
        *,
        longest_sample: int | None = None,
        balance: Balance = "seq_aux_loss",
        balance_weight: float | None = None,
        z_weight: float = 0.0,
    ) -> None:
        """Tries the model on a few tokens, and refuses it if packing would change its gradients.

        Args:
            model: From `AutoModelForCausalLM`, with its weights loaded and not yet sharded.
            longest_sample: In tokens. Needed if the model has a sliding window or a position table.
            balance: Balance a mixture of experts over each document, each pack, or not at all.
            balance_weight: For each sparse layer; by default what the model's config implies.
            z_weight: For each sparse layer.
        """
        super().__init__()
        _check_choice("balance", balance, Balance)
        for name, weight in {"balance_weight": balance_weight or 0, "z_weight": z_weight}.items():
            if not 0 <= weight < math.inf:
                raise InputError(f"{name} is {weight}; give a finite number of at least 0")
        losses = RouterLossConfig(balance, balance_weight, z_weight)
        self._adapter = Adapter(model, longest_sample, losses)
        self.model = model
        self.training = model.training

    def forward(
        self, microbatch: PackedMicrobatch | None = None, *, returns: Result = "loss", **others: Any
    ) -> PackedOutput:
        """Every rank of the microbatch's group must call it. Only `"logits"` holds all logits."""
        if not isinstance(microbatch, PackedMicrobatch) or others:
            given = ", ".join(others) or type(microbatch).__name__
            raise InputError(
                f"expected only the loader's microbatch, got {given}; call `packed(microbatch)`"
            )
        _check_choice("returns", returns, Result)
        value, sums = self._adapter.run(microbatch, returns)
        router_loss = value.new_zeros((), dtype=torch.float32)
        for name, weight in self._adapter.routers.weights.items():
            router_loss = router_loss + weight * sums[name]
        return PackedOutput(**{returns: value, "router_loss": router_loss})

    def unpacked(self) -> AbstractContextManager[None]:
        """In this block, `model` has its own attention again, so that it can `generate`."""
        return implemented_by(self.model, self._adapter.own_attention)


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}; give one of {', '.join(get_args(choices))}")
