"""Refuses samples that have an image's placeholder tokens and have lost its pixels."""

from __future__ import annotations

from typing import Any

from scheduler_service.data import Row
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.errors import InputError

from .rows import Rows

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
