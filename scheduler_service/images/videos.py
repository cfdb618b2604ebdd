"""Reads video files, a few frames at a time.

A processor of transformers lists a file's frames, samples some by their numbers, and decodes those.
Here the list is made once, when the data is prepared, and the sampled frames' time stamps are kept.
A rank then seeks straight to the frames that it encodes.

Frames are counted, timed and turned as in torchcodec, which the processors use. We use PyAV,
because its wheel holds FFmpeg and works with any build of torch.
"""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from scheduler_service.data.stored_visuals import StoredFrame
from scheduler_service.errors import DyncpError, InputError
from scheduler_service.images.files import opening

# Prepared data holds digests that were made with these, so they can never change.
_DIGEST_BLOCKS, _BLOCK_BYTES = 16, 2**14

Source = Any
"""A video file's path as a string, or its content as bytes or an Arrow buffer."""


class Timeline(NamedTuple):
    """A video's frames, without their pixels. Time stamps are in the stream's time base.

    Attributes:
        height, width: Of an upright frame.
        fps: The average rate.
        pts: Each frame's presentation time stamp, in ascending order.
        keys: A row for each key frame, with its presentation and its decoding time stamp. None
            if the file lacks presentation times. `pts` then numbers the frames.
    """

    height: int
    width: int
    fps: float
    pts: NDArray[np.int64]
    keys: NDArray[np.int64] | None

    def frames_at(self, indices: Sequence[int]) -> list[StoredFrame]:
        pts = self.pts[list(indices)]
        if self.keys is None:
            return [StoredFrame(number, None, None) for number in pts.tolist()]
        keys = self.keys[(self.keys[:, 0].searchsorted(pts, "right") - 1).clip(0)]
        return [StoredFrame(*stamps) for stamps in np.column_stack([pts, keys]).tolist()]


