"""What all versions of FlashAttention share, and version 2, which comes with PyTorch.

Each takes all of a block's documents in one call. Their public functions cannot serve a ring,
because their backward uses the block's own out and lse. So we call the two passes under them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..blocks import Block
from ..layer import AttentionLayer
from .base import FusedKernel, Gradients

# Their arguments hold from torch 2.11 on.
_FORWARD = torch.ops.aten._flash_attention_forward.default
_BACKWARD = torch.ops.aten._flash_attention_backward.default
MAX_WIDTH = 256


class CudaKernel(FusedKernel):
    """A version of FlashAttention.

    Attributes:
        module: What must be installed.
        capabilities: The major compute capabilities that an installable version runs on.
        max_seqlen_floor: The smallest `max_seqlen` that a call passes; it need only be an upper
            bound. At 1, FlashAttention takes its path for decoding, which lays out lse differently.
    """

    module = "torch"
    capabilities: tuple[int, ...] = ()
    width_multiple = 8
    max_seqlen_floor = 2

    def obstacle(self, layer: AttentionLayer) -> str | None:
        return f"a head size above {MAX_WIDTH}" if layer.width > MAX_WIDTH else None

    def check(self, device: torch.device, dtype: torch.dtype) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise InputError(
                f"flash attention on CUDA runs in bfloat16 or float16, not {dtype}; "
                "train in bfloat16, or call it under torch.autocast"
            )
        if device.type == "cuda" and (found := capability(device)) < (8, 0):
            raise InputError(
                f"flash attention needs compute capability 8.0 or newer, and {device} has "
                f"{found[0]}.{found[1]}; use an Ampere or later GPU, or the CPU"
            )

    def boundaries(self, block: Block) -> dict[str, Any]:
        return {
            "cu_seqlens_q": block.queries.boundaries,
            "cu_seqlens_k": block.keys.boundaries,
            "max_seqlen_q": max(block.queries.longest, self.max_seqlen_floor),
            "max_seqlen_k": max(block.keys.longest, self.max_seqlen_floor),
        }

    def shared_options(self, block: Block, layer: AttentionLayer) -> dict[str, Any]:
        """The keywords that versions 3 and 4 spell alike."""
        scores = {"softmax_scale": layer.score_scale, "softcap": float(layer.softcap or 0)}
        return self.boundaries(block) | scores | _window(layer)


class Flash2Kernel(CudaKernel):
    name = "fa2"

    def obstacle(self, layer: AttentionLayer) -> str | None:
        return super().obstacle(layer) or ("a soft cap" if layer.softcap else None)

    def _forward(
        self, tensors: list[Tensor], block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _FORWARD(
            *tensors,
            *self.boundaries(block).values(),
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
            *self.boundaries(block).values(),
            dropout_p=0.0,
            is_causal=block.diagonal,
            rng_state=rng_state,
            unused=unused,
            scale=layer.score_scale,
            **_window(layer),
        )
        return dq, dk, dv


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _window(layer: AttentionLayer) -> dict[str, int]:
    # Without a window the arguments are omitted, since the versions spell "none" differently.
    return {"window_size_left": layer.window - 1, "window_size_right": 0} if layer.window else {}


@functools.cache
def _no_dropout_state(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.zeros(2, dtype=torch.uint64, device=device), torch.empty(0, device=device)
