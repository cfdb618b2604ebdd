"""Non-negative, outlier-proof regression of the cost constants.

A duration is the largest of several linear functions of the constants. So the fit alternates:
find the slopes of the function that rules each duration, by nudging each constant in the planner's
own formula, then solve the linear problem that results. Errors are relative, and large ones lose
their weight. A weak pull towards the prior settles whatever the data leaves open, such as the
speed of a link whose transfers were always hidden.

Under planned recompute, the shares of the rates that recompute takes are fitted along with them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace

import numpy as np
from scipy.optimize import nnls

from scheduler_service.calibration.observations import Observation, shape_seconds
from scheduler_service.planning import CostModel
from scheduler_service.planning.cost import MAX_SECONDS, RATES, RECOMPUTE_SHARES, TRANSFERS, Floats

_PASSES = 10
_PULL = 0.001  # the prior's weight, in observations: too little to outvote even a doubted one
_SHARE_PULL = 0.1  # a share of recompute follows from a count of passes, so its prior is better
_MOST_SHARE = 0.9  # at 1, a microbatch with no recompute would cost nothing
_OUTLIER_WIDTHS = 4.685  # Tukey's: a residual of this many deviations has no weight left
_LEAST_DEVIATION = 0.02
_NUDGE = 1e-7  # of a typical duration: far above rounding, and seldom across a change of ruler
_OVERLAPPED = (*TRANSFERS, "weight_traffic")  # constants that other work can hide
_OF_FULL_ATTENTION = {"per_token_squared", "hop_per_token_in_node", "hop_per_token_across_nodes"}


@dataclass(frozen=True)
class CostFit:
    cost: CostModel
    error: float  # median of |measured ÷ predicted − 1|
    observations: int


def fitted_rates(prior: CostModel) -> list[str]:
    """The constants of the kinds of layer that the model has, by `prior`, and its recompute shares.

    Noise would give a model with no full attention a term that grows with the square of length.
    """
    needed = {field.name for field in fields(CostModel) if field.default is MISSING}
    if not prior.per_token_squared and (prior.window or prior.per_exchange):
        needed -= _OF_FULL_ATTENTION
    return [name for name in (*RATES, *RECOMPUTE_SHARES) if name in needed or getattr(prior, name)]


def fit_cost(
    observations: Sequence[Observation], prior: CostModel, rates: Sequence[str] | None = None
) -> CostFit:
    """The constants that best explain some durations, of which there must be at least one.

    `rates` names those to fit, `fitted_rates(prior)` by default. All others must be zero.
    """
    rates = rates or fitted_rates(prior)
    problem = _Regression(_Durations(observations), prior, rates)
    believed = np.array([getattr(prior, name) for name in rates])
    if problem.model(believed).all():  # only the prior's proportions are trusted
        scale = np.exp(np.median(problem.log_errors(believed)))
        believed = np.where(problem.is_share, believed, believed * scale)

    # A constant that is always hidden has no slope, so start on both sides of that edge.
    overlapped = np.isin(rates, _OVERLAPPED)
    starts = [np.where(overlapped, start, believed) for start in (believed, 0, problem.units / 2)]
    answers = [problem.descend(start, believed) for start in starts]
    errors = [problem.log_errors(answer) for answer in answers]
    cap = _OUTLIER_WIDTHS * min(map(_deviation, errors))
    losses = [np.minimum(np.abs(each), cap).sum() for each in errors]
    best = int(np.argmin(losses))

    constants = np.where(problem.seen, answers[best], believed)
    error = float(np.median(np.abs(np.expm1(errors[best]))))
    return CostFit(problem.cost(constants), error, len(observations))


def disagreement(observations: Sequence[Observation], one: CostModel, other: CostModel) -> float:
    """The largest gap between two models' predictions, as a share of the longest duration.

    The largest, because a step lasts as long as its most underrated microbatch makes it.
    """
    ours, theirs = map(_Durations(observations).predict, (one, other))
    return float(np.abs(ours - theirs).max() / ours.max()) if ours.any() else 0.0


class _Durations:
    def __init__(self, observations: Sequence[Observation]) -> None:
        self.seconds: Floats = np.array([each.seconds for each in observations])
        counts = [len(each.shapes) for each in observations]
        shapes = np.array([shape for each in observations for shape in each.shapes], np.float64)
        self._firsts = np.cumsum(counts) - counts
        self._whole = np.repeat([each.with_transfers for each in observations], counts)
        self._shapes = np.asfortranarray(shapes[self._whole])
        self._work_shapes = np.asfortranarray(shapes[~self._whole])

    def predict(self, cost: CostModel) -> Floats:
        seconds = np.empty((2, len(self._whole)))
        seconds[:, self._whole] = shape_seconds(self._shapes, cost)
        seconds[:, ~self._whole] = shape_seconds(self._work_shapes, cost.without_transfers())
        return np.asarray(np.maximum.reduceat(seconds, self._firsts, axis=1).sum(axis=0))


class _Regression:
    """`constants` are arrays with a value for each of `rates`."""

    def __init__(self, durations: _Durations, prior: CostModel, rates: Sequence[str]) -> None:
        self._durations, self._prior, self._rates = durations, prior, rates
        self.is_share = np.isin(rates, list(RECOMPUTE_SHARES))
        # In these units, a rate of 1 would explain a typical duration on its own.
        parts = [self.model(alone) / durations.seconds for alone in np.eye(len(rates))]
        typical = np.array([np.median(each[each > 0]) if each.any() else 0.0 for each in parts])
        self.seen = (typical > 0) | self.is_share
        self.units = 1 / np.where(typical > 0, typical, 1.0)

    def cost(self, constants: Floats) -> CostModel:
        values = np.minimum(constants, np.where(self.is_share, 1, MAX_SECONDS)).tolist()
        return replace(self._prior, **dict(zip(self._rates, values, strict=True)))

    def model(self, constants: Floats) -> Floats:
        return self._durations.predict(self.cost(constants))

    def log_errors(self, constants: Floats) -> Floats:
        return self._log_errors(self.model(constants))

    def descend(self, constants: Floats, prior: Floats) -> Floats:
        seconds, is_share = self._durations.seconds, self.is_share
        pull = np.diag(np.sqrt(np.where(is_share, _SHARE_PULL, _PULL)))
        for done in range(_PASSES):
            predicted = self.model(constants)
            errors = self._log_errors(predicted)
            width = _OUTLIER_WIDTHS * _deviation(errors)
            if done < _PASSES // 2:  # far from the answer, no observation may be given up yet
                weights = 1 / np.maximum(np.abs(errors) / (width / 8), 1)
            else:
                weights = np.maximum(1 - (errors / width) ** 2, 0) ** 2
            # Dividing by the noisy measurement alone would favour the fast ones.
            scale = np.sqrt(weights * np.exp(errors)) / seconds
            nudged = [self.model(constants + nudge) for nudge in np.diag(_NUDGE * self.units)]
            slopes = (np.array(nudged) - predicted) / _NUDGE
            rows = np.vstack([(slopes * scale).T, pull])
            # A duration is the sum of the rates times their slopes. Of a share, only a change adds.
            offset = constants[is_share] @ slopes[is_share]
            wanted = np.concatenate([(seconds + offset) * scale, pull @ (prior / self.units)])
            constants = nnls(rows, wanted, maxiter=100 * len(constants))[0] * self.units
            constants[is_share] = np.minimum(constants[is_share], _MOST_SHARE)
        return constants

    def _log_errors(self, predicted: Floats) -> Floats:
        seconds = self._durations.seconds
        return np.log(seconds / np.maximum(predicted, 1e-6 * seconds))


def _deviation(errors: Floats) -> float:
    """The standard deviation that the median error stands for, if errors are normal."""
    return max(1.4826 * float(np.median(np.abs(errors))), _LEAST_DEVIATION)
