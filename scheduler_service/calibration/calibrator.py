"""Follows one job's reports, and decides when a fit is worth adopting."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from scheduler_service.calibration.fit import CostFit, disagreement, fit_cost, fitted_rates
from scheduler_service.calibration.observations import Observation, Report, observe
from scheduler_service.calibration.stragglers import Stragglers
from scheduler_service.job import Progress
from scheduler_service.planning import CostModel, Topology

_WARM_UP = 2  # iterations, which also pay for allocation and kernel tuning
_WINDOW = 64  # iterations
_KEPT_PER_ITERATION = 128  # observations of rings, and as many others
_LEAST_OBSERVATIONS = 12
_MOST_PENDING = 16  # iterations that some rank has yet to report
_WORTH_ADOPTING = 0.02  # a revision discards the plans made ahead, so small changes wait
_LONGEST_GAP = 32  # iterations between fits


class Calibrator:
    """`collect` is cheap. `learn` is not, and may run in another thread, one call at a time.

    Attributes:
        fit: The latest fit, if there is enough evidence.
        proposal: The latest fit that differed enough from the constants before it.
        slow_ranks: See `Stragglers.named`.
    """

    def __init__(self, topology: Topology, cost: CostModel, world_size: int) -> None:
        self.fit: CostFit | None = None
        self.proposal: CostModel | None = None
        self.slow_ranks: dict[int, float] = {}
        self._topology, self._prior, self._world_size = topology, cost, world_size
        self._pending: dict[int, dict[int, Report]] = {}
        self._recent: deque[list[Observation]] = deque(maxlen=_WINDOW)
        self._stragglers = Stragglers(topology)
        self._iterations = self._next_fit = 0

    def collect(self, world_rank: int, rank: int, progress: Progress) -> list[Report] | None:
        """An iteration's reports, once they are all in or the missing ones are overdue."""
        reports = self._pending.setdefault(progress.iteration, {})
        reports[world_rank] = Report(world_rank, rank, progress.microbatches)
        if len(reports) >= self._world_size:
            return list(self._pending.pop(progress.iteration).values())
        if len(self._pending) > _MOST_PENDING:  # some ranks may be reporting to another replica
            return list(self._pending.pop(min(self._pending)).values())
        return None

    def learn(self, reports: Sequence[Report]) -> None:
        self._iterations += 1
        if self._iterations <= _WARM_UP:
            return
        observations = observe(reports, self._topology)
        # Rings are thinned apart from the rest, since they are few and tell the most.
        rings = [each for each in observations if _is_telling(each)]
        others = [each for each in observations if not _is_telling(each)]
        self._recent.append(_thinned(rings) + _thinned(others))
        if self._iterations >= self._next_fit:
            self._refit()
        if self.fit is not None:
            self._stragglers.add(reports, self.fit.cost)
            self.slow_ranks = self._stragglers.named()

    def _refit(self) -> None:
        observations = [each for iteration in self._recent for each in iteration]
        if len(observations) < _LEAST_OBSERVATIONS:
            return
        self._next_fit = self._iterations + min(1 + self._iterations // 16, _LONGEST_GAP)
        current = self.proposal or self._prior
        self.fit = fit_cost(observations, current, fitted_rates(self._prior))
        if disagreement(observations, self.fit.cost, current) > _WORTH_ADOPTING:
            self.proposal = self.fit.cost


def _is_telling(observation: Observation) -> bool:
    return len(observation.shapes) > 1 or observation.shapes[0].cp_size > 1


def _thinned(observations: list[Observation]) -> list[Observation]:
    kept = min(len(observations), _KEPT_PER_ITERATION)
    return [observations[index * len(observations) // kept] for index in range(kept)]
