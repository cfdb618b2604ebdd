"""Simulated step time with images, beside a plan that knows only the tokens, and beside fixed CP.

The model is Qwen3-VL-2B on H100s, with both towers trained and no recompute. The batches are made
up. A plan from tokens alone is given the same token budget, though its packs may then not fit.
"""

from __future__ import annotations

import argparse
import itertools
from dataclasses import replace
from statistics import geometric_mean, mean

import numpy as np
from plan_recompute import print_row

from scheduler_service.costs import HARDWARE, ModelShape, Settings
from scheduler_service.costs.derivation import cost_of
from scheduler_service.costs.fitting import with_patch_budget
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel, Topology, plan_batch, step_seconds
from scheduler_service.planning.group_sizes import divisors

DECODER = {"model_type": "qwen3_vl_text", "num_hidden_layers": 28, "hidden_size": 2048}
DECODER |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
DECODER |= {"intermediate_size": 6144, "vocab_size": 151936, "tie_word_embeddings": True}
TOWER = {"depth": 24, "hidden_size": 1024, "num_heads": 16, "intermediate_size": 4096}
TOWER |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
TOWER |= {"hidden_act": "gelu_pytorch_tanh", "deepstack_visual_indexes": [5, 11, 17]}
MODEL = {"model_type": "qwen3_vl", "text_config": DECODER, "vision_config": TOWER}
PATCHES_PER_TOKEN = 4
COLUMNS = ("÷ bound", "over tokens alone", "over fixed CP")

Sample = tuple[int, list[int]]  # the tokens of its text, and those of each image or video step
Batch = tuple[list[int], list[list[int]]]  # lengths and patches, as `plan_batch` takes them


def lognormal(draw: np.random.Generator, median: int, sigma: float, most: int) -> int:
    return int(np.clip(draw.lognormal(np.log(median), sigma), 4, most))


def caption(draw: np.random.Generator) -> Sample:
    """One photo and a short text, but one sample in a hundred is a video."""
    text = lognormal(draw, 100, 0.8, 2048)
    if draw.random() < 0.01:
        return text, [180] * lognormal(draw, 64, 1.0, 384)
    return text, [lognormal(draw, 400, 0.7, 2048)]


def document(draw: np.random.Generator) -> Sample:
    """From 1 to 48 pages of one size, by Zipf's law."""
    text, page = lognormal(draw, 300, 1.0, 8192), lognormal(draw, 1000, 0.3, 1500)
    return text, [page] * min(draw.zipf(2.0), 48)


def mixed(draw: np.random.Generator) -> Sample:
    """Half are long-tailed text, and the others are of the two kinds above."""
    if draw.random() < 0.5:
        return lognormal(draw, 1000, 1.3, 65536), []
    return caption(draw) if draw.random() < 0.7 else document(draw)


def batch_of(samples: list[Sample]) -> Batch:
    lengths = [text + sum(images) for text, images in samples]
    return lengths, [[PATCHES_PER_TOKEN * each for each in images] for _, images in samples]


def ratios(topology: Topology, cost: CostModel, batches: list[Batch]) -> list[float]:
    plans = [plan_batch(lengths, topology, cost, patches=patches) for lengths, patches in batches]
    step = mean(plan.predicted_seconds for plan in plans)
    by_tokens = mean(
        step_seconds(plan_batch(lengths, topology, cost), lengths, topology, cost, patches=patches)
        for lengths, patches in batches
    )
    fixed = min(fixed_step(topology, size, cost, batches) for size in divisors(topology.ranks))
    return [step / mean(plan.lower_bound_seconds for plan in plans), by_tokens / step, fixed / step]


def fixed_step(topology: Topology, cp_size: int, cost: CostModel, batches: list[Batch]) -> float:
    """It is infinite if a sample does not fit."""
    topology = replace(topology, min_cp_size=cp_size, max_cp_size=cp_size)
    try:
        return mean(
            plan_batch(lengths, topology, cost, patches=patches).predicted_seconds
            for lengths, patches in batches
        )
    except InputError:
        return np.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--samples-per-rank", type=int, default=32)
    parser.add_argument("--max-tokens-per-rank", type=int, default=24576)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    print(f"Simulated.\n\n| samples | GPUs | sync | {' | '.join(COLUMNS)} |")
    print("| --- " * (3 + len(COLUMNS)) + "|")
    table = []
    for kind, ranks in itertools.product((caption, document, mixed), args.ranks):
        draw, size = np.random.default_rng(args.seed), ranks * args.samples_per_rank
        batches = [batch_of([kind(draw) for _ in range(size)]) for _ in range(args.iterations)]
        for sharding in ("optimizer", "fsdp"):
            settings = Settings(sharding=sharding, vision_tower="trained")
            topology = Topology(ranks, 8, args.max_tokens_per_rank, settings.sync, ring="two_level")
            setup = Setup(ModelShape.from_config(MODEL), HARDWARE["h100"], settings, topology)
            setup = with_patch_budget(setup)
            table.append(ratios(setup.topology, cost_of(setup), batches))
            print_row([kind.__name__, ranks, settings.sync], table[-1])
    print_row(["geometric mean", "", ""], map(geometric_mean, np.transpose(table)))


if __name__ == "__main__":
    main()
