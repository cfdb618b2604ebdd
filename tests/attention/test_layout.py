import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_service.errors import InputError
from tests.attention.reference import ALONE, zigzag
from trainer.attention import PackLayout, shard_indices
from trainer.groups import CpGroup

SECOND_OF_TWO = CpGroup((4, 5), 1, None)


@pytest.mark.parametrize(
    ("padded", "cp_size", "cp_rank", "expected"),
    [
        ([8], 2, 0, [0, 1, 6, 7]),
        ([8], 2, 1, [2, 3, 4, 5]),
        ([8, 4], 2, 0, [0, 1, 6, 7, 8, 11]),
        ([6, 12], 3, 2, [2, 3, 10, 11, 12, 13]),
        ([3, 1], 1, 0, [0, 1, 2, 3]),
    ],
)
def test_a_rank_holds_a_chunk_from_each_end_of_every_document(padded, cp_size, cp_rank, expected):
    indices = shard_indices(padded, cp_size, cp_rank)
    assert indices.tolist() == expected
    assert indices.dtype == np.int64


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 5), max_size=6), st.integers(1, 7))
def test_shards_partition_the_pack(chunks, cp_size):
    padded = [2 * cp_size * chunk for chunk in chunks]
    shards = [shard_indices(padded, cp_size, rank).tolist() for rank in range(cp_size)]
    assert shards == [zigzag(padded, cp_size, rank) for rank in range(cp_size)]
    assert sorted(i for shard in shards for i in shard) == list(range(sum(padded)))


def test_boundaries_describe_the_whole_pack():
    layout = PackLayout(np.array([5, 9, 0], np.uint8), [8, 12, 4], SECOND_OF_TWO)
    assert layout.cu_seqlens.tolist() == [0, 5, 14, 14]
    assert layout.cu_seqlens_padded.tolist() == [0, 8, 20, 24]
    assert layout.cu_seqlens.dtype == layout.cu_seqlens_padded.dtype == torch.int32
    assert (layout.lengths, layout.padded_lengths) == ((5, 9, 0), (8, 12, 4))
    assert (layout.local_tokens, layout.max_seqlen) == (12, 12)


@pytest.mark.parametrize(
    ("lengths", "padded", "group", "message"),
    [
        ([4, 5], [4, 6], SECOND_OF_TWO, "document 1 is padded to 6.*multiple of 4; pad it to 8"),
        ([5], [4], ALONE, "5 tokens but a padded length of 4"),
        ([1, 2], [4], ALONE, "2 lengths but 1 padded"),
        ([-1], [4], ALONE, r"lengths\[0\] is -1"),
        ([1.5], [4], ALONE, "one integer per document"),
        ([[1]], [[4]], ALONE, "one integer per document"),
        ([], [], ALONE, "the pack is empty"),
        ([0], [0], ALONE, "the pack is empty"),
        ([2**31], [2**31], ALONE, "above the limit of 2147483647"),
        ([4], [4], CpGroup((0, 1), 2, None), "rank 2 is not in a group of 2"),
    ],
)
def test_impossible_packs_are_refused(lengths, padded, group, message):
    with pytest.raises(InputError, match=message):
        PackLayout(lengths, padded, group)
