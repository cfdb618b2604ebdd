"""The two-level ring on real gloo ranks, which are told that they lie on several nodes."""

import argparse
import collections
import functools
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from scheduler_service.data import DataSource, open_dataset
from scheduler_service.errors import OutdatedServiceError
from scheduler_service.flags import add_job_arguments, job_spec
from scheduler_service.planning import Topology
from scheduler_service.schedule import LocalJob, Schedule
from tests.attention.one_process import verify_group
from tests.attention.reference import Pack, recomputed
from tests.rank_pool import shared_groups
from trainer import groups as groups_module
from trainer.attention import attention
from trainer.attention.kernels.cpu import CpuKernel
from trainer.attention.transport import Link
from trainer.groups import CpGroups
from trainer.loader import Loader
from trainer.loader.opening import _for_old_service

LENGTHS = [45, 1, 6, 0, 20]
CLUSTERS = [(2, 2), (2, 3), (3, 2), (2, 4)]  # nodes, and ranks in each


def topology_of(per_node, sizes=None):
    world = dist.get_world_size()
    sizes = sizes or [size for size in range(1, world + 1) if world % size == 0]
    return Topology(world, per_node, allowed_cp_sizes=tuple(sizes), ring="two_level")


@functools.cache
def two_level_groups(per_node):
    topology = topology_of(per_node)
    return CpGroups(topology.cp_sizes, topology=topology)


