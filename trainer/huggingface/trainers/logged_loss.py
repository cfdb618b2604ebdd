"""Leaves the steps without targets out of the losses that a trainer logs."""

from __future__ import annotations

import math
from collections import Counter

from ...loader.empty_steps import EmptySteps
from ...loader.step import Step


class LoggedLoss:
    """Corrects the trainer's mean loss, in which a step without targets counts as 0."""

    def __init__(self, *, is_speaker: bool) -> None:
        self._warnings = EmptySteps(is_speaker)
        # How many steps had targets (True) and how many had none (False).
        self._since_log: Counter[bool] = Counter()
        self._in_all: Counter[bool] = Counter()

    def count(self, step: Step) -> None:
        self._warnings.count(step)
        for steps in (self._since_log, self._in_all):
            steps[step.supervised_tokens > 0] += 1

    def correct(self, logs: dict[str, float]) -> None:
        """An interval without targets gets no `loss`, and a whole run a `train_loss` of NaN."""
        if "loss" in logs and (steps := self._since_log):
            if steps[True]:
                logs["loss"] *= steps.total() / steps[True]
            else:
                del logs["loss"]
            steps.clear()
        if "train_loss" in logs and "total_flos" in logs:  # the trainer's last line
            steps = self._in_all
            logs["train_loss"] *= steps.total() / steps[True] if steps[True] else math.nan
            self._warnings.conclude()
