"""Trains through faults of the service and of the job.

The service is killed, frozen or cut off, or loses the worker that is planning. The job is
pre-empted, meets a second job on its --save folder, or gets a gradient that is not finite.

Two replicas, under TLS and a token, and a job of two ranks run on three hosts, which are network
namespaces; so this needs root, iproute2 and nftables. Each fault hits the replica that rank 0 is
using. It passes if every iteration is trained once, with the loss of an undisturbed run, bit for
bit, and nothing prints a traceback. The seed fixes the faults, but not their exact timing.

Two things keep it cheap. Replicas and ranks are the real programs, but forked from this process,
which has done their imports. And ranks ask for a plan only when the soak allows it, so that each
fault costs a few iterations, of which at least one must cross the network after the fault began.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch._dynamo
import trustme

import scheduler_service.cli.serve
import trainer.__main__
import trainer.app.loop
from scheduler_service.client.remote_job import RemoteJob
from scheduler_service.planning import warm_up
from scheduler_service.server.tasks import Tasks
from tests.hosts import Host, Network, why_no_network
from trainer.app.optimizer import Optimizer

RANKS = 2
PORT = 50051
TIMEOUT_SECONDS = 24  # --scheduler-timeout, under which pings expose a silent replica within 6 s
ITERATIONS_PER_FAULT = 3
ITERATIONS_PER_LAUNCH = 10  # at most
ITERATIONS_PER_WORKER = 10  # at most, until a replica has to plan again
LASTING = 0.08  # of freezes and partitions, the share that last until the job has left the replica
MODEL = "--num-layers 1 --hidden-size 32 --ffn-hidden-size 24 --vocab-size 64 --device cpu"
JOB = "--global-batch-size 3 --max-seqlen-per-dp-cp-rank 32"

fork = multiprocessing.get_context("fork")
allowed = fork.RawValue("q", 0)  # ranks may ask for the plans below this iteration
serving = fork.RawValue("i", 0)  # the replica that gave rank 0 its latest plan
doomed = fork.RawValue("b", 0)  # whether the next worker that plans is to be killed
poisoned = fork.RawValue("q", -1)  # the iteration whose gradient is to be NaN
ports = itertools.count(20000)  # one for each launch


def start(host: Host, log: Path, program: Callable[[], Any], **env: object) -> Any:
    def run() -> None:
        host.enter()
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        os.environ.update({name: str(value) for name, value in env.items()})
        sys.exit(program())

    process = fork.Process(target=run)
    process.start()
    return process


def paced_plans(job: RemoteJob, start: int, stop: int | None, plans: Any = RemoteJob.plans) -> Any:
    stream = plans(job, start, stop)
    try:
        for iteration in itertools.count(start):
            while iteration >= allowed.value and not job.closed:
                time.sleep(0.01)
            if (plan := next(stream, None)) is None:
                return
            if os.environ["RANK"] == "0" and not job.closed:
                connection = job._connection
                serving.value = connection.target.addresses.index(connection.channel().address)
            yield plan
    finally:
        stream.close()


def mortal(plan: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plan)
    def call(*arguments: Any) -> Any:
        if doomed.value:
            doomed.value = 0
            os.kill(os.getpid(), signal.SIGKILL)
        return plan(*arguments)

    return call


def poisoned_step(
    optimizer: Optimizer, iteration: int, *others: Any, step: Any = Optimizer.step
) -> Any:
    if iteration == poisoned.value:
        optimizer._gradients.scale(math.nan)
    return step(optimizer, iteration, *others)


class Job:
    """Launches of the trainer, each with a metrics file of its own, so that a repeat would show."""

    def __init__(self, host: Host, folder: Path, name: str, flags: str) -> None:
        self._host, self._folder, self._name, self._flags = host, folder, name, flags
        self.ranks: list[Any] = []
        self.records: list[dict[str, Any]] = []
        self.launches = 0

    def launch(self) -> None:
        self.launches += 1
        self._metrics, self._read = self._folder / f"{self._name}-{self.launches}.jsonl", 0

        def train() -> None:
            RemoteJob.plans, Optimizer.step = paced_plans, poisoned_step
            sys.argv = ["dyncp.train", *self._flags.split(), "--metrics-file", str(self._metrics)]
            trainer.__main__.main()

        env = {"WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": next(ports)}
        log = self._folder / f"{self._name}.log"
        self._logged = log.stat().st_size if log.exists() else 0
        self.ranks = [
            start(self._host, log, train, RANK=rank, LOCAL_RANK=rank, **env)
            for rank in range(RANKS)
        ]

    @property
    def trained(self) -> int:
        if self._metrics.exists():
            with self._metrics.open("rb") as file:
                file.seek(self._read)
                for line in file:
                    if line.endswith(b"\n"):
                        self._read += len(line)
                        self.records.append(json.loads(line))
        return self.records[-1]["iteration"] + 1 if self.records else 0

    def catch_up(self, seconds: float | None = None) -> None:
        """Waits until all that is allowed has been trained, or for `seconds` at most."""
        deadline = time.monotonic() + (seconds or 300)
        while self.trained < allowed.value:
            if time.monotonic() > deadline and seconds:
                return
            if time.monotonic() > deadline or not all(rank.is_alive() for rank in self.ranks):
                self._fail("stopped")
            time.sleep(0.01)

    def join(self, error: str | None = None) -> int:
        """With an `error`, every rank must fail, and this launch's log must hold that text."""
        for rank in self.ranks:
            rank.join(3600)
        codes = [rank.exitcode for rank in self.ranks]
        if error is None and codes != [0] * RANKS:
            self._fail("did not exit cleanly")
        said = (self._folder / f"{self._name}.log").read_bytes()[self._logged :].decode()
        if error is not None and not (all(codes) and error in said):
            self._fail(f"did not fail with {error!r}")
        return self.trained

    def _fail(self, how: str) -> None:
        tail = (self._folder / f"{self._name}.log").read_text()[-3000:]
        raise SystemExit(f"the {self._name} job {how} after {self.trained} iterations:\n{tail}")


