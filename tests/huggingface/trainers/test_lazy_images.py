"""Whatever a collator does, putting off its images' decoding must not change what it gives."""

import functools
import itertools
import os
import tempfile
import threading
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps, JpegImagePlugin, PngImagePlugin

from tests.huggingface.trainers import test_images
from tests.huggingface.trainers.test_image_collators import collate, editing, image_rows
from tests.huggingface.trainers.test_images import build, decoded_jpegs, make_data
from tests.huggingface.vision import make_processor
from trainer.huggingface.trainers import lazy_images
from trainer.huggingface.trainers.rows import without_padding
from trainer.loader.visuals import batched

# The first two are checked against decoded images. Few collators below treat them specially.
SHOWN = [[0], [0, 1], [2], [4], [3], [5], [1, 0, 1, 0], [], [2, 3, 4], [6], [7], [6, 6, 6]]
PROCESSOR, IS_DARK = None, False

photos = test_images.photos


@pytest.fixture(scope="module")
def files(photos, tmp_path_factory):
    """The photos, and then a JPEG and a PNG file without EXIF data."""
    folder, image = tmp_path_factory.mktemp("bare"), Image.open(photos[0]).convert("RGB")
    paths = [str(folder / name) for name in ("6.jpg", "7.png")]
    for path in paths:
        image.save(path, exif=b"")
    return [*photos, *paths]


def choose_shade(rows):
    global IS_DARK
    IS_DARK = len(rows[0]["images"]) > 2


class WithGlobals:
    def collate(self, rows):
        choose_shade(rows)
        edit = (lambda image: image.convert("L")) if IS_DARK else (lambda image: image)
        return collate(rows, PROCESSOR, edit)

    __call__ = collate


def with_globals(processor):
    globals().update(PROCESSOR=processor, IS_DARK=False)
    return WithGlobals().collate


class WithSteps:
    """Its steps are bound to it, and one of them leaves a note for the rest of the call."""

    def __init__(self, processor):
        self.processor, self.is_dark, self.steps = processor, False, [self.choose_shade]

    def choose_shade(self, rows):
        self.is_dark = len(rows[0]["images"]) > 2

    def __call__(self, rows):
        for step in self.steps:
            step(rows)
        return collate(
            rows, self.processor, lambda each: each.convert("L") if self.is_dark else each
        )


def setting(**settings):
    """Rows with many images get these settings of the image processor."""

    def collator(processor, rows):
        changes = settings if len(rows[0]["images"]) > 2 else {}
        with mock.patch.dict(vars(processor.image_processor), changes):
            return collate(rows, processor)

    return lambda processor: functools.partial(collator, processor)


def after_the_processor(change):
    def collator(processor, rows):
        batch = collate(rows, processor)
        if "pixel_values" in batch:
            change(batch, rows[0]["images"])
        return batch

    return lambda processor: functools.partial(collator, processor)


def copy_pixels(batch, _images):
    batch["pixel_values"] = torch.tensor(batch["pixel_values"])


def mask_by_pixels(batch, images):
    if len(images) > 2 and batch["pixel_values"].abs().mean() > 0.1:
        batch["labels"][:, -3:] = -100


def reverse_pixels(batch, images):
    if len(images) > 2:
        batch["pixel_values"] = batch["pixel_values"].flip(-1)


def draw_on(image):
    if image.mode != "RGB":
        image = image.convert("RGB")
        ImageDraw.Draw(image).line((0, 0, 9, 9), "red", 3)
    return image


def mirroring(kind):
    """A file with an EXIF orientation is a plain image, once `datasets` has turned it."""
    return editing(lambda image: ImageOps.mirror(image) if isinstance(image, kind) else image)


def without_repeats(processor):
    def collator(rows):
        kept = []
        for image in rows[0]["images"]:
            kept += [image] * (image not in kept)
        return collate([rows[0] | {"images": kept}], processor)

    return collator


def caching(processor):
    cache = {}

    def collator(rows):
        if (key := str(rows[0]["messages"])) not in cache:
            cache[key] = collate(rows, processor)
        return cache[key]

    return collator


def through_files(processor):
    numbers = itertools.count()

    def collator(rows):
        with tempfile.TemporaryDirectory() as folder:

            def saved(image):
                image.save(path := f"{folder}/{next(numbers)}.png")
                return path

            return collate(rows, processor, saved)

    return collator


COLLATORS = {
    "a global that a helper sets": with_globals,
    "an attribute that a step sets": WithSteps,
    "other means for some rows": setting(image_mean=(0.0, 0.0, 0.0)),
    "fewer tiles for some rows": setting(image_grid_pinpoints=[[8, 8]]),
    "a copy of the pixels": after_the_processor(copy_pixels),
    "labels from the pixels": after_the_processor(mask_by_pixels),
    "other pixels for some rows": after_the_processor(reverse_pixels),
    "an edit that comes too late": after_the_processor(lambda _, shown: shown[0].thumbnail((2, 2))),
    "drawing": editing(draw_on),
    "EXIF": editing(lambda each: ImageOps.flip(each) if "exif" in each.info else each),
    "contrast": editing(lambda each: ImageEnhance.Contrast(each.convert("RGB")).enhance(2)),
    "the class of PNG files": mirroring(PngImagePlugin.PngImageFile),
    "the class of JPEG files": mirroring(JpegImagePlugin.JpegImageFile),
    "no repeats": without_repeats,
    "a cache": caching,
    "temporary files": through_files,
}


