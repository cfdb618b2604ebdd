"""The type that layers multiply in, and what `--fp8-recipe` and `--compile` do to them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from scheduler_service.costs.settings import Fp8Recipe
from scheduler_service.errors import InputError

from ..parallel.mesh import local, under_fsdp

_FP8_MULTIPLES = {"tensorwise": 16, "mxfp8": 32}
_FP8_GPUS = {"tensorwise": ((8, 9), "Ada or Hopper"), "mxfp8": ((10, 0), "Blackwell")}
_VARIANTS = 64  # of one function: a norm has one for each rank, type and gradient mode

_log = logging.getLogger(__name__)


def in_compute_dtype(tensor: Tensor) -> Tensor:
    """As autocast would give it to a matrix product. Cast first, and half as much is sent."""
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def check_fp8(recipe: Fp8Recipe, device: torch.device) -> None:
    if find_spec("torchao") is None:
        raise InputError("--fp8-recipe needs torchao; pip install 'dyncp[fp8]'")
    needed, family = _FP8_GPUS[recipe]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < needed:
        raise InputError(
            f"--fp8-recipe {recipe} has no kernels for the {torch.cuda.get_device_name(device)}; "
            f"it needs {family} or newer, so drop the flag"
        )


def use_fp8(linears: Iterable[Any], recipe: Fp8Recipe, device: torch.device) -> None:
    """Only `forward` changes, so weights keep their names, types and shards."""
    check_fp8(recipe, device)
    emulate = device.type == "cpu"
    multiply = _fp8_product(recipe, emulate)

    def forward(layer: Any, hidden: Tensor) -> Tensor:
        rows, weight = in_compute_dtype(hidden), in_compute_dtype(local(layer.weight))
        with torch.autocast(device.type, enabled=False):
            output: Tensor = multiply(rows.flatten(0, -2), weight).unflatten(0, hidden.shape[:-1])
        bias = getattr(layer, "bias", None)
        return output if bias is None else output + bias.to(output.dtype)

    multiple, linears = _FP8_MULTIPLES[recipe], list(linears)
    suited = [each for each in linears if not any(n % multiple for n in _gathered_shape(each))]
    if not suited:
        raise InputError(
            f"--fp8-recipe {recipe} needs linear layers whose sizes are multiples of {multiple}, "
            "and this model has none; drop the flag"
        )
    for layer in suited:
        layer.forward = MethodType(forward, layer)
    how = ", emulated on the CPU" if emulate else ""
    _log.info("%d of %d linear layers run in FP8 (%s%s)", len(suited), len(linears), recipe, how)


def _gathered_shape(layer: Any) -> torch.Size:
    weight: Tensor = layer.weight
    return weight.shape if under_fsdp(weight) else local(weight).shape


def _fp8_product(recipe: Fp8Recipe, emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """`rows @ weight.T`, as torchao's `Float8Linear` and `MXFP8Linear` compute it."""
    if recipe == "tensorwise":
        from torchao.float8 import Float8LinearConfig
        from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

        config = Float8LinearConfig(emulate=emulate)
        kernels = Float8Linear(1, 1, config=config, device="meta").linear_mm_config
        product = matmul_with_hp_or_float8_args.apply
        return lambda rows, weight: product(rows, weight.t(), kernels, config)
    from torchao.prototype.moe_training import mxfp8_linear as mx

    return functools.partial(
        mx._to_mxfp8_then_scaled_mm,
        kernel_preference=mx.KernelPreference.EMULATED if emulate else mx.KernelPreference.AUTO,
        scale_calculation_mode=mx.ScaleCalculationMode.RCEIL,
    )


def compile_layers(layers: Iterable[nn.Module], eager: Collection[nn.Module] = ()) -> None:
    """Compile each layer's parts, but not the modules in `eager` nor the code that calls them.

    The layer itself stays out: the ring splits its graph anyway, and torch compiles nothing in a
    recomputed region whose graph is split.
    """
    # Or a first pack that is as long as some other dimension would be tied to it.
    shape_config.use_duck_shape = False
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    for layer in layers:
        for part in _parts(layer, set(eager)):
            part.forward = torch.compile(part.forward, dynamic=True)


def _parts(module: nn.Module, eager: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if eager.isdisjoint(child.modules()) and type(child).forward is not nn.Module.forward:
            yield child
        elif child not in eager:
            yield from _parts(child, eager)
