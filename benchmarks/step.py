"""Real training steps of the built-in model: dynamic CP against every fixed size that fits.

`wall` runs under torchrun, with plans from a real service, and also times --performance-mode.
`recompute` does the same for the three recompute policies. With --calibrate, the predictions of
both come from a profile of this machine.
`replay` needs one process and one device. It times one rank's share of each microbatch of a
larger cluster's plans, with no transfers, and lays those times along the plan's timeline.

Flags that are not listed here go to the trainer. The data is the demo's unless --data names other.

    torchrun --nproc-per-node 2 benchmarks/step.py wall
    torchrun --nproc-per-node 2 benchmarks/step.py recompute --num-layers 8
    python benchmarks/step.py replay --ranks 8 --max-seqlen-per-dp-cp-rank 2048
"""

from __future__ import annotations

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from scheduler_service.data import DataSource, open_dataset
from scheduler_service.schedule import Schedule
from trainer.app.assembly import Run, assemble
from trainer.app.flags import parse_args
from trainer.app.launch import join_world
from trainer.attention.transport import Link, Transfer
from trainer.demo.corpus import write_corpus
from trainer.groups import CpGroup
from trainer.loader.packing import Packer
from trainer.loader.rows import RowReader

DEFAULTS = (
    "--hidden-size 128 --global-batch-size 16 --seq-length 8192 --overlong truncate "
    "--max-seqlen-per-dp-cp-rank 8192"
)


def _loop_back(link: Link, pair):
    """A transfer in which a rank receives its own tensors."""
    room = link.borrow(pair, pair[0].dtype)
    link._in_flight.append(Transfer(pair, tuple(map(torch.Tensor.copy_, room, pair)), []))
    return link._in_flight[-1]


def config_of(flags: list[str]):
    return parse_args([*flags, "--data-path", "unread"])


def fixed(size: int) -> list[str]:
    return ["--sequence-packing-scheduler", "dp_balanced", "--context-parallel-size", str(size)]


def fitting_sizes(args: argparse.Namespace, ranks: int) -> list[int]:
    sizes = (size for size in range(1, ranks + 1) if ranks % size == 0)
    return [
        size for size in sizes if size * args.job.max_tokens_per_rank >= args.job.batch.seq_length
    ]


