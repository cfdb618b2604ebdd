"""A transformers model in a training loop of your own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers.utils.generic import ModelOutput

from scheduler_service import advice
from scheduler_service.errors import InputError

from ..attention import AttentionLayer
from ..groups import CpGroups
from ..loader.packing import PackedMicrobatch
from ..losses.head import Distribution, Reader
from ..losses.terms import RouterLossConfig
from ..runtime import Runtime, require_attention, require_room
from .adapter import Adapter, Result
from .interface import implemented_by

Balance = Literal["seq_aux_loss", "aux_loss", "none"]


@dataclass
class PackedOutput(ModelOutput):
    """For this rank's T tokens. `router_loss` is always set, and the others if asked for.

    Attributes:
        loss: The cross-entropy, summed over the targets.
        log_probs: `[T]`, of each of the microbatch's `labels`; 0 where there is none.
        logits: `[T, V]`.
        router_loss: The weighted balance loss and z-loss, summed over real tokens; 0 if dense.
        entropy: `[T]`, of the prediction at each real token; 0 on padding.
        correct: `[T]`, True where the likeliest token is the label.
        divergence: `[T]`, from the teacher's prediction; 0 where there is no label.
        distribution: This model's predictions without gradient, to be another's `teacher`.
        hidden_states: `[T, H]`, the output layer's input.
        scores: `[T, labels]`, a classification model's score at each real token; 0 on padding.
        rewards: The same at each document's last token, and 0 elsewhere. As in transformers, a
            model for sequence classification skips trailing tokens that equal its pad token.
        log_sum_exp: `[T]`, of each real token's logits, as a z-loss needs; 0 on padding.
    """

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    logits: Tensor | None = None
    router_loss: Tensor | None = None
    entropy: Tensor | None = None
    correct: Tensor | None = None
    divergence: Tensor | None = None
    distribution: Distribution | None = None
    hidden_states: Tensor | None = None
    scores: Tensor | None = None
    rewards: Tensor | None = None
    log_sum_exp: Tensor | None = None


class PackedCausalLM(nn.Module):
    """Makes a causal LM take the loader's microbatches. Put DDP or FSDP around this.

    Attributes:
        model: The model itself, for `save_pretrained`. Calling it directly is now an error.
    """

    @advice.worded_for(advice.OWN_LOOP)
    def __init__(
        self,
        model: Any,
        *,
        longest_sample: int | None = None,
        balance: Balance = "seq_aux_loss",
        balance_weight: float | None = None,
        z_weight: float = 0.0,
        groups: CpGroups | None = None,
        runtime: Runtime | None = None,
        images: bool = False,
    ) -> None:
        """Checks the model on a few tokens, and refuses it if packing would change its gradients.

        Args:
            model: A causal language model, a multimodal one, or one for classification, with its
                weights loaded. If FSDP has sharded it, every rank must make this call.
            longest_sample: In tokens. Needed if the model has a position table or dynamic RoPE.
            balance: Balance a mixture of experts over each document, each pack, or not at all.
            balance_weight: For each sparse layer; by default what the model's config implies.
            z_weight: For each sparse layer.
            groups: The loader's, to check the model across ranks too. Every rank must then call.
            runtime: The loader's, in place of `groups`. The model then gets the recompute,
                Liger, FP8 and compiling that its settings ask for, and its kernels are checked on
                each kind of layer that the model turns out to have.
            images: Microbatches may hold images or video, so check the model on those too. It
                follows from a `vision_tower` in the runtime's settings.
        """
        super().__init__()
        _check_choice("balance", balance, Balance)
        for name, weight in {"balance_weight": balance_weight or 0, "z_weight": z_weight}.items():
            if not 0 <= weight < math.inf:
                raise InputError(f"{name} is {weight}; give a finite number of at least 0")
        losses = RouterLossConfig(balance, balance_weight, z_weight)
        if runtime is None:
            self._adapter = Adapter(model, longest_sample, losses, groups, images=images)
        else:
            job = runtime.groups, runtime.settings, runtime._agreement, runtime._liger_options
            self._adapter = Adapter(model, longest_sample, losses, *job, images=images)
            require_room(runtime, self._adapter.settings)
            require_attention(runtime, self._adapter.layers)
        self.model = model
        self.training = model.training

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        """Each kind that the model has, for `select_backend`."""
        return list(self._adapter.layers)

    @property
    def can_share_prefixes(self) -> bool:
        """Whether it takes steps that were planned with `share_prefixes`."""
        return self._adapter.sharing_obstacle is None

    def forward(
        self,
        microbatch: PackedMicrobatch | None = None,
        *,
        returns: Result | Sequence[Result] = "loss",
        temperature: float = 1.0,
        teacher: Distribution | None = None,
        beta: float = 0.0,
        targets_only: bool = False,
        **others: Any,
    ) -> PackedOutput:
        """Every rank of the microbatch's group must call it. Only `"logits"` holds all logits.

        Args:
            returns: One or several fields of `PackedOutput`.
            temperature: Divides the logits, the teacher's too.
            teacher: For `"divergence"`: another model's `distribution` on this microbatch.
            beta: 0 gives KL(teacher ‖ model), 1 gives KL(model ‖ teacher), and between them lies
                the generalised Jensen-Shannon divergence.
            targets_only: Leave `"entropy"` and `"log_sum_exp"` 0 where there is no label, so that
                those tokens need no logits.
        """
        if not isinstance(microbatch, PackedMicrobatch) or others:
            given = ", ".join(others) or type(microbatch).__name__
            raise InputError(
                f"expected only the loader's microbatch, got {given}; call `packed(microbatch)`"
            )
        names: list[Any] = [returns] if isinstance(returns, str) else list(returns)
        for name in names or [returns]:
            _check_choice("returns", name, Result)
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature is {temperature}; give a finite number above 0")
        if not 0 <= beta <= 1:
            raise InputError(f"beta is {beta}; give a number from 0 to 1")
        if teacher is not None or "divergence" in names:
            _check_teacher(teacher, names, microbatch)
        reader = Reader(temperature, teacher, beta, targets_only)
        with advice.worded_for(advice.OWN_LOOP):  # a pack may be too long for the model
            results, sums = self._adapter.read(microbatch, names, reader)
        router_loss = microbatch.tokens.new_zeros((), dtype=torch.float32)
        for name, weight in self._adapter.routers.weights.items():
            router_loss = router_loss + weight * sums[name]
        return PackedOutput(**results, router_loss=router_loss)

    def unpacked(self) -> AbstractContextManager[None]:
        """In this block, `model` has its own attention again, so that it can `generate`."""
        return implemented_by(self.model, self._adapter.own_attention)


def _check_teacher(teacher: Any, names: list[Result], microbatch: PackedMicrobatch) -> None:
    if not isinstance(teacher, Distribution) or "divergence" not in names:
        raise InputError(
            'returns="divergence" and `teacher` go together; pass '
            'teacher=other(microbatch, returns="distribution").distribution'
        )
    if teacher.layout is not microbatch.layout:
        raise InputError("the teacher's distribution is of another microbatch; use the same one")


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}; give one of {', '.join(get_args(choices))}")
