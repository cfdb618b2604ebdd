"""The start-up check finds a kernel that is wrong only between its tiles."""

from unittest import mock

import torch

from tests.attention import flash_double
from tests.rank_pool import shared_groups
from trainer.attention import AttentionLayer
from trainer.attention.trial import compare_with_dense

RIGHT_SCORES = flash_double._scores


def difference_in_a_ring(broken):
    def scores(q, k, causal, **options):
        found = RIGHT_SCORES(q, k, causal, **options)
        if broken and not causal:  # in the ring's blocks, it skips the third tile of keys
            found[..., 256:384] = -torch.inf
        return found

    with flash_double.cuda_kernel_on_cpu(), mock.patch.object(flash_double, "_scores", scores):
        group, layer = shared_groups([1, 2])[2], AttentionLayer(2, 1, 8)
        return compare_with_dense(None, group, torch.device("cpu"), torch.bfloat16, layer)


def test_each_block_of_a_ring_spans_several_tiles(ranks):
    assert all(each.passed for each in ranks.run(2, difference_in_a_ring, broken=False))
    for each in ranks.run(2, difference_in_a_ring, broken=True):
        assert not each.passed and "its output differs" in str(each)
