"""FlashAttention 3, for Hopper: the package built from source, or Hugging Face's build of it.

Both register the same two operators, under different namespaces. We call those, since the Python
functions round them have changed their arguments from one release to the next.
"""

import importlib
from typing import Any, Self

import torch
from torch import Tensor

from ..blocks import Block
from ..layer import AttentionLayer
from .base import Gradients
from .cuda import CudaKernel

HUB_REPOSITORY, _HUB_VERSION = "kernels-community/flash-attn3", 2


class Flash3Kernel(CudaKernel):
    name = "fa3"
    module = "flash_attn_interface"
    capabilities = (9,)

    def __init__(self, operators: Any) -> None:
        self._fwd, self._bwd = operators.fwd, operators.bwd

    @classmethod
    def from_package(cls) -> Self:
        importlib.import_module(cls.module)
        return cls(torch.ops.flash_attn_3)

    @classmethod
    def from_hub(cls) -> Self:
        build = importlib.import_module("kernels").get_kernel(HUB_REPOSITORY, version=_HUB_VERSION)
        return cls(importlib.import_module(f"{build.__name__}._ops").ops)

    def widths(self, head_dim: int, value_dim: int) -> tuple[int, int]:
        keys, values = self.rounded(head_dim), self.rounded(value_dim)
        if 128 < keys <= 192 and 96 < values <= 128:  # as in latent attention
            return keys, values
        return super().widths(head_dim, value_dim)

    def _forward(
        self, tensors: list[Tensor], block: Block, layer: AttentionLayer
    ) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._fwd(*tensors, **self._options(block, layer), num_splits=1)
        return out, lse.T

    def _backward(
        self, tensors: list[Tensor], lse: Tensor, block: Block, layer: AttentionLayer
    ) -> Gradients:
        # We allocate the gradients, because only some releases return them.
        dq, dk, dv = map(torch.empty_like, tensors[1:4])
        self._bwd(
            *(*tensors, lse.T.contiguous(), dq, dk, dv),
            **self._options(block, layer),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return dq, dk, dv

    def _options(self, block: Block, layer: AttentionLayer) -> dict[str, Any]:
        return self.shared_options(block, layer) | {"is_causal": block.diagonal}
