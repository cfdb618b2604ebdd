"""The price and the token budget of each recompute choice."""

import itertools
import json
from dataclasses import asdict, replace

import pytest

from scheduler_service.cli.dry_run.comparison import Candidate
from scheduler_service.costs import (
    HARDWARE,
    MODELS,
    Lora,
    Settings,
    forward_only,
    load_cost_file,
    save_cost_file,
)
from scheduler_service.costs.derivation import adapted_cost, cost_of
from scheduler_service.costs.fitting import largest_budget, with_recompute_choices
from scheduler_service.costs.memory import memory_of
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute, Topology
from scheduler_service.planning.cost import prices_recompute


def setup_of(model="qwen3-8b", policy="planned", tokens=32768, **settings):
    settings = Settings(recompute_policy=policy, **{"sharding": "fsdp", **settings})
    topology = Topology(16, 8, tokens, settings.sync, settings.pipeline)
    return with_recompute_choices(Setup(MODELS[model], HARDWARE["h100"], settings, topology))


def test_full_is_the_same_setting_under_either_name():
    assert Settings(recompute_policy="full") == Settings(recompute=True)
    assert replace(Settings(recompute_policy="full"), recompute=False) == Settings()
    with pytest.raises(InputError, match="contradicts --recompute-policy planned"):
        Settings(recompute=True, recompute_policy="planned")
    with pytest.raises(InputError, match="use one of full, keep-attention, planned"):
        Settings(recompute_policy="selective")


def test_keeping_attention_repeats_the_layers_and_nothing_of_attention():
    none, kept, full = (cost_of(setup_of(policy=p)) for p in (None, "keep-attention", "full"))
    assert kept == replace(none, per_token=full.per_token) != none


def test_keeping_attention_costs_its_output_and_log_sum_exp_in_every_layer():
    kept, full = (memory_of(setup_of(policy=p)) for p in ("keep-attention", "full"))
    assert kept.activations - full.activations == 32768 * 36 * (32 * 128 * 2 + 32 * 4)


@pytest.mark.parametrize("model", ["qwen3-8b", "gemma3-12b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("policy", [None, "keep-attention", "full"])
def test_a_planned_choice_costs_what_its_own_policy_does(model, policy):
    options = {"expert": 8} if "a3b" in model else {"lora": Lora(8)}
    own, planned = setup_of(model, policy, **options), cost_of(setup_of(model, **options))
    assert asdict(adapted_cost(planned, own)) == pytest.approx(asdict(cost_of(own)))


@pytest.mark.parametrize("model", ["qwen3-8b", "nemotron-h-8b", "gpt-oss-20b"])
@pytest.mark.parametrize("given", [512, 32768, "auto"])
def test_each_budget_is_the_most_that_takes_no_more_memory_than_full_recompute(model, given):
    """A budget that the user gives is cut by a tenth for this."""
    if given == "auto":
        given = tokens = largest_budget(setup_of(model, "full")).topology.max_tokens_per_rank
    else:
        tokens = int(0.9 * given)
    setup, full = setup_of(model, tokens=given), memory_of(setup_of(model, "full", tokens))
    for layers, budget in enumerate(setup.topology.recompute_budgets):
        both = [memory_of(setup, Recompute(layers), budget + more) for more in (0, 1)]
        at, above, limit = (each.total_bytes - each.ring for each in (*both, full))
        assert at <= limit and (budget == tokens or above > limit)
        assert both[0].total_bytes <= full.total_bytes


def test_a_dry_run_leaves_fixed_cp_no_smaller_budgets_than_dynamic_cp():
    """One CP size takes fewer communicators, so the budget of `auto` is not its own largest."""
    dynamic = with_recompute_choices(largest_budget(setup_of()))
    one_size = replace(dynamic.topology, min_cp_size=16, max_cp_size=16)
    fixed = Candidate(dynamic.topology, cost_of(dynamic), dynamic).on(one_size)
    assert largest_budget(fixed.setup).topology.budgets[-1] > dynamic.topology.budgets[-1]
    assert fixed.topology.recompute_budgets == dynamic.topology.recompute_budgets


@pytest.mark.parametrize("tokens", [1, 2, 8])
def test_a_budget_of_a_few_tokens_still_offers_full_recompute(tokens):
    assert setup_of(tokens=tokens).topology.recompute_choices[-1] == (Recompute(36, True), tokens)


def test_any_mix_of_choices_in_a_pipeline_stays_within_full_recompute():
    """Worked out from bytes for each token: the first of 4 stages has 9 layers."""
    setup = setup_of(sharding="optimizer", pipeline=4)
    choices = setup.topology.recompute_choices
    assert {choice.recompute.layers % 4 for choice in choices} == {0}

    def waiting_and_running(recompute, tokens):
        """A stage holds four microbatches where the same layers alone would hold one."""
        four = memory_of(setup, recompute, 2**20)
        layers = setup.shape.decoder.layers[:9]
        shape = replace(setup.shape, layers=9, decoder=replace(setup.shape.decoder, layers=layers))
        alone = replace(setup, shape=shape, settings=replace(setup.settings, pipeline=1))
        one = memory_of(alone, replace(recompute, layers=recompute.layers // 4), 2**20)
        waiting = (four.activations - one.activations) / 3
        return waiting * tokens / 2**20, (one.activations + one.ring) * tokens / 2**20

    needs = [waiting_and_running(*choice) for choice in choices]
    full = waiting_and_running(Recompute(36, True), 32768)
    for (waiting, _), (_, running) in itertools.product(needs, needs):
        assert 3 * waiting + running <= 3 * full[0] + full[1]


@pytest.mark.parametrize(
    ("settings", "agrees"),
    [
        ({"sharding": "fsdp"}, True),
        ({"sharding": "none", "expert": 8}, True),
        ({"sharding": "none", "expert": 8, "pipeline": 2}, True),
        ({"sharding": "none", "pipeline": 2}, False),
        ({"sharding": "optimizer"}, False),
    ],
)
def test_a_round_agrees_where_ranks_meet_inside_a_layer(settings, agrees):
    assert setup_of("qwen3-30b-a3b", **settings).topology.recompute_by_round == agrees


def test_a_forward_pass_costs_the_same_under_every_policy():
    setups = [setup_of(policy=p) for p in (None, "keep-attention", "full", "planned")]
    costs = [
        forward_only(cost_of(each), settings=each.settings, shape=each.shape) for each in setups
    ]
    assert not prices_recompute(costs[-1])
    for name in ("per_token", "per_token_squared", "per_hop"):
        assert [getattr(c, name) for c in costs] == pytest.approx([getattr(costs[0], name)] * 4)


def test_only_a_file_with_recompute_shares_has_version_3(tmp_path):
    for policy, version in (("keep-attention", 2), ("planned", 3)):
        save_cost_file(tmp_path / "cost.json", cost := cost_of(setup_of(policy=policy)))
        assert json.loads((tmp_path / "cost.json").read_text())["format_version"] == version
        assert load_cost_file(tmp_path / "cost.json") == cost


def test_an_older_file_describes_full_recompute_and_gets_the_models_shares():
    measured = replace(cost_of(setup_of(policy="full")), per_token=2e-4)
    assert adapted_cost(measured, setup_of()) == replace(cost_of(setup_of()), per_token=2e-4)