class Replica:
    def __init__(self, host: Host, folder: Path, client: Host) -> None:
        self.address = f"{host.address}:{PORT}"
        self._host, self._folder, self._client = host, folder, client
        self._start()

    def _start(self) -> None:
        folder = self._folder
        words = f"serve {folder}/data.arrow --listen {self.address} --lookahead 1"
        words += f" --tls-cert {folder}/cert.pem --tls-key {folder}/key.pem"
        log = folder / f"{self._host.address}.log"

        def serve() -> int:
            Tasks.plan = mortal(Tasks.plan)
            return scheduler_service.cli.main(words.split())

        self._process = start(self._host, log, serve)

    def suffer(self, fault: str) -> Iterator[None]:
        """Yields once, while the fault lasts."""
        if not self._process.is_alive():
            raise SystemExit(f"the replica at {self.address} ended by itself")
        if fault == "kill":
            self._process.kill()
            self._process.join()
            yield
            self._start()
        elif fault == "freeze":
            os.kill(self._process.pid, signal.SIGSTOP)
            yield
            os.kill(self._process.pid, signal.SIGCONT)
        else:
            self._host.drop_packets_from(self._client)
            self._client.drop_packets_from(self._host)
            yield
            self._host.heal()
            self._client.heal()


def write_inputs(folder: Path, hosts: list[Host], seed: int) -> None:
    generator = np.random.default_rng(seed)
    lengths = generator.integers(2, 60, 997)
    table = pa.table({"input_ids": [generator.integers(0, 64, n).tolist() for n in lengths]})
    with pa.ipc.new_file(folder / "data.arrow", table.schema) as writer:
        writer.write_table(table)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert(*(host.address for host in hosts))
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")


