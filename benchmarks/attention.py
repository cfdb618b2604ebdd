"""Speed and memory of attention, forward and backward, each beside its bound.

ring     one sample over several ranks, against one rank's time divided by their number
pack     packs of mixed lengths on one rank, against the sum of bare kernel calls
merging  one member of a ring of 8 with no transfers: its other work, against its kernel calls
window   a layer with a window, against full attention on the same ranks
memory   peak bytes per local token as one sample grows, alone and in a ring

Starts its own ranks, each with one thread or one GPU.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

from scheduler_service.errors import InputError
from trainer.attention import (
    BACKEND_NAMES,
    AttentionLayer,
    PackLayout,
    attention,
    select_backend,
    transport,
)
from trainer.attention.blocks import Block, Rows
from trainer.attention.kernel_check import fused_accumulator
from trainer.attention.kernels.chosen import LayerKind
from trainer.device import Stopwatch
from trainer.groups import Buffers, CpGroup, CpGroups

Run = Callable[[], object]


class Bench:
    """One rank's part of the benchmark."""

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self.args, self.device = args, device
        self.dtype = getattr(torch, args.dtype)
        self.groups = CpGroups([args.ranks], device)
        self.layer = AttentionLayer(args.heads, args.kv_heads, args.head_dim)
        layers = [self.layer, replace(self.layer, window=args.window)]
        self.backend = select_backend(args.backend, self.groups, dtype=self.dtype, layers=layers)
        self.chosen = self.backend.kernels[LayerKind.of(self.layer)]
        if flops := self.chosen.flops:
            self.say(f"kernel: {self.chosen.kernel.name} at {flops / 1e12:.0f} TFLOP/s")

    def say(self, line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    def tensors(self, tokens: int) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        args = self.args
        return [
            torch.randn(tokens, heads, args.head_dim, dtype=self.dtype, device=self.device)
            for heads in (args.heads, args.kv_heads, args.kv_heads, args.heads)
        ]

    def ours(self, lengths: Sequence[int], cp_size: int, **options: int) -> Run:
        group = replace(self.groups[cp_size], buffers=Buffers())  # so that they count as memory
        layout = PackLayout(lengths, lengths, group, self.device, self.backend)
        *qkv, dout = self.tensors(layout.local_tokens)
        qkv = [t.requires_grad_() for t in qkv]
        return lambda: torch.autograd.grad(attention(*qkv, layout, **options), qkv, dout)

    def bare(self, lengths: Sequence[int]) -> Run:
        """The operators alone, on documents that are already apart. No autograd, no copies."""
        aten, kernel = torch.ops.aten, self.chosen.kernel
        documents = [self.tensors(n) for n in lengths]
        batched = [[t.transpose(0, 1)[None] for t in document] for document in documents]
        rows = [Rows.end_to_end(np.array([n]), self.device) for n in lengths]

        def on_cpu() -> None:
            forward = aten._scaled_dot_product_flash_attention_for_cpu.default
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
            for q, k, v, dout in batched:
                backward(dout, q, k, v, *forward(q, k, v, 0.0, True), 0.0, True)

        def on_cuda() -> None:
            for (q, k, v, dout), own in zip(documents, rows, strict=True):
                call = Block(own, own, diagonal=True), self.layer
                kernel.backward(dout, q, k, v, *kernel.forward(q, k, v, *call), *call)

        return on_cuda if self.device.type == "cuda" else on_cpu

    def on_first_rank(self, run: Run) -> Run:
        """The others stay idle, so that the baseline has the caches and memory bus to itself."""
        return run if dist.get_rank() == 0 else lambda: None

    def seconds(self, run: Run) -> float:
        """Wall time of the slowest rank."""
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        dist.barrier()
        start = time.perf_counter()
        run()
        synchronize()
        elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return float(elapsed)

    def compare(self, first: Run, second: Run) -> tuple[float, float, list[float]]:
        """Both medians and each turn's ratio, sorted. Taking turns cancels drift in the machine."""
        turns = [(self.seconds(first), self.seconds(second)) for _ in range(self.args.repeats + 1)]
        del turns[0]  # warm-up
        firsts, seconds = zip(*turns, strict=True)
        ratios = sorted(a / b for a, b in turns)
        return statistics.median(firsts), statistics.median(seconds), ratios

    def ring(self) -> None:
        tokens, ranks = self.args.tokens, self.args.ranks
        alone, shared, speedups = self.compare(
            self.on_first_rank(self.ours([tokens], 1)), self.ours([tokens], ranks)
        )
        self.say(
            f"ring: {tokens} tokens, 1 rank {alone * 1e3:.1f} ms, {ranks} ranks "
            f"{shared * 1e3:.1f} ms: {statistics.median(speedups) / ranks:.1%} of ideal "
            f"({speedups[0] / ranks:.0%} to {speedups[-1] / ranks:.0%})"
        )

    def pack(self) -> None:
        for median in self.args.median_lengths:
            lengths = lognormal_lengths(median, self.args.tokens)
            ours, bare, ratios = self.compare(
                self.on_first_rank(self.ours(lengths, 1)), self.on_first_rank(self.bare(lengths))
            )
            self.say(
                f"pack: {len(lengths)} documents of {min(lengths)} to {max(lengths)} tokens, bare "
                f"{bare * 1e3:.1f} ms, ours {ours * 1e3:.1f} ms: "
                f"{statistics.median(ratios):.3f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )

    def merging(self) -> None:
        """Each rank plays a middle member. What it receives is its own keys, copied only once."""
        size, kernel, kind = 8, self.chosen.kernel, LayerKind.of(self.layer)
        on_gpu, watches = self.device.type == "cuda", []

        def timed(function: Callable[..., object]) -> Callable[..., object]:
            def call(*arguments: object) -> object:
                with watches[-1].running():
                    return function(*arguments)

            return call

        def transfer(tensors: list[Tensor]) -> list[object]:
            if len(watches) == 1:
                torch._foreach_copy_(tensors[:2], tensors[2:])
            return []

        wires = mock.Mock(P2POp=lambda _kind, tensor, *_: tensor, batch_isend_irecv=transfer)
        watched = SimpleNamespace(forward=timed(kernel.forward), backward=timed(kernel.backward))
        accumulator = fused_accumulator() if on_gpu else self.chosen.accumulator
        chosen = replace(self.chosen, kernel=watched, accumulator=accumulator)
        backend = replace(self.backend, engine=None, kernels={kind: chosen})
        group = CpGroup(tuple(range(size)), size // 2, None)
        tokens = max(self.args.tokens // 8, 1) * 2 * size  # a quarter of --tokens on each rank
        layout = PackLayout([tokens], [tokens], group, self.device, backend)
        *qkv, dout = self.tensors(layout.local_tokens)
        qkv = [t.requires_grad_() for t in qkv]
        shares = []
        with mock.patch.object(transport, "dist", wires):
            for _ in range(self.args.repeats + 1):
                watches.append(Stopwatch(self.device))
                whole = self.seconds(
                    lambda: torch.autograd.grad(attention(*qkv, layout), qkv, dout)
                )
                shares.append(whole / watches[-1].seconds() - 1)
        self.say(
            f"merging: {layout.local_tokens} tokens on each of {size} ranks: the ring adds "
            f"{statistics.median(shares[1:]):.1%} to the time of its {kernel.name} kernels"
        )

    def window(self) -> None:
        tokens, ranks, window = 2 * self.args.tokens, self.args.ranks, self.args.window
        self.groups.connect_all_pairs()
        full, local, ratios = self.compare(
            self.ours([tokens], ranks), self.ours([tokens], ranks, window=window)
        )
        self.say(
            f"window: {tokens} tokens on {ranks} ranks, full {full * 1e3:.1f} ms, a window of "
            f"{window} {local * 1e3:.1f} ms: {statistics.median(ratios):.1f} times as fast "
            f"({ratios[0]:.1f} to {ratios[-1]:.1f})"
        )

    def memory(self) -> None:
        local = self.args.tokens // self.args.ranks
        for cp_size in sorted({1, self.args.ranks}):
            for tokens in local // 2, local, 2 * local:
                peak = torch.tensor(self.peak_bytes(self.ours([tokens * cp_size], cp_size)))
                dist.all_reduce(peak, dist.ReduceOp.MAX)
                self.say(
                    f"memory: cp {cp_size}, {tokens} local tokens, {int(peak) / 2**20:.1f} MiB: "
                    f"{int(peak) / tokens:.0f} bytes per token"
                )

    def peak_bytes(self, run: Run) -> int:
        """Above the inputs, with the kernels' scratch space, the output and the gradients."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
            return torch.cuda.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            run()
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return int(max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]")))


def lognormal_lengths(median: int, tokens: int) -> list[int]:
    """Lengths with a sigma of 1, the last one cut so that they fill the pack."""
    draws = np.ceil(np.random.default_rng(0).lognormal(np.log(median), 1.0, tokens))
    bounds = np.unique(np.minimum(np.cumsum(draws), tokens).astype(int))
    return [int(length) for length in np.diff(bounds, prepend=0)]


def run_rank(rank: int, args: argparse.Namespace, folder: str) -> None:
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if args.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=args.ranks, rank=rank)
    try:
        bench = Bench(args, device)
        bench.say(
            f"{args.device}, {args.dtype}, {args.heads} heads of {args.head_dim} on "
            f"{args.kv_heads} key heads, {bench.backend.name} backend, torch {torch.__version__}"
        )
        for part in args.only:
            getattr(bench, part)()
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ["ring", "pack", "merging", "window", "memory"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", choices=BACKEND_NAMES, default="torch")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, bfloat16 on GPUs",
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument(
        "--tokens", type=int, default=8192, help="in each sample or pack; twice that for `window`"
    )
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--median-lengths", type=int, nargs="+", default=[1024, 256, 64, 16])
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--kv-heads", type=int, default=2)
    parser.add_argument("--head-dim", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    args.dtype = args.dtype or ("bfloat16" if args.device == "cuda" else "float32")
    if min(args.ranks, args.tokens, args.repeats, args.window, *args.median_lengths) < 1:
        parser.error("counts and lengths must be at least 1")
    if args.tokens % (4 * args.ranks):
        parser.error(f"--tokens must be a multiple of {4 * args.ranks}")
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks:
        parser.error(f"{args.ranks} ranks need as many GPUs; found {torch.cuda.device_count()}")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start and stop
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (args, folder), args.ranks)


if __name__ == "__main__":
    main()
