"""Which cost constants a job plans with at each iteration."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from scheduler_service.planning import CostModel


@dataclass(frozen=True)
class Revision:
    number: int
    first_iteration: int
    cost: CostModel

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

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

    def since(self, iteration: int) -> list[Revision]:
        """The revision in force at `iteration`, then those that follow it."""
        revisions = self._all
        begun = sum(revision.first_iteration <= iteration for revision in revisions)
        return list(revisions[max(begun - 1, 0) :])
