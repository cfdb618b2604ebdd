"""A model's processor, taken apart: tokens from sizes alone, and pixels one image at a time."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

from scheduler_service.errors import InputError

_PIXELS, _GRID = "pixel_values", "image_grid_thw"
_REMEMBERED_SIZES = 4096
_PROBES = (90, 140), (150, 60)
# All that decides the tokens or the pixels. Data records these, so the list is ours, and not
# whatever a version of transformers happens to save.
_OWN_SETTINGS = (
    *("image_token_id", "video_token_id", "patch_size", "spatial_merge_size"),
    *("vision_feature_select_strategy", "num_additional_image_tokens"),
)
_PIXEL_SETTINGS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "image_grid_pinpoints"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
    *("patch_size", "temporal_patch_size", "merge_size", "cap_pixels_per_frame"),
)


class Extent(NamedTuple):
    """What an image or a video takes in a sample. The last three fields are as in `Visual`.

    Attributes:
        text: What replaces its placeholder in a rendered chat.
        tokens: How many placeholder tokens that has.
    """

    text: str
    tokens: int
    patches: tuple[int, ...]
    grid: tuple[int, int, int] | None = None
    seconds_per_piece: float | None = None


def load_processor(name: str) -> Any:
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, KeyError, ImportError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"cannot load the processor of {name} ({cause}); give a vision-language model's name "
            "on the hub, or a folder written by save_pretrained"
        ) from None
    return processor


def settings_of(processor: Any) -> dict[str, Any]:
    """JSON that is equal for two processors that differ at most in their backend's rounding.

    Raises `InputError` for one that takes no images.
    """
    if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
        raise InputError(
            f"a {type(processor).__name__} is no processor of images and text; give that of a "
            "vision-language model, as AutoProcessor loads it"
        )

    def chosen(part: Any, names: Sequence[str]) -> dict[str, Any]:
        values = {name: getattr(part, name) for name in names if getattr(part, name, None)}
        return {"type": type(part).__name__.removesuffix("Pil"), **values}

    settings = chosen(processor, _OWN_SETTINGS)
    for name in ("image_processor", "video_processor"):
        if part := getattr(processor, name, None):
            settings[name] = chosen(part, _PIXEL_SETTINGS)
    return dict(json.loads(json.dumps(settings, default=dict)))


class VisionProcessor:
    """Wraps a processor of transformers. Threads may share it.

    `max_pixels` replaces the limit to which one of Qwen's processors shrinks an image.
    """

    def __init__(self, processor: Any, max_pixels: int | None = None) -> None:
        self.processor, self.settings = processor, settings_of(processor)
        self._has_grid = self.settings["image_processor"]["type"] == "Qwen2VLImageProcessor"
        self._options: dict[str, Any] = {}
        if max_pixels is not None:
            if not self._has_grid:
                raise InputError(
                    f"a {self.settings['type']} has no limit of pixels to set; drop --max-pixels"
                )
            least = min(processor.image_processor.size["shortest_edge"], max_pixels)
            self._options = {"size": {"shortest_edge": least, "longest_edge": max_pixels}}
        self.image = functools.lru_cache(_REMEMBERED_SIZES)(self._image)
        self.video = functools.lru_cache(_REMEMBERED_SIZES)(self._video)

    def check(self) -> None:
        """Refuses a processor whose results cannot be had one image at a time, from its size."""
        processor, blanks = self.processor, [Image.new("RGB", (w, h)) for h, w in _PROBES]
        kind = self.settings["type"]
        try:
            text = f"{processor.image_token} a {processor.image_token}"
            whole = processor(images=[blanks], text=[text], **self._options)["input_ids"][0]
            expanded, _ = self.expand(text, [self.image(*size) for size in _PROBES], [])
            names = set(self.image_inputs(blanks[0]))
        except Exception as error:  # each processor is a program of its own
            raise InputError(
                f"data cannot be prepared for a {kind}, as it does not take one image at a time "
                f"({error!r}); choose a model of another family"
            ) from None
        if others := names - {_PIXELS, _GRID, "image_sizes"}:
            raise InputError(f"a {kind} gives {min(others)!r}, which prepared data cannot carry")
        if list(whole) != processor.tokenizer(expanded)["input_ids"]:
            raise InputError(f"the tokens that a {kind} gives an image do not follow from its size")

    def expand(
        self, text: str, images: Sequence[Extent], videos: Sequence[Extent]
    ) -> tuple[str, list[dict[str, Any]]]:
        """The text as the processor tokenizes it, and each placeholder's `span` and `new_span`."""
        replacements = ([each.text for each in kind] for kind in (images, videos))
        texts, spans = self.processor.get_text_with_replacements([text], *replacements)
        return texts[0], spans[0]

    def image_inputs(self, image: Image.Image) -> Mapping[str, Any]:
        """What the vision tower takes of one image."""
        return dict(self.processor(images=[image], return_tensors="np", **self._options))

    def frames_of(self, pieces: Sequence[int], frames: int) -> list[int]:
        """The frames of a video's temporal steps. The last is repeated to fill its step."""
        each = self.processor.video_processor.temporal_patch_size
        return [min(piece * each + n, frames - 1) for piece in pieces for n in range(each)]

    def video_inputs(self, frames: Sequence[Image.Image], grid: Sequence[int]) -> Mapping[str, Any]:
        """The same for some temporal steps, in the size that the whole video has."""
        import torch
        from transformers.image_utils import SizeDict
        from transformers.video_processing_utils import BaseVideoProcessor

        own = self.processor.video_processor
        size = SizeDict(height=grid[1] * own.patch_size, width=grid[2] * own.patch_size)
        pixels = np.stack([np.asarray(frame) for frame in frames])
        video = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
        resized = BaseVideoProcessor.resize(own, video[None], size, own.resample)[0]
        fixed = {"do_resize": False, "do_sample_frames": False}
        output = own(videos=[resized], input_data_format="channels_first", **fixed)
        return {_PIXELS: output["pixel_values_videos"]}

    def _image(self, height: int, width: int) -> Extent:
        """Qwen's tokens follow by arithmetic. Others' are counted on a blank image of that size."""
        processor, own = self.processor, self.processor.image_processor
        if self._has_grid:
            grid = 1, *self._patches_of(height, width)
            text = processor.replace_image_token({_GRID: np.array([grid])}, image_idx=0)
            return Extent(text, text.count(processor.image_token), (math.prod(grid),), grid)
        is_cropped = getattr(own, "do_center_crop", None) and not hasattr(
            own, "image_grid_pinpoints"
        )
        if is_cropped and (height, width) != _PROBES[0]:
            return self.image(*_PROBES[0])
        try:
            output = self.image_inputs(Image.new("RGB", (width, height)))
        except ValueError as error:  # as when a thin image shrinks to no height
            raise InputError(f"the processor refuses its size ({error})") from None
        text = processor.replace_image_token(output, image_idx=0)
        tokens, side = text.count(processor.image_token), getattr(processor, "patch_size", None)
        patches = output[_PIXELS].size // (3 * side * side) if side else tokens
        return Extent(text, tokens, (patches,))

    def _patches_of(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        own = self.processor.image_processor
        size = self._options.get("size", own.size)
        limits = size["shortest_edge"], size["longest_edge"]
        try:
            sides = smart_resize(height, width, own.patch_size * own.merge_size, *limits)
        except ValueError as error:
            raise InputError(f"the processor refuses its size ({error})") from None
        return sides[0] // own.patch_size, sides[1] // own.patch_size

    def _video(self, frames: int, height: int, width: int, fps: float) -> Extent:
        """Runs the processor on a tensor that has a shape and no values. It takes every frame."""
        processor = self.processor
        if not (self._has_grid and getattr(processor, "video_processor", None)):
            raise InputError(
                f"videos are prepared only for Qwen's processors, and not for a "
                f"{self.settings['type']}; give the frames as images"
            )
        import torch

        blank = torch.empty(frames, 3, height, width, dtype=torch.uint8, device="meta")
        metadata = {"total_num_frames": frames, "fps": fps, "frames_indices": list(range(frames))}
        skipped = dict.fromkeys(("do_sample_frames", "do_rescale", "do_normalize"), False)
        try:
            output = processor(
                videos=[blank],
                video_metadata=[metadata],
                return_metadata=True,
                input_data_format="channels_first",
                **skipped,
            )
        except ValueError as error:
            raise InputError(f"the processor refuses its size ({error})") from None
        text = processor.replace_video_token(output, video_idx=0)
        steps, *sides = map(int, output["video_grid_thw"][0])
        seconds = float(output["second_per_grid_ts"][0]) if "second_per_grid_ts" in output else None
        patches, grid = (sides[0] * sides[1],) * steps, (steps, sides[0], sides[1])
        return Extent(text, text.count(processor.video_token), patches, grid, seconds)
