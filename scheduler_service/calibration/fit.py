"""Non-negative, outlier-proof regression of the six cost constants.

A duration is the largest of several linear functions of the constants. So the fit alternates:
find which function rules each duration, then solve the linear problem that results. Errors are
relative, and large ones lose their weight. A weak pull towards the prior settles whatever the
data leaves open, such as the speed of a link whose transfers were always hidden.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from scheduler_service.calibration.observations import Observation
from scheduler_service.planning import CostModel

Floats = NDArray[np.float64]

_PASSES = 10
_PULL = 0.001  # the prior's weight, in observations: too little to outvote even a doubted one
_OUTLIER_WIDTHS = 4.685  # Tukey's: a residual of this many deviations has no weight left
_LEAST_DEVIATION = 0.02
_WIRES = slice(4, 6)
_SUPPORTS = np.array(list(itertools.product([False, True], repeat=6)))


@dataclass(frozen=True)
class CostFit:
    cost: CostModel
    error: float  # median of |measured ÷ predicted − 1|
    observations: int


class _Problem:
    def __init__(self, observations: Sequence[Observation]) -> None:
        sizes = [len(each.ways) for each in observations]
        self.ways: Floats = np.vstack([each.ways for each in observations])
        self.seconds: Floats = np.array([each.seconds for each in observations])
        self._owners = np.repeat(np.arange(len(sizes)), sizes)
        self._lasts = np.cumsum(sizes) - 1
        # In these units, a constant of 1 would explain a typical duration on its own.
        shares = self.ways / self.seconds[self._owners, None]
        typical = [np.median(column[column > 0]) if column.any() else 0.0 for column in shares.T]
        self.seen = np.array(typical) > 0
        self.units = 1 / np.where(self.seen, typical, 1.0)

    def ruling(self, constants: Floats) -> Floats:
        """Each observation's slowest way."""
        by_time = np.lexsort((self.ways @ constants, self._owners))
        ruling: Floats = self.ways[by_time[self._lasts]]
        return ruling

    def predict(self, constants: Floats) -> Floats:
        return np.maximum(self.ruling(constants) @ constants, 1e-6 * self.seconds)

    def log_errors(self, constants: Floats) -> Floats:
        return np.log(self.seconds / self.predict(constants))

    def descend(self, constants: Floats, prior: Floats) -> Floats:
        for done in range(_PASSES):
            errors = self.log_errors(constants)
            width = _OUTLIER_WIDTHS * _deviation(errors)
            if done < _PASSES // 2:  # far from the answer, no observation may be given up yet
                weights = 1 / np.maximum(np.abs(errors) / (width / 8), 1)
            else:
                weights = np.maximum(1 - (errors / width) ** 2, 0) ** 2
            # Dividing by the noisy measurement alone would favour the fast ones.
            scale = np.sqrt(self.seconds * self.predict(constants))
            rows = self.ruling(constants) * self.units / scale[:, None]
            gram = (rows.T * weights) @ rows + _PULL * np.eye(6)
            moment = (rows.T * weights) @ (self.seconds / scale) + _PULL * prior / self.units
            constants = _least_non_negative(gram, moment) * self.units
        return constants


def fit_cost(observations: Sequence[Observation], prior: CostModel) -> CostFit:
    """The constants that best explain some durations, of which there must be at least one."""
    problem = _Problem(observations)
    believed = np.array(astuple(prior)[:6])
    if (problem.ruling(believed) @ believed).all():  # only the prior's proportions are trusted
        believed = believed * np.exp(np.median(problem.log_errors(believed)))

    # A link that rules no duration gets no gradient, so start on both sides of that edge.
    starts = [believed.copy() for _ in range(3)]
    starts[1][_WIRES] = 0
    starts[2][_WIRES] = 0.5 * problem.units[_WIRES]
    answers = [problem.descend(start, believed) for start in starts]
    errors = [problem.log_errors(answer) for answer in answers]
    cap = _OUTLIER_WIDTHS * min(map(_deviation, errors))
    losses = [np.minimum(np.abs(each), cap).sum() for each in errors]
    best = int(np.argmin(losses))

    constants = np.where(problem.seen, answers[best], believed)
    error = float(np.median(np.abs(np.expm1(errors[best]))))
    return CostFit(CostModel(*constants.tolist()), error, len(observations))


def disagreement(observations: Sequence[Observation], one: CostModel, other: CostModel) -> float:
    """The largest gap between two models' predictions, as a share of the longest duration.

    The largest, because a step lasts as long as its most underrated microbatch makes it.
    """
    problem = _Problem(observations)
    ours, theirs = (problem.predict(np.array(astuple(cost)[:6])) for cost in (one, other))
    return float(np.abs(ours - theirs).max() / ours.max())


def _deviation(errors: Floats) -> float:
    """The standard deviation that the median error stands for, if errors are normal."""
    return max(1.4826 * float(np.median(np.abs(errors))), _LEAST_DEVIATION)


def _least_non_negative(gram: Floats, moment: Floats) -> Floats:
    """The x ≥ 0 that minimises x·gram·x − 2·moment·x, by trying each set of constants at zero."""
    kept = _SUPPORTS[:, :, None] & _SUPPORTS[:, None, :]
    systems = np.where(kept, gram, np.eye(6))
    solutions = np.linalg.solve(systems, (moment * _SUPPORTS)[..., None])[..., 0]
    gains = np.where((solutions >= 0).all(axis=1), solutions @ moment, -np.inf)
    best: Floats = solutions[np.argmax(gains)]
    return best
