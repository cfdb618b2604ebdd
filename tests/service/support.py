"""Small jobs, and ways to look at a service from outside."""

import itertools
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import grpc
import psutil
import pyarrow as pa

from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import BatchSpec, DataSource, open_dataset
from scheduler_service.job import JobSpec, Member
from scheduler_service.planning import CostModel, Topology
from scheduler_service.schedule import Schedule
from scheduler_service.wire import convert
from scheduler_service.wire.v1 import scheduler_pb2 as pb

ROOT = Path(__file__).parents[2]
LENGTHS = [1 + (n * n * 37) % 61 if n % 9 else 100 + n for n in range(100)]  # at most 199


def write_rows(path, lengths=LENGTHS):
    table = pa.table({"input_ids": [[7] * length for length in lengths]})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return path


def make_spec(ranks=4, datasets=("rows",), weights=(), cap=None, sync="free", **batch):
    batch = {"global_batch_size": 12} | batch
    topology = Topology(ranks, max_tokens_per_rank=cap or max(256 // ranks, 64), sync=sync)
    return JobSpec(BatchSpec(**batch), topology, DEFAULT_COST, datasets, weights)


def with_planned_recompute(spec):
    """For a model of two layers."""
    most = spec.topology.max_tokens_per_rank
    topology = replace(spec.topology, recompute_budgets=(most // 4, most // 2, most * 3 // 4))
    cost = CostModel(1, 0.01, 1, 1, 0, 0, recompute_layer_share=0.25, recompute_attention_share=0.2)
    return replace(spec, topology=topology, cost=cost)


def member(run_id, rank=0, world_size=4):
    return Member(run_id, rank, rank, world_size, f"node-{rank}")


def in_process(spec, *paths):
    return Schedule([open_dataset(DataSource(str(path))) for path in paths], spec)


def slices(schedule, iterations, rank=0):
    return [schedule.plan(iteration).slice(rank) for iteration in iterations]


def take(plans, count):
    return list(itertools.islice(plans, count))


def opening(spec, who, **fields):
    """A stream's first message, for tests that go around the client."""
    spec, who = convert.write(pb.JobSpec, spec), convert.write(pb.Member, who)
    return pb.StreamPlansRequest(open=pb.OpenStream(spec=spec, member=who, **fields))


def channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def eventually(read, accept=bool, seconds=60):
    deadline = time.monotonic() + seconds
    while not accept(value := read()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.02)
    return value


def has_ended(process):
    """An orphan that was killed stays a zombie until init gets round to it."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def jobs_of(client, replica=0):
    return {job["run_id"]: job for job in client.stats()["replicas"][replica]["jobs"]}


def stats_when(client, run_id, replica=0, **expected):
    """A job's stats, once they have these values."""
    return eventually(
        lambda: jobs_of(client, replica).get(run_id),
        lambda job: job and all(job[key] == value for key, value in expected.items()),
    )


def dyncp(*arguments, **options):
    command = [sys.executable, "-m", "scheduler_service.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
