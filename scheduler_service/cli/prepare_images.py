"""The flags of `dyncp prepare` for images and video."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from scheduler_service import architectures
from scheduler_service.costs.files import load_model_config
from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of, positive_float, positive_int

if TYPE_CHECKING:
    from scheduler_service.prepare.visuals import VisualReader


class ImageSetup(NamedTuple):
    """`record` is the JSON by which the output names the processor's settings."""

    processor: Any
    reader: VisualReader
    record: str


def add_image_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("images and video, with --processor").add_argument
    add("--image-root", metavar="DIR", help="where paths start (default: the input file's folder)")
    add("--max-pixels", type=positive_int, metavar="N", help="shrink larger images to this")
    add("--video-fps", type=positive_float, metavar="X", help="frames that the model sees a second")
    add("--decode-images", action="store_true", help="find damaged files now, and not in training")


def image_setup(args: argparse.Namespace) -> ImageSetup | None:
    if args.processor is None:
        for name in ("image_root", "max_pixels", "video_fps", "decode_images"):
            if getattr(args, name):
                raise InputError(f"{flag_of(name)} needs --processor in place of --tokenizer")
        return None
    try:
        from scheduler_service.images.processing import VisionProcessor, load_processor
        from scheduler_service.prepare.visuals import VisualReader
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed; run: pip install 'dyncp[images]'"
        ) from None
    processor = load_processor(args.processor)
    vision = VisionProcessor(processor, args.max_pixels)
    folder = Path(args.processor)
    if not folder.is_dir() or (folder / "config.json").exists():
        architectures.refuse(architectures.image_obstacles(load_model_config(args.processor)))
    vision.check(counts_images=True)
    root = args.image_root and str(Path(args.image_root).expanduser().absolute())
    record = json.dumps({"settings": vision.settings, "max_pixels": args.max_pixels})
    return ImageSetup(
        processor, VisualReader(vision, root, args.video_fps, args.decode_images), record
    )
