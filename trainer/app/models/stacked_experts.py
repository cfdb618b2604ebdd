"""Spreads transformers' stacked experts over the ranks of expert parallelism."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from scheduler_service.costs.settings import SHARDING_FLAGS
from scheduler_service.errors import InputError

from ...device import in_compute_dtype
from ...huggingface.experts import is_stacked, multiply
from ...huggingface.parts import experts_of
from ..parallel.expert import through_experts
from ..parallel.mesh import Mesh, shard_parameter


def take_over_experts(model: nn.Module, mesh: Mesh) -> None:
    """On a model that is still on the meta device. Its routers stay as they are."""
    axis, settings, all_experts = mesh.expert, mesh.settings, experts_of(model)
    if axis is not None and not all_experts:
        raise InputError(
            f"--expert-model-parallel-size needs a model with stacked experts, which "
            f"{type(model).__name__} is not; drop it"
        )
    for name, experts in all_experts.items():
        apart = isinstance(experts, nn.ModuleList | nn.ModuleDict)
        if apart and settings.sharding != "none" and _is_trained(experts):
            raise InputError(  # such an expert has no gradient on a rank that sent it no token
                f"{name} holds each expert apart, so ranks would reduce different sets of "
                f"gradients; drop {SHARDING_FLAGS[settings.sharding]}"
            )
        if axis is not None:
            _spread(name, experts, axis)
            experts.forward = functools.partial(_forward_across_ranks, experts, axis)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _spread(name: str, experts: Any, axis: DeviceMesh) -> None:
    own = dict(experts.named_parameters(recurse=False))
    if not is_stacked(experts) or len(own) < len(list(experts.parameters())):
        raise InputError(
            f"{name} does not stack its experts' weights in transformers' usual way, so they "
            "cannot be spread; drop --expert-model-parallel-size"
        )
    if experts.num_experts % axis.size():
        raise InputError(
            f"--expert-model-parallel-size {axis.size()} does not divide the model's "
            f"{experts.num_experts} experts; change it"
        )
    for weight in own:
        shard_parameter(experts, weight, axis, 0)


def _forward_across_ranks(
    experts: Any, axis: DeviceMesh, *arguments: Tensor, **named: Tensor
) -> Tensor:
    def run(rows: Tensor, owners: Tensor) -> Tensor:
        """With one row more, so that a rank whose experts get none builds the same graph."""
        picks = torch.cat([owners, owners.new_zeros(1)]).unsqueeze(1)
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
        return multiply(experts, rows, picks, torch.ones_like(picks, dtype=rows.dtype))[:-1]

    hidden, picks, weights = (*arguments, *named.values())  # families name them differently
    routes, order = picks.flatten().sort(stable=True)
    tokens = order // picks.shape[-1]
    rows = in_compute_dtype(hidden)[tokens]
    outputs = through_experts(rows, routes, experts.num_experts, run, axis)
    weighted = outputs * weights.flatten()[order].unsqueeze(1)
    mixed = weighted.new_zeros(hidden.shape).index_add(0, tokens, weighted)
    return mixed.to(hidden.dtype)
