"""Data with images and video, as the first release with format 2 prepared it, must always open.

The files in format_2/ must never be written again.
"""

from pathlib import Path
from shutil import copytree

import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor
from transformers.image_utils import load_image

from scheduler_service.prepare.chat_format import ProcessorFlags, chat_format_of
from tests.prepare.images import chat, save_processor
from tests.prepare.test_images import assert_as_processor, opened, rows_of
from tests.prepare.videos import with_transformers_own_pyav_reader

STORED = Path(__file__).with_name("format_2")
PREPARED_IN = "/tmp/chats"


def check_stored_data(folder):
    stored = copytree(STORED, folder / "stored")
    dataset = opened(stored / "chats.arrow")
    chat_format = chat_format_of([dataset.ref])
    assert dataset.ref.fingerprint == "f4fc6b4041c3c9ff8ad228487a534d71"
    assert chat_format.processor == ProcessorFlags(max_pixels=100, video_fps=1.5)

    processor = AutoProcessor.from_pretrained(save_processor(folder / "processor", "qwen2_5_vl"))
    processor.chat_template = chat_format.template
    rows = rows_of(stored / "chats.arrow", processor, [(PREPARED_IN, str(stored))])
    by_path, as_bytes, from_file, from_frames = rows

    photo, shrunk = str(stored / "clear.png"), {"size": {"shortest_edge": 16, "longest_edge": 100}}
    for row, image in (by_path, load_image(photo)), (as_bytes, Image.open(photo).copy()):
        assert_as_processor(row, processor, chat({"type": "image", "image": image}), **shrunk)
    with with_transformers_own_pyav_reader():
        video = {"type": "video", "video": str(stored / "clip.mp4")}
        assert_as_processor(from_file, processor, chat(video), fps=1.5)
    video = {"type": "video", "video": np.stack([load_image(photo)] * 3)}
    metadata = {"total_num_frames": 3, "fps": 1.5, "frames_indices": [0, 1, 2]}
    assert_as_processor(from_frames, processor, chat(video), video_metadata=[metadata])


@pytest.mark.slow
def test_stored_data_gives_what_the_processor_gives(vision_ranks, tmp_path):
    vision_ranks.run(1, check_stored_data, tmp_path)
