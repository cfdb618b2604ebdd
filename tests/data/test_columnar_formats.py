import io
import struct
import tracemalloc

import datasets
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from scheduler_service.errors import InputError
from tests.data.files import (
    ROWS,
    load,
    tokens_of,
    write_arrow,
    write_megatron,
    write_parquet,
)

INTEGERS = [getattr(pa, f"{u}int{bits}")() for u in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("name", ["data.arrow", "data.parquet", "data"])
@pytest.mark.parametrize("stream", [True, False])
def test_ipc_files_and_streams_are_told_apart_by_content(tmp_path, name, stream):
    assert tokens_of(load(write_arrow(tmp_path / name, ROWS, stream=stream))) == ROWS


@pytest.mark.parametrize("list_of", [pa.list_, pa.large_list])
def test_every_list_and_integer_type_gives_the_same_rows(write, list_of):
    for integer in INTEGERS:
        sliced = pa.array([[1, 2], *ROWS, [3]], list_of(integer))[1:-1]
        assert tokens_of(load(write(sliced))) == ROWS


def test_fixed_size_lists(write):
    rows = pa.array([[0, 0], [1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.int32(), 2))[1:]
    assert tokens_of(load(write(rows))) == rows.to_pylist()


@pytest.mark.parametrize(
    "save",
    [
        lambda data, path: pl.DataFrame(data).write_ipc(path),
        lambda data, path: pl.DataFrame(data).write_ipc(path, compression="lz4"),
        lambda data, path: pl.DataFrame(data).write_ipc_stream(path),
        lambda data, path: pl.DataFrame(data).write_parquet(path),
        lambda data, path: pl.DataFrame(data).write_ndjson(path),
        lambda data, path: datasets.Dataset.from_dict(data).to_parquet(path),
        lambda data, path: datasets.Dataset.from_dict(data).to_json(path),
    ],
)
def test_what_polars_and_datasets_write(tmp_path, save):
    save({"text": list("abcdef"), "input_ids": [None, *ROWS, []]}, tmp_path / "data")
    dataset = load(tmp_path / "data")
    assert (tokens_of(dataset), dataset.skipped_rows) == (ROWS, 2)


@pytest.mark.parametrize("batch_rows", [30, 1100, None])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_random_reads_match_the_rows_across_batches_runs_and_chunks(
    tmp_path, monkeypatch, batch_rows, compression
):
    monkeypatch.setattr("scheduler_service.data.formats.arrow.CHUNK_ROWS", 1200)
    monkeypatch.setattr("scheduler_service.data.formats.rows.CHUNK_TOKENS", 5000)
    random = np.random.default_rng(0)
    lengths = np.concatenate([random.integers(0, 9, 500), random.integers(1, 9, 4500)])
    rows = [random.integers(0, 200_000, length).tolist() for length in lengths]
    path = write_arrow(tmp_path / "d.arrow", rows, batch_rows=batch_rows, compression=compression)
    dataset, used = load(path), np.flatnonzero(lengths)
    assert tokens_of(dataset) == [rows[row] for row in used]
    for row in range(0, len(used), 97):
        assert dataset.locate(row) == f"d.arrow, row {used[row]}"
        assert dataset.read(row, 1).tokens.tolist() == rows[used[row]][1:]


def test_reading_outside_a_row_is_refused(tmp_path):
    dataset = load(write_arrow(tmp_path / "d.arrow", ROWS))
    assert dataset.read(0, 1, 2).tokens.tolist() == [6, 7]
    for arguments in [(4,), (-1,), (0, 5), (0, -1, 1), (0, 2, 3)]:
        with pytest.raises(InputError, match="row"):
            dataset.read(*arguments)


def test_a_stream_cut_at_a_batch_boundary_is_reported(tmp_path):
    whole = write_arrow(tmp_path / "whole.arrow", ROWS, batch_rows=2).read_bytes()
    first_batch = write_arrow(tmp_path / "half.arrow", ROWS[:2]).stat().st_size - 8
    (tmp_path / "cut.arrow").write_bytes(whole[:first_batch])
    assert len(pa.ipc.open_stream(whole[:first_batch]).read_all()) == 2
    with pytest.raises(InputError, match=r"cut\.arrow lacks the stream's end marker"):
        load(tmp_path / "cut.arrow")
    (tmp_path / "twice.arrow").write_bytes(whole * 2)
    with pytest.raises(InputError, match="goes on after the stream's end marker"):
        load(tmp_path / "twice.arrow")


@pytest.mark.parametrize("kind", ["stream", "file", "parquet", "npy"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, kind):
    path = tmp_path / f"d.{kind if kind in ('parquet', 'npy') else 'arrow'}"
    if kind == "npy":
        np.save(path, np.arange(50))
    elif kind == "parquet":
        write_parquet(path, ROWS)
    else:
        write_arrow(path, ROWS, stream=kind == "stream", batch_rows=2)
    whole = path.read_bytes()
    for size in [*range(0, len(whole), 41), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=path.name):
            load(path)


def test_offsets_out_of_order_are_refused(tmp_path):
    path = write_arrow(tmp_path / "d.arrow", ROWS)
    offsets = struct.pack("<5i", 0, 4, 6, 9, 10)
    path.write_bytes(path.read_bytes().replace(offsets, struct.pack("<5i", 0, 4000, 6, 9, 10)))
    with pytest.raises(InputError, match="corrupt"):
        load(path)


def test_empty_and_null_rows_are_skipped_and_counted(write):
    dataset = load(write([[], ROWS[0], None, None, ROWS[1], []]))
    assert (tokens_of(dataset), dataset.skipped_rows) == (ROWS[:2], 4)
    assert dataset.locate(1).endswith(("row 4", "line 5"))


def test_a_null_row_that_owns_values_is_skipped(tmp_path):
    rows = pa.ListArray.from_arrays(
        [0, 2, 4, 5], [1, 2, None, 4, 5], mask=pa.array([0, 1, 0], "i1").cast("bool")
    )
    assert tokens_of(load(write_arrow(tmp_path / "d.arrow", rows))) == [[1, 2], [5]]


@pytest.mark.parametrize("rows", [[[], []], pa.array([[], None], pa.list_(pa.int32()))])
def test_only_empty_rows_are_no_usable_rows(write, rows):
    with pytest.raises(InputError, match="no usable rows"):
        load(write(rows))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1], [2, None]], r"(row 1|line 2): .*'input_ids' holds (a )?null"),
        ([[[1, 2], [3]]], "'input_ids' is list<.*list<.*flatten it"),
        (["some text"], "'input_ids' is string.*dyncp prepare"),
        ([[0.5, 1.0]], "'input_ids' (is list<.*double.*cast it|holds 0.5)"),
    ],
)
def test_what_is_not_tokens_is_refused_with_the_column_and_the_fix(write, rows, message):
    with pytest.raises(InputError, match=message):
        load(write(rows))


