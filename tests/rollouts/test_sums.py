"""Losses over whole samples have one process's value and gradients."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from examples import grpo
from tests.rollouts.cases import (
    MIXED,
    assert_close,
    cp_sizes,
    make_policy,
    make_rollouts,
    open_loader,
    plain_log_probs,
)
from tests.training.harness import whole


class Losses(nn.Module):
    """A weight acts on each sample's sum, and the result goes both to the loss and to tokens."""

    def __init__(self):
        super().__init__()
        self.policy = make_policy()
        self.temperature = nn.Parameter(torch.full((4,), 0.02, dtype=torch.float64))

    def forward(self, mb):
        log_probs = grpo.log_probs(self.policy, mb)
        weights = (mb.sum_per_sample(log_probs) * self.temperature.sum()).sigmoid()
        per_sample = (weights * mb.per_sample("advantage")).sum() * mb.sample_scale
        return per_sample + (mb.spread(weights) * log_probs).sum() * mb.loss_scale

    def plain(self, batch):
        targets = max(sum(int(mask[1:].sum()) for mask in batch.loss_masks), 1)
        total = 0
        for tokens, mask, advantage in zip(
            batch.tokens, batch.loss_masks, batch.per_sample["advantage"], strict=True
        ):
            log_prob = plain_log_probs(self.policy, tokens)[mask[1:]].sum()
            weight = (log_prob * self.temperature.sum()).sigmoid()
            total = total + weight * advantage / len(batch) + weight * log_prob / targets
        return total


def run_passes(lengths, wrapper, topology):
    """A forward-only pass and then a full one, as an iteration has."""
    if wrapper == "fsdp":
        model = fully_shard(Losses(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = DistributedDataParallel(Losses())
    batch = make_rollouts(lengths)
    with open_loader(topology) as loader:
        with torch.no_grad():
            scored = sum(model(mb) for mb in loader.plan(batch, forward_only=True))
        step = loader.plan(batch)
        for mb in step:
            with nullcontext() if mb.is_last or wrapper == "fsdp" else model.no_sync():
                model(mb).backward()
    idle = sum(mb.samples is None for mb in step)
    return scored, [whole(p.grad) for p in model.parameters()], cp_sizes(step), idle


@pytest.mark.parametrize(
    ("lengths", "wrapper", "topology", "sizes"),
    [
        (MIXED, "ddp", {}, {1, 2, 4}),
        (MIXED, "fsdp", {"sync": "lockstep"}, {1, 2, 4}),
        ([21], "ddp", {}, {2}),
        ([21], "fsdp", {"sync": "lockstep"}, {2}),
        ([1], "ddp", {}, {1}),
        ([2, 7, 5], "ddp", {"min_cp_size": 4, "pack_multiple": 16}, {4}),
    ],
)
def test_sample_losses_match_one_process(ranks, lengths, wrapper, topology, sizes):
    model = Losses()
    loss = model.plain(make_rollouts(lengths))
    expected = list(torch.autograd.grad(loss, list(model.parameters())))

    outcomes = ranks.run(4, run_passes, lengths, wrapper, topology)
    assert_close(sum(scored for scored, *_ in outcomes) / 4, loss.detach())
    for _, gradients, used, _ in outcomes:
        assert used == sizes
        assert_close(gradients, expected)
    if len(lengths) == 1:
        assert sum(idle for *_, idle in outcomes) >= 2


def sum_several_kinds():
    with open_loader() as loader:
        step = loader.plan(make_rollouts(MIXED))

        def sums(values_of, everywhere=False):
            return step.gather_per_sample(
                mb.sum_per_sample(values_of(mb), mb.tokens >= 0 if everywhere else None)
                for mb in step
            )

        def narrow(mb):
            ones = torch.full((len(mb.tokens), 2), 1 + 2**-7, dtype=torch.bfloat16)
            return ones.masked_fill(mb.padding_mask[:, None], torch.nan)

        return sums(lambda mb: mb.loss_mask), sums(narrow, everywhere=True)


def test_sums_skip_padding_and_add_up_in_a_wide_type(ranks):
    masks = make_rollouts(MIXED).loss_masks
    for counts, narrow in ranks.run(4, sum_several_kinds):
        assert counts.dtype == torch.int64
        assert counts.tolist() == [int(mask[1:].sum()) for mask in masks]
        assert narrow.dtype == torch.float32
        assert narrow.tolist() == [[n * (1 + 2**-7)] * 2 for n in MIXED]
