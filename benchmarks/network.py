"""Real training across hosts whose links are limited: both rings, dynamic and fixed CP.

Every rank gets a network namespace, whose link to the other nodes is limited with `tc`. Each node
has one torchrun agent, and `dyncp serve` runs on a host of its own, with a token. At each rate the
trainer profiles the model and links, and then all settings take turns on the same batches.
It needs root, iproute2 and nftables. Flags that are not listed here go to the trainer.

    python -m benchmarks.network --nodes 2 --ranks-per-node 2 --mbits 100 300 1000
"""

from __future__ import annotations

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.hosts import INTERFACE, Host, Network, why_no_network

DEFAULTS = (
    "--hidden-size 128 --global-batch-size 32 --seq-length 4096 --overlong truncate --device cpu"
)
UNLIMITED = "htb rate 40gbit burst 4m cburst 4m quantum 65536"


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--ranks-per-node", type=int, default=2)
    parser.add_argument("--mbits", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each setting")
    parser.add_argument("--data", type=Path, help="a tokenized dataset (default: the demo's)")
    parser.add_argument("--json", type=Path, help="also write every step's time here")
    return parser.parse_known_args()


def shape_link(host: Host, others: list[Host]) -> None:
    """Class 1:2 carries what leaves the node, and its rank sets the rate. The rest is free."""
    device = f"dev {INTERFACE}"
    commands = [f"qdisc add {device} root handle 1: htb default 1"]
    commands += [f"class add {device} parent 1: classid 1:{n} {UNLIMITED}" for n in (1, 2)]
    commands += [
        f"filter add {device} parent 1: protocol ip u32 match ip dst {other.address} flowid 1:2"
        for other in others
    ]
    host.run("tc", "-batch", "-", stdin="\n".join(commands) + "\n")


def set_rate(mbits: int) -> None:
    limit = f"htb rate {mbits}mbit burst 64k cburst 64k quantum 65536"
    subprocess.run(
        f"tc class change dev {INTERFACE} parent 1: classid 1:2 {limit}".split(), check=True
    )


def launch(options: argparse.Namespace) -> int:
    from trainer.demo.corpus import write_corpus

    if reason := why_no_network():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder, Network() as network:
        data = options.data or Path(folder) / "stdlib.arrow"
        if options.data is None:
            write_corpus(data)
        nodes = [
            [network.add(f"n{node}r{rank}") for rank in range(options.ranks_per_node)]
            for node in range(options.nodes)
        ]
        for node in nodes:
            for host in node:
                shape_link(host, [each for other in nodes if other is not node for each in other])
        environment = os.environ | {
            "DYNCP_TOKEN": secrets.token_hex(16),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "OMP_NUM_THREADS": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # the hosts have no names
        }
        scheduler = network.add("scheduler")
        service = scheduler.start(
            *(sys.executable, "-m", "scheduler_service.cli", "serve", data.resolve()),
            *("--listen", f"{scheduler.address}:0"),
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        address = re.search(r"listening on (\S+:\d+)", service.stdout.readline())[1]
        # An agent starts each of its ranks in that rank's namespace.
        enter = 'exec ip netns exec "$0$LOCAL_RANK" "$@"'
        agents = [
            node[0].start(
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes", len(nodes)),
                *("--node-rank", number, "--master-addr", nodes[0][0].address),
                *("--nproc-per-node", len(node), "--no-python"),
                *("sh", "-c", enter, node[0].namespace.removesuffix("0")),
                *(sys.executable, "-m", "benchmarks.network", *sys.argv[1:]),
                *("--scheduler-addr", address),
                env=environment,
            )
            for number, node in enumerate(nodes)
        ]
        return max(abs(agent.wait(3600)) for agent in agents)


def measure(options: argparse.Namespace, flags: list[str]) -> None:
    """On a rank."""
    import torch
    import torch.distributed as dist

    from trainer.app.assembly import assemble
    from trainer.app.flags import parse_args
    from trainer.app.launch import join_world

    ranks = options.nodes * options.ranks_per_node
    flags = [*DEFAULTS.split(), f"--max-seqlen-per-dp-cp-rank={4096 // ranks}", *flags]
    config = parse_args(flags)
    device = join_world(config.device, config.collective_timeout)
    settings = {}
    for ring in ("two_level", "flat") if options.ranks_per_node > 1 else ("flat",):
        settings["dynamic", ring] = []
        for size in range(1, ranks + 1):
            holds = size * config.job.max_tokens_per_rank >= config.job.batch.seq_length
            if ranks % size == 0 and holds:
                fixed = f"--sequence-packing-scheduler dp_balanced --context-parallel-size {size}"
                settings[f"fixed {size}", ring] = fixed.split()

    results = []
    with ExitStack() as stack:
        runs = {
            (name, ring): stack.enter_context(
                assemble(parse_args([*flags, *own, "--ring", ring, "--epochs=100"]), device)
            )
            for (name, ring), own in settings.items()
        }
        first = next(iter(runs.values()))
        prior = first.loader.spec.cost
        for mbits in options.mbits:
            set_rate(mbits)
            first.loader.iteration = 0
            first.loader.adopt(prior)
            cost = first.loader.profile(first.engine.forward_backward).cost
            for run in runs.values():
                run.loader.iteration = 0
                run.loader.adopt(cost)
            steps = {setting: iter(run.loader) for setting, run in runs.items()}
            times = {setting: {"measured": [], "predicted": []} for setting in runs}
            for iteration in range(options.steps + 1):
                for setting, run in runs.items():
                    dist.barrier()
                    start = time.perf_counter()
                    step = next(steps[setting])
                    run.engine.forward_backward(step)
                    run.optimizer.step(step.iteration)
                    seconds = torch.tensor(time.perf_counter() - start)
                    dist.all_reduce(seconds, dist.ReduceOp.MAX)
                    if iteration:  # the first warms up
                        times[setting]["measured"].append(seconds.item())
                        times[setting]["predicted"].append(step.summary.predicted_seconds)
            for each in steps.values():
                each.close()
            results += [
                {"mbits": mbits, "cp": name, "ring": ring, **times[name, ring]}
                for name, ring in runs
            ]
            if dist.get_rank() == 0:
                report(mbits, times)
    if options.json and dist.get_rank() == 0:
        options.json.write_text(json.dumps(results))
    dist.destroy_process_group()


def report(mbits: int, times: dict[tuple[str, str], dict[str, list[float]]]) -> None:
    def total(setting: tuple[str, str], kind: str = "measured") -> float:
        return sum(times[setting][kind])

    def compare(what: str, slow: tuple[str, str], fast: tuple[str, str]) -> None:
        measured, predicted = (total(slow, k) / total(fast, k) for k in ("measured", "predicted"))
        steps = [a / b for a, b in zip(*(times[s]["measured"] for s in (slow, fast)), strict=True)]
        print(
            f"  {what}: {measured:.2f}× (steps {min(steps):.2f} to {max(steps):.2f}), "
            f"predicted {predicted:.2f}×"
        )

    print(f"{mbits} Mbit/s from each rank to the other nodes")
    for (name, ring), each in times.items():
        mean, predicted = (total((name, ring), k) / len(each[k]) for k in each)
        print(f"  {name:9}{ring:10}{mean:7.2f} s a step, predicted {predicted:.2f} s")
    for name, ring in times:
        if ring == "two_level":
            compare(f"two-level over flat, {name}", (name, "flat"), (name, ring))
    for name, ring in times:
        if name == "dynamic":
            best = min((s for s in times if s[1] == ring and s[0] != name), key=total)
            compare(f"dynamic over {best[0]}, {ring}", best, (name, ring))
    sys.stdout.flush()


if __name__ == "__main__":
    options, flags = parse()
    sys.exit(measure(options, flags) if "RANK" in os.environ else launch(options))
