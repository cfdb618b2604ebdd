"""A model's output layer, taken out of its forward pass so that whole logits never exist."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from scheduler_service.errors import InputError

from ..losses import cross_entropy as chunked
from .limits import Unsupported

_SCALE_FIELDS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


@dataclass(frozen=True)
class Head:
    """The logits are `cap · tanh(scale · layer(hidden) / cap)`, or just scaled without a cap."""

    model: Any
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def identify(cls, model: Any, run: Callable[[], Tensor]) -> Head:
        """Find out what `run`, a call of the model, does to its output layer's result.

        That result is replaced with a wide ramp, as a cap hardly shows on ordinary logits.
        """
        layer = model.get_output_embeddings()
        ramps = []

        def replace(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            ramps.append(torch.linspace(-200, 200, output.shape[-1]).to(output))
            return ramps[-1].expand_as(output).clone()

        with layer.register_forward_hook(replace):
            theirs = run()[0].double()
        factors = [getattr(model.config, name, None) for name in _SCALE_FIELDS]
        scales = [1.0, *(f**power for f in factors if f for power in (1, -1))]
        caps = [None, getattr(model.config, "final_logit_softcapping", None)]
        if len(ramps) == 1 and ramps[0].shape == theirs.shape:
            tolerance = max(4 * torch.finfo(ramps[0].dtype).eps, 1e-6)
            for scale, cap in itertools.product(scales, caps):
                head = cls(model, scale, cap)
                if torch.allclose(head._finish(ramps[0]).double(), theirs, tolerance, tolerance):
                    return head
        raise Unsupported("a step after its output layer that is neither a scale nor a soft cap")

    @property
    def layer(self) -> Any:
        return self.model.get_output_embeddings()

    def hidden_states(self, run: Callable[[], Tensor]) -> Tensor:
        """The layer's `[T, H]` input in `run`, a call of the model, where it gets only one row."""
        inputs: list[Tensor] = []

        def divert(_module: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            inputs.append(given[0])
            return given[0][..., :1, :].detach()

        layer = self.layer
        with layer.register_forward_pre_hook(divert):
            run()
        if isinstance(layer, FSDPModule) or any(isinstance(p, DTensor) for p in layer.parameters()):
            raise InputError(
                "the output layer is sharded on its own, and ranks would gather it unequally "
                "often; apply fully_shard to the decoder layers and then to the PackedCausalLM"
            )
        return inputs[0].flatten(0, -2)

    def summed_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        layer = self.layer
        if type(layer) is nn.Linear and layer.bias is None and self.cap is None:
            scaled = hidden if self.scale == 1 else hidden * self.scale
            return chunked.summed_cross_entropy(scaled, layer.weight, labels)
        return -self.log_probs(hidden, labels).sum()

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Of each label, or 0 where there is none. Backward computes each chunk's logits again."""
        rows = max(chunked.CHUNK_LOGITS // self.model.config.vocab_size, 1)
        chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
        return torch.cat([checkpoint(self._chunk, *each, use_reentrant=False) for each in chunks])

    def _chunk(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return -cross_entropy(self._finish(self.layer(hidden)), labels, reduction="none")

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)
