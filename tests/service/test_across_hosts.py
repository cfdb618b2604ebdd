"""Two replicas under TLS and a rank, each on a host of its own, while the network fails."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import trustme

from scheduler_service.client import SchedulerClient
from scheduler_service.errors import ServiceError
from tests.hosts import Network, why_no_network
from tests.service.support import eventually, in_process, jobs_of, make_spec, member, slices, take
from tests.service_process import ServiceProcess

SPEC = make_spec()
TOKEN = "open-sesame"
# The real options, with a fifth of the half minute that a replica waits for a silent host.
SHORTER_KEEPALIVE = """
from scheduler_service.wire import transport
usual = transport._keepalive
transport._keepalive = lambda interval_ms, timeout_ms: usual(interval_ms // 5, timeout_ms // 5)
"""
_held = {}  # in the rank's process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(rows, tmp_path_factory):
    if reason := why_no_network():
        pytest.skip(reason)
    keys, authority = tmp_path_factory.mktemp("keys"), trustme.CA()
    with Network() as network:
        rank, first, second = map(network.add, ("rank", "first", "second"))
        issued = authority.issue_cert(first.address, second.address)
        authority.cert_pem.write_to_path(keys / "ca.pem")
        issued.private_key_and_cert_chain_pem.write_to_path(keys / "both.pem")
        flags = rows, "--tls-cert", keys / "both.pem", "--tls-key", keys / "both.pem"
        env = {"DYNCP_TOKEN": TOKEN}
        spawn = multiprocessing.get_context("spawn")
        with (
            ServiceProcess(*flags, env=env, host=first, prelude=SHORTER_KEEPALIVE) as preferred,
            ServiceProcess(*flags, env=env, host=second) as spare,
            ProcessPoolExecutor(1, spawn, rank.enter) as process,
        ):
            yield SimpleNamespace(
                hosts=(rank, first, second),
                addresses=f"{preferred.address},{spare.address}",
                ca=keys / "ca.pem",
                on_rank=lambda *call: process.submit(*call).result(),
            )
        assert "Traceback" not in preferred.output + spare.output


@pytest.fixture
def hosts(cluster):
    yield cluster.hosts
    for host in cluster.hosts:
        host.heal()
    cluster.on_rank(leave)


def join(addresses, ca, run_id, timeout_seconds):
    client = SchedulerClient(addresses, timeout_seconds=timeout_seconds, token=TOKEN, tls_ca=ca)
    _held.update(client=client, plans=client.open_job(SPEC, member(run_id)).plans(0))


def advance(count):
    return take(_held["plans"], count)


def leave():
    _held["client"].close()


def job_stats(run_id, replica):
    return jobs_of(_held["client"], replica).get(run_id)


FAULTS = {
    "a partition": lambda rank, host: (rank.drop_packets_from(host), host.drop_packets_from(rank)),
    "lost requests": lambda rank, host: host.drop_packets_from(rank),
    "lost answers": lambda rank, host: rank.drop_packets_from(host),
    "a vanished host": lambda rank, host: host.unplug(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rank_moves_to_the_other_replica_with_the_same_plans(cluster, hosts, rows, fault):
    rank, first, _ = hosts
    cluster.on_rank(join, cluster.addresses, cluster.ca, fault, 10)
    received = cluster.on_rank(advance, 2)
    assert cluster.on_rank(job_stats, fault, 1) is None
    FAULTS[fault](rank, first)
    received += cluster.on_rank(advance, 10)
    assert received == slices(in_process(SPEC, rows), range(12))
    rank.heal()
    first.heal()
    assert cluster.on_rank(job_stats, fault, 1)["ranks"][0]["state"] == "streaming"


def test_a_rank_cut_off_from_both_stops_with_one_line(cluster, hosts, run_id):
    rank, first, second = hosts
    cluster.on_rank(join, cluster.addresses, cluster.ca, run_id, 3)
    cluster.on_rank(advance, 1)
    rank.drop_packets_from(first)
    second.unplug()
    both = cluster.addresses.replace(",", ", ")
    cause = f"at {both}: the host cannot be reached; check that it is up, the network and any"
    with pytest.raises(ServiceError, match=f"^no answer within 3 s .* {cause} firewall$"):
        cluster.on_rank(advance, 10)

    command = sys.executable, "-m", "scheduler_service.cli", "stats", "--scheduler-timeout", 1
    with pytest.raises(RuntimeError, match=f"failed: dyncp stats: error: .*{cause} firewall$"):
        rank.run(*command, "--scheduler-addr", cluster.addresses, "--scheduler-tls-ca", cluster.ca)


def test_a_name_that_does_not_resolve_is_said_to_be_that(cluster, hosts, run_id):
    """Asked on a host with no route out, so that no real name server hears of it."""
    cluster.on_rank(join, cluster.addresses, cluster.ca, run_id, 10)
    with pytest.raises(ServiceError, match=r"does not resolve; correct --scheduler-addr$"):
        cluster.on_rank(join, "absent.invalid:50051", cluster.ca, run_id, 1)


def test_a_replica_notices_a_rank_whose_host_has_vanished(cluster, hosts, run_id):
    rank, _, second = hosts
    cluster.on_rank(join, cluster.addresses, cluster.ca, run_id, 10)
    cluster.on_rank(advance, 1)
    rank.unplug()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, second.enter) as operator:
        operator.submit(join, cluster.addresses, cluster.ca, "operator", 10).result()

        def look():
            time.sleep(1)
            return operator.submit(job_stats, run_id, 0).result()

        stats = eventually(look, lambda job: job["state"] == "abandoned", seconds=120)
    assert "lost rank 0 (node-0)" in stats["reason"]
