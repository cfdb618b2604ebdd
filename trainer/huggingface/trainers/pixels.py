"""Finds each image and video in what a collator has made of one row.

The text of an error completes a sentence about the row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scheduler_service.data.visuals import Visual, placeholders
from scheduler_service.errors import InputError

from ...loader.visuals import GRID, IMAGES_IN_SAMPLE, PIXELS, SIZES

VIDEO_PIXELS, VIDEO_GRID, SECONDS = "pixel_values_videos", "video_grid_thw", "second_per_grid_ts"
TYPES = "mm_token_type_ids"
# All that a collator may return besides the text.
PIXEL_FIELDS = (PIXELS, GRID, *SIZES, VIDEO_PIXELS, VIDEO_GRID, SECONDS, TYPES)

Tokens = NDArray[np.int64]


def visuals_in(batch: Mapping[str, Any], tokens: Tokens, config: Any, row: str) -> list[Visual]:
    """`batch` has the `PIXEL_FIELDS` that the row has, and `row` is what errors call it."""
    given = {name: torch.as_tensor(values) for name, values in batch.items()}
    visuals: list[Visual] = []
    if PIXELS in given and GRID not in given:
        visuals += _stacked_images(given, tokens, config, row)
    elif PIXELS in given:
        visuals += _on_grids("image", given[PIXELS], given[GRID], None, tokens, config, row)
    if VIDEO_PIXELS in given and VIDEO_GRID not in given:
        visuals += _stacked_videos(given[VIDEO_PIXELS], tokens, config, row)
    elif VIDEO_PIXELS in given:
        video = given[VIDEO_PIXELS], given[VIDEO_GRID], given.get(SECONDS)
        visuals += _on_grids("video", *video, tokens, config, row)
    return sorted(visuals, key=lambda visual: visual.token_positions[0])


def _on_grids(
    kind: str,
    pixels: Tensor,
    grids: Tensor,
    seconds: Tensor | None,
    tokens: Tokens,
    config: Any,
    row: str,
) -> Iterator[Visual]:
    """As Qwen's processors give them: a row of pixels for each patch."""
    pixels, shapes = pixels.flatten(0, -2), grids.reshape(-1, 3).tolist()
    sizes = list(map(math.prod, shapes))
    if len(pixels) != sum(sizes):
        raise InputError(
            f"has {len(pixels)} patches of {kind}, and grids of {sum(sizes)}; give them as the "
            "processor returns them"
        )
    merged = config.vision_config.spatial_merge_size**2
    token = getattr(config, f"{kind}_token_id")
    positions = placeholders(tokens, token, [size // merged for size in sizes])
    for number, own in enumerate(pixels.split(sizes)):
        steps, height, width = shapes[number]
        yield Visual(
            positions[number],
            (height * width,) * steps,
            functools.partial(_steps_of, own.unflatten(0, (steps, -1))),
            f"{kind} {number + 1} in {row}",
            grid=(steps, height, width),
            is_video=kind == "video",
            seconds_per_piece=None if seconds is None else seconds.flatten()[number].item(),
        )


def _steps_of(pixels: Tensor, steps: Sequence[int]) -> dict[str, Tensor]:
    return {PIXELS: (pixels if len(steps) == len(pixels) else pixels[list(steps)]).flatten(0, 1)}


def _stacked_images(
    given: Mapping[str, Tensor], tokens: Tokens, config: Any, row: str
) -> Iterator[Visual]:
    """As LLaVA's processor gives them: an entry for each image.

    If the tokens do not show where each image ends, all of them stay together as one piece.
    """
    inputs = {name: given[name] for name in (PIXELS, *SIZES) if name in given}
    count, held = len(inputs[PIXELS]), np.flatnonzero(tokens == config.image_token_id)
    # LLaVA-OneVision shrinks each of a sample's several images to one tile.
    are_untiled = count > 1 and len(inputs.get(IMAGES_IN_SAMPLE, ())) == 1
    have_one_size = len(inputs) == 1 or are_untiled
    if len(held) < count or (have_one_size and len(held) % count):
        raise _miscounted(len(held), count, "images")
    if are_untiled:
        inputs[IMAGES_IN_SAMPLE] = torch.full([count], count)
    runs = np.split(held, count if have_one_size else np.flatnonzero(np.diff(held) > 1) + 1)
    if len(runs) != count or any(len(each) != count for each in inputs.values()):
        patches = _patches_in(inputs[PIXELS], config)
        yield Visual(held, (patches,), functools.partial(_whole, inputs), f"the images in {row}")
        return
    for number, positions in enumerate(runs):
        own = {name: each[number : number + 1] for name, each in inputs.items()}
        patches, source = _patches_in(own[PIXELS], config), f"image {number + 1} in {row}"
        yield Visual(positions, (patches,), functools.partial(_whole, own), source)


def _stacked_videos(pixels: Tensor, tokens: Tokens, config: Any, row: str) -> Iterator[Visual]:
    """As LLaVA's processors give them: `[videos, frames, 3, height, width]`."""
    token = getattr(config, "video_token_id", None)
    if pixels.dim() != 5 or token is None:
        raise InputError(
            "has a video in a form that this model does not take; use the model's own processor, "
            "or give the frames as images"
        )
    held, (count, frames) = np.flatnonzero(tokens == token), pixels.shape[:2]
    if len(held) < count * frames or len(held) % count or len(held) // count % frames > 1:
        raise _miscounted(len(held), count * frames, "frames of video")
    for number, positions in enumerate(np.split(held, count)):
        yield Visual(
            positions,
            (_patches_in(pixels[number, 0], config),) * frames,
            functools.partial(_steps_of, pixels[number, :, None]),
            f"video {number + 1} in {row}",
            is_video=True,
        )


def _patches_in(pixels: Tensor, config: Any) -> int:
    values = 3 * math.prod(np.broadcast_to(config.vision_config.patch_size, 2))
    return max(int(pixels.numel() // values), 1)


def _miscounted(tokens: int, count: int, what: str) -> InputError:
    return InputError(
        f"has {tokens} placeholder tokens for {count} {what}; use the model's own processor, and "
        "do not truncate inside an image"
    )


def _whole(inputs: Mapping[str, Tensor], _pieces: Sequence[int]) -> Mapping[str, Tensor]:
    return inputs
