"""`SFTTrainer` and `Trainer` on image files, beside the originals, with real processors."""

import os
import re
from contextlib import contextmanager
from unittest import mock

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from PIL import Image, ImageFile

import dyncp
from tests.huggingface.trainers.runs import FSDP, SETTINGS, Outcome, assert_alike, whole_weights
from tests.huggingface.vision import IMAGE, WORDS, make_processor, make_vlm, model_inputs
from tests.prepare.images import chat, write_image
from trainer.huggingface.trainers.batches import RECORD, TrainerBatches
from trainer.huggingface.trainers.columns import FieldColumns
from trainer.huggingface.trainers.image_rows import ImageRows
from trainer.huggingface.trainers.records import write_record
from trainer.huggingface.trainers.rows import Lengths, Rows

METRICS = ("loss", "grad_norm", "epoch", "eval_loss", "mean_token_accuracy", "num_tokens")
# By row, the photos that it shows. With four rows a step in this order, the last step has none.
SHOWN = [[0], [], [1, 2, 3, 4, 5], [5], [3], [2, 1], [], [4], [], [], [], []]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Colour, grey, transparent, with a palette, and two that are stored on their side."""
    folder, draw, paths = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), []
    for mode, suffix in zip(
        ("RGB", "L", "RGBA", "P", "RGB", "RGB"),
        ("jpg", "jpg", "png", "png", "jpg", "png"),
        strict=True,
    ):
        shape = (int(draw.integers(5, 10)), int(draw.integers(12, 20)), 4)
        image, exif = Image.fromarray(draw.integers(256, size=shape, dtype="u1")), Image.Exif()
        exif[0x0112] = 6 if len(paths) >= 4 else 1
        paths.append(str(folder / f"{len(paths)}.{suffix}"))
        image.convert(mode).save(paths[-1], exif=exif)
    return paths


def make_data(photos, form="messages", stored="feature", shown=SHOWN):
    draw, rows = np.random.default_rng(1), []
    for numbers in shown:
        user, answer = (
            {"role": role, "content": " ".join(draw.choice(WORDS, draw.integers(2, 9)))}
            for role in ("user", "assistant")
        )
        texts = {"prompt": [user], "completion": [answer]}
        texts = texts if form == "completions" else {"messages": [user, answer]}
        rows.append(texts | {"images": [photos[number] for number in numbers]})
    data = datasets.Dataset.from_list(rows)
    return (
        data.cast_column("images", datasets.List(datasets.Image())) if stored == "feature" else data
    )


class OwnCollator:
    """As in transformers' guides. With `as_video`, a row's photos are the frames of a video."""

    def __init__(self, processor, as_video):
        self.processor, self.as_video = processor, as_video

    def __call__(self, rows):
        chats = []
        for row in rows:
            parts = [{"type": "image", "image": each.convert("RGB")} for each in row["images"]]
            if self.as_video and len(parts) > 1:
                frames = np.stack([part["image"].resize((12, 8)) for part in parts])
                parts = [parts[0], {"type": "video", "video": frames}]
            turns = [[{"type": "text", "text": turn["content"]}] for turn in row["messages"]]
            turns[0] = [*parts, *turns[0]]
            roles = ("user", "assistant")
            chats.append([{"role": r, "content": c} for r, c in zip(roles, turns, strict=True)])
        batch = self.processor.apply_chat_template(
            chats,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch


def build(
    folder, family, data, *, ours=True, budget=160, lora=False, collator=None, held=None, **settings
):
    """With a `collator` it is a `Trainer`, and otherwise an `SFTTrainer`.

    `collator` is "images", "video" or a function that makes one of the processor. `held` is the
    data for evaluation.
    """
    model, processor = make_vlm(family, torch.float32), make_processor(family)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    settings = {
        **SETTINGS,
        **dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), 4 // ranks),
        "output_dir": str(folder),
        "train_sampling_strategy": "sequential",
        "learning_rate": 0.1,
        "weight_decay": 0.1,  # which spares a tower that has no gradient
    } | settings
    given = {"train_dataset": data, "processing_class": processor}
    given["eval_dataset"] = data.take(4) if held is None else held
    given |= {"max_tokens_per_rank": budget} if ours else {}
    if collator:
        kind = dyncp.huggingface.Trainer if ours else transformers.Trainer
        args = transformers.TrainingArguments(remove_unused_columns=False, **settings)
        own = OwnCollator(processor, collator == "video")
        return kind(model, args, collator(processor) if callable(collator) else own, **given)
    if lora:
        given["peft_config"] = peft.LoraConfig(
            r=2, target_modules="all-linear", init_lora_weights=False
        )
    kind = dyncp.huggingface.SFTTrainer if ours else trl.SFTTrainer
    return kind(model, trl.SFTConfig(**settings), **given)


@contextmanager
def decoded_jpegs():
    """Yields a list that gets the size of each JPEG file that this process decodes."""
    sizes, prepare = [], ImageFile.ImageFile.load_prepare

    def note(image):
        sizes.extend([image.size] * (image.format == "JPEG"))
        prepare(image)

    with mock.patch.object(ImageFile.ImageFile, "load_prepare", note):
        yield sizes


class AtStart(transformers.TrainerCallback):
    """Calls a function once the rows have been measured."""

    def __init__(self, function):
        self.function = function

    def on_train_begin(self, *_, **__):
        self.function()


def trained(trainer, checkpoint=None):
    """Also returns how many JPEG files this rank decoded in measuring, and in training."""
    sizes, before = set(), []

    def note(_module, _inputs, keywords):
        if (pack := keywords.get("dyncp_pack")) and torch.is_grad_enabled():
            sizes.add(pack.layout.group.size)

    trainer.model.get_decoder().register_forward_pre_hook(note, with_kwargs=True)
    with decoded_jpegs() as decoded:
        trainer.add_callback(AtStart(lambda: before.extend(decoded)))
        trainer.train(checkpoint)
    trainer.evaluate()
    outcome = Outcome(whole_weights(trainer.model), trainer.state.log_history, [], sizes)
    return outcome, len(before), len(decoded) - len(before)


def train(folder, family, photos, form="messages", stored="feature", shown=SHOWN, **settings):
    with mock.patch.dict(os.environ):  # accelerate keeps settings there
        return trained(build(folder, family, make_data(photos, form, stored, shown), **settings))


def compare(pool, world, folder, family, photos, budget=160, fsdp=False, **settings):
    """Choose a budget with which the row of five photos needs all ranks.

    Returns how many JPEG files all ranks have decoded in measuring, and in training.
    """
    ((theirs, *_),) = pool.run(1, train, folder, family, photos, ours=False, **settings)
    settings |= FSDP if fsdp else {}
    ours = pool.run(world, train, folder, family, photos, budget=budget, **settings)
    for outcome, *_ in ours:
        assert_alike(outcome, theirs, METRICS[:4] if "collator" in settings else METRICS)
    assert world in ours[0][0].cp_sizes
    return tuple(np.sum([counts for _, *counts in ours], 0))


JPEGS = sum(number in (0, 1, 4) for row in SHOWN for number in row)


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (2, {}),
        pytest.param(
            2, {"fsdp": True, "stored": "paths", "form": "completions"}, marks=pytest.mark.slow
        ),
    ],
)
def test_llava_matches_trl_and_decodes_each_file_once(ranks, tmp_path, photos, world, options):
    assert compare(ranks, world, tmp_path, "llava", photos, budget=83, **options)[1] == JPEGS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "budget", "options"),
    [
        ("qwen3_vl", 101, {"fsdp": True, "activation_checkpointing": True}),
        ("qwen3_vl", 101, {"lora": True, "stored": "paths"}),
        ("qwen3_5", 81, {"form": "completions"}),
        ("qwen2_5_vl", 101, {}),
        ("llava_next", 303, {}),
        ("llava_onevision", 102, {}),
        ("mistral3", 36, {}),
        ("qwen3_vl", 87, {"collator": "video", "fsdp": True}),
        ("qwen2_5_vl", 87, {"collator": "video"}),
        ("llava_onevision", 155, {"collator": "video", "fsdp": True}),
        ("llava_next_video", 155, {"collator": "video"}),
        ("llava_next", 378, {"collator": "images"}),
    ],
)
def test_each_family_matches_the_original(vision_ranks, tmp_path, photos, family, budget, options):
    assert compare(vision_ranks, 2, tmp_path, family, photos, budget, **options)[1] == JPEGS


def test_a_sideways_file_that_decoders_read_differently_is_left_to_the_collator(tmp_path):
    """By its path, Pillow leaves this file on its side."""
    data = make_data([write_image(tmp_path / "a.tiff", "L", (24, 8), 8)], shown=[[0]])
    processor = make_processor("llava_next")
    collator = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(processor)
    rows = Rows("data", data, collator, 64, FieldColumns())
    (row,) = ImageRows(rows, make_vlm("llava_next").config).read(0).values()
    theirs = collator([data[0]])
    assert row.tokens.tolist() == theirs["input_ids"][0].tolist()
    assert np.array_equal(row.visuals[0].load([0])["pixel_values"], theirs["pixel_values"])


def test_a_resume_names_the_row_whose_image_has_changed(tmp_path):
    files = [write_image(tmp_path / name) for name in ("a.png", "b.png")]
    data = make_data(files, stored="paths", shown=[[0], [], [0, 1], [1]])
    with mock.patch.dict(os.environ):
        build(tmp_path, "llava", data, max_steps=1, save_strategy="steps").train()
        Image.new("RGB", Image.open(files[1]).size).save(files[1])
        with pytest.raises(ValueError, match="an image has changed in row 2, and in 1 later"):
            build(tmp_path, "llava", data).train(True)


def test_the_record_of_a_large_dataset_is_small_and_names_the_range_with_a_change(tmp_path):
    rows = 100_001  # in ranges of 25, and a last one of 1
    ones, files = np.ones(rows, np.int64), np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2)

    def batches(renamed=(), changed=()):
        own = files.copy()
        own[list(renamed), 0] += 1
        own[list(changed), 1] += 1
        return TrainerBatches(range(rows), Lengths(ones, ones, files=own), 0, 1, 4, rows, 4)

    write_record(tmp_path / RECORD, batches().record())
    assert (tmp_path / RECORD).stat().st_size < 45_000
    batches(renamed=[7], changed=[7]).resumed(tmp_path)
    with pytest.raises(ValueError, match="in one of rows 50 to 74, and in 2 later ranges;"):
        batches(renamed=[7], changed=[7, 60, 61, 75, 9000]).resumed(tmp_path)
    with pytest.raises(ValueError, match="has changed in row 100000;"):
        batches(changed=[rows - 1]).resumed(tmp_path)


def weights_after(folder, photos, checkpoint, **settings):
    """The first step has no image."""
    settings |= FSDP | {"optim": "adamw_torch", "save_strategy": "steps", "save_steps": 1}
    with mock.patch.dict(os.environ):
        data = make_data(photos, shown=SHOWN[::-1])
        trainer = build(folder, "llava", data, max_steps=2, **settings)
        trainer.train(checkpoint)
    return whole_weights(trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_shards_resume_though_the_tower_has_no_optimizer_state(ranks, tmp_path, photos, form):
    whole, resumed = (
        ranks.run(2, weights_after, tmp_path, photos, start, fsdp_config={"state_dict_type": form})
        for start in (None, tmp_path / "checkpoint-1")
    )
    torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=0)


def learned_colours(folder):
    """The share of unseen photos whose colour the model names, and that of blank photos."""
    draw, colours = np.random.default_rng(0), 200 * np.eye(3)

    def row(colour, noise=50):
        pixels = colours[colour] + draw.uniform(0, noise, (8, 8, 3))
        turns = (
            [{"role": "user", "content": "w9"}],
            [{"role": "assistant", "content": WORDS[colour]}],
        )
        return {
            "images": [Image.fromarray(pixels.astype("u1"))],
            "prompt": turns[0],
            "completion": turns[1],
        }

    data = datasets.Dataset.from_list([row(n % 3) for n in range(36)])
    settings = {"optim": "adamw_torch", "learning_rate": 1e-2, "max_steps": 25}
    with mock.patch.dict(os.environ):
        trainer = build(folder, "llava", data, **settings)
        trainer.train()
        unseen = [row(n % 3) for n in range(12)]
        blank = [each | {"images": [Image.new("RGB", (8, 8))]} for each in unseen]
        sets = map(datasets.Dataset.from_list, (unseen, blank))
        return [trainer.evaluate(each)["eval_loss"] for each in sets]


@pytest.mark.slow
def test_a_model_learns_to_name_colours_that_only_the_pixels_show(ranks, tmp_path):
    """An answer is a colour and an end token, so guessing costs ln(3) / 2 = 0.55 a token."""
    unseen, blank = ranks.run(2, learned_colours, tmp_path)[0]
    assert unseen < 0.15 and blank > 0.54


def fault(folder, family, data, **settings):
    with mock.patch.dict(os.environ), pytest.raises(ValueError) as caught:
        build(folder, family, data, **settings).train()
    return str(caught.value)


def test_a_damaged_image_is_an_error_on_all_ranks_that_names_its_row(ranks, tmp_path, photos):
    broken = tmp_path / "broken.png"
    Image.effect_noise((40, 40), 50).save(broken)
    broken.write_bytes(broken.read_bytes()[:200])  # its header is whole
    data = make_data([*photos, str(broken)], shown=[[0], [], [1, 2], [1, 6]])
    for said in ranks.run(2, fault, tmp_path, "llava", data):
        assert "image 2 in row 3 of train_dataset cannot be read: image file is truncated" in said


@pytest.mark.parametrize(
    ("settings", "data", "words"),
    [
        ({}, {"shown": [[0], [6]]}, "row 1 of train_dataset cannot be read: FileNotFoundError"),
        ({"max_length": 10}, {}, "row 0 of train_dataset cannot be read: ValueError: Mismatch"),
        ({"max_length": 10}, {"form": "completions"}, "row 0 .* do not truncate inside an image"),
        (
            {"budget": 100},
            {},
            "row 2 of train_dataset has .* of 80 patches.* max_tokens_per_rank to 256",
        ),
    ],
)
def test_bad_rows_are_refused_before_training(ranks, tmp_path, photos, settings, data, words):
    data = make_data([*photos, str(tmp_path / "absent.jpg")], **{"shown": SHOWN} | data)
    data = datasets.concatenate_datasets([data, data])
    (said,) = ranks.run(1, fault, tmp_path, "llava", data, **settings)
    assert re.search(words, said), said


def test_images_that_trl_drops_from_the_messages_are_refused(ranks, tmp_path, photos):
    """Without a column of images, TRL keeps the placeholders and drops the pixels."""
    image = {"type": "image", "image": photos[0]}
    rows = [{"messages": chat(*parts, answer="w9")} for parts in (["w10"], [image, "w10"])]
    data = datasets.Dataset.from_list([rows[0]] * 6 + rows, on_mixed_types="use_json")
    (said,) = ranks.run(1, fault, tmp_path, "llava", data, max_steps=1)
    assert "row 7 of train_dataset has 16 placeholder tokens of an image" in said, said


def test_a_placeholder_that_a_text_quotes_is_reported_once(caplog):
    data = [{"input_ids": [[9, IMAGE, IMAGE, 9]], "labels": [[9, IMAGE, IMAGE, 9]]}] * 2
    rows = Rows("data", data, lambda rows: rows[0], 64, FieldColumns())
    rows = ImageRows(rows, make_vlm("llava").config)
    assert [len(rows.read(row)[0].tokens) for row in range(2)] == [4, 4]
    (message,) = caplog.messages
    assert "row 0 of data has 2 of the model's placeholder tokens without an image" in message


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    ("family", "form", "words"),
    [
        ("gemma3", "list", "row 0 .* attention that goes both ways inside an image"),
        ("qwen3_vl", "no types", "row 0 of train_dataset has no mm_token_type_ids"),
        ("llava", "bare stream", "row 0 of train_dataset has 16 placeholder tokens"),
    ],
)
def test_what_images_cannot_go_with_is_refused(tmp_path, family, form, words):
    image = model_inputs(family, [2, (1, 2), 3])
    if form == "no types":
        del image["mm_token_type_ids"]
    if form == "bare stream":
        del image["pixel_values"]
    rows = Stream([image]) if "stream" in form else [image]
    settings = SETTINGS | {"eval_strategy": "steps", "remove_unused_columns": False}
    trainer = dyncp.huggingface.Trainer(
        make_vlm(family, torch.float32),
        transformers.TrainingArguments(tmp_path, **settings),
        lambda rows: rows[0] | {"labels": rows[0]["input_ids"]},
        rows,
        [image],
    )
    with pytest.raises(ValueError, match=words):
        trainer.train()
