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
        unit = stream.time_base
    if first is None or not (keys and shown):
        raise InputError("it has no frame that FFmpeg can decode")
    starts, ends = np.array(sorted(shown), np.int64).T
    begin, end = (int(each) * unit.numerator / unit.denominator for each in (starts[0], ends.max()))
    if len(starts) == 1 or end <= begin:
        raise InputError("it is a single image; give a video's frames as a list of their own")
    (height, width), fps = _upright(first).shape[:2], len(starts) / (end - begin)
    if has_pts:
        return Timeline(height, width, fps, starts, np.array(sorted(keys)))
    with _video_stream(source) as stream:
        count = sum(1 for _ in stream.container.decode(stream))
    return Timeline(height, width, fps, np.arange(count), None)


def decode_frames(source: Source, frames: Sequence[StoredFrame]) -> Iterator[NDArray[np.uint8]]:
    """Yields each of these ascending frames, upright, as `[height, width, 3]`."""
    with _video_stream(source) as stream:
        for _, group in itertools.groupby(frames, lambda frame: frame.key_pts):
            wanted = list(group)
            decoded, pts, current = _from_key_frame(stream, wanted[0]), -math.inf, None
            for frame in wanted:
                while pts < frame.pts:
                    pts, current = next(decoded, (math.inf, None))
                if current is None:
                    raise InputError("it is damaged (frames are missing at its end)")
                yield _upright(current)


def _from_key_frame(stream: Any, frame: StoredFrame) -> Iterator[tuple[float, Any]]:
    """Decodes onwards from this frame's key frame, and gives each frame's `pts` with it."""
    container = stream.container
    if frame.key_pts is None:
        yield from enumerate(container.decode(stream))
        return
    # Some containers seek by presentation time, and some by decoding time, which is never later.
    container.seek(frame.key_dts, stream=stream)
    packets = itertools.dropwhile(
        lambda packet: not (packet.is_keyframe and packet.pts >= frame.key_pts),
        container.demux(stream),
    )
    if (key := next(packets, None)) is None or key.pts != frame.key_pts:
        raise InputError("it is damaged (a key frame is missing)")
    for packet in itertools.chain([key], packets):
        yield from ((each.pts, each) for each in packet.decode())


def _upright(frame: Any) -> NDArray[np.uint8]:
    pixels: NDArray[np.uint8] = frame.to_ndarray(format="rgb24", threads=1)
    return np.rot90(pixels, round(frame.rotation / 90))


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
            container.flags &= ~av.container.Flags.gen_pts.value  # FFmpeg would guess them
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"it is damaged, or no video ({error.strerror})") from None
