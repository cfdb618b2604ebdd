"""The fit, on simulated timings whose true constants are known."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from benchmarks.calibration_simulation import calibrate, mean_step, misstated, simulated_timings
from scheduler_service.calibration import Calibrator, Report, fit_cost, observe
from scheduler_service.job import MicrobatchTiming, Progress
from scheduler_service.planning import CostModel, Recompute, Topology, plan_batch
from scheduler_service.planning.packs import microbatch_load
from tests.planning.reference import LLAMA as TRUTH
from tests.planning.reference import RECOMPUTING, pack_seconds

TOPOLOGY = Topology(32)


def random_reports(random, truth=TRUTH, count=300, topology=TOPOLOGY, choices=(None,)):
    """One microbatch in each round, of any shape, timed by the reference formula."""
    timings = [[] for _ in range(TOPOLOGY.ranks)]
    for number in range(count):
        size = int(random.choice([1, 2, 4, 8, 16, 32]))
        samples = int(random.choice([1, 3, 60]))
        lengths = [64 * int(random.integers(1, size * 128 // samples + 1))] * samples
        recompute = choices[number % len(choices)]
        seconds = pack_seconds(lengths, 0, size, topology, truth, recompute)
        shape = (number, 0, size, sum(lengths), float(sum(n * n for n in lengths)))
        load = microbatch_load(lengths, size, topology, truth.window)
        windows = (load.window_squares[0], load.halo_tokens[0])
        for rank in range(size):
            timings[rank].append(MicrobatchTiming(*shape, seconds, 0.0, *windows, recompute))
    return [Report(rank, rank, own) for rank, own in enumerate(timings)]


@pytest.mark.parametrize(
    "prior", [misstated(TRUTH, 4), misstated(TRUTH, 0.25), CostModel(*[0] * 6)]
)
def test_exact_times_give_back_the_true_constants(prior):
    fit = fit_cost(observe(random_reports(np.random.default_rng(0)), TOPOLOGY), prior)
    assert asdict(fit.cost) == pytest.approx(asdict(TRUTH), rel=0.02)
    assert fit.error < 0.005


@pytest.mark.parametrize(
    "terms",
    [
        {},
        {
            "window": 1024,
            "window_per_token_squared": 5e-9,
            "halo_per_token_in_node": 4e-6,
            "halo_per_token_across_nodes": 2e-5,
        },
        {
            "per_exchange": 0.02,
            "exchange_per_token_in_node": 5e-6,
            "exchange_per_token_across_nodes": 3e-5,
        },
        {"weight_traffic": 0.3},
    ],
    ids=["full", "windows", "recurrent", "sharded"],
)
def test_each_kind_of_layer_is_fitted_on_a_two_level_ring(terms):
    topology = replace(TOPOLOGY, ring="two_level")
    truth = replace(TRUTH, hop_per_token_across_nodes=4e-5, **terms)
    wrong = {name: 3 * value for name, value in terms.items() if name != "window"}
    reports = random_reports(np.random.default_rng(5), truth, topology=topology)
    fit = fit_cost(observe(reports, topology), replace(misstated(truth, 0.5), **wrong))
    assert asdict(fit.cost) == pytest.approx(asdict(truth), rel=0.02)


PLANNED = replace(TOPOLOGY, recompute_budgets=(8192,) * 5)
MISPRICED = replace(
    misstated(RECOMPUTING, 2), recompute_layer_share=0.1, recompute_attention_share=0.4
)


@pytest.mark.parametrize("sync", ["free", "lockstep"])
def test_the_price_of_recompute_is_fitted(sync):
    topology, choices = replace(PLANNED, sync=sync), [*map(Recompute, range(5)), Recompute(4, True)]
    reports = random_reports(np.random.default_rng(7), RECOMPUTING, 600, topology, choices)
    fit = fit_cost(observe(reports, topology), MISPRICED)
    assert asdict(fit.cost) == pytest.approx(asdict(RECOMPUTING), rel=0.05)
    assert fit.error < 0.005


@pytest.mark.parametrize("choice", [Recompute(0), Recompute(4), Recompute(4, True), None])
def test_a_single_choice_of_recompute_leaves_its_shares_alone(choice):
    reports = random_reports(np.random.default_rng(8), RECOMPUTING, 100, PLANNED, [choice])
    fit = fit_cost(observe(reports, PLANNED), MISPRICED)
    shares = fit.cost.recompute_layer_share, fit.cost.recompute_attention_share
    assert shares == pytest.approx((0.1, 0.4), abs=0.01)
    assert fit.error < 0.005


def test_noise_gives_no_full_attention_to_a_model_that_has_none():
    truth = CostModel(9e-5, 0, 0.01, 0, 0, 0, 1024, 5e-9, 4e-6, 2e-5, per_exchange=0.02)
    random = np.random.default_rng(6)
    observations = [
        each._replace(seconds=each.seconds * random.lognormal(sigma=0.1))
        for each in observe(random_reports(random, truth), TOPOLOGY)
    ]
    cost = fit_cost(observations, replace(truth, per_token=3e-5)).cost
    ring = (cost.per_token_squared, cost.hop_per_token_in_node, cost.hop_per_token_across_nodes)
    assert ring == (0, 0, 0)
    assert cost.per_token == pytest.approx(truth.per_token, rel=0.1)


def test_outliers_do_not_move_the_fit():
    random = np.random.default_rng(1)
    observations = [
        each._replace(seconds=each.seconds * (30 if random.random() < 0.15 else 1))
        for each in observe(random_reports(random), TOPOLOGY)
    ]
    assert asdict(fit_cost(observations, misstated(TRUTH, 4)).cost) == pytest.approx(
        asdict(TRUTH), rel=0.03
    )


def test_constants_stay_non_negative_when_the_data_asks_otherwise():
    timings = [MicrobatchTiming(n, 0, 1, 100 * n, 1e4 * n * n, 5 - n / 10) for n in range(1, 30)]
    cost = fit_cost(observe([Report(0, 0, timings)], TOPOLOGY), TRUTH).cost
    assert (cost.per_token, cost.per_token_squared) == (0, 0)
    assert 2 < cost.per_microbatch < 5


def test_what_was_never_seen_keeps_the_priors_proportions():
    slower = CostModel(*(3 * value for value in asdict(TRUTH).values()))
    (alone, *_) = random_reports(np.random.default_rng(2), slower)
    fit = fit_cost(observe([alone], TOPOLOGY), TRUTH)  # only groups of one are complete
    assert asdict(fit.cost) == pytest.approx(asdict(slower), rel=1e-6)


def timing(first_rank, cp_size, seconds, wait_seconds=0.0):
    return MicrobatchTiming(0, first_rank, cp_size, 64, 4096.0, seconds, wait_seconds)


def test_waiting_for_a_late_peer_is_left_out_but_an_exposed_transfer_is_not():
    reports = [Report(0, 0, [timing(0, 2, 1.0, 5.25)]), Report(1, 1, [timing(0, 2, 1.0, 0.25)])]
    assert [each.seconds for each in observe(reports, Topology(2))] == [1.25, 1.0]


def test_stages_add_up_and_a_lockstep_round_counts_once():
    stages = [Report(0, 0, [timing(0, 1, 1.0)]), Report(1, 0, [timing(0, 1, 2.0)])]
    (whole,) = observe(stages, Topology(1, sync="pipeline", pipeline_stages=2))
    assert whole.seconds == 3.0
    places = [Report(0, 0, [timing(0, 1, 2.0)]), Report(1, 1, [timing(1, 1, 2.0)])]
    (together,) = observe(places, Topology(2, sync="lockstep"))
    assert (together.seconds, len(together.shapes)) == (2.0, 2)


def batches(random, count):
    return list(np.minimum(1 + random.lognormal(7.5, 1.5, (count, 256)), 131_072).astype(np.int64))


@pytest.mark.parametrize("factor", [4, 0.25])
def test_wrong_constants_recover_within_20_iterations(factor):
    random = np.random.default_rng(3)
    fitted = calibrate(batches(random, 20), TOPOLOGY, TRUTH, misstated(TRUTH, factor), 0.1, random)
    later = batches(random, 6)
    assert fitted.per_token_squared == pytest.approx(TRUTH.per_token_squared, rel=0.15)
    assert mean_step(later, TOPOLOGY, fitted, TRUTH) < 1.02 * mean_step(
        later, TOPOLOGY, TRUTH, TRUTH
    )


def follow(slowdown, iterations=16):
    random, calibrator = np.random.default_rng(4), Calibrator(TOPOLOGY, TRUTH, TOPOLOGY.ranks)
    for iteration, lengths in enumerate(batches(random, iterations)):
        plan = plan_batch(lengths, TOPOLOGY, TRUTH)
        for rank, own in enumerate(simulated_timings(plan, lengths, TOPOLOGY, TRUTH, 0.03, random)):
            own = tuple(replace(t, seconds=t.seconds * slowdown(iteration, rank)) for t in own)
            if reports := calibrator.collect(rank, rank, Progress(iteration, 1, 0, own)):
                calibrator.learn(reports)
    return calibrator


def test_right_constants_are_left_alone_despite_a_slow_start():
    calibrator = follow(lambda iteration, rank: 10 if iteration < 2 else 1)
    assert calibrator.fit.error < 0.04
    assert (calibrator.proposal, calibrator.slow_ranks) == (None, {})


def test_only_a_persistently_slow_rank_is_named():
    def slowdown(iteration, rank):
        return 1.3 if rank == 5 else 4 if rank == 9 and iteration % 4 == 0 else 1

    assert follow(slowdown).slow_ranks == {5: pytest.approx(1.3, rel=0.05)}


def test_a_heavier_stage_is_not_a_slow_rank():
    calibrator = Calibrator(Topology(2, sync="pipeline", pipeline_stages=2), TRUTH, 4)
    for iteration in range(24):
        for world_rank, seconds in enumerate([1.0, 1.0, 1.5, 2.0]):
            progress = Progress(iteration, 1, 0, (timing(world_rank % 2, 1, seconds),))
            if reports := calibrator.collect(world_rank, world_rank % 2, progress):
                calibrator.learn(reports)
    assert list(calibrator.slow_ranks) == [3]


def test_a_silent_rank_holds_back_only_a_few_iterations():
    calibrator = Calibrator(Topology(2), TRUTH, 2)
    released = [calibrator.collect(0, 0, Progress(iteration, 1, 0)) for iteration in range(100)]
    assert sum(reports is not None for reports in released) == 100 - 16


@pytest.mark.parametrize("sync", ["free", "lockstep"])
def test_the_vision_towers_rates_are_fitted(sync):
    """Under lockstep, both ranks report the slower tower's time plus the slower decoder's."""
    truth = replace(TRUTH, per_patch=2e-5, per_patch_squared=3e-9)
    topology, random, timings = Topology(2, sync=sync), np.random.default_rng(0), [[], []]
    for number in range(100):
        tokens, counts, sizes = (random.integers(*n, 2) for n in [(64, 8192), (0, 6), (64, 8192)])
        decoders = np.array([pack_seconds([n], 0, 1, topology, truth) for n in tokens])
        towers = counts * (truth.per_patch * sizes + truth.per_patch_squared * sizes**2)
        seconds = decoders + towers if sync == "free" else [decoders.max() + towers.max()] * 2
        for rank, n in enumerate(tokens):
            timing = MicrobatchTiming(number, rank, 1, n, n * n, seconds[rank])
            patches = counts[rank] * sizes[rank]
            timings[rank].append(
                replace(timing, patches=patches, patch_squares=patches * sizes[rank])
            )
    reports = [Report(rank, rank, own) for rank, own in enumerate(timings)]
    fit = fit_cost(
        observe(reports, topology), replace(truth, per_patch=1e-4, per_patch_squared=1e-9)
    )
    for name in ("per_patch", "per_patch_squared", "per_token", "per_token_squared"):
        assert getattr(fit.cost, name) == pytest.approx(getattr(truth, name), rel=0.02)
