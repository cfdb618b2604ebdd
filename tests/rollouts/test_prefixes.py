"""Samples that share prefixes get the outputs and gradients of one sample at a time."""

import functools
import warnings
from bisect import bisect_left
from contextlib import nullcontext
from dataclasses import replace
from unittest import TestCase

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.costs import ModelShape
from scheduler_service.costs.memory import fits
from scheduler_service.planning import CostModel, Topology
from tests.attention.reference import dense_attention
from tests.prefix_trees import VOCABULARY, answers, chat, forests
from tests.rank_pool import shared_groups
from tests.rollouts.cases import assert_close, cp_sizes, fault_of, open_loader
from trainer.attention import attention
from trainer.rollouts import RolloutLoader, Rollouts

LONGEST = 40
COST = CostModel(1.0, 0.01, 0.1, 0.5, 0, 0)
RANDOM = np.random.default_rng(0)
PROMPT = RANDOM.integers(VOCABULARY, size=26)
ONE_TOKEN_BRANCHES = answers(PROMPT, [1, 1, 1, 1], RANDOM)
IDENTICAL = answers(PROMPT, [6], RANDOM) * 3
TURNS = chat([11, 9, 10, 10], RANDOM)
NESTED = [
    row
    for question in ([0] * 9, [1] * 11)
    for row in answers(np.append(PROMPT[:17], question), [3, 8, 1], RANDOM)
]


class Model(nn.Module):
    """A layer with a window, and then a full one, which so reads what shared rows attended to."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 8), nn.Embedding(2 * LONGEST, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 24) for _ in range(2))
        self.head = nn.Linear(8, VOCABULARY)
        self.double()

    def forward(self, tokens, positions, attend):
        hidden = self.tokens(tokens) + self.positions(positions)
        for layer, window in zip(self.layers, (7, None), strict=True):
            q, k, v = layer(hidden).view(-1, 3, 2, 4).unbind(1)
            hidden = (hidden + attend(q, k, v, window=window).flatten(1)).tanh()
        return self.head(hidden)


def whole_attention(q, k, v, window):
    return dense_attention(*(t.transpose(0, 1) for t in (q, k, v)), window=window).transpose(0, 1)


def rollouts_of(rows, tied=False):
    random = torch.Generator().manual_seed(0)
    noise = functools.partial(torch.randn, generator=random, dtype=torch.float64)
    return Rollouts(
        *zip(*rows, strict=True),
        per_token={"old": [noise(len(row.tokens)) for row in rows]},
        per_sample={"advantage": noise(len(rows))},
        ties=np.arange(len(rows)) // 2 if tied else None,
    )


def one_at_a_time(batch):
    """A loss on tokens and one on each sample's sum, as PPO and DPO have."""
    model, loss, found = Model(), 0, {"log_probs": [], "logits": []}
    fields = batch.tokens, batch.loss_masks, batch.per_token["old"], batch.per_sample["advantage"]
    for tokens, mask, old, advantage in zip(*fields, strict=True):
        tokens, mask = torch.tensor(tokens), torch.tensor(mask)[1:]
        logits = model(tokens, torch.arange(len(tokens)), whole_attention)
        log_probs = -cross_entropy(logits[:-1], tokens[1:], reduction="none") * mask
        loss = loss + ((log_probs - old[1:]).exp() * advantage)[mask].sum()
        loss = loss + logsigmoid(log_probs.sum() * advantage)
        found["log_probs"].append(torch.cat([log_probs.new_zeros(1), log_probs.detach()]))
        found["logits"].append(logits.detach())
    return found | {"gradients": list(torch.autograd.grad(loss, list(model.parameters())))}


