"""Chooses the attention kernel and backend at start-up, the same on every rank.

Kernels are chosen for our own attention even if the backend is Transformer Engine, since ours runs
the layers that Transformer Engine cannot.
"""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import get_args

import torch

from scheduler_service import nccl
from scheduler_service.costs.settings import AttentionKernel
from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..groups import CpGroups, wait_seconds
from . import kernels, te_backend
from .joint_checks import JointChecks, UnusableError, difference_in, fault_in
from .kernel_selection import KernelSelection
from .kernels.chosen import ChosenKernels, LayerKind
from .layer import AttentionLayer
from .layout import Backend, Choice
from .startup_check import Outcome, Status
from .te_backend import TransformerEngine, suits_transformer_engine

BACKEND_NAMES = ("auto", "te", "torch")
TE_KERNEL = "cudnn"


def prepare_environment(name: str) -> None:
    """Set what NCCL and a backend read from the environment, before any process group exists."""
    if name not in BACKEND_NAMES:
        raise InputError(f"no attention backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")
    nccl.set_environment()
    if name != "torch":
        # Otherwise NCCL opens one more communicator for each pair of neighbours.
        os.environ.setdefault(te_backend.BATCHED_SENDS, "1")


def expected_kernel(name: str, device: torch.device, two_level: bool = False) -> str:
    """The `kernel` of the backend that `select_backend` will choose, if no check fails.

    It needs no groups, so that a job can be priced before it is opened. With a `two_level` ring
    it is ours even beside Transformer Engine, since ours then runs the longest samples.
    """
    wants_te = name != "torch" and not two_level
    if device.type == "cuda" and wants_te and importlib.util.find_spec("transformer_engine"):
        return TE_KERNEL
    return kernels.installed(device)[0]


def backend_for_kernel(name: str, kernel: str | None) -> str:
    """The backend to use if a kernel is forced: "cudnn" is Transformer Engine's, the rest ours."""
    if kernel is not None and kernel not in get_args(AttentionKernel):
        choices = ", ".join(get_args(AttentionKernel))
        raise InputError(f"no attention kernel {kernel!r}; choose from {choices}")
    if kernel == TE_KERNEL and name == "torch":
        raise InputError(
            "--attention-kernel cudnn runs in Transformer Engine, which --attention-backend torch "
            "rules out; drop one of them"
        )
    if kernel is None or name != "auto":
        return name
    return "te" if kernel == TE_KERNEL else "torch"


def select_backend(
    name: str,
    groups: CpGroups,
    *,
    dtype: torch.dtype,
    heads: int | None = None,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    value_dim: int | None = None,
    layers: Sequence[AttentionLayer] = (),
    agreement: Agreement | None = None,
    kernel: str | None = None,
) -> Backend:
    """Choose a backend for a model's layers, and log why. Every rank of the world must call it.

    "torch" is our own attention, with each kind of layer on the fastest kernel that passes its
    check. `kernel` forces one, as `--attention-kernel` does. "te" is Transformer Engine, and an
    error unless it passes in every group. "auto" is Transformer Engine if it passes, is no slower
    than ours, and every ring is flat. Every rank returns the same choice, or raises the same
    `InputError`.

    `dtype` is that of q, k and v after autocast. Describe each kind of layer in `layers`, or give
    the heads of a model that has only full attention. Head counts are this rank's. Ranks compare
    their results over `agreement`, or else over a temporary gloo group.
    """

    def describe() -> Sequence[AttentionLayer]:
        if heads is None and layers:
            return layers
        if heads is None or kv_heads is None or head_dim is None:
            raise InputError("no layer is described; give layers, or heads, kv_heads and head_dim")
        return [*layers, AttentionLayer(heads, kv_heads, head_dim, value_dim)]

    with contextlib.ExitStack() as stack:
        if agreement is None:
            agreement = Agreement(wait_seconds(groups.timeout))
            stack.callback(agreement.close)
        return choose_backend(name, kernel, describe, groups, dtype, agreement)


def choose_backend(
    name: str,
    kernel: str | None,
    describe: Callable[[], Sequence[AttentionLayer]],
    groups: CpGroups,
    dtype: torch.dtype,
    agreement: Agreement,
    earlier: Backend | None = None,
) -> Choice:
    """`select_backend`, which keeps the choices of an `earlier` call.

    `describe` gives this rank's layers. If it refuses them, all ranks raise that error.
    """
    checks = JointChecks(groups, dtype, agreement)
    try:
        name = backend_for_kernel(name, kernel)
        prepare_environment(name)
        layers = describe()
        for layer in layers:
            kernels.kernel_for(groups.device, dtype, layer)
        forced = f" with {kernel}" if kernel else ""
        own = Outcome(detail=f"{name!r}{forced} on {groups.device.type}")
    except InputError as error:
        own = Outcome.of(error)
    outcomes = checks.compare(own)
    if fault := fault_in(outcomes):
        raise InputError(f"attention cannot run {fault}")
    if difference := difference_in(outcomes):
        raise InputError(f"attention backends differ: {difference}; give all ranks the same")
    # Pipeline stages may hold different kinds of layer. Every rank checks them all.
    by_rank = agreement.gather([_as_numbers(layer) for layer in layers])
    layers = list(dict.fromkeys(AttentionLayer(*each) for own in by_rank for each in own))
    selection = KernelSelection(checks, None if kernel == TE_KERNEL else kernel)
    kept = earlier if isinstance(earlier, Choice) else None
    return _choose(name, layers, checks, selection, kept)


