"""Prepared chats with video files give the tokens and pixels of the model's own processor."""

import contextlib
import io
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from transformers import AutoProcessor

from scheduler_service.errors import InputError
from scheduler_service.images.videos import decode_frames, sampled_digest, scan
from tests.prepare.images import chat, prepare, save_processor, write_image
from tests.prepare.test_images import assert_as_processor, rows_of
from tests.prepare.videos import all_frames, with_transformers_own_pyav_reader, write_video


def video(path, **more):
    return {"type": "video", "video": str(path), **more}


def check_sampling(folder, family):
    saved = save_processor(folder / "processor", family)
    processor = AutoProcessor.from_pretrained(saved)
    if family == "qwen3_vl":  # as its published processors do
        processor.video_processor.do_sample_frames = True
        processor.save_pretrained(saved)
    clip, short = write_video(folder / "clip.mp4"), write_video(folder / "short.mp4", 7, (16, 32))
    chats = [chat(video(clip), "What?"), chat("A", video(short)), chat(video(clip), video(clip))]
    rows = [{"messages": each, "fps": 10} for each in chats]  # the files' own rate is not read
    with with_transformers_own_pyav_reader():
        for flags, options in ((), {}), (("--video-fps", 1.3), {"fps": 1.3}):
            found = rows_of(prepare(folder, rows, saved, *flags), processor)
            for row, messages in zip(found, chats, strict=True):
                assert_as_processor(row, processor, messages, **options)
        rows = [{"messages": chat(video(clip, fps=3))}]
        (row,) = rows_of(prepare(folder, rows, saved, "--video-fps", 1), processor)
        assert_as_processor(row, processor, chat(video(clip)), fps=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_vl", "qwen2_5_vl", "llava_onevision", "llava_next_video"]
)
def test_a_files_frames_are_those_that_the_processor_samples(vision_ranks, tmp_path, family):
    vision_ranks.run(1, check_sampling, tmp_path, family)


def check_containers(folder):
    uneven = [time for time in range(60) if time < 12 or time % 3 == 0 or time > 50]
    files = [write_video(folder / f"a.{suffix}") for suffix in ("mp4", "mkv", "ts", "avi")]
    files += [write_video(folder / "a.webm", size=(31, 17), codec="libvpx-vp9")]
    files += [write_video(folder / "b.avi", codec="mpeg4")]
    files += [write_video(folder / "ten.mp4", 24, pixel_format="yuv420p10le")]
    files += [write_video(folder / "full.mp4", 24, x264="fullrange=on:colormatrix=bt709")]
    files += [write_video(folder / "interlaced.mp4", 24, (32, 32), x264="tff=1")]
    files += [write_video(folder / "refresh.mp4", size=(96, 16), x264="intra-refresh=1")]
    files += [write_video(folder / "uneven.mp4", times=uneven)]
    files += [write_video(folder / "cut.mp4", times=range(-13, 27))]  # shown from its 14th frame
    for path in files:
        expected, found = all_frames(path), scan(path)
        count = len(expected)
        assert (len(found.pts), found.height, found.width) == expected.shape[:3], path
        for indices in [*([n] for n in range(count)), [0, 9, 9, 10, 21, count - 1]]:
            frames = np.stack(list(decode_frames(path, found.frames_at(indices))))
            assert np.array_equal(frames, expected[indices]), (path, indices)
    assert len(scan(files[-1]).pts) == 27
    assert [scan(files[0]).fps, scan(files[-2]).fps] == pytest.approx([10, len(uneven) / 6])

    turned = write_video(folder / "turned.mp4", rotation=90)  # counterclockwise
    found = scan(turned)
    (frame,) = decode_frames(turned, found.frames_at([3]))
    assert (found.height, found.width) == (32, 16)
    assert np.array_equal(frame[::-1].swapaxes(0, 1), all_frames(files[0])[3])


@pytest.mark.slow
def test_any_frame_is_found_in_any_container(vision_ranks, tmp_path):
    vision_ranks.run(1, check_containers, tmp_path)


def check_seeking(folder):
    import av

    path = write_video(folder / "a.mp4")
    expected, frames, content = (
        all_frames(path),
        scan(path).frames_at([31, 35]),
        Path(path).read_bytes(),
    )
    with av.open(path) as container:
        packets = [each for each in container.demux(video=0) if each.size]
        keys = [each.pos for each in packets if each.is_keyframe]
    holed = content[: keys[1]] + b"\xff" * (keys[3] - keys[1]) + content[keys[3] :]
    assert np.array_equal(list(decode_frames(holed, frames)), expected[[31, 35]])
    with pytest.raises(InputError, match="damaged"):
        list(decode_frames(holed, scan(path).frames_at([15])))


@pytest.mark.slow
def test_frames_before_the_nearest_key_frame_are_not_decoded(vision_ranks, tmp_path):
    vision_ranks.run(1, check_seeking, tmp_path)


