"""Runs transformers' recurrent layers, which it calls mixers, under context parallelism.

A mixer calls its convolution and its scan as globals of its `modeling_*.py`, and passes on the
keywords of the model's call. We replace those globals for the whole process, with wrappers that act
only when the keywords hold a pack. Hooks around the mixer move its tokens from zigzag order to one
contiguous slice of the pack for each rank (a `Stretch`), and back.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from scheduler_service.architectures import Obstacle, Unsupported

from ..recurrent import Stretch
from ..recurrent.scans import DeltaRule, Mamba2
from .pack import KEYWORD, PLAIN, PackContext
from .parts import recurrent_mixers

_CONVOLUTION = "causal_conv1d_fn"

Kernel = Callable[..., Any]


class Mixers:
    """A model's recurrent layers; most models have none."""

    def __init__(self, model: Any) -> None:
        self.layers = recurrent_mixers(model.get_decoder())
        self._hooks: list[RemovableHandle] = []

    def obstacles(self) -> Iterator[Obstacle]:
        for layer in self.layers:
            if _source(layer) is None:
                yield unhooked(layer)

    def attach(self) -> None:
        for layer in self.layers:
            is_attached = _enter in layer._forward_pre_hooks.values()  # by an earlier adapter
            if is_attached or (source := _source(layer)) is None:
                continue
            for name, packed in _PACKED_FORMS.items():
                original = getattr(source, name, None)
                if callable(original) and not isinstance(original, _Rebound):
                    setattr(source, name, _Rebound(original, packed))
            self._hooks.append(layer.register_forward_pre_hook(_enter, with_kwargs=True))
            self._hooks.append(layer.register_forward_hook(_leave, with_kwargs=True))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def unhooked(layer: nn.Module) -> Obstacle:
    return Obstacle(
        f"recurrent layers ({type(layer).__name__}) whose state we cannot reach in transformers "
        f"{transformers.__version__}",
        "for Mamba-2, gated delta net, Kimi Linear or LFM2 use transformers 5.27, and otherwise "
        "choose another model",
    )


def _source(layer: nn.Module) -> ModuleType | None:
    """The file that defines the layer, if the layer's convolution can be rebound there."""
    sources = (sys.modules.get(kind.__module__) for kind in type(layer).__mro__)
    return next((each for each in sources if callable(getattr(each, _CONVOLUTION, None))), None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(_layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if (pack := keywords.get(KEYWORD)) is None:
        return None
    if inputs:
        return (pack.enter(inputs[0].squeeze(0))[None], *inputs[1:]), keywords
    moved = pack.enter(keywords["hidden_states"].squeeze(0))[None]
    return inputs, keywords | {"hidden_states": moved}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(_layer: nn.Module, _inputs: Any, keywords: dict[str, Any], output: Any) -> Any:
    if (pack := keywords.get(KEYWORD)) is None:
        return None
    if isinstance(output, tuple):
        return pack.leave(output[0].squeeze(0))[None], *output[1:]
    return pack.leave(output.squeeze(0))[None]


class _Rebound:
    def __init__(self, original: Kernel, packed: Kernel) -> None:
        self.original, self._packed = original, packed

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if KEYWORD not in keywords and PLAIN not in keywords:
            return self.original(*inputs, **keywords)
        return self._on_pack(*inputs, **keywords)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_pack(self, *inputs: Any, **keywords: Any) -> Any:
        pack, kernel = keywords.pop(KEYWORD, None), self.original
        if keywords.pop(PLAIN, False):
            kernel = functools.partial(_on_cpu, kernel)
        if pack is None:
            return kernel(*inputs, **keywords)
        return self._packed(kernel, pack, *inputs, **keywords)


def _on_cpu(kernel: Kernel, *inputs: Any, **keywords: Any) -> Any:
    device = inputs[0].device
    inputs, keywords = tree_map_only(Tensor, Tensor.cpu, (inputs, keywords))
    return tree_map_only(Tensor, lambda each: each.to(device), kernel(*inputs, **keywords))


def _convolve(
    kernel: Kernel,
    pack: PackContext,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """On `[1, channels, T]`."""
    options = {"activation": activation} | ({"dilation": dilation} if dilation != 1 else {})

    def convolution(rows: Tensor) -> Tensor:
        output: Tensor = kernel(rows.T[None], weight, bias, **options)
        return output.squeeze(0).T

    def operation(stretch: Stretch, rows: Tensor, *, packed: bool) -> Tensor:
        return stretch.convolve(convolution, rows, (weight.size(-1) - 1) * dilation + 1)

    return pack.recur(operation, hidden_states.squeeze(0).T).T[None]


def _delta_rule(
    kernel: Kernel,
    pack: PackContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    rows = (each.squeeze(0) for each in (query, key, value, g, beta))
    return pack.recur(DeltaRule(kernel, use_qk_l2norm_in_kernel), *rows)[None], None


def _mamba2(
    kernel: Kernel,
    pack: PackContext,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    z: Tensor | None = None,
    **others: Any,
) -> Tensor:
    if z is not None:
        raise Unsupported("a gate inside its Mamba-2 scan")
    names = ("D", "dt_bias", "dt_softplus", "dt_limit")
    scan = Mamba2(kernel, A, chunk_size, **{n: others[n] for n in names if n in others})
    return pack.recur(scan, *(each.squeeze(0) for each in (x, dt, B, C)))[None]


def _decline(*_inputs: Any, **_keywords: Any) -> None:
    """Replaces Mamba-2's fused kernel, which would bypass our convolution and scan.

    When this returns None, the mixer calls those two separately.
    """


_PACKED_FORMS: dict[str, Kernel] = {
    _CONVOLUTION: _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_split_conv1d_scan_combined": _decline,
}
