"""Measures indexing, start-up and row reading on generated data.

Each figure comes from a fresh process, with the data in the page cache. Files are written under
--folder and removed at the end; `startup` needs about 40 bytes for each row.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from scheduler_service.data import Batches, BatchSpec, DataSource, open_dataset

# Kept apart from this file's imports, so that the clock covers a real start and nothing else.
FIRST_PLAN = """
import sys
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.data import BatchSpec, DataSource, open_dataset
from scheduler_service.job import JobSpec
from scheduler_service.planning import Topology
from scheduler_service.schedule import Schedule

dataset = open_dataset(DataSource(sys.argv[1]), cache_dir=sys.argv[2])
spec = JobSpec(BatchSpec(global_batch_size=512), Topology(ranks=64), DEFAULT_COST)
Schedule([dataset], spec).plan(1_000_000)
print(open("/proc/self/status").read())
"""


def tables(rows: int, mean_length: int, dtype: str, seed: int = 0) -> Iterator[pa.Table]:
    """Lognormal lengths and random tokens, about ten million tokens at a time."""
    random = np.random.default_rng(seed)
    step = max(10_000_000 // mean_length // 1000, 1) * 1000
    lengths = np.ceil(random.lognormal(np.log(mean_length - 0.5) - 0.5, 1, step)).astype(np.int32)
    offsets = np.concatenate(([0], np.cumsum(lengths))).astype(np.int32)
    tokens = random.integers(0, 50_000, offsets[-1], dtype)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
    for start in range(0, rows, step):
        yield table.slice(0, rows - start)


def write_arrow(path: Path, parts: Iterator[pa.Table], batch_rows: int, **options: Any) -> None:
    first = next(parts)
    with pa.ipc.new_stream(path, first.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(first, batch_rows)
        for table in parts:
            writer.write_table(table, batch_rows)


def write_shards(folder: Path, rows: int, length: int, dtype: str, batch_rows: int) -> int:
    """Eight files, no two alike. Returns their size in bytes."""
    folder.mkdir()
    for shard in range(8):
        parts = tables(rows // 8, length, dtype, seed=shard)
        write_arrow(folder / f"part-{shard}.arrow", parts, batch_rows)
    return sum(path.stat().st_size for path in folder.iterdir())


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_megabytes(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def time_indexing(path: Path, cache: Path) -> tuple[float, float, float]:
    """Seconds for the first opening and for its indexing alone, and the peak memory."""
    import scheduler_service.data.formats  # noqa: F401  (not to time the import)

    def opening() -> float:
        start = time.perf_counter()
        open_dataset(DataSource(str(path)), cache_dir=cache)
        return time.perf_counter() - start

    first = opening()
    peak = peak_megabytes(Path("/proc/self/status").read_text())
    shutil.rmtree(next(cache.glob("v*/indexes")))  # the digests stay
    return first, opening(), peak


def measure_indexing(folder: Path, rows: int) -> None:
    print("| rows | tokens per row | rows per batch | size | index | with the digest | peak |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    for count, length, dtype, batch_rows in (
        (rows // 10, 16, "uint16", 100_000),
        (rows // 10, 16, "uint16", 1000),
        (rows // 100, 1000, "int32", 1000),
    ):
        data, cache = folder / "data", folder / "cache"
        size = write_shards(data, count, length, dtype, batch_rows)
        first, index, peak = in_new_process(time_indexing, data, cache)
        print(
            f"| {count:,} | {length:,} | {batch_rows:,} | {size / 1e9:.1f} GB "
            f"| {count / index / 1e6:.1f} M rows/s "
            f"| {count / first / 1e6:.1f} M rows/s, {size / first / 1e9:.1f} GB/s | {peak:.0f} MB |"
        )
        shutil.rmtree(data)
        shutil.rmtree(cache)


def time_first_plan(path: Path, cache: Path) -> tuple[float, float]:
    start = time.perf_counter()
    command = [sys.executable, "-c", FIRST_PLAN, str(path), str(cache)]
    status = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, peak_megabytes(status)


def time_token_batches(path: Path, cache: Path) -> float:
    dataset = open_dataset(DataSource(str(path)), cache_dir=cache)
    start = time.perf_counter()
    Batches([dataset], [1], BatchSpec(global_batch_tokens=1 << 20, epochs=1), cache_dir=cache)
    return time.perf_counter() - start


def measure_startup(folder: Path, rows: int) -> None:
    print("| rows | first opening | first plan, cached | peak | epoch of token batches | cached |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: |")
    for count in (rows // 100, rows // 10, rows):
        data, cache = folder / "data", folder / "cache"
        write_shards(data, count, 16, "uint16", 1000)
        first, _, first_peak = in_new_process(time_indexing, data, cache)
        if count < rows // 10:
            time_first_plan(data, cache)  # compiles the planner's kernels, once for each install
        plan, peak = time_first_plan(data, cache)
        scan, load = (in_new_process(time_token_batches, data, cache) for _ in range(2))
        print(
            f"| {count:,} | {first:.2f} s, {first_peak:.0f} MB | {plan:.2f} s | {peak:.0f} MB "
            f"| {scan:.2f} s | {load:.2f} s |"
        )
        shutil.rmtree(data)
        shutil.rmtree(cache)


def write_every_format(folder: Path, table: pa.Table) -> dict[str, Path]:
    paths = {
        "Arrow": folder / "plain.arrow",
        "Arrow with labels": folder / "labels.arrow",
        "Arrow, zstd": folder / "zstd.arrow",
        "Parquet": folder / "tokens.parquet",
        "Megatron": folder / "tokens.idx",
        "JSON Lines": folder / "tokens.jsonl",
    }
    lists = table["input_ids"].combine_chunks()
    offsets, tokens = lists.offsets.to_numpy(), lists.flatten().to_numpy()
    labels = pa.ListArray.from_arrays(offsets, np.where(tokens % 2, tokens, -100))
    write_arrow(paths["Arrow"], iter([table]), 1000)
    write_arrow(paths["Arrow with labels"], iter([table.append_column("labels", labels)]), 1000)
    write_arrow(paths["Arrow, zstd"], iter([table]), 1000, compression="zstd")
    pq.write_table(table, paths["Parquet"])
    tokens.tofile(paths["Megatron"].with_suffix(".bin"))
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, len(lists), len(lists) + 1)
    index = np.diff(offsets), offsets[:-1].astype(np.int64) * 4, np.arange(len(lists) + 1)
    paths["Megatron"].write_bytes(header + b"".join(part.tobytes() for part in index))
    with paths["JSON Lines"].open("w") as file:
        for row in np.split(tokens, offsets[1:-1]):
            print(json.dumps({"input_ids": row.tolist()}), file=file)
    return paths


def time_reads(path: Path, cache: Path) -> float:
    """Tokens per second for one thread that reads up to 50,000 shuffled rows, each once."""
    dataset = open_dataset(DataSource(str(path)), cache_dir=cache)
    spec = BatchSpec(global_batch_size=min(len(dataset), 50_000))
    rows = Batches([dataset], [1], spec).batch(0).samples.rows.tolist()
    start = time.perf_counter()
    return sum(len(dataset.read(row).tokens) for row in rows) / (time.perf_counter() - start)


def measure_reads(folder: Path, rows: int) -> None:
    print("| format | first opening | reads, 1,000-token rows | reads, 64-token rows |")
    print("| --- | ---: | ---: | ---: |")
    cells: dict[str, list[float]] = {}
    for length in (1000, 64):
        table = pa.concat_tables(tables(rows // 5 // length, length, "int32"))
        tokens = sum(len(chunk.flatten()) for chunk in table["input_ids"].chunks)
        for name, path in write_every_format(folder, table).items():
            cache = folder / "cache"
            first, _, _ = in_new_process(time_indexing, path, cache)
            cells.setdefault(name, [tokens / first]).append(in_new_process(time_reads, path, cache))
            shutil.rmtree(cache)
    for name, rates in cells.items():
        print(f"| {name} | {' | '.join(f'{rate / 1e6:,.1f} M tokens/s' for rate in rates)} |")


def main() -> None:
    parts = {"indexing": measure_indexing, "startup": measure_startup, "reads": measure_reads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, default=100_000_000, help="scales every part")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        parts[args.part](Path(folder), args.rows)


if __name__ == "__main__":
    main()
