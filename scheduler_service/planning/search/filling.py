"""Greedy packing up to a time limit, which every sync mode starts from.

Groups are visited from the largest size down. One opens a pack for the longest sample that it can
finish in time, unless a smaller group could too. Shorter samples then ride along, longest first,
until tokens or time run out. Short samples are thus left for last, to fill the gaps.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from scheduler_service.planning.search.compiling import inlined, kernel
from scheduler_service.planning.search.problem import (
    NONE,
    PACK,
    ZERO,
    Floats,
    Ints,
    Problem,
    Record,
    Records,
    longest_addition,
    new_record,
    padded,
    place,
    record_type,
    seconds_adding,
)

_TALLY = record_type("packs steps", "work work_left")

TASK = record_type(
    ints="first_rank width smallest_level stack quota passes",
    floats="limit",
)
"""What to fill: `width` ranks from `first_rank`, with no rank busy beyond `limit`.

With `stack` a rank takes any number of packs, and otherwise one. Two fields bend the greedy
choices, so that a search can vary them. Once `quota` packs are open, the level at hand is left.
Each choice of a bulky sample uses up low bits of `passes`, and passes one sample over for each 1.
"""


class Draft(NamedTuple):
    """A plan under construction. The pack after the last finished one is the one at hand."""

    packs: Records
    pack_of: Ints
    skip: Ints  # leads from a sample towards the next unpacked one
    room: Floats  # seconds that each rank has left
    task: Record
    tally: Record  # packs finished, effort spent, and the work of all and of unpacked samples


def make_draft(problem: Problem) -> Draft:
    samples = len(problem.lengths)
    return Draft(
        np.zeros(samples + 1, PACK),
        np.zeros(samples, np.int64),
        np.zeros(samples + 1, np.int64),
        np.zeros(problem.rates.ranks),
        new_record(TASK),
        new_record(_TALLY, work=math.fsum(problem.work.tolist())),
    )


@inlined
def restart(draft: Draft) -> None:
    """Unpacks every sample."""
    for sample in range(len(draft.skip)):
        draft.skip[sample] = sample
    draft.tally.packs, draft.tally.work_left = 0, draft.tally.work
    draft.tally.steps += 8 + len(draft.skip) // 64


@inlined
def clear_ranks(draft: Draft) -> None:
    """Gives the task's ranks its whole limit as room."""
    task = draft.task
    for rank in range(task.first_rank, task.first_rank + task.width):
        draft.room[rank] = task.limit


@inlined
def longest_unpacked(draft: Draft) -> int:
    sample = _unpacked_from(draft.skip, ZERO)
    return sample if sample < len(draft.pack_of) else NONE


@kernel
def fill_level(problem: Problem, draft: Draft, level: int) -> None:
    """Opens and fills packs on this level's groups among the task's ranks."""
    task, size = draft.task, problem.levels[level].cp_size
    for first in range(task.first_rank, task.first_rank + task.width, size):
        room = np.inf
        for rank in range(first, first + size):
            room = min(room, draft.room[rank])
        draft.tally.steps += size // 16
        while room >= 0:
            longest = longest_unpacked(draft)
            if longest == NONE or _suits_smaller(problem, draft, longest, level):
                return
            pack = draft.packs[draft.tally.packs]
            place(problem, pack, level, first)
            sample = _longest_fitting(problem, draft, longest, room, np.inf)
            if sample == NONE or _suits_smaller(problem, draft, sample, level):
                break
            place(problem, pack, level, first)
            _fill_pack(problem, draft, sample, room)
            used = pack.seconds if task.stack else np.inf
            for rank in range(first, first + size):
                draft.room[rank] -= used
            room -= used
            task.quota -= 1
            if task.quota == 0:
                return


