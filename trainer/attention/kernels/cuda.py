"""PyTorch's variable-length flash kernel for CUDA: one call for all of a block's documents.

The public `varlen_attn` cannot serve a ring, because its backward uses the block's own out and
lse. The two operators under it take the merged ones, and their arguments hold from torch 2.11 on.
"""

import functools

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..blocks import Block
from .base import Gradients, Kernel

_FORWARD = torch.ops.aten._flash_attention_forward.default
_BACKWARD = torch.ops.aten._flash_attention_backward.default
_MAX_HEAD_DIM = 256


class CudaKernel(Kernel):
    def check(
        self, device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int
    ) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise InputError(
                f"flash attention on CUDA runs in bfloat16 or float16, not {dtype}; "
                "train in bfloat16, or call it under torch.autocast"
            )
        width = max(head_dim, value_dim)
        if width % 8 or width > _MAX_HEAD_DIM:
            raise InputError(
                f"flash attention on CUDA needs a head size that is a multiple of 8 and at most "
                f"{_MAX_HEAD_DIM}, not {width}; change the model's head size"
            )
        if device.type == "cuda" and (capability := _capability(device)) < (8, 0):
            raise InputError(
                f"flash attention needs compute capability 8.0 or newer, and {device} has "
                f"{capability[0]}.{capability[1]}; use an Ampere or later GPU, or the CPU"
            )

    def _forward(self, tensors: list[Tensor], block: Block, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = _FORWARD(
            *tensors,
            *_boundaries(block),
            dropout_p=0.0,
            is_causal=block.causal,
            return_debug_mask=False,
            scale=scale,
        )
        return out, lse.T

    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, scale: float
    ) -> Gradients:
        rng_state, unused = _no_dropout_state(lse.device)
        dq, dk, dv = _BACKWARD(
            *tensors,
            lse.T.contiguous(),  # read through a raw pointer as [H, T], whatever its strides
            *_boundaries(block),
            dropout_p=0.0,
            is_causal=block.causal,
            rng_state=rng_state,
            unused=unused,
            scale=scale,
        )
        return dq, dk, dv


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