def sampled_digest(source: Source) -> str:
    """Of the file's size and of evenly spaced blocks, which cover all of a file up to 256 KiB.

    Every rank that decodes a few frames checks it, so it must not read a large file whole.
    """
    with (
        opening(source if isinstance(source, str) else "its bytes"),
        Path(source).open("rb") if isinstance(source, str) else pa.BufferReader(source) as file,
    ):
        size = file.seek(0, io.SEEK_END)
        state = xxhash.xxh3_128(size.to_bytes(8, "little"))
        for block in range(_DIGEST_BLOCKS):
            file.seek(block * max(size - _BLOCK_BYTES, 0) // (_DIGEST_BLOCKS - 1))
            state.update(file.read(_BLOCK_BYTES))
    return state.hexdigest()


def scan(source: Source) -> Timeline:
    """Reads all packets. Decodes only the first frame, as PyAV shows a rotation nowhere else.

    AVI and MPEG files do not say when a reordered frame is shown. Such a video is decoded whole.
    """
    shown, keys, first, has_pts = [], [], None, True
    with _video_stream(source) as stream:
        size = stream.width, stream.height
        for packet in stream.container.demux(stream):
            first = first or next(iter(packet.decode()), None)
            if not packet.size:  # it marks the end
                continue
            if packet.is_corrupt:
                raise InputError("it is damaged (a frame is incomplete)")
            has_pts &= packet.pts is not None
            if (pts := packet.dts if packet.pts is None else packet.pts) is None:
                raise InputError("its frames have no time stamps; convert it to MP4")
            if packet.is_keyframe:
                keys.append((pts, pts if packet.dts is None else packet.dts))
            if not packet.is_discard:  # a clip that was cut keeps packets from before its start
                shown.append((pts, pts + (packet.duration or 0)))
        if first is None or not (keys and shown):
            raise InputError("it has no frame that FFmpeg can decode")
        unit, (height, width) = stream.time_base, _pixels(first, size).shape[:2]
    starts, ends = np.array(sorted(shown), np.int64).T
    begin, end = (int(each) * unit.numerator / unit.denominator for each in (starts[0], ends.max()))
    if len(starts) == 1 or end <= begin:
        raise InputError("it is a single image; give a video's frames as a list of their own")
    fps = len(starts) / (end - begin)
    if has_pts:
        return Timeline(height, width, fps, starts, np.array(sorted(keys)))
    with _video_stream(source) as stream:
        count = sum(1 for _ in stream.container.decode(stream))
    return Timeline(height, width, fps, np.arange(count), None)


def decode_frames(source: Source, frames: Sequence[StoredFrame]) -> Iterator[NDArray[np.uint8]]:
    """Yields each of these ascending frames, upright, as `[height, width, 3]`."""
    done = 0
    if frames[0].key_pts is not None:
        with _video_stream(source) as stream:
            size = stream.width, stream.height
            for frame in _by_seeking(stream, frames):
                yield _pixels(frame, size)
                done += 1
    if done < len(frames):
        with _video_stream(source) as stream:
            size = stream.width, stream.height
            yield from (_pixels(frame, size) for frame in _from_start(stream, frames[done:]))


def _by_seeking(stream: Any, frames: Sequence[StoredFrame]) -> Iterator[Any]:
    """Stops early at a frame that does not come out after its key frame.

    That happens in H.264 with intra refresh, where a picture is whole only many frames later.
    """
    for _, group in itertools.groupby(frames, lambda frame: frame.key_pts):
        wanted = list(group)
        decoded = ((each.pts, each) for each in _from_key_frame(stream, wanted[0]))
        for frame, (pts, found) in zip(wanted, _first_at_or_after(wanted, decoded), strict=True):
            if pts != frame.pts:
                return
            yield found


def _from_start(stream: Any, frames: Sequence[StoredFrame]) -> Iterator[Any]:
    """As in torchcodec, a packet that gives no picture stands for the next one that does."""
    is_numbered = frames[0].key_pts is None
    decoded = enumerate(stream.container.decode(stream))
    timed = ((number if is_numbered else each.pts, each) for number, each in decoded)
    for _, found in _first_at_or_after(frames, timed):
        if found is None:
            raise InputError("it is damaged (frames are missing at its end)")
        yield found


def _first_at_or_after(
    wanted: Sequence[StoredFrame], decoded: Iterator[tuple[float, Any]]
) -> Iterator[tuple[float, Any]]:
    """For each wanted frame, a decoded one with its `pts`. That frame is None past the end."""
    pts, current = -math.inf, None
    for frame in wanted:
        while pts < frame.pts:
            pts, current = next(decoded, (math.inf, None))
        yield pts, current


def _from_key_frame(stream: Any, frame: StoredFrame) -> Iterator[Any]:
    """Decodes onwards from this frame's key frame."""
    # Some containers seek by presentation time, and some by decoding time, which is never later.
    stream.container.seek(frame.key_dts, stream=stream)
    packets = itertools.dropwhile(
        lambda packet: not (packet.is_keyframe and packet.pts >= frame.key_pts),
        stream.container.demux(stream),
    )
    if (key := next(packets, None)) is None or key.pts != frame.key_pts:
        raise InputError("it is damaged (a key frame is missing)")
    for packet in itertools.chain([key], packets):
        yield from packet.decode()


def _pixels(frame: Any, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Upright, in RGB. `size` is the stream's width and height before any frame was decoded."""
    if (frame.width, frame.height) != size:
        raise InputError(
            f"its size changes from {size[0]} × {size[1]} to {frame.width} × {frame.height}; "
            "encode it again at one size"
        )
    plain = _without_chroma_tags(frame) if frame.format.name.startswith("yuv") else frame
    pixels: NDArray[np.uint8] = plain.to_ndarray(format="rgb24", interpolation="BICUBIC", threads=1)
    return np.rot90(pixels, round(frame.rotation / 90))


def _without_chroma_tags(frame: Any) -> Any:
    """A copy that says neither that it is interlaced nor where its chroma samples lie.

    torchcodec ignores both. PyAV heeds them, which gives other colours at edges, and has no way to
    clear them. Its filter graphs could ignore them, but only the garbage collector frees those.
    """
    copy = type(frame)(frame.width, frame.height, frame.format.name)
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    for planes in zip(copy.planes, frame.planes, strict=True):
        new, old = (np.frombuffer(each, np.uint8).reshape(each.height, -1) for each in planes)
        width = min(new.shape[1], old.shape[1])  # each pads its rows in its own way
        is_bottom_up = planes[1].line_size < 0
        new[:, :width] = old[:: -1 if is_bottom_up else 1, :width]
    return copy


@contextmanager
def _video_stream(source: Source) -> Iterator[Any]:
    try:
        import av
    except ModuleNotFoundError:  # it is no fault of one row, which could be skipped
        raise DyncpError("video files need PyAV; run: pip install 'dyncp[images]'") from None
    file = source if isinstance(source, str) else pa.BufferReader(source)
    try:
        with av.open(file, "r", metadata_errors="ignore") as container:
            if (stream := container.streams.best("video")) is None:
                raise InputError("it has no video stream")
            if stream.codec_context is None:
                raise InputError("FFmpeg has no decoder for it; convert it to H.264")
            container.flags &= ~av.container.Flags.gen_pts.value  # FFmpeg would guess them
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"it is damaged, or no video ({error.strerror})") from None
