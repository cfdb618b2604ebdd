"""Prefix trees: how they are found in tokens, and how they are planned."""

import itertools
import json
import random
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes, Topology, plan_batch, step_seconds
from scheduler_service.planning.plan import plan_from_json
from scheduler_service.planning.prefixes import loans_of
from scheduler_service.prefix_finding import find_prefixes
from tests.planning.cases import SYNCS, odd_case, odd_recompute_case
from tests.planning.reference import LLAMA, check_plan
from tests.prefix_trees import answers, chat, fewest_rows, forests


@given(forests())
@settings(max_examples=150, deadline=None, derandomize=True)
def test_the_tree_that_is_found_is_valid_and_has_the_fewest_rows(rows):
    prefixes, lengths = find_prefixes(rows), [len(row.tokens) for row in rows]
    assert sum(lengths) - sum(prefixes.shared if prefixes else ()) == fewest_rows(rows)
    for sample, before, shared in loans_of(prefixes) if prefixes else ():
        assert np.array_equal(rows[sample].tokens[: shared + 1], rows[before].tokens[: shared + 1])
        assert not rows[sample].loss_mask[1 : shared + 1].any()
        assert shared < min(lengths[sample], lengths[before])


def test_long_prefixes_are_found_to_the_token():
    draw = np.random.default_rng(0)
    system = draw.integers(1000, size=40_000)
    rows = [
        row
        for length in (255, 256, 257, 1280, 21_760, 40_000)
        for row in answers(np.append(system[:length], [1000 + length] * 9), [5, 7], draw)
    ]
    rows += chat([300] * 5, draw)
    found = find_prefixes(rows)
    prompts = [length + 8 for length in (255, 256, 257, 1280, 21_760, 40_000)]
    expected = [0, 254, 255, 256, 1279, 21_759, *prompts, 0, 299, 599, 899, 1199]
    assert sorted(found.shared) == sorted(expected)
    assert find_prefixes([Row(row.tokens, None) for row in rows]) is None


def random_prefixes(lengths, draw):
    order = draw.sample(range(len(lengths)), len(lengths))
    shared = [0]
    for before, sample in itertools.pairwise(order):
        most = min(lengths[before], lengths[sample]) - 1
        shared.append(draw.choice([0, most, most, min(shared[-1], most), draw.randint(0, most)]))
    return Prefixes(order, shared)


def planned(lengths, topology, cost, ties, prefixes):
    plan = plan_batch(lengths, topology, cost, ties, prefixes=prefixes)
    check_plan(plan, lengths, topology, cost)
    assert step_seconds(plan, lengths, topology, cost) == plan.predicted_seconds
    assert plan_from_json(json.loads(json.dumps(asdict(plan)))) == plan
    for mb in plan.microbatches:
        for *pair, shared in loans_of(mb.prefixes) if mb.prefixes else ():
            first, last = (prefixes.order.index(mb.samples[each]) for each in reversed(pair))
            assert shared <= min(prefixes.shared[first + 1 : last + 1])
            assert shared % topology.sample_unit(mb.cp_size) == 0
        assert list(mb.samples) == sorted(mb.samples)
    if ties is not None:
        homes = {(ties[i], n) for n, mb in enumerate(plan.microbatches) for i in mb.samples}
        assert len(homes) == len(set(ties))
    return plan


@pytest.mark.parametrize("sync", SYNCS)
def test_any_tree_gets_a_valid_plan_that_is_no_slower_than_without_sharing(sync):
    sharing = 0
    for seed in range(36):
        lengths, topology, cost = (odd_case if seed % 4 else odd_recompute_case)(seed, sync)
        draw = random.Random(seed)
        lengths = [1 + int(n * draw.random() * 0.7) for n in lengths[:12]]
        ties = [draw.randrange(len(lengths)) for _ in lengths] if seed % 3 == 0 else None
        try:
            plain = plan_batch(lengths, topology, cost, ties)
        except InputError:
            continue
        plan = planned(lengths, topology, cost, ties, random_prefixes(lengths, draw))
        assert plan.predicted_seconds <= plain.predicted_seconds * (1 + 1e-12)
        assert plan.lower_bound_seconds <= plain.predicted_seconds * (1 + 1e-12)
        sharing += plan.shared_tokens > 0
    assert sharing >= 5


