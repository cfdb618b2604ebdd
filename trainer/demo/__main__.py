"""Builds a dataset, serves it, trains on four CPU ranks and shows the service's stats."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scheduler_service.errors import DyncpError
from scheduler_service.flags import positive_int

from .corpus import write_corpus

_MODULES = {"dyncp": "scheduler_service.cli", "torchrun": "torch.distributed.run"}
_ON_LOOPBACK = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
_JOB = (
    "--device cpu --global-batch-size 16 --max-seqlen-per-dp-cp-rank 2048 "
    "--seq-length 8192 --overlong split --log-interval 5"
)
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def _running(command: str, *paths: Path, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Show a command and start it. However the block ends, the process has ended too."""
    program, *arguments = [*command.split(), *map(str, paths)]
    print(f"\n$ {program} {shlex.join(arguments)}", flush=True)
    # In a session of its own it misses the terminal's Ctrl-C, and gets one orderly signal.
    with subprocess.Popen(
        [sys.executable, "-m", _MODULES[program], *arguments],
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # torchrun passes this on, and waits for its ranks
            try:
                process.wait(45)
            except subprocess.TimeoutExpired:
                process.kill()


def _finish(command: str, *paths: Path) -> None:
    with _running(command, *paths) as process:
        if process.wait():
            raise DyncpError(f"{command.split()[0]} failed; its message is above")


def _await_service(service: subprocess.Popen[str]) -> str:
    address = None
    for line in service.stdout or ():
        print(line, end="", flush=True)
        if found := re.search(r"listening on (\S+:\d+)", line):
            address = found[1]
        if address and re.search(r"\bready\b", line):
            return address
    raise DyncpError("the service did not start; its message is above")


def _summarize(metrics: Path) -> None:
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    tokens: Counter[int] = Counter()
    for record in records:
        tokens.update({int(size): n for size, n in record["tokens_by_cp_size"].items()})
    mix = (f"{n / tokens.total():.0%} at cp {size}" for size, n in sorted(tokens.items()))
    print(f"\nLoss went from {records[0]['loss']:.2f} to {records[-1]['loss']:.2f}.")
    print(f"Of {tokens.total():,} tokens: {', '.join(mix)}.")


def _demo(folder: Path, iterations: int) -> None:
    data, metrics = folder / "stdlib.arrow", folder / "metrics.jsonl"
    os.environ.update(OMP_NUM_THREADS="1", DYNCP_CACHE_DIR=str(folder / "cache"))
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = interface

    lengths = write_corpus(data)
    print(
        f"{len(lengths):,} functions and classes of Python's standard library, as bytes: "
        f"median {statistics.median(lengths):,.0f}, longest {max(lengths):,}."
    )
    with _running("dyncp serve --listen 127.0.0.1:0", data, stdout=subprocess.PIPE) as service:
        address = _await_service(service)
        _finish(
            f"torchrun --nproc-per-node 4 {_ON_LOOPBACK} -m dyncp.train --scheduler-addr {address} "
            f"{_JOB} --train-iters {iterations} --metrics-file",
            metrics,
        )
        _finish(f"dyncp stats --scheduler-addr {address}")
    _summarize(metrics)


def _interrupt(number: int, frame: object) -> None:
    for each in _SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dyncp.demo", description=__doc__)
    parser.add_argument("--train-iters", type=positive_int, default=20, metavar="N")
    args = parser.parse_args()
    if importlib.util.find_spec("torch") is None:
        sys.exit("the demo needs torch; install dyncp with its `trainer` extra")
    for number in _SIGNALS:
        signal.signal(number, _interrupt)
    try:
        with tempfile.TemporaryDirectory(prefix="dyncp-demo-") as folder:
            _demo(Path(folder), args.train_iters)
    except DyncpError as error:
        sys.exit(f"demo: error: {error}")


if __name__ == "__main__":
    main()
