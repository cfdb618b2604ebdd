"""Gives the rows of prepared data their images and videos, on the ranks that train on them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from scheduler_service.data import Dataset, Row
from scheduler_service.data.opening import remapped
from scheduler_service.data.stored_visuals import StoredFile, StoredVisual
from scheduler_service.data.visuals import Visual
from scheduler_service.errors import InputError
from scheduler_service.images.files import decode, digest_of, read_file
from scheduler_service.images.processing import VisionProcessor
from scheduler_service.images.videos import decode_frames, sampled_digest
from scheduler_service.job import first_difference
from scheduler_service.text import plain

_Read = TypeVar("_Read")


class VisualRows:
    """Reads one dataset. Refuses a processor other than the one that it was prepared with."""

    def __init__(
        self, dataset: Dataset, processor: Any, path_map: Sequence[tuple[str, str]] = ()
    ) -> None:
        record = dataset.processor_record
        assert record is not None  # or the dataset has no images
        self._processor = VisionProcessor(processor, record["max_pixels"])
        if difference := first_difference(record["settings"], self._processor.settings):
            name, prepared, ours = difference
            raise InputError(
                f"{plain(dataset.ref.source.path)} was prepared for a processor whose {name} is "
                f"{prepared}, and this one's is {ours}; prepare it with this model's --processor"
            )
        self._dataset, self._path_map = dataset, path_map

    def read(self, row: int, start: int, length: int) -> Row:
        """No file is opened until a visual's `load` is called."""
        tokens, mask = self._dataset.read(row, start, length)
        positions, where = np.flatnonzero(tokens < 0), self._dataset.locate(row)
        tokens[positions] = ~tokens[positions]
        visuals, counts = [], {"image": 0, "video": 0}
        in_row = self._dataset.stored_visuals(row)
        is_alone = sum(stored.kind == "image" for stored in in_row) == 1
        for stored in in_row:
            counts[stored.kind] += 1
            if stored.stop <= start or stored.start >= start + length:
                continue
            source = f"{stored.kind} {counts[stored.kind]} in {where}"
            if stored.start < start or stored.stop > start + length:
                raise InputError(f"tokens {start} to {start + length} cut through {source}")
            first, stop = positions.searchsorted([stored.start - start, stored.stop - start])
            visuals.append(self._visual(stored, positions[first:stop], source, is_alone))
        if sum(len(each.token_positions) for each in visuals) != len(positions):
            raise InputError(f"{where} has placeholders without an image; prepare the data again")
        return Row(tokens, mask, visuals=visuals)

    def _visual(self, stored: StoredVisual, positions: Any, source: str, is_alone: bool) -> Visual:
        content = [file.digest for file in stored.files], stored.frames, stored.keeps_alpha
        is_video = stored.kind == "video"
        return Visual(
            positions,
            (stored.patches,) * stored.pieces,
            functools.partial(self._load_video, stored)
            if is_video
            else functools.partial(self._load_image, stored, is_alone),
            source,
            grid=stored.grid,
            is_video=is_video,
            seconds_per_piece=stored.seconds_per_piece,
            digest=digest_of(repr(content).encode()),
        )

    def _load_image(
        self, stored: StoredVisual, is_alone: bool, _pieces: Sequence[int]
    ) -> Mapping[str, Any]:
        image = decode(self._image_content(stored.files[0]), stored.keeps_alpha)
        return self._processor.image_inputs(image, is_alone)

    def _load_video(self, stored: StoredVisual, pieces: Sequence[int]) -> Mapping[str, Any]:
        """Shrinks each temporal step before it decodes the next, as frames may be large."""
        processor, count = self._processor, len(stored.frames or stored.files)
        steps = [processor.frames_of(piece, count) for piece in pieces]
        frames = self._frames(stored, [number for step in steps for number in step])
        pixels = [
            processor.step_pixels(list(itertools.islice(frames, len(step))), stored.grid)
            for step in steps
        ]
        return {"pixel_values": np.concatenate(pixels)}

    def _frames(self, stored: StoredVisual, numbers: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        if not stored.frames:
            return (np.asarray(decode(self._image_content(stored.files[n]))) for n in numbers)
        (file,) = stored.files
        source = file.content
        if file.path is not None:
            source = remapped(file.path, self._path_map)
            _check_unchanged(source, _read_or_advise(sampled_digest, source), file)
        return decode_frames(source, [stored.frames[number] for number in numbers])

    def _image_content(self, file: StoredFile) -> bytes:
        if file.path is None:
            return bytes(file.content)
        path = remapped(file.path, self._path_map)
        content = _read_or_advise(read_file, path)
        _check_unchanged(path, digest_of(content), file)
        return content


def _read_or_advise(read: Callable[[str], _Read], path: str) -> _Read:
    try:
        return read(path)
    except InputError as error:
        raise InputError(
            f"{error}; restore it, or pass --data-path-map OLD=NEW if the files have moved"
        ) from None


def _check_unchanged(path: str, digest: str, file: StoredFile) -> None:
    if digest != file.digest:
        raise InputError(f"{path} has changed; restore it, or prepare the data again")
