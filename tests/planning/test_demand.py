"""The estimate of a call's memory is an upper one. benchmarks/plan_demand.py checks its time."""

import tracemalloc

import pytest

from scheduler_service.planning import Topology, plan_batch, warm_up
from scheduler_service.planning.demand import planning_demand
from tests.planning.cases import long_tailed
from tests.planning.reference import LLAMA


@pytest.mark.parametrize(
    ("lengths", "topology"),
    [
        ([5, 6, 7], Topology(2**19, sync="lockstep")),
        ([3] * 200 + [1] * 4000, Topology(4001, max_tokens_per_rank=2, sync="lockstep")),
        (long_tailed(1, 8000), Topology(512, sync="pipeline", pipeline_stages=4)),
    ],
)
def test_a_call_takes_less_memory_than_estimated(lengths, topology):
    warm_up(topology.sync)
    tracemalloc.start()
    try:
        plan_batch(lengths, topology, LLAMA)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < planning_demand(len(lengths), sum(lengths), topology).memory_bytes < 40 * peak
