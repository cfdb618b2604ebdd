"""Measures the real model, kernel and links on a few synthetic packs, before the first step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import torch

from scheduler_service.calibration import CostFit, Report, fit_cost, observe
from scheduler_service.data import Row
from scheduler_service.job import MicrobatchTiming, PlanSlice
from scheduler_service.planning import CostModel, Microbatch, Plan, Recompute, Topology
from scheduler_service.schedule import slice_in_memory

from .core import LoaderCore
from .rows import RowReader
from .step import Step

_REPEATS = 2
_SHORT_SAMPLES = 16  # in a pack that should cost next to no attention


class _Probe(NamedTuple):
    cp_size: int
    lengths: list[int]
    recompute: Recompute | None


def profile_cost(
    forward_backward: Callable[[Step], object],
    core: LoaderCore,
    *,
    prior: CostModel,
    longest_sample: int,
    vocab_size: int,
) -> CostFit:
    """Times synthetic packs, and fits the cost constants to them. All ranks must call it.

    All groups run the same pack at once, so that the links are as busy as in a real step.
    """
    packer, agreement, groups = core.packer, core.agreement, core.runtime.groups
    topology = packer.topology
    probes = list(_probes(topology, longest_sample))
    warm_ups = list({probe.cp_size: probe for probe in reversed(probes)}.values())
    plan = _slice_of(warm_ups + probes * _REPEATS, topology, groups.rank)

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
    # All ranks ran equal work, so none waited for another under lockstep. The timings can therefore
    # be fitted for each microbatch, as under sync "free".
    apart = topology
    if topology.sync == "lockstep":
        apart = replace(topology, sync="free", recompute_by_round=False)
    return fit_cost(observe(reports, apart), prior)


def _probes(topology: Topology, longest_sample: int) -> Iterator[_Probe]:
    """Full and nearly empty packs, of long and of short samples.

    Under planned recompute those take the last choice. A full pack of the first choice, and one of
    the last but one, then show what recomputing the layers and their attention costs.
    """

    def probe(size: int, tokens: int, length: int, recompute: Recompute | None) -> _Probe:
        unit = topology.padded_length(1, size)
        length = max(min(length, tokens, longest_sample) // unit, 1) * unit
        # The model need not allow a sample that is longer than the job's.
        return _Probe(size, [min(length, longest_sample)] * max(tokens // length, 1), recompute)

    choices, sizes = topology.recompute_choices, _telling_sizes(topology)
    most = choices[-1].recompute if choices else None
    for size in sizes:
        room = topology.capacity(size)
        yield probe(size, room, longest_sample, most)
        yield probe(size, room, room // (_SHORT_SAMPLES * size), most)
        yield probe(size, room // 3, longest_sample, most)
        yield probe(size, room // 32, longest_sample, most)
    for recompute, budget in (*choices[:-1][:1], *choices[1:-1][-1:]):
        room = topology.with_budget(budget).capacity(sizes[0])
        yield probe(sizes[0], room, longest_sample, recompute)


def _telling_sizes(topology: Topology) -> list[int]:
    """The smallest group, the largest ring inside a node, and the smallest that leaves one."""
    rings = [size for size in topology.cp_sizes if size > 1]
    inside = [size for size in rings if not topology.spans_nodes(0, size)]
    across = [size for size in rings if topology.spans_nodes(0, size)]
    return sorted({topology.cp_sizes[0], *inside[-1:], *across[:1]})


def _slice_of(probes: list[_Probe], topology: Topology, rank: int) -> PlanSlice:
    """This rank's part of a plan in which each probe takes a round, on every group of its size."""
    lengths: list[int] = []
    microbatches = []
    for number, (size, pack, recompute) in enumerate(probes):
        samples = tuple(range(len(lengths), len(lengths) + len(pack)))
        lengths += pack
        for first in range(0, topology.ranks, size):
            microbatches.append(Microbatch(number, first, size, samples, 0.0, recompute=recompute))
    plan = Plan(tuple(microbatches), len(probes), 0.0, 0.0, 0, model_layers=topology.model_layers)
    return slice_in_memory(plan, lengths, topology.ranks, rank)
