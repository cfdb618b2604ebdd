"""Ranks choose one backend together, whatever is wrong with any of them."""

import contextlib
import logging
import os
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from scheduler_service.errors import InputError
from tests.attention import te_double
from tests.attention.reference import Pack
from tests.attention.test_two_level import two_level_groups
from tests.rank_pool import shared_groups
from trainer.attention import (
    AttentionLayer,
    joint_checks,
    prepare_environment,
    select_backend,
    startup_check,
)
from trainer.groups import CpGroups

HEADS = {"dtype": torch.bfloat16, "heads": 4, "kv_heads": 2, "head_dim": 16}


class NoKernel(te_double.DotProductAttention):
    def __call__(self, **arguments):
        raise ValueError("no kernel for these inputs")


class NoKernelInGroups(te_double.DotProductAttention):
    def __call__(self, **arguments):
        if self.cp_group is not None:
            raise ValueError("no kernel for a group")
        return super().__call__(**arguments)


class MixesDocuments(te_double.DotProductAttention):
    def attend(self, q, k, v, document, position):
        return super().attend(q, k, v, document * 0, torch.arange(len(q)))


class WrongGradientAtFour(te_double.DotProductAttention):
    def attend(self, q, k, v, document, position):
        if len(self.cp_global_ranks or []) == 4:
            k.register_hook(lambda gradient: gradient / 2)
        return super().attend(q, k, v, document, position)


class Nan(te_double.DotProductAttention):
    def attend(self, *arguments):
        return super().attend(*arguments) * torch.nan


@contextlib.contextmanager
def install(kind):
    """A double's class, a version, or the exception that importing the package raises."""

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if name == "transformer_engine":
                raise kind

    if kind is None:
        yield
    elif isinstance(kind, Exception):
        with te_double.installed(), mock.patch.object(sys, "meta_path", [Finder, *sys.meta_path]):
            del sys.modules["transformer_engine"]
            yield
    else:
        with te_double.installed(**{"version" if isinstance(kind, str) else "module_type": kind}):
            yield


def choose(name, usual, on_rank_one=None, per_node=None, **heads):
    """The backend's name and reason and the log's levels, or the error. Then use the backend."""
    groups = two_level_groups(per_node) if per_node else shared_groups([1, 2, 4])
    kind = on_rank_one if on_rank_one and dist.get_rank() == 1 else usual
    with install(kind), mock.patch.dict(os.environ), mock.patch.object(joint_checks, "_log") as log:
        try:
            with torch.no_grad():
                backend = select_backend(name, groups, **HEADS | heads)
        except InputError as error:
            return str(error)
        Pack([13, 6], 4, dtype=torch.bfloat16).verify(groups[4], backend)
    logged = [(c.args[0], c.args[1] % c.args[2:]) for c in log.log.call_args_list]
    return backend.name, backend.reason, logged


def agreed_choice(results):
    """The name, reason and log level, having checked that ranks agree and rank 0 logs it."""
    ((name, reason),) = {result[:2] for result in results}
    ((level, line),) = results[0][2]
    assert line == f"attention backend: {name} on {'cudnn' if name == 'te' else 'cpu'} ({reason})"
    assert not any(logged for *_, logged in results[1:])
    return name, reason, level


ABSENT = ModuleNotFoundError("No module named 'transformer_engine'", name="transformer_engine")


@pytest.mark.parametrize(
    ("name", "kind", "chosen", "reason"),
    [
        ("torch", "2.9.0", "torch", "as requested"),
        ("auto", None, "torch", "Transformer Engine needs CUDA, and the device is cpu"),
        ("auto", ABSENT, "torch", "Transformer Engine is not installed"),
        ("auto", "2.9.0", "te", "Transformer Engine 2.9.0 passed its check"),
        ("te", "2.21.0", "te", "Transformer Engine 2.21.0 passed its check"),
    ],
)
def test_the_choice_and_its_reason_are_logged(ranks, name, kind, chosen, reason):
    assert agreed_choice(ranks.run(4, choose, name, kind)) == (chosen, reason, logging.INFO)


def test_the_check_passes_with_narrow_value_heads(ranks):
    results = ranks.run(4, choose, "te", "2.9.0", head_dim=24, value_dim=16)
    assert agreed_choice(results)[0] == "te"


def test_auto_keeps_the_two_level_ring(ranks):
    name, reason, level = agreed_choice(ranks.run(4, choose, "auto", "2.9.0", per_node=2))
    assert (name, level) == ("torch", logging.INFO) and "two-level ring is faster" in reason
    name, reason, _ = agreed_choice(ranks.run(4, choose, "te", "2.9.0", per_node=2))
    assert name == "te" and "groups that span nodes run our two-level ring" in reason


