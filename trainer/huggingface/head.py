"""A model's output layer, taken out of its forward pass so that whole logits never exist."""

from __future__ import annotations

import functools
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
from ..losses.fast_paths import check_fast_paths
from ..losses.head import ChunkedHead, Distribution, Reader
from ..losses.output_layer import LinearLayer, OpaqueLayer, OutputLayer
from ..losses.softmax import READINGS, Logits

_SCALE_FIELDS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


def output_layer(model: Any) -> Any:
    """The layer that gives logits over the vocabulary, or None."""
    return model.get_output_embeddings()


def score_layer(model: Any) -> Any:
    """The value or reward head of a model for classification, or None."""
    return getattr(model, "score", None)


def hidden_states(
    layer: nn.Module, run: Callable[[], Tensor], *, keep_output: bool
) -> tuple[Tensor, Tensor]:
    """The layer's `[T, H]` input in `run`, a call of the model, and that call's result.

    Without `keep_output`, the layer is given only one row, so that the model's own forward pass
    does not compute all logits.
    """
    inputs: list[Tensor] = []

    def divert(_module: nn.Module, given: tuple[Tensor, ...]) -> Tensor | None:
        inputs.append(given[0])
        return None if keep_output else given[0][..., :1, :].detach()

    with layer.register_forward_pre_hook(divert):
        result = run()
    hidden = inputs[0].flatten(0, -2)
    if result.requires_grad and not hidden.requires_grad:
        # Only the output layer is trained, so the hidden states have no graph. FSDP's backward
        # hooks hang on the model's output, so the loss must depend on that output, or no gradient
        # would be reduced.
        hidden = hidden + 0 * result.flatten()[0].to(hidden.dtype)
    return hidden, result


def apply_gathered(model: nn.Module, layer: nn.Module, hidden: Tensor) -> Tensor:
    """Applies the output layer by itself, outside the model's forward pass.

    Ranks have different numbers of chunks, so FSDP's hooks, which communicate, must not run.
    """
    gather(model, layer)
    output: Tensor = layer.forward(hidden) if isinstance(layer, FSDPModule) else layer(hidden)
    if (
        output.requires_grad
    ):  # gather again in backward, as another microbatch's backward may have resharded
        output.register_hook(lambda _: gather(model, layer))
    return output


def gather(model: nn.Module, layer: nn.Module) -> None:
    """Make the layer's weights whole, where FSDP has sharded them again after the forward pass."""
    if not _is_sharded(layer):
        return
    for owner in _sharded_owners(model, layer):
        if _is_sharded(layer):
            owner.unshard()
    if _is_sharded(layer):
        raise InputError(
            "the output layer is still sharded after the forward pass; apply fully_shard to the "
            "decoder layers, and then to the whole with reshard_after_forward=False"
        )


def _gather_the_rest(model: nn.Module, layer: nn.Module) -> None:
    """In backward, makes whole what FSDP shards with the model itself, such as its last norm.

    FSDP normally does so in a backward hook on the model's logits, but our loss does not come from
    those. It matters when another microbatch's backward has resharded the weights since this one's
    forward.
    """
    for owner in _sharded_owners(model, layer):
        if owner is not layer:
            owner.unshard()


def _sharded_owners(model: nn.Module, layer: nn.Module) -> list[Any]:
    """The layer and the modules around it that `fully_shard` was applied to, innermost first."""
    path = next(name for name, module in model.named_modules() if module is layer).split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1))
    return [module for module in around if isinstance(module, FSDPModule)]


def _is_sharded(layer: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in layer.parameters())


def _plain_linear(layer: nn.Module) -> Any:
    """The `nn.Linear` whose product is all that the layer computes, or None."""
    if "forward" in vars(layer) or (layer._forward_hooks and not isinstance(layer, FSDPModule)):
        return None
    if hasattr(layer, "modules_to_save"):  # peft's wrapper, whose `weight` is its active copy's
        copies = (each for each in layer.modules() if isinstance(each, nn.Linear))
        active = next((each for each in copies if each.weight is layer.weight), None)
        return active and _plain_linear(active)
    is_linear = type(layer).forward is nn.Linear.forward
    # torchao leaves the module alone, and wraps its quantized weight in a subclass of Tensor.
    return layer if is_linear and not hasattr(layer.weight, "__tensor_flatten__") else None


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

        A model may scale or soft-cap its logits. To detect that, the layer's output is replaced
        with values from -200 to 200, since a cap hardly changes ordinary logits.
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
                ours = Logits(ramps[0], scale, cap).values().double()
                if torch.allclose(ours, theirs, tolerance, tolerance):
                    # On a GPU, a model in float32 is trained under autocast.
                    dtype = torch.bfloat16 if ramps[0].dtype == torch.float32 else ramps[0].dtype
                    check_fast_paths(theirs.device, len(theirs), dtype)
                    return cls(model, len(theirs), scale, cap)
        raise Unsupported("a step after its output layer that is neither a scale nor a soft cap")

    def read(
        self, hidden: Tensor, microbatch: PackedMicrobatch, names: Collection[str], reader: Reader
    ) -> dict[str, Any]:
        """Computes, chunk by chunk, those of `names` that derive from the logits."""
        if hidden.requires_grad:
            hidden.register_hook(lambda _: _gather_the_rest(self.model, output_layer(self.model)))
        results: dict[str, Any] = {}
        if "distribution" in names:
            head = self._chunked()
            results["distribution"] = Distribution(hidden.detach(), head, microbatch.layout)
        if any(name in names for name in ("loss", *READINGS)):
            everywhere = reader.needs_all_rows(names)
            rows = None if everywhere else microbatch._target_rows()
            own = Distribution(hidden, self._chunked())
            results |= reader.read(own, microbatch.labels, rows, names)
            for name in READINGS if everywhere else ():
                if name in results:
                    results[name] = results[name].masked_fill(microbatch.padding_mask, 0)
        return results

    def _chunked(self) -> ChunkedHead:
        """Made anew for each call, since FSDP and peft exchange a model's parameters."""
        module = output_layer(self.model)
        gather(self.model, module)
        layer: OutputLayer
        if (linear := _plain_linear(module)) is not None:
            layer = LinearLayer(linear.weight, linear.bias)
        else:
            function = functools.partial(apply_gathered, self.model, module)
            layer = OpaqueLayer(function, [*module.parameters()], self.vocabulary)
        regather = functools.partial(gather, self.model, module)
        return ChunkedHead(layer, self.scale, self.cap, regather)
