"""Prepared chats with images give the tokens and pixels that the model's own processor gives."""

import base64
import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFile
from transformers import AutoProcessor
from transformers.image_utils import load_image

from scheduler_service.cli import main
from scheduler_service.data import DataSource, open_dataset
from scheduler_service.errors import InputError
from scheduler_service.images.files import upright_size
from scheduler_service.images.loading import VisualRows
from scheduler_service.images.processing import VisionProcessor
from tests.prepare.images import chat, prepare, save_processor, write_image, write_photos
from trainer.loader.rows import RowReader


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_processor(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture
def refusal(tmp_path, llava, capsys):
    def refusal(rows, *flags):
        assert prepare(tmp_path, rows, llava, *flags) is None
        return capsys.readouterr().err

    return refusal


def opened(path):
    return open_dataset(DataSource(str(path)), cache_dir=path.parent / "cache")


def rows_of(path, processor, path_map=()):
    dataset = opened(path)
    reader = VisualRows(dataset, processor, path_map)
    return [reader.read(row, 0, length) for row, length in enumerate(dataset.lengths.tolist())]


def assert_as_processor(row, processor, messages, **options):
    """Pixels are loaded one piece at a time, as the members of a group may."""
    theirs = processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="np", processor_kwargs=options
    )
    assert row.tokens.tolist() == theirs["input_ids"][0].tolist()
    assert (
        processor.decode(row.tokens[row.loss_mask]).strip() == "So." + processor.tokenizer.eos_token
    )
    for kind, name in ("image", "pixel_values"), ("video", "pixel_values_videos"):
        own = [visual for visual in row.visuals if visual.kind == kind]
        assert bool(own) == (name in theirs)
        if not own:
            continue
        positions = np.flatnonzero(row.tokens == getattr(processor, f"{kind}_token_id"))
        assert np.array_equal(np.concatenate([each.token_positions for each in own]), positions)
        pixels = [v.load([n])["pixel_values"] for v in own for n in range(len(v.patches))]
        if own[0].grid:
            assert [list(visual.grid) for visual in own] == theirs[f"{kind}_grid_thw"].tolist()
            assert np.array_equal(np.concatenate(pixels), theirs[name])
        elif kind == "video":
            assert np.array_equal(np.concatenate(pixels), np.concatenate(theirs[name]))
        else:  # a processor pads its batch with zeros
            for ours, padded in zip(pixels, theirs[name], strict=True):
                assert np.array_equal(ours[0], padded[tuple(map(slice, ours[0].shape))])
    if "second_per_grid_ts" in theirs:
        seconds = [visual.seconds_per_piece for visual in row.visuals if visual.is_video]
        assert seconds == theirs["second_per_grid_ts"].tolist()


def check_photos(folder, family, *flags, **options):
    photos, saved = write_photos(folder), save_processor(folder / "processor", family)
    chats = [chat(photo, "What?") for photo in photos]
    chats += [chat("No image."), chat(photos[1]), chat("A", photos[3], "b", photos[0], photos[2])]
    chats += [[*chat(photos[4], "First", answer="No."), *chat("Then", photos[5])]]
    chats[-1][1]["weight"] = 0
    path = prepare(folder, [{"messages": each} for each in chats], saved, *flags)
    processor = AutoProcessor.from_pretrained(saved)
    for row, messages in zip(rows_of(path, processor), chats, strict=True):
        assert_as_processor(row, processor, messages, **options)


@pytest.mark.parametrize("family", ["llava", "llava_next"])
def test_grey_clear_and_turned_photos_give_what_the_processor_gives(tmp_path, family):
    check_photos(tmp_path, family)


def test_a_size_is_read_without_decoding(tmp_path):
    for path in map(Path, write_photos(tmp_path)):
        width, height = load_image(str(path)).size
        with mock.patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError):
            assert upright_size(path.read_bytes()) == (height, width)


def check_with_torchvision(folder, family):
    """torchvision's own decoder does not load here, so the reference opens files with Pillow."""
    with mock.patch("transformers.image_processing_backends.load_image_as_tensor", load_image):
        check_photos(folder, family)
        if family == "llava_onevision":
            return
        rows = [{"messages": chat(write_image(folder / "thin.png", size=(300, 1)))}]
        with contextlib.redirect_stderr(io.StringIO()) as said:
            assert prepare(folder, rows, folder / "processor") is None
        assert "line 1: image 1: the processor refuses its size" in said.getvalue()
        if family == "mistral3":
            return
        size = {"shortest_edge": 16, "longest_edge": 100}
        check_photos(folder, family, "--max-pixels", 100, size=size)
    frames = [write_image(folder / f"frame{n}.png", size=(30, 18)) for n in range(5)]
    video = {"type": "video", "video": frames, "fps": 0.8}
    messages = chat("Compare", str(folder / "grey.jpg"), "with", video)
    path = prepare(folder, [{"messages": messages}], folder / "processor")
    processor = AutoProcessor.from_pretrained(folder / "processor")
    (row,) = rows_of(path, processor)
    messages[0]["content"][1] = {"type": "image", "image": load_image(str(folder / "grey.jpg"))}
    messages[0]["content"][3] = {"type": "video", "video": np.stack(list(map(load_image, frames)))}
    metadata = {"total_num_frames": 5, "fps": 0.8, "frames_indices": list(range(5))}
    assert_as_processor(row, processor, messages, video_metadata=[metadata])
    spans = [processor.decode(row.tokens[v.start : v.stop]) for v in opened(path).stored_visuals(0)]
    assert processor.decode(row.tokens).count(f"Compare{spans[0]}with{spans[1]}<|im_end|>") == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "mistral3", "llava_onevision"])
