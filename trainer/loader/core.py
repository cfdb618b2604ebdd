"""What every loader shares: from a rank's slice of a plan to a step that all ranks agree on."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from scheduler_service.data import Row, Samples
from scheduler_service.job import Assignment, PlanSlice, Progress
from scheduler_service.planning import Recompute

from ..agreement import Agreement, RankError, describe_fault, most_common, raise_fault
from ..runtime import Runtime
from .borrowing import Conflicts
from .fields import Fields, require_same_fields
from .microbatch import PackedMicrobatch
from .packing import Packer
from .prefetch import Prefetcher
from .revisions import Adoption, Revision, Revisions
from .step import Step
from .visuals import StepVisuals

ReadSamples = Callable[[Samples], Sequence[Row]]
PlanOf = Callable[[int, Revision], tuple[PlanSlice, ReadSamples | None]]
"""Gives this rank's slice of an iteration under some cost constants, and how to read its samples.

For a skipped iteration the second value is None, and its step has a plan but no microbatches.
"""


@dataclass
class LoaderCore:
    """Packs each step's microbatches, and checks the step in one all-reduce over all ranks.

    That all-reduce runs on `agreement`. It sums the ranks' counts of targets, compares the plan's
    digest, and tells whether any rank failed. So a step reaches all ranks or none, and an error is
    raised on all ranks at the same iteration. With an `adoption`, rank 0 also announces new cost
    constants at that point. They apply from the next iteration, which no rank has packed yet.

    Attributes:
        pad_for_ddp: Append a zero-weight microbatch where DDP's gradient reduction could otherwise
            deadlock with a ring. See `_rounds`.
        report: Gets the timings of each step that was trained.
        share_prefixes: The plans may share prefixes, whether or not a given one does.
    """

    runtime: Runtime
    agreement: Agreement
    packer: Packer
    revisions: Revisions
    pad_for_ddp: bool = True
    adoption: Adoption | None = None
    report: Callable[[Progress], None] | None = None
    share_prefixes: bool = False
    _prefetcher: Prefetcher | None = None
    _unreported: deque[Step] = field(default_factory=deque)

    def step(self, iteration: int, plan_of: PlanOf) -> Step:
        """Fetches, reads and packs one iteration. All ranks of the world must call it."""
        revision, plan, error = self.revisions.since(iteration)[0], None, None
        microbatches: list[PackedMicrobatch] = []
        counts = [0] * (self.packer.mtp_depths + 2)
        try:
            self._note(f"waiting for the plan of iteration {iteration}")
            plan, read = plan_of(iteration, revision)
            self._note(f"reading the rows of iteration {iteration}; check the data's disk")
            if read is not None:
                microbatches, counts = self._pack(plan, read)
        except Exception as caught:
            error = caught

        self._note(
            f"ready for iteration {iteration}, but another is not; "
            "`dyncp stats` names the rank that is behind"
        )
        digest = plan.digest if plan else ""
        costs = self.adoption.outgoing(self.revisions.latest.cost) if self.adoption else {}
        fields = [mb._fields.kinds() for mb in microbatches if mb.samples is not None]
        conflicts = [astuple(mb._conflicts) for mb in microbatches if mb._conflicts != Conflicts()]
        visuals = [mb.visuals.note(mb.round) for mb in microbatches if mb.visuals]
        has_news = error is not None or any(fields) or any((costs, conflicts, visuals))
        (news, *totals), same = self.agreement.all_reduce_counts([has_news, *counts], digest)
        if news or not same:
            own = {"fault": describe_fault(error), "digest": digest, "costs": costs}
            contents = {"fields": fields, "conflicts": conflicts, "visuals": visuals}
            notes = self.agreement.gather(own | contents)
            raise_fault([each["fault"] for each in notes], error)
            self._settle(iteration, notes, microbatches)
        assert plan is not None  # or a fault was raised

        ranks = self.packer.topology.ranks
        copies = self.agreement.size // ranks  # tensor and pipeline peers count the same targets
        squared_tokens, *targets = (total // copies for total in totals)
        step = Step(plan, microbatches, targets, ranks, squared_tokens)
        step.cost_revision, step.cost_window = revision.number, revision.cost.window
        return step

    def steps(
        self,
        iterations: range,
        plan_of: PlanOf,
        depth: int,
        at_end: Callable[[], None] = lambda: None,
    ) -> Generator[Step, None, None]:
        """Yields steps that a thread prefetches `depth` ahead.

        No other thread may use `agreement` while that one runs.

        `plan_of` must call `require_wanted`. The thread calls `at_end`, however it ends.
        """

        def ahead() -> Generator[Step, None, None]:
            if self.packer.device.type == "cuda":
                torch.cuda.set_device(self.packer.device)
            try:
                for iteration in iterations:
                    # Another rank may pause for any time, as in a validation, so this thread waits
                    # without a deadline. The timeout applies where the training thread gets a step.
                    with self.agreement.without_deadline():
                        step = self.step(iteration, plan_of)
                    yield step
            finally:
                at_end()

        self.require_idle()
        self._prefetcher = prefetcher = Prefetcher(ahead(), depth)
        prefetcher.start()
        try:
            for _ in iterations:
                yield prefetcher.get(self.agreement.timeout)
        finally:
            prefetcher.stop()

    def require_wanted(self, iteration: int) -> None:
        """Raises if the loop over `steps` has ended, which ends the threads of all ranks."""
        if self._prefetcher is not None and self._prefetcher.stopped:
            raise RankError(f"the loop ended before iteration {iteration}")

    def wait(self, seconds: float) -> bool:
        """Whether the next of `steps` can be taken at once, after waiting up to `seconds`."""
        ahead = self._prefetcher
        return ahead is None or ahead.stopped or ahead.wait(seconds, self.agreement.timeout)

    def stop_prefetching(self, patience: float) -> bool:
        """Stops the prefetch thread, and returns whether it ended within `patience` seconds.

        The other ranks' threads learn of it in their next all-reduce, and end too.
        """
        if self._prefetcher is None:
            return True
        self._prefetcher.stop()
        return self._prefetcher.join(patience)

    def require_idle(self) -> None:
        if not self.stop_prefetching(self.agreement.timeout):
            raise RankError("another rank is still in the previous loop over this loader")

    def finish(self, step: Step | None = None) -> None:
        """Stop a step's clock, and report each step whose work the device has finished."""
        if step is not None:
            step.finish()
            self._unreported.append(step)
        topology = self.packer.topology
        reduces = self.pad_for_ddp and topology.sync == "free" and topology.ranks > 1
        while self._unreported and (progress := self._unreported[0].progress(reduces)):
            if self.report is not None:
                self.report(progress)
            if self.adoption is not None:
                self.adoption.record(progress)
            self._unreported.popleft()

    def _note(self, activity: str) -> None:
        if self._prefetcher is not None:
            self._prefetcher.activity = activity

    def _pack(self, plan: PlanSlice, read: ReadSamples) -> tuple[list[PackedMicrobatch], list[int]]:
        """Returns this rank's microbatches, and the counts to sum over ranks.

        The counts are the sum of squared sample lengths, the number of targets, and that number for
        each depth of multi-token prediction.

        Only the first rank of a group counts its pack, so the counts add up over the ranks.
        """
        packer = replace(self.packer, backend=self.runtime.backend)
        microbatches, counts = [], [0] * (packer.mtp_depths + 2)
        rounds = _rounds(plan, packer.topology.sync, self.pad_for_ddp)
        last = max(rounds)
        for number, planned in rounds.items():
            rows = read(planned.samples) if planned else []
            group = self.runtime.groups[planned.cp_size if planned else 1]
            owns = planned is not None and group.index == 0
            microbatches.append(
                replace(
                    packer.pack(rows, group, planned.prefixes if planned else None),
                    samples=planned.samples if planned else None,
                    owned_samples=tuple(planned.samples.rows.tolist()) if planned and owns else (),
                    round=number,
                    is_last=number == last,
                    may_overlap=number == last and (planned is None or planned.last_for_group),
                    recompute=planned.recompute if planned else _idle_recompute(plan, number),
                    _may_share_prefixes=self.share_prefixes,
                )
            )
            if owns and planned and planned.prefixes:
                packed = microbatches[-1]
                packed._conflicts = Conflicts.of(rows, packed._fields, planned.prefixes)
            for row in rows if owns else ():
                counts[0] += len(row.tokens) ** 2
                for ahead in range(1, len(counts)):
                    counts[ahead] += _count_targets(row, ahead)
        return microbatches, counts

    def _settle(
        self, iteration: int, notes: list[dict[str, Any]], microbatches: list[PackedMicrobatch]
    ) -> None:
        """Acts on the notes gathered from all ranks: digests, what packs hold, and new costs."""
        digests = [note["digest"] for note in notes]
        usual = most_common(digests)
        for rank, digest in enumerate(digests):
            if digest != digests[usual]:
                raise RankError(
                    f"ranks {rank} and {usual} hold different plans for iteration {iteration}; "
                    "run one version of dyncp, on the same data, on every replica and rank"
                )
        if kinds := [kinds for note in notes for kinds in note["fields"]]:
            require_same_fields(kinds)
            for microbatch in microbatches:
                if microbatch.samples is None:  # it has no row to learn the fields from
                    microbatch._fields = Fields.blank(kinds[0])
        conflicts = Conflicts.joined([Conflicts(*each) for n in notes for each in n["conflicts"]])
        held, sync = [each for n in notes for each in n["visuals"]], self.packer.topology.sync
        visuals = StepVisuals.of(held)
        for mb in microbatches:
            mb._conflicts = conflicts
            mb._step_visuals = visuals.in_round(held, sync, mb.round, mb.is_last)
        if self.adoption and (cost := self.adoption.receive([note["costs"] for note in notes])):
            self.revisions.add(iteration + 1, cost)


def _count_targets(row: Row, ahead: int) -> int:
    if row.loss_mask is None:
        return len(row.tokens[ahead:])
    return int(np.count_nonzero(row.loss_mask[ahead:]))


def _idle_recompute(plan: PlanSlice, number: int) -> Recompute | None:
    if number < len(plan.idle_recompute):
        return plan.idle_recompute[number]
    return min(plan.idle_recompute, default=None)  # in the extra round that `_rounds` may add


def _rounds(plan: PlanSlice, sync: str, pad_for_ddp: bool) -> dict[int, Assignment | None]:
    """What this rank runs in each round that it takes part in; None is zero weight."""
    planned: dict[int, Assignment | None] = {mb.round: mb for mb in plan.microbatches}
    if sync != "free":
        return {number: planned.get(number) for number in range(plan.rounds)}
    # DDP reduces during a rank's last backward. If a ring peer has work left, the two would issue
    # ring and reduction in different orders, which can deadlock NCCL. A zero-weight microbatch
    # moves the reduction out of the ring, in time that this rank would spend waiting anyway.
    if not planned or (pad_for_ddp and not plan.microbatches[-1].last_for_group):
        planned[plan.rounds] = None
    return planned
