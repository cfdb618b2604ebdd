"""Requests that once took a service from all of its other callers.

Each function sends one kind to the `Target` of a service that offers `write_data`, and returns
what came of it. The tests check that, and benchmarks/service_load.py times everybody else.
"""

import urllib.request
from dataclasses import replace
from typing import NamedTuple

import grpc
import numpy as np

from scheduler_service.costs import DEFAULT_COST
from scheduler_service.job import Member
from scheduler_service.planning import Topology
from scheduler_service.wire import convert
from scheduler_service.wire.transport import client_options
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service.support import make_spec, member, opening


class Target(NamedTuple):
    address: str
    metrics: str

    @classmethod
    def of(cls, service):
        return cls(service.address, service.wait_for(r"metrics on (\S+)")[1])


def write_data(folder):
    """Arguments for `dyncp serve`."""
    np.save(folder / "long.npy", np.random.default_rng(0).integers(100, 900, 1_000_000))
    np.save(folder / "threes.npy", np.full(5000, 3))
    return [folder / "long.npy", folder / "threes.npy"]


def connect(service):
    return grpc.insecure_channel(service.address, client_options(600))


def outcome(future):
    """The status and its details."""
    error = future.exception()
    return "OK" if error is None else f"{error.code().name}: {error.details()}"


def lengths_request(lengths, topology):
    topology, cost = convert.write(pb.Topology, topology), convert.write(pb.CostModel, DEFAULT_COST)
    return pb.PlanLengthsRequest(lengths=lengths, topology=topology, cost=cost)


def open_job(service, spec, who, timeout=120):
    request = opening(spec, who).open
    with connect(service) as channel:
        request = pb.OpenJobRequest(spec=request.spec, member=request.member)
        return outcome(SchedulerStub(channel).OpenJob.future(request, timeout=timeout))


def plan_lengths(service, request, times=1, timeout=120):
    with connect(service) as channel:
        call = SchedulerStub(channel).PlanLengths
        futures = [call.future(request, timeout=timeout) for _ in range(times)]
        return "; ".join(sorted(set(map(outcome, futures))))


def the_largest_batch(service):
    return plan_lengths(service, lengths_request([8192] * 2**22, Topology(1024)))


def one_dataset_many_times(service):
    spec = make_spec(4, ("long",) * 4096, seq_length=128, overlong="split")
    return open_job(service, spec, member("many times"))


def an_abandoned_index(service):
    batch = {"global_batch_size": None, "global_batch_tokens": 1024, "epochs": 100_000}
    return open_job(service, make_spec(4, ("long",), cap=1024, **batch), member("epochs"), 1)


def a_deep_pipeline(service):
    topology = Topology(8192, sync="pipeline", pipeline_stages=1024, round_multiple=1024)
    return plan_lengths(service, lengths_request([5, 6, 7], topology), times=2)


def abandoned_batches(service):
    request = lengths_request(np.arange(2**21) % 100 + 128, Topology(1024))  # 4 MB
    return plan_lengths(service, request, times=24, timeout=1)


def samples_that_pad_enormously(service):
    spec = make_spec(65_521, ("threes",), cap=2, global_batch_size=4096)
    with connect(service) as channel:
        call = SchedulerStub(channel).StreamPlans(iter([opening(spec, member("padding"))]))
        return outcome(call)


def a_flood_of_timings(service):
    who = member("timings")
    open_job(service, make_spec(4, ("threes",)), who)
    outcomes = []
    with connect(service) as channel:
        for timing, count in [({"tokens": 9, "seconds": 1}, 1_500_000), ({}, 1_000_000)]:
            one = pb.Progress(microbatches=[timing]).SerializeToString()
            progress = [pb.Progress.FromString(one * count)]
            report = pb.ReportProgressRequest(
                member=convert.write(pb.Member, who), progress=progress
            )
            outcomes.append(outcome(SchedulerStub(channel).ReportProgress.future(report)))
    return "; ".join(outcomes)


def vast_idle_worlds(service):
    who = Member("", 0, 0, 262_144)
    for number in range(3):
        open_job(service, make_spec(4, ("threes",)), replace(who, run_id=f"vast {number}"))
    url = f"http://{service.metrics}/metrics"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return f"/metrics has {len(page.read()) // 1000} kB"


ALL = [
    the_largest_batch,
    one_dataset_many_times,
    an_abandoned_index,
    a_deep_pipeline,
    abandoned_batches,
    samples_that_pad_enormously,
    a_flood_of_timings,
    vast_idle_worlds,
]