def test_a_videos_digest_covers_a_small_file_whole_and_a_large_one_in_blocks():
    def changed(content, at):
        return content[:at] + b"\1" + content[at + 1 :]

    small, large = bytes(2**18), bytes(2**22)
    spots = [*range(0, len(small), 4099), len(small) - 1]
    assert sampled_digest(small) not in {sampled_digest(changed(small, at)) for at in spots}
    others = changed(large, 0), changed(large, len(large) - 1), large + b"\0"
    assert sampled_digest(large) not in set(map(sampled_digest, others))
    assert sampled_digest(large) == sampled_digest(changed(large, 2**15))
    # Prepared data holds such digests, so they must never change.
    assert sampled_digest(bytes(range(256)) * 4000) == "f382f66aa8c63459add5506f45946e43"


def check_ways_of_naming(folder):
    saved, clip = (
        save_processor(folder / "processor", "qwen2_5_vl"),
        write_video(folder / "a.mp4", 6),
    )
    processor = AutoProcessor.from_pretrained(saved)

    def said(words):
        return [{"from": "human", "value": words}, {"from": "gpt", "value": "So."}]

    rows = [
        {"messages": said("<video>\nWhat?"), "video": "a.mp4"},
        {"messages": said("What?"), "videos": [clip]},
        {"messages": chat({"type": "video_url", "video_url": {"url": f"file://{clip}"}}, "What?")},
    ]
    found = rows_of(prepare(folder, rows, saved, "--num-proc", 2), processor)
    stored = [{"bytes": Path(clip).read_bytes(), "path": "gone.mp4"}, {"bytes": None, "path": clip}]
    columns = {"question": ["What?"] * 2, "answer": ["So."] * 2}
    columns["video"] = pa.array(stored, datasets.Video()())
    table = datasets.Dataset(pa.table(columns)).cast_column("video", datasets.Video(decode=False))
    table.to_parquet(folder / "table.parquet")
    (folder / "second").mkdir()
    found += rows_of(prepare(folder / "second", folder / "table.parquet", saved), processor)
    assert len(found) == 5
    with with_transformers_own_pyav_reader():
        for row in found:
            assert_as_processor(row, processor, chat(video(clip), "What?"))


@pytest.mark.slow
def test_each_way_of_naming_a_file_gives_the_same_row(vision_ranks, tmp_path):
    vision_ranks.run(1, check_ways_of_naming, tmp_path)


def check_faults(folder):
    (folder / "old").mkdir()
    saved, photo = save_processor(folder / "processor", "qwen3_vl"), write_image(folder / "a.png")
    clip, cut = write_video(folder / "old/a.mp4"), folder / "cut.mp4"
    cut.write_bytes(Path(write_video(cut, movflags="faststart")).read_bytes()[:-5])
    unknown, resized = folder / "unknown.mp4", folder / "resized.mjpeg"
    unknown.write_bytes(Path(clip).read_bytes().replace(b"avc1", b"none"))
    stills = [write_image(folder / f"{side}.jpg", size=(side, 16)) for side in (32, 48)]
    resized.write_bytes(b"".join(Path(each).read_bytes() * 8 for each in stills))
    faults = {
        "video 1: cannot open": {"messages": chat(video("absent.mp4"))},
        "it is damaged, or no video": {"messages": chat(video("chats.jsonl"))},
        "a frame is incomplete": {"messages": chat(video(cut))},
        "FFmpeg has no decoder for it": {"messages": chat(video(unknown))},
        "its size changes from 32 × 16 to 48 × 16": {"messages": chat(video(resized))},
        "it is a single image": {"messages": chat("What?"), "videos": [photo, photo]},
        "video files go in a column 'videos'": {"messages": chat("What?"), "video": [clip]},
        "its 'fps' is '2'": {"messages": chat(video(clip, fps="2"))},
        "has 'nframes', which is not read": {"messages": chat(video(clip, nframes=4))},
    }
    rows = [{"messages": chat(video(clip))}, *faults.values()]
    with contextlib.redirect_stderr(io.StringIO()) as said:
        path = prepare(folder, rows, saved, "--skip-bad-rows", "--decode-images")
    skipped = [line for line in said.getvalue().splitlines() if line.startswith("skipped")]
    for number, (fault, line) in enumerate(zip(faults, skipped, strict=True), 2):
        assert f"line {number}: " in line and fault in line, line

    processor = AutoProcessor.from_pretrained(saved)
    (visual,) = rows_of(path, processor)[0].visuals
    before = visual.load([3, 4])["pixel_values"]
    (folder / "old").rename(folder / "new")
    with pytest.raises(InputError, match=r"cannot open .*old/a\.mp4 .*--data-path-map"):
        visual.load([0])
    (visual,) = rows_of(path, processor, [(str(folder / "old"), str(folder / "new"))])[0].visuals
    assert np.array_equal(visual.load([3, 4])["pixel_values"], before)
    write_video(folder / "new/a.mp4", 41)
    with pytest.raises(InputError, match=r"new/a\.mp4 has changed"):
        visual.load([0])
    assert visual.source == "video 1 in chats.arrow, row 0"


@pytest.mark.slow
def test_a_bad_missing_or_changed_file_is_named(vision_ranks, tmp_path):
    vision_ranks.run(1, check_faults, tmp_path)
