"""Reads the prompts of GRPO and distillation through TRL's data loader, on all ranks in step."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import datasets
import xxhash
from torch.utils.data import IterableDataset

from scheduler_service.errors import InputError

from ...patching import replaced
from .batches import rows_per_pass
from .completion_trainer import CompletionTrainer
from .faults import SharedFaults
from .feed import DeferredDataLoader
from .stream_reader import Examples, StreamReader


class PromptBatch(NamedTuple):
    """One pass's rows of a stream, and a digest of their prompts."""

    rows: list[Any]
    digest: str


class PromptLoaders(CompletionTrainer):
    """The part of a trainer that makes a fault in one rank's prompts an error on all ranks.

    That takes collectives, so it applies only to the trainer's own loops. A callback may still
    read a data loader on one rank alone.
    """

    _being_read: str | None = None  # the dataset's name, while a loop waits for its next batch

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        batches = self._read_together("train_dataset", epoch_iterator)
        return super().get_batch_samples(batches, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loader = _LoopLoader(dataloader, self._read_together("eval_dataset", dataloader))
        return super().evaluation_loop(loader, *args, **kwargs)

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(dataset, IterableDataset):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)
        if not isinstance(dataset, datasets.IterableDataset):
            raise InputError(
                f"TRL cannot repeat and shuffle the prompts of a {type(dataset).__name__}; give a "
                "datasets.IterableDataset, such as one from IterableDataset.from_generator"
            )
        rows = functools.partial(self._rows_of, dataset, rows_per_pass(self.args, batch_size))
        # Each rank must read the stream itself. TRL sees to that too, but not in `predict`.
        with (
            replaced(self.args, "dataloader_num_workers", 0),
            replaced(self.accelerator.dataloader_config, "dispatch_batches", False),
        ):
            stream = _WholeStream(rows, dataset.set_epoch)
            return super()._get_dataloader(stream, description, batch_size, *args, **kwargs)

    def _read_together(self, name: str, batches: Iterable[Any]) -> Iterator[Any]:
        remaining = iter(batches)
        while True:
            with SharedFaults(self._agreement, name), replaced(self, "_being_read", name):
                batch = next(remaining, None)
            if batch is None:
                return
            yield batch

    def _rows_of(self, stream: Any, rows_per_batch: int) -> Iterator[Any]:
        if self._being_read is None:
            yield from stream
            return

        def batches() -> Iterator[Examples]:
            rows = iter(stream)
            while batch := list(itertools.islice(rows, rows_per_batch)):
                yield [batch]

        name = f"{self._being_read} (counting TRL's repeats of each prompt)"
        reader = _PromptReader(name, batches, nullcontext(), self._agreement)
        all_read: Iterator[PromptBatch] = iter(lambda: reader.read(self._agreement), None)
        if self._being_read == "train_dataset":
            all_read = self._training_batches(name, stream.epoch, all_read)
        for batch in all_read:
            yield from batch.rows

    def _training_batches(
        self, name: str, epoch: int, batches: Iterator[PromptBatch]
    ) -> Iterator[PromptBatch]:
        """A hook that sees the rows of each pass, also of those that a resume skips."""
        return batches


def hash_of_prompts(prompts: Iterable[Any], first_row: int) -> int:
    """The sum of a hash for each row, so that ranks can each take a share of the rows."""
    texts = (json.dumps(prompt, sort_keys=True, default=_type_name) for prompt in prompts)
    return sum(
        xxhash.xxh3_64_intdigest(text.encode(), seed=row)
        for row, text in enumerate(texts, first_row)
    )


def _type_name(value: Any) -> str:
    """An object's `repr` may hold its address, which differs from one process to the next."""
    return type(value).__name__


class _PromptReader(StreamReader[PromptBatch]):
    def _prepare(self, first_row: int, examples: Examples) -> tuple[PromptBatch, str]:
        (rows,) = examples
        digest = f"{hash_of_prompts((row.get('prompt') for row in rows), 0):x}"
        return PromptBatch(rows, digest), digest


class _WholeStream(IterableDataset[Any]):
    """Hides a stream's shards, so that accelerate gives each rank its slice of every batch.

    With shards of their own, ranks would hold different prompts where TRL expects one group of
    completions, and would reach the epoch's end in different steps.
    """

    def __init__(self, rows: Callable[[], Iterator[Any]], set_epoch: Callable[[int], None]) -> None:
        self._rows, self.set_epoch = rows, set_epoch

    def __iter__(self) -> Iterator[Any]:
        return self._rows()


class _LoopLoader(DeferredDataLoader):
    """Gives these batches to its first reader, the loop. Callbacks then get the loader's own."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        super().__init__(lambda: loader)
        self._for_loop = [batches]

    def __iter__(self) -> Iterator[Any]:
        return self._for_loop.pop() if self._for_loop else super().__iter__()