@inlined
def _suits_smaller(problem: Problem, draft: Draft, sample: int, level: int) -> bool:
    """Whether a lower level can run the sample within the limit. Overwrites the pack at hand."""
    task, pack = draft.task, draft.packs[draft.tally.packs]
    for smaller in range(level - 1, task.smallest_level - 1, -1):
        if problem.lengths[sample] <= problem.levels[smaller].capacity:
            place(problem, pack, smaller, task.first_rank)
            if (
                seconds_adding(problem, pack, sample) <= task.limit
                and task.width % pack.cp_size == 0
            ):
                return True
    return False


@inlined
def _fill_pack(problem: Problem, draft: Draft, sample: int, room: float) -> None:
    """Puts `sample` and its riders in the pack at hand, and finishes it."""
    pack = draft.packs[draft.tally.packs]
    level = problem.levels[pack.level]
    # Where packs stack, spare time is of use later, so a rider must not cost more than elsewhere.
    thrifty = draft.task.stack and pack.level > draft.task.smallest_level
    allowance = level.share if thrifty else np.inf
    while sample != NONE:
        length = padded(problem.lengths[sample], level.sample_unit)
        pack.seconds = seconds_adding(problem, pack, sample)
        pack.count += 1
        pack.tokens += length
        pack.squares += length * length
        draft.pack_of[sample] = draft.tally.packs
        draft.skip[sample] = sample + 1
        draft.tally.work_left -= problem.work[sample]
        sample = _longest_fitting(problem, draft, sample, room, allowance)
    draft.tally.packs += 1


@inlined
def _longest_fitting(
    problem: Problem, draft: Draft, start: int, room: float, allowance: float
) -> int:
    """The longest unpacked sample from `start` on that the pack at hand can take."""
    pack, task, samples = draft.packs[draft.tally.packs], draft.task, len(problem.lengths)
    sample = _unpacked_from(draft.skip, start)
    draft.tally.steps += 1
    if sample < samples and not _fits(problem, pack, sample, room, allowance):
        sample = _search(problem, draft, sample, room, allowance)
    bulky = problem.levels[pack.level].capacity / 8
    while task.passes and sample < samples and problem.lengths[sample] > bulky:
        passed, task.passes = task.passes & 1, task.passes >> 1
        following = _unpacked_from(draft.skip, sample + 1)
        if not (passed and following < samples and _fits(problem, pack, following, room, np.inf)):
            break
        sample = following
    return sample if sample < samples else NONE


@inlined
def _search(problem: Problem, draft: Draft, too_long: int, room: float, allowance: float) -> int:
    """The first unpacked sample after `too_long` that fits, or the number of samples."""
    pack, samples = draft.packs[draft.tally.packs], len(problem.lengths)
    draft.tally.steps += 3
    longest, span = longest_addition(problem, pack, room), samples - too_long
    while span > 1:
        half = span >> 1
        too_long += half * (problem.lengths[too_long + half] > longest)
        span -= half
    # That is nearly always the answer. Strides find it where `longest` was too generous.
    sample, stride = _unpacked_from(draft.skip, too_long + 1), 0
    while sample < samples and not _fits(problem, pack, sample, room, allowance):
        stride += 1 + stride // 2
        sample = _unpacked_from(draft.skip, min(sample + stride, samples))
        draft.tally.steps += 1
    return sample


@inlined
def _fits(problem: Problem, pack: Record, sample: int, room: float, allowance: float) -> bool:
    """`allowance` caps the seconds that the sample adds, as a share of its work."""
    seconds = seconds_adding(problem, pack, sample)
    if seconds > room or allowance == np.inf:
        return seconds <= room
    length, level = problem.lengths[sample], problem.levels[pack.level]
    rounding = padded(length, level.pack_unit) / padded(length, level.sample_unit)
    return bool(seconds - pack.seconds <= allowance * problem.work[sample] * rounding * 1.001)


@inlined
def _unpacked_from(skip: Ints, sample: int) -> int:
    """The first unpacked sample at or after this one, or the number of samples."""
    while skip[sample] != sample:
        skip[sample] = skip[skip[sample]]
        sample = skip[sample]
    return sample