def test_the_token_column_is_found_or_the_candidates_are_listed(write):
    assert tokens_of(load(write({"id": [9], "votes": [[1]], "tokens": [[2, 3]]}))) == [[2, 3]]
    assert tokens_of(load(write({"id": [9], "mine": [[4]], "labels": [[4]]}))) == [[4]]
    path = write({"chosen": [[1]], "rejected": [[2, 3]]})
    with pytest.raises(InputError, match="chosen, rejected; choose one with --column"):
        load(path)
    assert tokens_of(load(path, "rejected")) == [[2, 3]]
    with pytest.raises(InputError, match=r"no column 'x'; it has chosen \(list"):
        load(path, "x")
    with pytest.raises(InputError, match=r"id \(int64\), text \(string\).*dyncp prepare"):
        load(write({"id": [7], "text": ["an id is not a length"]}))


def test_shards_must_agree_on_the_column(tmp_path):
    write_arrow(tmp_path / "a.arrow", {"input_ids": ROWS})
    write_arrow(tmp_path / "b.arrow", {"length": [3]})
    with pytest.raises(InputError, match=r"a\.arrow has the column 'input_ids' but b\.arrow"):
        load(tmp_path)


def test_a_column_of_lengths_serves_to_plan_but_not_to_read(write):
    dataset = load(write({"id": [1, 2, 3, 4], "length": pa.array([65_536, None, 0, 3], "int32")}))
    assert (dataset.lengths.tolist(), dataset.skipped_rows) == ([65_536, 3], 2)
    assert not dataset.has_tokens
    with pytest.raises(InputError, match="holds only lengths"):
        dataset.read(0)
    for length in (-1, 2.5, 2**31):
        with pytest.raises(InputError, match=r"(row 1|line 2): the length is"):
            load(write({"length": [1, length]}))


