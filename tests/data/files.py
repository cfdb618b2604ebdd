"""Writes and reads back the data files of these tests."""

import json
import struct
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scheduler_service.data import DataSource, open_dataset

ROWS = [[5, 6, 7, 8], [9, 10], [11, 12, 13], [14]]


def as_table(data):
    if isinstance(data, pa.Table):
        return data
    return pa.table(data if isinstance(data, dict) else {"input_ids": data})


def write_arrow(path, data, *, stream=True, batch_rows=None, compression=None):
    table = as_table(data)
    path.parent.mkdir(parents=True, exist_ok=True)
    new_writer = pa.ipc.new_stream if stream else pa.ipc.new_file
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(path, table.schema, options=options) as writer:
        writer.write_table(table, batch_rows)
    return path


def write_parquet(path, data, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(as_table(data), path, **options)
    return path


def write_jsonl(path, data):
    path.write_text("".join(json.dumps(row) + "\n" for row in as_table(data).to_pylist()))
    return path


WRITERS = {
    "arrow": lambda folder, data: write_arrow(folder / "d.arrow", data, batch_rows=3),
    "zstd": lambda folder, data: write_arrow(folder / "d.arrow", data, compression="zstd"),
    "parquet": lambda folder, data: write_parquet(folder / "d.parquet", data, row_group_size=3),
    "jsonl": lambda folder, data: write_jsonl(folder / "d.jsonl", data),
}


def write_megatron(prefix, documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    boundaries = [0, *accumulate(map(len, documents))]
    pointers = [0, *accumulate(sequence.nbytes for sequence in sequences)][:-1]
    code = {np.uint16: 8, np.int32: 4, np.float32: 7}[dtype]
    count = len(sequences)
    with open(f"{prefix}.bin", "wb") as file:  # noqa: PTH123
        file.writelines(sequence.tobytes() for sequence in sequences)
    with open(f"{prefix}.idx", "wb") as file:  # noqa: PTH123
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, len(boundaries)))
        file.write(struct.pack(f"<{count}i{count}q", *map(len, sequences), *pointers))
        file.write(struct.pack(f"<{len(boundaries)}q", *boundaries))
    return prefix


def load(path, column=None, split=None, **options):
    return open_dataset(DataSource(str(path), column, split), **options)


def with_lengths(folder, lengths, name="lengths.npy"):
    np.save(folder / name, np.asarray(lengths))
    return load(folder / name)


def tokens_of(dataset):
    rows = [dataset.read(row).tokens.tolist() for row in range(len(dataset))]
    assert dataset.lengths.tolist() == list(map(len, rows))
    return rows


def targets_of(dataset):
    rows = map(dataset.read, range(len(dataset)))
    return [(tokens if mask is None else tokens[mask]).tolist() for tokens, mask in rows]
