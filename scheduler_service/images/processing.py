"""A model's processor, taken apart: tokens from sizes alone, and pixels one image at a time."""

from __future__ import annotations

import copy
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image
from transformers.image_utils import SizeDict

from scheduler_service.errors import InputError

_PIXELS, _GRID, _VIDEO_PIXELS = "pixel_values", "image_grid_thw", "pixel_values_videos"
_REMEMBERED_SIZES, _REMEMBERED_VIDEOS = 4096, 64
_PROBES = (90, 140), (150, 60)
# All that decides the tokens or the pixels. Data records these, so the list is ours, and not
# whatever a version of transformers happens to save.
_OWN_SETTINGS = (
    *("image_token_id", "video_token_id", "patch_size", "spatial_merge_size"),
    *("vision_feature_select_strategy", "num_additional_image_tokens"),
    *("num_image_tokens", "vision_aspect_ratio"),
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


def limit_pixels(image_processor: Any, max_pixels: int) -> None:
    """Has one of Qwen's image processors shrink larger images to `max_pixels`."""
    least = min(image_processor.size["shortest_edge"], max_pixels)
    image_processor.size = SizeDict(shortest_edge=least, longest_edge=max_pixels)


def sample_at(video_processor: Any, fps: float) -> None:
    """Has a video processor take `fps` frames from each second of a video."""
    vars(video_processor).update(do_sample_frames=True, fps=fps, num_frames=None)


class VisionProcessor:
    """Wraps a processor of transformers, which it leaves as it is. Threads may share it.

    `max_pixels` replaces the limit to which one of Qwen's processors shrinks an image.

    `is_alone` says whether an image is the only one in its sample. Only LLaVA-OneVision's processor
    cares: it cuts such an image into tiles, and shrinks any other to one tile.
    """

    def __init__(self, processor: Any, max_pixels: int | None = None) -> None:
        kind = settings_of(processor)["image_processor"]["type"]
        self._has_grid = kind == "Qwen2VLImageProcessor"
        self._counts_images = kind == "LlavaOnevisionImageProcessor"
        if max_pixels is not None:
            if not self._has_grid:
                raise InputError(
                    f"a {type(processor).__name__} has no limit of pixels to set; drop --max-pixels"
                )
            processor = copy.copy(processor)
            processor.image_processor = copy.copy(processor.image_processor)
            limit_pixels(processor.image_processor, max_pixels)
        self.processor, self.settings = processor, settings_of(processor)
        self.image = functools.lru_cache(_REMEMBERED_SIZES)(self._image)
        self.video = functools.lru_cache(_REMEMBERED_VIDEOS)(self._video)

    def check(self, *, counts_images: bool = False) -> None:
        """Refuses a processor whose results cannot be had one image at a time, from its size.

        `counts_images` says that the caller will pass `is_alone`.
        """
        processor, blanks = self.processor, [Image.new("RGB", (w, h)) for h, w in _PROBES]
        kind = self.settings["type"]
        try:
            text = f"{processor.image_token} a {processor.image_token}"
            whole = processor(images=[blanks], text=[text])["input_ids"][0]
            extents = [self.image(*size, not counts_images) for size in _PROBES]
            expanded, _ = self.expand(text, extents, [])
            names = set(self.image_inputs(blanks[0]))
        except Exception as error:  # each processor is a program of its own
            raise InputError(
                f"data cannot be prepared for {kind}, as it does not take one image at a time "
                f"(the check on blank images failed with {type(error).__name__}: {error}); choose "
                "a model of another family"
            ) from None
        known = {_PIXELS, _GRID, "image_sizes", *["batch_num_images"] * counts_images}
        if others := names - known:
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

    def image_inputs(self, image: Image.Image, is_alone: bool = True) -> Mapping[str, Any]:
        """What the vision tower takes of one image."""
        if is_alone or not self._counts_images:
            return dict(self.processor(images=[image], return_tensors="np"))
        pair = self.processor(images=[[image, Image.new("RGB", (8, 8))]], return_tensors="np")
        return {name: values[:1] for name, values in pair.items()}

    def sample_frames(self, total: int, fps: float, wanted_fps: float | None) -> tuple[int, ...]:
        """The numbers of the frames that the processor takes from a video file.

        `total` and `fps` are the file's. `wanted_fps` replaces the processor's own way of sampling.
        """
        from transformers.video_utils import VideoMetadata

        own = copy.copy(self._video_processor)
        if wanted_fps is not None:
            sample_at(own, wanted_fps)
        if not own.do_sample_frames:
            return tuple(range(total))
        metadata = VideoMetadata(total, fps, duration=total / fps)
        try:
            indices = own.sample_frames(metadata, num_frames=own.num_frames, fps=own.fps)
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"the processor cannot sample its {total} frames ({error})") from None
        # A rounding error in Qwen2-VL's sampler can add an index past the end.
        return tuple(np.minimum(np.asarray(indices), total - 1).tolist())

    def frames_of(self, piece: int, frames: int) -> list[int]:
        """The frames in one temporal step of a video. The last is repeated to fill its step."""
        each = self._video_processor.temporal_patch_size if self._has_grid else 1
        return [min(piece * each + n, frames - 1) for n in range(each)]

    def step_pixels(self, frames: Sequence[NDArray[np.uint8]], grid: Sequence[int] | None) -> Any:
        """The `pixel_values` of one temporal step, from frames of `[height, width, 3]`."""
        import torch
        from transformers.video_processing_utils import BaseVideoProcessor

        own = self._video_processor
        video = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).contiguous()
        options = {"input_data_format": "channels_first", "do_sample_frames": False}
        if grid is None:
            return own(videos=[video], **options)[_VIDEO_PIXELS][0]
        # Qwen's processors choose the size by the length of the whole video.
        size = SizeDict(height=grid[1] * own.patch_size, width=grid[2] * own.patch_size)
        resized = BaseVideoProcessor.resize(own, video[None], size, own.resample)[0]
        return own(videos=[resized], do_resize=False, **options)[_VIDEO_PIXELS]

    @property
    def _video_processor(self) -> Any:
        if not (own := getattr(self.processor, "video_processor", None)):
            raise InputError(f"a {self.settings['type']} takes no video; give the frames as images")
        return own

    def _image(self, height: int, width: int, is_alone: bool = True) -> Extent:
        """Qwen's tokens follow by arithmetic. Others' are counted on a blank image of that size."""
        processor, own = self.processor, self.processor.image_processor
        if self._has_grid:
            grid = 1, *self._grid_of(height, width)
            text = processor.replace_image_token({_GRID: np.array([grid])}, image_idx=0)
            return Extent(text, text.count(processor.image_token), (math.prod(grid),), grid)
        is_cropped = getattr(own, "do_center_crop", None) and not hasattr(
            own, "image_grid_pinpoints"
        )
        is_one_tile = self._counts_images and not is_alone
        if (is_cropped or is_one_tile) and (height, width) != _PROBES[0]:
            return self.image(*_PROBES[0], is_alone)
        try:
            output = self.image_inputs(Image.new("RGB", (width, height)), is_alone)
        except ValueError as error:  # as when a thin image shrinks to no height
            raise InputError(f"the processor refuses its size ({error})") from None
        text = processor.replace_image_token(output, image_idx=0)
        tokens = text.count(processor.image_token)
        return Extent(text, tokens, (self._patches_in(output[_PIXELS].shape) or tokens,))

    def _patches_in(self, shape: Sequence[int]) -> int:
        """Of pixels whose shape ends in (3, height, width). 0 if the processor does not say."""
        if side := getattr(self.processor, "patch_size", None):
            return int(math.prod(shape) // (3 * side * side))
        return math.prod(shape[:-3]) * (getattr(self.processor, "num_image_tokens", None) or 0)

    def _grid_of(self, height: int, width: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        own = self.processor.image_processor
        limits = own.size["shortest_edge"], own.size["longest_edge"]
        try:
            sides = smart_resize(height, width, own.patch_size * own.merge_size, *limits)
        except ValueError as error:
            raise InputError(f"the processor refuses its size ({error})") from None
        return sides[0] // own.patch_size, sides[1] // own.patch_size

    def _video(
        self, height: int, width: int, total: int, fps: float, sampled: tuple[int, ...]
    ) -> Extent:
        """Of a video of `total` frames at the rate `fps`, of which the model sees `sampled`."""
        try:
            if self._has_grid:
                return self._video_on_grid(height, width, total, fps, sampled)
            return self._video_by_frame(height, width, len(sampled))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"the processor refuses its size ({error})") from None

    def _video_by_frame(self, height: int, width: int, frames: int) -> Extent:
        """Runs the processor on one blank frame."""
        frame = self.step_pixels([np.zeros((height, width, 3), np.uint8)], None)
        pixels = frame.expand(1, frames, *frame.shape[1:])
        text = self.processor.replace_video_token({_VIDEO_PIXELS: pixels}, video_idx=0)
        tokens = text.count(self.processor.video_token)
        return Extent(text, tokens, (self._patches_in(frame.shape) or tokens // frames,) * frames)

    def _video_on_grid(
        self, height: int, width: int, total: int, fps: float, sampled: Sequence[int]
    ) -> Extent:
        """Runs the processor on a tensor that has a shape and no values."""
        import torch

        processor = self.processor
        blank = torch.empty(len(sampled), 3, height, width, dtype=torch.uint8, device="meta")
        metadata = {"total_num_frames": total, "fps": fps, "frames_indices": list(sampled)}
        skipped = dict.fromkeys(("do_sample_frames", "do_rescale", "do_normalize"), False)
        output = processor(
            videos=[blank],
            video_metadata=[metadata],
            return_metadata=True,
            input_data_format="channels_first",
            **skipped,
        )
        text = processor.replace_video_token(output, video_idx=0)
        steps, *sides = map(int, output["video_grid_thw"][0])
        seconds = float(output["second_per_grid_ts"][0]) if "second_per_grid_ts" in output else None
        patches, grid = (sides[0] * sides[1],) * steps, (steps, sides[0], sides[1])
        return Extent(text, text.count(processor.video_token), patches, grid, seconds)
