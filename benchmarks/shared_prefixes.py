"""Shared prefixes: the time of a real update, of finding the trees, and simulated plans.

`update` trains a small random Qwen3 under DDP, with and without sharing in turns. An update is
planning, packing, forward, backward and the optimizer's step.

    torchrun --nproc-per-node 2 benchmarks/shared_prefixes.py update
    python benchmarks/shared_prefixes.py find
    python benchmarks/shared_prefixes.py plan
"""

from __future__ import annotations

import argparse
import statistics
import time
from contextlib import nullcontext
from datetime import timedelta

import numpy as np

from dyncp import MODELS, Row, Topology, derive_cost, find_prefixes, plan_batch, warm_up

RANDOM = np.random.default_rng(0)
VOCABULARY = 1024


def text(length: int) -> np.ndarray:
    return RANDOM.integers(VOCABULARY, size=int(length))


def answers(prompt: np.ndarray, lengths) -> list[Row]:
    samples = [np.append(prompt, text(length)) for length in lengths]
    return [Row(tokens, np.arange(len(tokens)) >= len(prompt)) for tokens in samples]


def turns(count: int, length: int) -> list[Row]:
    """One sample for each turn of a chat, which trains on that turn's second half."""
    tokens, ends = text(count * length), range(length, count * length + 1, length)
    return [Row(tokens[:end].copy(), np.arange(end) >= end - length // 2) for end in ends]


def update(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist
    from transformers import AutoModelForCausalLM, Qwen3Config

    from dyncp import set_up
    from dyncp.huggingface import PackedCausalLM
    from dyncp.rollouts import RolloutLoader, Rollouts
    from trainer.app.launch import join_world

    device = join_world("auto", timedelta(minutes=10))
    width = args.hidden_size
    config = Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=args.layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        head_dim=64,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).to(device)
    runtime = set_up(model, max_tokens_per_rank=4 * args.prompt)
    policy = torch.nn.parallel.DistributedDataParallel(PackedCausalLM(model, runtime=runtime))
    optimizer, loader = torch.optim.AdamW(policy.parameters()), RolloutLoader(runtime=runtime)

    def seconds(batch: Rollouts, share_prefixes: bool) -> tuple[float, float]:
        """Of the whole update, and of its planning and packing."""
        dist.barrier()
        start = time.perf_counter()
        step = loader.plan(batch, share_prefixes=share_prefixes)
        planned = time.perf_counter()
        for mb in step:
            with nullcontext() if mb.is_last else policy.no_sync():
                with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
                    log_probs = policy(mb, returns="log_probs").log_probs
                (-(log_probs * mb.at_labels("advantage")).sum() * mb.loss_scale).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start, planned - start

    prompts, answer = dist.get_world_size(), args.prompt // 8
    cases = {"8 answers to each prompt": (prompts, 8), "nothing to share": (8 * prompts, 1)}
    lines = ["| batch | plain, s | shared, s | speed-up | its range | plan, ms | shared plan, ms |"]
    for name, (count, each) in cases.items():
        rows = [row for _ in range(count) for row in answers(text(args.prompt), [answer] * each)]
        advantages = {"advantage": RANDOM.normal(size=len(rows)).astype(np.float32)}
        batch = Rollouts(*zip(*rows, strict=True), per_sample=advantages)
        runs = {False: [], True: []}
        for turn in range(args.repeats + 1):  # the first warms up
            for share_prefixes in (turn % 2 == 0, turn % 2 == 1):
                runs[share_prefixes].append(seconds(batch, share_prefixes))
        plain, shared = (np.array(runs[key][1:]) for key in (False, True))
        ratios = plain[:, 0] / shared[:, 0]
        (before, plan_before), (after, plan_after) = np.median([plain, shared], axis=1)
        lines.append(
            f"| {name} | {before:.3f} | {after:.3f} | {np.median(ratios):.3f} | {ratios.min():.2f} "
            f"to {ratios.max():.2f} | {1e3 * plan_before:.1f} | {1e3 * plan_after:.1f} |"
        )
    if dist.get_rank() == 0:
        print(*lines, sep="\n")
    runtime.close()
    dist.destroy_process_group()


def find(_: argparse.Namespace) -> None:
    """4,096 samples of 32,768 tokens, or of up to twice that in chats."""

    def prompts(count: int, each: int, system: int = 0) -> list[Row]:
        start = text(system)
        texts = (np.append(start, text(32_768 - 1024 - system)) for _ in range(count))
        return [row for prompt in texts for row in answers(prompt, [1024] * each)]

    cases = {
        "nothing in common": lambda: prompts(4096, 1),
        "512 prompts with 8 answers": lambda: prompts(512, 8),
        "the same, under a system prompt of 16k": lambda: prompts(512, 8, 16_384),
        "one prompt": lambda: prompts(1, 4096),
        "64 chats of 64 turns": lambda: [row for _ in range(64) for row in turns(64, 1024)],
        "one chat of 4,096 turns": lambda: turns(4096, 16),
    }
    print("| batch | seconds | tokens saved |")
    for name, make in cases.items():
        rows, times = make(), []
        rows = [rows[index] for index in RANDOM.permutation(len(rows))]
        for _ in range(3):
            start = time.perf_counter()
            found = find_prefixes(rows)
            times.append(time.perf_counter() - start)
        saved = sum(found.shared if found else ()) / sum(len(row.tokens) for row in rows)
        print(f"| {name} | {statistics.median(times):.2f} | {saved:.1%} |", flush=True)
        del rows


def plan(_: argparse.Namespace) -> None:
    """Qwen3-8B on 64 H100s under FSDP. Lengths are log-normal around the figures given."""

    def lengths(median: int, count: int) -> np.ndarray:
        return RANDOM.lognormal(np.log(median), 0.6, count).astype(int) + 2

    def prompts(count: int, prompt: int, each: int, answer: int, system: int = 0) -> list[Row]:
        start = text(system)
        texts = (np.append(start, text(length)) for length in lengths(prompt, count))
        return [row for prompt in texts for row in answers(prompt, lengths(answer, each))]

    cases = {
        "128 prompts of 8k, 8 answers of 1k": lambda: prompts(128, 8192, 8, 1024),
        "8 prompts of 32k, 16 answers of 1k": lambda: prompts(8, 32_768, 16, 1024),
        "64 prompts of 1k, 8 answers of 16k": lambda: prompts(64, 1024, 8, 16_384),
        "512 pairs: prompts of 4k, answers of 512": lambda: prompts(512, 4096, 2, 512),
        "a system prompt of 4k, 512 prompts and 8 answers of 256": lambda: prompts(
            512, 256, 8, 256, 4096
        ),
        "64 chats, 16 turns of 2k": lambda: [r for n in lengths(2048, 64) for r in turns(16, n)],
    }
    topology = Topology(64, max_tokens_per_rank=16_384, sync="lockstep", ring="two_level")
    cost = derive_cost(MODELS["qwen3-8b"], "h100")
    warm_up("lockstep")
    print(
        "| batch | simulated speed-up | above the bound | tokens saved | planning, s | plain, s |"
    )
    for name, make in cases.items():
        rows = make()
        sizes, prefixes = [len(row.tokens) for row in rows], find_prefixes(rows)
        ties = np.arange(len(rows)) // 2 if "pairs" in name else None
        start = time.process_time()
        plain = plan_batch(sizes, topology, cost, ties)
        middle = time.process_time()
        shared = plan_batch(sizes, topology, cost, ties, prefixes=prefixes)
        print(
            f"| {name} | {plain.predicted_seconds / shared.predicted_seconds:.2f} "
            f"| {shared.predicted_seconds / shared.lower_bound_seconds - 1:.1%} "
            f"| {shared.shared_tokens / sum(sizes):.1%} "
            f"| {time.process_time() - middle:.2f} | {middle - start:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["update", "find", "plan"])
    parser.add_argument("--prompt", type=int, default=1024, help="tokens; an answer has an eighth")
    parser.add_argument("--hidden-size", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    {"update": update, "find": find, "plan": plan}[arguments.mode](arguments)
