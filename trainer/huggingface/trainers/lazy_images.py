"""Images that know their size from a file's header, and are decoded only when that is needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from scheduler_service.errors import InputError
from scheduler_service.images.files import SIDEWAYS, read_file, read_header

from ... import host_exchange as exchange
from ...agreement import Agreement

# In other formats, decoding may change the mode that the header gives.
_KINDS = (Image.Image, JpegImageFile, MpoImageFile, PngImageFile, WebPImageFile, BmpImageFile)
_TURNED_BY_ALL_DECODERS = (JpegImageFile, PngImageFile)  # torchvision turns no others
_RECORD = np.dtype(
    {
        "names": ["key", "width", "height", "mode", "kind", "digest"],
        "formats": ["u8", "u4", "u4", "S4", "u1", "u8"],
    }
)


class ChangedFile(InputError):
    """A file's content is not what was measured."""


class Header(NamedTuple):
    """Of an image once it is turned upright. `kind` is the index of its class in `_KINDS`."""

    width: int
    height: int
    mode: str
    kind: int
    digest: int = 0


def header_of(content: bytes) -> Header | None:
    """None unless it is an image whose header tells what every decoder will give."""
    try:
        width, height, mode, kind, orientation = read_header(content)
    except InputError:  # the collator gets the file as it is, and says what is wrong with it
        return None
    is_turned_alike = orientation not in SIDEWAYS or issubclass(kind, _TURNED_BY_ALL_DECODERS)
    if kind not in _KINDS or not is_turned_alike:
        return None
    # `datasets` makes a plain image of a file that has any orientation.
    return Header(width, height, mode, _KINDS.index(kind) if orientation is None else 0)


def key_of(path: str) -> int:
    return xxhash.xxh3_64_intdigest(path.encode(errors="surrogateescape"))


class FileIndex:
    """The headers and digests of the files that measuring has read, in 29 bytes for each.

    So a rank can collate a row without opening its files.
    """

    def __init__(self) -> None:
        self._columns: Mapping[str, Any] = {"key": np.zeros(0, np.uint64)}
        self._unshared = bytearray()

    def header(self, path: str, *, remember: bool) -> Header | None:
        """Reads a file that is not in the index. None unless it is a local image file."""
        key, keys = np.uint64(key_of(path)), self._columns["key"]
        if (at := keys.searchsorted(key)) < len(keys) and keys[at] == key:
            width, height, mode, *others = (self._columns[n][at].item() for n in Header._fields)
            return Header(width, height, mode.decode(), *others)
        try:
            content = Path(path).read_bytes()
        except (OSError, ValueError):
            return None  # such as a URL. The collator will fetch it, or say that it is missing
        if (header := header_of(content)) is None:
            return None
        header = header._replace(digest=xxhash.xxh3_64_intdigest(content))
        if remember:
            self._unshared += np.array((key, *header), _RECORD).tobytes()
        return header

    def share(self, agreement: Agreement) -> None:
        """Collective. The index becomes all that any rank has been told to remember."""
        own = torch.from_numpy(np.frombuffer(self._unshared, np.uint8).copy())
        everyone = exchange.concatenate(agreement, own, agreement.gather(len(own)), ["uint8"])
        records = everyone.numpy().view(_RECORD)
        order = np.unique(records["key"], return_index=True)[1]
        self._columns = {name: records[name][order] for name in ("key", *Header._fields)}
        self._unshared = bytearray()