def assert_same(sample, theirs):
    assert sample.tokens.tolist() == theirs["input_ids"][0].tolist()
    assert sample.loss_mask.tolist() == (theirs["labels"][0] != -100).tolist()
    loaded = [visual.load([0]) for visual in sample.visuals]
    ours = batched([{name: torch.as_tensor(each[name]) for name in each} for each in loaded])
    for name in {"pixel_values", "image_sizes"} & set(theirs):
        assert torch.equal(ours[name], theirs[name])


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:Palette images")
@pytest.mark.parametrize("make", COLLATORS.values(), ids=COLLATORS)
def test_each_row_is_what_the_collator_gives_on_decoded_images(files, make):
    data, plain = make_data(files, shown=SHOWN), make(make_processor("llava_next"))
    expected = [plain([row]) for row in data]
    rows = image_rows(data, make(make_processor("llava_next")))
    for row, theirs in [*enumerate(expected)] * 2:
        assert_same(rows.read(row)[0], theirs)


def test_a_class_that_uses_a_global_processor_decodes_nothing(photos):
    rows = image_rows(
        make_data(photos, shown=[[0]] * 2), with_globals(make_processor("llava_next")).__self__
    )
    rows.read(0)  # which is checked
    with decoded_jpegs() as decoded:
        assert rows.read(1)[0].visuals and not decoded


def test_a_change_to_the_processor_holds_for_later_rows_only(photos):
    data, processor = make_data(photos, shown=[[0]] * 3), make_processor("llava_next")
    collator = functools.partial(collate, processor=processor)
    rows, pairs = image_rows(data, collator), []
    for row, pinpoints in enumerate([[[8, 16]], [[8, 16]], [[8, 8]]]):
        if row:
            processor.image_processor.image_grid_pinpoints = pinpoints
        pairs.append((rows.read(row)[0], collator([data[row]])))
    for pair in pairs:
        assert_same(*pair)


def test_a_dataset_may_get_another_transform_during_the_run(photos):
    data = make_data(photos, shown=[[0]]).with_transform(lambda batch: batch)
    collator = functools.partial(collate, processor=make_processor("llava_next"))
    rows = image_rows(data, collator)
    data.set_transform(lambda batch: batch | {"images": [[ImageOps.mirror(batch["images"][0][0])]]})
    assert_same(rows.read(0)[0], collator([data[0]]))


def test_a_collator_that_pads_to_a_multiple_shares_its_state_with_the_callbacks():
    class Padding:
        def __init__(self):
            self.pad_to_multiple_of, self.strength, self.calls = 8, 0, 0

        def __call__(self, _rows):
            self.calls += 1
            return self.pad_to_multiple_of, self.strength

    unpadded = without_padding(collator := Padding())
    collator.strength = 1
    assert unpadded([]) == (None, 1) and collator([]) == (8, 1) and collator.calls == 2


def test_threads_run_an_own_collator_in_turn(tmp_path, photos):
    """The original's workers each have a copy, so it need not be safe for threads."""
    busy, overlaps = threading.Lock(), []

    def exclusive(processor):
        def collator(rows):
            overlaps.append(busy.locked())
            with busy:
                return collate(rows, processor, ImageOps.mirror)

        return collator

    data = make_data(photos, shown=[[0, 1]] * 8)
    with mock.patch.dict(os.environ):
        settings = {"max_steps": 2, "dataloader_num_workers": 4, "budget": 1000}
        build(tmp_path, "llava", data, collator=exclusive, **settings).train()
    assert overlaps and not any(overlaps)


@pytest.mark.parametrize("name", ["a.jpg", "a.gif", "a.webp", "a.png", "a.bmp", "a.tiff"])
@pytest.mark.parametrize("stored", ["feature", "paths"])
def test_cmyk_and_animated_files_give_the_processors_pixels(tmp_path, photos, name, stored):
    noise = np.random.default_rng(0).integers(256, size=(2, 6, 14, 4), dtype="u1")
    first, second = map(Image.fromarray, noise)
    if name in ("a.jpg", "a.tiff", "a.bmp"):
        first.convert("P" if name == "a.bmp" else "CMYK").save(tmp_path / name)
    else:
        first.save(tmp_path / name, save_all=True, append_images=[second])
    data = make_data([photos[0], str(tmp_path / name)], stored=stored, shown=[[0], [1]])
    collator = functools.partial(collate, processor=make_processor("llava_next"))
    rows = image_rows(data, collator)
    for row in range(2):
        assert_same(rows.read(row)[0], collator([data[row]]))


def test_the_image_feature_decodes_the_bytes_that_were_checked(tmp_path, files):
    """The file is gone as soon as it has been read for its digest."""
    path, read = tmp_path / "image", lazy_images.read_file

    def read_and_remove(name):
        content = read(name)
        path.unlink()
        return content

    for file in files:
        path.write_bytes(read(file))
        theirs = datasets.Image().decode_example({"path": str(path), "bytes": None})
        digest = lazy_images.FileIndex().header(str(path), remember=False).digest
        with mock.patch.object(lazy_images, "read_file", read_and_remove):
            ours = lazy_images.ImageSource(str(path), digest=digest, has_feature=True).open()
        assert ours == theirs  # in class, mode, size, info, palette and pixels
        assert getattr(ours, "filename", None) == getattr(theirs, "filename", None)
