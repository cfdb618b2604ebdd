"""The start-up check finds a kernel that is wrong only between its tiles."""

import torch

from scheduler_service.errors import InputError
from tests.attention import flash_double
from tests.rank_pool import shared_groups
from trainer.attention import select_backend


def skip_the_third_tile_in_ring_blocks(version, scores, causal):
    if not causal:
        scores[..., 256:384] = -torch.inf


def verdict_on_flash_attention_2(broken):
    heads = {"heads": 2, "kv_heads": 1, "head_dim": 8}
    with flash_double.cuda_kernel_on_cpu() as gpu:
        gpu.spoil = broken and skip_the_third_tile_in_ring_blocks
        try:
            select_backend("torch", shared_groups([1, 2]), dtype=torch.bfloat16, **heads)
        except InputError as error:
            return str(error)


def test_flash_attention_2_is_checked_on_ring_blocks_of_several_tiles(ranks):
    assert ranks.run(2, verdict_on_flash_attention_2, broken=False) == [None, None]
    (message,) = set(ranks.run(2, verdict_on_flash_attention_2, broken=True))
    assert "FlashAttention 2 failed its check at CP size 2 on rank 0 and 1 more: its out" in message
    assert "No other kernel is left" in message
