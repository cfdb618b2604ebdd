"""Finds the parts of a transformers model that sharding, LoRA, FP8 and compiling act on."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The model's decoder layers, inner ones first, which is the order for `fully_shard`."""
    modules = reversed(list(model.modules()))
    return [m for m in modules if isinstance(m, GradientCheckpointingLayer)]


def language_layers(model: Any) -> list[nn.Module]:
    """The language model's outermost decoder layers, in the order in which they run."""
    layers = decoder_layers(model.get_decoder())[::-1]
    inner = {each for layer in layers for each in decoder_layers(layer) if each is not layer}
    return [layer for layer in layers if layer not in inner]


def language_parameters(model: Any) -> set[nn.Parameter]:
    """Of a multimodal model, all but those of its encoders and projectors."""
    parts = (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings())
    return {parameter for part in parts for parameter in part.parameters()}


def tower_linear_layers(model: Any) -> dict[str, nn.Module]:
    """The linear layers in the blocks of a vision tower."""
    blocks = set(decoder_layers(model)) - set(decoder_layers(model.get_decoder()))
    inside = {module for block in blocks for module in block.modules()}
    return {n: m for n, m in model.named_modules() if m in inside and isinstance(m, nn.Linear)}


def untied_ends(model: Any) -> list[nn.Module]:
    """The embedding and the output layer, unless they share a weight with anything."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
    return [end for end in ends if all(uses[weight] == 1 for weight in end.parameters())]


def experts_of(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if name.endswith(".experts")}


def routed_parts(model: nn.Module) -> list[nn.Module]:
    """Routers and experts, whose work depends on the tokens' values."""
    return [
        child
        for module in model.modules()
        if hasattr(module, "experts") or hasattr(module, "router")
        for name, child in module.named_children()
        if name in ("experts", "gate", "router", "input_linear", "output_linear")
    ]


def batch_dependent_modules(module: nn.Module) -> list[nn.Module]:
    """The outermost modules whose rounding of one token depends on the other tokens.

    An expert multiplies however many rows were routed to it, and 8-bit layers may share one scale
    among all rows.
    """
    is_sparse = not {"experts", "router"}.isdisjoint(dict(module.named_children()))
    if is_sparse or re.search("(float8|fp8|8bit)", type(module).__name__, re.IGNORECASE):
        return [module]
    return [found for child in module.children() for found in batch_dependent_modules(child)]


def recurrent_mixers(model: nn.Module) -> list[nn.Module]:
    """Mamba and linear-attention layers, recognised by their short convolution."""
    return [m for m in model.modules() if any(isinstance(c, nn.Conv1d) for c in m.children())]


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """The language model's linear layers, without routers, routed experts and the head."""
    left_out = {part for routed in routed_parts(model) for part in routed.modules()}
    left_out.add(model.get_output_embeddings())
    # Mamba's fused kernel takes this layer's weight, and never calls it.
    left_out |= {m.out_proj for m in model.modules() if hasattr(m, "D") and hasattr(m, "out_proj")}
    inside = set(model.get_decoder().modules()) - left_out
    named = model.named_modules()
    return {name: m for name, m in named if m in inside and isinstance(m, nn.Linear | Conv1D)}


def recomputes(model: nn.Module) -> bool:
    """Whether transformers' checkpointing is on, or torch's wrapper is around some layer."""
    return any(
        getattr(each, "gradient_checkpointing", False) or hasattr(each, "checkpoint_fn")
        for each in model.modules()
    )
