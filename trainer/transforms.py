"""The ordered list of what `Settings` does to a loaded model, and how it is applied safely.

Every entry point applies the same list, to the built-in model and to Hugging Face ones alike. A
transform replaces a module's `forward` or sets a flag, so weights keep their names and shards.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.functional import linear

from scheduler_service.costs.settings import Fp8Recipe, Settings, most_recompute
from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute, Topology

from .agreement import Agreement, describe_fault
from .compare import FP8_PRODUCT, Difference, compare_functions, worst
from .device import in_compute_dtype
from .groups import CpGroup
from .layer_runner import LayerRunner
from .loader.packing import PackedMicrobatch, Packer
from .patching import patch
from .progress import progress
from .runtime import compute_dtype
from .sharding import local, sharded_modules
from .transform_check import Baseline

ALONE = CpGroup((0,), 0, None)
_FP8_GPUS = {"tensorwise": ((8, 9), "Ada or Hopper"), "mxfp8": ((10, 0), "Blackwell")}
# The sizes in the check's pack. Fast paths get a larger pack: their rounding averages out over more
# tokens, and the compiler tunes its kernels for the first size that it sees.
_DOCUMENT_TOKENS, _PACK_TOKENS, _FAST_PATH_PACK_TOKENS = 32, 64, 512
_FSDP_RECOVERS = hasattr(FSDPModule, "reset_iter_state")  # it can go on after an exception

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """A loaded model, which may be sharded, and the parts of it that transforms act on.

    Attributes:
        runner: Runs the decoder layers. `loss` runs the model inside its `running`.
        linears: The linear layers that may multiply in FP8.
        in_parts: The layers that must not be compiled whole, as they communicate or wait for the
            host outside of attention.
        eager: Modules that stay uncompiled in a layer that is compiled in parts.
        loss: This rank's objective on a microbatch, summed over its tokens.
        epsilon: The machine epsilon of the narrowest type that the model computes in by itself.
        samples: More for the check's pack, such as one with an image.
    """

    model: nn.Module
    runner: LayerRunner
    linears: Sequence[nn.Module]
    in_parts: Collection[nn.Module]
    eager: Collection[nn.Module]
    loss: Callable[[PackedMicrobatch], Tensor]
    device: torch.device
    epsilon: float
    vocab_size: int
    longest_document: int | None = None
    mtp_depths: int = 0
    apply_liger: Callable[[ExitStack], None] | None = None
    samples: Sequence[Row] = ()


@dataclass(frozen=True)
class Transform:
    """One entry of the list.

    Attributes:
        field: The attribute of `Settings` that turns it on.
        name: What messages call it.
        apply: Changes the model without communicating, and tells the stack how to undo that.
            It may return a comparison of its own kernel with the plain one.
        epsilon: The machine epsilon to check it with, if it computes in a narrower type.
        is_fast_path: Whether the job fits in memory without it, so that it may be dropped.
    """

    field: str
    name: str
    apply: Callable[[Target, Settings, ExitStack], Difference | None]
    epsilon: float = 0.0
    is_fast_path: bool = True


def check_fp8(recipe: Fp8Recipe, device: torch.device) -> None:
    """It needs no model, so a job can call it before it loads any weights."""
    if find_spec("torchao") is None:
        raise InputError("--fp8-recipe needs torchao; pip install 'dyncp[fp8]'")
    needed, family = _FP8_GPUS[recipe]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < needed:
        raise InputError(
            f"--fp8-recipe {recipe} has no kernels for the {torch.cuda.get_device_name(device)}; "
            f"it needs {family} or newer, so drop the flag"
        )


def _use_fp8(target: Target, settings: Settings, undo: ExitStack) -> Difference:
    recipe, device, linears = settings.fp8_recipe or "tensorwise", target.device, target.linears
    check_fp8(recipe, device)
    emulate, multiple = device.type == "cpu", Settings(fp8_recipe=recipe).pack_multiple
    theirs = _torchao_linear(recipe, emulate, multiple)

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast(device.type, enabled=False):
            product: Tensor = torch.func.functional_call(theirs, {"weight": weight}, rows)
        return product

    def forward(layer: Any, hidden: Tensor) -> Tensor:
        rows, weight = in_compute_dtype(hidden), in_compute_dtype(local(layer.weight))
        output: Tensor = multiply(rows.flatten(0, -2), weight).unflatten(0, hidden.shape[:-1])
        bias = getattr(layer, "bias", None)
        return output if bias is None else output + bias.to(output.dtype)

    suited = [each for each in linears if not any(n % multiple for n in _gathered_shape(each))]
    if not suited:
        raise InputError(
            f"--fp8-recipe {recipe} needs linear layers whose sizes are multiples of {multiple}, "
            "and this model has none; drop the flag"
        )
    for layer in suited:
        patch(undo, layer, "forward", MethodType(forward, layer))
    how = ", emulated on the CPU" if emulate else ""
    _log.info("%d of %d linear layers run in FP8 (%s%s)", len(suited), len(linears), recipe, how)
    if not settings.compile and not emulate:
        _log.warning("uncompiled, FP8's casts likely make it slower than bfloat16; add --compile")
    # FP8 moves a whole model's gradients so far that only one product can show a small fault.
    drawn = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    inputs = dict(zip(("input", "weight"), drawn.to(device, torch.bfloat16), strict=True))
    return compare_functions(multiply, linear, inputs, FP8_PRODUCT)


def _torchao_linear(recipe: Fp8Recipe, emulate: bool, size: int) -> nn.Module:
    """torchao's own FP8 layer with no weight behind it, to be called with each of ours."""
    layer: nn.Module
    if recipe == "tensorwise":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        plain = nn.Linear(size, size, bias=False, device="meta")
        layer = convert_to_float8_training(plain, config=Float8LinearConfig(emulate=emulate))
    else:
        from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
        from torchao.quantization.quantize_.common import KernelPreference

        kernel = KernelPreference.EMULATED if emulate else KernelPreference.AUTO
        layer = MXFP8Linear(size, size, bias=False, device="meta", kernel_preference=kernel)
    return layer


