"""Chooses the kernel for each kind of layer: the fastest that passes its check on every rank.

Each candidate is compared with dense attention on one rank, and timed. The fastest then compiles
every variant that a pack may need, and is compared again in every CP group. If it fails there, the
next fastest is checked in the same way.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from scheduler_service.errors import InputError

from . import kernel_check, kernels
from .accumulate import PLAIN, Accumulator
from .joint_checks import JointChecks, UnusableError, fault_in
from .kernels.base import FusedKernel, Kernel
from .kernels.chosen import ChosenKernel, ChosenKernels, LayerKind
from .layer import AttentionLayer
from .layout import Choice
from .startup_check import Outcome

_OPTION = "--attention-kernel (attention_kernel, in Python)"
_INSTALL = {
    "fa4": "install FlashAttention 4 with pip install 'dyncp[gpu]'",
    "fa3": f"take FlashAttention 3 from the Hugging Face hub, by giving {_OPTION} fa3-hub",
    "fa3-hub": "see that the `kernels` package is installed, and that the hub can be reached",
}


class KernelSelection:
    """Every method is collective, and every rank gives the same layers.

    With `forced`, that kernel is the only candidate, and its failure is an error.
    """

    def __init__(self, checks: JointChecks, forced: str | None) -> None:
        self._checks, self._forced, self._device = checks, forced, checks.groups.device
        self._rings = [group for group in checks.groups if group.size > 1]
        self._failed: set[Kernel] = set()  # loaded, and then failed a check

    def choose(self, layers: Sequence[AttentionLayer], earlier: ChosenKernels) -> ChosenKernels:
        """The kinds that are in `earlier` keep their kernels, and are not checked again."""
        chosen = dict(earlier)
        for layer in layers:
            if LayerKind.of(layer) not in chosen:
                chosen[LayerKind.of(layer)] = self._choose_for(layer)
        new = (layer for layer in layers if LayerKind.of(layer) not in earlier)
        unfused = (each for each in new if chosen[LayerKind.of(each)].kernel is kernels.UNFUSED)
        for obstacle in sorted({self._built_in.obstacle(layer) or "" for layer in unfused}):
            self._checks.say(
                logging.WARNING,
                f"no flash attention kernel here can run layers with {obstacle}; they use an "
                "unfused kernel, which is exact and needs little memory, but is several times "
                "slower",
            )
        return chosen

    def advise(self) -> None:
        """Say what to install, if the GPU has a faster kernel than any that works here."""
        suitable = kernels.suitable(self._device)
        if suitable and not self._forced and {*self._candidates} <= {self._built_in, *self._failed}:
            ways = ", or ".join(way for name, way in _INSTALL.items() if name in suitable)
            self._checks.say(
                logging.WARNING,
                f"this GPU has much faster attention kernels than PyTorch's own; {ways}",
            )

    @property
    def _built_in(self) -> FusedKernel:
        return kernels.FUSED[self._device.type]

    @cached_property
    def _candidates(self) -> list[FusedKernel]:
        """The kernels that every rank can load."""
        own = [self._forced] if self._forced else kernels.installed(self._device)
        on_any_rank = self._checks.agreement.gather(own)
        loaded = []
        for name in dict.fromkeys(name for names in on_any_rank for name in names):
            try:
                kernel, outcome = kernels.load(name, self._device), Outcome()
            except Exception as error:  # a bad install raises ImportError, OSError and more
                outcome = Outcome.of(error)
            if not (fault := fault_in(self._checks.compare(outcome))):
                loaded.append(kernel)
                continue
            reason = f"{_title(name)} cannot be loaded {fault}"
            if self._forced and name.removesuffix("-hub") in kernels.suitable(self._device):
                raise InputError(f"{reason}; {_INSTALL[name]}, or drop {_OPTION}")
            self._reject(reason)
        return loaded

    def _choose_for(self, layer: AttentionLayer) -> ChosenKernel:
        able = [kernel for kernel in self._candidates if not kernel.obstacle(layer)]
        if not kernels.is_gpu(self._device):
            return ChosenKernel(able[0] if able else kernels.UNFUSED)

        accumulator, kind = self._accumulator(layer), LayerKind.of(layer)
        timed = []
        for kernel in able:
            try:
                timed.append(self._timed(kernel, accumulator, layer))
            except UnusableError as error:
                self._failed.add(kernel)
                self._reject(str(error), is_last=kernel is able[-1] and not timed, layer=layer)
        timed.sort(key=lambda each: -(each.flops or 0))
        for each in timed:
            try:
                self._check_for_rings(each, layer)
            except UnusableError as error:
                self._failed.add(each.kernel)
                self._reject(str(error), is_last=each is timed[-1], layer=layer)
                continue
            rates = ", ".join(f"{c.kernel.name} {(c.flops or 0) / 1e12:.3g}" for c in timed)
            self._checks.say(logging.INFO, f"{kind} run on {each.kernel.name} (TFLOP/s: {rates})")
            return each
        try:
            return self._timed(kernels.UNFUSED, accumulator, layer)
        except UnusableError as error:
            raise InputError(f"{error}. It has no fallback") from None

    def _timed(
        self, kernel: Kernel, accumulator: Accumulator, layer: AttentionLayer
    ) -> ChosenKernel:
        chosen, title = ChosenKernel(kernel, accumulator), _title(kernel.name)
        backend = _backend_of(chosen, layer)
        self._checks.check_in_groups(title, backend, [layer], [self._checks.groups[1]], "")
        return replace(chosen, flops=self._checks.measure(title, backend, layer))

    def _check_for_rings(self, chosen: ChosenKernel, layer: AttentionLayer) -> None:
        kernel, checks, title = chosen.kernel, self._checks, _title(chosen.kernel.name)
        if kernel.document_counts:  # it compiles now, so that no rank waits for that in a ring
            given = kernel, self._device, checks.dtype, layer
            checks.check_alone(title, partial(kernel_check.compare_on_blocks, *given))
        remedy = f"with another {_OPTION}, or on other nodes"
        checks.check_in_groups(title, _backend_of(chosen, layer), [layer], self._rings, remedy)

    def _accumulator(self, layer: AttentionLayer) -> Accumulator:
        if not self._rings or self._device.type != kernel_check.TRITON_DEVICE_TYPE:
            return PLAIN
        check = partial(kernel_check.compare_accumulators, self._device, self._checks.dtype, layer)
        try:
            self._checks.check_alone("the ring's Triton kernel", check)
        except UnusableError as error:
            message = f"{error}; the ring adds up its blocks in PyTorch, which is a little slower"
            self._checks.say(logging.WARNING, message)
            return PLAIN
        return kernel_check.fused_accumulator()

    def _reject(
        self, reason: str, *, is_last: bool = False, layer: AttentionLayer | None = None
    ) -> None:
        """Warns that a candidate is dropped, or raises if the job cannot go on without it.

        The slow unfused kernel is a fallback only for layers that PyTorch's own kernel does not
        support. If all fused kernels fail on any other layer, the installation is broken.
        """
        if self._forced:
            raise InputError(f"{reason}; choose another {_OPTION}, or drop it")
        if is_last and layer and not self._built_in.obstacle(layer):
            raise InputError(
                f"{reason}. No other kernel is left; start again on other nodes, or with another "
                "release of torch"
            )
        self._checks.say(logging.WARNING, f"{reason}; going on without it")


def _backend_of(chosen: ChosenKernel, layer: AttentionLayer) -> Choice:
    return Choice("torch", "a candidate", chosen.kernel.name, None, {LayerKind.of(layer): chosen})


def _title(name: str) -> str:
    return f"FlashAttention {name[2]}" if name.startswith("fa") else f"the {name} kernel"
