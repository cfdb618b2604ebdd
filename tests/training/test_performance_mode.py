import gc
import graphlib
import itertools
import os
import subprocess
import sys
from collections import Counter, defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from scheduler_service.costs.settings import Settings
from tests.training.harness import SMALL, job_flags, make_documents, words
from trainer.app.allocator import enable_expandable_segments
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.app.parallel import gradients
from trainer.app.performance import GC_INTERVAL, garbage_collection, with_compiling

OLD, NEW, ON = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "expandable_segments:True"


def record_operations(argv, always_overlap=False):
    """For each step, this rank's operations in order, as (kind, members of the group)."""
    operations = []

    def recording(owner, name, group_of):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            group = group_of(*args, **kwargs)
            if group is None or group.group_name not in private:
                members = dist.get_process_group_ranks(group or dist.group.WORLD)
                operations.append((name, tuple(members)))
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    steps = []
    with (
        mock.patch.object(gradients, "BUCKET_BYTES", 1000),
        assemble(parse_args(argv), torch.device("cpu")) as run,
    ):
        private = {run.loader._agreement.group.group_name}
        for step in run.loader:
            step.microbatches[-1].may_overlap |= always_overlap
            reduce = run.engine.gradients.reduce
            with (
                recording(dist, "all_reduce", lambda *_, group=None, **__: group),
                recording(dist, "all_to_all_single", lambda *_, group=None, **__: group),
                recording(dist, "batch_isend_irecv", lambda ops: ops[0].group),
                mock.patch.object(
                    run.engine.gradients,
                    "reduce",
                    lambda reduce=reduce: (operations.append(("backward ended", ())), reduce()),
                ),
            ):
                run.engine.forward_backward(step)
            steps.append(operations[:])
            operations.clear()
    return steps


def one_global_order_exists(by_rank):
    """NCCL's rule: the operations of all groups must fit into one order that every rank keeps."""
    graph = defaultdict(set)
    for operations in by_rank:
        seen, named = Counter(), []
        for operation in operations:
            if operation[1]:
                seen[operation] += 1
                named.append((operation, seen[operation]))
        for earlier, later in itertools.pairwise(named):
            graph[later].add(earlier)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return False
    return True


def overlapped(operations):
    during = operations[: operations.index(("backward ended", ()))]
    return ("all_reduce", (0, 1, 2, 3)) in during


@pytest.mark.parametrize("layout", ["", "--num-experts 4 --expert-model-parallel-size 2"])
def test_overlap_keeps_one_order_of_collectives(ranks, tmp_path, layout):
    documents = make_documents([90, 44, 40, 20, 17, 9, 21, 5, 33, 70, 2])
    job = job_flags(tmp_path, documents, cap=24, batch=3)
    argv = words(job, SMALL, layout, "--performance-mode --train-iters 8")
    steps = list(zip(*ranks.run(4, record_operations, argv), strict=True))
    assert all(one_global_order_exists(step) for step in steps)
    assert any(overlapped(operations) for step in steps for operations in step)


def test_overlap_waits_where_a_ring_peer_has_work_left(ranks, tmp_path):
    job = job_flags(tmp_path, make_documents([96, 48]), cap=24)
    argv = words(job, SMALL, "--performance-mode --train-iters 1")
    step = [steps[0] for steps in ranks.run(4, record_operations, argv)]
    assert one_global_order_exists(step)
    assert sorted(map(overlapped, step)) == [False, False, True, True]
    # Gloo runs the reckless order without complaint; only the record shows the deadlock.
    assert not one_global_order_exists(s[0] for s in ranks.run(4, record_operations, argv, True))


@pytest.mark.parametrize(
    ("before", "capability", "after"),
    [
        ({}, 9, {OLD: ON}),
        ({}, 8, {}),
        ({}, None, {}),
        ({NEW: "max_split_size_mb:64"}, 10, {NEW: f"max_split_size_mb:64,{ON}"}),
        ({OLD: "", NEW: "max_split_size_mb:64"}, 9, {OLD: ON, NEW: "max_split_size_mb:64"}),
        ({OLD: "expandable_segments:False"}, 9, {OLD: "expandable_segments:False"}),
        ({NEW: ON}, 8, {NEW: ON}),
        ({NEW: "backend:cudaMallocAsync"}, 9, {NEW: "backend:cudaMallocAsync"}),
    ],
)
def test_expandable_segments_extend_the_variable_in_effect(before, capability, after):
    enable_expandable_segments(before, capability)
    assert before == after


@pytest.mark.gpu
def test_expandable_segments_are_really_on():
    program = (
        "import os; from trainer.app.allocator import *; major = compute_capability(0);"
        "enable_expandable_segments(os.environ, major); import torch;"
        "kept = torch.ones(1, device='cuda');"
        "print(major, torch.cuda.memory_snapshot()[0]['is_expandable'])"
    )
    environment = {name: value for name, value in os.environ.items() if name not in (OLD, NEW)}
    output = subprocess.check_output([sys.executable, "-c", program], text=True, env=environment)
    major = torch.cuda.get_device_capability()[0]
    assert output.split() == [str(major), str(major >= 9)]


def test_garbage_is_collected_at_fixed_iterations_only(request):
    request.addfinalizer(gc.freeze)  # which conftest.py had done, and the loop's end undoes
    collected = []
    with garbage_collection(True) as after:
        for iteration in range(2 * GC_INTERVAL):
            before = sum(generation["collections"] for generation in gc.get_stats())
            garbage = [[] for _ in range(1000)]
            garbage.append(garbage)
            after(iteration)
            if sum(generation["collections"] for generation in gc.get_stats()) > before:
                collected.append(iteration + 1)
    assert collected == [GC_INTERVAL, 2 * GC_INTERVAL]
    assert gc.isenabled()


def test_layers_are_compiled_on_a_gpu_unless_liger_fuses_them():
    assert with_compiling(Settings(), "cuda").compile
    assert not with_compiling(Settings(), "cpu").compile
    assert not with_compiling(Settings(liger=True), "cuda").compile
