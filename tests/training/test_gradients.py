"""Packing never changes the mathematics."""

import pytest

from tests.training.harness import (
    SMALL,
    all_weights,
    assert_matches,
    cp_sizes_used,
    job_flags,
    make_documents,
    mixed_lengths,
    run_first_step,
    words,
)
from tests.training.reference import Reference

CAP = 24
TENSOR = "--tensor-model-parallel-size 2"
SEQUENCE = f"{TENSOR} --sequence-parallel"
PIPELINE = "--pipeline-model-parallel-size 2"
FSDP = "--use-torch-fsdp2"
OPTIMIZER = "--use-distributed-optimizer"
EXPERTS = "--num-experts 4 --moe-z-loss-coeff 0.003"
EXPERT_PARALLEL = f"{EXPERTS} --expert-model-parallel-size 2"
MTP = "--mtp-num-layers 2"
RECOMPUTE = "--recompute-activations"
KEEP = "--recompute-policy keep-attention"
PLANNED = "--recompute-policy planned"
FAST = "--performance-mode"


@pytest.fixture
def check(ranks, tmp_path):
    def check(world, documents, flags="", cap=CAP, tolerance=1e-9, model=SMALL):
        argv = words(job_flags(tmp_path, documents, cap=cap), model, flags)
        outcomes = ranks.run(world, run_first_step, argv)
        packs = None
        if "-type aux_loss" in flags:
            packs = {tuple(rows) for each in outcomes for _, rows in each.microbatches if rows}
        weights = {name: value.double() for name, value in all_weights(outcomes).items()}
        check.reference = Reference(weights, top_k=1 if "topk 1" in flags else 2)
        expected = check.reference.step(documents, packs=packs, z=0.003 * ("z-loss" in flags))
        assert_matches(outcomes, *expected, tolerance)
        return outcomes

    return check


@pytest.mark.parametrize(
    ("world", "recompute"),
    [
        (1, RECOMPUTE),
        (2, ""),
        (3, ""),
        (4, ""),
        (4, RECOMPUTE),
        pytest.param(6, RECOMPUTE, marks=pytest.mark.slow),
    ],
)
def test_mixed_cp_sizes_match_one_document_at_a_time(check, world, recompute):
    outcomes = check(world, make_documents(mixed_lengths(world, CAP)), recompute)
    assert cp_sizes_used(outcomes) >= {1, world}


@pytest.mark.parametrize(
    ("world", "places", "flags"),
    [
        (4, 4, FAST),
        (4, 4, FSDP),
        (3, 3, f"{FSDP} {RECOMPUTE} {FAST}"),
        (4, 4, f"{MTP} {KEEP}"),
        (4, 4, f"{MTP} {FSDP} {EXPERTS} {RECOMPUTE}"),
        (4, 4, f"{EXPERTS} --moe-router-topk 1"),
        (4, 4, f"{EXPERTS} --moe-router-load-balancing-type aux_loss"),
        (4, 4, EXPERT_PARALLEL),
        (4, 4, f"{EXPERT_PARALLEL} --moe-router-load-balancing-type aux_loss {RECOMPUTE} {FAST}"),
        (4, 4, f"{EXPERTS} --expert-model-parallel-size 4 {MTP}"),
        (4, 2, f"{TENSOR} {MTP} {FAST}"),
        (4, 2, f"{TENSOR} {FSDP}"),
        (4, 2, f"{SEQUENCE} {RECOMPUTE}"),
        (4, 2, f"{SEQUENCE} {FSDP} {MTP} {EXPERT_PARALLEL}"),
        (4, 2, f"{SEQUENCE} {EXPERTS} --moe-router-load-balancing-type aux_loss {FAST}"),
        (4, 2, f"{PIPELINE} {KEEP}"),
        (4, 2, f"{PIPELINE} {EXPERT_PARALLEL} {RECOMPUTE} {FAST}"),
        pytest.param(8, 2, f"{TENSOR} {PIPELINE}", marks=pytest.mark.slow),
        pytest.param(8, 2, f"{SEQUENCE} {PIPELINE} {EXPERT_PARALLEL}", marks=pytest.mark.slow),
        pytest.param(
            8, 2, "--pipeline-model-parallel-size 4 --num-layers 4", marks=pytest.mark.slow
        ),
    ],
)
def test_every_layout_matches_with_mixed_cp_sizes(check, world, places, flags):
    outcomes = check(world, make_documents(mixed_lengths(places, CAP)), flags)
    assert cp_sizes_used(outcomes) >= {1, places}


