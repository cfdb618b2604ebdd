"""A vision tower's shape, read from its config, and its operations and bytes for each patch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from scheduler_service.costs.families import whole
from scheduler_service.costs.layers import SAVED_MARGIN
from scheduler_service.costs.settings import Settings, with_policy
from scheduler_service.errors import InputError


@dataclass(frozen=True)
class Tower:
    """A vision transformer, and the projectors that take its output to the decoder's width.

    Attributes:
        gated: Whether the MLP has a gate, and the norms are RMS norms, as in Qwen2.5-VL.
        mlp_tensors: How many tensors of the MLP's inner width backward needs.
        rotary: Whether attention rotates its queries and keys.
        full_layers: Those in which a patch attends to its whole image.
        window: The patches that one sees in the other layers. That is a whole tile in a tower of
            fixed resolution, which has no full layers, as its attention is linear in tiles.
        pixels: The values of a patch.
        merged: How many patches make one token of the decoder.
        projectors: One for the embeddings, and one for each deeper layer that takes features.
        projector_width, output_width: Of each projector's inner layer, and of its output.
        positions: How many learned position embeddings it has.
        stand_in_patches: What a rank without images runs where others would wait for the tower.
    """

    layers: int
    hidden: int
    intermediate: int
    gated: bool
    mlp_tensors: int
    rotary: bool
    full_layers: int
    window: int
    pixels: int
    merged: int
    projectors: int
    projector_width: int
    output_width: int
    positions: int
    stand_in_patches: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any], decoder_width: int) -> Tower:
        """From a `vision_config` like that of Qwen's models, or like CLIP's and SigLIP's."""

        def count(*names: str, default: int | None = None) -> int:
            value = next((config[name] for name in names if config.get(name)), default)
            if value is None:
                raise InputError(f"the model's vision_config has no {names[0]}; add it")
            return whole(f"vision_config.{names[0]}", value)

        layers, hidden = count("num_hidden_layers", "depth"), count("embed_dim", "hidden_size")
        patch, merge = count("patch_size"), count("spatial_merge_size", default=1)
        is_tiled, full = "spatial_merge_size" not in config, config.get("fullatt_block_indexes")
        side = count("image_size") if is_tiled else count("window_size", default=patch)
        activation = config.get("hidden_act", "quick_gelu")  # as published CLIP configs imply
        window, tiles = (side // patch) ** 2, 1
        if sizes := config.get("image_grid_pinpoints"):  # the fewest tiles, an overview and a frame
            tiles = min(height * width for height, width in sizes) // side**2 + 2
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=count("intermediate_size", default=hidden * count("mlp_ratio", default=4)),
            gated=full is not None,
            mlp_tensors=4 if full is not None else 3 if activation == "quick_gelu" else 2,
            rotary=not is_tiled,
            full_layers=0 if is_tiled else layers if full is None else len(full),
            window=window,
            pixels=3 * patch * patch * count("temporal_patch_size", default=1),
            merged=merge * merge,
            projectors=1 + len(config.get("deepstack_visual_indexes") or ()),
            projector_width=decoder_width if is_tiled else hidden * merge * merge,
            output_width=decoder_width,
            positions=window + 1 if is_tiled else config.get("num_position_embeddings") or 0,
            stand_in_patches=tiles * window if is_tiled else 2 * merge * merge,
        )

    @property
    def parameters(self) -> int:
        norms_and_biases = self.layers * (9 * self.hidden + (1 + self.gated) * self.intermediate)
        return self._in_blocks + norms_and_biases + self.outer_parameters

    @property
    def outer_parameters(self) -> int:
        """Those outside its blocks, which FSDP gathers together with the model's root."""
        vectors = 2 * self.hidden * self.merged + self.projector_width + self.output_width
        embeddings = (self.pixels + self.positions + 5) * self.hidden  # with a bias and two norms
        return embeddings + self._in_projectors + self.projectors * vectors

    def adapter_parameters(self, settings: Settings) -> int:
        """As if every linear layer of the blocks had an adapter."""
        if settings.vision_tower != "lora" or settings.lora is None:
            return 0
        mlp = (2 + self.gated) * (self.hidden + self.intermediate)
        return self.layers * settings.lora.rank * (6 * self.hidden + mlp)

    def matmul_flops(self, settings: Settings) -> float:
        """For each patch. Pixels need no gradient, and neither does a frozen weight."""
        embedding, adapters = self.pixels * self.hidden, self.adapter_parameters(settings)
        active = self._in_blocks + self._in_projectors / self.merged
        if settings.vision_tower == "frozen":
            return 2 * (embedding + active)
        is_trained = settings.vision_tower == "trained"
        flops = (2 + 2 * is_trained) * embedding + (4 + 2 * is_trained) * active + 6 * adapters
        if settings.policy:  # recomputing stops short of each block's last projection
            flops += 2 * (
                self._in_blocks - self.layers * self.hidden * self.intermediate + adapters
            )
        return flops

    def attention_flops(self, settings: Settings) -> tuple[float, float]:
        """For each patch, and for each squared patch of an image.

        Forward takes two products over the whole square, and backward five.
        """
        products = 2 if settings.vision_tower == "frozen" else 9 if settings.policy else 7
        pair = 2 * products * self.hidden
        return pair * (self.layers - self.full_layers) * self.window, pair * self.full_layers

    def model_flops(self, settings: Settings, patches: int, squared_patches: int) -> float:
        """The useful operations: without recompute, also that of the scores in attention."""
        plain = with_policy(settings, None)
        windows, full = self.attention_flops(plain)
        useful = 1 if settings.vision_tower == "frozen" else 6 / 7
        attention = useful * (windows * patches + full * squared_patches)
        return self.matmul_flops(plain) * patches + attention

    def patch_bytes(self, settings: Settings, compute: int, residual: int) -> float:
        """What forward keeps of a patch, and one block's working memory.

        `compute` and `residual` are the bytes of a value in a product and in the residual stream.
        """
        wide = max(compute, 4)
        norms = 2 * self.hidden * (wide + residual if self.gated else residual)
        # The inputs of four projections, queries, keys and values, and attention's own output.
        values = (7 + 2 * self.rotary) * self.hidden + self.mlp_tensors * self.intermediate
        block = SAVED_MARGIN * (norms + compute * values)
        each = 2 * (self.hidden * self.merged + self.projector_width + self.output_width)
        ends = self.pixels * (wide + compute) + self.projectors * each * residual / self.merged
        if settings.vision_tower == "frozen":
            return ends + block
        kept = self.hidden * residual if settings.policy else block
        return ends + block + self.layers * kept

    @property
    def _in_blocks(self) -> int:
        return self.layers * self.hidden * (4 * self.hidden + (2 + self.gated) * self.intermediate)

    @property
    def _in_projectors(self) -> int:
        widths = self.hidden * self.merged + self.output_width
        return self.projectors * self.projector_width * widths
