"""Chooses the attention kernel and backend at start-up, the same on every rank.

A GPU kernel is checked in stages: it must load, then be right on one rank, then in each CP group.
Ranks compare outcomes after every stage, so none enters a ring with a peer that has given up.
"""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import torch

from scheduler_service import nccl
from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..groups import CpGroups, wait_seconds
from . import startup_check, te_backend
from .kernels import FUSED, cuda, kernel_for
from .layer import AttentionLayer
from .layout import Backend
from .startup_check import Outcome, Status
from .te_backend import TransformerEngine, suits_transformer_engine

BACKEND_NAMES = ("auto", "te", "torch")

_TE_KERNEL = "cudnn"
_DETAIL_LENGTH = 600

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """A `Backend`."""

    name: str
    reason: str
    kernel: str
    engine: TransformerEngine | None = None


class _UnusableError(Exception):
    """A kernel or Transformer Engine is ruled out, and all ranks know."""

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected  # nothing is broken: it is absent, or does not suit the job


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
        return _TE_KERNEL
    return next(iter(cuda.newer_kernels(device)), _built_in_kernel(device))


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
) -> Backend:
    """Choose a backend for a model's layers, and log why. Every rank of the world must call it.

    "torch" is our own attention, on the newest FlashAttention that passes its check. "te" is
    Transformer Engine, and an error unless it passes in every group. "auto" is Transformer Engine
    if it passes and every ring is flat. Every rank returns the same choice, or raises the same
    `InputError`.

    `dtype` is that of q, k and v after autocast. Describe each kind of layer in `layers`, or give
    the heads of a model that has only full attention. Head counts are this rank's. Ranks meet on
    `agreement`, or else on a gloo group that is made for the purpose.
    """
    with contextlib.ExitStack() as stack:
        if agreement is None:
            agreement = Agreement(wait_seconds(groups.timeout))
            stack.callback(agreement.close)
        selection = _Selection(groups, dtype, agreement)
        try:
            prepare_environment(name)
            if heads is not None or not layers:
                layers = [*layers, _full_layer(heads, kv_heads, head_dim, value_dim)]
            for layer in layers:
                kernel_for(groups.device, dtype, layer)
            own = Outcome(detail=f"{name!r} on {groups.device.type}")
        except InputError as error:
            own = Outcome(Status.FAILED, str(error))
        outcomes = selection.compare(own)
        if fault := _fault(outcomes):
            raise InputError(f"attention cannot run {fault}")
        if difference := _difference(outcomes):
            raise InputError(f"attention backends differ: {difference}; give all ranks the same")
        return selection.choose(name, list(dict.fromkeys(layers)))


def _full_layer(
    heads: int | None, kv_heads: int | None, head_dim: int | None, value_dim: int | None
) -> AttentionLayer:
    if heads is None or kv_heads is None or head_dim is None:
        raise InputError("no layer is described; give layers, or heads, kv_heads and head_dim")
    return AttentionLayer(heads, kv_heads, head_dim, value_dim)


