import fcntl
import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from scheduler_service.data import check_same_data, reopen_dataset
from scheduler_service.data import shard as shard_module
from scheduler_service.data.storage import index as index_module
from scheduler_service.data.storage.cache import Cache
from scheduler_service.errors import InputError
from tests.data.files import (
    ROWS,
    load,
    tokens_of,
    write_arrow,
    write_megatron,
    write_parquet,
)

OTHER_ROWS = [[5, 6, 7, 8], [9, 99], [11, 12, 13], [14]]


@pytest.fixture
def folder(tmp_path):
    write_arrow(tmp_path / "data/a.arrow", [[1]])
    write_arrow(tmp_path / "data/b.arrow", ROWS)
    return tmp_path / "data"


@pytest.fixture
def builds(monkeypatch):
    """Records each index that is written."""
    written, write_index = [], shard_module.write_index

    def recording(entry, *arguments):
        written.append(entry)
        return write_index(entry, *arguments)

    monkeypatch.setattr(shard_module, "write_index", recording)
    return written


def flip_byte(path, position):
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_the_fingerprint_is_pinned(tmp_path):
    """Checkpoints record it, so a release that changed it could not resume them."""
    (tmp_path / "d.jsonl").write_text('{"input_ids": [1, 2]}\n')
    ref = load(tmp_path / "d.jsonl").ref
    assert (ref.fingerprint, ref.files) == (
        "ea4729b7f46aec785a68a37a5c60802f",
        (("d.jsonl", "8cb94f2402565802dc2324f65fa2df07"),),
    )


def test_a_copy_under_other_names_and_times_is_the_same_data(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    os.utime((copy / "b.arrow").rename(copy / "c.arrow"), (0, 0))
    original, copied = load(folder).ref, load(copy, "input_ids").ref
    assert original.fingerprint == copied.fingerprint
    check_same_data(original, copied)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: write_arrow(folder / "b.arrow", OTHER_ROWS), "b.arrow has changed"),
        (lambda folder: write_arrow(folder / "c.arrow", [[2]]), "c.arrow is new"),
        (lambda folder: write_arrow(folder / "c.arrow", ROWS), "c.arrow is new"),
        (lambda folder: (folder / "a.arrow").unlink(), "a.arrow is missing"),
        (lambda folder: (folder / "a.arrow").rename(folder / "z.arrow"), "b.arrow has another"),
    ],
)
def test_other_content_is_refused_naming_the_file(folder, change, message):
    ref = load(folder).ref
    change(folder)
    with pytest.raises(InputError, match=message):
        reopen_dataset(ref)
    with pytest.raises(InputError, match=message):
        check_same_data(ref, load(folder).ref)


def test_another_column_is_other_data(tmp_path):
    path = write_arrow(tmp_path / "d.arrow", {"a": ROWS, "b": OTHER_ROWS})
    with pytest.raises(InputError, match="the column was a and is now b"):
        check_same_data(load(path, "a").ref, load(path, "b").ref)


def test_one_token_changed_in_a_large_file_is_noticed_though_size_and_time_stay(tmp_path):
    prefix = write_megatron(tmp_path / "d", [[np.zeros(1_000_000)]])
    dataset = load(prefix)
    flip_byte(tmp_path / "d.bin", 1_234_566)
    for check in (dataset.check_unchanged, lambda: dataset.read(0)):
        with pytest.raises(InputError, match=r"d\.bin has changed"):
            check()
    assert load(prefix).ref.fingerprint != dataset.ref.fingerprint


def test_a_running_job_survives_a_touch_but_not_a_cut(folder):
    dataset = load(folder)
    os.utime(folder / "b.arrow", (0, 0))
    dataset.check_unchanged()
    assert tokens_of(dataset)[1:] == ROWS
    os.truncate(folder / "b.arrow", 0)
    with pytest.raises(InputError, match=r"b\.arrow has changed"):
        dataset.read(1)
    (folder / "a.arrow").unlink()
    with pytest.raises(InputError, match=r"a\.arrow has become unreadable"):
        dataset.check_unchanged()


def test_a_file_that_grows_while_it_is_indexed_is_refused(tmp_path, monkeypatch, cache):
    path, write_index = tmp_path / "d.csv", shard_module.write_index
    path.write_text("5\n")

    def after_a_write(*arguments):
        path.write_text("5\n6\n")
        return write_index(*arguments)

    monkeypatch.setattr(shard_module, "write_index", after_a_write)
    with pytest.raises(InputError, match="still being written"):
        load(path)
    assert [entry.suffix for entry in cache.glob("v1/indexes/*")] == [".lock"]


def test_ranks_remap_the_path(folder, tmp_path):
    ref = load(folder).ref
    (tmp_path / "mount").mkdir()
    folder.rename(tmp_path / "mount/data")
    with pytest.raises(InputError, match="--data-path-map THEIRS=OURS"):
        reopen_dataset(ref, path_map=[(str(folder)[:-1], "/nowhere")])
    path_map = [("/", "/nowhere"), (f"{tmp_path}/", str(tmp_path / "mount"))]
    assert tokens_of(reopen_dataset(ref, path_map=path_map))[1:] == ROWS


def test_the_index_is_built_once_and_outside_the_data(folder, builds, cache):
    before = sorted(folder.iterdir())
    assert tokens_of(load(folder)) == tokens_of(load(folder))
    assert len(builds) == 2 and all(entry.is_relative_to(cache) for entry in builds)
    assert sorted(folder.iterdir()) == before


