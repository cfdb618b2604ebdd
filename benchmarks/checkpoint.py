"""How long a save holds training up: blocking against `--async-save`, in turns.

A save's cost is the time that a fixed run of steps takes with it, less the time without, so it
includes whatever the thread in the background takes from training. One rank leaves it a free core.
Flags that are not listed here go to the trainer.

    python benchmarks/checkpoint.py --folder /some/disk
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.app.launch import join_world

DEFAULTS = (
    "--hidden-size 768 --num-layers 8 --num-attention-heads 12 --mock-data --seq-length 64 "
    "--global-batch-size 2 --train-iters 100000 --keep-checkpoints 1 --device cpu"
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: temporary)")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--steps", type=int, default=4, help="after each save, enough to outlast it"
    )
    options, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        config = parse_args([*DEFAULTS.split(), "--save", folder, *flags])
        with assemble(config, join_world(config.device, config.collective_timeout)) as run:
            step, turns = next(iter(run.loader)), {"none": [], "blocking": [], "background": []}
            for _ in range(options.turns + 1):
                for kind, times in turns.items():
                    run.loader.iteration += 1  # so that there is something new to save
                    start = time.perf_counter()
                    if kind != "none":
                        run.checkpointer.save(background=kind == "background")
                    call = time.perf_counter() - start
                    for _ in range(options.steps):
                        run.engine.forward_backward(step)
                        run.optimizer.step(step.iteration)
                    run.checkpointer.wait()
                    times.append((call, time.perf_counter() - start))
            size = sum(path.stat().st_size for path in Path(folder).glob("*/*"))
    calls, wholes = (
        {kind: statistics.median(t[n] for t in times[1:]) for kind, times in turns.items()}
        for n in (0, 1)
    )
    print(f"a checkpoint of {size / 1e6:.0f} MB; {options.steps} steps take {wholes['none']:.2f} s")
    for name, seconds in (
        ("stall", calls),
        ("cost", {k: wholes[k] - wholes["none"] for k in wholes}),
    ):
        blocking, background = seconds["blocking"], seconds["background"]
        share = background / blocking
        print(f"{name}: blocking {blocking:.2f} s, background {background:.2f} s, {share:.0%}")


if __name__ == "__main__":
    main()
