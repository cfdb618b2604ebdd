"""Reads Megatron's config and process groups as a topology and CP groups."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from scheduler_service.costs import MODELS, ModelShape, Settings, derive_cost
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology
from scheduler_service.planning.geometry import domain_ranks_per_node

from ..attention.te_backend import BATCHED_SENDS
from ..groups import CpGroup, CpGroups, current_device, ranks_per_node, warm

# Megatron attends through Transformer Engine, whose ring is flat.
DEFAULT_COST = derive_cost(MODELS["llama3-8b"], "h100", kernel="cudnn")

# What the rows of each matrix product must be a multiple of, after sequence-parallel splitting.
_FP8_ROWS, _MXFP8_ROWS, _FP4_ROWS = 16, 32, 128


class MegatronGroups(CpGroups):
    """The caller's own process groups. None is created, and none is destroyed.

    Attributes:
        handles: Megatron's group of each size; it keeps a real one for size 1 too.
        domain: The world ranks of this rank's DP × CP domain.
    """

    def __init__(self, config: Any, pg_collection: Any, device: torch.device | str | None) -> None:
        self.handles = _cp_handles(config, pg_collection)
        self.domain = dist.get_process_group_ranks(pg_collection.dp_cp)
        rank = self.domain.index(dist.get_rank())
        for size, handle in self.handles.items():
            ranks = dist.get_process_group_ranks(handle)
            first = rank - rank % size
            if ranks != self.domain[first : first + size]:
                raise InputError(
                    f"the CP group {ranks} is not an aligned run of {size} in the DP × CP group "
                    f"{self.domain}; put cp before dp in Megatron's order of ranks"
                )
        # We warm batched sends. Unbatched, Transformer Engine would open more communicators.
        os.environ.setdefault(BATCHED_SENDS, "1")
        super().__init__(self.handles, current_device(device), domains=[self.domain])
        for group in self:  # its backward runs the other way round, and each way connects apart
            warm(group, self.device, [-1], largest=0)

    def _own_group(self, domains: Sequence[Sequence[int]], size: int) -> CpGroup:
        if size == 1:
            return CpGroup((dist.get_rank(),), 0, None)
        ranks = dist.get_process_group_ranks(self.handles[size])
        return CpGroup(tuple(ranks), ranks.index(dist.get_rank()), self.handles[size])

    def __getitem__(self, cp_size: int) -> CpGroup:
        """An idle rank asks for size 1, which Megatron may not have, and gets the smallest.

        That size divides all the others, so the rest of that group is idle in this round too.
        """
        return super().__getitem__(max(cp_size, min(self.handles)))

    def close(self) -> None:
        """The groups are Megatron's."""


def check_config(config: Any, *, sharded: bool) -> None:
    """Refuse settings under which Megatron would fail later, or train on other gradients."""
    if config.sequence_packing_scheduler is None or config.max_seqlen_per_dp_cp_rank is None:
        raise InputError(
            "Megatron is not set up for packs; give it --max-seqlen-per-dp-cp-rank, and "
            "--dynamic-context-parallel or --sequence-packing-scheduler dp_balanced"
        )
    if not config.calculate_per_token_loss:
        raise InputError(
            "Megatron would average the loss per microbatch, so gradients would depend on the "
            "plan; give it --calculate-per-token-loss"
        )
    if config.cuda_graph_impl != "none":
        raise InputError(
            f"--cuda-graph-impl {config.cuda_graph_impl} fixes the shapes that plans vary; use none"
        )
    for name in ("attention_cp_layout", "linear_cp_layout"):
        if sharded and (layout := getattr(config, name)) != "zigzag":
            raise InputError(
                f"{name} is {layout!r}, and our shards are zigzag; pass sharded=False, so that "
                "Megatron shards the packs itself"
            )