def test_the_cache_folder_comes_from_the_flag_then_the_variable_then_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("DYNCP_CACHE_DIR", str(tmp_path / "variable"))
    assert Cache(tmp_path / "flag").folder == tmp_path / "flag/v1"
    assert Cache().folder == tmp_path / "variable/v1"
    monkeypatch.delenv("DYNCP_CACHE_DIR")
    assert Cache().folder == tmp_path / "xdg/dyncp/v1"


def test_an_unusable_cache_is_an_error_if_chosen_and_else_a_warning(folder, monkeypatch, caplog):
    with pytest.raises(InputError, match=r"cannot write to the cache.*--cache-dir"):
        load(folder, cache_dir=folder / "a.arrow")
    monkeypatch.delenv("DYNCP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "a.arrow"))
    assert tokens_of(load(folder))[1:] == ROWS
    assert "indexed again at each start" in caplog.text


@pytest.mark.parametrize("tokens", [10, 600_000])
def test_a_damaged_index_is_rebuilt(tmp_path, builds, tokens):
    rows = [np.arange(tokens).tolist(), [7]]
    path = write_parquet(tmp_path / "d.parquet", rows)
    load(path)
    entry = builds[0]
    size = entry.stat().st_size
    for count, damage in enumerate(
        [
            lambda: flip_byte(entry, 5),
            lambda: flip_byte(entry, size - 60),
            lambda: os.truncate(entry, size // 2),
            lambda: os.truncate(entry, 0),
        ]
    ):
        damage()
        assert tokens_of(load(path)) == rows
        assert len(builds) == 2 + count


def test_an_index_that_is_damaged_under_a_running_job_is_rebuilt(tmp_path, builds):
    dataset = load(write_parquet(tmp_path / "d.parquet", ROWS))
    for damage in (lambda: flip_byte(builds[0], 0), lambda: os.truncate(builds[0], 0)):
        assert tokens_of(dataset) == ROWS
        damage()
    assert tokens_of(dataset) == ROWS and len(builds) == 3


def test_a_changed_digit_in_a_remembered_digest_is_noticed(tmp_path, cache):
    prefix = write_megatron(tmp_path / "d", [[np.zeros(1_000_000)]])
    ref = load(prefix).ref
    (entry,) = (path for path in cache.glob("v1/digests/*") if not path.suffix)
    sound = entry.read_bytes()
    assert sound.endswith(dict(ref.files)["d.bin"].encode())
    entry.write_bytes(sound[:-1] + (b"1" if sound.endswith(b"0") else b"0"))
    assert load(prefix).ref == ref and entry.read_bytes() == sound


@pytest.mark.parametrize("deleted", [".", "v1/indexes"])
def test_the_cache_may_be_deleted_during_indexing(tmp_path, monkeypatch, cache, deleted):
    def deleting_twice(*arguments, real=index_module._store):
        if next(calls) < 2:
            shutil.rmtree(cache / deleted)
        return real(*arguments)

    calls = itertools.count()
    monkeypatch.setattr(index_module, "_store", deleting_twice)
    assert tokens_of(load(write_parquet(tmp_path / "d.parquet", ROWS))) == ROWS


def test_the_cache_may_be_cleared_under_a_running_job(tmp_path, cache):
    dataset = load(write_parquet(tmp_path / "d.parquet", ROWS))
    shutil.rmtree(cache)
    assert tokens_of(dataset) == ROWS


def test_the_index_layout_is_pinned(tmp_path, builds):
    """If this fails, raise INDEX_VERSION along with the new expectation."""
    (tmp_path / "d.jsonl").write_text('{"input_ids": [1, 300], "labels": [-100, 300]}\n')
    load(tmp_path / "d.jsonl")
    content = builds[0].read_bytes()
    assert builds[0].parent.parent.name == "v1"
    assert content[:12] == bytes([1, 0, 44, 1, 0b0100_0000, 0, 0, 0, 2, 0, 0, 0])
    assert json.loads(content[48:-40])["rows"] == 1
    assert content[-32:] == b"0baf8f87fe1eadd2d6d3cf6b7a492737"


def test_many_openers_convert_each_file_once(tmp_path, builds):
    for number in range(4):
        write_parquet(tmp_path / f"{number}.parquet", [[number] * 50_000])
    with ThreadPoolExecutor(8) as pool:
        opened = list(pool.map(load, [tmp_path] * 8))
    assert len(builds) == 4
    assert all(dataset.read(3, 49_999).tokens.tolist() == [3] for dataset in opened)


def test_processes_share_a_cold_cache_and_import_nothing_heavy(tmp_path):
    path = write_parquet(tmp_path / "d.parquet", ROWS)
    script = (
        "import sys; from scheduler_service.data import *; "
        "assert 'pyarrow' not in sys.modules; "
        "print(open_dataset(DataSource(sys.argv[1])).read(2).tokens.tolist()); "
        "assert not {'numba', 'torch', 'datasets', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, str(path)]
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(subprocess.check_output, [command] * 3)) == {b"[11, 12, 13]\n"}


def test_a_frozen_builder_is_not_waited_for_without_end(tmp_path, builds, monkeypatch):
    monkeypatch.setattr("scheduler_service.data.storage.cache._LOCK_PATIENCE_SECONDS", 0.05)
    path = write_parquet(tmp_path / "d.parquet", ROWS)
    load(path)
    builds[0].unlink()
    with builds[0].with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert tokens_of(load(path)) == ROWS


def test_more_shards_than_open_files(tmp_path):
    for number in range(300):
        write_arrow(tmp_path / f"{number}.arrow", [[number]])
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert tokens_of(load(tmp_path)) == [[number] for number in range(300)]
    assert len(os.listdir("/dev/fd")) <= before + 256  # noqa: PTH208
