"""Runs TRL's collator for images without decoding them.

That collator hands a row's images to the processor as they are, so their tokens follow from their
sizes. It is given a blank stand-in for each file. The file itself is decoded later, and only by the
rank that encodes it.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import datasets
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers.image_utils import make_flat_list_of_images

from scheduler_service.data import Visual
from scheduler_service.data.visuals import placeholders
from scheduler_service.errors import InputError
from scheduler_service.images.files import digest_of, is_turned_alike, read_file, upright_size
from scheduler_service.images.processing import Extent, VisionProcessor

_FILE = "dyncp_file"


class _File(NamedTuple):
    """`stored` is a path, or the bytes and path that the Image feature of `datasets` keeps."""

    stored: Any
    extent: Extent
    digest: str


class _MustDecode(Exception):
    """The row has an image that is not in its column of images, or whose header is not enough."""


class UndecodedImages:
    """One dataset and its collator. The text of an error completes a sentence about the row."""

    def __init__(self, dataset: datasets.Dataset, collator: Any) -> None:
        """Raises `InputError` if either is of a kind whose images must be decoded."""
        self._column = "image" if "image" in dataset.features else "images"
        feature = dataset.features.get(self._column)
        self._feature = getattr(feature, "feature", feature)
        is_decodable = isinstance(self._feature, datasets.Image) and self._feature.decode
        if dataset.format["type"] or not (
            is_decodable or isinstance(self._feature, datasets.Value)
        ):
            raise InputError("its images are transformed, or are neither files nor paths")
        self._processor = VisionProcessor(collator.processor)
        self._processor.check()
        self._collator, self._texts = collator, dataset.remove_columns(self._column)
        self._images = dataset.select_columns(self._column).with_format("arrow")

    def example(self, row: int) -> dict[str, Any] | None:
        """The row with stand-ins for its images, or None if one of them must be decoded."""
        stored = self._images[row][self._column][0].as_py()
        try:
            if isinstance(stored, list):
                return {**self._texts[row], self._column: list(map(self._stand_in, stored))}
            return {**self._texts[row], self._column: self._stand_in(stored)}
        except _MustDecode:
            return None

    def collate(self, example: Any) -> tuple[dict[str, Any], list[_File]] | None:
        """The batch without pixels, and its images. None if its messages hold other images."""
        files: list[_File] = []

        def expand(images: Any, **_: Any) -> tuple[dict[str, Any], list[str]]:
            flat: Any = make_flat_list_of_images(images)
            found: list[Any] = [getattr(image, "info", {}).get(_FILE) for image in flat]
            if None in found:
                raise _MustDecode
            files.extend(found)
            return {}, [file.extent.text for file in found]

        collator = copy.copy(self._collator)
        collator.processor = copy.copy(collator.processor)
        collator.processor._process_images = expand
        try:
            batch = dict(collator([example]))
        except _MustDecode:
            return None
        return None if "pixel_values" in batch else (batch, files)

    def visuals(self, files: Sequence[_File], tokens: NDArray[np.int64], row: str) -> list[Visual]:
        token = self._processor.processor.image_token_id
        positions = placeholders(tokens, token, [file.extent.tokens for file in files])
        return [
            Visual(
                positions[number],
                file.extent.patches,
                functools.partial(self._load, file.stored),
                f"image {number + 1} in {row}",
                grid=file.extent.grid,
                digest=file.digest,
            )
            for number, file in enumerate(files)
        ]

    def _stand_in(self, stored: Any) -> Image.Image:
        content, path = (
            (stored["bytes"], stored["path"]) if type(stored) is dict else (None, stored)
        )
        is_file = isinstance(path, str) and os.path.isfile(path)  # noqa: PTH113 (it may be base64)
        if content is None and not is_file:
            raise _MustDecode  # the collator then fetches it, or says that it is missing
        try:
            file: bytes = read_file(path) if content is None else content
            if content is None and not is_turned_alike(file):
                raise _MustDecode
            extent = self._processor.image(*upright_size(file))
        except InputError as error:
            raise InputError(f"has an image that cannot be read: {error}") from None
        image = Image.new("1", (1, 1))
        image.info[_FILE] = _File(stored, extent, digest_of(file))
        return image

    def _load(self, stored: Any, _pieces: Sequence[int]) -> Mapping[str, Any]:
        is_path = isinstance(stored, str)
        return self._processor.image_inputs(
            stored if is_path else self._feature.decode_example(stored)
        )
