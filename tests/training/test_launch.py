from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from trainer.agreement import RankError
from trainer.app.launch import fresh_prefix


def join(store, present, world_size, seconds=60):
    def one(rank):
        return fresh_prefix(store, rank, world_size, timedelta(seconds=seconds))

    with ThreadPoolExecutor(len(present)) as pool:
        return set(pool.map(one, present))


def test_each_try_gets_one_new_prefix_whatever_earlier_tries_left():
    store = dist.HashStore()
    (first,) = join(store, [0, 1, 2], 3)
    with pytest.raises(RankError, match="2 of 3 ranks never started"):
        join(store, [0], 3, seconds=0.05)
    store.add("dyncp/tickets", 1)  # a rank that died while it waited
    (second,) = join(store, [3, 2, 1, 0], 4)
    assert first != second
