"""Corrects two features in which transformers assumes that the input is one whole document.

They are Llama 4's attention temperature, and longrope's choice of scaling factors.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from scheduler_service.architectures import Obstacle, Unsupported

from ..patching import patch
from .pack import PackContext


def temper_by_position(layer: Any, q: Tensor, positions: Tensor) -> Tensor:
    """Rescales `[T, heads, width]` queries by Llama 4's temperature at their true positions.

    transformers has already applied the temperature of each row's index in the tensor, which in a
    pack is not its position in its document.
    """
    if not getattr(layer, "attn_temperature_tuning", False) or layer.use_rope:
        return q
    indices = torch.stack([positions, torch.arange(len(q), device=q.device)]).float()
    due, applied = ((indices + 1) / layer.floor_scale).floor().log1p() * layer.attn_scale + 1
    wide = torch.promote_types(q.dtype, torch.float32)
    factors: Tensor = due.to(wide) / applied
    return (q * factors[:, None, None]).to(q.dtype)


@contextmanager
def early_temperature(model: nn.Module) -> Iterator[None]:
    """Makes Llama 4's temperature rise from token 2, not 8,192, so that a short check sees it."""
    with ExitStack() as undo:
        for layer in model.modules():
            if hasattr(layer, "floor_scale"):
                patch(undo, layer, "floor_scale", 2)
        yield


@contextmanager
def longrope_by_document(model: Any, pack: PackContext) -> Iterator[None]:
    """Gives each document the longrope factors for its own length.

    transformers would pick one set for the whole pack, by its largest position.
    """
    with ExitStack() as hooks:
        if (threshold := longrope_threshold(model)) is not None:
            choose = functools.partial(_choose, threshold, pack)
            hooks.enter_context(_rotary(model).register_forward_hook(choose, with_kwargs=True))
        yield


def longrope_threshold(model: Any) -> int | None:
    """The length above which all of a document's tokens get other factors, if there is one."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kind = rope.get("rope_type", "default")
    # PhiMoE picks its amplitude in the same way, under any scaled RoPE.
    is_long = kind == "longrope" or (kind != "default" and "long_mscale" in rope)
    return int(rope["original_max_position_embeddings"]) if is_long else None


def _rotary(model: Any) -> nn.Module:
    """The model's rotary embedding. It runs before the layers, so recompute never repeats it."""
    found = [each for each in model.get_decoder().children() if hasattr(each, "inv_freq")]
    if len(found) != 1:
        fix = "give its config a fixed rope_type, such as yarn or linear"
        raise Unsupported(Obstacle("longrope without one rotary embedding for all layers", fix))
    rotary: nn.Module = found[0]
    return rotary


def _choose(
    threshold: int, pack: PackContext, rotary: nn.Module, inputs: Any, keywords: Any, _output: Any
) -> Any:
    hidden = inputs[0] if inputs else keywords["x"]
    is_long, positions = pack.lengths > threshold, pack.positions
    # transformers picks the factors by the largest position. So compute both tables, each with an
    # extra position that forces the choice, and then select for each token.
    short = torch.cat([positions.masked_fill(is_long, 0), positions.new_zeros(1)])
    long = torch.cat([positions, positions.new_full((1,), threshold)])
    tables = [rotary.forward(hidden, each[None]) for each in (short, long)]

    def merge(for_short: Tensor, for_long: Tensor) -> Tensor:
        return torch.where(is_long[:, None], for_long[..., :-1, :], for_short[..., :-1, :])

    return merge(*tables) if isinstance(tables[0], Tensor) else tuple(map(merge, *tables))
