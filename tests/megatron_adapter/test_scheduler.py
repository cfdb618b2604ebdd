"""The rounds that `install_scheduler` hands to Megatron."""

import itertools
import os

import numpy as np
import pytest

from scheduler_service.planning import Topology, plan_batch
from tests.attention.test_two_level import recording
from tests.megatron_adapter.cases import open_loader
from tests.megatron_adapter.test_loader import megatron
from tests.training.harness import DEAR_RINGS, make_documents, write_dataset
from trainer.megatron.scheduler import full_rounds


@pytest.mark.parametrize("sizes", [(1, 2, 4, 8), (2, 4, 8), (1, 2, 6)])
def test_every_rank_works_in_every_round_on_groups_that_megatron_has(sizes):
    topology = Topology(sizes[-1], max_tokens_per_rank=64, sync="lockstep", allowed_cp_sizes=sizes)
    random, idle = np.random.default_rng(0), 0

    def on_all_ranks(samples):
        assert sizes[-1] == 6  # powers of two can always be filled
        return [[[each for each, _ in samples]] * topology.ranks]

    for count in range(1, 30):
        drawn = 16 * random.lognormal(0.8, 1, count).clip(1, 4 * sizes[-1]).astype(int)
        lengths = dict(zip(range(500, 0, -7), drawn.tolist(), strict=False))
        plan = plan_batch(drawn, topology, DEAR_RINGS)
        idle += plan.rounds * topology.ranks - sum(mb.cp_size for mb in plan.microbatches)
        rounds = full_rounds(list(lengths.items()), topology, DEAR_RINGS, on_all_ranks)
        assert len(rounds) == plan.rounds
        seen = []
        for packs in rounds:
            rank = 0
            for ids, members in itertools.groupby(packs):
                size = len(list(members))
                assert size in sizes and rank % size == 0
                assert 0 < sum(lengths[each] for each in ids) <= 64 * size
                seen += ids
                rank += size
            assert rank == topology.ranks
        assert sorted(seen) == sorted(lengths)
    assert idle > 10


def batched_sends(path):
    name = "NVTE_BATCH_MHA_P2P_COMM"
    os.environ.pop(name, None)
    log = []
    with recording(log), megatron() as (config, groups), open_loader(config, groups, path, 1):
        sends = [entry for ring, entries in log if len(ring) == 4 for entry in entries]
        return os.environ.pop(name), {peer for kind, peer, *_ in sends if kind == "isend"}


def test_transformer_engine_is_told_to_use_the_sends_that_were_warmed(ranks, tmp_path):
    path = write_dataset(tmp_path / "data.arrow", make_documents([9]))
    both_ways = [{1, 3}, {0, 2}] * 2
    assert ranks.run(4, batched_sends, path) == [("1", peers) for peers in both_ways]