def read_topology(config: Any, domain: Sequence[int], cp_sizes: Iterable[int]) -> Topology:
    """Every rank runs every round, since Megatron's schedules take one count of microbatches."""
    stages = config.pipeline_model_parallel_size
    split = config.tensor_model_parallel_size if config.sequence_parallel else 1
    stride = domain[1] - domain[0] if len(domain) > 1 else ranks_per_node()
    interleaved = config.virtual_pipeline_model_parallel_size is not None
    return Topology(
        ranks=len(domain),
        ranks_per_node=domain_ranks_per_node(ranks_per_node(), len(domain), stride, stages),
        max_tokens_per_rank=config.max_seqlen_per_dp_cp_rank,
        sync="pipeline" if stages > 1 else "lockstep",
        pipeline_stages=stages,
        sample_multiple=split,
        pack_multiple=_pack_multiple(config, split),
        round_multiple=config.microbatch_group_size_per_vp_stage if interleaved else 1,
        allowed_cp_sizes=tuple(cp_sizes),
    )


def read_model(config: Any, vocab_size: int) -> tuple[ModelShape, Settings]:
    """Enough to price plans. Every layer counts as full attention with one kind of MLP."""
    hidden, heads, width = config.hidden_size, config.num_attention_heads, config.kv_channels
    kv_heads, mlp_width = config.num_query_groups, config.ffn_hidden_size
    if config.num_moe_experts:
        mlp_width = config.moe_router_topk * config.moe_ffn_hidden_size
    per_layer = hidden * (
        2 * (heads + kv_heads) * width + (2 + config.gated_linear_unit) * mlp_width
    )
    parameters = config.num_layers * per_layer + hidden * vocab_size
    settings = Settings(
        tensor=config.tensor_model_parallel_size, recompute=config.recompute_granularity == "full"
    )
    return ModelShape(config.num_layers, heads, kv_heads, width, width, parameters), settings


def _cp_handles(config: Any, pg_collection: Any) -> dict[int, dist.ProcessGroup]:
    needed = ["dp_cp", "tp", "dynamic_cp" if config.dynamic_context_parallel else "cp"]
    if needs_tp_cp_groups(config):
        needed.append("dynamic_tp_cp")
    for name in needed:
        if not getattr(pg_collection, name, None):
            raise InputError(
                f"pg_collection has no {name}; initialize Megatron's groups with the config's "
                "dynamic_context_parallel, and pass the model's whole collection"
            )
    wider = getattr(pg_collection, "dp_cp_gtp_remat", None)
    if wider is not None and wider.size() != pg_collection.dp_cp.size():
        raise InputError("GTP peers need samples of their own, and plans give none; turn GTP off")
    if not config.dynamic_context_parallel:
        return {pg_collection.cp.size(): pg_collection.cp}
    least = config.min_dynamic_context_parallel_size
    handles = {
        size: each for size, each in sorted(pg_collection.dynamic_cp.items()) if size >= least
    }
    if least not in handles or any(size % least for size in handles):
        raise InputError(
            f"min_dynamic_context_parallel_size is {least}, and the groups have sizes "
            f"{sorted(pg_collection.dynamic_cp)}; choose one that divides all larger ones"
        )
    return handles


def needs_tp_cp_groups(config: Any) -> bool:
    splits = config.sequence_parallel and config.tensor_model_parallel_size > 1
    return bool(config.dynamic_context_parallel and splits)


def _pack_multiple(config: Any, split: int) -> int:
    """Covers Megatron's own alignment, so it never pads a pack beyond what was planned."""
    rows = 1
    if config.fp4:
        rows = _FP4_ROWS
    elif config.fp8:
        rows = _MXFP8_ROWS if config.fp8_recipe == "mxfp8" else _FP8_ROWS
    requested = config.pad_packed_seq_alignment
    if requested is None:
        return rows * split
    if requested == "max":
        requested = config.max_seqlen_per_dp_cp_rank
    return math.lcm(rows * split, 2 * split, int(requested))
