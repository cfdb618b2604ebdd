"""One iteration on one rank: its microbatches, their weight and their timings."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from scheduler_service.job import MicrobatchTiming, PlanSlice, Progress, RunStatus
from scheduler_service.planning.cost import sample_loads
from scheduler_service.planning.images import busiest_member

from ..device import Stopwatch
from .microbatch import PackedMicrobatch


class Step:
    """Iterate over it for this rank's microbatches, of which there is always at least one.

    Attributes:
        iteration: Counted from 0.
        tokens: Real tokens on all ranks together.
        targets: Supervised tokens on all ranks together, or 1 if there are none.
        future_targets: The same for each depth of multi-token prediction.
    """

    def __init__(
        self,
        plan: PlanSlice,
        microbatches: Sequence[PackedMicrobatch],
        targets: Sequence[int],
        ranks: int,
        squared_tokens: int = 0,
    ) -> None:
        self.iteration = plan.iteration
        self.summary = plan.summary
        self.tokens = plan.summary.tokens
        self.squared_tokens = squared_tokens  # of all samples, for counting attention's work
        self.supervised_tokens = targets[0]
        self.targets, *self.future_targets = (max(count, 1) for count in targets)
        self.microbatches = tuple(
            replace(
                mb,
                loss_scale=ranks / self.targets,
                sample_scale=ranks / plan.summary.samples,
                _may_share_prefixes=mb._may_share_prefixes or plan.summary.shared_tokens > 0,
            )
            for mb in microbatches
        )
        self.wait_seconds = 0.0
        self.cost_revision = 0
        self.cost_window = 0  # `CostModel.window`, by which the timings describe their packs
        self.status: RunStatus | None = None  # the trainer sets it, for `dyncp stats`
        self._plan = plan
        self._stopwatches = {mb.round: Stopwatch(mb.tokens.device) for mb in microbatches}
        self._started = time.perf_counter()
        self._seconds: float | None = None

    def __len__(self) -> int:
        return len(self.microbatches)

    def __iter__(self) -> Iterator[PackedMicrobatch]:
        for microbatch in self.microbatches:
            with self.timing(microbatch):
                yield microbatch

    def timing(self, microbatch: PackedMicrobatch) -> AbstractContextManager[None]:
        """Count the block's time towards a microbatch. Iterating over the step does so too."""
        return self._stopwatches[microbatch.round].running()

    def start(self, wait_seconds: float) -> None:
        self.wait_seconds = wait_seconds
        self._started = time.perf_counter() - wait_seconds

    def finish(self) -> float:
        """Stop the step's clock, which includes the wait for its data, and return its seconds."""
        if self._seconds is None:
            self._seconds = time.perf_counter() - self._started
        return self._seconds

    def progress(self, last_reduces: bool = False) -> Progress | None:
        """What to report; None while the device is still at work on the step.

        With `last_reduces`, the last microbatch is left out of the timings, since it includes DDP's
        gradient reduction and so a wait for all ranks.
        """
        by_round = {mb.round: mb for mb in self.microbatches}
        timings = []
        for planned in self._plan.microbatches if by_round else ():  # a skipped step has none
            seconds = self._stopwatches[planned.round].seconds()
            if seconds is None:
                return None
            microbatch = by_round[planned.round]
            if not seconds or (last_reduces and microbatch.is_last):
                continue  # there are no seconds if the loop took microbatches without iterating
            layout, waited = microbatch.layout, microbatch.layout.wait_seconds
            lengths = np.array(layout.padded_lengths, np.int64)
            borrowed = layout.prefixes.borrowed() if layout.prefixes else None
            load = sample_loads(lengths, planned.cp_size, 1, self.cost_window, borrowed)
            images = microbatch.visuals.patches if microbatch.visuals else ()
            patches, patch_squares = busiest_member(images, planned.cp_size) if images else (0, 0)
            timings.append(
                MicrobatchTiming(
                    round=planned.round,
                    first_rank=planned.first_rank,
                    cp_size=planned.cp_size,
                    tokens=layout.local_tokens * planned.cp_size,
                    squared_tokens=float(load.squares.sum()),
                    seconds=max(seconds - waited, 0.0),
                    wait_seconds=waited,
                    window_squares=float(load.window_squares.sum()),
                    halo_tokens=float(load.halo_tokens.sum()),
                    recompute=planned.recompute,
                    patches=patches,
                    patch_squares=patch_squares,
                )
            )
        seconds = self.finish()
        return Progress(
            self.iteration, seconds, self.wait_seconds, tuple(timings), self.summary, self.status
        )
