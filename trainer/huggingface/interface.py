"""The function that transformers' attention layers call through `AttentionInterface`.

No mask function is registered beside it, so transformers builds no T×T mask. The pack arrives as a
keyword of the model's call, which recompute repeats, so nothing is kept between calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from scheduler_service.errors import InputError

from .limits import Unsupported

IMPLEMENTATION = "dyncp"

_BOOKKEEPING = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_FEATURES = {
    "attention_mask": "an attention mask of its own",
    "softcap": "attention soft-capping",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a position bias in attention",
    "indices": "sparse attention",
}


@dataclass(eq=False)
class Pack:
    """What one call of the model attends over.

    Attributes:
        attend: Takes `[T, heads, width]` queries, keys and values, and the keyword `scale`.
        windows: The sliding window that each layer so far has asked for, or None.
    """

    attend: Callable[..., Tensor]
    windows: list[int | None] = field(default_factory=list)


def call(model: Any, tokens: Tensor, positions: Tensor, pack: Pack) -> Tensor:
    """The model's `[T, V]` logits for `[T]` tokens."""
    if model.config._attn_implementation != IMPLEMENTATION:
        raise InputError(
            f"the model's attention implementation is {model.config._attn_implementation!r}, which "
            "would mix a pack's documents; leave it as PackedCausalLM set it, and pass "
            "microbatches only outside `unpacked()`"
        )
    logits = call_plainly(model, tokens, position_ids=positions[None], dyncp_pack=pack)
    if not pack.windows:
        raise Unsupported("no layer that attends through transformers' AttentionInterface")
    return logits


def call_plainly(model: Any, tokens: Tensor, **keywords: Any) -> Tensor:
    if getattr(model.config, "output_router_logits", False):  # for a loss over local tokens
        keywords["output_router_logits"] = False
    output = model(input_ids=tokens[None], use_cache=False, return_dict=True, **keywords)
    logits: Tensor = output.logits.squeeze(0)
    return logits


@contextmanager
def implemented_by(model: Any, implementation: str) -> Iterator[None]:
    previous = model.config._attn_implementation
    model.set_attn_implementation(implementation)
    try:
        yield
    finally:
        model.set_attn_implementation(previous)


class MissingPack(InputError):
    """An attention layer was called without a pack."""


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    dyncp_pack: Pack | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, T, width]` tensors to `[1, T, heads, width]`."""
    if dyncp_pack is None:
        raise MissingPack(
            "this model now trains on packs, and was called without a microbatch; call its "
            "PackedCausalLM as `packed(microbatch)`, or use it inside `with packed.unpacked():`"
        )
    if dropout:
        raise Unsupported(f"attention dropout of {dropout}", "set it to 0 in the model's config")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Unsupported("bidirectional attention")
    # What is not known to be harmless may change the scores, as each new kind of attention has.
    for name, given in {"attention_mask": attention_mask, **others}.items():
        if given is not None and name not in _BOOKKEEPING and not name.startswith("output_"):
            raise Unsupported(f"{_FEATURES.get(name, 'an unknown attention option')} ({name})")
    dyncp_pack.windows.append(sliding_window)
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return dyncp_pack.attend(q, k, v, scale=scaling).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)
