"""Plans for samples with images, beside plain definitions of who encodes what and for how long."""

import itertools
import math
import random
from dataclasses import replace
from fractions import Fraction

import pytest

from scheduler_service.errors import InputError
from scheduler_service.planning import (
    CostModel,
    Prefixes,
    Recompute,
    Topology,
    microbatch_seconds,
    plan_batch,
    step_seconds,
)
from scheduler_service.planning.batch import Batch
from scheduler_service.planning.bound import lower_bound_seconds
from scheduler_service.planning.images import Images, assign_images
from tests.planning.cases import long_tailed, odd_case, odd_recompute_case
from tests.planning.reference import LLAMA, budget_of, finish, pack_seconds, padded_pack

VISION = replace(LLAMA, per_patch=1.5e-5, per_patch_squared=2e-9)
TOKENS_AND_PATCHES = CostModel(1, 0, 0, 0, 0, 0, per_patch=1)


def shared_out(patches, size):
    members = [[] for _ in range(size)]
    for image in sorted(patches, reverse=True):
        min(members, key=sum).append(image)
    return members


def tower_seconds(patches, size, cost):
    members = shared_out(patches, size)
    squares = max(sum(n * n for n in own) for own in members)
    return cost.per_patch * max(map(sum, members)) + cost.per_patch_squared * squares


def check(plan, lengths, patches, topology, cost):
    """Every member is within its memory, and the predictions follow from the microbatches."""
    assert sorted(i for mb in plan.microbatches for i in mb.samples) == list(range(len(lengths)))
    decoders, towers = [], []
    for mb in plan.microbatches:
        own = [lengths[i] for i in mb.samples]
        images = [n for i in mb.samples for n in patches[i]]
        tokens = padded_pack(own, mb.cp_size, topology)[1] // mb.cp_size
        used = Fraction(tokens, budget_of(mb.recompute, topology))
        if most := topology.max_patches_per_rank:
            used += Fraction(max(map(sum, shared_out(images, mb.cp_size))), most)
        assert used <= 1
        slot = mb.round, mb.first_rank, mb.cp_size
        decoders.append((*slot, pack_seconds(own, *slot[1:], topology, cost, mb.recompute)))
        towers.append((*slot, tower_seconds(images, mb.cp_size, cost)))
        assert mb.tower_seconds == pytest.approx(towers[-1][3])
        assert mb.predicted_seconds == pytest.approx(decoders[-1][3] + towers[-1][3])
    if topology.sync == "lockstep":
        nothing = replace(cost, per_microbatch=0, weight_traffic=0)
        expected = finish(decoders, plan.rounds, topology, cost)
        expected += finish(towers, plan.rounds, topology, nothing)
    else:
        both = [(*one[:3], one[3] + other[3]) for one, other in zip(decoders, towers, strict=True)]
        expected = finish(both, plan.rounds, topology, cost)
    assert math.isclose(plan.predicted_seconds, expected, rel_tol=1e-9)
    assert (plan.images, plan.patches) == (sum(map(len, patches)), sum(map(sum, patches)))


