"""Cost constants from counts of operations and bytes."""

from __future__ import annotations

from scheduler_service.costs.hardware import HARDWARE
from scheduler_service.costs.shape import MODELS, ModelShape
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel


def derive_cost(shape: ModelShape, hardware: str, *, tensor_parallel_size: int = 1) -> CostModel:
    """An estimate on paper for a preset in `HARDWARE`.

    Tensor-parallel peers split the arithmetic and the heads; their own collectives are left out.
    """
    if hardware not in HARDWARE:
        raise InputError(f"unknown hardware {hardware!r}; choose from {', '.join(HARDWARE)}")
    if tensor_parallel_size < 1 or shape.heads % tensor_parallel_size:
        raise InputError(
            f"tensor-parallel size {tensor_parallel_size} does not divide the model's "
            f"{shape.heads} attention heads; choose one that does"
        )
    device = HARDWARE[hardware]
    # Forward and backward multiply by a key head 4 times and by a value head 3 times, at two
    # operations a value, over the causal half of the square.
    attention = shape.layers * shape.heads * (4 * shape.head_dim + 3 * shape.value_dim)
    # Keys and values go round in forward, again in backward, and so do their gradients.
    kv_heads = -(-shape.kv_heads // tensor_parallel_size)
    values = 3 * shape.layers * kv_heads * (shape.head_dim + shape.value_dim)
    return CostModel(
        per_token=6 * shape.active_parameters / (device.matmul_flops * tensor_parallel_size),
        per_token_squared=attention / (device.attention_flops * tensor_parallel_size),
        per_microbatch=shape.layers * device.microbatch_seconds_per_layer,
        per_hop=shape.layers * device.hop_seconds_per_layer,
        hop_per_token_in_node=values * device.bytes_per_value / device.in_node_bandwidth,
        hop_per_token_across_nodes=values * device.bytes_per_value / device.across_nodes_bandwidth,
    )


def forward_only(cost: CostModel) -> CostModel:
    """The cost of a pass with no backward, such as scoring rollouts."""
    return CostModel(
        per_token=cost.per_token / 3,
        per_token_squared=cost.per_token_squared * 2 / 7,
        per_microbatch=cost.per_microbatch / 3,
        per_hop=cost.per_hop / 3,
        hop_per_token_in_node=cost.hop_per_token_in_node / 3,
        hop_per_token_across_nodes=cost.hop_per_token_across_nodes / 3,
    )


DEFAULT_COST = derive_cost(MODELS["llama3-8b"], "h100")
