"""Gives the rows of prepared data their images and videos, on the ranks that train on them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scheduler_service.data import Dataset, Row, Visual
from scheduler_service.data.opening import remapped
from scheduler_service.data.stored_visuals import StoredFile, StoredVisual
from scheduler_service.errors import InputError
from scheduler_service.images.files import decode, digest_of, read_file
from scheduler_service.images.processing import VisionProcessor, settings_of
from scheduler_service.job import first_difference
from scheduler_service.text import plain


class VisualRows:
    """Reads one dataset. Refuses a processor other than the one that it was prepared with."""

    def __init__(
        self, dataset: Dataset, processor: Any, path_map: Sequence[tuple[str, str]] = ()
    ) -> None:
        record = dataset.processor_record
        assert record is not None  # or the dataset has no images
        if difference := first_difference(record["settings"], settings_of(processor)):
            name, prepared, ours = difference
            raise InputError(
                f"{plain(dataset.ref.source.path)} was prepared for a processor whose {name} is "
                f"{prepared}, and this one's is {ours}; prepare it with this model's --processor"
            )
        self._dataset, self._path_map = dataset, path_map
        self._processor = VisionProcessor(processor, record["max_pixels"])

    def read(self, row: int, start: int, length: int) -> Row:
        """No file is opened until a visual's `load` is called."""
        tokens, mask = self._dataset.read(row, start, length)
        positions, where = np.flatnonzero(tokens < 0), self._dataset.locate(row)
        tokens[positions] = ~tokens[positions]
        visuals, counts = [], {"image": 0, "video": 0}
        for stored in self._dataset.stored_visuals(row):
            counts[stored.kind] += 1
            if stored.stop <= start or stored.start >= start + length:
                continue
            source = f"{stored.kind} {counts[stored.kind]} in {where}"
            if stored.start < start or stored.stop > start + length:
                raise InputError(f"tokens {start} to {start + length} cut through {source}")
            first, stop = positions.searchsorted([stored.start - start, stored.stop - start])
            visuals.append(self._visual(stored, positions[first:stop], source))
        if sum(len(each.token_positions) for each in visuals) != len(positions):
            raise InputError(f"{where} has placeholders without an image; prepare the data again")
        return Row(tokens, mask, visuals=visuals)

    def _visual(self, stored: StoredVisual, positions: Any, source: str) -> Visual:
        digests = [file.digest for file in stored.files]
        return Visual(
            positions,
            (stored.patches,) * stored.pieces,
            functools.partial(self._load, stored),
            source,
            grid=stored.grid,
            is_video=stored.kind == "video",
            seconds_per_piece=stored.seconds_per_piece,
            digest=digest_of(repr((digests, stored.keeps_alpha)).encode()),
        )

    def _load(self, stored: StoredVisual, pieces: Sequence[int]) -> Mapping[str, Any]:
        processor, files = self._processor, stored.files
        if stored.kind == "image":
            return processor.image_inputs(decode(self._content(files[0]), stored.keeps_alpha))
        assert stored.grid is not None  # or it would not have been prepared
        frames = [decode(self._content(files[n])) for n in processor.frames_of(pieces, len(files))]
        return processor.video_inputs(frames, stored.grid)

    def _content(self, file: StoredFile) -> bytes:
        if file.path is None:
            return bytes(file.content)
        path = remapped(file.path, self._path_map)
        try:
            content = read_file(path)
        except InputError as error:
            raise InputError(
                f"{error}; restore it, or pass --data-path-map OLD=NEW if the images have moved"
            ) from None
        if digest_of(content) != file.digest:
            raise InputError(f"{path} has changed; restore it, or prepare the data again")
        return content
