"""One caller cannot hurt the others. benchmarks/service_load.py measures how little they wait."""

import contextlib
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.errors import ServiceError
from scheduler_service.job import MicrobatchTiming, Progress
from scheduler_service.planning import Topology, plan_batch
from scheduler_service.wire.limits import MAX_TIMINGS, MAX_WAITING_BATCHES
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service import heavy_requests as heavy
from tests.service.support import (
    eventually,
    in_process,
    jobs_of,
    make_spec,
    member,
    slices,
    stats_when,
    take,
)
from tests.service_process import ServiceProcess

SPEC = make_spec()
# Work that no estimate foresaw. The number of ranks picks what the planner does.
HOG, SPIN, BLOCK, CRASH = 11, 13, 17, 19
UNRULY_PLANNER = f"""
import hashlib, os, signal, threading
import scheduler_service.planning as planning
def plan_batch(lengths, topology, *rest, sound=planning.plan_batch, **options):
    held = []
    while topology.ranks == {HOG} and len(held) < 200:
        held.append(b"x" * 2**23)
    if topology.ranks == {SPIN}:
        hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)  # minutes in one call of compiled code
    if topology.ranks in ({BLOCK}, {HOG}):
        print("blocked", os.getpid(), flush=True)
        threading.Event().wait()
    if topology.ranks == {CRASH}:
        os.kill(os.getpid(), signal.SIGKILL)
    return sound(lengths, topology, *rest, **options)
planning.plan_batch = plan_batch
"""


def family(service):
    """The fork server, then its workers."""
    return psutil.Process(service.process.pid).children(recursive=True)


def is_busy(service):
    def cpu_seconds():
        with contextlib.suppress(psutil.NoSuchProcess):
            return {p.pid: sum(p.cpu_times()[:2]) for p in family(service)[1:]}

    before = cpu_seconds()
    time.sleep(0.3)
    return before is None or before != cpu_seconds()


def blocked_workers(service):
    pids = map(int, re.findall(r"blocked (\d+)", service.output))
    return [pid for pid in pids if psutil.pid_exists(pid)]


@contextlib.contextmanager
def beside_a_healthy_job(service, rows):
    """Yields a check that the job's next plans and the stats come, and that all are right."""
    schedule = in_process(SPEC, rows)
    with SchedulerClient(service.address) as client:
        plans, received = client.open_job(SPEC, member("healthy")).plans(0), []

        def check():
            start = len(received)
            received.extend(take(plans, 8))  # more than was planned ahead and sent
            assert received[start:] == slices(schedule, range(start, start + 8))
            return jobs_of(client)

        yield check
    assert "Traceback" not in service.output, service.output


@pytest.fixture(scope="module")
def plain(rows, tmp_path_factory):
    data = heavy.write_data(tmp_path_factory.mktemp("heavy"))
    flags = "--lookahead", 2, "--metrics-listen", "127.0.0.1:0"
    with ServiceProcess(rows, *data, *flags) as service, beside_a_healthy_job(service, rows) as ok:
        service.check = ok
        yield service


@pytest.fixture(scope="module")
def unruly(rows):
    flags = "--lookahead", 2, "--work-gib", 0.125, "--work-seconds", 1
    with (
        ServiceProcess(rows, *flags, prelude=UNRULY_PLANNER) as service,
        beside_a_healthy_job(service, rows) as ok,
    ):
        service.check = ok
        yield service


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "expected"),
    [
        (heavy.the_largest_batch, r"RESOURCE_EXHAUSTED: .*4,194,304 samples may take .*--work-gib"),
        (heavy.one_dataset_many_times, "OK"),
        (heavy.an_abandoned_index, "DEADLINE_EXCEEDED"),
        (heavy.a_deep_pipeline, "OK"),
        (heavy.abandoned_batches, "DEADLINE_EXCEEDED"),
        (heavy.samples_that_pad_enormously, r"INVALID_ARGUMENT: .*rounds × ranks is 268,374,016"),
        (heavy.a_flood_of_timings, r"INVALID.* bytes .* lower it; INVALID.* timings .* lower it"),
        (heavy.vast_idle_worlds, r"/metrics has \d\d? kB"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_heavy_request_is_refused_or_bounded_and_leaves_no_work(plain, send, expected):
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send, heavy.Target.of(plain))
        plain.check()
        assert re.match(expected, sent.result()), sent.result()
    eventually(lambda: not is_busy(plain), seconds=30)
    jobs = plain.check()
    assert not {"epochs", "padding"} & set(jobs)
    assert max(each.memory_info().rss for each in family(plain)) < 2**30
    if send is heavy.vast_idle_worlds:
        assert jobs["vast 0"]["missing_rank_count"] == 262_143
        assert jobs["vast 0"]["reason"].startswith("ranks 1, 2, 3, 4 and 262,139 more never")


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        (HOG, r"ran out of memory at .* raise the service's --work-gib$"),
        (SPIN, r"stopped after 1 s of CPU time; .* raise the service's --work-seconds$"),
        (CRASH, r"failed 4 times in a row: it lost its process \(Killed\); if memory ran out"),
    ],
)
def test_work_that_outgrows_its_limits_fails_alone(unruly, run_id, ranks, message):
    with SchedulerClient(unruly.address) as client:
        job = client.open_job(make_spec(ranks), member(f"{ranks} ranks"))
        with pytest.raises(ServiceError, match=f"planning iteration 0 .*{message}"):
            next(job.plans(0))
        assert unruly.check()[f"{ranks} ranks"]["state"] == "failed"
        if ranks != SPIN:
            with pytest.raises(ServiceError, match=f"planning the batch .*{message}"):
                client.plan_lengths([9], Topology(ranks), DEFAULT_COST)
        arguments = [9], Topology(1), DEFAULT_COST
        assert client.plan_lengths(*arguments) == plan_batch(*arguments)


