"""Where a stage of a run begins: its first iteration, and a cursor for each of its datasets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from scheduler_service.data.sampling.length_policy import Overlong
from scheduler_service.errors import InputError

MAX_POSITION = 2**62  # in a series of samples


@dataclass(frozen=True)
class Taken:
    """The samples that one stage took from one dataset, and the settings that ordered them.

    The settings are those of the stage's `BatchSpec`. With `long_rows_above`, `samples` counts
    those from shorter rows only.
    """

    samples: int = 0
    long_samples: int = 0
    seed: int = 1234
    shuffle: bool = True
    seq_length: int | None = None
    overlong: Overlong = "error"
    long_rows_above: int | None = None

    def __post_init__(self) -> None:
        if self.overlong not in get_args(Overlong):
            raise InputError(f"a dataset's cursor has the unknown policy {self.overlong!r}")
        if min(self.samples, self.long_samples) < 0 or self.seq_length == 0:
            raise InputError(f"a dataset's cursor has a count or a length out of range: {self}")


@dataclass(frozen=True)
class DatasetCursor:
    """With the dataset's lengths, this says which of its tokens the current epoch has used."""

    stream: int = 0  # keys the dataset's shuffles, and stays with it wherever it stands in a blend
    taken: tuple[Taken, ...] = ()  # by the earlier stages, oldest first

    def __post_init__(self) -> None:
        if sum(each.samples + each.long_samples for each in self.taken) > MAX_POSITION:
            raise InputError("a dataset's cursor lies beyond the limit of 2**62 samples")


@dataclass(frozen=True)
class Stage:
    """A later stage of a run. The first needs none: it starts every dataset at iteration 0."""

    number: int  # counted from 1, and only shown
    first_iteration: int
    cursors: tuple[DatasetCursor, ...]  # one for each of the job's datasets
