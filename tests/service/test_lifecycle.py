"""`dyncp serve` from start to end: binding, health, draining and eviction."""

import json
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.errors import ServiceError
from scheduler_service.planning import Topology
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service.support import (
    channel,
    dyncp,
    eventually,
    jobs_of,
    make_spec,
    member,
    opening,
    stats_when,
    take,
)
from tests.service_process import ServiceProcess

MOCK = {"mode": "distribution", "type": "lognormal", "lognormal_sigma": 1}
MOCK |= {"min_seq_len": 2, "max_seq_len": 200, "mean_seq_len": 30}
NO_TORCH = "import sys; sys.modules['torch'] = None"


def indexing_until(gate):
    return f"""
import os, time
import scheduler_service.data as data
sound = data.open_dataset
def open_dataset(*arguments, **options):
    while not os.path.exists({str(gate)!r}):
        time.sleep(0.02)
    return sound(*arguments, **options)
data.open_dataset = open_dataset
import scheduler_service.planning as planning
def warm_up(sound=planning.warm_up):
    while os.path.getsize({str(gate)!r}) == 0:
        time.sleep(0.02)
    sound()
planning.warm_up = warm_up
"""


def health(address, name=""):
    with channel(address) as connected:
        request = health_pb2.HealthCheckRequest(service=name)
        status = health_pb2_grpc.HealthStub(connected).Check(request, timeout=60).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def test_a_port_in_use_is_refused_rather_than_shared(service, rows):
    result = dyncp("serve", rows, "--listen", service.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot listen on {service.address}: Address already in use" in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.arrow"], "absent.arrow"),
        ([], "no data"),
        (["a/rows.arrow", "b/rows"], "two datasets are named 'rows'"),
        (["rows.arrow", "--lookahead", 5000], "--lookahead is 5,000"),
    ],
)
def test_a_bad_start_ends_in_one_line(tmp_path, arguments, message):
    result = dyncp("serve", *arguments, "--listen", "127.0.0.1:0", cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert "ready" not in result.stdout


def test_health_follows_indexing_compiling_serving_and_draining(rows, tmp_path):
    gate = tmp_path / "gate"
    service = ServiceProcess(rows, "--drain-seconds", 600, prelude=indexing_until(gate))
    with (
        service.start(wait=False),
        SchedulerClient(service.address) as client,
        SchedulerClient(service.address, timeout_seconds=1.5) as hasty,
    ):

        def condition():
            names = "", "dyncp.v1.Scheduler", "liveness"
            state = client.stats()["replicas"][0]["state"]
            return [state, *(health(service.address, name) for name in names)]

        service.wait_for(f"listening on {service.address}")
        assert condition() == ["indexing", "NOT_SERVING", "NOT_SERVING", "SERVING"]
        with pytest.raises(ServiceError, match="still indexing"):
            hasty.open_job(make_spec(), member("run"))

        gate.touch()
        eventually(lambda: condition() == ["compiling", "NOT_SERVING", "NOT_SERVING", "SERVING"])
        with pytest.raises(ServiceError, match="compiling the planner"):
            hasty.open_job(make_spec(), member("run"))

        gate.write_text("compiled")
        plans = client.open_job(make_spec(), member("run")).plans(0)
        next(plans)
        assert condition() == ["serving", "SERVING", "SERVING", "SERVING"]

        service.terminate()
        service.wait_for("draining")
        assert condition() == ["draining", "NOT_SERVING", "NOT_SERVING", "SERVING"]
        assert len(take(plans, 30)) == 30
        with channel(service.address) as connected, pytest.raises(grpc.RpcError, match="draining"):
            list(SchedulerStub(connected).StreamPlans(iter([opening(make_spec(), member("new"))])))

        service.terminate()
        assert service.wait() == 0
        with pytest.raises(ServiceError, match="connection refused"):
            hasty.stats()


def test_sigterm_while_indexing_exits_at_once(rows, tmp_path):
    with ServiceProcess(rows, prelude=indexing_until(tmp_path / "never")).start(False) as service:
        service.wait_for("listening on")
        service.terminate()
        assert service.wait() == 0


def test_mock_data_is_served_without_torch_and_jobs_are_limited_and_evicted():
    flags = "--sft-mock-dataset-config-json", json.dumps(MOCK), "--max-jobs", 2
    spec = make_spec(1, datasets=())
    with (
        ServiceProcess(*flags, "--evict-seconds", 1, prelude=NO_TORCH) as service,
        SchedulerClient(service.address) as client,
    ):
        jobs, streams = {}, {}
        for name in ("pausing", "ending"):
            jobs[name] = client.open_job(spec, member(name, 0, 1))
            streams[name] = jobs[name].plans(0)
            next(streams[name])
        assert json.loads(jobs["ending"].info.datasets[0].source.mock)["max_seq_len"] == 200
        with pytest.raises(ServiceError, match=r"limit of 2 jobs.*--max-jobs"):
            client.open_job(spec, member("third", 0, 1))

        jobs["ending"].close()
        service.wait_for("job ending: evicted, as it has finished")
        with channel(service.address) as connected:
            request = opening(spec, member("vanishing", 0, 1))
            list(SchedulerStub(connected).StreamPlans(iter([request])))
        service.wait_for("job vanishing: evicted")
        assert list(jobs_of(client)) == ["pausing"]  # silent for longest, but it has a stream

        evaluating = client.open_job(spec, member("pausing/validation", 0, 1))
        first = list(evaluating.plans(0, 2))
        eventually(lambda: "pausing/validation" not in jobs_of(client))
        assert list(evaluating.plans(0, 2)) == first


def test_only_a_host_with_most_of_the_jobs_gives_idle_ones_up_to_others(rows):
    def open_from(host, name):
        return client.open_job(make_spec(), replace(member(name), host=host))

    with (
        ServiceProcess(rows, "--max-jobs", 4) as service,
        SchedulerClient(service.address) as client,
    ):
        streaming = open_from("greedy", "a").plans(0)
        next(streaming)
        for name in "bcd":
            open_from("greedy", name)
        open_from("modest", "e")
        assert set(jobs_of(client)) == set("acde")
        open_from("other", "f")
        assert set(jobs_of(client)) == set("adef")
        # The first host still has two jobs more than a newcomer, but only half of the limit.
        for host in ("greedy", "newcomer"):
            with pytest.raises(ServiceError, match="--max-jobs"):
                open_from(host, "g")
        assert set(jobs_of(client)) == set("adef")


def test_a_finished_job_makes_room_for_a_new_one(rows):
    with (
        ServiceProcess(rows, "--max-jobs", 1) as service,
        SchedulerClient(service.address) as client,
    ):
        client.open_job(make_spec(), member("old")).close()
        stats_when(client, "old", state="finished")
        client.open_job(make_spec(), member("new"))
        assert list(jobs_of(client)) == ["new"]


def test_a_service_with_no_dataset_plans_submitted_batches():
    with ServiceProcess("--no-dataset") as service, SchedulerClient(service.address) as client:
        plan = client.plan_lengths([9, 4], Topology(1), DEFAULT_COST)
        assert sorted(n for mb in plan.microbatches for n in mb.samples) == [0, 1]
        assert client.stats()["replicas"][0]["planned_batches"] == 1