def test_a_slow_kernel_is_announced_once(ranks):
    layers = [AttentionLayer(4, 2, 16, window=w, softcap=50.0) for w in (None, 128)]
    first, *others = ranks.run(4, choose, "auto", "2.9.0", heads=None, layers=layers)
    (level, warning), _ = first[2]
    assert first[:2] == ("torch", "Transformer Engine can run none of the layers")
    assert level == logging.WARNING and "layers with a soft cap; they use an unfused" in warning
    assert not any(logged for *_, logged in others)


FAULTS = [
    ("2.9.0", OSError("libcudnn.so.9 é" + "x" * 999), "loaded on rank 1: OSError: libcudnn.so.9 é"),
    ("2.9.0", ABSENT, "loaded on rank 1: it is not installed"),
    (RuntimeError("an empty package"), None, "on rank 0 and 3 more: RuntimeError: an empty"),
    ("2.8.0+abc", None, "version 2.8.0+abc is older than 2.9"),
    ("2.9.0", "2.21.0", "and rank 1 has 2.21.0"),
    ("2.9.0", NoKernel, "at CP size 1 on rank 1: ValueError: no kernel"),
    ("2.9.0", MixesDocuments, "at CP size 1 on rank 1: its output differs"),
    ("2.9.0", Nan, "at CP size 1 on rank 1: its output is not finite"),
    (NoKernelInGroups, None, "at CP size 2 on rank 0 and 3 more: ValueError: no kernel"),
    ("2.9.0", WrongGradientAtFour, "at CP size 4 on rank 0 and 3 more: its key gradient differs"),
]


@pytest.mark.parametrize(("usual", "on_rank_one", "fault"), FAULTS, ids=[f[2] for f in FAULTS])
def test_auto_falls_back_on_every_rank_with_a_warning(ranks, usual, on_rank_one, fault):
    name, reason, level = agreed_choice(ranks.run(4, choose, "auto", usual, on_rank_one))
    assert (name, level) == ("torch", logging.WARNING)
    assert fault in reason


@pytest.mark.parametrize(
    ("usual", "on_rank_one", "fault"),
    [(None, None, "needs CUDA"), (ABSENT, None, "is not installed"), FAULTS[0], FAULTS[6]],
    ids=["cpu", "absent", "broken", "wrong"],
)
def test_te_is_an_error_on_every_rank(ranks, usual, on_rank_one, fault):
    (message,) = set(ranks.run(4, choose, "te", usual, on_rank_one))
    assert fault in message
    assert message.endswith("or use --attention-backend torch")


def choose_while_a_peer_never_sends():
    groups = CpGroups([2])  # of its own, since the failure ruins them
    kind = NoKernelInGroups if dist.get_rank() == 1 else "2.9.0"
    with (
        install(kind),
        mock.patch.object(startup_check, "DEADLINE_SECONDS", 2.0),
        pytest.raises(InputError) as error,
    ):
        select_backend("auto", groups, **HEADS)
    groups.close()
    return str(error.value), [t.daemon for t in threading.enumerate() if "check" in t.name]


def test_a_rank_that_fails_inside_its_ring_ends_the_job_instead_of_hanging_it(ranks):
    (message, threads), (same, _) = ranks.run(2, choose_while_a_peer_never_sends)
    ranks.close()  # the thread that is stuck could end its rank during a later test
    assert message == same
    assert "on rank 1 and 1 more: ValueError: no kernel for a group" in message
    assert message.endswith("start it again with --attention-backend torch")
    assert all(threads)


def choose_differently(name, heads):
    return choose(name, None, **heads) if dist.get_rank() == 2 else choose("torch", None)


@pytest.mark.parametrize(
    ("name", "heads", "message"),
    [
        ("auto", {}, "rank 0 has 'torch' on cpu, and rank 2 has 'auto' on cpu"),
        ("flash", {}, "on rank 2: no attention backend 'flash'; choose from auto, te, torch"),
        ("torch", {"kv_heads": 3}, "on rank 2: heads=4, kv_heads=3"),
        ("torch", {"dtype": torch.int8}, "on rank 2: attention cannot run in torch.int8"),
    ],
)
def test_one_ranks_bad_argument_is_an_error_on_all(ranks, name, heads, message):
    (error,) = set(ranks.run(4, choose_differently, name, heads))
    assert message in error


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("auto", None, "1"), ("te", None, "1"), ("torch", None, None), ("te", "0", "0")],
)
def test_sends_are_batched_unless_the_user_says_otherwise(name, before, after):
    variable = "NVTE_BATCH_MHA_P2P_COMM"
    with mock.patch.dict(os.environ, {variable: before} if before else {}, clear=True):
        prepare_environment(name)
        assert os.environ.get(variable) == after
