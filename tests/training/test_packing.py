from dataclasses import replace

import numpy as np
import pytest
import torch

from scheduler_service.data import Row
from scheduler_service.planning import Topology
from trainer.groups import CpGroup
from trainer.loader.packing import Packer


def shards(rows, cp_size, mtp_depths=0, device="cpu", **topology):
    packer = Packer(Topology(ranks=cp_size, **topology), torch.device(device), None, mtp_depths)
    rows = [row if isinstance(row, Row) else Row(np.array(row), None) for row in rows]
    members = tuple(range(cp_size))
    return [packer.pack(rows, CpGroup(members, index, None)) for index in members]


def test_positions_and_labels_are_made_before_sharding():
    first, second = shards([range(8)], 2)
    assert (first.positions.tolist(), first.labels.tolist()) == ([0, 1, 6, 7], [1, 2, 7, -100])
    assert (second.positions.tolist(), second.labels.tolist()) == ([2, 3, 4, 5], [3, 4, 5, 6])


@pytest.mark.parametrize(("length", "padded"), [(698, 704), (2999, 3000)])
def test_real_and_padded_boundaries(length, padded):
    held = shards([range(length)], 4)
    for shard in held:
        assert shard.layout.cu_seqlens.tolist() == [0, length]
        assert shard.layout.cu_seqlens_padded.tolist() == [0, padded]
        assert len(shard.tokens) == padded // 4
    assert sum(int(shard.padding_mask.sum()) for shard in held) == padded - length


def test_sequence_parallel_and_fp8_multiples():
    for shard in shards([range(5), range(9)], 2, sample_multiple=2, pack_multiple=32):
        assert shard.layout.cu_seqlens_padded.tolist() == [0, 8, 24, 64]
        assert len(shard.tokens) == 32


def test_no_label_crosses_a_document_or_a_mask():
    masked = Row(np.array([4, 5, 6, 7]), np.array([True, False, True, True]))
    (pack,) = shards([[1, 2], [3], masked], 1, mtp_depths=1)
    assert pack.labels.tolist() == [2, -100, -100, -100, 6, 7, -100]
    assert pack.future_tokens.tolist() == [[2, 0, 0, 5, 6, 7, 0]]
    assert pack.future_labels.tolist() == [[-100, -100, -100, 6, 7, -100, -100]]


PROMPTED = [Row(np.arange(8), np.arange(8) >= 4)]  # its labels are in rows 3 to 6
EDITS = {
    "in place": lambda mb: mb.labels[1:2].fill_(5),
    "assigned": lambda mb: setattr(mb, "labels", mb.labels.where(mb.positions != 1, 5)),
}


def test_the_rows_with_targets_at_each_depth_and_in_a_share():
    (pack,) = shards(PROMPTED, 1, mtp_depths=1)
    assert pack._target_rows().tolist() == [3, 4, 5, 6]
    assert pack._target_rows(1).tolist() == [2, 3, 4, 5]
    assert pack._target_rows(0, slice(4, 8)).tolist() == [0, 1, 2]
    assert [shard._target_rows().tolist() for shard in shards(PROMPTED, 2)] == [[2], [1, 2, 3]]


@pytest.mark.parametrize("edit", EDITS)
def test_targets_are_read_from_the_device_only_after_an_edit(edit):
    (pack,) = shards(PROMPTED, 1)
    EDITS[edit](pack)
    assert pack._target_rows().tolist() == [1, 3, 4, 5, 6]

    (pack,) = shards(PROMPTED, 1, mtp_depths=1, device="meta")  # where nothing can be read
    pack.tokens.zero_()
    assert [len(replace(pack)._target_rows(depth)) for depth in (0, 1)] == [4, 4]
    EDITS[edit](pack)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        pack._target_rows()


def test_labels_that_were_packed_and_edited_in_inference_mode():
    with torch.inference_mode():
        (pack,) = shards(PROMPTED, 1)
        pack.labels[1] = 5
        assert pack._target_rows().tolist() == [1, 3, 4, 5, 6]


@pytest.mark.parametrize("cp_size", [1, 2, 3, 8])
def test_every_token_is_held_exactly_once(cp_size):
    lengths = np.random.default_rng(cp_size).integers(1, 40, 12)
    rows = [1000 * number + np.arange(n) for number, n in enumerate(lengths)]
    held = []
    for shard in shards(rows, cp_size):
        real = ~shard.padding_mask
        assert shard.tokens[real].equal(1000 * shard.documents[real] + shard.positions[real])
        assert (shard.labels[shard.padding_mask] == -100).all()
        held += shard.tokens[real].tolist()
    assert sorted(held) == np.concatenate(rows).tolist()


def test_no_rows_make_a_pack_of_padding():
    (pack,) = shards([], 1, sample_multiple=2, pack_multiple=16)
    assert pack.padding_mask.tolist() == [True] * 16
    assert pack.labels.tolist() == [-100] * 16
