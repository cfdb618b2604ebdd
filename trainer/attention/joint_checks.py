"""Runs attention's start-up checks on all ranks, so that all of them reach the same verdict.

Ranks compare outcomes after every stage, so none enters a ring with a peer that has given up.
"""

import logging
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import partial

import torch

from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..groups import CpGroup, CpGroups
from . import startup_check, timing
from .layer import AttentionLayer
from .layout import Backend
from .startup_check import Check, Outcome, Status

_DETAIL_LENGTH = 600

_log = logging.getLogger(__name__)


class UnusableError(Exception):
    """Raised on every rank when a kernel, or Transformer Engine, is ruled out."""

    def __init__(self, reason: str, *, expected: bool = False) -> None:
        super().__init__(reason)
        self.expected = expected  # nothing is broken: it is absent, or does not suit the job


@dataclass(frozen=True)
class JointChecks:
    """Every method is collective over the world. `title` names what is checked, for messages."""

    groups: CpGroups
    dtype: torch.dtype
    agreement: Agreement

    def compare(self, own: Outcome) -> list[Outcome]:
        """Every rank's outcome, in rank order."""
        notes = self.agreement.gather(astuple(own))
        return [Outcome(status, detail[:_DETAIL_LENGTH].strip()) for status, detail in notes]

    def check_alone(self, title: str, check: Check) -> None:
        """Runs a check that involves no other rank, and so needs no deadline."""
        if fault := fault_in(self.compare(startup_check.run(check, self.groups.device))):
            raise UnusableError(f"{title} failed its check {fault}")

    def check_in_groups(
        self,
        title: str,
        backend: Backend,
        layers: Sequence[AttentionLayer],
        groups: Iterable[CpGroup],
        remedy: str,
    ) -> None:
        """Compares the backend with dense attention in each of `groups`.

        `remedy` is the advice to give if a failure leaves transfers open, which ends the job.
        """
        device = self.groups.device
        deadline = min(startup_check.DEADLINE_SECONDS, self.agreement.timeout / 2)
        for group in groups:
            compare = partial(startup_check.compare_with_dense, backend, group, device, self.dtype)
            own = startup_check.run(
                partial(map, compare, layers), device, deadline if group.size > 1 else None
            )
            outcomes = self.compare(own)
            if fault := fault_in(outcomes):
                reason = f"{title} failed its check at CP size {group.size} {fault}"
                if all(outcome.status != Status.STUCK for outcome in outcomes):
                    raise UnusableError(reason)
                for stuck in (group, group.inner) if own.status == Status.STUCK else ():
                    if stuck and stuck.process_group is not None:
                        stuck.process_group.abort()  # or the open transfers would block the exit
                raise InputError(
                    f"{reason}. It left transfers open, so the job cannot go on; start it again "
                    f"{remedy}"
                )

    def measure(self, title: str, backend: Backend, layer: AttentionLayer) -> float:
        """The FLOP/s of attention on the median rank.

        It is rounded to two digits. The measurement is no more precise, and repeated launches then
        usually get the same rate, and so the same plans.
        """
        rates, where = [], (self.groups[1], self.groups.device, self.dtype)

        def check() -> tuple[()]:
            rates.append(timing.measure_flops(backend, *where, layer))
            return ()

        self.check_alone(title, check)
        return float(f"{statistics.median_low(self.agreement.gather(rates[0])):.2g}")

    def say(self, level: int, message: str) -> None:
        if self.agreement.rank == 0:
            _log.log(level, "%s", message)


def fault_in(outcomes: list[Outcome]) -> str | None:
    faulty = [rank for rank, outcome in enumerate(outcomes) if outcome.status != Status.PASSED]
    if not faulty:
        return None
    # A stuck rank is usually waiting for one that failed.
    rank = min(faulty, key=lambda rank: outcomes[rank].status == Status.STUCK)
    others = f" and {len(faulty) - 1} more" if len(faulty) > 1 else ""
    return f"on rank {rank}{others}: {outcomes[rank].detail}"


def difference_in(outcomes: list[Outcome]) -> str | None:
    for rank, outcome in enumerate(outcomes):
        if outcome != outcomes[0]:
            return f"rank 0 has {outcomes[0].detail}, and rank {rank} has {outcome.detail}"
    return None