def with_images(case, seed, sync):
    lengths, topology, cost = case(seed, sync)
    draw, budget = random.Random(seed).random, topology.max_tokens_per_rank
    topology = replace(topology, max_patches_per_rank=(0, 300, 5000)[seed % 3])
    rates = {"per_patch": draw() / 100, "per_patch_squared": draw() / 1e4 * (seed % 2)}
    lengths = [1 + n // 2 for n in lengths]
    patches = [[1 + int(99 * draw() ** 2) for _ in range(int(6 * draw() ** 2))] for _ in lengths]
    for own, length in zip(patches, lengths, strict=True):
        while own and not any(topology.holds([length], n, own) for n in topology.cp_sizes):
            own.pop()
    return lengths, patches, topology, replace(cost, **rates) if budget > 1 else cost


def test_ranks_share_images_out_as_the_planner_prices_them():
    draw = random.Random(0).random
    for size in (1, 2, 3, 8):
        patches = [1 + int(50 * draw()) for _ in range(20)]
        members = assign_images(patches, size)
        found = [sorted(itertools.compress(patches, members == m))[::-1] for m in range(size)]
        assert found == shared_out(patches, size)


@pytest.mark.parametrize("case", [odd_case, odd_recompute_case])
@pytest.mark.parametrize("sync", ["free", "lockstep"])
def test_odd_jobs_get_valid_plans_above_their_bound(case, sync):
    for seed in range(24):
        lengths, patches, topology, cost = with_images(case, seed, sync)
        lengths, patches = lengths[:9], patches[:9]
        plan = plan_batch(lengths, topology, cost, patches=patches)
        check(plan, lengths, patches, topology, cost)
        assert (
            step_seconds(plan, lengths, topology, cost, patches=patches) == plan.predicted_seconds
        )
        batch = Batch(lengths, topology, cost.window, images=Images.of(patches, len(lengths)))
        assert lower_bound_seconds(batch, cost) <= plan.predicted_seconds * (1 + 1e-9)


def test_an_image_is_encoded_whole_and_a_video_is_spread():
    group = [64], 0, 4, Topology(4), TOKENS_AND_PATCHES
    assert microbatch_seconds(*group, patches=[400]) == 16 + 400
    assert microbatch_seconds(*group, patches=[100] * 4) == 16 + 100
    assert microbatch_seconds(*group, patches=[100] * 5) == 16 + 200
    hops = replace(TOKENS_AND_PATCHES, per_hop=20)
    for patches, size in ([400], 1), ([100] * 4, 4):
        (mb,) = plan_batch([32], Topology(4), hops, patches=[patches]).microbatches
        assert mb.cp_size == size


def test_under_lockstep_images_are_encoded_in_the_same_round():
    """All four take equally long alone. But a round waits for its tower, and then its decoder."""
    topology = Topology(2, max_tokens_per_rank=10, sync="lockstep", max_cp_size=1)
    plan = plan_batch([10, 6, 10, 6], topology, TOKENS_AND_PATCHES, patches=[[], [4], [], [4]])
    assert plan.predicted_seconds == 20


def test_patches_take_from_the_budget_and_so_choose_the_recompute():
    topology = Topology(1, max_tokens_per_rank=400, recompute_budgets=(100, 200))
    cost = replace(TOKENS_AND_PATCHES, recompute_layer_share=0.25, recompute_attention_share=0.2)
    topology = replace(topology, max_patches_per_rank=1000)
    for patches, recompute in (200, (0,)), (201, (1,)), (600, (1,)), (601, (1, True)):
        (mb,) = plan_batch([80], topology, cost, patches=[[patches]]).microbatches
        assert mb.recompute == Recompute(*recompute)
    with pytest.raises(InputError, match=r"sample 1 has 80 tokens and images of 900 .* 360 more"):
        plan_batch([400, 80], topology, cost, patches=[[], [900]])


@pytest.mark.parametrize(("sync", "gap"), [("free", 1.01), ("lockstep", 1.03)])
def test_a_plan_that_knows_of_the_images_is_faster_than_one_of_lengths(sync, gap):
    draw, topology = random.Random(3).random, Topology(8, max_tokens_per_rank=32768, sync=sync)
    counts = [min(int(draw() / (0.02 + draw())), 16) for _ in range(96)]
    patches = [[4 * (64 + int(1000 * draw()))] * count for count in counts]
    texts = long_tailed(3, len(patches), longest=20000)
    lengths = [text + sum(own) // 4 for text, own in zip(texts, patches, strict=True)]
    plan = plan_batch(lengths, topology, VISION, patches=patches)
    check(plan, lengths, patches, topology, VISION)
    blind = step_seconds(
        plan_batch(lengths, topology, VISION), lengths, topology, VISION, patches=patches
    )
    assert plan.predicted_seconds < gap * plan.lower_bound_seconds < blind


def test_tied_samples_keep_their_images_together():
    lengths, patches, topology = [50, 40, 30, 20], [[8], [8], [], [4, 4]], Topology(2)
    plan = plan_batch(lengths, topology, TOKENS_AND_PATCHES, [0, 0, 1, 1], patches=patches)
    check(plan, lengths, patches, topology, TOKENS_AND_PATCHES)
    assert all({0, 1} <= {*mb.samples} for mb in plan.microbatches if 0 in mb.samples)


def test_a_batch_without_images_is_planned_as_text():
    lengths, topology = long_tailed(0, 30), Topology(8, max_patches_per_rank=100)
    plan = plan_batch(lengths, topology, VISION, patches=[[]] * 30)
    assert plan == plan_batch(lengths, Topology(8), LLAMA)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"patches": [[4]]}, "patches for 1 samples and lengths for 2"),
        ({"patches": [4, 4]}, "for each sample, a list of whole numbers"),
        ({"patches": [[4.5], []]}, "for each sample, a list of whole numbers"),
        ({"patches": [[], [4, 0]]}, "sample 1 has an image of 0 patches"),
        ({"prefixes": Prefixes((0, 1), (0, 5))}, "cannot share prefixes"),
        ({"topology": Topology(1, sync="pipeline", pipeline_stages=2)}, "for a pipeline"),
    ],
)
def test_what_cannot_be_planned_is_refused(given, message):
    usual = {"topology": Topology(1), "cost": VISION, "patches": [[4], []]}
    with pytest.raises(InputError, match=message):
        plan_batch([9, 9], **usual | given)
