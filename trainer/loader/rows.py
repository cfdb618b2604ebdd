"""Reads a microbatch's samples on the rank that trains on them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scheduler_service.data import Dataset, Row, Samples
from scheduler_service.data.visuals import BarePlaceholders, Visual
from scheduler_service.errors import InputError
from scheduler_service.text import plain

ReadRow = Callable[[int, int, int, int], Row]
"""Takes (dataset, row, start, length) and returns those tokens of that row."""

_PIXEL_COLUMNS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")
_PREPARE = "make it from the chats with `dyncp prepare --processor MODEL`"
_CHECK_SHARE = 0.002  # the share of wall time spent on checking that no data file has changed


class RowReader:
    """Reads from the job's datasets, or through the user's own function."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        vocab_size: int | None,
        read_row: ReadRow | None = None,
        processor: Any = None,
        path_map: Sequence[tuple[str, str]] = (),
        bare: BarePlaceholders | None = None,
    ) -> None:
        """`processor` and `path_map` are as for `Loader`, and `bare` knows the model's tokens."""
        for dataset in datasets:
            if read_row is None and not dataset.has_tokens:
                raise InputError(
                    f"{dataset.ref.source.path} holds lengths but no tokens; train on tokenized "
                    "data, or give the loader a read_row function"
                )
        self._datasets = datasets
        self._readers = (
            [] if read_row else [_reader(each, processor, path_map) for each in datasets]
        )
        self._vocab_size, self._bare = vocab_size, bare or BarePlaceholders()
        self._read_row = read_row or self._read_from_dataset
        self._own_rows = read_row is not None
        self._next_check = 0.0

    def read(self, samples: Samples) -> list[Row]:
        self._check_unchanged()
        columns = (samples.datasets, samples.rows, samples.starts, samples.lengths)
        rows = []
        for dataset, index, start, length in np.stack(columns, axis=1).tolist():
            row = self._read_row(dataset, index, start, length)
            if fault := self._fault(row, length):
                raise InputError(f"the sample at {self._locate(dataset, index)} {fault}")
            if bare := self._bare.count(row.tokens, row.visuals):
                where = f"the sample at {self._locate(dataset, index)}"
                self._bare.warn_once(where, bare, _PREPARE)
            rows.append(row)
        return rows

    def _read_from_dataset(self, dataset: int, row: int, start: int, length: int) -> Row:
        return self._readers[dataset](row, start, length)

    def _locate(self, dataset: int, row: int) -> str:
        return f"row {row}" if self._own_rows else self._datasets[dataset].locate(row)

    def _fault(self, row: Row, length: int) -> str | None:
        if len(row.tokens) != length:
            return f"has {len(row.tokens)} tokens, but was planned as {length}; correct its length"
        if row.loss_mask is not None and len(row.loss_mask) != length:
            return f"has {length} tokens and a loss mask of {len(row.loss_mask)}; make them equal"
        for name, values in row.per_token.items():
            if (shape := list(np.shape(values)))[:1] != [length]:
                return f"has {length} tokens and {name!r} of shape {shape}; give one entry a token"
        for visual in row.visuals:
            if not isinstance(visual, Visual):
                kind = type(visual).__name__
                return f"has {kind!r} in `visuals`, which read_row cannot supply; {_PREPARE}"
            if visual.token_positions[0] < 0 or visual.token_positions[-1] >= length:
                return f"has {length} tokens, and ends inside {visual.source}; cut it elsewhere"
        if (lowest := np.min(row.tokens)) < 0:
            return f"holds token id {lowest}; ids start at 0, so check the token column"
        if self._vocab_size is not None and (highest := np.max(row.tokens)) >= self._vocab_size:
            return (
                f"holds token id {highest}, beyond the model's vocabulary of {self._vocab_size}; "
                "tokenize the data for this model, or use a model with a larger vocabulary "
                "(--vocab-size, for the built-in one)"
            )
        return None

    def _check_unchanged(self) -> None:
        start = time.monotonic()
        if start >= self._next_check:
            busy = time.thread_time()
            for dataset in self._datasets:
                dataset.check_unchanged()
            self._next_check = start + (time.thread_time() - busy) / _CHECK_SHARE


def _reader(
    dataset: Dataset, processor: Any, path_map: Sequence[tuple[str, str]]
) -> Callable[[int, int, int], Row]:
    """Refuses data whose placeholders would be trained on without their images."""
    source = dataset.ref.source
    for column in dataset.passed_over.columns:
        if column in _PIXEL_COLUMNS and column not in source.ignore_columns:
            raise InputError(
                f"{plain(source.path)} has the column {column!r}, and pixels are not read from "
                f"tokenized data; {_PREPARE}"
            )
    if dataset.processor_record is None:
        return dataset.read
    if processor is None:
        raise InputError(
            f"{plain(source.path)} was prepared with images. Train a vision-language model on it: "
            "with --vision-tower trained, frozen or lora, or with Loader(processor=...)"
        )
    from scheduler_service.images.loading import VisualRows  # needs Pillow and transformers

    return VisualRows(dataset, processor, path_map).read