def test_so_do_images_and_videos_of_processors_on_torchvision(vision_ranks, tmp_path, family):
    vision_ranks.run(1, check_with_torchvision, tmp_path, family)


def test_each_way_of_naming_an_image_gives_the_same_row(tmp_path, llava):
    (tmp_path / "photos").mkdir()
    photo = write_image(tmp_path / "photos/a.png")
    url = "data:image/png;base64," + base64.b64encode(Path(photo).read_bytes()).decode()

    def said(words):
        return [{"from": "human", "value": words}, {"from": "gpt", "value": "So."}]

    rows = [
        {"messages": chat({"type": "image", "image": "photos/a.png"}, "What?")},
        {"messages": chat({"type": "image_url", "image_url": {"url": url}}, "What?")},
        {"messages": chat({"type": "image", "url": f"file://{photo}"}, "What?")},
        {"messages": chat({"type": "image", "text": None, "index": 0}, "What?"), "images": [photo]},
        {"messages": said("<image>\nWhat?"), "image": "photos/a.png"},
        {"messages": said("What?\n<image>"), "image": photo},
        {"messages": said("What?"), "images": [photo], "videos": []},
    ]
    processor = AutoProcessor.from_pretrained(llava)
    for row in rows_of(prepare(tmp_path, rows, llava, "--num-proc", 2), processor):
        assert_as_processor(row, processor, chat(photo, "What?"))


@pytest.mark.parametrize("saved", ["table.parquet", "folder"])
def test_the_image_feature_of_datasets_is_read_as_datasets_reads_it(tmp_path, llava, saved):
    """More rows than one batch of the output has, with an empty one, which training skips."""
    photos = [{"bytes": Path(path).read_bytes(), "path": None} for path in write_photos(tmp_path)]
    columns = {"question": ["", *["Hi"] * 1030, *["What?"] * len(photos)]}
    columns |= {"answer": ["", *["So."] * (1030 + len(photos))], "image": [None] * 1031 + photos}
    table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    (table.to_parquet if "." in saved else table.save_to_disk)(str(tmp_path / saved))
    path, processor = (
        prepare(tmp_path, tmp_path / saved, llava),
        AutoProcessor.from_pretrained(llava),
    )
    dataset = opened(path)
    assert dataset.visual_index.rows().tolist() == list(range(1030, 1030 + len(photos)))
    for number in dataset.visual_index.rows().tolist():
        row = VisualRows(dataset, processor).read(number, 0, dataset.lengths[number])
        image = {"type": "image", "image": table[number + 1]["image"]}
        assert_as_processor(row, processor, chat(image, "What?"))


def test_a_bad_row_is_named_and_can_be_skipped(tmp_path, llava, capsys):
    photo, cut = write_image(tmp_path / "a.png"), tmp_path / "cut.png"
    cut.write_bytes(Path(photo).read_bytes()[:80])
    video, bare = {"type": "video", "video": [photo] * 2}, {"type": "image"}
    faults = {
        "image 2: cannot open": {"messages": chat(photo, "/no/such.png")},
        "no image format": {"messages": chat(str(tmp_path / "chats.jsonl"))},
        "is damaged": {"messages": chat(str(cut))},
        "is not valid UTF-8": {"messages": chat("/caf\udce9.png")},
        "is a URL": {"messages": chat("http://127.0.0.1/a.png")},
        "takes 2 images from the column": {"messages": chat(bare, bare), "images": [photo]},
        "takes 0 images from the column": {"messages": chat(photo), "images": [photo]},
        "has <image>, and its row no image": {"messages": chat("<image>"), "image": None},
        "has 0 images, and its text": {"messages": chat("<|image_pad|>")},
        "has 'max_pixels', which is not read": {"messages": chat(bare | {"max_pixels": 9})},
        "frames per second are not given": {"messages": chat(video)},
        "a LlavaProcessor takes no video": {"messages": chat(video), "fps": 2},
        "the assistant's turn has an image": {
            "messages": [{"role": "assistant", "content": [bare]}]
        },
    }
    rows = [{"messages": chat(photo)}, *faults.values()]
    assert prepare(tmp_path, rows, llava) is None
    assert "chats.jsonl, line 2: image 2: cannot open /no/such.png" in capsys.readouterr().err
    path = prepare(tmp_path, rows, llava, "--skip-bad-rows", "--decode-images", "--show", 1)
    output = capsys.readouterr()
    skipped = [line for line in output.err.splitlines() if line.startswith("skipped")]
    for number, (fault, line) in enumerate(zip(faults, skipped, strict=True), 2):
        assert f"line {number}: " in line and fault in line
    assert len(opened(path)) == 1 and "<|image_pad|>×16" in output.out and "images: 1" in output.out


