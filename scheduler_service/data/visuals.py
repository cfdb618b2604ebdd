"""The images and videos of a sample, described without their pixels."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_service.errors import InputError

Load = Callable[[Sequence[int]], Mapping[str, Any]]

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Visual:
    """One image or video.

    It consists of *pieces*, each of which the vision tower attends over by itself. An image is one
    piece, and a video has one for each temporal step. All of them fill equally many placeholders.
    A video without a `grid` has a piece for each frame, and may end in one further placeholder, as
    LLaVA-OneVision's does.

    Attributes:
        token_positions: The indices of its placeholder tokens in the sample, in ascending order.
        patches: For each piece, its number of the tower's own tokens.
        load: Decodes the pieces with these ascending numbers, and returns what the model's
            processor makes of them: `pixel_values`, also for a video, and any `image_sizes`,
            `batch_num_images` or `image_grid_thw`. Only the rank that encodes them calls it.
        source: What errors call it, such as "image 2 in row 51 of chats.arrow".
        grid: Its size in patches (time, height, width), if the processor gives `image_grid_thw`.
            `pixel_values` then has a row for each patch.
        seconds_per_piece: A video's `second_per_grid_ts`.
        digest: Stands for its content. Without one, it equals no other visual.
    """

    token_positions: NDArray[np.int64]
    patches: tuple[int, ...]
    load: Load
    source: str = "an image"
    grid: tuple[int, int, int] | None = None
    is_video: bool = False
    seconds_per_piece: float | None = None
    digest: str | None = None

    def __post_init__(self) -> None:
        pieces, tokens = len(self.patches), len(self.token_positions)
        if not 0 < pieces <= tokens or tokens % pieces > int(self.is_by_frame):
            raise InputError(
                f"{self.source} has {tokens} placeholder tokens for {pieces} pieces; "
                "give each piece the same number, and at least one"
            )
        if self.grid and self.patches != (self.grid[1] * self.grid[2],) * self.grid[0]:
            raise InputError(
                f"{self.source} has a grid of {self.grid} and patches {self.patches}; give "
                "height × width patches for each step in time"
            )

    @property
    def kind(self) -> str:
        return "video" if self.is_video else "image"

    @property
    def is_by_frame(self) -> bool:
        """Whether it is a video that the model encodes frame by frame, and apart from images."""
        return self.is_video and self.grid is None

    @property
    def identity(self) -> Hashable:
        """Equal for two visuals only if they give the same features and positions."""
        return self.digest or id(self), self.patches, self.grid, self.seconds_per_piece


def patches_of(visuals: Sequence[Visual]) -> list[int]:
    """The size of each of their pieces, as the planner takes them."""
    return [size for visual in visuals for size in visual.patches]


def placeholders(
    tokens: NDArray[np.int64], token_id: int, counts: Sequence[int]
) -> list[NDArray[np.int64]]:
    """The `token_positions` of visuals that fill `counts` placeholders each, one after another.

    The text of its error completes a sentence about the sample.
    """
    positions = np.flatnonzero(tokens == token_id)
    if len(positions) != sum(counts):
        raise InputError(
            f"has {len(positions)} placeholder tokens (id {token_id}), and its pixels fill "
            f"{sum(counts)}; use the model's own processor, and do not truncate inside an image"
        )
    return np.split(positions, np.cumsum(counts)[:-1]) if len(counts) else []


class BarePlaceholders:
    """Finds a model's placeholder tokens where no image or video fills them.

    Attributes:
        token_ids: Those of the transformers config that it is made from. A text model has none.
    """

    def __init__(self, config: Any = None) -> None:
        has_tower = getattr(config, "vision_config", None) is not None
        ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video"))
        self.token_ids: list[int] = [each for each in ids if has_tower and each is not None]
        self._has_warned = False

    def token_positions(
        self, tokens: NDArray[Any], visuals: Sequence[Visual] = ()
    ) -> NDArray[np.int64]:
        is_bare = np.zeros(len(tokens), np.bool_)
        for token_id in self.token_ids:
            is_bare |= tokens == token_id
        for visual in visuals:
            is_bare[visual.token_positions] = False
        return np.flatnonzero(is_bare)

    def count(self, tokens: NDArray[Any], visuals: Sequence[Visual]) -> int:
        return len(self.token_positions(tokens, visuals)) if self.token_ids else 0

    def warn_once(self, sample: str, count: int, fix: str) -> None:
        """It is no error, as a text may quote the token."""
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s has %d of the model's placeholder tokens without an image or a video, and they "
                "are trained on as text. If its pixels were dropped, %s. Later samples like it are "
                "not reported",
                *(sample, count, fix),
            )
