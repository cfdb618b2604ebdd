"""Loads a real `dyncp serve` on loopback, and exits non-zero if it breaks a promise.

streams   Many ranks connect at once, each on its own connection, then take up plans and report
          steps in lockstep, as fast as the service allows. Stats are polled meanwhile.
memory    Ranks train for many iterations while one of them stops reading.
heavy     Requests that are heavy within the limits arrive, each kind alone and then all at once,
          while a healthy job takes plans and an operator reads the stats. The service's processes
          are polled, and killed if together they pass the cap.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil

from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import BatchSpec, DataSource, open_dataset
from scheduler_service.job import JobSpec, Member, Progress
from scheduler_service.planning import Topology
from scheduler_service.schedule import Schedule
from scheduler_service.wire import convert
from scheduler_service.wire.transport import client_options
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service import heavy_requests
from tests.service_process import ServiceProcess

PATIENCE_SECONDS = 2  # for a healthy job's next plan, and for the stats
MOCK = json.dumps(
    {
        "mode": "distribution",
        "type": "lognormal",
        "min_seq_len": 16,
        "max_seq_len": 65536,
        "mean_seq_len": 4096,
        "lognormal_sigma": 1.2,
    }
)


@contextmanager
def service() -> Iterator[tuple[str, psutil.Process]]:
    with ServiceProcess("--sft-mock-dataset-config-json", MOCK) as served:
        yield served.address, psutil.Process(served.process.pid)


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def memory_bytes(process: psutil.Process) -> int:
    """Of the service and its workers, with shared pages counted once."""
    total = 0
    for each in family(process):
        with suppress(psutil.NoSuchProcess):
            total += each.memory_full_info().pss
    return total


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:4]) for each in family(process))


def job_spec(args: argparse.Namespace) -> JobSpec:
    batch = BatchSpec(global_batch_size=args.ranks * args.samples_per_rank)
    return JobSpec(batch, Topology(ranks=args.ranks), DEFAULT_COST)


async def run_rank(
    address: str, spec: pb.JobSpec, rank: int, iterations: int, step: asyncio.Barrier
) -> list[str]:
    """The digests that it received. There is no retry, so any failed call fails the run."""
    member = pb.Member(run_id="load", rank=rank, world_rank=rank)
    digests = []
    async with grpc.aio.insecure_channel(address, client_options(600)) as channel:
        stub = SchedulerStub(channel)  # type: ignore[no-untyped-call]
        await stub.OpenJob(pb.OpenJobRequest(spec=spec, member=member))
        call = stub.StreamPlans()
        opening = pb.OpenStream(spec=spec, member=member, stop=iterations)
        await call.write(pb.StreamPlansRequest(open=opening))
        for iteration in range(iterations):
            digests.append((await call.read()).digest)
            await call.write(pb.StreamPlansRequest(acknowledged=iteration + 1))
            await step.wait()  # as a gradient reduction would
            progress = [pb.Progress(iteration=iteration, step_seconds=1)]
            await stub.ReportProgress(pb.ReportProgressRequest(member=member, progress=progress))
        await call.read()
    return digests


def run_ranks(address: str, spec: JobSpec, iterations: int) -> list[list[str]]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    message, ranks = convert.write(pb.JobSpec, spec), spec.topology.ranks

    async def together() -> list[list[str]]:
        step = asyncio.Barrier(ranks)
        runs = (run_rank(address, message, rank, iterations, step) for rank in range(ranks))
        return await asyncio.gather(*runs)

    return asyncio.run(together())


def streams(args: argparse.Namespace) -> dict[str, Any]:
    spec, latencies, most_streams, peak_bytes = job_spec(args), [], 0, 0
    spawn = multiprocessing.get_context("spawn")
    with (
        service() as (address, process),
        SchedulerClient(address) as client,
        ProcessPoolExecutor(1, spawn) as pool,
    ):
        started, idle_cpu = time.perf_counter(), cpu_seconds(process)
        ranks = pool.submit(run_ranks, address, spec, args.iterations)
        while not ranks.done():
            asked = time.perf_counter()
            jobs = client.stats()["replicas"][0]["jobs"]
            latencies.append(time.perf_counter() - asked)
            states = [rank["state"] for job in jobs for rank in job["ranks"]]
            most_streams = max(most_streams, states.count("streaming"))
            peak_bytes = max(peak_bytes, memory_bytes(process))
            time.sleep(args.ranks / 8192)
        received = ranks.result()
        seconds, cpu = time.perf_counter() - started, cpu_seconds(process) - idle_cpu
        (job,) = client.stats()["replicas"][0]["jobs"]

    schedule = Schedule([open_dataset(DataSource(mock=MOCK))], spec)
    expected = [schedule.plan(iteration).digest for iteration in range(args.iterations)]
    complete = sum(digests == expected for digests in received)
    return {
        "simultaneous_streams": most_streams,
        "ranks_with_every_plan": complete,
        "iterations": args.iterations,
        "plans_made": job["planned_iterations"],
        "planning_p50_seconds": job["planning_seconds"]["p50"],
        "stats_calls": len(latencies),
        "stats_median_seconds": float(np.median(latencies)),
        "stats_worst_seconds": max(latencies),
        "seconds": seconds,
        "service_cpu_seconds_per_iteration": cpu / args.iterations,
        "service_peak_mib": peak_bytes / 2**20,
        "passed": complete == args.ranks
        and job["planned_iterations"] == args.iterations
        and max(latencies) < PATIENCE_SECONDS,
    }


def memory(args: argparse.Namespace) -> dict[str, Any]:
    spec, mib = job_spec(args), {}
    marks = {args.iterations * tenth // 10 for tenth in range(1, 11)}
    with service() as (address, process), SchedulerClient(address) as client:
        members = [Member("memory", rank, rank, args.ranks) for rank in range(args.ranks)]
        stopped, *reading = [
            client.open_job(spec, member) for member in members[: args.readers + 1]
        ]
        unread = stopped.plans(0)
        next(unread)
        plans = [job.plans(0) for job in reading]
        for done in range(1, args.iterations + 1):
            for job, stream in zip(reading, plans, strict=True):
                job.report(Progress(next(stream).iteration, step_seconds=1, wait_seconds=0))
            if done in marks:
                sizes = memory_bytes(process), psutil.Process().memory_info().rss
                mib[done] = [round(size / 2**20, 1) for size in sizes]
        resumed = [next(unread).iteration for _ in range(20)]
    growth = np.subtract(mib[max(marks)], mib[min(marks)]).round(1).tolist()
    return {
        "service_and_client_mib": {done: " and ".join(map(str, mib[done])) for done in mib},
        "growth_mib": growth,
        "passed": max(growth) < 5 and resumed == list(range(1, 21)),
    }


def send_heavy(kinds: list[Callable[[Any], str]], address: str, metrics: str) -> list[str]:
    with ThreadPoolExecutor(len(kinds)) as pool:
        return list(pool.map(lambda send: send(heavy_requests.Target(address, metrics)), kinds))


def heavy(args: argparse.Namespace) -> dict[str, Any]:
    worst = {"plan_seconds": 0.0, "stats_seconds": 0.0, "service_mib": 0.0}
    results: dict[str, Any] = {}
    done = threading.Event()

    def keep(name: str, call: Callable[[], Any], pause: float) -> None:
        while not done.wait(pause):
            started = time.perf_counter()
            call()
            worst[name] = max(worst[name], time.perf_counter() - started)

    def cap(process: psutil.Process) -> None:
        while not done.wait(0.1):
            worst["service_mib"] = max(worst["service_mib"], memory_bytes(process) / 2**20)
            if worst["service_mib"] > args.cap_gib * 1024:
                return process.kill()

    with (
        tempfile.TemporaryDirectory() as folder,
        ServiceProcess(
            *heavy_requests.write_data(Path(folder)),
            # With so little planned ahead, the healthy job feels every delay.
            *("--lookahead", 1, "--metrics-listen", "127.0.0.1:0", "--cache-dir", folder),
        ) as served,
        SchedulerClient(served.address) as client,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as senders,
        ThreadPoolExecutor(3) as watchers,
    ):
        spec = replace(job_spec(args), datasets=("long",))
        plans = client.open_job(spec, Member("healthy", 0, 0, args.ranks)).plans(0)
        target = heavy_requests.Target.of(served)
        watching = [
            watchers.submit(keep, "plan_seconds", plans.__next__, 0.01),
            watchers.submit(keep, "stats_seconds", client.stats, 0.1),
            watchers.submit(cap, psutil.Process(served.process.pid)),
        ]
        rounds = {send.__name__: [send] for send in heavy_requests.ALL}
        try:
            for name, kinds in (rounds | {"all_at_once": heavy_requests.ALL}).items():
                outcomes = senders.submit(send_heavy, kinds, *target).result()
                time.sleep(1.5)  # for what a request leaves behind
                results[name] = {key: round(value, 2) for key, value in worst.items()}
                results[name]["outcome"] = "; ".join(each[: 160 // len(kinds)] for each in outcomes)
                worst.update(dict.fromkeys(worst, 0.0))
        finally:
            done.set()
        for each in watching:
            each.result()
    waits = [each[key] for each in results.values() for key in ("plan_seconds", "stats_seconds")]
    return results | {"passed": max(waits) < PATIENCE_SECONDS and "Traceback" not in served.output}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    for run, ranks, iterations in ((streams, 2048, 20), (memory, 8, 10_000), (heavy, 64, None)):
        mode = modes.add_parser(run.__name__)
        mode.set_defaults(run=run)
        mode.add_argument("--ranks", type=int, default=ranks, help="(default %(default)s)")
        if iterations:
            mode.add_argument(
                "--iterations", type=int, default=iterations, help="(default %(default)s)"
            )
        else:
            mode.add_argument("--cap-gib", type=float, default=8, help="(default 8)")
        mode.add_argument("--samples-per-rank", type=int, default=4, help="(default 4)")
        if run is memory:
            mode.add_argument("--readers", type=int, default=2, help="ranks that read (default 2)")
    args = parser.parse_args()
    result = args.run(args)
    print(json.dumps(result, indent=2))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