def _as_numbers(layer: AttentionLayer) -> list[object]:
    """The layer's fields as Python numbers for JSON. A model may give NumPy or torch scalars."""
    return [each.item() if hasattr(each, "item") else each for each in astuple(layer)]


def _choose(
    name: str,
    layers: list[AttentionLayer],
    checks: JointChecks,
    selection: KernelSelection,
    earlier: Choice | None,
) -> Choice:
    if any(layer.is_local for layer in layers):
        checks.groups.connect_all_pairs()
    chosen = selection.choose(layers, earlier.kernels if earlier else {})
    kernel = own_kernel(chosen, checks.groups.device)
    choice, level = Choice("torch", "as requested", kernel, None, chosen), logging.INFO
    if earlier and earlier.engine is None:
        return replace(choice, reason=earlier.reason)
    try:
        if name != "torch":
            choice = _transformer_engine(choice, layers, checks, required=name == "te")
            if choice.engine and kernels.is_gpu(checks.groups.device):
                choice = _timed(choice, layers, checks, keep=name == "te" or earlier is not None)
    except UnusableError as error:
        if name == "te":
            raise InputError(
                f"{error}. Install a working one on GPUs (the `te` extra), or use "
                "--attention-backend torch"
            ) from None
        choice = Choice("torch", str(error), kernel, None, chosen)
        level = logging.INFO if error.expected else logging.WARNING
    if choice.engine is None:
        selection.advise()
    checks.say(level, f"attention backend: {choice.name} on {choice.kernel} ({choice.reason})")
    return choice


def own_kernel(chosen: ChosenKernels, device: torch.device) -> str:
    """The name of our fused kernel for full attention, or failing that for any layer."""
    kinds = sorted(chosen, key=lambda kind: kind.has_window or kind.has_chunks)
    fused = (chosen[kind].kernel for kind in kinds if chosen[kind].kernel is not kernels.UNFUSED)
    return next(fused, kernels.FUSED[device.type]).name


def _transformer_engine(
    ours: Choice, layers: list[AttentionLayer], checks: JointChecks, *, required: bool
) -> Choice:
    groups, device = checks.groups, checks.groups.device
    if device.type != te_backend.DEVICE_TYPE:
        reason = f"Transformer Engine needs CUDA, and the device is {device.type}"
        raise UnusableError(reason, expected=True)
    if groups.two_level and not required:
        reason = "our two-level ring is faster across nodes than Transformer Engine's flat one"
        raise UnusableError(reason, expected=True)
    if not (layers := list(filter(suits_transformer_engine, layers))):
        return replace(ours, reason="Transformer Engine can run none of the layers")

    try:
        engine = TransformerEngine(device)
        batching = f"{te_backend.BATCHED_SENDS}={os.environ[te_backend.BATCHED_SENDS]}"
        own = Outcome(detail=f"{engine.version} with {batching}")
    except Exception as error:  # a bad install raises ImportError, OSError and more
        absent = isinstance(error, ModuleNotFoundError) and error.name == "transformer_engine"
        own = Outcome(Status.ABSENT, "it is not installed") if absent else Outcome.of(error)
    outcomes = checks.compare(own)
    if all(outcome.status == Status.ABSENT for outcome in outcomes):
        raise UnusableError("Transformer Engine is not installed", expected=True)
    if fault := fault_in(outcomes):
        raise UnusableError(f"Transformer Engine cannot be loaded {fault}")
    if difference := difference_in(outcomes):
        raise UnusableError(f"Transformer Engine differs between ranks: {difference}")

    reason = f"Transformer Engine {engine.version} passed its check"
    if groups.two_level:
        reason += "; groups that span nodes run our two-level ring, unless you give --ring flat"
    choice = Choice("te", reason, TE_KERNEL, engine, ours.kernels)
    remedy = "with --attention-backend torch"
    checks.check_in_groups("Transformer Engine", choice, layers, groups, remedy)
    return choice


def _timed(
    choice: Choice, layers: list[AttentionLayer], checks: JointChecks, *, keep: bool
) -> Choice:
    """Transformer Engine with its measured rates. Unless `keep`, it is ruled out if slower."""
    flops = {
        LayerKind.of(layer): checks.measure("Transformer Engine", choice, layer)
        for layer in filter(suits_transformer_engine, layers)
    }
    for kind, theirs in flops.items():
        ours = choice.kernels[kind]
        if not keep and ours.flops and ours.flops > theirs:
            raise UnusableError(
                f"{ours.kernel.name} reached {ours.flops / 1e12:.3g} TFLOP/s, and Transformer "
                f"Engine {theirs / 1e12:.3g}",
                expected=True,
            )
    return replace(choice, engine_flops=flops)