# Every second call of each kind kills its worker. A file remembers that, as the process cannot.
MORTAL_WORKERS = """
import functools, os, pathlib, signal
from scheduler_service.server.tasks import Tasks
def mortal(task):
    @functools.wraps(task)
    def call(*arguments):
        mark = pathlib.Path(os.environ["MARKS"], task.__name__)
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        mark.unlink()
        return task(*arguments)
    return call
for name in ("open_job", "plan", "plan_lengths", "calibrate"):
    setattr(Tasks, name, mortal(getattr(Tasks, name)))
"""


def test_work_whose_process_is_killed_is_done_again(rows, tmp_path):
    spec, arguments = make_spec(1), ([9, 4], Topology(1), DEFAULT_COST)
    with (
        ServiceProcess(rows, prelude=MORTAL_WORKERS, env={"MARKS": str(tmp_path)}) as service,
        SchedulerClient(service.address) as client,
    ):
        job = client.open_job(spec, member("run", 0, 1))
        assert list(job.plans(0, 6)) == slices(in_process(spec, rows), range(6))
        assert client.plan_lengths(*arguments) == plan_batch(*arguments)
        timings = tuple(MicrobatchTiming(n, 0, 1, 9 * n, 81.0 * n * n, 0.1 * n) for n in (1, 2, 3))
        for iteration in range(6):
            job.report(Progress(iteration, 1.0, 0.0, timings))
        service.wait_for("trying again, since fitting its timings lost its process")
        eventually(lambda: not (tmp_path / "calibrate").exists())
    assert "times in a row" not in service.output and "Traceback" not in service.output


def test_a_caller_waits_behind_itself_and_its_work_ends_when_it_leaves(unruly):
    request = heavy.lengths_request([9], Topology(BLOCK))
    with heavy.connect(unruly) as greedy, SchedulerClient(unruly.address) as modest:
        call = SchedulerStub(greedy).PlanLengths
        calls = [call.future(request) for _ in range(MAX_WAITING_BATCHES + 1)]
        (refused,) = eventually(lambda: [each for each in calls if each.done()])
        assert "128 batches from this host are waiting" in heavy.outcome(refused)
        calls.remove(refused)
        calls.pop().cancel()
        assert modest.plan_lengths([9], Topology(1), DEFAULT_COST).rounds == 1
        unruly.check()
        assert len(eventually(lambda: blocked_workers(unruly))) == 1
    eventually(lambda: not blocked_workers(unruly))


def test_a_plan_that_nobody_waits_for_is_given_up(unruly, run_id):
    with SchedulerClient(unruly.address) as client, ThreadPoolExecutor(1) as pool:
        job = client.open_job(make_spec(BLOCK), member(run_id))
        client.open_job(make_spec(BLOCK), member(run_id, 1))  # keeps the job from finishing
        waiting = pool.submit(list, job.plans(0))
        eventually(lambda: blocked_workers(unruly))
        job.close()
        assert waiting.result() == []
        eventually(lambda: not blocked_workers(unruly))


def test_a_rank_spreads_many_timings_over_calls(client, run_id, caplog):
    job = client.open_job(SPEC, member(run_id))
    timings = (MicrobatchTiming(0, 0, 1, 64, 4096.0, 0.1),) * (MAX_TIMINGS // 2 + 1)
    for iteration in range(3):
        job.report(Progress(iteration, 1.0, 0.5, timings))
    stats_when(client, run_id, completed_iterations=3, wait_seconds=1.5)
    assert not caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["service", "fork server"])
def test_no_process_outlives_a_killed_one(rows, victim):
    with ServiceProcess(rows) as service, SchedulerClient(service.address) as client:
        next(client.open_job(SPEC, member("run")).plans(0))
        processes = family(service)
        assert len(processes) == 2
        (service.process if victim == "service" else processes[0]).send_signal(signal.SIGKILL)
        code = service.wait()
        eventually(lambda: not any(map(is_running, processes)))
    if victim == "fork server":
        assert code == 1
        assert "error: the process that holds the data was killed" in service.output
        assert "Traceback" not in service.output


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
