"""PyTorch's variable-length flash kernel for CUDA: one call for all of a block's documents.

The public `varlen_attn` cannot serve a ring, because its backward uses the block's own out and
lse. The two operators under it take the merged ones, and their arguments hold from torch 2.11 on.
They run FlashAttention 2, until `activate` puts version 3 or 4 behind them.
"""

import functools
import importlib.util

import torch
from torch import Tensor
from torch.nn import attention as flash_registry

from scheduler_service.errors import InputError

from ..blocks import Block
from ..layer import AttentionLayer
from .base import FusedKernel, Gradients

_FORWARD = torch.ops.aten._flash_attention_forward.default
_BACKWARD = torch.ops.aten._flash_attention_backward.default
MAX_WIDTH = 256
BUILT_IN = "fa2"
# Fastest first: the module that each needs, and the major compute capabilities that it runs on.
_NEWER = {"fa3": ("flash_attn_interface", (9,)), "fa4": ("flash_attn.cute", (9, 10))}


class CudaKernel(FusedKernel):
    width_multiple = 8

    def obstacle(self, layer: AttentionLayer) -> str | None:
        if layer.width > MAX_WIDTH:
            return f"a head size above {MAX_WIDTH}"
        return super().obstacle(layer)

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise InputError(
                f"flash attention on CUDA runs in bfloat16 or float16, not {dtype}; "
                "train in bfloat16, or call it under torch.autocast"
            )
        if device.type == "cuda" and (capability := _capability(device)) < (8, 0):
            raise InputError(
                f"flash attention needs compute capability 8.0 or newer, and {device} has "
                f"{capability[0]}.{capability[1]}; use an Ampere or later GPU, or the CPU"
            )

    def _forward(
        self, tensors: list[Tensor], block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _FORWARD(
            *tensors,
            *_boundaries(block),
            dropout_p=0.0,
            is_causal=block.diagonal,
            return_debug_mask=False,
            scale=layer.score_scale,
            **_window(layer),
        )
        return out, lse.T

    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, layer: AttentionLayer
    ) -> Gradients:
        rng_state, unused = _no_dropout_state(lse.device)
        dq, dk, dv = _BACKWARD(
            *tensors,
            lse.T.contiguous(),  # read through a raw pointer as [H, T], whatever its strides
            *_boundaries(block),
            dropout_p=0.0,
            is_causal=block.diagonal,
            rng_state=rng_state,
            unused=unused,
            scale=layer.score_scale,
            **_window(layer),
        )
        return dq, dk, dv


def newer_kernels(device: torch.device) -> list[str]:
    """The later versions of FlashAttention that are installed and suit the device."""
    if device.type != "cuda":
        return []
    major, _ = _capability(device)
    return [name for name, (module, majors) in _NEWER.items() if major in majors and _has(module)]


def activate(name: str) -> None:
    """Put a version of FlashAttention behind the operators, for the whole process."""
    if name != BUILT_IN:
        flash_registry.activate_flash_attention_impl(name.upper())
    elif flash_registry.current_flash_attention_impl():
        flash_registry.restore_flash_attention_impl()


def _has(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # of its parent package
        return False


def _window(layer: AttentionLayer) -> dict[str, int]:
    # Left out when there is none: torch 2.11 refuses any window in FlashAttention 4's backward.
    return {"window_size_left": layer.window - 1, "window_size_right": 0} if layer.window else {}


def _boundaries(block: Block) -> tuple[Tensor, Tensor, int, int]:
    # The longest lengths need only be upper bounds. At 1, the kernel takes a shortcut for
    # decoding, which reorders lse when heads are grouped.
    queries, keys = block.queries, block.keys
    return queries.boundaries, keys.boundaries, max(queries.longest, 2), max(keys.longest, 2)


@functools.cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def _no_dropout_state(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.zeros(2, dtype=torch.uint64, device=device), torch.empty(0, device=device)
