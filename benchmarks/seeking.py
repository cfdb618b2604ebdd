"""Measures how long a job takes to reach a far iteration, in a run's first and later stages.

The blend is 0.6 web, 0.3 code and 0.1 books, as files of lognormal lengths. Web has --rows rows,
code a tenth of that and books a thousandth. Each figure comes from a fresh process that holds the
lengths already, as a service does. "Again" has the cache that the first time filled. Times are
CPU seconds; the work has one thread.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from data_scale import in_new_process, peak_megabytes

from scheduler_service.data import Batches, BatchSpec, DataSource, open_dataset
from scheduler_service.data.sampling.batches import taken_under
from scheduler_service.data.sampling.stage import DatasetCursor, Stage

WEIGHTS = [0.6, 0.3, 0.1]
SHAPES = {"web": (1, 600), "code": (10, 2000), "books": (1000, 80_000)}  # divisor, median length


def write_lengths(folder: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    for name, (divisor, median) in SHAPES.items():
        lengths = np.exp(random.standard_normal(rows // divisor, np.float32)) * median
        np.save(folder / f"{name}.npy", lengths.astype(np.int32) + 1)
        open_dataset(DataSource(str(folder / f"{name}.npy")), cache_dir=folder / "indexes")


def seek(folder: Path, spec: BatchSpec, stage: Stage | None, iteration: int) -> tuple[float, ...]:
    """Seconds to the first batch, seconds for each that follows, and the peak in megabytes."""
    sources = (DataSource(str(folder / f"{name}.npy")) for name in SHAPES)
    datasets = [open_dataset(source, cache_dir=folder / "indexes") for source in sources]
    assert all(len(dataset.lengths) for dataset in datasets)
    start = time.process_time()
    batches = Batches(datasets, WEIGHTS, spec, stage=stage, cache_dir=folder / "cache")
    batches.batch(iteration)
    reached = time.process_time()
    for later in range(1, 21):
        batches.batch(iteration + later)
    each = (time.process_time() - reached) / 20
    return reached - start, each, peak_megabytes(Path("/proc/self/status").read_text())


def cases(rows: int) -> dict[str, tuple[BatchSpec, Stage | None, int]]:
    """Earlier stages stop near the middle of what they have left, which takes longest to replay."""
    first = BatchSpec(512, seq_length=8192, overlong="split")
    second = replace(first, seq_length=32_768, blend_by="tokens")
    third = replace(second, seq_length=131_072)

    def after(*earlier: BatchSpec) -> Stage:
        cursors = []
        for stream, (divisor, _) in enumerate(SHAPES.values()):
            taken = (taken_under(spec, rows // divisor >> n) for n, spec in enumerate(earlier, 1))
            cursors.append(DatasetCursor(stream, tuple(taken)))
        return Stage(len(earlier) + 1, 0, tuple(cursors))

    long_rows = {"long_rows_above": 8192, "long_rows_weight": 4.0}
    in_tokens = replace(third, global_batch_size=None, global_batch_tokens=1 << 22)
    near = rows // 20 // 512  # within the epoch that the earlier stages began
    return {
        "stage 1, by samples": (first, None, 10**9),
        "stage 1, by tokens": (second, None, 10**9),
        "stage 1, by tokens, long rows weighted": (replace(second, **long_rows), None, 10**9),
        "stage 2, same limit": (replace(first, blend_by="tokens"), after(first), 10**9),
        "stage 2, new limit": (second, after(first), near),
        "stage 3, new limit": (third, after(first, second), near),
        "stage 3, a later epoch": (third, after(first, second), 10**9),
        "stage 3, batches in tokens": (in_tokens, after(first, second), rows // 4000),
        "stage 1, --train-tokens": (replace(second, train_tokens=1000 * rows), None, 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        in_new_process(write_lengths, folder, args.rows)
        print("| job | iteration | first time | peak | again | peak | next batch |")
        print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
        for title, case in cases(args.rows).items():
            shutil.rmtree(folder / "cache", ignore_errors=True)
            cold, warm = (in_new_process(seek, folder, *case) for _ in range(2))
            print(
                f"| {title} | {case[2]:,} | {cold[0]:.2f} s | {cold[2]:,.0f} MB "
                f"| {warm[0]:.2f} s | {warm[2]:,.0f} MB | {1000 * warm[1]:.1f} ms |",
                flush=True,
            )


if __name__ == "__main__":
    main()
