"""The Transformer Engine adapter on real gloo ranks, against the strict double."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

from tests.attention import signatures, te_double
from tests.attention.reference import ALONE, Pack, recomputed
from tests.attention.test_ring import MIXED, group_of
from tests.attention.test_two_level import two_level_groups
from trainer.attention import attention, prepare_environment
from trainer.attention.selection import Choice
from trainer.attention.te_backend import TransformerEngine

VERSIONS = signatures.versions("transformer_engine")
BF16 = {"dtype": torch.bfloat16}


@contextlib.contextmanager
def double(version=VERSIONS[0]):
    with te_double.installed(version):
        prepare_environment("te")
        yield Choice("te", "a test", "cudnn", TransformerEngine(torch.device("cpu")))


def verify_packs(version, cp_sizes):
    with double(version) as backend:
        for size in cp_sizes:
            for pack in [
                Pack(MIXED, size, **BF16),
                Pack([24, 48], size, **BF16),  # no padding
                Pack([13], size, padded=[24], **BF16),  # padding only after the last document
                Pack([2, 0, 0], size, padded=[24, 0, 24], **BF16),
                Pack([0], size, **BF16),
                Pack(MIXED, size, widths=(24, 16), heads=(4, 1), scale=0.3, **BF16),
            ]:
                pack.verify(group_of(size), backend)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("world", "cp_sizes"), [(4, [1, 2, 4]), (6, [3])])
def test_results_match_the_reference_and_padding_is_finite(ranks, version, world, cp_sizes):
    ranks.run(world, verify_packs, version, cp_sizes)


def verify_recompute(reentrant):
    attend = recomputed(reentrant)
    with double() as backend:
        packs = [(Pack(MIXED, size, seed=size, **BF16), group_of(size)) for size in (2, 1, 4)]
        pending = [pack.forward(group, backend, attend) for pack, group in packs]
        for (pack, group), backward in zip(packs, pending, strict=True):
            pack.check(group, backward())


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_binds_its_own_microbatchs_group(ranks, reentrant):
    ranks.run(4, verify_recompute, reentrant)


def verify_after_exception():
    with double() as backend:
        failing = mock.patch.object(
            te_double.DotProductAttention, "attend", side_effect=MemoryError
        )
        with failing, pytest.raises(MemoryError):
            Pack(MIXED, 4, **BF16).run(group_of(4), backend)
        for size in 1, 2:
            Pack(MIXED, size, **BF16).verify(group_of(size), backend)


def test_the_group_is_unbound_after_an_exception(ranks):
    ranks.run(4, verify_after_exception)


def test_it_is_given_padding_as_text_with_boundaries_made_once():
    pack = Pack([5, 0, 9], 1, padded=[8, 0, 12], **BF16)
    with double() as backend:
        layout = pack.layout(ALONE, backend)
        for _ in range(2):
            attention(*pack.qkv, layout)
    (module,) = backend.engine._modules.values()
    first, second = module.calls
    assert first.cu_seqlens_q.tolist() == first.cu_seqlens_q_padded.tolist() == [0, 8, 20]
    assert first.pad_between_seqs is False
    assert first.cu_seqlens_q is second.cu_seqlens_q


def test_contiguous_views_that_it_would_refuse_are_made_plain():
    def attend(q, k, v, layout):
        k = k.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1)
        return attention(q, k, torch.stack([v, v])[1], layout)

    with double() as backend:
        Pack([8], 1, heads=(2, 1), **BF16).verify(ALONE, backend, attend)


def verify_layers_it_lacks():
    lacking = [{"window": 5}, {"chunk": 6}, {"sinks": True}, {"softcap": 1.0}, {"widths": (264, 8)}]
    with double() as backend:
        for options in lacking:
            Pack(MIXED, 2, **BF16, **options).verify(group_of(2), backend)
        Pack(MIXED, 4, **BF16).verify(two_level_groups(2)[4], backend)
    return backend.engine._modules


def test_layers_and_rings_that_it_lacks_run_on_ours(ranks):
    assert not any(ranks.run(4, verify_layers_it_lacks))


@pytest.mark.gpu
def test_the_real_package_matches_the_reference_on_one_gpu():
    if not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    backend = Choice("te", "a test", "cudnn", TransformerEngine(torch.device("cuda")))
    for padded in [300, 1, 37, 8], [304, 8, 40, 8]:
        pack = Pack([300, 1, 37, 0], 1, padded=padded, widths=(64, 64), device="cuda", **BF16)
        pack.verify(ALONE, backend)


@pytest.mark.parametrize("how", ["variable", "torch"])
def test_deterministic_mode_on_hopper_is_refused_before_a_real_pack(monkeypatch, how):
    if how == "variable":
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    else:
        monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr("trainer.attention.te_backend._capability", lambda _: (10, 0))
    with double() as backend:
        assert backend.name == "te"
    monkeypatch.setattr("trainer.attention.te_backend._capability", lambda _: (9, 0))
    with pytest.raises(ValueError, match="deterministic mode on Hopper"), double():
        pass
