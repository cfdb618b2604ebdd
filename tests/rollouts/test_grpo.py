import contextlib
import io
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from examples import grpo
from tests.rollouts.cases import (
    assert_close,
    cp_sizes,
    make_policy,
    make_rollouts,
    open_loader,
    plain_log_probs,
)

LENGTHS_BY_RANK = [[61, 5, 3], [27, 2], [], [15, 14, 13, 12, 11, 9, 4]]


def own_rollouts(rank):
    rollouts = make_rollouts(LENGTHS_BY_RANK[rank], seed=rank)
    for mask in rollouts.loss_masks:
        mask[-1] = True  # an answer is never empty
    return rollouts


def one_update():
    with open_loader() as loader:
        batch = loader.share(own_rollouts(dist.get_rank()))
        grpo.add_log_probs(batch, loader, old=make_policy(1), reference=make_policy(2))
        model = DistributedDataParallel(make_policy(0))
        step = loader.plan(batch)
        grpo.backward(model, step)
    return batch.per_token, [p.grad for p in model.parameters()], cp_sizes(step)


def test_log_probabilities_and_gradients_match_one_process(ranks):
    policy, old_policy, reference_policy = map(make_policy, range(3))
    losses, old_rows, ratios = [], [], []
    for own in map(own_rollouts, range(4)):
        for tokens, mask, advantage in zip(
            own.tokens, own.loss_masks, own.per_sample["advantage"], strict=True
        ):
            with torch.no_grad():
                old = plain_log_probs(old_policy, tokens)
                reference = plain_log_probs(reference_policy, tokens)
            new = plain_log_probs(policy, tokens)
            ratio = (new - old).exp()
            gain = torch.min(ratio * advantage, ratio.clip(0.8, 1.2) * advantage)
            divergence = (reference - new).exp() - (reference - new) - 1
            losses.append((grpo.KL_WEIGHT * divergence - gain)[mask[1:]].mean())
            old_rows.append(torch.cat([torch.zeros(1), old * mask[1:]]))
            ratios += ratio[mask[1:]].tolist()
    expected = torch.autograd.grad(torch.stack(losses).mean(), list(policy.parameters()))
    assert 0.1 < sum(0.8 < ratio < 1.2 for ratio in ratios) / len(ratios) < 0.9  # some clip

    for fields, gradients, sizes in ranks.run(4, one_update):
        assert sizes == {1, 2, 4}
        assert_close(fields["old"], old_rows)
        assert_close(gradients, list(expected))


def run_example():
    """Its `main`, on a process group that exists already and has to stay."""
    with (
        mock.patch.object(sys, "argv", ["grpo.py", "--train-iters", "30"]),
        mock.patch.object(grpo, "dist", mock.Mock(wraps=dist)) as patched,
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        patched.init_process_group = patched.destroy_process_group = mock.Mock()
        grpo.main()
    return output.getvalue()


@pytest.mark.slow
def test_the_example_raises_its_reward(ranks):
    output = ranks.run(4, run_example)[0]
    rewards = [float(text) for text in re.findall(r"reward (\S+)", output)]
    assert len(rewards) == 30
    assert sum(rewards[:3]) / 3 < 0.35
    assert sum(rewards[-5:]) / 5 > 0.8
    assert set(re.findall(r"(\d): \d", output)) == {"1", "2", "4"}
