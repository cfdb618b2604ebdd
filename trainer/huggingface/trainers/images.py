"""Lets a trainer of a vision-language model take rows with images and video."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers.utils.import_utils import is_vision_available

from scheduler_service.errors import InputError

from ...loader.packing import PackedMicrobatch
from ..limits import check_before_data
from ..vision import Vision
from .batches import RECORD
from .image_streams import ImageReader, TowerNeeded
from .placeholders import RowsForTower
from .rows import Lengths, Rows
from .runner import Runner, set_up_for
from .streaming import Steps, StreamingLoaders
from .streams import Position, StreamBatches

if TYPE_CHECKING:
    from .image_rows import ImageRows


class ImageLoaders(StreamingLoaders):
    """The part of a trainer that finds out whether its data has images, and sets up for them.

    A run whose data has only text is planned and checked as if the model had no tower.
    """

    @property
    def _takes_images(self) -> bool:
        return self._has_tower and bool(is_vision_available())

    @property
    def _has_tower(self) -> bool:
        return getattr(self.model.config, "vision_config", None) is not None

    def _rows(self, name: str, dataset: Any) -> Rows:
        rows, config = super()._rows(name, dataset), self.model.config
        if not self._takes_images:
            return RowsForTower(rows, config) if self._has_tower else rows
        from .image_rows import ImageRows  # it needs Pillow

        return ImageRows(rows, config)

    def _lengths_of(self, rows: Rows, *, training: bool) -> Lengths:
        if not self._takes_images:
            return super()._lengths_of(rows, training=training)
        # Measuring comes before the set-up, since a tower in use changes the budgets and the cost.
        check_before_data(self.model.config)
        take_turns = cast("ImageRows", rows).take_turns
        if self._feed is not None:  # whose threads are reading ahead
            take_turns(self._feed.stream_lock)
        lengths = rows.measure(self._agreement)
        if lengths.images is not None:
            self._set_up_for_images(training=training)
            take_turns(self._opened().stream_lock)
        self._opened().require_fit(rows.name, lengths)
        return lengths

    def _stream(self, name: str, dataset: Any, per_device: int, passes: int) -> StreamBatches:
        batches = super()._stream(name, dataset, per_device, passes)
        rows: Any = batches.rows
        if self._takes_images and rows.has_images and self._feed is None:
            self._vision_tower = Vision(self.model).training_mode
        return batches

    def _streamed_steps(
        self, batches: StreamBatches, start: Position, iterations: range, *, training: bool
    ) -> Steps:
        if not self._takes_images:
            yield from super()._streamed_steps(batches, start, iterations, training=training)
            return
        feed, done = self._opened(), 0
        reader = ImageReader(batches, start, feed.stream_lock, self._agreement)
        reader.has_tower = feed.core(training).runtime.settings.vision_tower is not None
        try:
            for step in self._steps_from(reader, iterations, training=training):
                yield step
                done += 1
            return
        except TowerNeeded:
            reader.has_tower = True
        self._set_up_for_images(training=training)
        yield from self._steps_from(reader, iterations[done:], training=training)

    def _started(self, longest_sample: int = 1) -> Runner:
        is_new, ddp = self._runner is None, self.model_wrapped
        runner = super()._started(longest_sample)
        is_looking = isinstance(ddp, DistributedDataParallel) and ddp.find_unused_parameters
        if is_new and self._vision_tower and is_looking:
            # The check of recompute runs a backward pass through the tower. DDP would count that
            # as a use in the next step, and fail if the step has no image.
            ddp.reducer._reset_state()
        return runner

    @contextmanager
    def _reducing(self, model: nn.Module, microbatch: PackedMicrobatch) -> Iterator[None]:
        with super()._reducing(model, microbatch):
            yield
        is_on_text = self._has_tower and self._vision_tower is None
        if is_on_text and microbatch.is_last and self._latest is None:  # the first step tells
            _refuse_unused_tower(model)

    def _set_up_for_images(self, *, training: bool) -> None:
        """A run that has begun on text keeps its groups, and checks the model again, on images."""
        if self._vision_tower is None:
            if self._runner is not None:
                self._runner.close()
            self._runner, self._vision_tower = None, Vision(self.model).training_mode
            if self._feed is not None:
                self._feed.runtime = set_up_for(self, self._feed.runtime.groups)
        if self._opened().update_core(training) and training and self._checkpoint:
            self._opened().resume_cost(self._checkpoint / RECORD)

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with super()._running():
                yield
        finally:
            if not self._is_running:
                self._vision_tower = None


def _refuse_unused_tower(model: Any) -> None:
    """Call it after a step's last backward pass on text, and before the optimizer.

    A DDP that still waits for the tower's gradients has not summed all the others. Each rank would
    update its weights with its own, and DDP would complain only in the next step.
    """
    if not isinstance(model, DistributedDataParallel) or model.find_unused_parameters:
        return
    language = set(model.module.get_decoder().parameters())
    for name, parameter in model.module.named_parameters():
        is_awaited = parameter.requires_grad and name not in model.parameters_to_ignore
        if is_awaited and parameter.grad is None and parameter not in language:
            raise InputError(
                f"the run has met no image, so {name} gets no gradient, and DDP would wait for "
                "it; set ddp_find_unused_parameters=True, or freeze the vision tower and its "
                "projector"
            )
