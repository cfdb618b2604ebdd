"""Cuts a streamed dataset into global batches, and keeps a run's position in it."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import xxhash
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from scheduler_service.data import Row
from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from ...agreement import Agreement
from .batches import RECORD, RECORD_FIELDS, RESTART, kept_batch_size, rows_per_pass
from .columns import with_common_types
from .records import damaged, read_record
from .rows import Lengths, Rows
from .shared_rows import SharedRows
from .stream_reader import Examples, StreamReader

_STREAM_FIELDS = {"passes": int, "epoch": int, "steps": int, "last_batch": str}


class Position(NamedTuple):
    """A position in a stream, between two global batches.

    Attributes:
        steps: The batches of this epoch that lie before it.
        last_batch: The digest of the last of those, if it is known.
    """

    epoch: int = 0
    steps: int = 0
    last_batch: str = ""


class StreamBatch(NamedTuple):
    """One global batch, collated.

    Attributes:
        first_row: The number of rows before it in the epoch.
        examples: Its rows as the stream gave them, by the original's steps of accumulation.
        samples: For each row, its samples by where they start.
        shared: Fetches the images of those samples, if different ranks have collated them.
    """

    first_row: int
    examples: Examples
    samples: list[dict[int, Row]]
    lengths: Lengths
    digest: str
    shared: SharedRows | None = None


@dataclass(frozen=True)
class StreamBatches:
    """The global batches that transformers takes from a stream in one process.

    It ignores `dataloader_drop_last` for a stream, and so do these.

    Attributes:
        args: The trainer's.
        together, passes: A global batch is so many accumulation steps of so many rows.
        asked: As in `TrainerBatches`.
        trained: Returns the number of steps that the run has trained.
        positions: Where the stream stood after so many steps. It holds the latest few.
    """

    rows: Rows
    args: Any
    together: int
    passes: int
    asked: int
    trained: Callable[[], int]
    positions: dict[int, Position] = field(default_factory=dict)

    @classmethod
    def of(
        cls, rows: Rows, args: Any, per_device: int, passes: int, trained: Callable[[], int]
    ) -> Self:
        together = rows_per_pass(args, per_device)
        return cls(rows, args, together, passes, together * passes, trained)

    @property
    def size(self) -> int:
        return self.together * self.passes

    @property
    def passes_per_epoch(self) -> int | None:
        """None unless the stream states its length."""
        dataset = self.rows.dataset
        return -(-len(dataset) // self.together) if has_length(dataset) else None

    def epoch(self, number: int) -> Iterator[Examples]:
        """Each global batch's examples, by accumulation step. Starts any worker processes."""
        args, dataset, workers = self.args, self.rows.dataset, self.args.dataloader_num_workers
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(number)
        seed = args.seed if args.data_seed is None else args.data_seed
        loader = DataLoader(
            dataset,
            self.together,
            collate_fn=_by_value if workers else list,
            num_workers=workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            # It seeds the workers, alike on every rank, and leaves the model's random state alone.
            generator=torch.Generator().manual_seed(seed + number),
        )
        passes = itertools.islice(
            map(pickle.loads, loader) if workers else loader, self.passes_per_epoch
        )
        return iter(lambda: list(itertools.islice(passes, self.passes)), [])

    def record(self) -> dict[str, Any]:
        """With the fields of `TrainerBatches.record`, which then refuses it as other data."""
        sizes = {"global_batch_size": self.size, "asked_batch_size": self.asked}
        stream = {"passes": self.passes, **self.positions[self.trained()]._asdict()}
        unknown = {"rows_per_epoch": 0, "lengths": "", "order": ""}
        return {"ranks": self.args.world_size, **sizes, **unknown, "stream": stream}

    def resumed(self, checkpoint: Path) -> tuple[Self, Position | None]:
        """The batches that continue a checkpoint's run, and its position if it records one."""
        if (saved := read_record(checkpoint / RECORD, RECORD_FIELDS)) is None:
            return self, None
        if "stream" not in saved:
            raise InputError(
                f"train_dataset is a stream, and the checkpoint's was not; restore it, {RESTART}"
            )
        stream, size = saved["stream"], saved["global_batch_size"]
        kinds = {k: type(v) for k, v in stream.items()} if isinstance(stream, dict) else None
        if kinds != _STREAM_FIELDS or not 0 < stream["passes"] <= size:
            raise damaged(checkpoint / RECORD, "it has no valid stream")
        passes = stream.pop("passes")
        together = kept_batch_size(saved, self.args.world_size, self.asked) // passes
        return replace(self, together=together, passes=passes), Position(**stream)


def _by_value(examples: list[Any]) -> bytes:
    """A worker would otherwise send each tensor as shared memory, which holds a file open.

    A view is cloned, or all of its storage would be sent.
    """
    return pickle.dumps(tree_map_only(torch.Tensor, torch.clone, examples))


class SampleReader(StreamReader[StreamBatch]):
    """Reads a stream's global batches from a position on, and collates them into samples."""

    def __init__(
        self, batches: StreamBatches, start: Position, lock: Any, agreement: Agreement
    ) -> None:
        self._rows, self._epoch, name = batches.rows, start.epoch, batches.rows.name
        agreement.require_same(  # the learning rate's schedule may follow from it
            {f"the number of batches in {name}": batches.passes_per_epoch},
            fix="give every rank the same data",
        )
        super().__init__(name, lambda: batches.epoch(start.epoch), lock, agreement)
        if start.steps:
            self._skip_to(start, agreement)

    @property
    def name(self) -> str:
        return self._rows.name

    def read(self, agreement: Agreement) -> StreamBatch | None:
        batch = super().read(agreement)
        if not (self._rows_read or self._epoch):
            raise InputError(f"{self._name} has no rows; give at least one")
        return batch

    def _skip_to(self, position: Position, agreement: Agreement) -> None:
        """Reads past the batches before a position, and refuses a stream that has changed."""
        self.skip(position.steps - 1, agreement)
        last = self.read(agreement)
        if last is None or position.last_batch not in ("", last.digest):
            how = "has other rows in" if last else "ends before"
            raise InputError(
                f"{self._name} is not the checkpoint's: it {how} batch {position.steps} of "
                f"epoch {position.epoch}, the last that was trained; restore the stream, its seed "
                f"and dataloader_num_workers, {RESTART}"
            )

    def _prepare(self, first_row: int, examples: Examples) -> tuple[StreamBatch, str]:
        rows = enumerate(itertools.chain.from_iterable(examples), first_row)
        samples = list(itertools.starmap(self._rows.samples_in, rows))
        batch = stream_batch(first_row, examples, samples)
        return batch, batch.digest


def stream_batch(first_row: int, examples: Examples, samples: list[dict[int, Row]]) -> StreamBatch:
    samples = with_common_types(samples)
    lengths = Lengths.of_rows(enumerate(samples, first_row))
    hashed = xxhash.xxh3_64(f"{lengths.digest} {lengths.contents}".encode())
    for sample in (sample for row in samples for sample in row.values()):
        for values in (*sample.per_token.values(), *sample.per_sample.values()):
            hashed.update(exchange.digest(values[None]).encode())
    return StreamBatch(first_row, examples, samples, lengths, hashed.hexdigest())
