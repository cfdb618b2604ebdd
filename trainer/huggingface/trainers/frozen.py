"""Reference and teacher models: how they are sharded and saved, and the memory that they take."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from accelerate.utils import fsdp2_prepare_model
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.fsdp import FSDPModule

from ...patching import replaced
from ...sharding import local
from .. import parts


def shard(model: Any, accelerator: Any) -> Any:
    """Shards a model that is not trained, layer by layer as the trained one will be.

    TRL shards a reference as one unit, which every rank then gathers whole, and a teacher not at
    all.
    """
    # Sharding writes the model's class of layer into the plugin, and a teacher's may be another.
    plugin = copy.copy(accelerator.state.fsdp_plugin)
    plugin.transformer_cls_names_to_wrap = None
    with replaced(accelerator.state, "fsdp_plugin", plugin):
        return fsdp2_prepare_model(accelerator, model.requires_grad_(False).eval())


def save(model: nn.Module, folder: Path) -> None:
    """Collective. Any number of ranks can load it, sharded or not."""
    state_dict_saver.save(model.state_dict(), checkpoint_id=folder)


def load(model: nn.Module, folder: Path) -> None:
    """Collective. The state dict's tensors are the model's own, and are filled in place."""
    state_dict_loader.load(model.state_dict(), checkpoint_id=folder)


def resident_bytes(model: nn.Module) -> int:
    """The most that a model's weights take on a rank, during a forward pass.

    Besides its shards, FSDP holds the embedding, the head, one layer and the next.
    """
    if not isinstance(model, FSDPModule):
        return _bytes(model.parameters())
    shards = map(local, model.parameters())
    layers = [_bytes(layer.parameters()) for layer in parts.language_layers(model)]
    ends = _bytes(model.parameters()) - sum(layers)
    return _bytes(shards) + ends + sum(sorted(layers)[-2:])


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
