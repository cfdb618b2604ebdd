"""Shards a model's weights, gradients and optimizer state over the DP × CP domain."""

from __future__ import annotations

import torch
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from ..models.interface import LanguageModel
from .mesh import Mesh, sharded_over


def shard_model(model: LanguageModel, mesh: Mesh, compute_dtype: torch.dtype) -> None:
    """Gathers happen in every microbatch, so the job needs lockstep plans."""
    policy = MixedPrecisionPolicy()
    if compute_dtype == torch.bfloat16:  # inputs hold rotary tables, which keep their precision
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    # Expert parallelism has cut these along the domain already.
    experts = {p for p in model.parameters() if "expert" in sharded_over(p)}
    for module in (*model.blocks(), model):
        fully_shard(module, mesh=mesh.domain, mp_policy=policy, ignored_params=experts)
        if isinstance(module, FSDPModule):  # the loss is divided by the global count, so sum
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
