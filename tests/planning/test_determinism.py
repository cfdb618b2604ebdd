"""A plan is a pure function of its arguments and the planner's version."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import scheduler_service
from scheduler_service.planning import PLANNER_VERSION, Prefixes, plan_batch
from tests.planning.cases import SYNCS, long_tailed, topology_for
from tests.planning.reference import BUDGETS, LLAMA, RECOMPUTING

ROOT = Path(scheduler_service.__file__).parents[1]

# Ranks with different plans would hang. If these change, raise PLANNER_VERSION along with them.
GOLDEN_VERSION = 4
GOLDEN = {
    "free": [
        "db7d754df633185c1fc4fb1e663b9c72",
        "c7927ec2e71a78e9333184417ba548e3",
        "b80530d92ba6df1a486f8bedaae58869",
        "b01f713f0764f3fef3bf6440d8961965",
    ],
    "lockstep": [
        "d545767050c0dc90240a8dd5ec28e798",
        "66f433bbb8e21e41343bd1536cde6a9b",
        "9b752078ae6ddb06dce893652fd826b2",
        "b01f713f0764f3fef3bf6440d8961965",
    ],
    "pipeline": [
        "430be3aa9dbb59e8255f21414beacc62",
        "7ee883b1d77b3502b2a14b942b038497",
        "41a66507af1780dea8790c07c3d8e256",
        "35af683980d61cb4e1d9d4620f9cd53f",
    ],
}


def digests(sync):
    tied = [n - n % 500 + 500 for n in long_tailed(2, 300, longest=20_000)]
    constrained = topology_for(sync, 12, min_cp_size=2, pack_multiple=32, round_multiple=2)
    hybrid = replace(LLAMA, window=512, window_per_token_squared=3e-9, per_exchange=0.01)
    pairs = [i // 2 for i in range(24)]
    two_level = topology_for(sync, 24, ring="two_level")
    return [plan_batch(long_tailed(5, 24, 9000), two_level, hybrid, pairs).digest] + [
        plan_batch(lengths, topology, LLAMA).digest
        for lengths, topology in [
            (long_tailed(1, 400, longest=131072), topology_for(sync, 40)),
            (tied, topology_for(sync, 8)),
            (long_tailed(3, 20), constrained),
        ]
    ]


GOLDEN_WITH_RECOMPUTE = {
    "free": ["380539f6ed79025240d84ce8cc4e764f", "7b21f4d8196e9c05e06d84900f42fbfe"],
    "lockstep": ["b67ddf6d29e1972af5973974adfcc483", "17920b43daa14ddc9c65136ee3f64f68"],
    "pipeline": ["eb70253f7a6705cab7822442ecd1e82d", "71f625e0bc5321d11b02e33ceb68e542"],
}


def digests_with_recompute(sync):
    lengths, topology = long_tailed(6, 100, longest=131072), topology_for(sync, 8, **BUDGETS)
    topologies = [topology, replace(topology, recompute_by_round=sync != "free", ranks=24)]
    return [plan_batch(lengths, each, RECOMPUTING).digest for each in topologies]


GOLDEN_WITH_PREFIXES = {
    "free": "1d7ff4ef614c59b055efd9d92c7cb945",
    "lockstep": "c8ddb23db1a53de77e7a7c173aaa60b1",
    "pipeline": "2a603723ab02c89c7f88c27ef8b3f67c",
}


def digest_with_prefixes(sync):
    """Six prompts under one system prompt, each with eight answers."""
    prompts = 500 + np.repeat(long_tailed(7, 6, 4000, longest=20_000), 8)
    shared = np.where(np.arange(48) % 8, prompts - 1, 500)
    prefixes = Prefixes(range(48), [0, *shared[1:]])
    lengths = prompts + long_tailed(8, 48, longest=8000)
    return plan_batch(lengths, topology_for(sync, 8), LLAMA, prefixes=prefixes).digest


def tiny_digests():
    lengths = long_tailed(4, 7, typical=5000, longest=30_000)
    return [plan_batch(lengths, topology_for(sync, 6), LLAMA).digest for sync in SYNCS]


def run_python(code, cwd=ROOT, **environment):
    command, env = [sys.executable, "-c", code], os.environ | environment
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("sync", SYNCS)
def test_plans_change_only_with_the_planner_version(sync):
    assert (PLANNER_VERSION, digests(sync)) == (GOLDEN_VERSION, GOLDEN[sync])
    assert digests_with_recompute(sync) == GOLDEN_WITH_RECOMPUTE[sync]
    assert digest_with_prefixes(sync) == GOLDEN_WITH_PREFIXES[sync]


def test_threads_that_plan_at_once_get_the_same_plans():
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(digests, SYNCS * 2)) == [GOLDEN[sync] for sync in SYNCS * 2]


def test_the_container_of_the_lengths_does_not_matter():
    lengths, topology = long_tailed(1, 20, longest=60_000), topology_for("free", 8)
    frozen = np.array(lengths, np.uint16)
    frozen.flags.writeable = False
    forms = (lengths, tuple(lengths), frozen, np.repeat(lengths, 2)[::2])
    assert len({plan_batch(form, topology, LLAMA) for form in forms}) == 1


@pytest.mark.slow
def test_the_interpreter_finds_the_same_plans_as_the_compiled_search():
    """So the plans owe nothing to one compiler's or one processor's arithmetic."""
    code = "from tests.planning.test_determinism import tiny_digests; print(tiny_digests())"
    assert run_python(code, NUMBA_DISABLE_JIT="1") == str(tiny_digests())


def test_plan_types_load_without_the_heavy_libraries():
    code = "import sys, scheduler_service.planning, scheduler_service.costs; print(*sys.modules)"
    assert not {"numba", "grpc", "pyarrow", "torch"} & set(run_python(code).split())


@pytest.mark.slow
def test_planning_works_with_nowhere_to_cache(tmp_path):
    package = tmp_path / "scheduler_service"
    shutil.copytree(ROOT / package.name, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file where each folder should be stops even root from writing there.
    blocked = package / "planning/search/__pycache__"
    blocked.touch()
    code = (
        "from scheduler_service.planning import *\n"
        "print(plan_batch([3, 3], Topology(2), CostModel(1, 0, 0, 0, 9, 9)).predicted_seconds)"
    )
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert run_python(code, cwd=tmp_path, **nowhere) == "3.0"
