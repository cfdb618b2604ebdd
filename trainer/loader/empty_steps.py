"""Tells the user about training steps that have nothing to learn from."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import torch

from .step import Step

_FIX = "check the data's labels or loss mask, and whether a length limit cuts every answer off"

_log = logging.getLogger(__name__)


@dataclass
class EmptySteps:
    """Counts the steps without targets, whose summed loss of 0 would pass for a perfect one."""

    is_speaker: bool  # true on the one rank that logs the warnings
    _steps: int = 0
    _empty: int = 0

    def count(self, step: Step) -> None:
        """Warns at the first, second, fourth, eighth and so on. A validation does not count."""
        if not torch.is_grad_enabled():
            return
        self._steps += 1
        if step.supervised_tokens:
            return
        self._empty += 1
        if self.is_speaker and self._empty.bit_count() == 1:
            _log.warning(
                "the batch of iteration %d has no targets, and so no loss (%d of %d batches so "
                "far); if that is not rare, %s",
                *(step.iteration, self._empty, self._steps, _FIX),
            )

    def conclude(self) -> None:
        if self.is_speaker and self._steps and self._empty == self._steps:
            _log.warning(
                "none of the %d batches had a target, so the model has learned nothing from "
                "them; %s",
                *(self._steps, _FIX),
            )
        self._steps = self._empty = 0