def _gathered_shape(layer: Any) -> list[int]:
    """The weight's shape in forward: gathered by FSDP, but split by tensor parallelism."""
    weight = layer.weight
    shape = list(weight.shape)
    if isinstance(weight, DTensor) and "tensor" in (weight.device_mesh.mesh_dim_names or ()):
        shape[layer.split] //= weight.device_mesh["tensor"].size()
    return shape


def _recompute(target: Target, settings: Settings, undo: ExitStack) -> None:
    runner = target.runner
    if not runner.layers:
        raise InputError(f"{type(target.model).__name__} has no layers that can be recomputed")
    runner.recompute(most_recompute(settings, runner.model_layers), undo)
    # The runner takes the place of transformers' checkpointing, and of torch's wrappers.
    for module in target.model.modules():
        if getattr(module, "gradient_checkpointing", False):
            patch(undo, module, "gradient_checkpointing", False)
        if hasattr(module, "_checkpoint_wrapped_module") and "checkpoint_fn" in vars(module):
            patch(undo, module, "checkpoint_fn", operator.call)


def _use_liger(target: Target, _settings: Settings, undo: ExitStack) -> None:
    if target.apply_liger is None:
        raise InputError("Liger has kernels only for transformers' models; use --compile instead")
    target.apply_liger(undo)


def _compile(target: Target, _settings: Settings, undo: ExitStack) -> None:
    target.runner.compile(target.in_parts, target.eager, undo)


# Each acts on what those before it left, so the compiler comes last.
TRANSFORMS = (
    Transform("policy", "recompute", _recompute, is_fast_path=False),
    Transform("liger", "Liger", _use_liger),
    Transform("fp8_recipe", "FP8", _use_fp8, epsilon=2**-6),
    Transform("compile", "compiling", _compile),
)


def apply_transforms(
    target: Target,
    settings: Settings,
    agreement: Agreement | None,
    *,
    undo: ExitStack | None = None,
) -> Settings:
    """Apply what the settings ask for, and check it against the untransformed model.

    That takes two forward and backward passes on a few tokens, or four under planned recompute,
    and more if the transforms fail together. Whatever is to be compiled is compiled here.

    A fast path that gives wrong results or cannot run is dropped with a warning, and one that the
    model or the device rules out is an `InputError`. With an `agreement`, all ranks call this and
    come to one decision. Closing `undo` restores the model.

    Returns:
        The settings that are in force, without whatever was dropped.
    """
    wanted = [each for each in TRANSFORMS if getattr(settings, each.field)]
    if not wanted:
        return settings
    with progress("checking the transformed model") as report, ExitStack() as applied:
        check = _Check(target, settings, agreement, report)
        all_pass = len(wanted) > 1 and check.attempt(wanted, applied) is None
        for transform in [] if all_pass else wanted:
            if (fault := check.attempt([transform], applied)) is None:
                continue
            message = f"{transform.name} {fault.text}"
            if fault.is_refusal or not transform.is_fast_path:
                raise InputError(message)
            if agreement is None or agreement.rank == 0:
                _log.warning("%s; going on without it", message)
            settings = replace(settings, **{transform.field: getattr(Settings, transform.field)})
        (ExitStack() if undo is None else undo).push(applied.pop_all())
    return settings


