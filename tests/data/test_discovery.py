import json

import datasets
import pyarrow as pa
import pytest

from scheduler_service.errors import InputError
from tests.data.files import ROWS, load, tokens_of, write_arrow, write_jsonl, write_parquet

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n"


def saved(rows):
    return datasets.Dataset.from_dict({"input_ids": rows})


def test_a_saved_dataset_is_what_its_state_lists_in_that_order(tmp_path):
    saved([[1], [2], [3]]).save_to_disk(tmp_path, num_shards=3)  # stale after the next line
    saved(ROWS).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"input_ids": [0]})
    assert list(tmp_path.glob("cache-*.arrow")) and list(tmp_path.glob("*-of-00003.arrow"))
    assert tokens_of(load(tmp_path)) == ROWS

    state = json.loads((tmp_path / "state.json").read_text())
    state["_data_files"].reverse()
    (tmp_path / "state.json").write_text(json.dumps(state))
    assert tokens_of(load(tmp_path)) == ROWS[2:] + ROWS[:2]

    (tmp_path / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00002\.arrow is listed .* but missing"):
        load(tmp_path)


def test_a_saved_selection_keeps_its_order(tmp_path):
    saved(ROWS).select([3, 0]).save_to_disk(tmp_path)
    assert tokens_of(load(tmp_path)) == [ROWS[3], ROWS[0]]


def test_a_dataset_dict_gives_one_split(tmp_path):
    datasets.DatasetDict(test=saved([[1]]), train=saved(ROWS)).save_to_disk(tmp_path)
    assert tokens_of(load(tmp_path)) == ROWS
    assert tokens_of(load(tmp_path, split="test")) == [[1]]
    assert tokens_of(load(tmp_path / "test")) == [[1]]
    with pytest.raises(InputError, match="no split named 'valid'; choose one of test, train"):
        load(tmp_path, split="valid")
    with pytest.raises(InputError, match="single split"):
        load(tmp_path / "train", split="test")


@pytest.mark.parametrize(
    "pattern",
    ["data/{}-00000-of-00001.parquet", "{}/0.parquet", "my_{}.parquet", "split={}/part-0.parquet"],
)
def test_a_hub_snapshot_gives_one_split(tmp_path, pattern):
    for split, rows in {"train": ROWS, "test": [[1]], "validation": [[2]]}.items():
        write_parquet(tmp_path / pattern.format(split), rows)
    (tmp_path / "README.md").write_text("# Card")
    (tmp_path / "stats.json").write_text("{}")
    assert tokens_of(load(tmp_path)) == ROWS
    assert tokens_of(load(tmp_path / "**/*.parquet")) == ROWS
    assert tokens_of(load(tmp_path, split="test")) == [[1]]
    assert tokens_of(load(tmp_path, split="val")) == [[2]]
    assert tokens_of(load(tmp_path / pattern.format("test"))) == [[1]]


def test_splits_with_names_of_their_own_are_never_mixed(tmp_path):
    for number, split in enumerate(["train_sft", "train_gen", "holdout"]):
        write_parquet(tmp_path / f"{split}-00000-of-00001.parquet", [[number]])
    with pytest.raises(InputError, match="split"):
        load(tmp_path)
    assert tokens_of(load(tmp_path, split="train_gen")) == [[1]]
    assert tokens_of(load(tmp_path, split="holdout")) == [[2]]
    write_parquet(tmp_path / "train-00000-of-00001.parquet", [[3]])
    assert tokens_of(load(tmp_path)) == [[3]]


def test_shards_with_no_suffix_are_known_by_content(tmp_path):
    write_arrow(tmp_path / "part-10", [[10]], stream=False)
    write_arrow(tmp_path / "part-2", [[2]])
    (tmp_path / "LICENSE").write_text("Apache")
    assert tokens_of(load(tmp_path)) == [[2], [10]]


def test_test_data_is_not_trained_on_by_default(tmp_path):
    write_parquet(tmp_path / "test-0.parquet", ROWS)
    with pytest.raises(InputError, match="no split named 'train'"):
        load(tmp_path)
    assert tokens_of(load(tmp_path / "test-*")) == ROWS


def test_several_configurations_are_not_mixed_unasked(tmp_path):
    write_parquet(tmp_path / "en/train-00000-of-00001.parquet", [[1]])
    write_parquet(tmp_path / "fr/train-00000-of-00001.parquet", [[2]])
    with pytest.raises(InputError, match=r"several datasets \(en, fr\)"):
        load(tmp_path)
    assert tokens_of(load(tmp_path / "*")) == [[1], [2]]


def test_shards_come_in_natural_order_whatever_their_integer_width(tmp_path):
    write_parquet(tmp_path / "part-10.parquet", pa.array([[70_000]], pa.list_(pa.int64())))
    write_parquet(tmp_path / "part-2.parquet", pa.array([[2, 2]], pa.list_(pa.uint16())))
    write_parquet(tmp_path / "part-3.parquet", pa.array([], pa.list_(pa.int32())))
    write_parquet(tmp_path / "_temporary/part-1.parquet", [[0]])
    for name in ("_SUCCESS", ".part-2.parquet.crc", "part-2.parquet.crc"):
        (tmp_path / name).write_text("x")
    for path in (tmp_path, tmp_path / "part-*", tmp_path / "*.parquet"):
        dataset = load(path)
        assert tokens_of(dataset) == [[2, 2], [70_000]]
        assert dataset.locate(1) == "part-10.parquet, row 0"


def test_links_to_blobs_are_followed_under_their_own_names(tmp_path):
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/train.jsonl").symlink_to(write_jsonl(tmp_path / "0a1b", ROWS))
    assert load(tmp_path / "snapshot").locate(1) == "train.jsonl, line 2"


def test_an_interrupted_download_is_noticed(tmp_path):
    write_parquet(tmp_path / "train-00000-of-00002.parquet", ROWS)
    with pytest.raises(InputError, match=r"holds 1 files named train-\*, but their names count 2"):
        load(tmp_path)
    assert tokens_of(load(tmp_path / "**")) == ROWS


@pytest.mark.parametrize("name", ["b.arrow", "b.parquet", "b.jsonl", "b.csv"])
def test_a_git_lfs_pointer_is_called_that(tmp_path, name):
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        load(tmp_path)


def test_wrong_paths_name_their_cause(tmp_path):
    for path, message in {
        tmp_path / "absent": "absent does not exist",
        tmp_path / "*.arrow": "no file matches",
        tmp_path: "holds no data files",
    }.items():
        with pytest.raises(InputError, match=message):
            load(path)
    write_arrow(tmp_path / "a.arrow", ROWS)
    with pytest.raises(InputError, match="has no splits, so none named 'test'"):
        load(tmp_path, split="test")
    write_parquet(tmp_path / "a.parquet", ROWS)
    with pytest.raises(InputError, match=r"mixes formats \(a\.arrow, a\.parquet\)"):
        load(tmp_path)
