"""Reads image files: their size from the header, and their pixels as transformers loads them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from scheduler_service.errors import InputError

SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
# A PNG file may keep its orientation behind the pixels, in a chunk with one of these names.
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def read_file(path: str) -> bytes:
    with opening(path):
        return Path(path).read_bytes()


@contextmanager
def opening(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"cannot open {path} ({getattr(error, 'strerror', error)})") from None


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


class FileHeader(NamedTuple):
    """What a file says of its image. The size is the one that it has once it is turned upright.

    Attributes:
        kind: The class that Pillow opens it as.
        orientation: From its EXIF data, if it has one.
    """

    width: int
    height: int
    mode: str
    kind: type[Image.Image]
    orientation: int | None


def read_header(content: bytes) -> FileHeader:
    """Does not decode the pixels."""
    with _explaining(), Image.open(io.BytesIO(content)) as image:
        (width, height), orientation = image.size, _orientation_of(image, content)
        if orientation in SIDEWAYS and image.format != "TIFF":  # whose size Pillow has turned
            width, height = height, width
        return FileHeader(width, height, image.mode, type(image), orientation)


def upright_size(content: bytes) -> tuple[int, int]:
    """The height and width that `decode` will give, without decoding the pixels."""
    header = read_header(content)
    return header.height, header.width


def _orientation_of(image: Image.Image, content: bytes) -> int | None:
    if image.format == "PNG" and not any(name in content for name in _PNG_METADATA):
        return None  # Pillow would decode it to look for EXIF data
    orientation: int | None = image.getexif().get(ExifTags.Base.Orientation)
    return orientation


def decode(content: bytes, keep_alpha: bool = False) -> Image.Image:
    """The image, turned upright.

    A processor drops the transparency of a file that it opens itself. One that `datasets` has
    opened keeps it, and the processor then puts white behind it.
    """
    with _explaining(), Image.open(io.BytesIO(content)) as image:
        upright = ImageOps.exif_transpose(image)
        return upright if keep_alpha else upright.convert("RGB")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InputError("it is in no image format that Pillow reads") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(f"it is damaged ({error})") from None
