"""What a trainer tells `dyncp stats` of its run: loss, tokens so far and time left."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scheduler_service.job import RunStatus
from scheduler_service.stages import History

from .loader import Loader
from .skipping import IterationSet


def trained_tokens(loader: Loader) -> int | None:
    """In all stages, before the loader's next iteration. None if a stage has not counted them."""
    if loader.iteration == 0:
        return 0
    tokens = History.from_json(loader.state_dict()).tokens
    return None if tokens is None else tokens - loader.skipped.tokens


class StatusTracker:
    """The pace is wall time between steps, so it includes validations and saves."""

    def __init__(self, iterations: int | None, skip: IterationSet) -> None:
        self._status, self._skip = RunStatus(iterations=iterations), skip
        self._first_step_ended: float | None = None
        self._later_steps = 0

    def after(self, record: Mapping[str, Any]) -> RunStatus:
        """`record` is a step's line of metrics."""
        now = time.monotonic()
        if self._first_step_ended is None:  # the first step is slow, so later paces leave it out
            self._first_step_ended, pace = now, record["step_seconds"]
        else:
            self._later_steps += 1
            pace = (now - self._first_step_ended) / self._later_steps
        news = {"tokens": record.get("trained_tokens")}
        for name in ("loss", "valid_loss"):
            if record.get(name) is not None and math.isfinite(record[name]):
                news[name] = max(record[name], 0.0)  # rounding may leave it just below
        if (end := self._status.iterations) is not None:
            ahead = range(record["iteration"] + 1, end)
            skipped = (range(max(s.start, ahead.start), min(s.stop, end)) for s in self._skip.spans)
            news["seconds_left"] = pace * (len(ahead) - sum(map(len, skipped)))
        self._status = replace(self._status, **news)
        return self._status
