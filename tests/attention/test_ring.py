"""The ring on real gloo ranks, against SDPA on one document at a time."""

import functools
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from scheduler_service.errors import InputError
from tests.attention.reference import ALONE, InsideAttention, Pack, recomputed
from tests.rank_pool import shared_groups
from trainer.attention import attention
from trainer.attention.kernels.cpu import CpuKernel
from trainer.attention.transport import Link

MIXED = [13, 1, 6, 20]


def group_of(cp_size):
    world = dist.get_world_size()
    return shared_groups([size for size in range(1, world + 1) if world % size == 0])[cp_size]


def verify_pack(lengths, cp_size, **options):
    Pack(lengths, cp_size, **options).verify(group_of(cp_size))


@pytest.mark.parametrize(
    ("world", "cp_size", "lengths"),
    [
        (2, 1, MIXED),
        (2, 2, MIXED),
        (2, 2, [9, 8, 8, 12, 8, 12]),
        (4, 2, [37]),
        (4, 4, MIXED),
        (4, 4, [698]),
        (6, 3, MIXED),
        (6, 6, MIXED),
        (8, 8, [2]),
        pytest.param(2, 2, [7, 0], id="a trailing document of padding"),
        pytest.param(2, 2, [0], id="no real token"),
    ],
    ids=str,
)
def test_output_and_gradients_match_the_reference(ranks, world, cp_size, lengths):
    ranks.run(world, verify_pack, lengths, cp_size)


def run_pack(lengths, cp_size, **options):
    return Pack(lengths, cp_size, **options).run(group_of(cp_size)), group_of(cp_size).index


@pytest.mark.parametrize(
    ("lengths", "cp_size"), [([2999], 4), ([4096, 16, 16, 16], 2), ([4096, 16, 16, 16], 4)], ids=str
)
def test_documents_longer_than_the_kernels_tiles(ranks, lengths, cp_size):
    options = {"heads": (1, 1), "widths": (8, 8)}
    pack = Pack(lengths, cp_size, **options)
    expected = pack.expected()
    for results, index in ranks.run(cp_size, run_pack, lengths, cp_size, **options):
        pack.check(mock.Mock(size=cp_size, index=index), results, expected)


@pytest.mark.parametrize("cp_size", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"heads": (3, 3)},
        {"heads": (6, 1)},
        {"widths": (24, 16)},
        {"widths": (5, 7)},
        {"widths": (1, 1), "heads": (1, 1)},
        {"scale": 0.9},
        {"scale": 40.0},
        {"dtype": torch.float32},
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"padded": [16, 8, 8, 0, 24]},
    ],
    ids=str,
)
def test_heads_scales_and_precisions(ranks, cp_size, options):
    lengths = [13, 1, 6, 0, 20] if "padded" in options else MIXED
    ranks.run(4, verify_pack, lengths, cp_size, **options)


def bfloat16_errors(cp_size):
    pack = Pack([256], cp_size, dtype=torch.bfloat16)
    group = group_of(cp_size)
    pairs = zip(pack.run(group), pack.expected(), strict=True)
    return torch.stack([(a.float() - b[pack.rows(group)]).square().mean() for a, b in pairs])


def test_rounding_error_does_not_grow_with_the_ring(ranks):
    alone, ring = (torch.stack(ranks.run(8, bfloat16_errors, n)).mean(0).sqrt() for n in (1, 8))
    assert (ring < 1.3 * alone).all()  # fails if the sums are kept in bfloat16


def verify_strided():
    def strided(q, k, v, layout):
        q = q.mT.contiguous().mT  # a last stride above 1, which the CPU operator misreads
        k = k.transpose(0, 1).contiguous().transpose(0, 1)
        v = torch.stack([v, v], dim=-1)[..., 0]
        out = attention(q, k, v, layout)
        out.register_hook(lambda gradient: gradient.mT.contiguous().mT)
        return out

    for cp_size in 1, 2:
        Pack(MIXED, cp_size).verify(group_of(cp_size), attend=strided)


def test_any_strides(ranks):
    ranks.run(2, verify_strided)


def verify_changing_groups(reentrant):
    attend = attention if reentrant is None else recomputed(reentrant)
    # Every forward runs before any backward, as in a pipeline.
    packs = [(Pack(MIXED, size, seed=size), group_of(size)) for size in (2, 1, 4)]
    pending = [pack.forward(group, attend=attend) for pack, group in packs]
    for (pack, group), backward in zip(packs, pending, strict=True):
        pack.check(group, backward())


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_and_recompute_use_their_own_microbatchs_group(ranks, reentrant):
    ranks.run(4, verify_changing_groups, reentrant)


