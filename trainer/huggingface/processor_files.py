"""Gives a saved vision-language model the processor that it was trained with."""

from __future__ import annotations

from pathlib import Path

from scheduler_service.prepare.chat_format import ProcessorFlags

from .source import Source, quietly

# A processor reads this file in preference to chat_template.jinja.
OLD_TEMPLATE = "chat_template.json"
# Older checkpoints keep these parts in files of their own, and older programs read only those.
_PART_FILES = {
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
PROCESSOR_FILES = ("processor_config.json", *_PART_FILES.values(), OLD_TEMPLATE)


def processor_files(source: Source) -> dict[str, bytes]:
    """They are copied, as loading them takes packages that training on text does without."""
    with source.reading("the settings", "repair or remove that file"):
        return {
            name: path.read_bytes() for name, path in source.find_together(PROCESSOR_FILES).items()
        }


def install_processor_flags(flags: ProcessorFlags, folder: Path) -> None:
    """Has the processor in `folder` size images and sample video as `dyncp prepare` did."""
    if flags == ProcessorFlags():
        return
    from scheduler_service.images import processing  # needs Pillow

    with quietly():
        processor = processing.load_processor(str(folder))
        if flags.max_pixels is not None:
            processing.limit_pixels(processor.image_processor, flags.max_pixels)
        if flags.video_fps is not None and hasattr(processor, "video_processor"):
            processing.sample_at(processor.video_processor, flags.video_fps)
        processor.save_pretrained(folder)
        if any((folder / file).exists() for file in _PART_FILES.values()):
            for part in filter(None, (getattr(processor, name, None) for name in _PART_FILES)):
                part.save_pretrained(folder)
