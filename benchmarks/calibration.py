"""Predicted against measured step time in a real calibrated run, with a real service.

Flags that are not listed here go to the trainer. The plot needs matplotlib.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from trainer.demo.corpus import write_corpus

JOB = (
    "--hidden-size 128 --global-batch-size 12 --seq-length 4096 --overlong truncate "
    "--max-seqlen-per-dp-cp-rank 2048 --log-interval 1000"
)
LAUNCHER = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
WARM_UP = 3


def train(ranks: int, address: str, metrics: Path, flags: list[str]) -> list[tuple[float, float]]:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += [*LAUNCHER.split(), "-m", "trainer", *JOB.split(), *flags]
    command += ["--scheduler-addr", address, "--metrics-file", str(metrics)]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    records = [json.loads(line) for line in metrics.read_text().splitlines()[WARM_UP:]]
    return [(record["step_seconds"], record["predicted_seconds"]) for record in records]


def plot(runs: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.6, 4.4), layout="tight")
    axes = figure.subplots()
    top = 1.05 * max(max(pair) for pairs in runs.values() for pair in pairs)
    axes.fill_between([0, top], [0, 0.9 * top], [0, 1.1 * top], color="0.9", label="within 10%")
    for (name, pairs), marker in zip(runs.items(), "xo", strict=True):
        axes.scatter(*zip(*pairs, strict=True), s=18, marker=marker, label=name)
    axes.set(xlim=(0, top), ylim=(0, top), xlabel="measured step (s)", ylabel="predicted step (s)")
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--data", type=Path, help="a tokenized dataset (default: the demo's)")
    parser.add_argument("--plot", type=Path, help="write a picture here")
    options, flags = parser.parse_known_args()
    flags += ["--train-iters", str(options.steps + WARM_UP)]
    with tempfile.TemporaryDirectory() as folder:
        data, metrics = options.data or Path(folder, "stdlib.arrow"), Path(folder, "metrics.jsonl")
        if options.data is None:
            write_corpus(data)
        serve = [sys.executable, "-m", "scheduler_service.cli", "serve", str(data)]
        with subprocess.Popen([*serve, "--listen=127.0.0.1:0"], stdout=subprocess.PIPE) as service:
            try:
                address = re.search(r"listening on (\S+)", service.stdout.readline().decode())[1]
                runs = {
                    name: train(options.ranks, address, metrics, flags + own)
                    for name, own in (("preset constants", []), ("--calibrate", ["--calibrate"]))
                }
            finally:
                service.terminate()
    for name, pairs in runs.items():
        errors = sorted(abs(predicted / measured - 1) for measured, predicted in pairs)
        print(
            f"{name:18} median error {median(errors):.1%}, "
            f"90th percentile {errors[len(errors) * 9 // 10]:.1%}, "
            f"median bias {median(p / m - 1 for m, p in pairs):+.1%}, "
            f"mean step {sum(measured for measured, _ in pairs) / len(pairs):.3f} s"
        )
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
