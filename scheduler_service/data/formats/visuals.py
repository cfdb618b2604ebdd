"""The column of images and videos in the Arrow files of `dyncp prepare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from scheduler_service.data.formats.lists import to_numpy
from scheduler_service.data.storage.extras import Arrays
from scheduler_service.data.storage.index import map_file
from scheduler_service.data.stored_visuals import COLUMN, StoredFile, StoredFrame, StoredVisual
from scheduler_service.errors import InputError

PROCESSOR_KEY = b"dyncp.prepared.processor"  # of the schema's metadata; its value is JSON

_FILE = pa.struct({"path": pa.string(), "content": pa.large_binary(), "digest": pa.string()})
_FRAME = pa.struct(dict.fromkeys(StoredFrame._fields, pa.int64()))
_NUMBERS = ("start", "stop", "pieces", "patches")
TYPE = pa.list_(
    pa.struct(
        {"kind": pa.string(), **dict.fromkeys(_NUMBERS, pa.int32())}
        | {"grid": pa.list_(pa.int32()), "seconds_per_piece": pa.float64()}
        | {"keeps_alpha": pa.bool_(), "files": pa.list_(_FILE), "frames": pa.list_(_FRAME)}
    )
)


def column_of(rows: Sequence[Sequence[StoredVisual]]) -> pa.Array:
    return pa.array(rows, TYPE)  # a named tuple has its fields in the struct's order


def index_arrays(path: Path, source_rows: NDArray[np.int64]) -> Arrays:
    """One pass over the file, which touches no image that it holds.

    For each visual, the arrays have its usable row and its `_NUMBERS`. For each record batch, they
    have its first row in the file and its byte. `record` is the processor's JSON.
    """
    source = pa.BufferReader(pa.py_buffer(map_file(path)))
    try:
        reader = pa.ipc.open_stream(source)
        record = (reader.schema.metadata or {})[PROCESSOR_KEY]
    except (pa.ArrowException, OSError, KeyError):
        raise InputError(
            f"{path} has the images of `dyncp prepare`, but was saved again in another form; use "
            "the file that it wrote, or prepare the data again"
        ) from None
    columns: dict[str, list[NDArray[Any]]] = {name: [] for name in ("row", *_NUMBERS)}
    batches, first, byte = [], 0, source.tell()
    for batch in reader:
        lists = batch.column(COLUMN)
        rows = first + to_numpy(lists.value_parent_indices())
        columns["row"].append(source_rows.searchsorted(rows))
        for name in _NUMBERS:
            columns[name].append(to_numpy(lists.flatten().field(name)).astype(np.int32))
        batches.append((first, byte))
        first, byte = first + len(batch), source.tell()
    arrays = {name: np.concatenate(parts) for name, parts in columns.items()}
    first_rows, first_bytes = np.array(batches, np.int64).T.copy()
    batch_starts = {"batch_rows": first_rows, "batch_bytes": first_bytes}
    return arrays | batch_starts | {"record": np.frombuffer(record, np.uint8)}


def read_row(memory: Any, arrays: Arrays, source_row: int) -> list[StoredVisual]:
    """From a map of the file. Images and videos that the file holds stay views of it."""
    buffer, number = (
        pa.py_buffer(memory),
        arrays["batch_rows"].searchsorted(source_row, "right") - 1,
    )
    message = pa.ipc.read_message(buffer.slice(int(arrays["batch_bytes"][number])))
    batch = pa.ipc.read_record_batch(message, pa.ipc.read_schema(buffer))
    visuals = []
    for entry in batch.column(COLUMN)[source_row - int(arrays["batch_rows"][number])]:
        fields = {name: entry[name].as_py() for name in StoredVisual._fields if name != "files"}
        fields["grid"] = fields["grid"] and tuple(fields["grid"])
        fields["frames"] = [StoredFrame(**frame) for frame in fields["frames"]]
        files = [
            StoredFile(file["path"].as_py(), file["content"].as_buffer(), file["digest"].as_py())
            for file in entry["files"]
        ]
        visuals.append(StoredVisual(**fields, files=files))
    return visuals