@dataclass(frozen=True)
class _Selection:
    """Every method is collective. Pipeline stages may hold different kinds of layer."""

    groups: CpGroups
    dtype: torch.dtype
    agreement: Agreement

    def choose(self, name: str, layers: list[AttentionLayer]) -> Choice:
        if any(layer.is_local for layer in layers):
            self.groups.connect_all_pairs()
        fused = FUSED[self.groups.device.type]
        obstacles = self.agreement.gather([fused.obstacle(layer) for layer in layers])
        for obstacle in sorted({each for listed in obstacles for each in listed if each}):
            self.say(
                logging.WARNING,
                f"flash attention cannot run layers with {obstacle}; they use an unfused kernel, "
                "which is exact and needs little memory, but is several times slower",
            )

        level = logging.INFO
        choice = self.ours([layer for layer in layers if not fused.obstacle(layer)])
        try:
            if name != "torch":
                choice = self.transformer_engine(choice, layers, required=name == "te")
        except _UnusableError as error:
            if name == "te":
                raise InputError(
                    f"{error}. Install a working one on GPUs (the `te` extra), or use "
                    "--attention-backend torch"
                ) from None
            choice = replace(choice, reason=str(error))
            level = logging.INFO if error.expected else logging.WARNING
        self.say(level, f"attention backend: {choice.name} on {choice.kernel} ({choice.reason})")
        return choice

    def ours(self, layers: list[AttentionLayer]) -> Choice:
        """Our own attention, on the fastest kernel that every rank has and that passes."""
        choice = Choice("torch", "as requested", _built_in_kernel(self.groups.device))
        installed = self.agreement.gather(cuda.newer_kernels(self.groups.device))
        for kernel in sorted({kernel for listed in installed for kernel in listed}):
            title = f"FlashAttention {kernel[-1]}"
            try:
                own = Outcome(Status.ABSENT, "it is not installed, or does not suit the GPU")
                if kernel in installed[self.agreement.rank]:
                    cuda.activate(kernel)
                    own = Outcome()
            except Exception as error:  # a bad install raises ImportError, OSError and more
                own = Outcome.of(error)
            try:
                if fault := _fault(self.compare(own)):
                    raise _UnusableError(f"{title} cannot be loaded {fault}")
                self.check_in_groups(title, choice, layers, f"without {title} installed")
                return replace(choice, kernel=kernel)
            except _UnusableError as error:
                cuda.activate(cuda.BUILT_IN)
                self.say(logging.WARNING, f"{error}; going on without it")
        if isinstance(FUSED[self.groups.device.type], cuda.CudaKernel):
            remedy = "on other nodes, or with another release of torch"
            try:
                self.check_in_groups("FlashAttention 2", choice, layers, remedy)
            except _UnusableError as error:
                raise InputError(f"{error}. It has no fallback; start again {remedy}") from None
        return choice

    def transformer_engine(
        self, ours: Choice, layers: list[AttentionLayer], *, required: bool
    ) -> Choice:
        device = self.groups.device
        if device.type != te_backend.DEVICE_TYPE:
            reason = f"Transformer Engine needs CUDA, and the device is {device.type}"
            raise _UnusableError(reason, expected=True)
        if self.groups.two_level and not required:
            reason = "our two-level ring is faster across nodes than Transformer Engine's flat one"
            raise _UnusableError(reason, expected=True)
        layers = list(filter(suits_transformer_engine, layers))
        if not any(self.agreement.gather(len(layers))):
            return replace(ours, reason="Transformer Engine can run none of the layers")

        try:
            engine = TransformerEngine(device)
            batching = f"{te_backend.BATCHED_SENDS}={os.environ[te_backend.BATCHED_SENDS]}"
            own = Outcome(detail=f"{engine.version} with {batching}")
        except Exception as error:  # a bad install raises ImportError, OSError and more
            absent = isinstance(error, ModuleNotFoundError) and error.name == "transformer_engine"
            own = Outcome(Status.ABSENT, "it is not installed") if absent else Outcome.of(error)
        outcomes = self.compare(own)
        if all(outcome.status == Status.ABSENT for outcome in outcomes):
            raise _UnusableError("Transformer Engine is not installed", expected=True)
        if fault := _fault(outcomes):
            raise _UnusableError(f"Transformer Engine cannot be loaded {fault}")
        if difference := _difference(outcomes):
            raise _UnusableError(f"Transformer Engine differs between ranks: {difference}")

        reason = f"Transformer Engine {engine.version} passed its check"
        if self.groups.two_level:
            reason += "; groups that span nodes run our two-level ring, unless you give --ring flat"
        choice = Choice("te", reason, _TE_KERNEL, engine)
        self.check_in_groups("Transformer Engine", choice, layers, "with --attention-backend torch")
        return choice

    def check_in_groups(
        self, title: str, choice: Choice, layers: list[AttentionLayer], remedy: str
    ) -> None:
        deadline = min(startup_check.DEADLINE_SECONDS, self.agreement.timeout / 2)
        for group in self.groups:
            own = startup_check.check_backend(
                choice, group, self.groups.device, self.dtype, layers, deadline
            )
            outcomes = self.compare(own)
            if fault := _fault(outcomes):
                reason = f"{title} failed its check at CP size {group.size} {fault}"
                if all(outcome.status != Status.STUCK for outcome in outcomes):
                    raise _UnusableError(reason)
                for stuck in (group, group.inner) if own.status == Status.STUCK else ():
                    if stuck and stuck.process_group is not None:
                        stuck.process_group.abort()  # or the open transfers would block the exit
                raise InputError(
                    f"{reason}. It left transfers open, so the job cannot go on; start it again "
                    f"{remedy}"
                )

    def compare(self, own: Outcome) -> list[Outcome]:
        """Every rank's outcome, in rank order."""
        notes = self.agreement.gather(astuple(own))
        return [Outcome(status, detail[:_DETAIL_LENGTH].strip()) for status, detail in notes]

    def say(self, level: int, message: str) -> None:
        if self.agreement.rank == 0:
            _log.log(level, "%s", message)


def _built_in_kernel(device: torch.device) -> str:
    return cuda.BUILT_IN if device.type == "cuda" else "cpu"


def _fault(outcomes: list[Outcome]) -> str | None:
    faulty = [rank for rank, outcome in enumerate(outcomes) if outcome.status != Status.PASSED]
    if not faulty:
        return None
    # A stuck rank is usually waiting for one that failed.
    rank = min(faulty, key=lambda rank: outcomes[rank].status == Status.STUCK)
    others = f" and {len(faulty) - 1} more" if len(faulty) > 1 else ""
    return f"on rank {rank}{others}: {outcomes[rank].detail}"


def _difference(outcomes: list[Outcome]) -> str | None:
    for rank, outcome in enumerate(outcomes):
        if outcome != outcomes[0]:
            return f"rank 0 has {outcomes[0].detail}, and rank {rank} has {outcome.detail}"
    return None
