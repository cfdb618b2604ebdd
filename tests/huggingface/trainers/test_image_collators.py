"""Users' own collators, datasets and streams: which images are decoded, where and how often."""

import copy
import functools
import os
import random
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image, ImageOps

from tests.huggingface.trainers import test_images
from tests.huggingface.trainers.runs import FSDP, assert_alike
from tests.huggingface.trainers.test_images import (
    METRICS,
    AtStart,
    Stream,
    build,
    compare,
    decoded_jpegs,
    make_data,
    trained,
)
from tests.huggingface.vision import IMAGE, make_processor, make_vlm
from trainer.huggingface.trainers import base
from trainer.huggingface.trainers.columns import FieldColumns
from trainer.huggingface.trainers.image_rows import ImageRows
from trainer.huggingface.trainers.rows import Rows
from trainer.loader.visuals import PackedVisuals

# Photos 0, 1 and 4 are JPEG files. The rows that either of two ranks checks against decoded images
# have none, whether the ranks take halves of the rows or take them in turns.
SHOWN = [[2], [5], [3, 5], [2, 3], [0, 1, 2, 3, 4], [1], [3], [5, 2], [0], [], [4, 1], []]
JPEGS = 7
PROCESSOR = None

photos = test_images.photos


def collate(rows, processor, edit=lambda image: image, kind="image"):
    """As in TRL's examples and Hugging Face's cookbook."""
    texts, shown = [], [list(map(edit, row["images"])) for row in rows]
    for row, images in zip(rows, shown, strict=True):
        parts = [{"type": kind}] * (len(images) if kind == "image" else bool(images))
        user, answer = ([{"type": "text", "text": turn["content"]}] for turn in row["messages"])
        chat = [{"role": "user", "content": parts + user}, {"role": "assistant", "content": answer}]
        texts.append(processor.apply_chat_template(chat, tokenize=False))
    given = {f"{kind}s": [each for each in shown if each] or None}
    batch = processor(text=texts, **given, return_tensors="pt", padding=True)
    labels = batch["input_ids"].clone()
    labels[(labels == processor.tokenizer.pad_token_id) | (labels == IMAGE)] = -100
    batch["labels"] = labels
    return batch


def editing(edit, kind="image"):
    return lambda processor: functools.partial(collate, processor=processor, edit=edit, kind=kind)


