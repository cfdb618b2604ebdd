"""Fields go in per sample, and outputs come back per sample, whatever the plan."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dyncp import BatchSpec, DataSource, JobSpec, Loader, Row, Topology
from scheduler_service.errors import InputError
from tests.rollouts.cases import CAP, MIXED, cp_sizes, fault_of, make_rollouts, open_loader
from tests.training.harness import DEAR_RINGS
from trainer.rollouts import Rollouts

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.int64),
    *(torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float64, torch.complex64),
]


def raw(values):
    return values.contiguous().reshape(-1).view(torch.uint8).tolist()


def random_bits(dtype, *shape):
    """Every bit pattern, so NaNs and negative zeros too."""
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (*shape, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)


def batch_of_every_dtype(lengths):
    torch.manual_seed(0)
    batch = make_rollouts(lengths)
    for dtype in DTYPES:
        batch.per_token[f"token {dtype}"] = [random_bits(dtype, n, 2) for n in lengths]
        batch.per_sample[f"sample {dtype}"] = random_bits(dtype, len(lengths))
    return batch


def round_trip(lengths, topology):
    batch = batch_of_every_dtype(lengths)
    with open_loader(topology) as loader:
        step = loader.plan(batch)
        for name, given in batch.per_token.items():
            at_tokens = step.gather_at_tokens(mb.at_tokens(name) for mb in step)
            at_labels = step.gather_at_labels(mb.at_labels(name) for mb in step)
            for sample, same, later in zip(given, at_tokens, at_labels, strict=True):
                assert same.shape == later.shape == sample.shape
                assert same.dtype == later.dtype == sample.dtype
                assert raw(same) == raw(sample)
                assert raw(later[1:]) == raw(sample[1:])
                assert not any(raw(later[:1]))
        for name, given in batch.per_sample.items():
            assert raw(step.gather_per_sample(mb.per_sample(name) for mb in step)) == raw(given)
    return cp_sizes(step)


@pytest.mark.parametrize(
    ("world", "lengths", "topology", "sizes"),
    [
        (4, MIXED, {}, {1, 2, 4}),
        (4, [3], {"sync": "lockstep", "round_multiple": 2}, {1}),
        (4, [2, 1, 9], {"min_cp_size": 4, "pack_multiple": 16}, {4}),
        (3, [47, 16, 1], {}, {1, 3}),
        (1, [16, 1, 4], {}, {1}),
    ],
)
def test_fields_of_any_dtype_come_back_bit_for_bit(ranks, world, lengths, topology, sizes):
    assert ranks.run(world, round_trip, lengths, topology) == [sizes] * world


def shard_of_eight():
    batch = Rollouts(
        [list(range(1, 8))],
        [[0, 0, 0, 1, 1, 1, 1]],
        per_token={"tenfold": [np.arange(10, 80, 10)]},
        per_sample={"advantage": [9]},
    )
    with open_loader({"min_cp_size": 2}) as loader:
        (mb,) = loader.plan(batch)
    fields = mb.at_tokens("tenfold"), mb.at_labels("tenfold"), mb.at_labels("advantage")
    everything = (mb.tokens, mb.labels, mb.loss_mask, *fields, mb.per_sample("advantage"))
    return [values.tolist() for values in everything], mb.owned_samples


def test_fields_line_up_with_tokens_or_with_labels(ranks):
    (first, first_owns), (second, second_owns) = ranks.run(2, shard_of_eight)
    assert first == [
        [1, 2, 7, 0],
        [-100, -100, -100, -100],
        [False] * 4,
        [10, 20, 70, 0],
        [20, 30, 0, 0],
        [9, 9, 0, 0],
        [9],
    ]
    assert second == [
        [3, 4, 5, 6],
        [4, 5, 6, 7],
        [True] * 4,
        [30, 40, 50, 60],
        [40, 50, 60, 70],
        [9, 9, 9, 9],
        [],
    ]
    assert (first_owns, second_owns) == ((0,), ())


def gather_what_the_model_sees():
    batch = make_rollouts(MIXED)
    with open_loader() as loader:
        step = loader.plan(batch)
        poisoned = [mb.positions.double().masked_fill(mb.padding_mask, torch.nan) for mb in step]
        return step.gather_at_labels(mb.labels for mb in step), step.gather_at_tokens(poisoned)


def test_outputs_come_back_in_the_submitted_order_without_padding(ranks):
    batch = make_rollouts(MIXED)
    for labels, positions in ranks.run(4, gather_what_the_model_sees):
        assert [each.tolist() for each in positions] == [list(range(n)) for n in MIXED]
        for ours, tokens, mask in zip(labels, batch.tokens, batch.loss_masks, strict=True):
            assert ours.tolist() == [0, *torch.where(mask, tokens, -100)[1:].tolist()]


def share(parts):
    whole = batch_of_every_dtype(MIXED)
    part = parts[dist.get_rank()]
    with open_loader() as loader:
        shared = loader.share(None if part is None else whole.select(part))
        loader.plan(shared)  # which compares it between ranks

    def contents(batch):
        columns = {"": batch.tokens, "mask": batch.loss_masks} | batch.per_token | batch.per_sample
        return {name: [raw(entry) for entry in column] for name, column in columns.items()}

    return contents(shared) == contents(whole.select(i for each in parts for i in each or ()))


@pytest.mark.parametrize("parts", [[[4, 0], [], [1, 2, 3], [7]], [None, None, range(12), None]])
def test_sharing_joins_every_ranks_samples_in_rank_order(ranks, parts):
    assert ranks.run(4, share, parts) == [True] * 4


def change_the_batch_after_planning():
    batch = make_rollouts([6])
    before = batch.per_sample["advantage"].item()
    with open_loader() as loader:
        (mb,) = loader.plan(batch)
    batch.per_sample["advantage"] += 1
    return mb.per_sample("advantage").item() == before


def test_a_step_keeps_the_values_that_ranks_agreed_on(ranks):
    assert ranks.run(1, change_the_batch_after_planning) == [True]


def test_selecting_an_absent_sample_is_refused():
    with pytest.raises(InputError, match="no sample 2 among 2"):
        make_rollouts([3, 4]).select([0, 2])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_booleans_select_as_a_mask(kind):
    batch = make_rollouts([3, 4, 5, 6])
    batch.ties = [7, 7, 9, 9]
    kept = batch.select(kind([False, False, True, True]))
    assert [len(each) for each in kept.tokens] == [len(each) for each in kept.loss_masks] == [5, 6]
    assert kept.per_sample["advantage"].equal(batch.per_sample["advantage"][2:])
    assert kept.ties == [9, 9]
    assert [len(each) for each in batch.select(kind([0, 0, 1, 1])).tokens] == [3, 3, 4, 4]
    with pytest.raises(InputError, match="the mask has 2 entries for 4 samples"):
        batch.select(kind([True, False]))
    with pytest.raises(InputError, match="cannot select by float"):
        batch.select(kind([1.0, 0.0]))


def read_fields_of_own_rows(path, fault=None):
    def read_row(dataset, row, start, length):
        per_token = {"twice": 2.0 * np.arange(length + (fault == "length"))}
        per_sample = {"row": row} if fault != "missing" or row else {}
        return Row(np.arange(length), None, per_token=per_token, per_sample=per_sample)

    topology = Topology(3, max_tokens_per_rank=CAP, sync="lockstep")
    spec = JobSpec(BatchSpec(2, epochs=1, shuffle=False), topology, DEAR_RINGS)
    seen = set()
    with Loader(spec, [DataSource(str(path))], read_row=read_row) as loader:
        for mb in (mb for step in loader for mb in step):
            assert mb.at_tokens("twice").equal(2.0 * mb.tokens.double())
            assert mb.at_labels("twice").equal(2.0 * mb.labels.clamp(min=0).double())
            assert mb.per_sample("row").tolist() == list(mb.owned_samples)
            seen.add(mb.samples and mb.layout.group.size)
    return seen


def test_rows_that_a_loader_reads_carry_fields_too(ranks, tmp_path):
    np.save(path := tmp_path / "lengths.npy", [5, 3, 2 * CAP + 1, 4])
    assert set().union(*ranks.run(3, read_fields_of_own_rows, path)) == {None, 1, 3}
    for fault, message in (("length", "'twice' of shape"), ("missing", "per_sample.row is")):
        for said in ranks.run(3, fault_of, read_fields_of_own_rows, path, fault):
            assert message in said