@functools.cache
def loader_for(kind):
    ranks = dist.get_world_size()
    limits = {
        "small": {"max_tokens_per_rank": 2 * -(-(LONGEST + 8) // (2 * ranks))},
        "ring": {"max_tokens_per_rank": 128, "min_cp_size": ranks, "pack_multiple": 8},
        "lockstep": {"max_tokens_per_rank": 96, "sync": "lockstep", "sample_multiple": 2},
    }
    topology = Topology(ranks, **limits[kind])
    return RolloutLoader(topology, COST, groups=shared_groups(topology.cp_sizes))


def update(batch, kind):
    model, found = DistributedDataParallel(Model()), {"log_probs": [], "logits": []}
    step = loader_for(kind).plan(batch, share_prefixes=True)
    for mb in step:
        with nullcontext() if mb.is_last else model.no_sync():
            logits = model(mb.tokens, mb.positions, functools.partial(attention, layout=mb.layout))
            log_probs = -cross_entropy(logits, mb.labels, reduction="none")
            ratio = (log_probs - mb.at_labels("old")).exp()
            loss = (ratio * mb.at_labels("advantage"))[mb.loss_mask].sum()
            sums = mb.sum_per_sample(log_probs, where=mb.loss_mask)
            loss = loss + logsigmoid(sums * mb.per_sample("advantage")).sum()
            (loss * dist.get_world_size()).backward()
        found["log_probs"].append(log_probs)
        found["logits"].append(logits)
    return {
        "log_probs": step.gather_at_labels(found["log_probs"]),
        "logits": step.gather_at_tokens(found["logits"]),
        "gradients": [parameter.grad for parameter in model.parameters()],
    }, step.plan


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@given(forests(LONGEST), st.sampled_from(["small", "ring", "lockstep"]), st.booleans())
@example(ONE_TOKEN_BRANCHES, "ring", False)
@example(IDENTICAL, "small", False)
@example(TURNS, "ring", False)
@example(NESTED, "lockstep", True)
@settings(max_examples=6, deadline=None, derandomize=True)
def test_outputs_and_raw_gradients_equal_those_of_one_sample_at_a_time(
    ranks, size, rows, kind, tied
):
    batch = rollouts_of(rows, tied and kind != "small")
    expected = one_at_a_time(batch)
    for found, plan in ranks.run(size, update, batch, kind):
        assert_close(found, expected)
        if any(rows is known for known in (ONE_TOKEN_BRANCHES, IDENTICAL, TURNS, NESTED)):
            assert plan.shared_tokens


def sums_and_timings(rows):
    step = loader_for("ring").plan(rollouts_of(rows), share_prefixes=True)
    with pytest.warns(UserWarning, match="will fail in a step .* shared_labels="):
        sums = [mb.sum_per_sample(mb.tokens + 1, where=~mb.padding_mask) for mb in step]
    owned = [sample for mb in step for sample in mb.owned_samples]
    return step.gather_per_sample(sums), owned, step.plan, step.progress().microbatches


def test_a_shared_row_counts_in_the_sum_of_every_sample_and_once_in_the_timings(ranks):
    rows = [NESTED[n] for n in (3, 0, 4, 1, 5, 2)]
    (sums, owned, plan, timings), *_ = ranks.run(2, sums_and_timings, rows)
    assert sums.tolist() == [(row.tokens + 1).sum() for row in rows]
    (microbatch,), (timing,) = plan.microbatches, timings
    assert owned == list(range(6)) != list(microbatch.prefixes.order)
    real = sum(len(row.tokens) for row in rows)
    assert timing.tokens == real - plan.shared_tokens + plan.padding_tokens
    assert plan.shared_tokens == 16 + 2 * 24 + 2 * 24


def sums_over_turns():
    """One rank has the chat, and the other a sample that shares nothing."""
    batch = rollouts_of([*TURNS, *answers(PROMPT[:3], [38], np.random.default_rng(1))])
    step, found = loader_for("lockstep").plan(batch, share_prefixes=True), {}
    (mb,) = step
    for whose, values in ("all", mb.tokens + 1), ("owner", mb.labels.clamp(min=-1) + 1):
        sums = mb.sum_per_sample(values, ~mb.padding_mask, shared_labels=whose)
        found[whose] = step.gather_per_sample([sums]).tolist()[:-1]
    faults = fault_of(mb.sum_per_sample, mb.tokens, ~mb.padding_mask), fault_of(mb.at_tokens, "old")
    return found, faults, mb.layout.prefixes is None


def test_a_sum_over_another_samples_labels_must_say_whose_they_are_on_every_rank(ranks):
    found, faults, unshared = zip(*ranks.run(2, sums_over_turns), strict=True)
    assert found[0]["all"] == [(tokens + 1).sum() for tokens, _ in TURNS]
    assert found[0]["owner"] == [(tokens + 1)[mask].sum() for tokens, mask in TURNS]
    assert sorted(unshared) == [False, True]
    assert all("shared_labels=" in sums and "no one value" in field for sums, field in faults)


def warnings_where_nothing_is_shared(share_prefixes):
    (mb,) = loader_for("ring").plan(rollouts_of(IDENTICAL[:1]), share_prefixes=share_prefixes)
    with warnings.catch_warnings(record=True, action="always") as caught:
        mb.sum_per_sample(mb.tokens, ~mb.padding_mask)
    return ["shared_labels=" in str(each.message) for each in caught]


def test_such_a_sum_warns_from_the_first_step_whatever_that_shares(ranks):
    assert ranks.run(1, warnings_where_nothing_is_shared, True) == [[True]]
    assert ranks.run(1, warnings_where_nothing_is_shared, False) == [[]]


def warnings_without_masks():
    with open_loader() as loader, TestCase().assertLogs("trainer.rollouts") as logs:
        for _ in range(2):
            loader.plan(Rollouts([PROMPT[:9]] * 2), share_prefixes=True)
    return logs.output


def test_without_masks_a_warning_says_once_that_nothing_is_shared(ranks):
    ((warning,),) = ranks.run(1, warnings_without_masks)
    assert "shares nothing" in warning


def warnings_about_memory():
    """The device has just enough memory for packs that share nothing."""
    sizes = {"hidden_size": 512, "intermediate_size": 1, "num_hidden_layers": 1, "vocab_size": 8}
    shape = ModelShape.from_config({"model_type": "llama", "num_attention_heads": 8, **sizes})
    topology, batch = Topology(1, max_tokens_per_rank=8192), rollouts_of(IDENTICAL)
    with RolloutLoader(topology, model=shape, groups=shared_groups((1,))) as loader:
        setup = loader.runtime._setup

        def with_memory(size):
            return replace(setup, hardware=replace(setup.hardware, memory_bytes=size))

        least = bisect_left(range(1, 2**40), True, key=lambda size: fits(with_memory(size))) + 1
        loader.runtime._setup = with_memory(least)
        with TestCase().assertNoLogs("trainer.sizing", "WARNING"):
            loader.plan(batch)
        with TestCase().assertLogs("trainer.sizing", "WARNING") as logs:
            for _ in range(2):
                loader.plan(batch, share_prefixes=True)
    return logs.output


def test_a_warning_says_once_that_the_budget_fits_only_without_sharing(ranks):
    ((warning,),) = ranks.run(1, warnings_about_memory)
    assert "with shared prefixes" in warning and "lower the tokens per rank to " in warning


def predicted_tokens(rows):
    batch = rollouts_of(rows)
    batch.per_token["ids"] = batch.tokens
    step = loader_for("ring").plan(batch, share_prefixes=True)
    return step.gather_at_labels(mb.at_labels("ids") for mb in step), step.plan.shared_tokens


def test_where_prompts_part_each_sample_gets_the_output_about_its_own_next_token(ranks):
    ((gathered, shared),) = ranks.run(1, predicted_tokens, NESTED)
    assert [each[1:].tolist() for each in gathered] == [row.tokens[1:].tolist() for row in NESTED]
    assert shared == 16 + 2 * 25 + 2 * 27


def misuse():
    batch = rollouts_of(IDENTICAL)
    batch.per_token["same"] = batch.tokens
    with open_loader({"min_cp_size": 4}) as loader:
        unlike = fault_of(loader.plan, batch, share_prefixes=dist.get_rank() == 1)
        step = loader.plan(batch, share_prefixes=True)
        (mb,) = step
        assert cp_sizes(step) == {4} and mb.at_tokens("same").equal(mb.tokens)
        return unlike, fault_of(mb.at_tokens, "old"), fault_of(mb.at_tokens, "advantage")


def test_ranks_must_agree_and_a_models_input_must_be_alike_on_shared_rows(ranks):
    for unlike, *fields in ranks.run(4, misuse):
        assert "rank 1 called plan(forward_only=False, share_prefixes=True)" in unlike
        assert all("has no one value on a shared prefix" in fault for fault in fields)
