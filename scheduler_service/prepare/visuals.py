"""Measures a chat's images and videos, and gives them their tokens."""

from __future__ import annotations

import base64
import binascii
import functools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scheduler_service.data import Row
from scheduler_service.data.stored_visuals import StoredFile, StoredFrame, StoredVisual
from scheduler_service.errors import InputError
from scheduler_service.images.files import decode, digest_of, read_file, upright_size
from scheduler_service.images.processing import Extent, VisionProcessor
from scheduler_service.images.videos import decode_frames, sampled_digest, scan
from scheduler_service.prepare.chats.media import Medium
from scheduler_service.prepare.encoding import Passage

_REMEMBERED_VIDEOS = 64  # several rows often ask about one video


class Measured(NamedTuple):
    kind: str
    extent: Extent
    files: list[StoredFile]
    keeps_alpha: bool = False
    frames: Sequence[StoredFrame] = ()


class VisualReader:
    """The fields of its constructor are the flags of the same names."""

    def __init__(
        self,
        processor: VisionProcessor,
        image_root: str | None = None,
        video_fps: float | None = None,
        decode_images: bool = False,
    ) -> None:
        self._processor, self._own = processor, processor.processor
        self._root, self._fps, self._decodes = image_root, video_fps, decode_images
        self._tokens = {"image": self._own.image_token}
        if token := getattr(self._own, "video_token", None):
            self._tokens["video"] = token
        markers = "<|vision_start|>", "<|vision_end|>"
        self._opening, self._closing = map(self._own.tokenizer.get_added_vocab().get, markers)
        self._video_at = functools.lru_cache(_REMEMBERED_VIDEOS)(self._video_file)

    def measure(self, media: Sequence[Medium], input_file: str) -> list[Measured]:
        """Reads each file for its digest and its size, without decoding it."""
        root, found = self._root or input_file.rpartition("/")[0], []
        is_alone = sum(medium.kind == "image" for medium in media) == 1
        for medium in media:
            try:
                if medium.kind == "image":
                    found.append(self._image(medium.source, root, is_alone))
                else:
                    found.append(self._video(medium, root))
            except InputError as error:
                number = 1 + sum(each.kind == medium.kind for each in found)
                raise InputError(f"{medium.kind} {number}: {error}") from None
        return found

    def expand(self, passage: Passage, found: list[Measured]) -> tuple[Passage, list[Measured]]:
        """The passage with all tokens of its visuals, and those in the order that it has them."""
        by_kind = {kind: [m for m in found if m.kind == kind] for kind in ("image", "video")}
        for kind, token in self._tokens.items():
            if (count := passage.text.count(token)) != len(by_kind[kind]):
                raise InputError(
                    f"it has {len(by_kind[kind])} {kind}s, and its text with the chat template has "
                    f"{count} times {token}; name each {kind} once, in a turn that the "
                    "template shows it in"
                )
        extents = ([each.extent for each in own] for own in by_kind.values())
        text, spans = self._processor.expand(passage.text, *extents)

        def moved(at: int) -> int:
            before = [each for each in spans if each["span"][1] <= at]
            return at + (before[-1]["new_span"][1] - before[-1]["span"][1] if before else 0)

        targets = passage.targets and [(moved(start), moved(end)) for start, end in passage.targets]
        # As in the processor's `apply_chat_template`.
        is_framed = passage.is_chat and not text.startswith(self._own.tokenizer.bos_token or "\0")
        expanded = replace(passage, text=text, targets=targets, is_framed=is_framed)
        return expanded, [by_kind[each["type"]].pop(0) for each in spans]

    def stored(self, row: Row, found: Sequence[Measured]) -> tuple[Row, list[StoredVisual]]:
        """The tokenized row and its visuals, in the form that the output holds them."""
        tokens, tokenizer = row.tokens, self._own.tokenizer
        ids = tokenizer.convert_tokens_to_ids(list(self._tokens.values()))
        positions = np.flatnonzero(np.isin(tokens, ids))
        if len(positions) != sum(each.extent.tokens for each in found):
            raise InputError(f"the tokenizer does not make one token of {self._tokens['image']}")
        visuals, used, stop = [], 0, 0
        for kind, extent, files, keeps_alpha, frames in found:
            token = self._tokens[kind]
            before, after = (
                len(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False))
                for text in (extent.text.partition(token)[0], extent.text.rpartition(token)[2])
            )
            start = max(int(positions[used]) - before, stop)
            start -= start > stop and int(tokens[start - 1]) == self._opening
            used += extent.tokens
            stop = min(
                int(positions[used - 1]) + 1 + after, *positions[used : used + 1], len(tokens)
            )
            stop += tokens[stop : stop + 1].tolist() == [self._closing]
            sizes = len(extent.patches), extent.patches[0], extent.grid, extent.seconds_per_piece
            visuals.append(StoredVisual(kind, start, int(stop), *sizes, keeps_alpha, files, frames))
        tokens[positions] = ~tokens[positions]
        return row, visuals

    def _image(self, source: Any, root: str, is_alone: bool) -> Measured:
        file, size = self._image_file(source, root)
        extent = self._processor.image(*size, is_alone)
        return Measured("image", extent, [file], keeps_alpha=isinstance(source, dict))

    def _video(self, medium: Medium, root: str) -> Measured:
        source, fps = medium.source, self._fps if medium.fps is None else medium.fps
        if fps is not None and (type(fps) not in (int, float) or not 0 < fps < math.inf):
            raise InputError(f"its 'fps' is {fps!r}; write a number above 0")
        if isinstance(source, list) and source:
            return self._frame_list(source, fps, root)
        if (content := _content_of(source)) is not None:
            return self._video_file(content, fps)
        return self._video_at(_path_of(source, root), fps)

    def _video_file(self, source: str | bytes, fps: float | None) -> Measured:
        path = source if isinstance(source, str) else None
        with _advising_root():
            digest = sampled_digest(source)
        with _naming(path):
            video = scan(source)
        total = len(video.pts)
        sampled = self._processor.sample_frames(total, video.fps, fps)
        extent = self._processor.video(video.height, video.width, total, video.fps, sampled)
        frames = video.frames_at(sampled)
        if self._decodes:
            with _naming(path):
                deque(decode_frames(source, frames), maxlen=0)
        file = StoredFile(path, None if path else source, digest)
        return Measured("video", extent, [file], frames=frames)

    def _frame_list(self, frames: list[Any], fps: float | None, root: str) -> Measured:
        try:
            files, sizes = zip(*(self._image_file(frame, root) for frame in frames), strict=True)
        except InputError as error:
            raise InputError(
                f"{error}. A list holds the frames of one video; video files go in a column "
                "'videos', or one in each part"
            ) from None
        for number, (height, width) in enumerate(sizes, 1):
            if (height, width) != sizes[0]:
                raise InputError(
                    f"frame {number} is {width} × {height}, and frame 1 {sizes[0][1]} × "
                    f"{sizes[0][0]}; give all frames one size"
                )
        if fps is None:
            raise InputError(
                "its frames per second are not given; write a number in its part's or its row's "
                "'fps', or pass --video-fps"
            )
        extent = self._processor.video(*sizes[0], len(files), float(fps), tuple(range(len(files))))
        return Measured("video", extent, list(files))

    def _image_file(self, source: Any, root: str) -> tuple[StoredFile, tuple[int, int]]:
        path, content = None, _content_of(source)
        if content is None:
            path = _path_of(source, root)
            with _advising_root():
                content = read_file(path)
        with _naming(path):
            size = upright_size(content)
            if self._decodes:
                decode(content)
        return StoredFile(path, None if path else content, digest_of(content)), size


