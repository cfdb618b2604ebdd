"""Runs a vision-language model's tower on a microbatch's images, ahead of its language model.

The model is called with tokens alone. A hook before its language model then does what the model's
own forward pass would have done with pixels. It encodes this rank's pieces, sends each row of
features to the rank that holds its placeholder, and writes it over that token's embedding. As the
hook runs inside the model's forward pass, FSDP and DDP see the tower as they always do.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scheduler_service.architectures import Obstacle, Unsupported
from scheduler_service.costs.settings import VisionTower
from scheduler_service.data import Row

from ..device import upload
from ..layer_runner import LayerRunner
from ..loader.microbatch import PackedMicrobatch, locate_shard
from ..loader.visuals import FRAMES, GRID, IMAGES, IMAGES_IN_SAMPLE, PIXELS, Inputs
from ..sharding import sharded_modules
from . import parts
from .feature_counts import FeatureCounts
from .head import output_layer, score_layer

EMBEDDINGS, POSITIONS = "inputs_embeds", "position_ids"
# Qwen3-VL adds further features of its tower to the hidden states after its first few layers.
DEEPER, DEEPER_ROWS = "deepstack_visual_embeds", "visual_pos_masks"

Keywords = dict[str, Any]


class Vision:
    """The part of a model that turns pixels into features: its tower and its projector.

    Attributes:
        owner: The module that holds those and the language model.
        runner: Of the tower's blocks.
        stand_ins: The smallest inputs of each pass that the tower can make. The start-up check sets
            them.
        depths: How many features each placeholder gets: one for its embedding, and one for each
            layer that takes more. The start-up check sets it.
    """

    def __init__(self, model: Any) -> None:
        self.decoder: nn.Module = model.get_decoder()
        owners = [
            module
            for module in model.modules()
            if hasattr(type(module), "get_image_features") and self.decoder in module.modules()
        ]
        if not owners:
            fix = "load a vision-language model with AutoModelForImageTextToText"
            raise Unsupported(Obstacle("no get_image_features to encode images with", fix))
        self.owner: Any = owners[-1]
        ends = filter(None, [self.decoder, output_layer(model), score_layer(model)])
        self._language = [module for end in ends for module in end.modules()]
        language = set(self._language)
        self.modules = [module for module in self.owner.modules() if module not in language]
        blocks = [each for each in parts.decoder_layers(self.owner)[::-1] if each not in language]
        self.runner = LayerRunner(blocks, max(len(blocks), 1))
        self.stand_ins: dict[str, Inputs] = {}
        self.counts = FeatureCounts(self.owner)
        self.depths = 1

    @property
    def has_three_part_positions(self) -> bool:
        return hasattr(self.owner, "get_rope_index")

    @property
    def training_mode(self) -> VisionTower:
        """What becomes of the tower's blocks, which do nearly all of its work."""
        named = (each for block in self.runner.layers for each in block.named_parameters())
        trained = [name for name, parameter in named if parameter.requires_grad]
        if not trained:
            return "frozen"
        return "lora" if all("lora_" in name for name in trained) else "trained"

    def feeding(self, microbatch: PackedMicrobatch) -> AbstractContextManager[None]:
        """Goes around the model's forward pass. Collective over the group, in backward too."""
        return self.before_decoder(functools.partial(self._feed, microbatch))

    @contextmanager
    def before_decoder(
        self, change: Callable[[Keywords], Keywords], *, first: bool = True
    ) -> Iterator[None]:
        """In this block, the language model's keywords are updated with what `change` returns."""

        def hook(_module: nn.Module, inputs: Any, keywords: Keywords) -> Any:
            return inputs, keywords | change(keywords)

        with self.decoder.register_forward_pre_hook(hook, with_kwargs=True, prepend=first):
            yield

    def encode(self, inputs: Inputs, device: torch.device) -> Tensor:
        """`[features, depths, hidden size]` of images. Call it inside the model's forward pass."""
        inputs, order = _as_samples(inputs)
        with self._running():
            output = self.owner.get_image_features(**self.on(device, inputs), return_dict=True)
            depths = [output.pooler_output, *(output.get("deepstack_features") or ())]
            depths = [[each[n] for n in order] for each in depths] if order else depths
            return torch.stack([torch.cat([i.flatten(0, -2) for i in each]) for each in depths], 1)

    def encode_videos(self, pixels: Tensor, device: torch.device) -> Tensor:
        """From `[videos, frames, 3, height, width]` to `[videos, features, hidden size]`."""
        with self._running():
            pixels = self.on(device, {PIXELS: pixels})[PIXELS]
            features: Tensor = self.owner.get_video_features(pixels, return_dict=True).pooler_output
            return features

    def on(self, device: torch.device, inputs: Inputs) -> Inputs:
        """The inputs on the device, with the pixels in the type of the tower's weights."""
        weights = (p for module in self.modules[1:] for p in module.parameters(recurse=False))
        dtype = next(weight.dtype for weight in weights if weight.is_floating_point())
        moved = {name: values.to(device, non_blocking=True) for name, values in inputs.items()}
        return moved | {PIXELS: moved[PIXELS].to(dtype)}

    def positions_of(self, row: Row) -> Tensor:
        """A sample's `[3, tokens]` positions in time, height and width, by the model's own rule."""
        tokens = torch.tensor(row.tokens)[None]
        positions: Tensor = self.owner.get_rope_index(
            tokens, **accepted(self.owner.get_rope_index, description_of(row))
        )[0]
        return positions[:, 0]

    def _feed(self, microbatch: PackedMicrobatch, keywords: Keywords) -> Keywords:
        embeddings, visuals = keywords[EMBEDDINGS], microbatch.visuals
        changes: Keywords = {}
        if self.has_three_part_positions:
            changes[POSITIONS] = self._positions(microbatch, keywords[POSITIONS])[:, None]
        features = self._own_features(microbatch, embeddings)
        if visuals is None:
            if features.requires_grad:  # it has no rows, but backward must pass through it
                changes[EMBEDDINGS] = embeddings + features.sum()
            return changes
        own, *deeper = visuals.exchange(features).unbind(1)
        changes[EMBEDDINGS] = embeddings.index_copy(1, visuals.rows, own[None])
        if deeper and len(own):
            is_visual = torch.zeros_like(microbatch.padding_mask).index_fill_(0, visuals.rows, True)
            changes |= {DEEPER: deeper, DEEPER_ROWS: is_visual[None]}
        return changes

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.set_grad_enabled(self._is_learning()), self.runner.running(None):
            yield

    def _encode_frames(self, inputs: Inputs, counts: Sequence[int], device: torch.device) -> Tensor:
        """Each frame runs as a video of its own. Only a video's last keeps the closing feature."""
        frames = self.encode_videos(inputs[PIXELS][:, None], device)
        return torch.cat([each[:n] for each, n in zip(frames, counts, strict=True)])[:, None]

    def _own_features(self, microbatch: PackedMicrobatch, embeddings: Tensor) -> Tensor:
        """Those of this rank's pieces. They require a gradient on all ranks, or on none."""
        visuals, device = microbatch.visuals, embeddings.device
        found = []
        if visuals and visuals.inputs:
            found.append(self.encode(visuals.inputs, device))
        elif self._is_awaited(microbatch, IMAGES):
            found.append(self.encode(self.stand_ins[IMAGES], device)[:0])
        if visuals and visuals.frames:
            found.append(self._encode_frames(visuals.frames, visuals.frame_features, device))
        elif self._is_awaited(microbatch, FRAMES):
            found.append(self._encode_frames(self.stand_ins[FRAMES], [0], device))
        found = found or [embeddings.new_zeros(0, self.depths, embeddings.size(-1))]
        features = (torch.cat(found) if len(found) > 1 else found[0]).to(embeddings.dtype)
        assert len(features) == (visuals.features if visuals else 0)  # `counts` has checked that
        if self._is_learning() and not features.requires_grad:
            features.requires_grad_()
        return features

    def _is_awaited(self, microbatch: PackedMicrobatch, tower_pass: str) -> bool:
        """Whether a rank without pixels must make this pass all the same, for its collectives.

        The tower's gradients are then exactly 0. If no rank has an image in the whole step, they
        stay None, as in plain training, unless DDP would wait for them.
        """
        if tower_pass not in self.stand_ins:
            return False
        is_needed = tower_pass in microbatch._step_visuals.awaited_passes
        if not self._is_learning():
            return is_needed and any(map(sharded_modules, self._children()))
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None or not ddp.require_backward_grad_sync:
            return is_needed
        # Even a DDP that looks for unused parameters needs one that is used.
        does_without = ddp.find_unused_parameters and _any_trained(self._language)
        return is_needed or not does_without

    def _is_learning(self) -> bool:
        return torch.is_grad_enabled() and _any_trained(self.modules)

    def _children(self) -> list[nn.Module]:
        return [child for child in self.owner.children() if child in self.modules]

    def _positions(self, microbatch: PackedMicrobatch, plain: Tensor) -> Tensor:
        """`[3, local tokens]`. In a sample without visuals, all three are its plain positions."""
        layout, visuals = microbatch.layout, microbatch.visuals
        if visuals is None:
            return plain.expand(3, -1)

        def build() -> Tensor:
            documents, offsets = locate_shard(layout.sharding, layout.group.index)
            is_real = offsets < np.array(layout.lengths)[documents]
            positions = np.tile(offsets * is_real, (3, 1))
            for number, row in visuals.samples.items():
                own = np.flatnonzero((documents == number) & is_real)
                positions[:, own] = self.positions_of(row).numpy()[:, offsets[own]]
            return upload(positions, layout.device)

        return layout.cached(("three-part positions", id(self)), build)


