"""What the planner's benchmarks share: batches from a length file, and Megatron Core's scheduler.

Megatron Core (0.21 or newer, which needs Python 3.12) is optional, and runs on a CPU here.
"""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Sequence

import numpy as np

from scheduler_service.costs import MODELS, derive_cost
from scheduler_service.data import DataSource, open_dataset
from scheduler_service.planning import Microbatch, Plan, Topology

HAS_MEGATRON = importlib.util.find_spec("megatron") is not None
COST = derive_cost(MODELS["llama3-8b"], "h100", kernel="cudnn")  # as Megatron would run it


def draw_batches(path: str, samples: int, count: int, longest: int) -> list[list[int]]:
    """Seeded draws with replacement; longer rows are cut to `longest`."""
    lengths = open_dataset(DataSource(path)).lengths
    rows = np.random.default_rng(0).integers(len(lengths), size=(count, samples))
    return np.minimum(lengths[rows], longest).tolist()


def megatron_scheduler(ranks: int, tokens_per_rank: int):
    """A function from lengths to Megatron's dynamic plan: rounds, of ranks, of samples."""
    from megatron.core.datasets.data_schedule import DefaultDynamicCPScheduler

    scheduler = DefaultDynamicCPScheduler(tokens_per_rank, ranks, 1, None, pad_sequences=True)
    return lambda lengths: scheduler.get_groups_and_subsamples(list(enumerate(lengths)))


def as_plan(rounds: Sequence[Sequence[Sequence[int]]]) -> Plan:
    """Megatron's plan in our form, with no predictions."""
    microbatches = []
    for number, samples_of in enumerate(rounds):
        for samples, ranks in itertools.groupby(range(len(samples_of)), samples_of.__getitem__):
            group = list(ranks)
            if samples:
                microbatches.append(Microbatch(number, group[0], len(group), tuple(samples), 0.0))
    return Plan(tuple(microbatches), len(rounds), 0.0, 0.0, 0)


def topology_for(sync: str, ranks: int, tokens_per_rank: int, ring: str = "flat") -> Topology:
    """Eight ranks to a node; a pipeline has four stages."""
    return Topology(ranks, 8, tokens_per_rank, sync, 4 if sync == "pipeline" else 1, ring=ring)
