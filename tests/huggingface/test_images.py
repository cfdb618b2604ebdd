"""Packs with images and video get the gradients of one sample at a time, in both towers."""

import contextlib
import functools

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.costs import Settings
from scheduler_service.data import Row, Samples, Visual
from scheduler_service.planning import Topology, plan_batch
from scheduler_service.schedule import slice_in_memory
from tests.huggingface.reference import assert_close
from tests.huggingface.test_families import arithmetic
from tests.huggingface.vision import IMAGE, VIDEO, make_vlm, model_inputs
from tests.rank_pool import shared_groups
from tests.training.harness import whole
from trainer.agreement import Agreement
from trainer.huggingface import PackedCausalLM
from trainer.huggingface.parts import decoder_layers
from trainer.loader.core import LoaderCore
from trainer.loader.packing import Packer
from trainer.loader.revisions import Revision, Revisions
from trainer.runtime import set_up
from trainer.sharding import whole_weights

CPU = torch.device("cpu")
# A long video among images; one image that spans ranks; several images; one; and none.
MIXED = [
    [4, (2, 2), 3, (5, 2, 2), 2, (1, 3), 5],
    [2, (5, 6), 4],
    [(1, 1), (2, 1), 3],
    [3, (1, 2), 2],
]
MIXED += [[9], [21], [1], [14]]
ONE_IMAGE, NO_IMAGE = [[2, (1, 2), 3], [12], [17], [8], [20]], [[12], [5]]
STEPS = [MIXED, ONE_IMAGE, NO_IMAGE]
NAMED = ["qwen3_vl", "qwen3_5", "qwen2_5_vl", "llava"]

decoded = []  # on this rank, as (sample, visual, piece)