@dataclass(frozen=True)
class _Fault:
    text: str
    raised: bool = False
    is_refusal: bool = False


class _Check:
    def __init__(
        self,
        target: Target,
        settings: Settings,
        agreement: Agreement | None,
        report: Callable[[str], None],
    ) -> None:
        self._target, self._settings, self._report = target, settings, report
        self._agreement = agreement
        self._is_narrow = compute_dtype(settings, target.device) == torch.bfloat16
        self._epsilon = max(target.epsilon, self._is_narrow * torch.finfo(torch.bfloat16).eps)
        length = min(_DOCUMENT_TOKENS, target.longest_document or _DOCUMENT_TOKENS)
        is_fast = any(each.is_fast_path and getattr(settings, each.field) for each in TRANSFORMS)
        count = (_FAST_PATH_PACK_TOKENS if is_fast else _PACK_TOKENS) // length
        tokens = np.random.default_rng(0).integers(target.vocab_size, size=(count, length))
        multiples = {name: getattr(settings, name) for name in ("sample_multiple", "pack_multiple")}
        packer = Packer(Topology(1, **multiples), target.device, mtp_depths=target.mtp_depths)
        rows = [Row(each, None) for each in tokens]
        self._microbatch = packer.pack([*rows, *target.samples], ALONE)
        report("computing the reference")
        with agreement.together() if agreement else nullcontext():
            self._baseline = Baseline(target.model, self._loss, self._microbatch)

    def attempt(self, transforms: Sequence[Transform], applied: ExitStack) -> _Fault | None:
        """Apply them on top of those that have passed, and undo them unless all ranks agree."""
        names = " with ".join(each.name for each in transforms)
        self._report(f"running {names}")
        epsilon = max(self._epsilon, *(each.epsilon for each in transforms))

        def apply() -> Difference | None:
            found = [each.apply(self._target, self._settings, undo) for each in transforms]
            return next((each for each in found if each and not each.passed), None)

        with ExitStack() as undo:
            if fault := self._on_all_ranks(apply):
                return fault
            if (fault := self._on_all_ranks(lambda: self._compare_each_choice(epsilon))) is None:
                applied.push(undo.pop_all())
                self._epsilon = epsilon
            elif fault.raised and not _FSDP_RECOVERS and sharded_modules(self._target.model):
                raise InputError(f"{names} {fault.text}")
        return fault

    def _on_all_ranks(self, step: Callable[[], Difference | None]) -> _Fault | None:
        """The fault of the first rank on which the step raises, or finds a difference."""
        own: list[Any] | None
        try:
            found = step()
            own = None if not found or found.passed else ["failed its check", str(found)]
        except Exception as error:  # compilers and kernels raise all kinds
            _log.debug("a transform failed", exc_info=True)
            reason = (describe_fault(error) or [""])[-1]
            own = ["cannot run", reason, True, isinstance(error, InputError)]
        faults = self._agreement.gather(own) if self._agreement else [own]
        for rank, fault in enumerate(faults):
            if fault:
                return _Fault(f"{fault[0]} on rank {rank}: {fault[1]}", *fault[2:])
        return None

    def _compare_each_choice(self, epsilon: float) -> Difference:
        """Runs every layer in each way that it will run, so that none is compiled in mid-run."""
        layers = self._target.runner.model_layers
        choices: list[Recompute | None] = [None]
        if self._settings.policy == "planned":
            choices += [Recompute(layers), Recompute(0)]
        microbatches = [replace(self._microbatch, recompute=choice) for choice in choices]
        found = worst([self._baseline.compare(each, epsilon) for each in microbatches])
        if self._settings.compile:
            self._baseline.run_other_modes(microbatches)
        return found

    def _loss(self, microbatch: PackedMicrobatch) -> Tensor:
        with torch.autocast(self._target.device.type, torch.bfloat16, self._is_narrow):
            return self._target.loss(microbatch)
