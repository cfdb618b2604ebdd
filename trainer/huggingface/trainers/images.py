"""Lets a trainer of a vision-language model take rows with images and video."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.import_utils import is_vision_available

from scheduler_service.data import Row
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.errors import InputError

from ..limits import check_before_data
from ..vision import Vision
from .batches import RECORD
from .image_streams import ImageReader, TowerNeeded
from .rows import Lengths, Rows
from .runner import set_up_for
from .streaming import Steps, StreamingLoaders
from .streams import Position, StreamBatches

_LEAST_IMAGE_TOKENS = 4  # the smallest image of Qwen2.5-VL; fewer in a row may be quoted in a text
_KEEP_PIXELS = (
    "give the trainer the model's processor, and the dataset a column `images` (of empty lists, if "
    "the messages name the files); or have data_collator return the pixels"
)


class RowsForTower(Rows):
    """Rows for a model with a vision tower. Refuses one that has lost its images' pixels.

    That is what TRL makes of a dataset that names its images or videos only in its messages.
    """

    _fix = _KEEP_PIXELS

    def __init__(self, rows: Rows, config: Any) -> None:
        super().__init__(rows.name, rows.dataset, rows._collator, rows._vocab_size, rows._fields)
        self._bare = BarePlaceholders(config)

    def samples_in(self, row: int, example: Any) -> dict[int, Row]:
        samples = super().samples_in(row, example)
        for sample in samples.values():
            require_pixels(self._bare, sample, f"row {row} of {self.name}", self._fix)
        return samples


def require_pixels(placeholders: BarePlaceholders, sample: Row, where: str, fix: str) -> None:
    """Refuses a run of placeholder tokens that has no pixels, and warns of stray ones."""
    bare = placeholders.token_positions(sample.tokens, sample.visuals)
    reach = _LEAST_IMAGE_TOKENS - 1
    if (bare[reach:] - bare[:-reach] == reach).any():
        raise InputError(
            f"{where} has {len(bare)} placeholder tokens of an image or a video, and no pixels "
            f"for them; {fix}"
        )
    if len(bare):
        placeholders.warn_once(where, len(bare), fix)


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
        lengths = rows.measure(self._agreement)
        if lengths.images is not None:
            self._set_up_for_images(training=training)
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
