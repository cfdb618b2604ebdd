"""Whatever happens to a replica, a rank gets the same plans or an error by its deadline."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc import StatusCode

from scheduler_service.client import SchedulerClient
from scheduler_service.client.connection import CallFailed, Channel, Target
from scheduler_service.client.remote_job import SliceStream
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.errors import InputError, ServiceError
from scheduler_service.job import Progress
from scheduler_service.planning import PLANNER_VERSION, CostModel, Topology, plan_batch
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from tests.service.support import (
    LENGTHS,
    eventually,
    in_process,
    jobs_of,
    make_spec,
    member,
    opening,
    slices,
    stats_when,
    take,
    write_rows,
)
from tests.service_process import ServiceProcess, free_address

SPEC = make_spec()
NEXT_PLANNER = "import scheduler_service.planning as planning; planning.PLANNER_VERSION += 1"
# The seed picks what goes wrong at iteration 5.
FAULTY_PLANNER = """
import threading
from scheduler_service.schedule import Schedule
sound = Schedule.plan
def plan(self, iteration):
    if iteration == 5 and self.spec.batch.seed == 1:
        raise ZeroDivisionError("injected")
    if iteration == 5 and self.spec.batch.seed == 2:
        threading.Event().wait()
    return sound(self, iteration)
Schedule.plan = plan
"""


@pytest.fixture(scope="module")
def faulty(rows):
    with ServiceProcess(rows, "--stall-seconds", 0.2, prelude=FAULTY_PLANNER) as process:
        yield process


def test_ranks_outlast_a_service_that_starts_late_and_is_killed(rows, run_id):
    schedule, cost = in_process(SPEC, rows), CostModel(1e-3, 1e-3, 0, 0, 0, 0)
    service = ServiceProcess(rows)
    with SchedulerClient(service.address) as client, ThreadPoolExecutor(1) as pool:
        early = pool.submit(client.open_job, SPEC, member(run_id))
        with service:
            job = early.result()
            assert list(job.plans(0, 3)) == slices(schedule, range(3))
            job.revise(cost, 1)
            plans = job.plans(3)
            received = take(plans, 2)
            service.kill()
            job.report(Progress(4, 1.0, 0.0))
            service.start(wait=False)
            received += take(plans, 10)
            assert received == slices(schedule.revised(cost, 1), range(3, 15))
            stats_when(client, run_id, revision=1, completed_iterations=5)


def test_ranks_move_on_from_a_dead_and_then_a_frozen_replica(service, faulty, rows, run_id):
    addresses = [free_address(), faulty.address, service.address]
    with SchedulerClient(addresses, timeout_seconds=18) as client:
        plans = client.open_job(SPEC, member(run_id)).plans(0)
        received = take(plans, 2)
        assert run_id in jobs_of(client, 1)
        faulty.freeze()
        try:
            received += take(plans, 10)
        finally:
            faulty.thaw()
        assert received == slices(in_process(SPEC, rows), range(12))
        assert run_id in jobs_of(client, 2)
        assert client.plan_lengths([9], Topology(1), DEFAULT_COST) == plan_batch(
            [9], Topology(1), DEFAULT_COST
        )


def test_pings_expose_a_frozen_service_long_before_grpc_would(faulty, run_id):
    channel = Channel(Target((faulty.address,), timeout_seconds=2), faulty.address)
    channel.call("GetStats", pb.GetStatsRequest(), 60)
    never_planned = opening(make_spec(seed=2), member(run_id), start=5)
    stream = SliceStream(channel, never_planned.open)
    time.sleep(1.5)  # by default, gRPC stops pinging after two pings with no data between
    faulty.freeze()
    try:
        with pytest.raises(CallFailed) as caught:
            stream.take(30)
        assert "silent" in caught.value.explanation(faulty.address)
    finally:
        faulty.thaw()
        channel.close()
    assert caught.value.code == StatusCode.UNAVAILABLE  # not our own deadline


def test_a_wrong_address_fails_by_the_deadline_with_the_fix():
    address, started = free_address(), time.monotonic()
    message = f"within 1 s .* {address}: connection refused; start `dyncp serve`"
    with (
        SchedulerClient(address, timeout_seconds=1) as client,
        pytest.raises(ServiceError, match=message),
    ):
        client.open_job(SPEC, member("run"))
    assert time.monotonic() - started >= 1


def test_a_replica_with_another_planner_is_passed_over_or_stops_the_job(service, rows, run_id):
    with (
        ServiceProcess(rows) as upgraded,
        SchedulerClient(upgraded.address) as alone,
        SchedulerClient([upgraded.address, service.address]) as spare,
    ):
        stuck = alone.open_job(SPEC, member(run_id, 1)).plans(0)
        moving = spare.open_job(SPEC, member(run_id)).plans(0)
        received = take(moving, 1)
        next(stuck)
        upgraded.prelude = NEXT_PLANNER
        upgraded.restart()
        message = f"planner version {PLANNER_VERSION + 1} and the job has version {PLANNER_VERSION}"
        with pytest.raises(InputError, match=message):
            take(stuck, 9)
        assert received + take(moving, 9) == slices(in_process(SPEC, rows), range(10))
        with pytest.raises(InputError, match=message):
            alone.plan_lengths([9], Topology(1), DEFAULT_COST)
        assert spare.plan_lengths([9], Topology(1), DEFAULT_COST).microbatches[0].samples == (0,)


def test_data_that_changes_under_a_job_is_refused_by_file_name(tmp_path, run_id):
    folder = tmp_path / "rows"
    folder.mkdir()
    for name in ("part-0.arrow", "part-1.arrow"):
        write_rows(folder / name)
    with ServiceProcess(folder) as service, SchedulerClient(service.address) as client:
        job = client.open_job(SPEC, member(run_id))
        plans = job.plans(0)
        next(plans)
        write_rows(tmp_path / "new", LENGTHS[::-1]).replace(folder / "part-1.arrow")
        with pytest.raises(InputError, match=r"part-1\.arrow has changed"):
            for _ in plans:
                time.sleep(0.05)
        assert "part-1.arrow" in stats_when(client, run_id, state="failed")["reason"]
        with pytest.raises(InputError, match=r"part-1\.arrow has changed"):
            client.open_job(SPEC, member("another run"))

        service.restart()
        with pytest.raises(InputError, match=r"started with: part-1\.arrow has changed"):
            next(job.plans(3))


def test_a_crash_in_planning_ends_only_its_own_job(faulty, service, rows, run_id):
    crashing = make_spec(seed=1)
    with SchedulerClient(faulty.address) as client:
        bystander = client.open_job(SPEC, member(run_id + "-bystander")).plans(0)
        next(bystander)
        plans = client.open_job(crashing, member(run_id)).plans(0)
        assert [each.iteration for each in take(plans, 5)] == [0, 1, 2, 3, 4]
        with pytest.raises(ServiceError, match=r"iteration 5 .* ZeroDivisionError"):
            next(plans)
        assert "ZeroDivisionError" in stats_when(client, run_id, state="failed")["reason"]
        assert take(bystander, 30) == slices(in_process(SPEC, rows), range(1, 31))
        faulty.wait_for("Traceback")
    with SchedulerClient([faulty.address, service.address]) as client:
        received = list(client.open_job(crashing, member(run_id + "-spare")).plans(0, 8))
        assert received == slices(in_process(crashing, rows), range(8))


def test_planning_that_never_ends_holds_up_only_its_own_job(faulty, run_id):
    with SchedulerClient(faulty.address) as client, ThreadPoolExecutor(1) as pool:
        job = client.open_job(make_spec(1, seed=2), member(run_id, 0, 1))
        waiting = pool.submit(list, job.plans(5))
        reason = stats_when(client, run_id, state="stalled", queue_depth=0)["reason"]
        assert "has been planning iteration 5" in reason
        assert len(list(client.open_job(SPEC, member(run_id + "-bystander")).plans(0, 30))) == 30

        with (
            SchedulerClient(faulty.address, timeout_seconds=2) as hasty,
            pytest.raises(ServiceError, match=r"within 2 s .* silent"),
        ):
            next(hasty.open_job(make_spec(1, seed=2), member(run_id, 0, 1)).plans(5))

        job.close()  # from another thread than the one that waits
        assert waiting.result(timeout=30) == []


def test_sigterm_moves_ranks_to_another_replica_and_exits_cleanly(service, rows, run_id):
    with (
        ServiceProcess(rows) as leaving,
        SchedulerClient([leaving.address, service.address]) as client,
    ):
        plans = client.open_job(SPEC, member(run_id)).plans(0)
        received = take(plans, 2)
        leaving.terminate()
        assert leaving.wait() == 0
        assert "Traceback" not in leaving.output
        assert received + take(plans, 10) == slices(in_process(SPEC, rows), range(12))
        eventually(lambda: jobs_of(client, 1)[run_id]["ranks"][0]["cursor"] == 12)