@dataclass
class ImageSource:
    """Where an image comes from. Its fields can be sent to another rank.

    Attributes:
        digest: The content that the file at `path` must have.
        has_feature: The Image feature of `datasets` decodes it, in `feature_mode` if that is set.
            Otherwise the processor is given its path.
    """

    path: str | None
    content: bytes | None = None
    digest: int | None = None
    has_feature: bool = False
    feature_mode: str | None = None

    def open(self) -> Any:
        """The decoded image, or the path for the processor, which has a decoder of its own."""
        if not self.path or self.content is not None:
            return self._decoded(self.content)
        content = read_file(self.path)
        if xxhash.xxh3_64_intdigest(content) != self.digest:
            raise ChangedFile(f"{self.path} has changed since it was measured; restore it")
        if not self.has_feature:
            return self.path
        image = self._decoded(content)
        if hasattr(image, "filename"):  # as if `datasets` had opened the file itself
            image.filename = self.path
        return image

    def _decoded(self, content: bytes | None) -> Any:
        import datasets

        stored = {"path": self.path, "bytes": content}
        return datasets.Image(self.feature_mode).decode_example(stored)


@dataclass(frozen=True)
class PendingImage:
    """A source, and the calls of Pillow's methods that the collator has made on it so far.

    Attributes:
        size, mode, kind: Those of the real image. `kind` is its class.
        decoded: Holds the source once it is decoded. All images made from one source share it.
    """

    source: ImageSource
    size: tuple[int, int]
    mode: str
    kind: type[Image.Image]
    edits: Sequence[tuple[str, Sequence[Any]]] = ()
    decoded: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, source: ImageSource, header: Header) -> PendingImage:
        mode = source.feature_mode or header.mode
        kind = _KINDS[header.kind] if mode == header.mode else Image.Image
        return cls(source, (header.width, header.height), mode, kind)

    def edited(self, method: str, *arguments: Any, **changes: Any) -> PendingImage:
        return replace(self, kind=Image.Image, edits=(*self.edits, (method, arguments)), **changes)

    def open(self) -> Any:
        """What the plain collator would hold. The caller may change it in place."""
        if not self.decoded:
            self.decoded.append(self.source.open())
        image = self.decoded[0]
        if not self.edits and isinstance(image, Image.Image):
            self.decoded[0] = image.copy()
        return with_edits(image, self.edits)


def with_edits(image: Any, edits: Sequence[Sequence[Any]]) -> Any:
    for method, arguments in edits:
        image = getattr(image, method)(*arguments)
    return image


class LazyImage(Image.Image):
    """Gives its size, mode and class, and puts off `convert`, `resize` and `copy`.

    Any other use decodes it, and it then becomes the real image. So a collator never has to run
    twice, which would draw its random augmentation again.
    """

    pending: PendingImage

    def __init__(self, pending: PendingImage) -> None:
        object.__setattr__(self, "pending", pending)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # which `isinstance` and Pillow's `==` ask for
            return self.pending.kind
        if name in _KNOWN_UNDECODED:
            return object.__getattribute__(self, name)
        return getattr(_decode(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_decode(self), name, value)

    @property
    def size(self) -> tuple[int, int]:
        return self.pending.size

    @property
    def mode(self) -> str:
        return self.pending.mode

    def convert(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or args not in (("RGB",), ("RGBA",), ("L",)):
            return _decode(self).convert(*args, **kwargs)
        return LazyImage(self.pending.edited("convert", *args, mode=args[0]))

    def resize(self, size: Any, resample: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_plain = len(size) == 2 and all(type(side) is int and side > 0 for side in size)
        if args or kwargs or not is_plain:
            return _decode(self).resize(size, resample, *args, **kwargs)
        return LazyImage(self.pending.edited("resize", tuple(size), resample, size=tuple(size)))

    def copy(self) -> Any:
        return LazyImage(self.pending.edited("copy"))

    def __deepcopy__(self, _memo: object) -> Any:
        return LazyImage(self.pending)


_KNOWN_UNDECODED = frozenset(
    {"pending", "size", "width", "height", "mode", "convert", "resize", "copy", "__deepcopy__"}
    | {"model_dump"}  # no image has it, but a chat template looks for it in every part of a message
)


def _decode(lazy: LazyImage) -> Image.Image:
    """Turns it into the decoded image, in place, as Pillow's own stub images do."""
    real = lazy.pending.open()
    object.__setattr__(lazy, "__dict__", vars(real))
    object.__setattr__(lazy, "__class__", type(real))
    return lazy
