"""What prepared data says of its images and videos: where they lie in its rows, and in files.

In `input_ids`, a placeholder token is stored as its bitwise complement, which is negative. So
whatever reads the tokens without the images fails, and does not train on bare placeholders.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

COLUMN = "dyncp_visuals"
_POSITION_BITS = 31

Ints = NDArray[np.int64]


class StoredFile(NamedTuple):
    """A file, by its absolute `path` or else its `content`, which is like bytes.

    `digest` is an image's `images.files.digest_of`, or a video's `images.videos.sampled_digest`.
    """

    path: str | None
    content: Any
    digest: str


class StoredFrame(NamedTuple):
    """A frame of a video file, by time stamps in its stream's time base.

    Attributes:
        pts: When it is shown.
        key_pts, key_dts: When the key frame that its decoding starts from is shown and decoded.
            They are None if the file lacks such times. `pts` is then the frame's number.
    """

    pts: int
    key_pts: int | None
    key_dts: int | None


class StoredVisual(NamedTuple):
    """One entry of a row's column `COLUMN`. `Visual` explains the fields that it also has.

    Attributes:
        kind: "image" or "video".
        start, stop: Its tokens in the row, with any markers and time stamps around them.
        patches: Of each piece.
        keeps_alpha: As for `images.files.decode`.
        files: The image, the video file, or an image for each frame of the video.
        frames: Those that were sampled from a video file. Otherwise there are none.
    """

    kind: str
    start: int
    stop: int
    pieces: int
    patches: int
    grid: tuple[int, int, int] | None
    seconds_per_piece: float | None
    keeps_alpha: bool
    files: Sequence[StoredFile]
    frames: Sequence[StoredFrame] = ()


def keys_of(rows: NDArray[Any] | int, positions: NDArray[Any] | int) -> Ints:
    """One number for a token, which ascends with its row and then with its position."""
    return np.asarray((np.asarray(rows, np.int64) << _POSITION_BITS) + positions)


@dataclass(frozen=True, eq=False)
class VisualIndex:
    """All that sampling and planning need of a dataset's visuals, with an entry for each.

    `starts` and `stops` are `keys_of` the tokens.
    """

    starts: Ints
    stops: Ints
    pieces: NDArray[np.int32]
    patches: NDArray[np.int32]

    def rows(self) -> Ints:
        """Those that have any."""
        return np.unique(self.starts >> _POSITION_BITS)

    def cuts(self, rows: Ints, positions: Ints) -> Ints:
        """Moves each position that lies inside a visual back to that visual's start."""
        keys = keys_of(rows, positions)
        last = self.starts.searchsorted(keys) - 1
        is_inside = (last >= 0) & (self.stops[last] > keys)
        return np.asarray(positions - is_inside * (keys - self.starts[last]))

    def pieces_in(self, rows: Ints, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """How many pieces each of some samples has, and the patches of them all, in order."""
        firsts, stops = (
            self.starts.searchsorted(keys_of(rows, each)) for each in (starts, starts + lengths)
        )
        counts = stops - firsts
        chosen = np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())
        pieces = self.pieces[chosen]
        totals = np.bincount(np.repeat(np.arange(len(rows)), counts), pieces, len(rows))
        return totals.astype(np.int64), np.repeat(self.patches[chosen], pieces).astype(np.int64)