def test_a_stale_length_column_is_caught_when_the_row_is_read(write):
    path = write({"length": [4, 0, 7, 3, 2], "input_ids": [ROWS[0], [], ROWS[1], ROWS[2], []]})
    assert load(path).lengths.tolist() == [4, 2, 3]
    dataset = load(path, "length")
    assert [dataset.read(row).tokens.tolist() for row in (0, 2)] == [ROWS[0], ROWS[2]]
    with pytest.raises(InputError, match=r"(row 2|line 3): .* says 7 tokens, .* holds 2.*stale"):
        dataset.read(1, 0, 1)
    with pytest.raises(InputError, match=r"says 2 tokens, .* holds 0"):
        dataset.read(3)


def test_npy_holds_lengths_and_nothing_else(tmp_path):
    for array in (np.array([3, 0, 5], ">u2"), np.array([[3.0], [np.nan], [5.0]])):
        np.save(tmp_path / "d.npy", array)
        assert load(tmp_path / "d.npy").lengths.tolist() == [3, 5]
    for array in (np.ones((2, 3), int), np.array([[1], [2, 3]], object), np.array(["a"])):
        np.save(tmp_path / "d.npy", array)
        with pytest.raises(InputError, match="one length per row"):
            load(tmp_path / "d.npy")


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_megatron_rows_are_documents(tmp_path, dtype):
    prefix = write_megatron(tmp_path / "v1.0_text", [[[1, 2], [3]], [], [[60_000]], [[]]], dtype)
    for path in (prefix, f"{prefix}.bin", f"{prefix}.idx", tmp_path, tmp_path / "v1*"):
        dataset = load(path)
        assert (tokens_of(dataset), dataset.skipped_rows) == ([[1, 2, 3], [60_000]], 2)
    assert tokens_of(load(prefix, "sequences")) == [[1, 2], [3], [60_000]]


def test_damaged_megatron_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="not an integer type"):
        load(write_megatron(tmp_path / "f", [[[1.5]]], np.float32))
    prefix = write_megatron(tmp_path / "d", [[row] for row in ROWS])
    index, tokens = tmp_path / "d.idx", tmp_path / "d.bin"
    tokens.write_bytes(tokens.read_bytes()[:-2])
    with pytest.raises(InputError, match=r"d\.bin has 18 bytes, but d\.idx describes 20"):
        load(prefix)
    index.write_bytes(index.read_bytes()[:-8])
    with pytest.raises(InputError, match=r"d\.idx cannot be used"):
        load(prefix)
    tokens.unlink()
    with pytest.raises(InputError, match=r"d\.bin is missing"):
        load(prefix)


def test_conversion_holds_a_bounded_part_of_the_tokens(tmp_path, monkeypatch):
    for module in ("rows", "arrow"):
        monkeypatch.setattr(f"scheduler_service.data.formats.{module}.CHUNK_TOKENS", 10_000)
    rows = pa.ListArray.from_arrays(np.arange(0, 2_000_001, 2000), np.ones(2_000_000, np.int32))
    path = write_parquet(tmp_path / "d.parquet", {"input_ids": rows, "labels": rows})
    load(write_parquet(tmp_path / "imports.parquet", ROWS))
    tracemalloc.start()
    try:
        assert load(path).lengths.tolist() == [2000] * 1000
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


class SparseFile(io.FileIO):
    """Leaves a hole for all but the end of a large write, so that gigabytes need no disk."""

    def write(self, data):
        hole = max(len(data) - 2**20, 0)
        self.seek(hole, io.SEEK_CUR)
        return hole + super().write(memoryview(data)[hole:])


@pytest.mark.slow
def test_billions_of_tokens_in_one_column(tmp_path):
    count, length = 4300, 1_000_000
    tokens = np.zeros(count * length, np.uint8)  # whose pages are never touched
    tokens[-1] = 7
    table = pa.table(
        {"input_ids": pa.LargeListArray.from_arrays(np.arange(count + 1) * length, tokens)}
    )
    with (
        SparseFile(tmp_path / "d.arrow", "w") as file,
        pa.ipc.new_stream(file, table.schema) as out,
    ):
        out.write_table(table, 2000)
    dataset = load(tmp_path / "d.arrow")
    assert dataset.lengths.tolist() == [length] * count
    assert dataset.read(count - 1, length - 2).tokens.tolist() == [0, 7]
