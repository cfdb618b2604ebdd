"""How many features a model makes of an image or a video, without running its tower.

Only the rank that encodes an image would see that its placeholders are too few or too many, and the
others would wait for that rank. So all ranks count for all of a step's images, before it starts.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from scheduler_service.errors import InputError

from ..loader.visuals import Placeholders, VisualSize

_REMEMBERED_SIZES = 2**16


class FeatureCounts:
    """The start-up check sets the attributes, and refuses a model whose tower gives other counts.

    Attributes:
        per_image: If all images have one size.
        per_frame, per_video: Of a video that is encoded frame by frame. The second come on top.
    """

    def __init__(self, owner: Any) -> None:
        """`owner` is the module that has `get_image_features`."""
        self._owner, self._config = owner, owner.config
        self.per_image = self.per_frame = self.per_video = 0
        self._of_tiles = functools.lru_cache(_REMEMBERED_SIZES)(self._count_tiles)

    def check(self, placeholders: Placeholders) -> None:
        for (size, count), source in placeholders.items():
            if (features := self.of(size)) != count:
                raise InputError(
                    f"the vision tower makes {features} features for {count} placeholders, those "
                    f"of {source}; use this model's own processor, and do not truncate inside an "
                    "image"
                )

    def of(self, size: VisualSize) -> int:
        if size.patches:
            merged: int = getattr(self._config.vision_config, "spatial_merge_size", 1)
            return size.patches // merged**2
        if size.frames:
            return size.frames * self.per_frame + self.per_video
        return sum(self._of_image(*image) for image in size.images)

    def _of_image(self, height: int, width: int, images_in_sample: int) -> int:
        config, tower = self._config, self._config.vision_config
        if getattr(config, "image_grid_pinpoints", None):
            return self._of_tiles(height, width, images_in_sample == 1)
        if tower.model_type == "pixtral":
            side: int = tower.patch_size * getattr(config, "spatial_merge_size", 1)
            return (height // side) * (width // side)
        return self.per_image

    def _count_tiles(self, height: int, width: int, is_tiled: bool) -> int:
        """Has the model join the tiles of features that are one value wide. That uses no weight."""
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        config, join = self._config, self._owner.pack_image_features
        side, patch = config.vision_config.image_size, config.vision_config.patch_size
        tiles = image_size_to_num_patches((height, width), config.image_grid_pinpoints, side)
        features = torch.zeros(tiles if is_tiled else 1, (side // patch) ** 2, 1)
        names = inspect.signature(join).parameters
        settings = {name: getattr(config, name) for name in names if hasattr(config, name)}
        sizes = torch.tensor([[height, width]])
        return int(join([features], sizes, image_newline=torch.zeros(1), **settings)[1][0])
