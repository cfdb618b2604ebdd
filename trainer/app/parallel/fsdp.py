"""Shards a model over the DP × CP domain, and says when a step gathers and reduces it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from ... import heap
from ...sharding import local, sharded_modules, whole_weights
from .mesh import Mesh, sharded_over


def shard_model(
    root: nn.Module,
    layers: Iterable[nn.Module],
    mesh: Mesh,
    *,
    ends: Iterable[nn.Module] = (),
    unsharded: Collection[nn.Parameter] = (),
) -> None:
    """Applies `fully_shard` as the settings ask, to a model that may be on the meta device.

    `layers` are gathered one at a time, and come inner ones first. `ends`, the embedding and the
    output layer, are gathered apart from the rest, and like it only once for a microbatch.
    Parameters in `unsharded` stay whole and keep their type.
    """
    if mesh.shards is None:
        return
    policy = MixedPrecisionPolicy()
    if mesh.compute_dtype == torch.bfloat16:  # inputs hold rotary tables, which keep their type
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    _shard_experts(root, mesh, policy)
    # Expert parallelism has already sharded these over the DP × CP ranks.
    experts = {p for p in root.parameters() if "expert" in sharded_over(p)}
    common: dict[str, Any] = {"mesh": mesh.shards, "ignored_params": experts | {*unsharded}}
    # Some models give their output layer the type of its weight, which they read while sharded.
    casting = replace(policy, cast_forward_inputs=True)
    for module in ends:
        fully_shard(module, mp_policy=casting, reshard_after_forward=False, **common)
    for module in (*layers, root):
        fully_shard(module, mp_policy=policy, **common)
    for sharded in sharded_modules(root):  # the loss is divided by the global count, so sum
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _shard_experts(root: nn.Module, mesh: Mesh, policy: MixedPrecisionPolicy) -> None:
    """Over the ranks that hold the same experts. A weight that they cannot split stays whole."""
    if mesh.expert_shards is None:
        return
    parts = mesh.expert_shards.shape[-1]

    def placement(weight: nn.Parameter) -> Shard | None:
        sizes = enumerate(local(weight).shape[1:], 1)
        return next((Shard(dim) for dim, size in sizes if size % parts == 0), None)

    for module in root.modules():
        own = set(module.parameters(recurse=False))
        if experts := {p for p in own if "expert" in sharded_over(p) and placement(p)}:
            fully_shard(
                module,
                mesh=mesh.expert_shards,
                mp_policy=policy,
                shard_placement_fn=placement,
                ignored_params=own - experts,
            )


def gathered(model: nn.Module, mesh: Mesh) -> AbstractContextManager[None]:
    """Surrounds a step. The distributed optimizer gathers and reduces once, at its two ends."""
    return whole_weights(model) if mesh.settings.sharding == "optimizer" else nullcontext()


@contextmanager
def one_at_a_time(model: nn.Module) -> Iterator[None]:
    """In the block's passes without gradients, each module is gathered only while it runs.

    Left to itself, FSDP keeps each gather's buffer until the next has ended, to overlap the two.
    """

    def gather(module: Any, *_: Any) -> None:
        if not torch.is_grad_enabled():
            module.unshard()

    def release(module: Any, *_: Any) -> None:
        if not torch.is_grad_enabled():
            module.reshard()
        heap.trim()

    with ExitStack() as hooks:
        modules: list[Any] = sharded_modules(model)
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(gather, prepend=True))
            hooks.enter_context(module.register_forward_hook(release))
        yield


def reduce_across_nodes(model: nn.Module, mesh: Mesh, *, now: bool) -> None:
    """Under hybrid sharding, sums stay inside their node until the step's last backward."""
    if mesh.settings.sharding == "hybrid":
        sharded_modules(model)[0].set_requires_all_reduce(now)
