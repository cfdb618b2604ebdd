"""Attention as an operator: kept by selective checkpointing, and compiled inside whole layers."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from scheduler_service.errors import InputError
from tests.attention.reference import ALONE, Pack
from tests.attention.test_ring import MIXED, group_of
from tests.attention.test_te_backend import double as transformer_engine
from tests.attention.test_two_level import two_level_groups
from trainer.attention import attention, keep_attention
from trainer.attention.operators import ATTENTION
from trainer.attention.pack import PackAttention


def layer(q, k, v, layout, sinks=None, **options):
    """There is work on both sides of attention, which backward needs again."""
    out = attention(q.sinh().asinh(), k, v, layout, sinks=sinks, **options)
    return out.sinh().asinh()


def under(policy, function=layer):
    def recomputed(*arguments, **options):
        whole = functools.partial(function, **options)
        kept = {"context_fn": keep_attention} if policy == "keep" else {}
        return checkpoint(whole, *arguments, use_reentrant=False, **kept)

    return function if policy == "none" else recomputed


@contextlib.contextmanager
def calls_logged():
    """Each pass through the operators, as its direction and its layer's scale."""
    log = []

    def logged(name):
        real = getattr(PackAttention, name)

        def method(*arguments):
            log.append((name, arguments[-1].scale))
            return real(*arguments)

        return mock.patch.object(PackAttention, name, method)

    with logged("forward"), logged("backward"):
        yield log


def forward_passes_in_flight(attend, groups, **options):
    """Every forward runs before any backward, and nothing else holds on to the layouts."""
    packs = [
        Pack([37 + 9 * n, *MIXED[:n]], group.size, seed=n, **options)
        for n, group in enumerate(groups)
    ]
    with calls_logged() as log:
        pending = [pack.forward(g, attend=attend) for pack, g in zip(packs, groups, strict=True)]
        for pack, group, backward in zip(packs, groups, pending, strict=True):
            results, expected = backward(), pack.expected()
            pack.check(group, results, expected)
            if group.size == 1:
                pack.check_sinks([results], expected)
    return sum(name == "forward" for name, _ in log) / len(packs)


def every_kind_of_group():
    return [group_of(2), group_of(1), two_level_groups(2)[4], group_of(4)]


def eager_forward_passes(policy):
    return {
        forward_passes_in_flight(under(policy), every_kind_of_group(), **options)
        for options in ({}, {"window": 9, "sinks": True}, {"softcap": 2.0})
    }


@pytest.mark.parametrize(("policy", "passes"), [("full", 2), ("keep", 1)])
def test_kept_attention_runs_forward_once(ranks, policy, passes):
    assert ranks.run(4, eager_forward_passes, policy) == [{passes}] * 4


def compiled_forward_passes(policy, options):
    torch.compiler.reset()
    compiled = torch.compile(under(policy), backend="aot_eager", fullgraph=True, dynamic=True)
    groups = [group_of(2), group_of(1), group_of(2), group_of(1)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        return forward_passes_in_flight(compiled, groups, **options)


@pytest.mark.parametrize(
    ("policy", "passes", "options"),
    [
        ("keep", 1, {"window": 9, "sinks": True}),
        pytest.param("full", 2, {"scale": 0.3}, marks=pytest.mark.slow),
        pytest.param("none", 1, {"softcap": 2.0}, marks=pytest.mark.slow),
    ],
)
def test_one_graph_serves_every_pack_and_group(ranks, policy, passes, options):
    assert ranks.run(2, compiled_forward_passes, policy, options) == [passes] * 2


def independent_calls(first, second, layout):
    outputs = (attention(2 * x, x, x, layout, scale=n) for n, x in [(1.0, first), (2.0, second)])
    return sum(out.sum(1) for out in outputs)


@pytest.mark.slow
def test_inductor_orders_independent_calls_alike_whatever_their_sizes():
    """Left to itself, it differentiates whichever call frees more memory first."""
    layout, logs = Pack([24], 1).layout(ALONE), []
    options = {"cpp_cache_precompile_headers": False, "fx_graph_cache": False}
    for heads in (2, 17), (17, 2):
        torch.compiler.reset()
        inputs = [torch.randn(24, n, 8, requires_grad=True) for n in heads]
        with calls_logged() as log, torch._inductor.config.patch(options):
            out = torch.compile(independent_calls, fullgraph=True)(*inputs, layout)
            found = torch.autograd.grad(out.sum(), inputs)
        logs.append(log)
        expected = torch.autograd.grad(independent_calls(*inputs, layout).sum(), inputs)
        torch.testing.assert_close(found, expected)
    assert logs[0] == logs[1] and len(logs[0]) == 4


@pytest.mark.parametrize("reason", ["memory budget", "Transformer Engine"])
def test_attention_stays_out_of_a_graph_that_could_not_hold_it(reason):
    graphs, pack = [], Pack([24], 1, dtype=torch.bfloat16)
    budget = torch._functorch.config.patch(activation_memory_budget=0.5)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    with budget if reason == "memory budget" else transformer_engine() as backend:
        pack.verify(ALONE, backend, compiled)
    assert len(graphs) == 2 and not any("dyncp" in graph.code for graph in graphs)


def test_the_fake_implementations_match_the_real_ones():
    pack = Pack([9, 4], 1, widths=(8, 4), sinks=True)
    tensors = [t.requires_grad_() for t in pack.qkv]
    for options in (None, None, None, None), (0.5, 3, None, 2.0):
        arguments = *tensors, pack.layout(ALONE).handle, *options
        torch.library.opcheck(ATTENTION, arguments, test_utils=["test_schema", "test_faketensor"])


def test_a_packs_indices_last_until_its_backward_and_no_longer():
    pack = Pack([9], 1, window=4)
    qkv = [t.requires_grad_() for t in pack.qkv]
    gc.disable()  # they are on the GPU, so they must not wait for a collection
    try:
        layout = pack.layout(ALONE)
        alive, copy = weakref.ref(PackAttention.of(layout.handle)), layout.handle.clone()
        out = attention(*qkv, layout, window=4)
        del layout
        assert alive()
        out.sum().backward()
        del out
        assert not alive()
    finally:
        gc.enable()
    with pytest.raises(InputError, match="keep the microbatch until its backward"):
        ATTENTION(*qkv, None, copy, None, None, None, None)


def test_a_second_derivative_is_refused():
    pack = Pack([9], 1)
    q, k, v = (t.requires_grad_() for t in pack.qkv)
    out = attention(q, k, v, pack.layout(ALONE))
    (dq,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(InputError, match="no second derivative"):
        dq.sum().backward()