def soak(args: argparse.Namespace, network: Network, folder: Path) -> dict[str, Any]:
    chance = random.Random(args.seed)
    events = [chance.choice(["kill", "freeze", "partition"]) for _ in range(args.faults)]
    events += [chance.choice(["SIGTERM", "SIGUSR1"]) for _ in range(args.preemptions)]
    events += ["worker", "requeue", "NaN"] * args.others
    chance.shuffle(events)
    total = ITERATIONS_PER_FAULT * (args.faults + args.others + 1)
    total += ITERATIONS_PER_LAUNCH * (args.preemptions + args.others)
    total += ITERATIONS_PER_WORKER * args.others

    client, *hosts = (network.add(name) for name in ("job", "first", "second"))
    write_inputs(folder, hosts, args.seed)
    flags = f"{MODEL} {JOB} --train-iters {total}"
    undisturbed = Job(client, folder, "undisturbed", f"{flags} --data-path {folder}/data.arrow")
    undisturbed.launch()
    undisturbed.join()

    replicas = [Replica(host, folder, client) for host in hosts]
    flags += f" --scheduler-addr {','.join(replica.address for replica in replicas)}"
    flags += f" --scheduler-tls-ca {folder}/ca.pem --scheduler-timeout {TIMEOUT_SECONDS}"
    flags += f" --save {folder}/saved --load {folder}/saved --keep-checkpoints 2"
    job, requeued = Job(client, folder, "soaked", flags), Job(client, folder, "requeued", flags)
    job.launch()
    allowed.value = 1
    job.catch_up()
    started, failovers = time.monotonic(), 0
    delays: dict[str, list[float]] = {}
    for number, event in enumerate(events, 1):
        victim, launches = serving.value, job.launches
        allowed.value += 1
        time.sleep(chance.uniform(0, 0.02))  # so that it lands anywhere in a step
        began = time.monotonic()
        if event.startswith("SIG"):
            os.kill(chance.choice(job.ranks).pid, signal.Signals[event])
            allowed.value = total
            allowed.value = job.join() + 1
            job.launch()
            kind = "pre-emption"
        elif event == "NaN":
            poisoned.value = allowed.value
            allowed.value = total
            allowed.value = job.join("the gradient's norm is nan") + 1
            poisoned.value = -1
            job.launch()
            kind = "gradient that is not finite"
        elif event == "requeue":
            requeued.launch()
            allowed.value += ITERATIONS_PER_FAULT - 1
            requeued.join(f"is in use by another job, process {job.ranks[0].pid}")
            kind = "overlapping requeue"
        elif event == "worker":
            doomed.value, last = 1, allowed.value + ITERATIONS_PER_WORKER - 1
            while doomed.value:
                if allowed.value == last:
                    raise SystemExit("no worker planned, so none could be killed")
                allowed.value += 1
                job.catch_up()
            kind = "killed worker"
        else:
            lasting = event == "kill" or chance.random() < LASTING
            seconds = None if lasting else chance.uniform(0.02, 0.2)
            for _ in replicas[victim].suffer(event):
                allowed.value += ITERATIONS_PER_FAULT - 1
                job.catch_up(seconds)
            kind = event if event == "kill" else f"{'lasting' if lasting else 'brief'} {event}"
        job.catch_up()
        failovers += job.launches == launches and serving.value != victim
        delays.setdefault(kind, []).append(time.monotonic() - began)
        if number % 50 == 0:
            print(f"{number} of {len(events)} faults done", file=sys.stderr, flush=True)
    allowed.value = total
    job.join()

    ours, expected = ([record["loss"] for record in each.records] for each in (job, undisturbed))
    trained = [record["iteration"] for record in job.records + requeued.records]
    is_once = trained == list(range(total))
    tracebacks = sum(log.read_text().count("Traceback") for log in folder.glob("*.log"))
    return {
        "faults": dict(Counter(events)),
        "failovers": failovers,
        "iterations": total,
        "each_trained_once": is_once,
        "equal_losses": sum(a == b for a, b in zip(ours, expected, strict=False)),
        "tracebacks": tracebacks,
        "until_training_goes_on": {
            kind: f"{len(each)} times, median {np.median(each):.2f} s, worst {max(each):.2f} s"
            for kind, each in sorted(delays.items())
        },
        "seconds": round(time.monotonic() - started),
        "passed": is_once and ours == expected and not tracebacks,
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--faults", type=int, default=1000, help="(default %(default)s)")
    parser.add_argument("--preemptions", type=int, default=50, help="(default %(default)s)")
    parser.add_argument(
        "--others",
        type=int,
        default=20,
        help="killed workers, second jobs and NaN gradients, of each (default %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="(default %(default)s)")
    parser.add_argument("--keep", action="store_true", help="keep the folder with the logs")
    args = parser.parse_args()
    if reason := why_no_network():
        parser.error(reason)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the hosts are removed
    torch.set_num_threads(1)
    warm_up()
    with tempfile.TemporaryDirectory(prefix="dyncp-soak-") as scratch, Network() as network:
        folder = Path(tempfile.mkdtemp(prefix="dyncp-soak-") if args.keep else scratch)
        print(f"logs are in {folder}", file=sys.stderr, flush=True)
        os.environ |= {"DYNCP_TOKEN": os.urandom(16).hex(), "DYNCP_CACHE_DIR": f"{folder}/cache"}
        result = soak(args, network, folder)
    print(json.dumps(result, indent=2))
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
