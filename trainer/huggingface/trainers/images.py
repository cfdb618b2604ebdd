"""Lets a trainer of a vision-language model take rows with images and video."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc
from torch.utils.data import IterableDataset

from scheduler_service import architectures
from scheduler_service.data import Row
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.errors import InputError

from ...loader.visuals import PIXELS
from ..vision import Vision, description_of
from .pixels import PIXEL_FIELDS, TYPES, VIDEO_PIXELS, visuals_in
from .rows import Lengths, Rows, is_arrow, samples_of_batch
from .streaming import StreamingLoaders

if TYPE_CHECKING:
    from .undecoded import UndecodedImages

_TRL_COLLATOR = "trl.trainer.sft_trainer", "DataCollatorForVisionLanguageModeling"
_LEAST_IMAGE_TOKENS = 4  # the smallest image of Qwen2.5-VL; fewer in a row may be quoted in a text
_KEEP_PIXELS = (
    "put images in a column `images`, and give the trainer the model's processor, or have "
    "data_collator return the pixels"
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


class ImageRows(RowsForTower):
    """Rows for which the collator may return pixels. Each row that has any is one sample."""

    def __init__(self, rows: Rows, config: Any) -> None:
        super().__init__(rows, config)
        self._config = config
        self._obstacles = list(architectures.image_obstacles(config.to_dict()))
        self._undecoded: UndecodedImages | None = None
        kind = type(self._collator)
        if (kind.__module__, kind.__name__) == _TRL_COLLATOR and is_arrow(self.dataset):
            from .undecoded import UndecodedImages  # it needs `datasets` and Pillow, as TRL does

            with suppress(InputError):
                self._undecoded = UndecodedImages(self.dataset, self._collator)

    def _example(self, row: int) -> Any:
        try:
            with _explaining():
                return (self._undecoded and self._undecoded.example(row)) or self.dataset[row]
        except InputError as error:
            raise InputError(f"row {row} of {self.name} {error}") from error.__cause__

    def _collated(self, row: int, example: Any) -> dict[int, Row]:
        with _explaining():
            batch, files = self._batch(row, example)
        pixels = {n: batch.pop(n) for n in PIXEL_FIELDS if batch.get(n) is not None}
        if not (files or PIXELS in pixels or VIDEO_PIXELS in pixels):
            return samples_of_batch(batch, self._vocab_size)
        if self._obstacles:
            raise InputError(f"has pixels, but we {architectures.Unsupported(*self._obstacles)}")
        if batch.get("position_ids") is not None:
            raise InputError(
                "has position_ids beside its pixels; drop them, as the model makes them"
            )
        sample, where = samples_of_batch(batch, self._vocab_size)[0], f"row {row} of {self.name}"
        visuals = visuals_in(pixels, sample.tokens, self._config, where)
        if self._undecoded and files:
            visuals += self._undecoded.visuals(files, sample.tokens, where)
        sample = sample._replace(
            visuals=sorted(visuals, key=lambda visual: visual.token_positions[0])
        )
        self._check_types(sample, pixels.get(TYPES), batch.get("attention_mask"))
        return {0: sample}

    def _batch(self, row: int, example: Any) -> tuple[dict[str, Any], list[Any]]:
        if self._undecoded is None:
            return dict(self._collator([example])), []
        if (collated := self._undecoded.collate(example)) is not None:
            return collated
        return dict(self._collator([self._fields.removed_from(self.dataset[row])])), []

    def _check_types(self, sample: Row, types: Any, mask: Any) -> None:
        """The model would take its three-part positions from these, where we use the tokens."""
        rope = getattr(self._config.get_text_config(), "rope_parameters", None) or {}
        if "mrope_section" not in rope:
            return
        given = None if types is None else np.ravel(types)
        if given is not None and mask is not None and given.size == np.size(np.asarray(mask)):
            given = given[np.ravel(mask) != 0]
        if given is None or not np.array_equal(given, description_of(sample)[TYPES][0]):
            raise InputError(
                f"has no {TYPES} that mark its placeholders, so the model would give them wrong "
                "positions; have data_collator return those of the processor"
            )

    def _stored_lengths(self, rows: range) -> Lengths | None:
        columns = set(self.dataset.format["columns"]) if is_arrow(self.dataset) else set()
        is_text = "input_ids" in columns and columns.isdisjoint({PIXELS, VIDEO_PIXELS})
        if not is_text or (lengths := super()._stored_lengths(rows)) is None:
            return None
        tokens = self.dataset.with_format("arrow")[rows.start : rows.stop]["input_ids"]
        bare = self._bare.token_positions(np.asarray(pc.list_flatten(tokens)))
        ends = np.cumsum(np.asarray(pc.list_value_length(tokens)))
        for index in np.unique(ends.searchsorted(bare, "right")).tolist():
            self.read(rows[index])  # so that it is refused now, and not in its step
        return lengths


class ImageLoaders(StreamingLoaders):
    """The part of a trainer that finds out whether its data has images, and sets up for them."""

    def _rows(self, name: str, dataset: Any) -> Rows:
        rows, config = super()._rows(name, dataset), self.model.config
        if getattr(config, "vision_config", None) is None:
            return rows
        return (RowsForTower if isinstance(dataset, IterableDataset) else ImageRows)(rows, config)

    def _measured(self, name: str, dataset: Any) -> tuple[Rows, Lengths]:
        rows, lengths = super()._measured(name, dataset)
        if lengths.images is None:
            return rows, lengths
        if self._vision_tower is None:
            if self._runner is not None:
                raise InputError(
                    f"{name} has images, and this run was set up for text, as train_dataset has "
                    "none; call evaluate after train"
                )
            # Only now is it known that the tower takes time and memory, which change the budgets.
            self._opened().close(after_fault=False)
            self._feed, self._vision_tower = None, Vision(self.model).training_mode
        self._opened().require_fit(name, lengths)
        return rows, lengths

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with super()._running():
                yield
        finally:
            if not self._is_running:
                self._vision_tower = None


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders, processors and collators raise all kinds
        raise InputError(f"cannot be read: {type(error).__name__}: {error}") from error