def test_what_cannot_be_prepared_is_refused_by_name(tmp_path, refusal, capsys):
    pair = {"prompt": chat("What?")[:1], "chosen": "Yes", "rejected": "No"}
    assert "preference pairs cannot be prepared with --processor" in refusal([pair])
    assert "is no chat" in refusal([{"text": "A cat", "image": "a.png"}])
    assert "no limit of pixels" in refusal([pair], "--max-pixels", 100)
    gemma = save_processor(tmp_path / "gemma", "llava")
    (gemma / "config.json").write_text('{"model_type": "gemma3", "vision_config": {"a": 1}}')
    assert prepare(tmp_path, [pair], gemma) is None
    assert "both ways inside an image" in capsys.readouterr().err


def test_a_tokenizer_alone_advises_the_processor(run, marked):
    said = [{"role": "user", "content": "<image>Hi"}, {"role": "assistant", "content": "So."}]
    for row in {"messages": chat("./a.png", "Hi")}, {"messages": said, "image": "a.png"}:
        with pytest.raises(InputError, match=r"an image; give --processor MODEL") as caught:
            run([row])
        assert "--allow-loss" not in str(caught.value)
    without = marked([{"messages": chat("./a.png", "Hi")}], "--allow-loss", "media")
    assert without == marked([{"messages": chat("Hi")}])


def test_an_image_that_has_moved_is_found_and_one_that_has_changed_is_refused(tmp_path, llava):
    (tmp_path / "old").mkdir()
    messages = chat(write_image(tmp_path / "old/a.png"))
    path, processor = (
        prepare(tmp_path, [{"messages": messages}], llava),
        AutoProcessor.from_pretrained(llava),
    )
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(InputError, match=r"cannot open .*old/a\.png .*--data-path-map"):
        rows_of(path, processor)[0].visuals[0].load([0])
    (row,) = rows_of(path, processor, [(str(tmp_path / "old"), str(tmp_path / "new"))])
    assert_as_processor(row, processor, chat(str(tmp_path / "new/a.png")))
    Image.new("RGB", (8, 8)).save(tmp_path / "new/a.png")
    with pytest.raises(InputError, match=r"new/a\.png has changed"):
        row.visuals[0].load([0])
    assert row.visuals[0].source == "image 1 in chats.arrow, row 0"


def test_placeholders_are_never_read_without_their_images(tmp_path, llava, capsys):
    path = prepare(tmp_path, [{"messages": chat(write_image(tmp_path / "a.png"))}], llava)
    with pytest.raises(InputError, match="was prepared with images"):
        RowReader([opened(path)], None)
    other = AutoProcessor.from_pretrained(llava)
    other.image_processor.image_mean = [0.5] * 3
    with pytest.raises(InputError, match=r"processor whose image_processor\.image_mean is"):
        RowReader([opened(path)], None, processor=other)
    table = pa.ipc.open_stream(io.BytesIO(path.read_bytes())).read_all()
    assert sum(token < 0 for token in table["input_ids"][0].as_py()) == 16
    pq.write_table(table, tmp_path / "again.parquet")
    with pytest.raises(InputError, match="saved again in another form"):
        opened(tmp_path / "again.parquet")
    pq.write_table(
        pa.table({"input_ids": [[5]], "pixel_values": [[0.5]]}), tmp_path / "own.parquet"
    )
    with pytest.raises(InputError, match="pixels are not read from tokenized data"):
        RowReader([opened(tmp_path / "own.parquet")], None)
    capsys.readouterr()
    assert main(["inspect", str(path), "--json", "--cache-dir", str(tmp_path / "cache")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["visuals"], report["patches"], report["passed_over_columns"]) == (1, 16, [])


def test_a_processor_that_fails_on_blank_images_is_refused_with_its_own_error(llava):
    processor = AutoProcessor.from_pretrained(llava)
    processor.patch_size = None
    with pytest.raises(InputError, match=r"for LlavaProcessor, .* failed with TypeError: .*None"):
        VisionProcessor(processor).check()
