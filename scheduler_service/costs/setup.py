"""A model with its settings on a cluster: what each rank holds, and in which types."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from scheduler_service.costs.hardware import Hardware
from scheduler_service.costs.layers import Layer
from scheduler_service.costs.settings import Settings, most_recompute
from scheduler_service.costs.shape import ModelShape, tower_of
from scheduler_service.costs.tower import Tower
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute, Topology


class Weights(NamedTuple):
    """Parameters of one tensor peer, which `shards` ranks may split further."""

    size: float
    trained: bool
    shards: int


@dataclass(frozen=True)
class Setup:
    """All that an estimate of time or memory depends on.

    Attributes:
        kernel: Of full attention. None is the one that the settings force, or the hardware's first.
        te_ring: Whether Transformer Engine's ring passes the keys, in place of ours.
        measured_flops, measured_window_flops: The kernels' rates on full attention and on layers
            with a window, in place of the hardware's.
        narrow_weights: Whether the model was loaded in 16 bits, where our trainer keeps float32.
        teacher: A second model that runs on each microbatch without gradients. Its weights are not
            counted, so take them out of the hardware's memory.
    """

    shape: ModelShape
    hardware: Hardware
    settings: Settings
    topology: Topology
    kernel: str | None = None
    te_ring: bool = False
    measured_flops: float | None = None
    measured_window_flops: float | None = None
    narrow_weights: bool = False
    teacher: ModelShape | None = None

    def __post_init__(self) -> None:
        tensor = self.settings.tensor
        if tensor < 1 or self.shape.heads % tensor:
            raise InputError(
                f"tensor-parallel size {tensor} does not divide the model's "
                f"{self.shape.heads} attention heads; choose one that does"
            )

    def with_kernel(self, kernel: str | None) -> Setup:
        """With the ring that comes with the kernel: only Transformer Engine runs "cudnn"."""
        return replace(self, kernel=kernel, te_ring=kernel == "cudnn")

    def attention_flops(self, *, window: bool = False) -> float:
        """The rate of full attention, or of layers with a window, which never run on "cudnn"."""
        if measured := self.measured_window_flops if window else self.measured_flops:
            return measured
        named = (self.kernel, self.settings.attention_kernel)
        able = (name for name in named if name and not (window and name == "cudnn"))
        return self.hardware.attention_rate(next(able, None))

    @property
    def tower(self) -> Tower | None:
        """None unless the job has images."""
        return tower_of(self.shape) if self.settings.vision_tower else None

    @property
    def recompute(self) -> Recompute:
        """Of a microbatch that fills the token budget."""
        return most_recompute(self.settings, self.shape.layers)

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

    def tower_weights(self) -> list[Weights]:
        if not (tower := self.tower):
            return []
        return [
            Weights(tower.parameters, self.settings.vision_tower == "trained", self.shards),
            Weights(tower.adapter_parameters(self.settings), True, self.shards),
        ]

    def all_weights(self) -> list[Weights]:
        layers = (weights for layer in self.shape.each_layer for weights in self.weights_of(layer))
        return [self.outer_weights(), *layers, *self.tower_weights()]
