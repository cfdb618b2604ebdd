"""Finds ranks that are persistently slower than their work predicts."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from statistics import median, median_low

import numpy as np

from scheduler_service.calibration.observations import Report, shape_of, shape_seconds
from scheduler_service.planning import CostModel, Topology

_WINDOW = 12  # iterations
_LEAST_EVIDENCE = 8
_SLOW = 1.1  # times the typical rank
_PERSISTENT = 0.9  # the share of iterations in which it must be that slow


class Stragglers:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._paces: dict[int, deque[float]] = {}

    def add(self, reports: Iterable[Report], cost: CostModel) -> None:
        """Compare the ranks of one iteration, each by its own compute over the predicted."""
        if self._topology.sync == "lockstep":  # there, every rank's time holds the slowest's
            return
        work = cost.without_transfers()
        # Stages differ, so each DP × CP rank's nth process is compared with the others' nth.
        copies: Counter[int] = Counter()
        alike: dict[int, dict[int, float]] = defaultdict(dict)
        for report in sorted(reports, key=lambda report: report.world_rank):
            copies[report.rank] += 1
            # A ring that reports no wait at all has not measured it, and its time includes it.
            # And the members of a ring with images do unequal work.
            clean = [
                t for t in report.timings if t.cp_size == 1 or (t.wait_seconds and not t.patches)
            ]
            predicted = np.sum(shape_seconds([shape_of(t, self._topology) for t in clean], work))
            if predicted > 0:
                pace = sum(timing.seconds for timing in clean) / float(predicted)
                alike[copies[report.rank]][report.world_rank] = pace
        for paces in alike.values():
            typical = median_low(paces.values())  # of two ranks, the faster sets the standard
            if len(paces) > 1 and typical > 0:
                for rank, pace in paces.items():
                    self._paces.setdefault(rank, deque(maxlen=_WINDOW)).append(pace / typical)

    def named(self) -> dict[int, float]:
        """By world rank, how many times a typical rank's time it takes for the same work."""
        return {
            rank: median(paces)
            for rank, paces in sorted(self._paces.items())
            if len(paces) >= _LEAST_EVIDENCE
            and sum(pace > _SLOW for pace in paces) >= _PERSISTENT * len(paces)
        }
