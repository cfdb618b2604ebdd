"""Each family of models is exact on shared prefixes, or says on every rank why it is not."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification

from scheduler_service.costs import Settings
from scheduler_service.data import Row
from scheduler_service.planning import CostModel
from tests.huggingface.families import FAMILIES, RECURRENT, make_family
from tests.huggingface.models import make_config, make_model
from tests.huggingface.reference import assert_close
from tests.huggingface.test_families import arithmetic, world_mesh
from tests.prefix_trees import answers, chat
from tests.rank_pool import shared_groups
from tests.rollouts.cases import fault_of
from tests.rollouts.test_prefixes import loader_for
from tests.training.harness import whole
from trainer.huggingface import PackedCausalLM
from trainer.rollouts import RolloutLoader, Rollouts
from trainer.runtime import set_up

RANDOM = np.random.default_rng(0)
SYSTEM = RANDOM.integers(3, 64, size=19)
ROWS = [
    *answers(np.append(SYSTEM, [5] * 14), [9, 1, 4], RANDOM, 64),
    *answers(np.append(SYSTEM, [7] * 3), [30], RANDOM, 64),
    *chat([12, 15, 9], RANDOM, 64),
]
REFUSED = dict.fromkeys([*RECURRENT, "qwen3_5"], "recurrent layers") | {"phi3": "longrope"}
FAST = ["gpt_oss", "lfm2", "phi3"]


def step_of(rows, kind="ring", share_prefixes=True):
    return loader_for(kind).plan(Rollouts(*zip(*rows, strict=True)), share_prefixes=share_prefixes)


def summed_gradients(model):
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    for gradient in gradients.values():
        dist.all_reduce(gradient)
    model.zero_grad()
    return gradients


def one_at_a_time(family, rows=ROWS):
    model, log_probs = make_family(family), []
    with arithmetic(model, wide=True):
        for tokens, mask in (map(torch.from_numpy, row) for row in rows):
            logits = model(input_ids=tokens[None], use_cache=False).logits[0].double()
            losses = cross_entropy(logits[:-1], tokens[1:], reduction="none") * mask[1:]
            log_probs += [losses.new_zeros(1), -losses]
        (-torch.cat(log_probs).sum()).backward()
    expected = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    return expected | {"log_probs": torch.cat(log_probs)}


def shared_update(family):
    model = make_family(family)
    with arithmetic(model, wide=True):
        packed, step = PackedCausalLM(model, balance="none"), step_of(ROWS)
        assert packed.can_share_prefixes and step.plan.shared_tokens > 100
        log_probs = [packed(mb, returns="log_probs").log_probs for mb in step]
        (-sum(each.sum() for each in log_probs)).backward()
    return summed_gradients(model) | {"log_probs": torch.cat(step.gather_at_labels(log_probs))}


def refusal(family):
    """One rank has the only pack that shares anything."""
    packed = PackedCausalLM(make_family(family))
    step = step_of([*ROWS[:2], Row(np.arange(46), np.ones(46, bool))], "lockstep")
    assert not packed.can_share_prefixes
    return fault_of(packed, step.microbatches[0]), step.microbatches[0].layout.prefixes is None


@pytest.mark.parametrize(
    "family", [f if f in FAST else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_a_family_is_exact_or_refused(ranks, family):
    if family in REFUSED:
        faults, unshared = zip(*ranks.run(2, refusal, family), strict=True)
        assert all(f"cannot share prefixes, since it has {REFUSED[family]}" in f for f in faults)
        assert sorted(unshared) == [False, True]
        return
    found, _ = ranks.run(2, shared_update, family)
    assert_close(found, one_at_a_time(family), 1e-10)


def sharded_update(family, rows):
    model = make_family(family)
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=world_mesh())
    runtime = set_up(
        model,
        Settings(sharding="fsdp", precision="fp64", recompute_policy="planned"),
        cost=CostModel(1.0, 0.01, 0.1, 20, 0, 0, recompute_layer_share=0.2),
        groups=shared_groups([1, 2, 4]),
        max_tokens_per_rank=48,
        recompute_budgets=(8, 24, 48),
        recompute_by_round=True,
    )
    with runtime, arithmetic(model, wide=True):
        packed, log_probs = PackedCausalLM(model, runtime=runtime).train(), []
        batch = Rollouts(*zip(*rows, strict=True))
        step = RolloutLoader(runtime=runtime).plan(batch, share_prefixes=True)
        for mb in step:
            log_probs.append(packed(mb, returns="log_probs").log_probs)
            (-log_probs[-1].sum() * dist.get_world_size()).backward()
        found = {"log_probs": torch.cat(step.gather_at_labels(log_probs))}
    return found | {name: whole(p.grad) for name, p in model.named_parameters()}, step.plan


@pytest.mark.slow
def test_ranks_that_share_and_ranks_that_do_not_keep_in_step_under_fsdp_and_recompute(ranks):
    rows = [*ROWS, Row(np.arange(46), np.ones(46, bool))]
    (found, plan), *_ = ranks.run(4, sharded_update, "gemma3_text", rows)
    first = [mb for mb in plan.microbatches if mb.round == 0]
    assert {mb.prefixes is None for mb in first} == {False, True}
    assert any(mb.prefixes and mb.cp_size > 1 and mb.recompute.layers for mb in plan.microbatches)
    assert_close(found, one_at_a_time("gemma3_text", rows), 1e-10)


def router_losses(family):
    model, results = make_model(family).double(), []
    model.set_experts_implementation("eager")
    packed = PackedCausalLM(model, balance_weight=0.5, z_weight=0.1)
    for share_prefixes in True, False:
        loss = sum(packed(mb).router_loss for mb in step_of(ROWS, "ring", share_prefixes))
        loss.backward()
        dist.all_reduce(loss := loss.detach())
        results.append(summed_gradients(model) | {"loss": loss})
    return results


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_router_losses_count_a_shared_token_for_each_of_its_samples(ranks, family):
    assert_close(*ranks.run(2, router_losses, family)[0])


def make_judge(pad_token):
    torch.manual_seed(0)
    config = make_config("qwen3", num_labels=1, pad_token_id=pad_token)
    return AutoModelForSequenceClassification.from_config(config).double().eval()


@torch.no_grad()
def rewards(pad_token, rows=ROWS, kind="ring"):
    judge, step = PackedCausalLM(make_judge(pad_token)), step_of(rows, kind)
    scores = [judge(mb, returns="rewards").rewards[:, 0] for mb in step]
    return step.gather_per_sample(
        mb.sum_per_sample(own, ~mb.padding_mask, shared_labels="all")
        for mb, own in zip(step, scores, strict=True)
    )


@torch.no_grad()
def test_each_sample_gets_its_own_reward_unless_that_would_lie_on_a_shared_row(ranks):
    judge = make_judge(64 - 1)
    expected = torch.cat([judge(torch.from_numpy(row.tokens)[None]).logits[0] for row in ROWS])
    assert_close({"rewards": ranks.run(2, rewards, 64 - 1)[0]}, {"rewards": expected})
    padded = Row(np.append(SYSTEM, [5] * 15), ROWS[1].loss_mask)
    rows = [ROWS[0], padded, Row(np.arange(46), np.ones(46, bool))]  # the last has its own rank
    for fault in ranks.run(2, fault_of, rewards, 5, rows, "lockstep"):
        assert "where its reward is read, lies in a shared prefix" in fault