@pytest.mark.parametrize(
    ("domain", "flags"),
    [
        (4, ""),
        (4, FSDP),
        (4, f"{EXPERT_PARALLEL} {FSDP}"),
        (2, PIPELINE),
        pytest.param(4, f"{OPTIMIZER} {MTP}", marks=pytest.mark.slow),
        pytest.param(2, f"{SEQUENCE} {EXPERT_PARALLEL}", marks=pytest.mark.slow),
    ],
)
def test_planned_recompute_matches_with_mixed_choices_and_cp_sizes(check, domain, flags):
    documents = make_documents([*mixed_lengths(domain, 64), 30, 17, 9, 8, 6, 5, 41, 12])
    outcomes = check(4, documents, f"--num-layers 4 {PLANNED} {flags}", cap=64)
    assert cp_sizes_used(outcomes) >= {1, domain}
    assert len({choice for each in outcomes for choice in each.recomputes}) >= 2


@pytest.mark.parametrize(
    "flags", ["", FAST, FSDP, OPTIMIZER, MTP, EXPERT_PARALLEL, SEQUENCE, PIPELINE]
)
def test_a_rank_with_no_samples_still_takes_part(check, flags):
    outcomes = check(4, make_documents([10], supervised=1), flags)
    assert any(not any(rows for _, rows in outcome.microbatches) for outcome in outcomes)


@pytest.mark.parametrize("flags", ["", FSDP, "--expert-model-parallel-size 4"])
def test_an_expert_with_no_tokens(check, flags):
    check(4, make_documents([3, 2], supervised=1), f"--num-experts 16 {flags}")
    assert all(len(used) < 16 for used in check.reference.experts_used.values())


@pytest.mark.parametrize(
    ("lengths", "cp_size"),
    [([698], 4), ([2999], 4), ([9, 8, 8, 12, 8, 12], 2), ([2], 8), ([5, 5, 5], 2)],
)
def test_a_fixed_cp_size_with_padded_and_empty_chunks(check, lengths, cp_size):
    fixed = f"--sequence-packing-scheduler dp_balanced --context-parallel-size {cp_size}"
    outcomes = check(cp_size, make_documents(lengths, supervised=1), fixed, cap=1024)
    assert cp_sizes_used(outcomes) == {cp_size}


@pytest.mark.parametrize("length", [10, 3000])
def test_idle_ranks_join_the_reduction(check, length):
    outcomes = check(8, make_documents([length]), cap=1024)
    assert cp_sizes_used(outcomes) == {1 if length == 10 else 4}


@pytest.mark.parametrize("world", [1, 4])
def test_the_summed_loss_is_divided_by_the_global_count(check, world):
    # The reference divides by the 4,140 targets; a mean of means would weigh the short ones more.
    check(world, make_documents([4096, 16, 16, 16], supervised=1), "--num-layers 1", 4096 // world)


def test_a_step_with_no_supervised_token_is_finite_and_zero(check):
    outcomes = check(2, make_documents([40, 9, 1], supervised=0))
    assert all(outcome.logged == {"loss": 0} and outcome.norm == 0 for outcome in outcomes)


def test_a_rank_with_no_supervised_token(check):
    outcomes = check(2, make_documents([20], supervised=0) + make_documents([21]))
    assert sorted(rows for each in outcomes for _, rows in each.microbatches) == [[0], [1]]


@pytest.mark.parametrize("flags", ["", FSDP, f"{SEQUENCE} {MTP}", f"{PIPELINE} {OPTIMIZER}"])
def test_bfloat16_stays_within_its_rounding(check, flags):
    model = [word for word in SMALL if word != "--fp64"]
    check(4, make_documents(mixed_lengths(2, CAP)), f"--bf16 {flags}", tolerance=0.04, model=model)


def test_weights_depend_on_the_seed_alone(ranks, tmp_path):
    def weights(world, flags):
        argv = words(job_flags(tmp_path, make_documents([9]), cap=CAP), SMALL, EXPERTS, flags)
        return all_weights(ranks.run(world, run_first_step, argv))

    plain, split = weights(1, ""), weights(8, f"{SEQUENCE} {PIPELINE} {EXPERT_PARALLEL}")
    assert plain.keys() == split.keys()
    assert all(plain[name].equal(split[name]) for name in plain)
    assert not plain["head.weight"].equal(weights(1, "--seed 7")["head.weight"])
