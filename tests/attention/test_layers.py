"""Windows, chunks, sinks and soft caps, against dense attention on one document at a time."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from scheduler_service.errors import InputError
from tests.attention.one_process import verify_group
from tests.attention.reference import ALONE, Pack, recomputed
from tests.attention.test_ring import group_of, largest_tensor
from tests.attention.test_two_level import two_level_groups
from trainer.attention import RowExchange, Runs, Sharding, all_gather, attention
from trainer.attention.kernels import unfused

# On 4 ranks the longest has chunks of 12, so a window of 30 spans three other ranks' chunks.
LENGTHS = [91, 1, 6, 0, 20]
LAYERS = [
    {"window": 1},
    {"window": 5},
    {"window": 30},
    {"window": 500},
    {"chunk": 1},
    {"chunk": 7},
    {"chunk": 40},
    {"chunk": 16, "window": 5},
    {"sinks": True},
    {"sinks": True, "window": 9, "widths": (24, 8), "scale": 0.4},
    {"softcap": 1.5},
    {"softcap": 1.5, "window": 30, "sinks": True, "widths": (8, 12)},
]


def verify_layers(cp_size):
    group = two_level_groups(2)[4] if cp_size == 4 else group_of(cp_size)
    for options, attend in zip(LAYERS, itertools.cycle([attention, recomputed(False)])):
        Pack(LENGTHS, cp_size, **options).verify(group, attend=attend)
    Pack([2, 0, 9], cp_size, padded=[24, 0, 24], window=3).verify(group)


@pytest.mark.parametrize(("world", "cp_size"), [(2, 1), (2, 2), (6, 3), (4, 4)])
def test_output_and_gradients_match_the_reference(ranks, world, cp_size):
    ranks.run(world, verify_layers, cp_size)


@pytest.mark.parametrize("cp_size", [1, 2])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("limit", [{}, {"window": 20}, {"window": 600}, {"chunk": 650}], ids=str)
def test_documents_longer_than_the_kernels_tiles(cp_size, softcap, limit):
    options = {"heads": (2, 1), "widths": (4, 4), "softcap": softcap}
    verify_group(Pack([701, 3], cp_size, **options, **limit), cp_size)


def test_the_unfused_kernel_ignores_autocast_and_needs_linear_memory(ranks):
    def under_autocast(*tensors, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return attention(*tensors, **options)

    pack = Pack([50], 1, dtype=torch.bfloat16, softcap=30.0)
    assert all(map(torch.equal, pack.run(ALONE), pack.run(ALONE, attend=under_autocast)))
    assert ranks.run(2, largest_unfused_tensor) == [1, 1]


def largest_unfused_tensor():
    with mock.patch.object(unfused, "_CPU_TILE", (64, 128)):
        return largest_tensor(2, softcap=30.0)


def rows_received(length):
    counts, real = [], dist.all_to_all_single

    def counted(result, rows, received, sent, group):
        counts.append(sum(received) - received[group.rank()])
        return real(result, rows, received, sent, group)

    with mock.patch.object(dist, "all_to_all_single", counted):
        Pack([length], 4, window=9, heads=(1, 1)).forward(group_of(4))
    return counts


def test_a_halo_grows_with_the_window_and_not_with_the_document(ranks):
    # The first rank's first chunk has nothing before it, and the last rank's two chunks adjoin.
    for length in 80, 800:
        assert ranks.run(4, rows_received, length) == [[8], [16], [16], [8]]


def verify_exchanges():
    group, sharding = group_of(4), Sharding([8, 0, 24], 4)
    members = range(group.size)
    pack = torch.arange(32.0, dtype=torch.float64).view(32, 1)
    contiguous = [sharding.contiguous(member) for member in members]
    # Nothing for one member; for the others, rows out of order and repeated.
    odd = [Runs(np.array([20, 3, 4]), np.array([m, 2 * m, m])) for m in members]
    for wanted in contiguous, odd:
        exchange = RowExchange(list(map(sharding.zigzag, members)), wanted, group, pack.device)
        held = pack[sharding.indices(group.index)].requires_grad_()
        rows = exchange(held)
        assert rows.flatten().tolist() == wanted[group.index].indices().tolist()
        rows.sum().backward()
        uses = np.bincount(np.concatenate([runs.indices() for runs in wanted]), minlength=32)
        assert held.grad.flatten().tolist() == uses[sharding.indices(group.index)].tolist()

    own = torch.full((2, 3), float(group.index), requires_grad=True)
    everyone = all_gather(own, group)
    assert everyone.equal(torch.arange(4.0).view(4, 1, 1).expand(4, 2, 3))
    everyone.backward(everyone.detach() + 10 * group.index)
    assert own.grad.equal(torch.full((2, 3), 4.0 * group.index + 60))


def test_exchanges_and_their_gradients(ranks):
    ranks.run(4, verify_exchanges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window is 0; give a whole number"),
        ({"window": (127, 0)}, r"window is \(127, 0\)"),
        ({"chunk": 2.5}, r"chunk is 2\.5"),
        ({"softcap": 0.0}, "softcap is 0.0; give a positive number, or None"),
        ({"sinks": torch.zeros(2)}, r"one score for each query head, \[4\]"),
    ],
)
def test_unfit_options_are_refused(options, message):
    pack = Pack([8], 1)
    with pytest.raises(InputError, match=message):
        attention(*pack.qkv, pack.layout(ALONE), **options)