def row_of(inputs, number=0, loss_mask=None, digest=None):
    """Each visual's pieces are cut from the processor's batch."""
    tokens, found = inputs["input_ids"][0].numpy(), []
    for token, name in ((IMAGE, "pixel_values"), (VIDEO, "pixel_values_videos")):
        if name not in inputs:
            continue
        grids = inputs.get("video_grid_thw" if token == VIDEO else "image_grid_thw")
        sizes = [1] * len(inputs[name]) if grids is None else grids.prod(1).tolist()
        places = np.flatnonzero(tokens == token)
        places = np.split(places, np.cumsum(sizes)[:-1] * len(places) // sum(sizes))
        for index, pixels in enumerate(inputs[name].split(sizes)):
            grid = None if grids is None else tuple(grids[index].tolist())
            steps = grid[0] if grid else 1

            def load(pieces, cut=pixels.chunk(steps), label=(number, len(found))):  # noqa: B008
                decoded.extend((*label, piece) for piece in pieces)
                return {"pixel_values": torch.cat([cut[piece] for piece in pieces])}

            patches = (grid[1] * grid[2],) * steps if grid else (16,)
            seconds = 1.5 if "second_per_grid_ts" in inputs and token == VIDEO else None
            options = grid, token == VIDEO, seconds, digest
            found.append(Visual(places[index], patches, load, f"row {number}", *options))
    return Row(tokens, loss_mask, visuals=sorted(found, key=lambda visual: visual.places[0]))


def adapted(family, tower):
    model = make_vlm(family).train()
    if tower == "lora":
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if tower == "frozen" and "language_model" not in name and "lm_head" not in name:
            parameter.requires_grad_(False)
        if tower == "projector" and "merger" not in name and "projector" not in name:
            parameter.requires_grad_(False)
    return model


def summed_loss(model, inputs, first_target=1):
    logits = model(**inputs, use_cache=False).logits[0, first_target - 1 : -1]
    return F.cross_entropy(logits, inputs["input_ids"][0, first_target:], reduction="sum")


def gradients_of(model):
    found = {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


@functools.cache
def one_at_a_time(family, tower):
    model, outcomes = adapted(family, tower), []
    for step in STEPS:
        samples = [model_inputs(family, parts, seed) for seed, parts in enumerate(step)]
        targets = sum(each["input_ids"].numel() - 1 for each in samples)
        with arithmetic(model, wide=True):
            loss = sum(summed_loss(model, each) for each in samples) / targets
            if loss.requires_grad:
                loss.backward()
        outcomes.append((loss.item(), gradients_of(model)))
    return outcomes


@functools.cache
def world_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


@contextlib.contextmanager
def planning(model, settings, budget):
    """Gives the runtime, and a function from rows to this rank's step."""
    ranks = dist.get_world_size()
    groups = shared_groups(Topology(ranks).cp_sizes)
    options = {"max_tokens_per_rank": -(-budget // ranks), "groups": groups}
    with set_up(model, settings, **options) as runtime:
        agreement, topology = Agreement(60), runtime.topology
        revisions = Revisions(Revision(0, 0, runtime.cost))
        core = LoaderCore(runtime, agreement, Packer(topology, CPU), revisions)

        def step_of(rows):
            lengths = np.array([len(row.tokens) for row in rows])
            samples = Samples(0 * lengths, np.arange(len(rows)), 0 * lengths, lengths)
            plan = plan_batch(lengths, topology, runtime.cost)
            own = slice_in_memory(plan, samples, ranks, groups.rank, 0)
            return core.step(0, lambda *_: (own, lambda some: [rows[n] for n in some.rows]))

        yield runtime, step_of
        agreement.close()


def trained(family, tower, wrapper, **settings):
    """For each step: this rank's share of the loss, the gradients, and what it decoded."""
    model = adapted(family, tower)
    if wrapper in ("fsdp", "whole"):
        for module in (*decoder_layers(model), model):
            fully_shard(module, mesh=world_mesh())
    sharding = {"fsdp": "fsdp", "whole": "optimizer"}.get(wrapper, "none")
    settings = Settings(sharding=sharding, precision="fp64", **settings)
    outcomes, budget = [], 72 if family.startswith("qwen") else 132
    with planning(model, settings, budget) as (runtime, step_of), arithmetic(model, wide=True):
        packed = PackedCausalLM(model, balance="none", runtime=runtime, images=True)
        if wrapper.startswith("ddp"):
            packed = DistributedDataParallel(packed, find_unused_parameters=wrapper == "ddp_unused")
        for parts in STEPS:
            decoded.clear()
            step = step_of([row_of(model_inputs(family, p, n), n) for n, p in enumerate(parts)])
            total = 0.0
            with whole_weights(model) if wrapper == "whole" else contextlib.nullcontext():
                for mb in step:
                    defers = wrapper.startswith("ddp") and not mb.is_last
                    with packed.no_sync() if defers else contextlib.nullcontext():
                        loss = packed(mb).loss
                        (loss * mb.loss_scale).backward()
                    total += loss.item() / step.targets
            sizes = {mb.layout.group.size for mb in step.microbatches if mb.visuals}
            outcomes.append((total, gradients_of(model), list(decoded), sizes))
    return outcomes


def check(ranks, world, family, tower, wrapper, **settings):
    by_step = zip(*ranks.run(world, trained, family, tower, wrapper, **settings), strict=True)
    for parts, outcomes, (loss, exact) in zip(
        STEPS, by_step, one_at_a_time(family, tower), strict=True
    ):
        losses, gradients, pieces, sizes = zip(*outcomes, strict=True)
        assert sum(losses) == pytest.approx(loss, rel=1e-10)
        # A key's bias has no gradient but rounding.
        exact = {name: each for name, each in exact.items() if "k_proj.bias" not in name}
        for found in gradients:
            assert_close({name: found[name] for name in exact}, exact, 1e-8)
            idle = {name for name in found if name not in exact and "k_proj.bias" not in name}
            assert not any(found[name].any() for name in idle)
            assert not idle or wrapper == "ddp" or (wrapper, tower) == ("ddp_unused", "projector")
        everywhere = [piece for own in pieces for piece in own]
        expected = sum((1, *part)[-3] for each in parts for part in each if type(part) is tuple)
        assert len(everywhere) == len(set(everywhere)) == expected
        if parts is MIXED:
            assert world in set().union(*sizes)
            assert all(any(sample == 0 for sample, *_ in own) for own in pieces)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("world", "family", "tower", "wrapper"),
    [
        (4, "qwen3_vl", "trained", "fsdp"),
        (4, "qwen3_vl", "trained", "ddp"),
        (2, "qwen3_5", "trained", "ddp_unused"),
        (2, "qwen2_5_vl", "lora", "fsdp"),
        (2, "llava", "frozen", "fsdp"),
        (1, "llava", "trained", "ddp_unused"),
        slow(1, "qwen3_vl", "trained", "fsdp"),
        slow(3, "qwen3_vl", "lora", "ddp"),
        slow(3, "qwen3_vl", "frozen", "ddp"),
        slow(2, "qwen3_vl", "projector", "ddp_unused"),
        slow(4, "qwen3_vl", "trained", "whole"),
        slow(2, "qwen3_vl_moe", "trained", "fsdp"),
        slow(3, "qwen3_5", "trained", "fsdp"),
        slow(4, "qwen2_5_vl", "trained", "ddp"),
        slow(3, "llava", "trained", "fsdp"),
        slow(4, "llava", "projector", "fsdp"),
    ],
)
def test_both_towers_get_the_gradients_of_one_sample_at_a_time(
    ranks, world, family, tower, wrapper
):
    check(ranks, world, family, tower, wrapper)


@pytest.mark.parametrize("policy", ["keep-attention", slow("full")])
def test_deeper_features_survive_recompute(ranks, policy):
    check(ranks, 2, "qwen3_vl", "trained", "fsdp", recompute_policy=policy)


@pytest.mark.slow
def test_deeper_features_survive_compiling(ranks):
    check(ranks, 2, "qwen3_vl", "trained", "ddp", recompute_policy="keep-attention", compile=True)