def groups(prompts, prompt, lengths, system=0):
    """So many prompts with answers of these lengths, and their tree."""
    shared = [n for _ in range(prompts) for n in (system, *[prompt - 1] * (len(lengths) - 1))]
    prefixes = Prefixes(range(len(shared)), [0, *shared[1:]])
    return [prompt + n for n in lengths] * prompts, prefixes


def test_a_prompt_is_computed_once_where_its_answers_fit_beside_it():
    lengths, prefixes = groups(16, 8000, [1000] * 8)
    topology = Topology(8, max_tokens_per_rank=16_384)
    plan = planned(lengths, topology, LLAMA, None, prefixes)
    assert plan.shared_tokens == 16 * 7 * 7999
    assert plan.predicted_seconds <= 1.02 * plan.lower_bound_seconds
    assert plan.digest != plan_batch(lengths, topology, LLAMA, np.arange(128) // 8).digest


def test_a_tree_that_fits_no_group_repeats_its_prompt_as_seldom_as_it_can():
    lengths, prefixes = groups(1, 4000, [1000] * 20)
    plan = planned(lengths, Topology(1), LLAMA, None, prefixes)
    assert [len(mb.samples) for mb in plan.microbatches] == [4] * 5


def test_trees_are_cut_between_prompts_and_keep_their_system_prompt():
    lengths, prefixes = groups(6, 2900, [100] * 4, system=1000)
    plan = planned(lengths, Topology(1), LLAMA, None, prefixes)
    assert [mb.samples for mb in plan.microbatches] == [tuple(range(12)), tuple(range(12, 24))]


def test_a_tree_is_divided_among_ranks_that_would_otherwise_idle():
    lengths, prefixes = groups(1, 1000, [2000] * 8)
    topology = Topology(4, max_tokens_per_rank=32_768, max_cp_size=1)
    plan = planned(lengths, topology, LLAMA, None, prefixes)
    assert [len(mb.samples) for mb in plan.microbatches] == [2] * 4


def test_a_tree_stays_out_of_a_ring_that_costs_more_than_it_saves():
    lengths, prefixes = groups(8, 400, [7000] * 8)
    topology, slow = Topology(8, ranks_per_node=1), replace(LLAMA, hop_per_token_across_nodes=1e-4)
    assert planned(lengths, topology, slow, None, prefixes).shared_tokens == 0


def test_a_prefix_too_short_to_repay_its_merge_changes_nothing():
    lengths, prefixes = groups(4, 10, [900, 700, 800])
    topology = Topology(2)
    assert plan_batch(lengths, topology, LLAMA, prefixes=prefixes) == plan_batch(
        lengths, topology, LLAMA
    )


def test_a_tie_may_fit_only_because_it_shares():
    lengths, prefixes = groups(1, 7000, [500, 600])
    assert planned(lengths, Topology(1), LLAMA, [0, 0], prefixes).shared_tokens == 6999
    with pytest.raises(InputError, match="fit no group"):
        plan_batch(lengths, Topology(1), LLAMA, [0, 0], prefixes=Prefixes([0, 1], [0, 3000]))


@pytest.mark.parametrize(
    ("order", "shared", "message"),
    [
        ([0, 0, 1], [0, 1, 1], "each of the samples 0 to 2 once"),
        ([0, 1, 2], [0, 1], "each of the samples 0 to 1 once"),
        ([0, 1, 2], [1, 1, 1], "the first sample shares 1"),
        ([0, 1, 2], [0, -1, 1], "shared must be one whole number"),
        ([0, 1.5, 2], [0, 1, 1], "order must be one whole number"),
        ([0, 1], [0, 1], "describe 2 samples, and there are 3"),
        ([2, 0, 1], [0, 1, 3], "samples 0 and 1 share 3 tokens, and the shorter has 3"),
    ],
)
def test_impossible_prefixes_are_refused(order, shared, message):
    with pytest.raises(InputError, match=message):
        plan_batch([9, 3, 10], Topology(2), LLAMA, prefixes=Prefixes(order, shared))
