"""Loads a real `dyncp serve` on loopback, and exits non-zero if it breaks a promise.

streams   Many ranks connect at once, each on its own connection, then take up plans and report
          steps in lockstep, as fast as the service allows. Stats are polled meanwhile.
memory    Ranks train for many iterations while one of them stops reading.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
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
from scheduler_service.wire.options import client_options
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub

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
    command = [sys.executable, "-m", "scheduler_service.cli", "serve", "--listen", "127.0.0.1:0"]
    command += ["--sft-mock-dataset-config-json", MOCK]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            address = process.stdout.readline().split()[-1]
            process.stdout.readline()  # ready
            yield address, psutil.Process(process.pid)
        finally:
            process.kill()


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
        started, idle_cpu = time.perf_counter(), sum(process.cpu_times()[:2])
        ranks = pool.submit(run_ranks, address, spec, args.iterations)
        while not ranks.done():
            asked = time.perf_counter()
            jobs = client.stats()["replicas"][0]["jobs"]
            latencies.append(time.perf_counter() - asked)
            states = [rank["state"] for job in jobs for rank in job["ranks"]]
            most_streams = max(most_streams, states.count("streaming"))
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.25)
        received = ranks.result()
        seconds, cpu = time.perf_counter() - started, sum(process.cpu_times()[:2]) - idle_cpu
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
        and max(latencies) < 1,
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
                sizes = process.memory_info().rss, psutil.Process().memory_info().rss
                mib[done] = [round(size / 2**20, 1) for size in sizes]
        resumed = [next(unread).iteration for _ in range(20)]
    growth = np.subtract(mib[max(marks)], mib[min(marks)]).round(1).tolist()
    return {
        "service_and_client_mib": {done: " and ".join(map(str, mib[done])) for done in mib},
        "growth_mib": growth,
        "passed": max(growth) < 5 and resumed == list(range(1, 21)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(required=True)
    for run, ranks, iterations in ((streams, 2048, 20), (memory, 8, 10_000)):
        mode = modes.add_parser(run.__name__)
        mode.set_defaults(run=run)
        mode.add_argument("--ranks", type=int, default=ranks, help="(default %(default)s)")
        mode.add_argument(
            "--iterations", type=int, default=iterations, help="(default %(default)s)"
        )
        mode.add_argument("--samples-per-rank", type=int, default=4, help="(default 4)")
        if run is memory:
            mode.add_argument("--readers", type=int, default=2, help="ranks that read (default 2)")
    args = parser.parse_args()
    result = args.run(args)
    print(json.dumps(result, indent=2))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
