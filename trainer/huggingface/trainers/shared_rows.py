"""Lets one rank collate a row with images for all the ranks that train on it.

That rank, the row's *owner*, sends the others its tokens and a description of its visuals. Each
member of a group then asks the owners for the pieces that it encodes. An image that the collator
left undecoded travels as its path or its file's bytes, and any other as the processor's output.

All of this runs in the prefetch thread, on that thread's gloo group.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scheduler_service.data import Row, Samples
from scheduler_service.data.visuals import Visual
from scheduler_service.job import Assignment
from scheduler_service.planning.images import assign_images

from ... import host_messages
from ...agreement import Agreement
from ...loader.core import LoaderCore, ReadSamples
from ...loader.visuals import pieces_of_member
from .rows import Lengths

if TYPE_CHECKING:
    from .image_rows import ImageRows

Key = tuple[int, ...]  # names a collated row within one step
Collated = dict[Key, dict[int, Row]]  # each row's samples, by where they start


@dataclass(frozen=True)
class _HeldBy:
    """A visual's `load` until its pieces are fetched. It names the owner, and the index there."""

    rank: int
    index: int

    def __call__(self, _pieces: Sequence[int]) -> Mapping[str, Any]:
        raise LookupError(f"its pixels are on rank {self.rank}")


class SharedRows:
    """The rows of one step. Call `share` and then `fetch`, on all ranks."""

    def __init__(self, rows: ImageRows) -> None:
        self._rows = rows
        self._owned: list[Visual] = []

    def share(
        self,
        agreement: Agreement,
        collate: Callable[[], Collated],
        recipients: Callable[[Key], Iterable[int]] | None = None,
    ) -> Collated:
        """The rows that `collate` returns here, and those that other ranks send to this one.

        Without `recipients`, each row goes to all ranks.
        """
        described: dict[Key, list[Any]] = {}

        def write() -> dict[int, Any]:
            for key, samples in collate().items():
                described[key] = [
                    self._described(*each, agreement.rank) for each in samples.items()
                ]
            others = set(range(agreement.size)) - {agreement.rank}
            if recipients is None:
                return dict.fromkeys(others, tuple(described.items()))
            messages = defaultdict(list)
            for key, row in described.items():
                for rank in others.intersection(recipients(key)):
                    messages[rank].append((key, row))
            return messages

        for message in host_messages.send(agreement, write).values():
            described |= {tuple(key): row for key, row in message}
        return {key: dict(map(_restored, row)) for key, row in described.items()}

    def fetch(
        self,
        core: LoaderCore,
        packs: Sequence[Assignment],
        samples_of: Callable[[Assignment], Sequence[Row]],
    ) -> ReadSamples:
        """Reads the shared samples of this rank's packs, with the pieces that it encodes."""
        agreement, groups = core.agreement, core.runtime.groups
        wanted: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)

        def ask() -> Mapping[int, Any]:
            for pack in packs:
                visuals = [visual for sample in samples_of(pack) for visual in sample.visuals]
                for visual, pieces in pieces_of_member(visuals, groups[pack.cp_size]):
                    if (holder := _holder(visual)).rank != agreement.rank:
                        wanted[holder.rank].append((holder.index, pieces))
            return wanted

        def answer() -> Mapping[int, Any]:
            return {
                rank: [self._rows.sendable(owned[index], pieces) for index, pieces in theirs]
                for rank, theirs in asked.items()
            }

        owned, self._owned = self._owned, []  # a step that waits its turn must not hold the pixels
        asked = host_messages.send(agreement, ask)
        arrived = {
            (rank, index, *pieces): sent
            for rank, answers in host_messages.send(agreement, answer).items()
            for (index, pieces), sent in zip(wanted[rank], answers, strict=True)
        }

        def load(holder: _HeldBy, pieces: Sequence[int]) -> Mapping[str, Any]:
            if holder.rank == agreement.rank:
                return owned[holder.index].load(pieces)
            return self._rows.received(arrived[holder.rank, holder.index, *pieces])

        def loadable(sample: Row) -> Row:
            visuals = [replace(v, load=functools.partial(load, _holder(v))) for v in sample.visuals]
            return sample._replace(visuals=visuals)

        def read(samples: Samples) -> list[Row]:
            pack = next(each for each in packs if each.samples is samples)
            return list(map(loadable, samples_of(pack)))

        return read

    def _described(self, start: int, sample: Row, rank: int) -> list[Any]:
        visuals = []
        for visual in sample.visuals:
            visuals.append(vars(visual) | {"load": (rank, len(self._owned))})
            self._owned.append(visual)
        return [start, *sample, dict(sample.per_token), dict(sample.per_sample), visuals]


def _restored(described: Sequence[Any]) -> tuple[int, Row]:
    start, tokens, loss_mask, per_token, per_sample, visuals = described

    def visual(fields: Mapping[str, Any]) -> Visual:
        tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return Visual(**{**fields, **tuples, "load": _HeldBy(*fields["load"])})

    fields: dict[str, Any] = {"per_token": per_token, "per_sample": per_sample}
    return start, Row(tokens, loss_mask, **fields, visuals=list(map(visual, visuals)))


def _holder(visual: Visual) -> _HeldBy:
    assert isinstance(visual.load, _HeldBy)  # as `share` leaves it
    return visual.load


def read_once_in_each_group(
    rows: ImageRows,
    lengths: Lengths,
    packs: Sequence[Assignment],
    core: LoaderCore,
    map_reading: Callable[..., Iterable[dict[int, Row]]],
) -> ReadSamples:
    """Collective. The members of a group share out its pack's rows, evenly by their patches."""
    groups = core.runtime.groups
    members = {pack.round: groups[pack.cp_size].ranks for pack in packs}

    def collate() -> Collated:
        keys: list[Key] = []
        for pack in packs:
            held, group = np.unique(pack.samples.rows), groups[pack.cp_size]
            owners = assign_images(lengths.patches_per_row[held] + 1, group.size)
            keys += [(pack.round, row) for row in held[owners == group.index].tolist()]
        read = map_reading(lambda key: rows.read(key[1], lengths.of(key[1])), keys)
        return dict(zip(keys, read, strict=True))

    def samples_of(pack: Assignment) -> list[Row]:
        pairs = zip(pack.samples.rows.tolist(), pack.samples.starts.tolist(), strict=True)
        return [collated[pack.round, row][start] for row, start in pairs]

    shared = SharedRows(rows)
    collated = shared.share(core.agreement, collate, lambda key: members[key[0]])
    return shared.fetch(core, packs, samples_of)
