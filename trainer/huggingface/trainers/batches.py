"""Which rows make each global batch, and what a checkpoint keeps of that."""

from __future__ import annotations

import base64
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import RandomSampler

from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from .records import damaged, read_record
from .rows import Lengths

RECORD = "dyncp_batches.json"
RECORD_FIELDS = {
    **dict.fromkeys(("ranks", "global_batch_size", "asked_batch_size", "rows_per_epoch"), int),
    **dict.fromkeys(("lengths", "order"), str),
}
_FILES = "image_files"  # an optional key of that record: `_hashes_by_range`, in base64
_MOST_RANGES = 4096  # which keeps that key under 44 kB. Stored records depend on this number
RESTART = "or set ignore_data_skip=True to start the epoch again"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerBatches:
    """Cuts the sampler's order into global batches, as transformers does in one process.

    Attributes:
        size: Rows in a global batch. An epoch's last may have fewer.
        rows: The number of rows that an epoch uses.
        asked: The global batch size that this launch's arguments imply. It differs from `size`
            after a resume on another number of ranks.
    """

    sampler: Any
    lengths: Lengths
    seed: int
    ranks: int
    size: int
    rows: int
    asked: int

    @classmethod
    def of(cls, args: Any, sampler: Any, lengths: Lengths, per_device: int, passes: int) -> Self:
        """`passes` is the number of accumulation steps, each of `per_device` rows a rank."""
        together = rows_per_pass(args, per_device)
        rows = len(sampler)
        if args.dataloader_drop_last:
            if rows < together:
                raise InputError(
                    f"dataloader_drop_last leaves none of the {rows} rows, as a batch takes "
                    f"{together}; turn it off"
                )
            rows -= rows % together
        seed = args.seed if args.data_seed is None else args.data_seed
        size = together * passes
        return cls(sampler, lengths, seed, args.world_size, size, rows, size)

    def __len__(self) -> int:
        return -(-self.rows // self.size)

    def epoch(self, number: int) -> tuple[Tensor, ...]:
        """Each batch's rows. They depend on the seed alone, and leave the random state alone."""
        sampler = self.sampler
        if type(sampler) is RandomSampler and sampler.generator is None:  # as accelerate seeds it
            generator = torch.Generator().manual_seed(self.seed + number)
            source = sampler.data_source
            sampler = RandomSampler(source, sampler.replacement, sampler.num_samples, generator)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed + number)
            order = torch.tensor(list(sampler))
        return order[: self.rows].split(self.size)  # type: ignore[no-any-return]

    def record(self) -> dict[str, Any]:
        record = {
            "ranks": self.ranks,
            "global_batch_size": self.size,
            "asked_batch_size": self.asked,
            "rows_per_epoch": self.rows,
            "lengths": self.lengths.digest,
            "contents": f"{self.lengths.contents:016x}",
            "order": exchange.digest(torch.cat(self.epoch(0))),
        }
        if (files := self.lengths.files) is not None:
            record[_FILES] = base64.b64encode(_hashes_by_range(files).data).decode()
        return record

    def resumed(self, checkpoint: Path) -> Self:
        """The batches that continue a checkpoint's run. Refuses other data or another order.

        A checkpoint of transformers' own trainer has no record, and is not checked.
        """
        if (saved := read_record(checkpoint / RECORD, RECORD_FIELDS)) is None:
            return self
        size = kept_batch_size(saved, self.ranks, self.asked)
        batches = replace(self, size=size, rows=saved["rows_per_epoch"])
        record = batches.record()
        if record["lengths"] != saved["lengths"]:
            raise InputError(f"train_dataset is not the checkpoint's; restore it, {RESTART}")
        if saved.get("contents", record["contents"]) != record["contents"]:  # older ones lack it
            raise InputError(
                "train_dataset is not the checkpoint's: its rows have the same lengths, but other "
                f"tokens or labels; restore it, {RESTART}"
            )
        if _FILES in saved and self.lengths.files is not None:
            _require_same_files(checkpoint / RECORD, saved[_FILES], self.lengths.files)
        if record["order"] != saved["order"]:
            raise InputError(
                "the order of the rows is not the checkpoint's; restore seed, data_seed and "
                f"train_sampling_strategy, {RESTART}"
            )
        return batches


def _row_ranges(rows: int) -> list[range]:
    """Cuts a dataset into a bounded number of ranges. In a small one, each is a single row."""
    size = -(-rows // _MOST_RANGES)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


def _hashes_by_range(files: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """As `Lengths.files`, with one pair of hashes for each of the `_row_ranges`."""
    parts = (files[rows.start : rows.stop].T for rows in _row_ranges(len(files)))
    hashes = [[xxhash.xxh32_intdigest(column.tobytes()) for column in part] for part in parts]
    return np.array(hashes, np.uint32)


def _require_same_files(record: Path, text: Any, files: NDArray[np.uint32]) -> None:
    """Passes over a range that has used other files, as when a collator draws a video's frames."""
    hashes = _hashes_by_range(files)
    try:
        saved = np.frombuffer(base64.b64decode(text), np.uint32).reshape(hashes.shape)
    except (TypeError, ValueError) as error:
        raise damaged(record, f"it has no valid {_FILES}") from error
    same_names, same_contents = (saved == hashes).T
    if len(changed := np.flatnonzero(same_names & ~same_contents)):
        rows = _row_ranges(len(files))[changed[0]]
        where, unit = f"row {rows[0]}", "row"
        if len(rows) > 1:
            where, unit = f"one of rows {rows[0]} to {rows[-1]}", "range"
        if later := len(changed) - 1:
            where += f", and in {later:,} later {unit}{'s' * (later > 1)}"
        raise InputError(
            f"train_dataset is not the checkpoint's: an image has changed in {where}; restore it, "
            f"{RESTART}"
        )


def rows_per_pass(args: Any, per_device: int) -> int:
    """On all ranks together, in one step of gradient accumulation."""
    return per_device * (1 if args.accelerator_config.split_batches else int(args.world_size))


def kept_batch_size(saved: Mapping[str, Any], ranks: int, asked: int) -> int:
    """The global batch size of a checkpoint's record, which another number of ranks keeps."""
    size: int = saved["global_batch_size"]
    if saved["ranks"] == ranks and asked not in (size, saved["asked_batch_size"]):
        raise InputError(
            f"the checkpoint's global batch has {size} rows and this run's has {asked}, "
            "which would skip or repeat some; restore per_device_train_batch_size and "
            f"gradient_accumulation_steps, {RESTART}"
        )
    if size != asked:
        _log.warning(
            "keeping the checkpoint's global batch of %d rows, so that none is skipped or "
            "repeated; on %d ranks the arguments imply %d",
            *(size, ranks, asked),
        )
    return size