def _as_samples(inputs: Inputs) -> tuple[Inputs, list[int]]:
    """Regroups LLaVA-OneVision's images, and returns the new index of each.

    That model tiles only an image that is alone in its sample. A member may hold just some of a
    sample's images, so all its untiled ones become one sample, which needs at least two.
    """
    if (counts := inputs.get(IMAGES_IN_SAMPLE)) is None:
        return inputs, []
    tiled, untiled = (each.nonzero().flatten().tolist() for each in (counts == 1, counts > 1))
    if not untiled:
        return inputs, []
    untiled *= 2 if len(untiled) == 1 else 1
    taken = tiled + untiled
    regrouped = {name: values[taken] for name, values in inputs.items()}
    regrouped[IMAGES_IN_SAMPLE] = torch.tensor([1] * len(tiled) + [len(untiled)])
    return regrouped, [taken.index(number) for number in range(len(counts))]


def description_of(row: Row) -> Inputs:
    """What a processor says of a sample's visuals besides their pixels, as a batch of one."""
    types = torch.zeros(1, len(row.tokens), dtype=torch.int64)
    for visual in row.visuals:
        types[0, visual.token_positions] = 2 if visual.is_video else 1
    images, videos = ([v for v in row.visuals if v.is_video == each] for each in (False, True))
    lists: Mapping[str, list[Any]] = {
        GRID: [visual.grid for visual in images],
        "video_grid_thw": [visual.grid for visual in videos],
        "second_per_grid_ts": [visual.seconds_per_piece for visual in videos],
    }
    given = {name: torch.tensor(each) for name, each in lists.items() if each and None not in each}
    return given | {"mm_token_type_ids": types, "token_type_ids": types}


def accepted(function: Callable[..., Any], inputs: Inputs) -> Inputs:
    """Those of the inputs that the function names as parameters."""
    names = inspect.signature(function).parameters
    return {name: values for name, values in inputs.items() if name in names}


def _any_trained(modules: list[nn.Module]) -> bool:
    return any(p.requires_grad for module in modules for p in module.parameters(recurse=False))
