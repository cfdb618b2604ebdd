"""Runs transformers' stacked experts in the compute type, and spreads them over expert ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from scheduler_service.costs.settings import SHARDING_FLAGS
from scheduler_service.errors import InputError

from ...device import in_compute_dtype
from ...huggingface.parts import experts_of
from ...sharding import local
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
        if _is_stacked(experts):
            experts.forward = _Forward(experts, axis)


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _is_stacked(experts: nn.Module) -> bool:
    """Whether it follows transformers' `ExpertsInterface`, with a slice of each weight each."""
    counts = {len(weight) for weight in experts.parameters(recurse=False)}
    return hasattr(experts, "is_transposed") and counts == {getattr(experts, "num_experts", None)}


def _spread(name: str, experts: Any, axis: DeviceMesh) -> None:
    own = dict(experts.named_parameters(recurse=False))
    if not _is_stacked(experts) or len(own) < len(list(experts.parameters())):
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


class _Forward:
    """Calls the module's own `forward`, on a twin that holds just what this rank multiplies."""

    def __init__(self, experts: nn.Module, axis: DeviceMesh | None) -> None:
        self._experts, self._kind, self._axis = experts, type(experts), axis

    def __call__(self, *arguments: Tensor, **named: Tensor) -> Tensor:
        hidden, picks, weights = (*arguments, *named.values())  # families name them differently
        rows = in_compute_dtype(hidden)
        if self._axis is None:
            return self._multiply(rows, picks, weights).to(hidden.dtype)
        routes = picks.flatten()
        counts = routes.bincount(minlength=self._experts.num_experts).tolist()  # type: ignore[arg-type]
        order = routes.argsort(stable=True)
        tokens = order // picks.shape[-1]
        outputs = through_experts(rows[tokens], counts, self._run, self._axis)
        weighted = outputs * weights.flatten()[order].unsqueeze(1)
        mixed = weighted.new_zeros(hidden.shape).index_add(0, tokens, weighted)
        return mixed.to(hidden.dtype)

    def _run(self, rows: Tensor, counts: list[int]) -> Tensor:
        """With one row more, so that a rank whose experts get none builds the same graph."""
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        picks = torch.cat([owners, owners.new_zeros(1)]).to(rows.device).unsqueeze(1)
        rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
        return self._multiply(rows, picks, torch.ones_like(picks, dtype=rows.dtype))[:-1]

    def _multiply(self, rows: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        # The grouped product ignores autocast, and in float32 it is a loop with a host sync.
        own = self._experts.named_parameters(recurse=False)
        parameters = {name: local(parameter).to(rows.dtype) for name, parameter in own}
        count = len(next(iter(parameters.values())))
        twin = object.__new__(self._kind)
        vars(twin).update(vars(self._experts), _parameters=parameters, num_experts=count)
        output: Tensor = self._kind.forward(twin, rows, picks, weights)
        return output
