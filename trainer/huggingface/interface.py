"""The function that transformers' attention layers call through `AttentionInterface`.

No mask function is registered for it, so transformers builds no T×T mask. But some models state a
layer's window only through the mask that they ask for. So the start-up check runs the model once
under a second implementation, `SURVEY`, whose masks are placeholders tagged with the size of the
window or chunk.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from scheduler_service.architectures import LengthLimit, Obstacle, Unsupported, refuse
from scheduler_service.errors import InputError

from .pack import KEYWORD, PLAIN, PackContext, Reach
from .positions import longrope_by_document, temper_by_position

IMPLEMENTATION = "dyncp"
SURVEY = "dyncp_survey"

_OWN_MASK = "an attention mask of its own"
_BOOKKEEPING = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
_BOOKKEEPING |= {PLAIN}
_FEATURES = {
    "attention_mask": _OWN_MASK,
    "position_bias": "a position bias in attention",
    "indices": "sparse attention",
}


def call(model: Any, tokens: Tensor, pack: PackContext, **keywords: Any) -> Tensor:
    """The model's logits for `[T]` tokens: `[T, V]` for a language model."""
    if model.config._attn_implementation not in (IMPLEMENTATION, SURVEY):
        raise InputError(
            f"the model's attention implementation is {model.config._attn_implementation!r}, which "
            "would mix a pack's documents; leave it as PackedCausalLM set it, and pass "
            "microbatches only outside `unpacked()`"
        )
    keywords |= {KEYWORD: pack, "position_ids": pack.positions[None]}
    with longrope_by_document(model, pack):
        return call_plainly(model, tokens, **keywords)


def call_plainly(model: Any, tokens: Tensor, **keywords: Any) -> Tensor:
    """The logits for `[T]` tokens, or for a batch of `[B, T]` with B above 1."""
    # With router logits, the model would add a balance loss over this rank's tokens alone.
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        keywords["output_router_logits"] = False
    batch = tokens.view(-1, tokens.size(-1))
    output = model(input_ids=batch, use_cache=False, return_dict=True, **keywords)
    logits: Tensor = output.logits.squeeze(0)
    return logits


def set_implementation(model: Any, implementation: str) -> None:
    """Sets the model's attention, except that of a vision tower, which never sees a pack."""
    names = set(model.config.sub_configs)
    by_part = dict.fromkeys(["", *names - {"vision_config"}], implementation)
    model.set_attn_implementation(by_part if "vision_config" in names else implementation)


@contextmanager
def implemented_by(model: Any, implementation: str) -> Iterator[None]:
    previous = model.config._attn_implementation
    set_implementation(model, implementation)
    try:
        yield
    finally:
        set_implementation(model, previous)


class MissingPack(InputError):
    """An attention layer was called without a pack."""


class Survey:
    """The windows and options that the attention layers ask for in one forward pass.

    Attributes:
        reaches: Each layer's window or chunk, according to its mask.
        limits: The lengths beyond which a layer's `sliding_window` and its mask disagree.
        dropouts: Obstacles that do not keep the rest of the check from running.
    """

    def __init__(self) -> None:
        self.reaches: dict[nn.Module, Reach] = {}
        self.limits: list[LengthLimit] = []
        self.obstacles: list[Obstacle] = []
        self.dropouts: list[Obstacle] = []


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    dyncp_pack: PackContext | None = None,
    dyncp_survey: Survey | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[1, heads, T, width]` tensors to `[1, T, heads, width]`."""
    if dyncp_pack is None:
        raise MissingPack(
            "this model now trains on packs, and was called without a microbatch; call its "
            "PackedCausalLM as `packed(microbatch)`, or use it inside `with packed.unpacked():`"
        )
    viewed = getattr(attention_mask, "_base", None)  # Gemma 4 hands some layers a view
    reach = getattr(attention_mask if viewed is None else viewed, SURVEY, Reach())
    others["attention_mask"] = None if any(reach) else attention_mask
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    obstacles = list(_obstacles(bool(is_causal), others))
    fix = "set it to 0 in the model's config"
    dropouts = [Obstacle(f"attention dropout of {dropout}", fix)] if dropout else []
    if dyncp_survey is not None:
        dyncp_survey.dropouts += dropouts
        dyncp_survey.obstacles += obstacles
        if dyncp_survey.reaches.setdefault(module, reach) != reach:
            dyncp_survey.obstacles.append(Obstacle("a layer that runs with several windows"))
        if sliding_window and sliding_window != reach.window:
            shorter = min(sliding_window, reach.window or sliding_window)
            dyncp_survey.limits.append(LengthLimit(shorter, "an ambiguous sliding window"))
    else:
        refuse([*dropouts, *obstacles])
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    q = temper_by_position(module, q, dyncp_pack.positions)
    output = dyncp_pack.attend(module, q, k, v, scale=scaling, softcap=softcap, sinks=s_aux)
    return output.unsqueeze(0), None


def _obstacles(is_causal: bool, others: dict[str, Any]) -> Iterator[Obstacle]:
    if not is_causal:
        yield Obstacle("bidirectional attention")
    # An unknown keyword may change the attention scores, so all but those known to be harmless are
    # refused.
    for name, given in others.items():
        if given is not None and name not in _BOOKKEEPING and not name.startswith("output_"):
            yield Obstacle(f"{_FEATURES.get(name, 'an unknown attention option')} ({name})")


def _named_mask(
    *, config: Any, local_size: int | None = None, use_vmap: bool = False, **sizes: Any
) -> Tensor | None:
    if use_vmap:  # transformers' sign that the model laid a pattern of its own over the mask
        raise Unsupported(_OWN_MASK)
    if local_size is None:
        return None
    rows = sizes["kv_length"]
    mask = torch.ones(1, 1, rows, rows, dtype=torch.bool, device=sizes.get("device"))
    is_chunk = local_size == getattr(config, "attention_chunk_size", None)
    setattr(mask, SURVEY, Reach(chunk=local_size) if is_chunk else Reach(window=local_size))
    return mask


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionInterface.register(SURVEY, _attention)
AttentionMaskInterface.register(SURVEY, _named_mask)
