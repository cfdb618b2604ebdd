"""The numbers of a model that decide its cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from scheduler_service.costs.families import read_decoder, whole
from scheduler_service.costs.layers import Attention, Decoder, Layer
from scheduler_service.costs.tower import Tower
from scheduler_service.errors import InputError


@dataclass(frozen=True)
class ModelShape:
    """A decoder. Made from the six numbers alone, it has full causal attention in every layer.

    Attributes:
        layers: Layers of every kind.
        heads: Query heads of an attention layer.
        kv_heads: Key and value heads, as they travel round the ring.
        head_dim: Width of a query or key head.
        value_dim: Width of a value head.
        active_parameters: Weights that multiply each token: the output layer and the experts
            that it is routed to, but not the embedding table.
        decoder: Each layer as its config describes it. Estimates of memory need it.
        vision_config: Of its vision tower, if it has one. Only a job with images reads it.
    """

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    active_parameters: int
    decoder: Decoder | None = field(default=None, repr=False)
    _: KW_ONLY
    vision_config: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        for count in fields(self)[:-2]:
            whole(count.name, getattr(self, count.name))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ModelShape:
        """From the contents of a Hugging Face config.json, also a multimodal one."""
        decoder = read_decoder(config)
        attending = [layer.attention for layer in decoder.layers if layer.attention]
        first = min(attending, key=lambda a: a.window is not None, default=Attention(1, 1, 1, 1))
        heads = first.heads, first.kv_heads, first.head_dim, first.value_dim
        sizes = len(decoder.layers), *heads, decoder.active_parameters
        vision = config.get("vision_config")
        if isinstance(vision, Mapping) and (tilings := config.get("image_grid_pinpoints")):
            vision = {**vision, "image_grid_pinpoints": tilings}  # kept beside the tower's config
        return cls(*sizes, decoder, vision_config=vision)

    @property
    def each_layer(self) -> tuple[Layer, ...]:
        if self.decoder:
            return self.decoder.layers
        attention = Attention(self.heads, self.kv_heads, self.head_dim, self.value_dim)
        return (Layer(attention=attention, ends_in_linear=False),) * self.layers

    def described(self) -> Decoder:
        if self.decoder is None:
            raise InputError("memory depends on each layer; make the shape with from_config")
        return self.decoder


def tower_of(shape: ModelShape) -> Tower:
    if not isinstance(shape.vision_config, Mapping):
        raise InputError(
            "the model has no vision tower, as its config has no vision_config; choose a "
            "vision-language model for a job with images"
        )
    return Tower.from_config(shape.vision_config, shape.described().hidden_size)
