"""Which cost constants a job plans with at each iteration, and how its ranks adopt new ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from scheduler_service.calibration import Calibrator
from scheduler_service.job import Job, Member, MicrobatchTiming, Progress
from scheduler_service.planning import CostModel, Topology


@dataclass(frozen=True)
class Revision:
    number: int
    first_iteration: int
    cost: CostModel

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Revision:
        return cls(fields["number"], fields["first_iteration"], CostModel(**fields["cost"]))


class Revisions:
    """A job's revisions, oldest first. Every rank holds the same ones.

    The list is replaced and never changed, so one thread may add while another reads.
    """

    def __init__(self, first: Revision, *later: Revision) -> None:
        self._all = (first, *later)

    @property
    def latest(self) -> Revision:
        return self._all[-1]

    def add(self, first_iteration: int, cost: CostModel) -> None:
        earlier = [r for r in self._all if r.first_iteration < first_iteration]
        self._all = (*earlier, Revision(self.latest.number + 1, first_iteration, cost))

    def following(self, number: int, cost: CostModel) -> Revisions:
        """These revisions, renumbered if one of them has this `number` but another `cost`.

        A resumed job has already opened with `number` and `cost`, and the service allows one cost
        for each number. The saved cost differs if this launch measured another rate for its kernel.
        """
        if all(each.cost == cost for each in self._all if each.number == number):
            return self
        return Revisions(*(replace(each, number=each.number + 1) for each in self._all))

    def since(self, iteration: int) -> list[Revision]:
        """The revision in force at `iteration`, then those that follow it."""
        revisions = self._all
        begun = sum(revision.first_iteration <= iteration for revision in revisions)
        return list(revisions[max(begun - 1, 0) :])


class Adoption:
    """Spreads newly fitted cost constants to all ranks.

    Only rank 0 proposes them, so ranks agree even if they talk to different replicas.

    If there is no `job` on a service to do the fitting, ranks send their timings along with each
    step's exchange in `LoaderCore`, and rank 0 fits them.
    """

    def __init__(self, topology: Topology, member: Member, job: Job | None = None) -> None:
        self._topology, self._member, self._job = topology, member, job
        self._unshared: deque[Progress] = deque()
        self._calibrator: Calibrator | None = None

    def record(self, progress: Progress) -> None:
        """Queues a step's timings for the next exchange. The training thread calls this."""
        if self._job is None:
            self._unshared.append(replace(progress, summary=None, status=None))

    def outgoing(self, latest: CostModel) -> dict[str, Any]:
        """What this rank has to send to the others, as JSON; empty if it has none."""
        note: dict[str, Any] = {}
        if reports := [asdict(self._unshared.popleft()) for _ in range(len(self._unshared))]:
            note |= {"reports": reports, "rank": self._member.rank}
        if self._member.world_rank == 0:
            if self._calibrator is None:  # only now, so that it starts from a profile's constants
                self._calibrator = Calibrator(self._topology, latest, self._member.world_size)
            fitted = self._job.fitted_cost() if self._job else self._calibrator.proposal
            if fitted is not None and fitted != latest:
                note["cost"] = asdict(fitted)
        return note

    def receive(self, notes: Sequence[dict[str, Any]]) -> CostModel | None:
        """Takes every rank's note, and returns the constants to adopt, if any."""
        if self._calibrator is not None:
            _feed(self._calibrator, notes)
        return CostModel(**notes[0]["cost"]) if "cost" in notes[0] else None


def _feed(calibrator: Calibrator, notes: Sequence[dict[str, Any]]) -> None:
    for world_rank, note in enumerate(notes):
        for fields in note.get("reports", ()):
            timings = tuple(map(MicrobatchTiming.from_json, fields["microbatches"]))
            progress = Progress(**(fields | {"microbatches": timings}))
            if reports := calibrator.collect(world_rank, note["rank"], progress):
                calibrator.learn(reports)
