"""Writes what `dyncp prepare` makes: one Arrow IPC stream, with a row for each input row.

Version 1 has `input_ids` (large_list<int32>) and `loss_mask` (large_list<bool>, true on targets).
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from scheduler_service.data import Row
from scheduler_service.data.formats.arrow import PREPARED_KEY, PREPARED_VERSION
from scheduler_service.errors import InputError


@dataclass
class Totals:
    rows: int = 0
    empty_rows: int = 0
    rows_without_targets: int = 0
    tokens: int = 0
    targets: int = 0


def write_rows(path: Path, batches: Iterable[Sequence[Row]], tokenizer_name: str) -> Totals:
    """The file appears whole or not at all."""
    schema = pa.schema(
        {"input_ids": pa.large_list(pa.int32()), "loss_mask": pa.large_list(pa.bool_())},
        {PREPARED_KEY: str(PREPARED_VERSION), b"dyncp.prepared.tokenizer": tokenizer_name},
    )
    totals = Totals()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            with pa.ipc.new_stream(file, schema) as writer:
                for rows in batches:
                    writer.write_batch(pa.record_batch(_columns(rows, totals), schema))
            file.flush()
            os.fsync(file.fileno())
        _check_trainable(totals)
        draft.replace(path)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; choose another --output"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return totals


def _columns(rows: Sequence[Row], totals: Totals) -> list[pa.Array]:
    """The rows as Arrow columns. Adds them to `totals`."""
    masks = [np.ones(len(tokens), np.bool_) if mask is None else mask for tokens, mask in rows]
    for mask in masks:
        totals.rows += 1
        totals.empty_rows += len(mask) == 0
        totals.rows_without_targets += len(mask) > 0 and not mask.any()
        totals.tokens += len(mask)
        totals.targets += int(np.count_nonzero(mask))
    offsets = np.cumsum([0, *map(len, masks)])
    tokens = np.concatenate([row.tokens for row in rows], dtype=np.int32)
    return [
        pa.LargeListArray.from_arrays(offsets, flat) for flat in (tokens, np.concatenate(masks))
    ]


def _check_trainable(totals: Totals) -> None:
    if totals.tokens == 0:
        raise InputError("the input has no usable rows; check it, and --column")
    if totals.targets == 0:
        raise InputError(
            "no chat has an assistant turn, so there is nothing to train on; "
            "give the model's messages the role 'assistant'"
        )
