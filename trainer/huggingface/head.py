"""A model's output layer, taken out of its forward pass so that whole logits never exist."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from scheduler_service.architectures import Unsupported
from scheduler_service.errors import InputError

from ..loader.packing import PackedMicrobatch
from ..losses.head import READINGS, Distribution, Reader

_SCALE_FIELDS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


def output_layer(model: Any) -> Any:
    """The one that gives logits over the vocabulary, or None."""
    return model.get_output_embeddings()


def score_layer(model: Any) -> Any:
    """The value or reward head of a model for classification, or None."""
    return getattr(model, "score", None)


def hidden_states(
    layer: nn.Module, run: Callable[[], Tensor], *, keep_output: bool
) -> tuple[Tensor, Tensor]:
    """The layer's `[T, H]` input in `run`, a call of the model, and that call's result.

    Without `keep_output`, the layer is given only one row.
    """
    inputs: list[Tensor] = []

    def divert(_module: nn.Module, given: tuple[Tensor, ...]) -> Tensor | None:
        inputs.append(given[0])
        return None if keep_output else given[0][..., :1, :].detach()

    with layer.register_forward_pre_hook(divert):
        result = run()
    hidden = inputs[0].flatten(0, -2)
    if result.requires_grad and not hidden.requires_grad:
        # Only the layer is trained. FSDP reduces nothing unless backward meets the model's result.
        hidden = hidden + 0 * result.flatten()[0].to(hidden.dtype)
    return hidden, result


def apply_gathered(model: nn.Module, layer: nn.Module, hidden: Tensor) -> Tensor:
    """The layer's output, outside the model's forward pass.

    Ranks have different numbers of chunks, so FSDP's hooks, which communicate, must not run.
    """
    gather(model, layer)
    output: Tensor = layer.forward(hidden) if isinstance(layer, FSDPModule) else layer(hidden)
    return output


def gather(model: nn.Module, layer: nn.Module) -> None:
    """Make the layer's weights whole, where FSDP has sharded them again after the forward pass."""
    if not _is_sharded(layer):
        return
    path = next(name for name, module in model.named_modules() if module is layer).split(".")
    for depth in range(len(path), -1, -1):
        owner = model.get_submodule(".".join(path[:depth]))
        if isinstance(owner, FSDPModule) and _is_sharded(layer):
            owner.unshard()
    if _is_sharded(layer):
        raise InputError(
            "the output layer is still sharded after the forward pass; apply fully_shard to the "
            "decoder layers, and then to the whole with reshard_after_forward=False"
        )


def _is_sharded(layer: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in layer.parameters())


@dataclass(frozen=True)
class Head:
    """The logits are `cap · tanh(scale · layer(hidden) / cap)`, or just scaled without a cap."""

    model: Any
    vocabulary: int
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def identify(cls, model: Any, run: Callable[[], Tensor]) -> Head:
        """Find out what `run`, a call of the model, does to its output layer's result.

        That result is replaced with a wide ramp, as a cap hardly shows on ordinary logits.
        """
        config = model.config.get_text_config()
        ramps = []

        def replace(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            ramps.append(torch.linspace(-200, 200, output.shape[-1]).to(output))
            return ramps[-1].expand_as(output).clone()

        with output_layer(model).register_forward_hook(replace):
            theirs = run()[0].double()
        factors = [getattr(config, name, None) for name in _SCALE_FIELDS]
        scales = [1.0, *(f**power for f in factors if f for power in (1, -1))]
        caps = [None, getattr(config, "final_logit_softcapping", None)]
        if len(ramps) == 1 and ramps[0].shape == theirs.shape:
            tolerance = max(4 * torch.finfo(ramps[0].dtype).eps, 1e-6)
            for scale, cap in itertools.product(scales, caps):
                head = cls(model, len(theirs), scale, cap)
                if torch.allclose(head._finish(ramps[0]).double(), theirs, tolerance, tolerance):
                    return head
        raise Unsupported("a step after its output layer that is neither a scale nor a soft cap")

    def read(
        self, hidden: Tensor, microbatch: PackedMicrobatch, names: Collection[str], reader: Reader
    ) -> dict[str, Any]:
        """At least those of `names` that come from the logits."""
        own = Distribution(hidden, self._logits, self.vocabulary)
        taught = Distribution(hidden.detach(), self._logits, self.vocabulary, microbatch.layout)
        results: dict[str, Any] = {"distribution": taught}
        if any(name in READINGS for name in names):
            results |= reader.read(own, microbatch.labels, {*names, "log_probs"})
            results["loss"] = -results["log_probs"].sum()
            if "entropy" in results:
                results["entropy"] = results["entropy"].masked_fill(microbatch.padding_mask, 0)
        elif "loss" in names:
            gather(self.model, layer := output_layer(self.model))
            results["loss"] = reader.summed_loss(own, microbatch.labels, [*layer.parameters()])
        return results

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._finish(apply_gathered(self.model, output_layer(self.model), hidden))

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)
