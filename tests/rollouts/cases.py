"""Batches, loaders and a one-process policy, shared by the tests of rollouts."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F

from examples import grpo
from scheduler_service.errors import DyncpError
from scheduler_service.planning import Topology
from tests.rank_pool import shared_groups
from tests.training.harness import DEAR_RINGS
from trainer.rollouts import RolloutLoader, Rollouts

CAP = 16
MIXED = [5, 61, 1, 27, 2, 15, 14, 3, 13, 12, 11, 9]  # on 4 ranks: groups of 4, 2 and 1


def make_rollouts(lengths, seed=0):
    """The third sample, if any, has nothing to train on."""
    random = torch.Generator().manual_seed(seed)
    tokens = [torch.randint(grpo.VOCABULARY, (n,), generator=random) for n in lengths]
    masks = [torch.arange(n) >= (n if i == 2 else n // 3) for i, n in enumerate(lengths)]
    advantages = torch.randn(len(lengths), generator=random, dtype=torch.float64)
    return Rollouts(tokens, masks, per_sample={"advantage": advantages})


@contextmanager
def open_loader(topology=None, **options):
    topology = Topology(dist.get_world_size(), max_tokens_per_rank=CAP, **topology or {})
    groups = shared_groups(topology.cp_sizes)
    with RolloutLoader(topology, DEAR_RINGS, groups=groups, **options) as loader:
        yield loader


def cp_sizes(step):
    return {mb.cp_size for mb in step.plan.microbatches}


def fault_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except DyncpError as error:
        return f"{type(error).__name__}: {error}"
    return "no fault"


def make_policy(seed=0):
    torch.manual_seed(seed)
    return grpo.Policy().double()


def plain_log_probs(policy, tokens):
    """Of tokens[1:], with attention written out on one unpacked sample."""
    q, k, v = (
        part.view(len(tokens), grpo.HEADS, -1).transpose(0, 1)
        for part in policy.qkv(policy.embedding(tokens)).chunk(3, -1)
    )
    scores = q @ k.mT / q.size(-1) ** 0.5
    future = torch.ones(len(tokens), len(tokens), dtype=torch.bool).triu(1)
    mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
    logits = policy.head(mixed.transpose(0, 1).flatten(1))
    return F.log_softmax(logits[:-1], -1).gather(1, tokens[1:, None])[:, 0]


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-10, atol=1e-12)
