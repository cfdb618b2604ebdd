"""Gives a trainer's loops planned steps from streamed datasets."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from scheduler_service import advice
from scheduler_service.errors import InputError
from scheduler_service.job import PlanSlice

from ...loader.core import ReadSamples
from ...loader.revisions import Revision
from .feed import StepLoader, items_of, pick
from .loaders import PlannedLoaders
from .streams import Position, SampleReader, StreamBatch, StreamBatches

# Each global batch, with a function that divides its step into so many items for the loop.
Steps = Iterator[tuple[StreamBatch, Callable[[int], Iterable[dict[str, Any]]]]]


class _EndOfStream(Exception):
    """All ranks raise it for the same iteration, which ends their prefetch threads."""


@dataclass
class StreamedDataLoader(StepLoader):
    """Has a length only if its stream has. Attributes are as in `PlannedDataLoader`.

    Attributes:
        steps: Takes an epoch, and the number of its steps to skip.
    """

    dataset: Any
    batches: StreamBatches
    steps: Callable[[int, int], Steps]
    passes: int
    skipped: int = 0
    epoch: int = 0
    rows_read: int = 0

    def __len__(self) -> int:
        if (passes := self.batches.passes_per_epoch) is None:
            raise TypeError("the stream has no length")
        return self._items_for(passes) - self.skipped

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch, divide in self.steps(self.epoch, self.skipped // self.passes):
            self.rows_read += len(batch.samples)
            yield from divide(self._items_for(len(batch.examples)))

    def _items_for(self, passes: int) -> int:
        """The two counts differ only if a resumed run has kept its checkpoint's global batch."""
        return math.ceil(passes * self.passes / self.batches.passes)


class StreamingLoaders(PlannedLoaders):
    """The part of a trainer that takes streams. Each batch is measured when it is read."""

    _resumed_at: Position | None = None

    def _training_loader(self, dataset: Any) -> StepLoader:
        self._resumed_at = None
        if not isinstance(dataset, IterableDataset):
            return super()._training_loader(dataset)
        passes = self.args.gradient_accumulation_steps
        batches = self._stream("train_dataset", dataset, self._train_batch_size, passes)
        if self._checkpoint and not self.args.ignore_data_skip:
            batches, self._resumed_at = batches.resumed(self._checkpoint)
        self._batches = batches
        steps = functools.partial(self._training_steps, batches)
        return StreamedDataLoader(dataset, batches, steps, passes)

    def _evaluation_loader(self, dataset: Any) -> StepLoader:
        if not isinstance(dataset, IterableDataset):
            return super()._evaluation_loader(dataset)
        batches = self._stream("eval_dataset", dataset, self.args.eval_batch_size, 1)
        steps = self._streamed_steps(batches, Position(), range(sys.maxsize), training=False)
        return StreamedDataLoader(dataset, batches, lambda *_: steps, 1)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        # The original's padded loop reads its stream in this thread.
        feed = None if isinstance(dataloader, StepLoader) else self._feed
        with feed.stream_lock if feed else nullcontext():
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        is_streamed = isinstance(dataloader, StreamedDataLoader)
        return output._replace(num_samples=dataloader.rows_read) if is_streamed else output

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Returns the epoch to begin in, and how many of its accumulation steps to skip.

        The original works them out from the step's number, which is wrong once a stream of unknown
        length has started again.
        """
        epoch, skipped = super()._init_training_state(max_steps, steps_per_epoch, *args, **kwargs)
        if not isinstance(self._batches, StreamBatches):
            return epoch, skipped
        passes = self.args.gradient_accumulation_steps
        position = self._resumed_at or Position(epoch, skipped // passes)
        if self._batches.passes_per_epoch is not None and position.steps >= steps_per_epoch:
            position = Position(position.epoch + 1)
        self._batches.positions[self.state.global_step] = position
        return position.epoch, position.steps * passes

    def _stream(self, name: str, dataset: Any, per_device: int, passes: int) -> StreamBatches:
        if self.args.dataloader_num_workers and self.scheduler_addr:
            raise InputError(
                f"{name} is a stream, whose workers are forked, and gRPC does not survive a fork; "
                "set dataloader_num_workers=0, or drop scheduler_addr"
            )
        rows = self._rows(name, dataset)
        return StreamBatches.of(rows, self.args, per_device, passes, lambda: self.state.global_step)

    def _training_steps(self, batches: StreamBatches, epoch: int, skipped: int) -> Steps:
        first, positions = self.state.global_step, batches.positions
        start = positions[first] if skipped else Position(epoch)
        iterations = range(first, self.state.max_steps)  # the stream is read no further
        steps = self._streamed_steps(batches, start, iterations, training=True)
        for count, (batch, divide) in enumerate(steps):
            # A step that fails is taken back, so a checkpoint may need the position before it.
            positions.pop(first + count - 1, None)
            positions[first + count + 1] = Position(epoch, skipped + count + 1, batch.digest)
            yield batch, divide

    def _streamed_steps(
        self, batches: StreamBatches, start: Position, iterations: range, *, training: bool
    ) -> Steps:
        self._started()
        reader = SampleReader(batches, start, self._opened().stream_lock, self._agreement)
        yield from self._steps_from(reader, iterations, training=training)

    def _steps_from(self, reader: SampleReader, iterations: range, *, training: bool) -> Steps:
        feed, adapter, name = self._opened(), self._started().adapter, reader.name
        core, wording = feed.core(training), advice.current()
        ahead: dict[int, StreamBatch] = {}

        def plan_of(iteration: int, revision: Revision) -> tuple[PlanSlice, ReadSamples]:
            with core.agreement.together():
                core.require_wanted(iteration)
            core._note(f"reading {name} for step {iteration + 1}, or waiting for a rank that is")
            if (batch := reader.read(core.agreement)) is None:
                raise _EndOfStream
            feed.require_fit(name, batch.lengths, batch.first_row)
            with advice.worded_for(wording):
                adapter.check_length(batch.lengths.longest()[0])
            core._note(f"waiting for the plan of iteration {iteration}")
            ahead[iteration], rows = batch, np.arange(len(batch.samples))
            own = feed.own_slice(core, batch.lengths, rows, iteration, revision)
            read = functools.partial(pick, dict(enumerate(batch.samples)))
            if batch.shared is None:
                return own, read
            core._note(f"waiting for another rank's images of iteration {iteration}")
            return own, batch.shared.fetch(core, own.microbatches, lambda pack: read(pack.samples))

        try:
            for step in core.steps(iterations, plan_of, feed.depth):
                batch = ahead.pop(step.iteration)
                yield batch, functools.partial(items_of, step, len(batch.samples))
        except _EndOfStream:
            return
