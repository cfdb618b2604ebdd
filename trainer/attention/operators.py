"""Attention as two `torch.library` operators, `dyncp::attention` and `dyncp::attention_backward`.

The compiler and selective checkpointing each see one opaque call. The pack enters as the layout's
handle, a tensor, so one graph serves every pack and group. Backward saves that handle, and so runs
on forward's group however many other microbatches have run in between.

The operators communicate, so every rank of a group must make the same calls in the same order.
Ranks compile on packs of different sizes, so the compiler must not drop, repeat or reorder a call
because of a tensor's size:

- Dropping an unused call, merging equal ones, and repeating those in a checkpointed region follow
  from the graph alone, so all ranks do alike.
- Inductor orders independent calls by the memory that they need. `_keep_calls_in_order` stops that.
- Under an activation memory budget the partitioner repeats calls by their size, so `attention`
  stays out of such a graph.

PyTorch's own effect tokens do not serve here: they fail in a recomputed region.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from scheduler_service.errors import InputError

from .layer import AttentionLayer
from .pack import PackAttention

_OPTIONS = "Tensor handle, float? scale, SymInt? window, SymInt? chunk, float? softcap"
_library = torch.library.Library("dyncp", "FRAGMENT")
_library.define(
    f"attention(Tensor q, Tensor k, Tensor v, Tensor? sinks, {_OPTIONS}) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.define(
    "attention_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
# It returns out, and lse as `[heads, tokens]` in float32 or wider.
ATTENTION = torch.ops.dyncp.attention.default
ATTENTION_BACKWARD = torch.ops.dyncp.attention_backward.default


class _Keeping(threading.local):
    """The `keep_attention` region that this thread is inside, if any."""

    def __init__(self) -> None:
        # With a default on the class, torch 2.11's compiler would read that in place of this.
        self.region: _KeptRegion | None = None


keeping = _Keeping()


class _KeptRegion:
    """A checkpointed region's forward pass, which records attention's results, or its recompute."""

    def __init__(self, results: list[tuple[Tensor, Tensor]], *, replays: bool) -> None:
        self.results, self.replays = results, replays

    def __enter__(self) -> None:
        self.unread = iter(self.results)
        self._outer, keeping.region = keeping.region, self

    def __exit__(self, *_: object) -> None:
        keeping.region = self._outer


def keep_attention() -> Any:
    """A `context_fn` for `torch.utils.checkpoint`, which then recomputes everything but attention.

    It keeps attention's output and log-sum-exp, so that the ring's forward runs once.
    """
    if torch._guards.TracingContext.try_get() is not None:
        return create_selective_checkpoint_contexts([ATTENTION])
    # Uncompiled, those contexts would take every operator through Python. They also fail if the
    # recompute makes a call that the forward pass did not, such as a cast that autocast had cached.
    results: list[tuple[Tensor, Tensor]] = []
    return _KeptRegion(results, replays=False), _KeptRegion(results, replays=True)


def check_tensors(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, rows: int) -> None:
    if not (
        q.dim() == k.dim() == v.dim() == 3
        and q.size(0) == k.size(0) == v.size(0) == rows
        and q.size(2) == k.size(2)
        and k.size(1) == v.size(1)
    ):
        raise InputError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; pass "
            f"this rank's shard as [{rows}, heads, head_dim], [{rows}, kv_heads, head_dim] and "
            f"[{rows}, kv_heads, value_dim]"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; use one dtype")
    if sinks is not None and (sinks.shape != q.shape[1:2] or sinks.device != q.device):
        raise InputError(
            f"sinks has shape {list(sinks.shape)} on {sinks.device}; give one score for each "
            f"query head, [{q.size(1)}] on {q.device}"
        )


_layer = functools.lru_cache(AttentionLayer)  # a model has few kinds, and asks for them often


def _forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, handle: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    region = keeping.region
    if region is not None and region.replays:
        out, lse = next(region.unread)
        return out.detach(), lse.detach()
    pack = PackAttention.of(handle)
    check_tensors(q, k, v, sinks, pack.local_tokens)
    layer = _layer(q.size(1), k.size(1), q.size(2), v.size(2), *options)
    out, lse = pack.forward(q.contiguous(), k.contiguous(), v.contiguous(), sinks, layer)
    out, lse = out.contiguous(), lse.T.contiguous()
    if region is not None:
        region.results.append((out, lse))
    # Without the detach, `out` would be a view for some packs and not for others, and Dynamo would
    # compile the code after this call twice.
    return out.detach(), lse.detach()


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    dout, q, k, v, out, lse = (tensor.contiguous() for tensor in arguments[:6])
    handle, *options = arguments[6:]
    layer = _layer(q.size(1), k.size(1), q.size(2), v.size(2), *options)
    gradients = PackAttention.of(handle).backward(dout, (q, k, v, out, lse.T), layer)
    return tuple(gradient.contiguous() for gradient in gradients)


# A `TorchDispatchMode` that should see the work inside the operators calls these in their place.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    ATTENTION: _forward,
    ATTENTION_BACKWARD: _backward,
}


def _fake_forward(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    _keep_calls_in_order()
    tokens, heads = q.shape[:2]
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(tokens, heads, v.size(-1)), q.new_empty(heads, tokens, dtype=wide)


def _fake_backward(_dout: Tensor, *saved: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # The handle is not saved as a tensor, or offloading hooks would copy it.
    q, k, v, sinks, *ctx.arguments = inputs
    ctx.save_for_backward(q, k, v, *output, sinks)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, sinks = ctx.saved_tensors
    if dout is None:  # the other ranks of the ring still need this one's keys
        dout = torch.zeros_like(out)
    dq, dk, dv = ATTENTION_BACKWARD(dout, q, k, v, out, lse, *ctx.arguments)
    dsinks = None
    if ctx.needs_input_grad[3]:
        sink_weights = (sinks - lse.T).exp()
        dsinks = -(sink_weights * (dout.to(lse.dtype) * out).sum(-1)).sum(0).to(sinks.dtype)
    return dq, dk, dv, dsinks, *[None] * len(ctx.arguments)


def _refuse_second_derivative(_ctx: Any, *_: Tensor) -> None:
    raise InputError("attention has no second derivative")


@functools.cache
def _keep_calls_in_order() -> None:
    """Make Inductor run a graph's attention calls in the graph's own order.

    It is called when attention is first traced, because importing Inductor takes seconds.
    """
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def lower(operator: Any, *arguments: Any) -> Any:
        graph, start = V.graph, len(V.graph.operations)
        earlier: list[Any] = [op for op in graph.operations if _is_ours(op)]
        results = lowering.fallback_handler(operator, add_to_fallback_set=False)(*arguments)
        for call in filter(_is_ours, graph.operations[start:]):
            waits_for = graph.additional_buffer_deps[call.get_operation_name()]
            waits_for.update(op.get_name() for op in earlier[-1:])
        return results

    for operator in IMPLEMENTATIONS:
        register = lowering.register_lowering(operator, type_promotion_kind=None)
        register(functools.partial(lower, operator))


def _is_ours(operation: Any) -> bool:
    return getattr(operation, "op_overload", None) in IMPLEMENTATIONS


for _operator, _fake in (ATTENTION, _fake_forward), (ATTENTION_BACKWARD, _fake_backward):
    _library.impl(_operator, IMPLEMENTATIONS[_operator], "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(ATTENTION, _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd(ATTENTION_BACKWARD, _refuse_second_derivative, lib=_library)