def fetch_image(image):
    """As qwen_vl_utils does: white goes behind transparency, and then it is resized."""
    if image.mode == "RGBA":
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image.split()[3])
        image = white
    width, height = (image := image.convert("RGB")).size
    return image.resize((4 * (width // 4), 4 * (height // 4)))


def in_place(image):
    kept = copy.deepcopy(image)
    image.thumbnail((4, 4))
    return kept if kept.width % 2 else image


def global_collator(rows):
    return collate(rows, *[PROCESSOR for _ in range(1)])


def with_global(processor):
    globals()["PROCESSOR"] = processor
    return global_collator


class Counting:
    def __init__(self, processor):
        self.processor, self.calls = processor, 0

    def __call__(self, rows):
        self.calls += 1
        return collate(rows, self.processor)


def scaling(processor):
    def scaled(rows):
        batch = collate(rows, processor)
        batch["pixel_values"][0] *= 2
        return batch

    return scaled


def with_prompt(processor):
    """It runs the processor on the prompt too, to find how much of the row to mask."""

    def masked(rows):
        turns = rows[0]["messages"][0], {"content": ""}
        prompt = collate([rows[0] | {"messages": turns}], processor)["input_ids"]
        batch = collate(rows, processor)
        batch["labels"][:, : prompt.shape[1] - 1] = -100
        return batch

    return masked


def image_rows(data, collator, family="llava_next"):
    return ImageRows(Rows("data", data, collator, 64, FieldColumns()), make_vlm(family).config)


@pytest.mark.parametrize(
    ("make", "stored", "decodes"),
    [
        (with_global, "feature", False),
        (lambda processor: lambda rows: collate(rows, processor), "paths", False),
        (lambda processor: lambda rows, own=processor: collate(rows, own), "feature", False),
        (lambda processor: Counting(processor).__call__, "feature", False),
        (with_prompt, "feature", False),
        (editing(lambda image: image.convert("RGB")), "feature", False),
        (editing(fetch_image), "feature", False),
        (editing(ImageOps.mirror), "feature", True),
        (editing(in_place), "feature", True),
        (editing(lambda image: np.asarray(image.convert("RGB"))), "feature", True),
        (editing(lambda image: image.convert("L") if image.format else image), "feature", True),
        (editing(lambda path: Image.open(path).convert("RGB")), "paths", True),
        (scaling, "feature", True),
    ],
)
def test_a_row_is_decoded_only_if_its_collator_uses_the_pixels(
    photos, caplog, make, stored, decodes
):
    data = make_data(photos, stored=stored, shown=[[number] for number in range(6)] * 2)
    collator = make(make_processor("llava_next"))
    rows = image_rows(data, collator)
    for row in range(6):  # these include the rows that are checked
        rows.read(row)
    with decoded_jpegs() as decoded:
        samples = [rows.read(row)[0] for row in range(6, 12)]
    assert len(decoded) == 3 * decodes and not caplog.messages
    for row, sample in enumerate(samples, 6):
        theirs, (visual,) = collator([data[row]]), sample.visuals
        assert sample.tokens.tolist() == theirs["input_ids"][0].tolist()
        assert sample.loss_mask.tolist() == (theirs["labels"][0] != -100).tolist()
        for name in ("pixel_values", "image_sizes"):
            assert np.array_equal(visual.load([0])[name], theirs[name])


def greyed(batch):
    return batch | {"images": [[each.convert("L") for each in row] for row in batch["images"]]}


def mapped_stream(data):
    return data.to_iterable_dataset().map(lambda row: row, features=data.features)


@pytest.mark.parametrize(
    ("change", "decodes"),
    [
        (lambda data: data.with_transform(greyed), False),
        (lambda data: data.to_iterable_dataset().shuffle(seed=0).take(3), False),
        (lambda data: data.to_iterable_dataset().filter(lambda row: row["images"]), None),
        (mapped_stream, True),
    ],
    ids=["transform", "shuffled stream", "filtered stream", "mapped stream"],
)
def test_a_dataset_gives_the_pixels_that_it_would_have(tmp_path, change, decodes):
    """A JPEG file without a path would lose detail if it were decoded and stored again."""
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype="u1")
    Image.fromarray(noise).save(file := tmp_path / "a.jpg", quality=95)
    data = change(make_data([{"bytes": file.read_bytes(), "path": None}], shown=[[0]] * 3))
    collator = editing(lambda image: image)(make_processor("llava"))
    rows, theirs = image_rows(data, collator, "llava"), collator([next(iter(data))])
    rows.has_images = True
    if isinstance(data, datasets.Dataset):
        samples = map(rows.read, range(3))
    else:
        samples = (rows.samples_in(*each) for each in enumerate(rows.dataset))
    next(samples)  # which is checked
    with decoded_jpegs() as decoded:
        (visual,) = next(samples)[0].visuals
    assert decodes in (None, bool(decoded))
    assert np.array_equal(visual.load([0])["pixel_values"], theirs["pixel_values"])


def test_a_collator_runs_once_a_row_and_keeps_its_state_and_its_processor(photos):
    processor = make_processor("llava_next")
    collator, before = Counting(processor), dict(vars(processor))
    rows = image_rows(make_data(photos, shown=[[0]] * 3), collator)
    for row in range(3):
        rows.read(row)
    assert collator.calls == 3 + 1  # the first row is checked
    assert collator.processor is processor and vars(processor) == before


def test_a_random_augmentation_is_drawn_once_for_each_reading(photos):
    flips = iter([False, False, True, False, True, True])
    make = editing(lambda image: ImageOps.mirror(image) if next(flips) else image)
    rows = image_rows(make_data(photos, shown=[[0]]), make(make_processor("llava")), "llava")
    plain, *later = (rows.read(0)[0].visuals[0].load([0])["pixel_values"] for _ in range(5))
    assert [not np.array_equal(each, plain) for each in later] == [True, False, True, True]


@pytest.mark.parametrize("size", [None, (4, 16)], ids=["pixels", "tokens"])
def test_a_collator_that_can_tell_a_lazy_image_apart_gets_decoded_ones(photos, caplog, size):
    def edit(image):
        return (
            image.convert("L").resize(size or image.size) if type(image) is Image.Image else image
        )

    data, collator = make_data(photos, shown=[[0]] * 2), editing(edit)(make_processor("llava_next"))
    rows, theirs = image_rows(data, collator), collator([data[0]])
    for row in range(2):
        (visual,) = rows.read(row)[0].visuals
        assert np.array_equal(visual.load([0])["pixel_values"], theirs["pixel_values"])
    assert ("gives other tokens or labels on row 0 of data" in caplog.text) == bool(size)


@pytest.mark.parametrize(
    ("collator", "measuring"),
    [(editing(lambda image: image), 0), (editing(ImageOps.mirror), JPEGS)],
)
def test_under_an_own_collator_one_rank_decodes_each_image(
    ranks, tmp_path, photos, collator, measuring
):
    counts = compare(ranks, 2, tmp_path, "llava", photos, 83, collator=collator, shown=SHOWN)
    assert counts == (measuring, JPEGS)


def as_frame(image):
    return image.convert("RGB").resize((12, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "budget", "collator"),
    [
        ("llava_onevision", 102, editing(lambda image: image)),
        ("qwen3_vl", 70, editing(as_frame, "video")),
        ("qwen2_5_vl", 70, editing(as_frame, "video")),
    ],
)
def test_what_is_processed_as_a_whole_is_measured_from_its_sizes_too(
    vision_ranks, tmp_path, photos, family, budget, collator
):
    shown = [row * 2 if len(row) == 1 and "qwen" in family else row for row in SHOWN]
    counts = compare(
        vision_ranks, 2, tmp_path, family, photos, budget, collator=collator, shown=shown
    )
    assert counts == (0, sum(number in (0, 1, 4) for row in shown for number in row))


def shades_encoded(folder, photos):
    """Each time that the video is collated, all its frames get a new shade."""
    shades, seen, make = iter(range(100 * dist.get_rank(), 256, 10)), [], PackedVisuals.__init__

    def shading(processor):
        def shaded(rows):
            frame = Image.new("RGB", (12, 8), (next(shades),) * 3)
            return collate(rows, processor, lambda _: frame, "video")

        return shaded

    def note(visuals, *args):
        make(visuals, *args)
        seen.append(visuals.inputs["pixel_values"].unique().tolist())

    data = make_data(photos, shown=[[0] * 8])
    with mock.patch.dict(os.environ):
        trainer = build(
            folder, "qwen3_vl", data, budget=40, collator=shading, held=data, max_steps=1
        )
        with mock.patch.object(PackedVisuals, "__init__", note):
            trainer.train()
    return seen[-1]


@pytest.mark.slow
def test_the_parts_of_a_video_get_one_draw_of_an_augmentation(vision_ranks, tmp_path, photos):
    first, second = vision_ranks.run(2, shades_encoded, tmp_path, photos)
    assert first == second


class Processing(torch.utils.data.Dataset):
    """Opens its own files, and runs the processor."""

    def __init__(self, rows):
        self.rows, self.processor = rows, make_processor("llava")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return collate(
            [self.rows[row]], self.processor, lambda path: Image.open(path).convert("RGB")
        )


def padding(_processor):
    def padded(rows):
        def pad(name, value):
            each = [row[name][0] for row in rows]
            return torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=value)

        pixels = [row["pixel_values"] for row in rows if "pixel_values" in row]
        fills = {"input_ids": 0, "attention_mask": 0, "labels": -100}
        text = {name: pad(name, value) for name, value in fills.items()}
        return text | ({"pixel_values": torch.cat(pixels)} if pixels else {})

    return padded


def named_in_messages(data):
    def row(messages, images):
        parts = [[{"type": "text", "text": turn["content"]}] for turn in messages]
        parts[0] = [*({"type": "image", "image": path} for path in images), *parts[0]]
        return [turn | {"content": own} for turn, own in zip(messages, parts, strict=True)]

    rows = [{"messages": row(**each), "images": []} for each in data]
    return datasets.Dataset.from_list(rows, on_mixed_types="use_json")


def train_on(folder, photos, source, checkpoint=None, policy=None, **settings):
    """Also returns how often the ranks built their groups."""
    feature, paths = (make_data(photos, stored=each, shown=SHOWN) for each in ("feature", "paths"))
    text, plain = list(make_data(photos, shown=[[]] * 12)), editing(lambda image: image)
    settings |= {
        "TRL": {"data": feature},
        "text first": {"data": feature.select([9, 11, 9, 11, *range(8)])},
        "processing": {"data": Processing(paths), "collator": padding, "held": Processing(paths)},
        "messages": {"data": named_in_messages(paths)},
        "stream": {"data": feature.to_iterable_dataset()},
        "late stream": {
            "data": Stream(text[:4] + list(paths)[:8]),
            "collator": plain,
            "held": text[:4],
            "accelerator_config": {"dispatch_batches": False},  # which would cut up pixel_values
        },
        "evaluation": {
            "data": text,
            "collator": plain,
            "held": feature,
            "eval_strategy": "steps",
            "eval_steps": 1,
        },
    }[source]
    with mock.patch.dict(os.environ), mock.patch.object(base, "Feed", wraps=base.Feed) as feeds:
        trainer = build(folder, "llava", budget=83, **settings)
        trainer.recompute_policy = policy
        trainer.evaluate = mock.Mock() if source != "evaluation" else trainer.evaluate
        return *trained(trainer, checkpoint), feeds.call_count


@pytest.mark.parametrize(
    ("source", "settings", "decoded"),
    [
        ("TRL", {}, [0, JPEGS]),
        ("processing", {}, [JPEGS, JPEGS]),
        ("messages", {}, [0, JPEGS]),
        ("stream", {}, [0, JPEGS]),
        ("late stream", {}, [0, 3 * 4]),  # its last batch is checked, which decodes it twice
        pytest.param("evaluation", {}, [0, 3 * JPEGS], marks=pytest.mark.slow),
        pytest.param("late stream", FSDP, [0, 3 * 4], marks=pytest.mark.slow),
        pytest.param("evaluation", FSDP, [0, 3 * JPEGS], marks=pytest.mark.slow),
    ],
)
def test_each_source_of_images_matches_the_original(
    ranks, tmp_path, photos, source, settings, decoded
):
    ((theirs, *_),) = ranks.run(1, train_on, tmp_path, photos, source, ours=False)
    ours = ranks.run(2, train_on, tmp_path, photos, source, **settings)
    for outcome, *_, feeds in ours:
        assert_alike(outcome, theirs, METRICS[: 4 if source == "evaluation" else 3])
        assert feeds == 1 + (source == "evaluation")  # which evaluates again after training
    assert np.sum([counts for _, *counts, _ in ours], 0).tolist() == decoded
    assert 2 in ours[0][0].cp_sizes or source == "evaluation"


def test_a_first_step_without_images_works_under_ddp_with_recompute(ranks, tmp_path, photos):
    ((theirs, *_),) = ranks.run(1, train_on, tmp_path, photos, "text first", ours=False)
    for ours, *_ in ranks.run(2, train_on, tmp_path, photos, "text first", policy="full"):
        assert_alike(ours, theirs, METRICS[:3])


def steps_and_fault_of_late_images(folder, photos, frozen):
    rows = make_data(photos, stored="paths", shown=[[]] * 4 + [[0]] * 4)
    settings = {"ddp_find_unused_parameters": False, "max_steps": 2, "held": rows}
    with mock.patch.dict(os.environ):
        plain = editing(lambda image: image)
        trainer = build(folder, "llava", Stream(list(rows)), collator=plain, **settings)
        for name in frozen:
            getattr(trainer.model.model, name).requires_grad_(False)
        try:
            trainer.train()
        except ValueError as error:
            return trainer.state.global_step, str(error)
    return trainer.state.global_step, ""


@pytest.mark.parametrize(
    ("frozen", "unused"),
    [
        ([], "vision_tower"),
        (["vision_tower"], "multi_modal_projector"),
        (["vision_tower", "multi_modal_projector"], None),
    ],
)
def test_a_ddp_that_would_wait_for_the_tower_is_refused_before_the_first_update(
    ranks, tmp_path, photos, frozen, unused
):
    for steps, said in ranks.run(2, steps_and_fault_of_late_images, tmp_path, photos, frozen):
        if unused is None:
            assert (steps, said) == (2, "")
        else:
            assert steps == 0 and f"has met no image, so model.{unused}." in said
            assert "set ddp_find_unused_parameters=True" in said


@pytest.mark.slow
@pytest.mark.parametrize("source", ["stream", "late stream"])
def test_a_stream_with_images_resumes(ranks, tmp_path, photos, source):
    saving = {"save_strategy": "steps", "save_steps": 1}
    whole, resumed = (
        ranks.run(2, train_on, tmp_path, photos, source, start, **saving)[0][0].weights
        for start in (None, str(tmp_path / "checkpoint-2"))
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def fault_of_shuffled_stream(folder, photos):
    data = make_data(photos, shown=[[0], [0], [0], [0]]).select(np.roll(range(4), dist.get_rank()))
    with mock.patch.dict(os.environ), pytest.raises(ValueError) as caught:
        build(folder, "llava", data.to_iterable_dataset()).train()
    return str(caught.value)


def test_ranks_that_stream_other_rows_stop(ranks, tmp_path, photos):
    for said in ranks.run(2, fault_of_shuffled_stream, tmp_path, photos):
        assert "give every rank the whole stream" in said


def files_read_in_training(folder, paths, stored, changed=None):
    """Or else the error, if rank 0 has `changed` that file's pixels after measuring."""
    read, read_bytes = [], Path.read_bytes

    def start():
        if changed and dist.get_rank() == 0:
            ImageOps.mirror(Image.open(changed)).save(changed)
        dist.barrier()
        read.clear()

    def note(path):
        read.append(str(path))
        return read_bytes(path)

    data = make_data(paths, stored=stored, shown=[[0], [], [1, 2, 3, 4, 5], []])
    with mock.patch.dict(os.environ), mock.patch.object(Path, "read_bytes", note):
        trainer = build(folder, "llava", data, budget=83, max_steps=1)
        trainer.add_callback(AtStart(start))
        try:
            trainer.train()
        except ValueError as error:
            return str(error)
    return [path for path in read if path in paths]


@pytest.mark.parametrize("stored", ["paths", "feature"])
def test_only_the_rank_that_encodes_a_file_reads_it_and_notices_a_change(ranks, tmp_path, stored):
    paths = [str(tmp_path / f"{number}.png") for number in range(6)]
    for number, path in enumerate(paths):
        Image.frombytes("L", (8, 8), random.Random(number).randbytes(64)).save(path)
    first, second = ranks.run(2, files_read_in_training, tmp_path, paths, stored)
    assert first and second and sorted(first + second) == paths
    for said in ranks.run(2, files_read_in_training, tmp_path, paths, stored, paths[4]):
        assert f"image 4 in row 2 of train_dataset cannot be read: {paths[4]} has changed" in said