def synchronize(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@contextmanager
def service(data: Path) -> Iterator[str]:
    """Rank 0 starts it, and every rank learns its address."""
    address = [""]
    with ExitStack() as stack:
        if dist.get_rank() == 0:
            command = [sys.executable, "-m", "scheduler_service.cli", "serve", str(data)]
            process = stack.enter_context(
                subprocess.Popen([*command, "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE)
            )
            stack.callback(process.terminate)
            address[0] = re.search(r"listening on (\S+)", process.stdout.readline().decode())[1]
        dist.broadcast_object_list(address)
        yield address[0]


def settings_of(mode: str, flags: list[str]) -> dict[str, list[str]]:
    """Each setting's own flags. The first is the one that the others are divided by."""
    if mode == "recompute":
        return {
            name: ["--recompute-policy", name] for name in ("planned", "keep-attention", "full")
        }
    sizes = fitting_sizes(config_of(flags), dist.get_world_size())
    settings = {"dynamic": [], "dynamic, --performance-mode": ["--performance-mode"]}
    return settings | {f"fixed {size}": fixed(size) for size in sizes}


def wall(
    data: Path, flags: list[str], device: torch.device, settings: dict[str, list[str]]
) -> None:
    """All settings train on the same batches, and take turns at every iteration."""
    args, first = config_of(flags), next(iter(settings))
    seconds = {name: [] for name in settings}
    predicted = {name: [] for name in settings}
    waits = {name: [] for name in settings}
    with service(data) as address, ExitStack() as stack:
        runs = {
            name: stack.enter_context(
                assemble(parse_args([*flags, *own, "--scheduler-addr", address]), device)
            )
            for name, own in settings.items()
        }
        for run in runs.values() if args.loader.calibrate else ():
            run.loader.profile(run.engine.forward_backward)
            run.engine.gradients.zero()
        steps = {name: iter(run.loader) for name, run in runs.items()}
        for _ in range(args.loader.train_iters):
            for name, run in runs.items():
                dist.barrier()
                start = synchronize(device)
                step = next(steps[name])
                run.engine.forward_backward(step)
                run.optimizer.step(step.iteration)
                step.finish()
                own = torch.tensor([synchronize(device) - start, step.wait_seconds], device=device)
                dist.all_reduce(own, dist.ReduceOp.MAX)
                seconds[name].append(own[0].item())
                waits[name].append(own[1].item())
                predicted[name].append(step.summary.predicted_seconds)
    if dist.get_rank() == 0:
        print(
            f"wall clock on {dist.get_world_size()} ranks ({device.type}), without the first step"
        )
        report({name: values[1:] for name, values in seconds.items()})
        print("predicted")
        report({name: values[1:] for name, values in predicted.items()})
        waited = sum(waits[first][1:]) / sum(seconds[first][1:])
        print(f"waiting for plans and rows: {waited:.3%} of step time")


def replay(data: Path, flags: list[str], device: torch.device, ranks: int) -> None:
    dataset = open_dataset(DataSource(str(data)))
    args = config_of(flags)
    settings = {"dynamic": []} | {f"fixed {n}": fixed(n) for n in fitting_sizes(args, ranks)}
    seconds = {name: [] for name in settings}
    alone = [
        *flags,
        "--data-path",
        str(data),
        "--max-seqlen-per-dp-cp-rank",
        str(args.job.batch.seq_length),
        "--attention-backend=torch",  # only our ring can run without its other members
    ]
    with (
        assemble(parse_args(alone), device) as run,
        mock.patch.object(Link, "pass_on", _loop_back),
    ):
        # A cost model with free transfers, since the replay has none.
        cost = replace(run.loader.spec.cost, hop_per_token_in_node=0, hop_per_token_across_nodes=0)
        schedules = {
            name: Schedule([dataset], config_of(flags + own).job.spec(ranks=ranks, cost=cost))
            for name, own in settings.items()
        }
        reader = RowReader([dataset], None)
        for iteration in range(args.loader.train_iters):
            for name, schedule in schedules.items():
                seconds[name].append(replay_iteration(run, schedule, reader, iteration))
    print(f"replay of {ranks} ranks on one {device.type}: compute alone, without the first step")
    report({name: values[1:] for name, values in seconds.items()})


def replay_iteration(run: Run, schedule: Schedule, reader: RowReader, iteration: int) -> float:
    """A microbatch starts when all of its group is free. Its members do equal work."""
    device, planned = run.loader.device, schedule.plan(iteration)
    packer = Packer(schedule.spec.topology, device, run.loader.runtime.backend)
    clocks = [0.0] * schedule.spec.topology.ranks
    for mb in planned.plan.microbatches:
        members = range(mb.first_rank, mb.first_rank + mb.cp_size)
        rows = reader.read(planned.samples.take(list(mb.samples)))
        microbatch = packer.pack(rows, CpGroup(tuple(members), mb.cp_size // 2, None))
        start = synchronize(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            _, sums = run.engine.model(microbatch)
        sums["loss"].backward()
        end = max(clocks[rank] for rank in members) + synchronize(device) - start
        clocks[members.start : members.stop] = [end] * mb.cp_size
    return max(clocks)


def report(seconds: dict[str, list[float]]) -> None:
    first = next(iter(seconds))
    print(f"{'':30}{'mean step':>12}{f'÷ {first}':>12}   per step")
    for name, values in seconds.items():
        ratios = [a / b for a, b in zip(values, seconds[first], strict=True)]
        ratio = sum(values) / sum(seconds[first])
        print(
            f"{name:30}{statistics.mean(values) * 1e3:9.0f} ms"
            f"{ratio:12.3f}   {min(ratios):.2f} to {max(ratios):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("mode", choices=["wall", "recompute", "replay"])
    parser.add_argument("--ranks", type=int, default=8, help="the cluster that `replay` plans for")
    parser.add_argument("--data", type=Path, help="a tokenized dataset")
    parser.add_argument("--steps", type=int, default=12, help="timed steps")
    options, rest = parser.parse_known_args()
    flags = [*DEFAULTS.split(), "--train-iters", str(options.steps + 1), *rest]
    torch.set_num_threads(1)
    device = join_world(config_of(flags).device, timedelta(minutes=10))
    with tempfile.TemporaryDirectory() as folder:
        data = options.data or Path(folder) / "stdlib.arrow"
        if options.data is None and dist.get_rank() == 0:
            write_corpus(data)
        if options.mode == "replay":
            replay(data, flags, device, options.ranks)
        else:
            wall(data, flags, device, settings_of(options.mode, flags))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