def mixed_round(groups):
    """This rank's group in each round. In the second, sizes differ from rank to rank."""
    world = dist.get_world_size()
    half = groups[world // 2] if groups.rank < world // 2 else groups[1]
    return [groups[world], half, *groups]


def run_mixed(per_node, attend):
    # Every forward runs before any backward, as in a pipeline.
    groups = mixed_round(two_level_groups(per_node))
    packs = [Pack(LENGTHS, group.size, seed=n) for n, group in enumerate(groups)]
    pending = [pack.forward(g, attend=attend) for pack, g in zip(packs, groups, strict=True)]
    for pack, group, backward in zip(packs, groups, pending, strict=True):
        pack.check(group, backward())


def verify_mixed(per_node):
    for attend in attention, recomputed(reentrant=False):
        run_mixed(per_node, attend)
    return two_level_groups(per_node)[dist.get_world_size()].inner.ranks


@pytest.mark.parametrize(("nodes", "per_node"), CLUSTERS)
def test_mixed_groups_with_padding_and_recompute_match_the_reference(ranks, nodes, per_node):
    laps = ranks.run(nodes * per_node, verify_mixed, per_node)
    firsts = [rank - rank % per_node for rank in range(nodes * per_node)]
    assert laps == [tuple(range(first, first + per_node)) for first in firsts]


@pytest.mark.parametrize(("cp_size", "lap"), [(8, 2), (12, 4)])
def test_no_buffer_is_read_early_or_changed_in_flight(cp_size, lap):
    verify_group(Pack(LENGTHS, cp_size, heads=(2, 1), widths=(4, 4)), cp_size, lap)


def recording(log):
    """Logs each batch as its communicator's ranks and its (kind, peer, elements, address)."""
    real = dist.batch_isend_irecv

    def batch(operations):
        (handle,) = {operation.group for operation in operations}
        entries = [
            (o.op.__name__, o.peer, o.tensor.numel(), o.tensor.data_ptr()) for o in operations
        ]
        log.append((tuple(dist.get_process_group_ranks(handle)), entries))
        return real(operations)

    return mock.patch.object(dist, "batch_isend_irecv", batch)


def record_operations(per_node):
    groups, log = two_level_groups(per_node), []
    with recording(log):
        run_mixed(per_node, recomputed(reentrant=False))
        mixed, passes = log.copy(), []
        for _ in range(2):
            log.clear()
            backward = Pack(LENGTHS, dist.get_world_size()).forward(groups[dist.get_world_size()])
            forward = log.copy()
            log.clear()
            backward()
            passes.append((forward, log.copy()))
    return mixed, passes


def run_as_strictest_nccl(logs):
    """No tags, no buffering, and one batch at a time on each rank, whatever its communicator."""
    queues = [collections.deque(log) for log in logs]

    def wanted(rank, kind, peer):
        communicator, entries = queues[rank][0]
        return communicator, [size for k, p, size, _ in entries if (k, p) == (kind, peer)]

    while any(queues):
        ready = {rank for rank, queue in enumerate(queues) if queue}
        while stuck := {
            rank
            for rank in ready
            for kind, peer, *_ in queues[rank][0][1]
            if peer not in ready
            or wanted(rank, kind, peer) != wanted(peer, {"isend": "irecv"}.get(kind, "isend"), rank)
        }:
            ready -= stuck
        assert ready, "deadlock"
        for rank in ready:
            queues[rank].popleft()


@pytest.mark.parametrize(("nodes", "per_node"), CLUSTERS)
def test_recorded_operations_suit_nccl_and_cross_nodes_once_a_lap(ranks, nodes, per_node):
    world = nodes * per_node
    results = ranks.run(world, record_operations, per_node)
    logs = [mixed for mixed, _ in results]
    run_as_strictest_nccl(logs)
    with pytest.raises(AssertionError, match="deadlock"):  # the model can tell
        run_as_strictest_nccl([logs[0][::-1], *logs[1:]])

    for rank, (_, (first, (forward, backward))) in enumerate(results):
        node = tuple(range(rank - rank % per_node, rank - rank % per_node + per_node))
        crossing = tuple(range(world)), (rank + per_node) % world
        hop = node, node[(rank + 1) % per_node]
        for log, kinds in (forward, 1), (backward, 2):  # keys; then keys and their gradients
            sends = collections.Counter((ranks, entries[-1][1]) for ranks, entries in log)
            assert sends == {crossing: kinds * (nodes - 1), hop: kinds * nodes * (per_node - 1)}

        def buffers(*logs):
            return {e[3] for log in logs for _, entries in log for e in entries if e[0] == "irecv"}

        assert len(buffers(forward, backward) | buffers(*first)) <= 2 * 10


def kernel_calls_during_each_crossing(per_node):
    group = two_level_groups(per_node)[dist.get_world_size()]
    calls, started, hidden_by = [], {}, []
    pass_on, receive = Link.pass_on, Link.receive

    def passing(link, pair):
        transfer = pass_on(link, pair)
        started[transfer] = len(calls)
        return transfer

    def receiving(link, transfer):
        if link._process_group is group.process_group:
            hidden_by.append(len(calls) - started[transfer])
        return receive(link, transfer)

    def counted(method):
        real = getattr(CpuKernel, method)
        return mock.patch.object(CpuKernel, method, lambda *a: (calls.append(1), real(*a))[1])

    with (
        mock.patch.multiple(Link, pass_on=passing, receive=receiving),
        counted("forward"),
        counted("backward"),
    ):
        Pack(LENGTHS, group.size).run(group)
    return hidden_by


@pytest.mark.parametrize(
    ("world", "per_node", "forward", "backward"),
    [(6, 2, [2, 2], [1, 2, 2, 1]), (6, 3, [3], [1, 2])],
)
def test_every_crossing_runs_during_compute(ranks, world, per_node, forward, backward):
    results = ranks.run(world, kernel_calls_during_each_crossing, per_node)
    assert results == [forward + backward] * world


def links_used_but_not_warmed(per_node, flatten):
    topology, warmed, used = topology_of(per_node, [1, 6]), [], []
    with recording(warmed), mock.patch.dict(groups_module._WARM_BYTES, cpu=(4, 4096)):
        groups = CpGroups(topology.cp_sizes, topology=topology)
        if flatten:
            groups.flatten()
    with recording(used):
        Pack(LENGTHS, 6, dtype=torch.float32).verify(groups[6])
    inner, ring = groups[6].inner, groups.priced(topology).ring
    groups.close()
    links = [{(r, e[:2]) for r, entries in log for e in entries} for log in (used, warmed)]
    return links[0] - links[1], inner and inner.size, ring


@pytest.mark.parametrize(
    ("flatten", "lap", "ring"), [(False, 2, "two_level"), (True, None, "flat")]
)
def test_every_link_is_warmed_even_where_laps_are_no_cp_size(ranks, flatten, lap, ring):
    # Nodes of 4 and 2 ranks, so that laps have 2.
    assert ranks.run(6, links_used_but_not_warmed, 4, flatten) == [(set(), lap, ring)] * 6


def spec_of(*flags, ranks=4, per_node=2):
    parser = argparse.ArgumentParser()
    add_job_arguments(parser)
    parser.add_argument("--attention-backend")
    flags = "--global-batch-size", "2", "--max-seqlen-per-dp-cp-rank", "16", *flags
    return job_spec(parser.parse_args(flags), ranks=ranks, ranks_per_node=per_node)


@pytest.mark.parametrize(
    ("flags", "per_node", "ring"),
    [
        ("", 2, "two_level"),
        ("--ring flat", 2, "flat"),
        ("--attention-backend te", 2, "flat"),
        ("--attention-backend te --ring two_level", 2, "two_level"),
        ("", 4, "flat"),
        ("", 1, "flat"),
        ("--max-dynamic-context-parallel-size 2", 2, "flat"),
    ],
)
def test_commands_default_to_two_levels_wherever_a_group_has_them(flags, per_node, ring):
    assert spec_of(*flags.split(), per_node=per_node).topology.ring == ring


class OldService(SchedulerClient):
    """Answers as the client does when every replica predates the two-level ring."""

    def __init__(self, source):
        self.source = source

    def open_job(self, spec, member):
        if spec.topology.ring != "flat":
            raise OutdatedServiceError("an old service", ("topology.ring",))
        return LocalJob(Schedule([open_dataset(self.source)], spec), member.rank)


def test_an_old_service_is_never_spared_a_setting_that_changes_the_data():
    error = OutdatedServiceError("an old service", ("topology.ring", "batch.global_batch_tokens"))
    with pytest.raises(OutdatedServiceError):
        _for_old_service(spec_of(), error)


def rings_priced_and_run(path):
    spec, source, rings = spec_of(), DataSource(path), []
    sizes = spec.topology.cp_sizes
    own = CpGroups(sizes, topology=spec.topology)
    for plans, groups in [
        ([source], None),
        ([source], shared_groups(sizes)),
        (OldService(source), None),
        (OldService(source), own),
    ]:
        with Loader(spec, plans, groups=groups, train_iters=1) as loader:
            (step,) = loader
            runs = {bool(mb.layout.group.inner) for mb in step if mb.layout.group.size == 4}
            rings.append((loader.spec.topology.ring, *runs))
    own.close()
    return rings


def test_a_loader_prices_the_ring_that_runs(ranks, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"input_ids": [1] * n}) + "\n" for n in (60, 5)))
    expected = [("two_level", True)] + [("flat", False)] * 3
    assert ranks.run(4, rings_priced_and_run, str(path)) == [expected] * 4
