"""The memory model beside the peak of real training steps.

python -m benchmarks.memory full                             # real sizes, on fake tensors
torchrun --nproc-per-node 2 -m benchmarks.memory small       # the trainer, on real ones

Either takes words that select cases, as in `full qwen3 gemma`. Under planned recompute, there is
a row for the fullest microbatch of each kind of recompute, beside the estimate for that microbatch.
With a vision tower, there is a row for a pack of text, and one for a pack with the most images.
"""

from __future__ import annotations

import argparse

import torch
from transformers import logging

from benchmarks.memory_fake import full_cases
from benchmarks.memory_real import small_cases
from benchmarks.memory_steps import fullest_microbatches
from scheduler_service.costs.memory import memory_of
from scheduler_service.costs.setup import Setup


def estimates(setup: Setup) -> dict[str, int]:
    """Of `fullest_microbatches`, without NCCL's buffers."""
    memories = {
        n: memory_of(setup, *each) for n, each in fullest_microbatches(setup.topology).items()
    }
    return {name: memory.total_bytes - memory.communicators for name, memory in memories.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=["full", "small"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--layers", type=int, help="cut the full-sized models to this depth")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    logging.disable_progress_bar()

    def selected(case: str) -> bool:
        return not args.words or any(word in case for word in args.words)

    unit, scale = ("GiB", 2**30) if args.size == "full" else ("MiB", 2**20)
    cases = full_cases(selected, args.layers) if args.size == "full" else small_cases(selected)
    for case, setup, peaks in cases:
        by_kind = estimates(setup)
        for kind in peaks:
            estimate = by_kind["" if setup.tower else kind]
            sizes = " | ".join(f"{n / scale:.1f} {unit}" for n in (peaks[kind], estimate))
            print(f"| {case}{kind} | {sizes} | {estimate / peaks[kind] - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
