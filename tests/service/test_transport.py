"""gRPC's defaults that would hurt a training job. It ignores a misspelt option, so test effects."""

import asyncio
import os
import queue
import socket
import subprocess
import sys
import time

import grpc
import pytest

from scheduler_service.wire.transport import client_options, server_options
from scheduler_service.wire.v1 import scheduler_pb2 as pb
from scheduler_service.wire.v1.scheduler_pb2_grpc import SchedulerStub
from tests.service.support import ROOT, dyncp, jobs_of, make_spec, member, opening, stats_when


def test_grpc_itself_will_not_share_the_port():
    """Two services that start at once can both pass the check that precedes the bind."""

    async def bind_twice():
        first, second = (grpc.aio.server(options=server_options()) for _ in range(2))
        port = first.add_insecure_port("127.0.0.1:0")
        await first.start()
        try:
            with pytest.raises(RuntimeError):
                second.add_insecure_port(f"127.0.0.1:{port}")
        finally:
            await first.stop(None)

    asyncio.run(bind_twice())


@pytest.mark.slow
def test_thousands_of_streams_at_once_all_get_plans_that_are_made_once(service, client, run_id):
    ranks = 2048
    request = opening(make_spec(ranks), member(run_id, 0, ranks), stop=2)

    async def read(stub, rank):
        own = pb.StreamPlansRequest()
        own.CopyFrom(request)
        own.open.member.rank = own.open.member.world_rank = rank
        call = stub.StreamPlans()
        await call.write(own)
        return call

    async def receive(call):
        return (await call.read()).digest, (await call.read()).digest

    async def crowd():
        async with grpc.aio.insecure_channel(service.address, client_options(600)) as channel:
            await channel.channel_ready()
            stub = SchedulerStub(channel)
            await stub.GetStats(pb.GetStatsRequest())
            service.freeze()  # so that they arrive together
            try:
                opened = asyncio.gather(*(read(stub, rank) for rank in range(ranks)))
                await asyncio.wait([opened], timeout=5)
            finally:
                service.thaw()
            digests = await asyncio.gather(*map(receive, await opened))
            return digests, await asyncio.to_thread(jobs_of, client)

    digests, jobs = asyncio.run(crowd())
    assert len(set(digests)) == 1
    assert [rank["state"] for rank in jobs[run_id]["ranks"]] == ["streaming"] * ranks
    assert jobs[run_id]["planned_iterations"] == 2


def test_a_pinging_stream_survives_a_pause_and_nothing_is_sent_unacknowledged(
    service, client, run_id
):
    patient = {"grpc.keepalive_timeout_ms": 60_000, "grpc.http2.ping_timeout_ms": 60_000}
    options = dict(client_options(timeout_seconds=1)) | patient  # the fastest pings there are
    requests = queue.SimpleQueue()
    requests.put(opening(make_spec(), member(run_id), window=2))
    with grpc.insecure_channel(service.address, list(options.items())) as channel:
        call = SchedulerStub(channel).StreamPlans(iter(requests.get, None))
        assert [next(call).iteration for _ in range(2)] == [0, 1]
        stats_when(client, run_id, queue_depth=8)
        time.sleep(5)  # gRPC's default drops a peer at its third early ping
        assert jobs_of(client)[run_id]["planned_iterations"] == 8
        requests.put(pb.StreamPlansRequest(acknowledged=1))
        requests.put(None)
        assert [each.iteration for each in call] == [2]


def test_a_proxy_in_the_environment_is_not_used(service):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"http_proxy": url, "https_proxy": url, "grpc_proxy": url}
        result = dyncp("stats", "--scheduler-addr", service.address, env=env)
        assert result.returncode == 0, result.stderr
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_a_rank_may_fork_workers_whose_own_calls_raise_at_once(service, run_id):
    program = f"""
import os, time, grpc
from scheduler_service.client import SchedulerClient
from scheduler_service.errors import ServiceError
from scheduler_service.job import Progress
from tests.service.support import make_spec, member
client = SchedulerClient({service.address!r})
job = client.open_job(make_spec(), member({run_id!r}))
plans = job.plans(0)
for iteration in range(40):
    job.report(Progress(next(plans).iteration, 1, 0))
    if not (child := os.fork()):
        time.sleep(0.01)
        for call in [plans.__next__, client.stats, SchedulerClient({service.address!r}).stats]:
            try:
                call()
                os._exit(1)
            except ServiceError as error:
                assert "forked" in str(error) and "spawn" in str(error), error
        client.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    command = [sys.executable, "-W", "ignore", "-c", program]
    env["GRPC_VERBOSITY"] = "INFO"  # at which gRPC's fork handlers show themselves
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "fork()" not in result.stderr


def test_the_client_imports_neither_the_server_nor_its_packages():
    program = "import sys, scheduler_service.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = {"torch", "numba", "scheduler_service.server"}
    unwanted |= {"grpc_health.v1", "grpc_reflection.v1alpha"}  # grpc imports their empty parents
    assert "grpc" in loaded
    assert not unwanted & set(loaded)
