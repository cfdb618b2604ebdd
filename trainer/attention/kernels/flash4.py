"""FlashAttention 4, for Hopper and Blackwell. It is written in Python, and compiles at first use.

It picks a compiled variant by a call's sizes, and each takes seconds to compile. Our arguments
limit it to two variants for each mask, one for up to 256 documents and one for more, so that
start-up can compile them all.
"""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from ..blocks import Block
from ..layer import AttentionLayer
from .base import Gradients
from .cuda import CudaKernel

# On Blackwell, backward would choose among several ways to share a tile between grouped heads.
# They gain only on short documents, where attention is a small part of a step.
_ENVIRONMENT = {"FLASH_ATTENTION_BWD_PACK_GQA": "0", "FLASH_ATTENTION_BWD_HEAD_LOOP": "0"}


class Flash4Kernel(CudaKernel):
    name = "fa4"
    module = "flash_attn.cute"
    capabilities = (9, 10)
    document_counts = (3, 300)
    max_seqlen_floor = 512  # or documents of one or two tiles would compile further variants

    def __init__(self, major_capability: int) -> None:
        for variable, value in _ENVIRONMENT.items():
            os.environ.setdefault(variable, value)
        interface = importlib.import_module(f"{self.module}.interface")
        self._fwd, self._bwd = interface._flash_attn_fwd, interface._flash_attn_bwd
        self._is_hopper = major_capability == 9

    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        keys, values = self.rounded(head_dim), self.rounded(value_dim)
        if self._is_hopper or max(keys, values) <= 128:
            return keys, values
        return (192, 128) if keys <= 192 and values <= 128 else (256, 256)

    def _forward(
        self, tensors: list[Tensor], block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._fwd(
            *tensors,
            **self._options(block, layer),
            return_lse=True,
            disable_scheduler_metadata=True,  # or packs of tiny documents get a third binary
        )
        return out, lse.T

    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, layer: AttentionLayer
    ) -> Gradients:
        dout, q, k, v, out = tensors
        dq, dk, dv, *_ = self._bwd(
            *(q, k, v, out, dout, lse.T.contiguous()),
            **self._options(block, layer),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return dq, dk, dv

    def _options(self, block: Block, layer: AttentionLayer) -> dict[str, Any]:
        return self.shared_options(block, layer) | {"causal": block.diagonal}
