"""Chooses the attention backend at start-up, the same one on every rank.

Transformer Engine is tried in stages: import, then alone, then in each group. Ranks compare
outcomes after every stage, so none enters a ring with a peer that has already given up.
"""

import contextlib
import logging
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from scheduler_service.errors import InputError

from ..groups import COLLECTIVE_TIMEOUT, CpGroups
from . import te_backend
from .backend import Backend
from .dispatch import HeadShape
from .ring import RingBackend, kernel_for
from .trial import Outcome, Status, run_trial

BACKEND_NAMES = ("auto", "te", "torch")

_DETAIL_BYTES = 600

_log = logging.getLogger(__name__)


class _UnusableError(Exception):
    """Transformer Engine is ruled out, and all ranks know."""

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected  # nothing is broken: it is absent, or there is no GPU


def prepare_environment(name: str) -> None:
    """Set what a backend reads from the environment. Call it before making process groups."""
    if name not in BACKEND_NAMES:
        raise InputError(f"no attention backend {name!r}; choose from {', '.join(BACKEND_NAMES)}")
    if name != "torch":
        # Otherwise NCCL opens one more communicator for each pair of neighbours.
        os.environ.setdefault(te_backend.BATCHED_SENDS, "1")


def select_backend(
    name: str,
    groups: CpGroups,
    *,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int | None = None,
) -> Backend:
    """Choose a backend for such heads, and log why. Every rank of the world must call it.

    "torch" is our ring. "te" is Transformer Engine, and an error unless it matches our ring in
    every group. "auto" is Transformer Engine if it does, and otherwise our ring. Every rank
    returns the same choice, or raises the same `InputError`.

    `dtype` is that of q, k and v after autocast, and the head counts are this rank's.
    """
    level = logging.INFO
    with _meeting() as meeting:
        try:
            prepare_environment(name)
            value_dim = head_dim if value_dim is None else value_dim
            shape = HeadShape(heads, kv_heads, head_dim, value_dim)
            kernel_for(groups.device, dtype, head_dim, value_dim)
            own = Outcome(detail=f"{name!r} on {groups.device.type}")
        except InputError as error:
            own = Outcome(Status.FAILED, str(error))
        outcomes = _exchange(own, meeting)
        if fault := _fault(outcomes):
            raise InputError(f"attention cannot run {fault}")
        if difference := _difference(outcomes):
            raise InputError(f"attention backends differ: {difference}; give all ranks the same")

        backend: Backend = RingBackend("as requested")
        try:
            if name != "torch":
                backend = _transformer_engine(groups, dtype, shape, meeting)
        except _UnusableError as error:
            if name == "te":
                raise InputError(
                    f"{error}. Install a working one on GPUs (the `te` extra), or use "
                    "--attention-backend torch"
                ) from None
            backend = RingBackend(str(error))
            level = logging.INFO if error.expected else logging.WARNING
    if not dist.is_initialized() or dist.get_rank() == 0:
        _log.log(level, "attention backend: %s (%s)", backend.name, backend.reason)
    return backend


def _transformer_engine(
    groups: CpGroups, dtype: torch.dtype, shape: HeadShape, meeting: dist.ProcessGroup | None
) -> Backend:
    if groups.device.type != te_backend.DEVICE_TYPE:
        reason = f"Transformer Engine needs CUDA, and the device is {groups.device.type}"
        raise _UnusableError(reason, expected=True)

    try:
        backend = te_backend.TeBackend(groups.device)
        batching = f"{te_backend.BATCHED_SENDS}={os.environ[te_backend.BATCHED_SENDS]}"
        own = Outcome(detail=f"{backend.version} with {batching}")
    except Exception as error:  # a bad install raises ImportError, RuntimeError, OSError and more
        absent = isinstance(error, ModuleNotFoundError) and error.name == "transformer_engine"
        own = Outcome(Status.ABSENT, "it is not installed") if absent else Outcome.of(error)
    outcomes = _exchange(own, meeting)
    if all(outcome.status == Status.ABSENT for outcome in outcomes):
        raise _UnusableError("Transformer Engine is not installed", expected=True)
    if fault := _fault(outcomes):
        raise _UnusableError(f"Transformer Engine cannot be loaded {fault}")
    if difference := _difference(outcomes):
        raise _UnusableError(f"Transformer Engine differs between ranks: {difference}")

    for group in groups:
        own = run_trial(backend, group, groups.device, dtype, shape)
        outcomes = _exchange(own, meeting)
        if fault := _fault(outcomes):
            reason = f"Transformer Engine failed its check at CP size {group.size} {fault}"
            if all(outcome.status != Status.STUCK for outcome in outcomes):
                raise _UnusableError(reason)
            if own.status == Status.STUCK and group.process_group is not None:
                group.process_group.abort()  # or the open transfers would block the exit
            raise InputError(
                f"{reason}. It left transfers open, so the job cannot go on; start it again with "
                "--attention-backend torch"
            )
    return backend


@contextlib.contextmanager
def _meeting() -> Iterator[dist.ProcessGroup | None]:
    """A gloo group of the whole world, which still works when a device or a ring is blocked."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield None
        return
    group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def _exchange(own: Outcome, meeting: dist.ProcessGroup | None) -> list[Outcome]:
    """Every rank's outcome, in rank order."""
    if meeting is None:
        return [own]
    text = f"{own.status} {own.detail}".encode(errors="replace")
    sent = torch.frombuffer(bytearray(text[:_DETAIL_BYTES].ljust(_DETAIL_BYTES)), dtype=torch.uint8)
    received = [torch.empty_like(sent) for _ in range(meeting.size())]
    dist.all_gather(received, sent, meeting)
    fields = (t.numpy().tobytes().decode(errors="ignore").split(" ", 1) for t in received)
    return [Outcome(status, detail.strip()) for status, detail in fields]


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