@contextmanager
def _advising_root() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}; --image-root says where paths start") from None


@contextmanager
def _naming(path: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot read {path or 'its bytes'}, as {error}") from None


def _content_of(source: Any) -> bytes | None:
    """The file's bytes if the row itself holds them, and None if it has a path."""
    if isinstance(source, dict) and (source.get("bytes") or source.get("path")):
        source = source.get("bytes") or source["path"]
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str) or not source:
        raise InputError(f"{source!r:.60} is neither a path nor a file's bytes; write its path")
    if not source.startswith("data:"):
        return None
    try:
        return base64.b64decode(source.partition("base64,")[2])
    except binascii.Error as error:
        raise InputError(f"its data: URL is not valid base64 ({error})") from None


def _path_of(source: Any, root: str) -> str:
    name = (source["path"] if isinstance(source, dict) else source).removeprefix("file://")
    if "://" in name:
        raise InputError(f"{name:.80} is a URL; download the files, and give their paths")
    if "://" in root and not Path(name).is_absolute():
        raise InputError(f"{name:.80} would lie under {root}; give a local folder as --image-root")
    path = str(Path(root, name))
    try:
        path.encode()  # as the output holds it
    except UnicodeEncodeError:
        raise InputError(f"the path {path!a} is not valid UTF-8; rename it") from None
    return path
