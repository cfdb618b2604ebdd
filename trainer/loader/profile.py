"""Measures the real model, kernel and links on a few made-up packs, before the first step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace

import numpy as np
import torch

from scheduler_service.calibration import CostFit, Report, fit_cost, observe
from scheduler_service.data import Row
from scheduler_service.job import MicrobatchTiming, PlanSlice
from scheduler_service.planning import CostModel, Microbatch, Plan, Topology
from scheduler_service.schedule import slice_in_memory

from .core import LoaderCore
from .rows import RowReader
from .step import Step

_REPEATS = 2
_SHORT_SAMPLES = 16  # in a pack that should cost next to no attention


def profile_cost(
    forward_backward: Callable[[Step], object],
    core: LoaderCore,
    *,
    prior: CostModel,
    longest_sample: int,
    vocab_size: int,
) -> CostFit:
    """Collective over the world. All groups run the same shape at once, as they would in a step."""
    packer, agreement, groups = core.packer, core.agreement, core.runtime.groups
    topology = packer.topology
    probes = list(_probes(topology, longest_sample))
    warm_ups = list({size: (size, lengths) for size, lengths in reversed(probes)}.values())
    plan = _slice_of(warm_ups + probes * _REPEATS, topology.ranks, groups.rank)

    def random_row(dataset: int, row: int, start: int, length: int) -> Row:
        return Row(np.random.default_rng(row).integers(vocab_size, size=length), None)

    read = RowReader((), vocab_size, random_row).read
    step = replace(core, adoption=None, pad_for_ddp=True).step(0, lambda *_: (plan, read))
    step.cost_window = prior.window
    forward_backward(step)
    if packer.device.type == "cuda":
        torch.cuda.synchronize(packer.device)

    progress = step.progress()
    own = [
        asdict(t) for t in (progress.microbatches if progress else ()) if t.round >= len(warm_ups)
    ]
    reports = [
        Report(world_rank, rank, [MicrobatchTiming.from_json(fields) for fields in timings])
        for world_rank, (rank, timings) in enumerate(agreement.gather([groups.rank, own]))
    ]
    # With equal work everywhere, lockstep holds nobody up.
    apart = topology
    if topology.sync == "lockstep":
        apart = replace(topology, sync="free", recompute_by_round=False)
    return fit_cost(observe(reports, apart), prior)


def _probes(topology: Topology, longest_sample: int) -> Iterator[tuple[int, list[int]]]:
    """(CP size, lengths): full and nearly empty packs, of long and of short samples."""
    for size in _telling_sizes(topology):
        room = replace(topology, min_cp_size=size, max_cp_size=size).max_sample_length
        unit = topology.padded_length(1, size)
        for tokens, length in (
            (room, longest_sample),
            (room, room // (_SHORT_SAMPLES * size)),
            (room // 3, longest_sample),
            (room // 32, longest_sample),
        ):
            length = max(min(length, tokens, longest_sample) // unit, 1) * unit
            # The model need not allow a sample that is longer than the job's.
            yield size, [min(length, longest_sample)] * max(tokens // length, 1)


def _telling_sizes(topology: Topology) -> list[int]:
    """The smallest group, the largest ring inside a node, and the smallest that leaves one."""
    rings = [size for size in topology.cp_sizes if size > 1]
    inside = [size for size in rings if not topology.spans_nodes(0, size)]
    across = [size for size in rings if topology.spans_nodes(0, size)]
    return sorted({topology.cp_sizes[0], *inside[-1:], *across[:1]})


def _slice_of(probes: list[tuple[int, list[int]]], ranks: int, rank: int) -> PlanSlice:
    """This rank's part of a plan in which each probe takes a round, on every group of its size."""
    lengths: list[int] = []
    microbatches = []
    for number, (size, pack) in enumerate(probes):
        samples = tuple(range(len(lengths), len(lengths) + len(pack)))
        lengths += pack
        microbatches += [Microbatch(number, at, size, samples, 0.0) for at in range(0, ranks, size)]
    plan = Plan(tuple(microbatches), len(probes), 0.0, 0.0, 0)
    return slice_in_memory(plan, lengths, ranks, rank)