def verify_after_failure(method, failing_call):
    real, calls = getattr(CpuKernel, method), iter(range(99))

    def fails_once(*arguments):
        if next(calls) == failing_call:
            raise MemoryError
        return real(*arguments)

    with mock.patch.object(CpuKernel, method, fails_once), pytest.raises(MemoryError):
        Pack([40], 4).run(group_of(4))
    for cp_size in 2, 4:
        verify_pack(MIXED, cp_size)


@pytest.mark.parametrize(("method", "call"), [("forward", 0), ("forward", 2), ("backward", 1)])
def test_an_exception_leaves_nothing_behind_for_the_next_microbatch(ranks, method, call):
    ranks.run(4, verify_after_failure, method, call)


def verify_autocast():
    def under_autocast(q, k, v, layout):
        with torch.autocast("cpu", torch.bfloat16):  # RoPE often leaves q and k in float32
            return attention(q.float(), k.float(), v, layout)

    Pack(MIXED, 2, dtype=torch.bfloat16).verify(group_of(2), attend=under_autocast)
    with torch.autocast("cpu", torch.bfloat16):
        verify_pack(MIXED, 2)  # float64 is left alone


def test_autocast(ranks):
    ranks.run(2, verify_autocast)


def trace_of_one_pass():
    events = []

    def recorded(owner, method, event):
        real = getattr(owner, method)
        return mock.patch.object(owner, method, lambda *a: (events.append(event), real(*a))[1])

    with (
        recorded(Link, "pass_on", "send"),
        recorded(Link, "receive", "wait"),
        recorded(CpuKernel, "forward", "compute"),
        recorded(CpuKernel, "backward", "compute"),
    ):
        backward = Pack(MIXED, 3).forward(group_of(3))
        events.append("|")
        backward()
    return " ".join(events)


def test_transfers_run_during_compute(ranks):
    forward = "send compute wait send compute wait compute"
    backward = "send wait send compute send wait compute wait send compute wait"
    assert set(ranks.run(6, trace_of_one_pass)) == {f"{forward} | {backward}"}


def wait_for_a_late_peer():
    pack, group = Pack(MIXED, 2), group_of(2)
    layout, qkv = pack.layout(group), [t[pack.rows(group)] for t in pack.qkv]
    dist.barrier()
    start = time.perf_counter()
    time.sleep(0.1 * group.index)
    attention(*qkv, layout)
    return layout.wait_seconds, time.perf_counter() - start - 0.1 * group.index


def test_waiting_is_counted(ranks):
    for waited, spent in ranks.run(2, wait_for_a_late_peer):
        assert 0 < waited < spent


def largest_tensor(cp_size, **options):
    sizes = []

    def measure(function, kwargs, result):
        sizes.extend(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))

    pack, group = Pack([1000, 24], cp_size, **options), group_of(cp_size)
    with InsideAttention(measure):
        out, *_ = pack.run(group)
    return max(sizes) / out.numel()


@pytest.mark.parametrize("cp_size", [1, 2])
def test_no_tensor_is_larger_than_the_local_queries(ranks, cp_size):
    assert ranks.run(2, largest_tensor, cp_size) == [1, 1]


def test_a_gradient_at_the_padding_stays_finite():
    pack = Pack([3, 0], 1, padded=[8, 4])
    qkv = [t.requires_grad_() for t in pack.qkv]
    attention(*qkv, pack.layout(ALONE)).sum().backward()  # and this gradient has strides of 0
    assert all(t.grad.isfinite().all() for t in qkv)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(7, 4, 8), (7, 2, 8), (7, 2, 8)], {}, r"this rank's shard as \[8, heads, head_dim\]"),
        ([(1, 8, 4, 8)] * 3, {}, r"shapes \[1, 8, 4, 8\]"),
        ([(8, 4, 8), (8, 2, 4), (8, 2, 8)], {}, "shapes"),
        ([(8, 4, 8), (8, 2, 8), (8, 1, 8)], {}, "shapes"),
        ([(8, 4, 8), (8, 3, 8), (8, 3, 8)], {}, "kv_heads=3.*must divide heads"),
        ([(8, 4, 8), (8, 0, 8), (8, 0, 8)], {}, "kv_heads=0.*positive"),
        ([(8, 4, 8)] * 3, {"dtype": torch.int32}, "cannot run in torch.int32"),
        ([(8, 4, 8)] * 3, {"device": "meta"}, "the layout is on cpu"),
    ],
)
def test_unfit_tensors_are_refused(shapes, options, message):
    with pytest.raises(InputError, match=message):
        attention(
            *map(functools.partial(torch.ones, **options), shapes), Pack([8], 1).layout(ALONE)
        )


def test_mixed_dtypes_are_refused():
    pack = Pack([8], 1)
    q, k, v = pack.qkv
    with pytest.raises(InputError, match="use one dtype"):
        attention(q, k, v.float(), pack.layout(ALONE))
