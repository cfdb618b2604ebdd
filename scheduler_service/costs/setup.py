"""A model with its settings on a cluster: what each rank holds, and in which types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from scheduler_service.costs.hardware import Hardware
from scheduler_service.costs.layers import Layer
from scheduler_service.costs.settings import Settings
from scheduler_service.costs.shape import ModelShape
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute, Topology


class Weights(NamedTuple):
    """Parameters of one tensor peer, which `shards` ranks may split further."""

    size: float
    trained: bool
    shards: int


@dataclass(frozen=True)
class Setup:
    """All that an estimate of time or memory depends on. `kernel` None is the hardware's first."""

    shape: ModelShape
    hardware: Hardware
    settings: Settings
    topology: Topology
    kernel: str | None = None

    def __post_init__(self) -> None:
        tensor = self.settings.tensor
        if tensor < 1 or self.shape.heads % tensor:
            raise InputError(
                f"tensor-parallel size {tensor} does not divide the model's "
                f"{self.shape.heads} attention heads; choose one that does"
            )

    @property
    def recompute(self) -> Recompute:
        """Of a microbatch that fills the token budget."""
        return self.settings.most_recompute(self.shape.layers)

    @property
    def compute_bytes(self) -> int:
        precision = "bf16" if self.settings.fp8_recipe else self.settings.precision
        return {"bf16": 2, "fp64": 8}.get(precision, self.hardware.bytes_per_value)

    @property
    def master_bytes(self) -> int:
        """Of trained weights, their gradients and moments, and the ring's sums."""
        return max(self.compute_bytes, 4)

    @property
    def shards(self) -> int:
        if self.settings.sharding == "hybrid":
            return min(self.topology.ranks_per_node, self.topology.ranks)
        return 1 if self.settings.sharding == "none" else self.topology.ranks

    def weights_of(self, layer: Layer) -> list[Weights]:
        settings, lora = self.settings, self.settings.lora
        experts = layer.expert_parameters / settings.expert
        return [
            Weights(layer.dense_parameters / settings.tensor, not lora, self.shards),
            Weights(experts, not lora, max(self.shards // settings.expert, 1)),
            Weights(layer.adapter_parameters(lora) if lora else 0, True, self.shards),
        ]

    def outer_weights(self) -> Weights:
        """The embedding and the head, whole on each tensor peer; in a pipeline, one of them."""
        decoder = self.shape.decoder
        count = self.shape.active_parameters
        if decoder:
            count = decoder.outer_parameters
            count = decoder.head_parameters if self.settings.pipeline > 1 else count
        return Weights(count, not self.settings.lora, self.shards)

    def all_weights(self) -> list[Weights]:
        layers = self.shape.each_layer
        return [self.outer_weights(), *(w for layer in layers for w in self.weights_of(layer))]
