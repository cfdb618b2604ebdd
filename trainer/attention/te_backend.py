"""Transformer Engine's `DotProductAttention`, with the group as an argument of each call.

Arguments go by keyword, since their positions differ between releases.
"""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from scheduler_service.errors import InputError

from ..groups import CpGroup
from .kernels.cuda import MAX_WIDTH
from .layer import AttentionLayer

DEVICE_TYPE = "cuda"
BATCHED_SENDS = "NVTE_BATCH_MHA_P2P_COMM"
_OLDEST_VERSION = (2, 9)


def suits_transformer_engine(layer: AttentionLayer) -> bool:
    """Whether Transformer Engine can run this layer under CP.

    Its ring supports no window, chunk or sink, and a soft cap only in some releases and kernels.
    """
    return not (layer.is_local or layer.sinks or layer.softcap or layer.width > MAX_WIDTH)


class TransformerEngine:
    """Imports Transformer Engine, and raises whatever that raises."""

    def __init__(self, device: torch.device) -> None:
        self.version = str(importlib.import_module("transformer_engine").__version__)
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _OLDEST_VERSION:
            raise InputError(
                f"version {self.version} is older than {'.'.join(map(str, _OLDEST_VERSION))}"
            )
        if _drops_cudnn_on_long_packs(device):
            raise InputError(
                "in deterministic mode on Hopper, it turns cuDNN off once a pack's documents × "
                "heads × longest² reach 2³⁰, so it would pass the check and fail on a real pack"
            )
        self._module_type = importlib.import_module(
            "transformer_engine.pytorch"
        ).DotProductAttention
        self._modules: dict[AttentionLayer, Any] = {}  # they have no weights, so layers share
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: AttentionLayer,
        group: CpGroup,
        bounds: Tensor,
        longest: int,
    ) -> Tensor:
        """`bounds` and `longest` describe the padded documents of the whole pack.

        Padding is presented as ordinary tokens, as in our ring. Declaring it would rule out two of
        the kernels, and leave the padded rows of the output uninitialised.
        """
        with self._bound(self._module(layer), group) as module:
            out: Tensor = module(
                query_layer=_plain(q),
                key_layer=_plain(k),
                value_layer=_plain(v),
                cu_seqlens_q=bounds,
                cu_seqlens_kv=bounds,
                cu_seqlens_q_padded=bounds,
                cu_seqlens_kv_padded=bounds,
                max_seqlen_q=longest,
                max_seqlen_kv=longest,
                pad_between_seqs=False,
            )
        return out.view(-1, q.size(1), v.size(2))

    def _module(self, layer: AttentionLayer) -> Any:
        if layer not in self._modules:
            widths = layer.head_dim, layer.value_dim
            self._modules[layer] = self._module_type(
                num_attention_heads=layer.heads,
                kv_channels=layer.head_dim if layer.head_dim == layer.value_dim else widths,
                num_gqa_groups=layer.kv_heads,
                attention_dropout=0.0,
                qkv_format="thd",
                attn_mask_type="padding_causal",
                softmax_scale=layer.score_scale,
            )
        return self._modules[layer]

    @contextlib.contextmanager
    def _bound(self, module: Any, group: CpGroup) -> Iterator[Any]:
        """Sets the module's CP group for one forward pass.

        Backward uses the group that forward saved, and a recompute comes through here again.
        """
        try:
            if group.process_group is not None:
                module.set_context_parallel_group(
                    cp_group=group.process_group,
                    cp_global_ranks=list(group.ranks),
                    cp_stream=self._stream,
                    cp_comm_type="p2p",
                )
            yield module
        finally:
            module.set_context_parallel_group(cp_group=None, cp_global_ranks=None, cp_stream=None)


def _drops_cudnn_on_long_packs(device: torch.device) -> bool:
    """cuDNN's deterministic backward would need a workspace of 128 GiB or more there."""
    is_deterministic = torch.are_deterministic_algorithms_enabled() or not int(
        os.environ.get("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "1")
    )
    return is_deterministic and _capability(device) == (9, 0)


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _plain(tensor: Tensor) -> Tensor:
    """The tensor with storage offset 0 and canonical strides.

    Transformer Engine infers the QKV layout from offsets and strides, and refuses most of them.
    Being contiguous is not enough: that allows any offset, and any stride for a single head.
    """
    if tensor.storage_offset():
        tensor = tensor.clone()
    return tensor.view(-1).view(tensor.shape)
