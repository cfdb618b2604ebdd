"""A dataset of preference pairs, as the DPO trainer measures and reads it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from ...agreement import Agreement
from .completion_trainer import NO_IMAGES
from .feed import ROWS, PlannedDataLoader, StepLoader
from .rows import Rows
from .streams import StreamBatches

REFERENCE_SUMS = ("ref_chosen_logps", "ref_rejected_logps")
_FIELDS = ("input_ids", "attention_mask", "completion_mask")


def require_pair_fields(batch: Mapping[str, Any]) -> None:
    if "pixel_values" in batch:
        raise InputError(f"this batch has images, and {NO_IMAGES}")
    if set(batch) - {*REFERENCE_SUMS, ROWS} != set(_FIELDS):
        raise InputError(
            f"data_collator returned {', '.join(batch)}; have it return {', '.join(_FIELDS)} and "
            "nothing else but the reference's log-probabilities, as DataCollatorForPreference does"
        )


class PairRows(Rows):
    """Each row is two samples, the chosen and the rejected one."""

    def collate(self, examples: list[Any]) -> dict[str, Tensor]:
        if not examples:
            return dict.fromkeys(_FIELDS, torch.zeros(0, 1, dtype=torch.int64))
        batch = dict(self._collator(examples))
        require_pair_fields(batch)
        return batch

    def own_passes(
        self, source: Any, rows: Tensor, passes: int, agreement: Agreement
    ) -> list[dict[str, Any]]:
        """This rank's share of a global batch, which is these rows of `source`. Collective."""
        own = rows.tensor_split(agreement.size)[agreement.rank]
        with agreement.together():
            return [
                {**self.collate([source[row] for row in each.tolist()]), ROWS: len(rows)}
                for each in own.tensor_split(passes)
            ]

    def read(self, row: int, planned: list[int] | None = None) -> dict[int, Row]:
        batch = self.collate([self.dataset[row]])
        chosen, rejected = (
            Row(tokens[is_real != 0], is_target[is_real != 0] != 0)
            for tokens, is_real, is_target in zip(
                *(np.asarray(batch[name]) for name in _FIELDS), strict=True
            )
        )
        return {0: chosen, len(chosen.tokens): rejected}

    def _stored_lengths(self, rows: range) -> None:
        """There are none, since the collator joins and cuts the pair's columns."""


@dataclass(kw_only=True)
class PairLoader(PlannedDataLoader):
    """Yields this rank's share of each pass, padded as by the original. A share may be empty.

    The original's loader would repeat rows to even out an epoch's last batch.
    """

    steps: Any = None  # each is planned when its passes have been joined
    rows: PairRows
    agreement: Agreement

    def __iter__(self) -> Iterator[dict[str, Any]]:
        agreement, batches = self.agreement, self.batches.epoch(self.epoch)
        agreement.require_same(
            {f"the order of {self.rows.name}": exchange.digest(torch.cat(batches))},
            fix="give every rank the same seed, data_seed and batch size",
        )
        for batch in batches[self.skipped // self.passes :]:
            yield from self.rows.own_passes(self.dataset, batch, self.passes, agreement)


@dataclass
class PairStream(StepLoader):
    """As `PairLoader`, for a stream. Every rank reads all of it, so all reach its end together.

    The original's loader would give each rank its own shards, whose lengths differ.
    """

    dataset: Any
    batches: StreamBatches
    rows: PairRows
    agreement: Agreement
    skipped: int = 0  # passes at the epoch's start
    epoch: int = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        passes = self.batches.passes
        batches = itertools.islice(self.batches.epoch(self.epoch), self.skipped // passes, None)
        while examples := self._next_examples(batches):
            rows = torch.arange(len(examples))
            yield from self.rows.own_passes(examples, rows, passes, self.agreement)

    def _next_examples(self, batches: Iterator[Sequence[list[Any]]]) -> list[Any]:
        with self.agreement.together():
            try:
                examples = list(itertools.chain.from_iterable(next(batches, ())))
            except Exception as error:
                raise InputError(
                    f"{self.rows.name} failed: {type(error).__name__}: {error}"
                ) from error
        self.agreement.require_same(
            {f"rows in the next batch of {self.rows.name}": len(examples)},
            fix="give every rank the whole stream",
        )
        return examples
