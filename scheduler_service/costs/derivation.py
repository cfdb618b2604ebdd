"""Cost constants from counts of operations and bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from scheduler_service.costs.hardware import hardware_named
from scheduler_service.costs.layers import Attention, Layer
from scheduler_service.costs.presets import MODELS
from scheduler_service.costs.settings import (
    RecomputePolicy,
    Settings,
    is_fused,
    most_recompute,
    with_policy,
)
from scheduler_service.costs.setup import Setup, Weights
from scheduler_service.costs.shape import ModelShape
from scheduler_service.planning import CostModel, Topology
from scheduler_service.planning.cost import (
    RATES,
    RECOMPUTE_SHARES,
    prices_recompute,
    with_recompute,
)

# A chunked scan takes about this many operations for each value of its state, in forward. Its
# small products reach a small share of the rate of a large one.
_SCAN_OPERATIONS, _SCAN_SHARE = 8, 0.1


def derive_cost(
    shape: ModelShape,
    hardware: str,
    *,
    tensor_parallel_size: int = 1,
    settings: Settings | None = None,
    kernel: str | None = None,
    topology: Topology | None = None,
) -> CostModel:
    """An estimate on paper for a preset in `HARDWARE`.

    `kernel` is "fa2" (PyTorch's own, the default), "fa3", "fa4" or "cudnn" (Transformer Engine).
    The traffic of sharded weights and experts needs the `topology`. Tensor-parallel peers split
    the arithmetic and the heads; their own collectives are left out.
    """
    settings = settings or Settings()
    if tensor_parallel_size != 1:
        settings = replace(settings, tensor=tensor_parallel_size)
    setup = Setup(shape, hardware_named(hardware), settings, topology or Topology(1))
    return cost_of(setup.with_kernel(kernel or settings.attention_kernel))


def cost_of(setup: Setup) -> CostModel:
    """Under planned recompute, the rates of full recompute and the shares that it takes of them."""
    if setup.settings.policy != "planned":
        return _fixed_policy_cost(setup)
    policies: tuple[RecomputePolicy | None, ...] = (None, "keep-attention", "full")
    none, kept, full = (
        _fixed_policy_cost(replace(setup, settings=with_policy(setup.settings, policy)))
        for policy in policies
    )

    def share(name: str) -> float:
        less, more = (none, kept) if name == "recompute_layer_share" else (kept, full)
        rate = next((rate for rate in RECOMPUTE_SHARES[name] if getattr(full, rate)), None)
        return (getattr(more, rate) - getattr(less, rate)) / getattr(full, rate) if rate else 0.0

    shares: dict[str, Any] = {name: share(name) for name in RECOMPUTE_SHARES}
    return replace(full, **shares)


def adapted_cost(given: CostModel, setup: Setup) -> CostModel:
    """Measured constants, made to suit the job's recompute policy.

    Constants with no recompute shares are taken to describe the job, and under "planned" its full
    recompute. They then get the shares that the model has on paper. Constants that were measured
    without images get the tower's from paper, scaled as their `per_token` is.
    """
    if setup.tower and not given.per_patch:
        derived = cost_of(setup)
        scale = given.per_token / derived.per_token
        rates = scale * derived.per_patch, scale * derived.per_patch_squared
        given = replace(given, per_patch=rates[0], per_patch_squared=rates[1])
    if setup.settings.policy != "planned":
        if prices_recompute(given):
            return with_recompute(given, setup.recompute, setup.shape.layers)
        return given
    if prices_recompute(given):
        return given
    derived = cost_of(setup)
    return replace(given, **{name: getattr(derived, name) for name in RECOMPUTE_SHARES})


def _fixed_policy_cost(setup: Setup) -> CostModel:
    device, layers = setup.hardware, setup.shape.each_layer
    attending = [layer.attention for layer in layers if layer.attention]
    full = [attention for attention in attending if not attention.window]
    ring_bytes = _key_bytes(setup, full, te_ring=setup.te_ring)
    gathers, unhidden = _weight_traffic(setup)
    cost = CostModel(
        per_token=_token_seconds(setup) + _dispatch_seconds(setup),
        per_token_squared=_attention_seconds(setup, full, setup.attention_flops()),
        per_microbatch=len(layers) * device.microbatch_seconds_per_layer + unhidden,
        per_hop=len(full) * device.hop_seconds_per_layer * _attention_passes(setup) / 3,
        hop_per_token_in_node=ring_bytes / device.in_node_bandwidth,
        hop_per_token_across_nodes=ring_bytes / device.across_nodes_bandwidth,
        weight_traffic=gathers,
    )
    windows = [attention for attention in attending if attention.window]
    cost = replace(cost, **_window_terms(setup, windows))
    return _with_tower(_with_recurrence(cost, setup), setup)


def reduction_seconds(setup: Setup) -> float:
    """What a step spends once on summing gradients and sharing new weights. No plan changes it."""
    sharding, master, topology = setup.settings.sharding, setup.master_bytes, setup.topology
    trained = [weights for weights in setup.all_weights() if weights.trained]
    if sharding == "fsdp":
        return 0.0
    if sharding == "hybrid":
        nodes = topology.ranks // setup.shards
        own = sum(weights.size / weights.shards for weights in trained)
        return 2 * master * own * (1 - 1 / nodes) / setup.hardware.across_nodes_bandwidth
    each = master + (setup.compute_bytes if sharding == "optimizer" else master)
    moved = each * sum(weights.size for weights in trained) / setup.settings.pipeline
    return moved * (1 - 1 / topology.ranks) / _collective_rate(setup, topology.ranks)


def model_flops(shape: ModelShape, settings: Settings, tokens: int, squared_tokens: int) -> float:
    """The useful operations of forward and backward, with no recompute, padding or masked pairs.

    `squared_tokens` is the sum of the samples' squared lengths. In a window layer a token counts
    for at most one window of keys.
    """
    total = _matmul_flops(shape, with_policy(settings, None)) * tokens
    for layer in shape.each_layer:
        if attention := layer.attention:
            pairs = min(squared_tokens / 2, tokens * (attention.window or squared_tokens))
            total += 6 * (attention.query_width + attention.output_width) * pairs
    return total


def forward_only(
    cost: CostModel, *, settings: Settings | None = None, shape: ModelShape | None = None
) -> CostModel:
    """The cost of a pass with no backward, such as scoring rollouts.

    `settings` are those that `cost` describes. Recompute makes the forward pass a smaller share
    of it, and frozen weights a larger one. `shape` makes those shares exact for one model.
    """
    settings, shape = settings or Settings(), shape or MODELS["llama3-8b"]
    lora, forwards = settings.lora, 1 + most_recompute(settings, shape.layers).attention
    adapters = sum(layer.adapter_parameters(lora) for layer in shape.each_layer) if lora else 0
    shares = dict.fromkeys(RATES, 1 / (2 + forwards)) | {
        "per_token": 2 * (shape.active_parameters + adapters) / _matmul_flops(shape, settings),
        "exchange_per_token_in_node": 1 / (4 if settings.policy else 3),
        "exchange_per_token_across_nodes": 1 / (4 if settings.policy else 3),
        "per_token_squared": 2 / (5 + 2 * forwards),
        "window_per_token_squared": 2 / (5 + 2 * forwards),
        "per_microbatch": 1 / 3,
        "weight_traffic": 1 / 2 if lora else 1 / 3,
    }
    if settings.vision_tower:
        # In forward passes. Backward takes two, or one where the weights are frozen.
        passes = {"frozen": 1, "lora": 2, "trained": 3}[settings.vision_tower]
        passes += passes > 1 and settings.policy is not None
        shares |= dict.fromkeys(("per_patch", "per_patch_squared"), 1 / passes)
    scaled: dict[str, Any] = {name: getattr(cost, name) * shares[name] for name in RATES}
    return replace(cost, **scaled, **dict.fromkeys(RECOMPUTE_SHARES, 0))


def _passes(setup: Setup) -> int:
    """A layer's work, counted in forward passes. Backward takes two, and recompute one more."""
    return 4 if setup.recompute.layers else 3


def _attention_passes(setup: Setup) -> int:
    """The same for attention, which a repeated layer skips if its output was kept."""
    return 4 if setup.recompute.attention else 3


def _matmul_flops(shape: ModelShape, settings: Settings) -> float:
    """For each token. A frozen weight needs no gradient of its own, which saves a third."""
    lora, layers = settings.lora, shape.each_layer
    adapters = sum(layer.adapter_parameters(lora) for layer in layers) if lora else 0
    flops = (4 if lora else 6) * shape.active_parameters + 6 * adapters
    if settings.policy:
        again = sum(map(_recomputed, layers)) if shape.decoder else shape.active_parameters
        flops += 2 * (again + adapters)
    return flops


def _recomputed(layer: Layer) -> int:
    """Recomputing stops at the last tensor that backward needs."""
    return layer.active_parameters - (layer.linears[-1].size if layer.ends_in_linear else 0)


def _token_seconds(setup: Setup) -> float:
    shape, settings = setup.shape, setup.settings
    flops = _matmul_flops(shape, settings)
    if is_fused(settings):
        flops /= setup.hardware.fusion_speedup
    # Uncompiled, the casts take what FP8 saves. The head and stacked experts stay in bfloat16.
    if settings.fp8_recipe and settings.compile:
        linears = sum(linear.size for layer in shape.each_layer for linear in layer.linears)
        saved = 1 - 1 / setup.hardware.fp8_speedup.get(settings.fp8_recipe, 1)
        flops *= 1 - saved * linears / shape.active_parameters
    state = sum(layer.recurrence.state for layer in shape.each_layer if layer.recurrence)
    flops += _passes(setup) * _SCAN_OPERATIONS * state / _SCAN_SHARE
    return flops / (setup.hardware.matmul_flops * settings.tensor)


def _attention_seconds(setup: Setup, layers: Iterable[Attention], rate: float) -> float:
    """For each squared token: two operations a value, over the causal half of the square.

    Forward multiplies once by a key head and once by a value head, and backward 3 and 2 times.
    """
    forwards = _attention_passes(setup) - 2
    flops = sum((3 + forwards) * a.query_width + (2 + forwards) * a.output_width for a in layers)
    return flops / (rate * setup.settings.tensor)


def _key_bytes(setup: Setup, layers: Iterable[Attention], *, te_ring: bool = False) -> float:
    """A token's keys and values travel in each pass, and their gradients in backward.

    Transformer Engine sends those in the compute type, and our ring in float32.
    """
    gradient = setup.compute_bytes if te_ring else setup.master_bytes
    each = (_attention_passes(setup) - 1) * setup.compute_bytes + gradient
    return each * sum(attention.kv_width(setup.settings.tensor) for attention in layers)


def _window_terms(setup: Setup, layers: Sequence[Attention]) -> dict[str, Any]:
    if not layers:
        return {}
    device, halo_bytes = setup.hardware, _key_bytes(setup, layers)
    rate = setup.attention_flops(window=True)
    return {
        "window": min(sum(a.window or 0 for a in layers) // len(layers), 2**31 - 1),
        "window_per_token_squared": _attention_seconds(setup, layers, rate),
        "halo_per_token_in_node": halo_bytes / device.in_node_bandwidth,
        "halo_per_token_across_nodes": halo_bytes / device.across_nodes_bandwidth,
        "per_exchange": len(layers) * device.hop_seconds_per_layer * _attention_passes(setup) / 3,
    }


def _with_recurrence(cost: CostModel, setup: Setup) -> CostModel:
    """In each direction, hidden states move to contiguous slices and back, and states pass on."""
    device, decoder = setup.hardware, setup.shape.decoder
    layers = [layer.recurrence for layer in setup.shape.each_layer if layer.recurrence]
    if not layers or not decoder:
        return cost
    directions = _passes(setup) - 1
    moved = directions * 2 * len(layers) * decoder.hidden_size * setup.compute_bytes
    states = directions * setup.master_bytes * sum(layer.state for layer in layers)
    waits = directions * len(layers) * device.hop_seconds_per_layer
    return replace(
        cost,
        per_hop=cost.per_hop + states / device.collective_bandwidth,
        per_exchange=cost.per_exchange + waits,
        exchange_per_token_in_node=moved / device.in_node_bandwidth,
        exchange_per_token_across_nodes=moved / device.across_nodes_bandwidth,
    )


def _with_tower(cost: CostModel, setup: Setup) -> CostModel:
    """The tower attends with PyTorch's own kernel. Sending its features is left out."""
    if not (tower := setup.tower):
        return cost
    device, rate = setup.hardware, setup.hardware.attention_rate(None)
    windows, full = tower.attention_flops(setup.settings)
    return replace(
        cost,
        per_patch=tower.matmul_flops(setup.settings) / device.matmul_flops + windows / rate,
        per_patch_squared=full / rate,
    )


def _dispatch_seconds(setup: Setup) -> float:
    """For each token: to its experts on other ranks and back, in each direction."""
    size, device = setup.settings.expert, setup.hardware
    experts = [layer.experts for layer in setup.shape.each_layer if layer.experts]
    values = 2 * (_passes(setup) - 1) * sum(each.picked * each.inputs for each in experts)
    near = min(size, setup.topology.ranks_per_node)
    per_byte = (near - 1) / device.in_node_bandwidth + (size - near) / device.across_nodes_bandwidth
    return values * setup.compute_bytes * per_byte / size / setup.settings.sample_multiple


def _weight_traffic(setup: Setup) -> tuple[float, float]:
    """FSDP's seconds in a microbatch: those that run beside arithmetic, and those that cannot.

    A layer is gathered in forward and in backward. The embedding and the head are gathered once,
    before there is anything to compute, and reduced after the last of it.
    """
    if not setup.settings.gathers_every_microbatch:
        return 0.0, 0.0

    def seconds(weights: Weights, gathers: int) -> float:
        each = gathers * setup.compute_bytes + weights.trained * setup.master_bytes
        moved = each * weights.size * (1 - 1 / weights.shards)
        return moved / _collective_rate(setup, setup.shards)

    outer, *layers = setup.all_weights()
    unhidden = seconds(outer, 1) if setup.shape.decoder else 0.0
    hidden = layers if setup.shape.decoder else [outer]
    return unhidden + sum(seconds(weights, 2) for weights in hidden), unhidden


def _collective_rate(setup: Setup, ranks: int) -> float:
    """A collective that leaves its node uses the network cards of all the node's ranks."""
    device, per_node = setup.hardware, setup.topology.ranks_per_node
    if ranks <= per_node:
        return device.collective_bandwidth
    return min(device.collective_bandwidth, per_node * device.across_nodes_bandwidth)


DEFAULT_COST = derive_cost(MODELS["llama3-8b"], "h100")
