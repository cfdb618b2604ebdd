"""Checks at start-up that a model sees a pack's images as it would in its own forward pass.

`ModelCheck` has shown that the language model is exact on packs. What remains is whether it is
given the same inputs. So the model runs on samples with random pixels, once on each sample through
its own forward pass, and once on a pack of them. Its language model's keywords are compared in both
cases, and so are the hidden states that come out.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from scheduler_service import architectures
from scheduler_service.architectures import BOTH_WAYS_IN_IMAGES, Obstacle, Unsupported, refuse
from scheduler_service.data import Row
from scheduler_service.data.visuals import Visual
from scheduler_service.planning import Topology

from ..compare import EVERY_LOGIT_ROW, LOGITS, compare, worst
from ..loader.packing import Packer
from ..loader.visuals import (
    FRAMES,
    GRID,
    IMAGES,
    IMAGES_IN_SAMPLE,
    PIXELS,
    Inputs,
    VisualSize,
    batched,
)
from ..progress import progress
from ..transforms import ALONE
from . import parts
from .head import hidden_states, output_layer, score_layer
from .interface import call, call_plainly, implemented_by
from .pack import PackContext
from .startup_check import ModelCheck, quiet_pass
from .vision import (
    EMBEDDINGS,
    POSITIONS,
    Keywords,
    Vision,
    accepted,
    description_of,
)

_TEXT = 3  # tokens between visuals
_VIDEO_STEPS = 3
_WITHOUT_IMAGES = "train it on text, or choose another model"
_AS_IMAGES = "give the frames as images"


class ImageCheck:
    """Raises `Unsupported` if images would not be exact, and else completes the `Vision`.

    All ranks make the same passes, as in `ModelCheck`.

    Attributes:
        example: A short sample with an image.
        video_obstacles: What rules out video, even though images work.
    """

    def __init__(self, model: Any, vision: Vision, check: ModelCheck) -> None:
        self._model, self._vision, self._check = model, vision, check
        self._config, self._random = vision.owner.config, np.random.default_rng(0)
        refuse(architectures.image_obstacles(model.config.to_dict()))
        if any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in vision.modules):
            raise Unsupported("batch norm in its vision tower, which mixes a pack's images")
        with progress("checking the model on images"):
            with _refusing("a vision tower that takes pixels in an unknown form", _WITHOUT_IMAGES):
                inputs = [self._image(1, 2), self._image(2, 3), self._image(3, 1)]
                if IMAGES_IN_SAMPLE in inspect.signature(vision.owner.forward).parameters:
                    for each, count in zip(inputs, (1, 2, 2), strict=True):
                        each[IMAGES_IN_SAMPLE] = torch.tensor([count])
                small, *others = self._visuals(inputs)
            with _refusing("images that cannot be encoded apart from their text", _WITHOUT_IMAGES):
                self.example = self._sample([small])
                self._compare([self.example, self._sample(others)])
            vision.stand_ins[IMAGES] = vision.on(check.device, inputs[0])
            self.video_obstacles: list[Obstacle] = []
            try:
                with _refusing("video that cannot be encoded a few frames at a time", _AS_IMAGES):
                    self._check_video(*others)
            except Unsupported as error:
                self.video_obstacles = error.obstacles

    def _image(self, height: int, width: int, steps: int = 1) -> Inputs:
        """Random pixels as a processor would give them: of so many features, if sizes may vary."""
        config, tower = self._config, self._config.vision_config
        names = inspect.signature(self._vision.owner.get_image_features).parameters
        channels = getattr(tower, "in_channels", None) or getattr(tower, "num_channels", 3)
        others: Inputs = {}
        if GRID in names:
            grid = [steps, height * tower.spatial_merge_size, width * tower.spatial_merge_size]
            values = channels * tower.temporal_patch_size * tower.patch_size**2
            shape, others = [math.prod(grid), values], {GRID: torch.tensor([grid])}
        elif sizes := getattr(config, "image_grid_pinpoints", None):  # tiles, and an overview
            size, side = min(sizes, key=math.prod), tower.image_size
            shape = [1, math.prod(size) // side**2 + 1, channels, side, side]
            others = {"image_sizes": torch.tensor([size])}
        elif tower.model_type == "pixtral":
            side = tower.patch_size * getattr(config, "spatial_merge_size", 1)
            shape = [1, channels, height * side, width * side]
            others = {"image_sizes": torch.tensor([shape[2:]])}
        else:
            shape = [1, channels, *np.broadcast_to(tower.image_size, 2)]
        return {PIXELS: torch.from_numpy(self._random.standard_normal(shape, np.float32))} | others

    def _visuals(self, images: Sequence[Inputs]) -> list[Visual]:
        """Runs the tower on each, to learn how many placeholders it fills."""
        vision = self._vision
        found = self._encoded(vision.encode, images)
        vision.depths, vision.counts.per_image = found[0].size(1), len(found[0])
        visuals = [_visual(image, len(each)) for image, each in zip(images, found, strict=True)]
        for visual, image in zip(visuals, images, strict=True):
            if vision.counts.of(VisualSize.of(visual, image)) != len(visual.token_positions):
                raise Unsupported("an unknown rule for how many features an image gets")
        return visuals

    def _encoded(
        self, encode: Callable[[Any, torch.device], Tensor], inputs: Sequence[Any]
    ) -> list[Tensor]:
        """Encodes each inside one forward pass of the model, where FSDP has its weights ready."""
        found: list[Tensor] = []

        def watch(keywords: Keywords) -> Keywords:
            if keywords.get(EMBEDDINGS) is None:
                raise Unsupported("a language model that does not take images as embeddings")
            found.extend(encode(each, self._check.device) for each in inputs)
            return {}

        self._plain_pass(torch.tensor(self._text()), {}, watch)
        return found

    def _check_video(self, before: Visual, after: Visual) -> None:
        """On a sample with a video between these two images."""
        vision = self._vision
        if before.grid is not None and vision.has_three_part_positions:
            self._compare([self.example, self._sample_with_grid_video(before, after)])
            return
        if before.grid is not None or not hasattr(vision.owner, "get_video_features"):
            raise Unsupported(Obstacle("no known way to take video", _AS_IMAGES))
        shape = _VIDEO_STEPS, *before.load([])[PIXELS].shape[-3:]
        frames = torch.from_numpy(self._random.standard_normal(shape, np.float32))
        one, every = self._encoded(vision.encode_videos, [frames[None, :1], frames[None]])
        counts, features = vision.counts, every.size(1)
        counts.per_frame, counts.per_video = divmod(features, _VIDEO_STEPS)
        if counts.per_video > 1 or counts.of(VisualSize(frames=1)) != one.size(1):
            raise Unsupported("an unknown rule for how many features a video gets")
        patches = (counts.per_frame,) * _VIDEO_STEPS
        video = Visual(np.arange(features), patches, lambda _: {PIXELS: frames}, is_video=True)
        self._compare([self.example, self._sample([before, video, after])])
        vision.stand_ins[FRAMES] = vision.on(self._check.device, {PIXELS: frames[:1]})

    def _sample_with_grid_video(self, before: Visual, after: Visual) -> Row:
        """Laid out as the model's `get_rope_index` expects."""
        features = _VIDEO_STEPS * len(before.token_positions)
        video = _visual(self._image(2, 3, _VIDEO_STEPS), features)
        visuals = [before, replace(video, is_video=True, seconds_per_piece=1.5), after]
        with suppress(RuntimeError, StopIteration):
            self._vision.positions_of(row := self._sample(visuals))
            return row
        return self._sample(visuals, text_between_pieces=True)

    def _sample(self, visuals: Sequence[Visual], *, text_between_pieces: bool = False) -> Row:
        tokens, placed = self._text(), []
        for visual in visuals:
            positions: list[int] = []
            runs = len(visual.patches) if text_between_pieces else 1
            for _ in range(runs):
                positions += range(len(tokens), len(tokens) + len(visual.token_positions) // runs)
                token = getattr(self._config, f"{visual.kind}_token_id")
                tokens += [token] * (len(visual.token_positions) // runs) + self._text()
            placed.append(replace(visual, token_positions=np.array(positions)))
        return Row(np.array(tokens), None, visuals=placed)

    def _text(self) -> list[int]:
        special = [getattr(self._config, f"{kind}_token_id", None) for kind in ("image", "video")]
        vocabulary = self._config.get_text_config().vocab_size
        drawn = self._random.choice(vocabulary, _TEXT + len(special), replace=False).tolist()
        return [token for token in drawn if token not in special][:_TEXT]

    def _compare(self, rows: list[Row]) -> None:
        theirs, expected = zip(*map(self._own_pass, rows), strict=True)
        ours, found = self._packed_pass(rows)
        for name, value in (item for keywords in theirs for item in keywords.items()):
            tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
            if name == "attention_mask":
                if any(map(_looks_ahead, tensors)):
                    raise Unsupported(BOTH_WAYS_IN_IMAGES)
            elif tensors and ours.get(name) is None:
                raise Unsupported(f"an unknown input that comes with images ({name})")
        if all(keywords.get(POSITIONS) is not None for keywords in theirs):
            positions = torch.cat([keywords[POSITIONS][-3:] for keywords in theirs], -1)
            if not positions.equal(ours[POSITIONS].to(positions)):
                raise Unsupported("positions for images that are not those of its get_rope_index")

        check, differences = self._check, []
        epsilon = torch.finfo(torch.bfloat16).eps if check.device.type == "cuda" else check.epsilon
        is_strict = epsilon < LOGITS.least and not parts.routed_parts(self._model)
        tolerance = EVERY_LOGIT_ROW if is_strict else LOGITS
        lengths = [len(row.tokens) for row in rows]
        embeddings, outputs = ours[EMBEDDINGS][0].split(lengths), found.split(lengths)
        for number, row in enumerate(rows):
            for visual in row.visuals:
                placed = embeddings[number][visual.token_positions]
                own = theirs[number][EMBEDDINGS][0, visual.token_positions]
                differences.append(compare(visual.kind, placed, own, tolerance, epsilon))
            differences.append(
                compare("output", outputs[number], expected[number], tolerance, epsilon)
            )
        if not (difference := worst(differences)).passed:
            raise Unsupported(f"a way of taking images that a pack cannot follow: {difference}")

    def _own_pass(self, row: Row) -> tuple[Keywords, Tensor]:
        """What the language model is given and what it returns, when the model gets the pixels."""
        device, inputs = self._check.device, description_of(row)
        for kind, name in (("image", PIXELS), ("video", "pixel_values_videos")):
            if own := [each.load([]) for each in row.visuals if each.kind == kind]:
                batch = self._vision.on(device, batched(own))
                pixels = batch.pop(PIXELS)
                batch[name] = pixels[None] if kind == "video" and GRID not in batch else pixels
                if IMAGES_IN_SAMPLE in batch:  # the model takes one entry for the sample
                    batch[IMAGES_IN_SAMPLE] = batch[IMAGES_IN_SAMPLE][:1]
                inputs = batch | inputs
        inputs = accepted(self._vision.owner.forward, inputs)
        seen: Keywords = {}
        hidden = self._plain_pass(
            torch.tensor(row.tokens),
            {name: values.to(device) for name, values in inputs.items()},
            functools.partial(_record, seen),
        )
        return seen, hidden

    def _plain_pass(
        self, tokens: Tensor, inputs: Inputs, watch: Callable[[Keywords], Keywords]
    ) -> Tensor:
        model, owner = self._model, self._vision.owner
        # Qwen's models remember the last sample's positions, for generating.
        remembered = {name: vars(owner)[name] for name in ("rope_deltas",) if name in vars(owner)}
        try:
            with implemented_by(model, "eager"), self._vision.before_decoder(watch):
                tokens = tokens.to(self._check.device)
                return self._hidden(lambda: call_plainly(model, tokens, **inputs))
        finally:
            vars(owner).update(remembered)

    def _packed_pass(self, rows: list[Row]) -> tuple[Keywords, Tensor]:
        check, seen = self._check, dict[str, Any]()
        microbatch = Packer(Topology(1), check.device).pack(rows, ALONE)
        pack = PackContext(
            *(microbatch.layout, microbatch.positions, microbatch.documents, check.survey.reaches),
            packed_kernels=check.packed_kernels,
        )
        watching = self._vision.before_decoder(functools.partial(_record, seen), first=False)
        with self._vision.feeding(microbatch), watching:
            return seen, self._hidden(lambda: call(self._model, microbatch.tokens, pack))

    def _hidden(self, run: Callable[[], Tensor]) -> Tensor:
        model = self._model
        with quiet_pass(model, self._check.device, as_trained=True):
            if (layer := output_layer(model)) is None:
                return hidden_states(score_layer(model), run, keep_output=True)[0]
            return hidden_states(layer, run, keep_output=False)[0]


def _visual(inputs: Inputs, features: int) -> Visual:
    """`_sample` sets its token positions. It is always loaded whole, as the check has no group."""
    if GRID not in inputs:
        return Visual(np.arange(features), (features,), lambda _: inputs)
    steps, height, width = inputs[GRID][0].tolist()
    patches = (height * width,) * steps
    return Visual(np.arange(features), patches, lambda _: inputs, grid=(steps, height, width))


def _record(seen: Keywords, keywords: Keywords) -> Keywords:
    seen.update(keywords)
    return {}


def _looks_ahead(mask: Tensor) -> bool:
    """Whether an eager attention mask lets any token see a later one."""
    visible = mask == 0 if mask.is_floating_point() else mask.bool()
    return mask.dim() == 4 and bool(visible.triu(1).any())


@contextmanager
def _refusing(feature: str, fix: str) -> Iterator[None]:
    """A model whose images take an unknown form fails in its own code, with any kind of error."""
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        found = (
            f"{feature} (the check on random pixels failed with {type(error).__name__}: {cause})"
        )
        raise Unsupported(Obstacle(found, fix)) from error
