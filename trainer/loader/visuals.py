"""A pack's images and videos: who encodes which, and where each row of features goes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row
from scheduler_service.data.visuals import Visual
from scheduler_service.errors import InputError
from scheduler_service.planning.images import assign_images

from ..attention import PackLayout
from ..attention.exchange import RowExchange
from ..attention.sharding import Ints, Runs, running_sum
from ..device import upload
from ..groups import CpGroup
from .fields import as_host_tensor

PIXELS, GRID = "pixel_values", "image_grid_thw"
IMAGE_SIZES, IMAGES_IN_SAMPLE = "image_sizes", "batch_num_images"
# With these, they are all that a vision tower is given. Each has its images along dimension 0.
SIZES = (IMAGE_SIZES, IMAGES_IN_SAMPLE)
# The tower makes one pass over a member's images, and another over the frames of those videos that
# are encoded frame by frame. A video on a grid goes with the images.
IMAGES, FRAMES = "images", "frames"

Inputs = dict[str, Tensor]
Map = Callable[[Callable[[Any], Inputs], Iterable[Any]], Iterable[Inputs]]


class VisualSize(NamedTuple):
    """All that decides how many features a model makes of a visual. One field is set.

    Attributes:
        patches: If it lies on a grid.
        frames: If it is a video that is encoded frame by frame.
        images: Otherwise, for each image: its height, its width, and how many its sample has.
    """

    patches: int = 0
    frames: int = 0
    images: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, visual: Visual, inputs: Inputs) -> Self:
        if visual.grid is not None:
            return cls(patches=sum(visual.patches))
        if visual.is_video:
            return cls(frames=len(visual.patches))
        count = len(inputs[PIXELS])
        sides = inputs.get(IMAGE_SIZES, torch.tensor([inputs[PIXELS].shape[-2:]] * count))
        in_sample = inputs.get(IMAGES_IN_SAMPLE, torch.ones(count, dtype=torch.int64))
        return cls(images=tuple(map(tuple, torch.column_stack([sides, in_sample]).tolist())))


Placeholders = dict[tuple[VisualSize, int], str]
"""For each size and number of placeholders that occur together, what to call one such visual."""


@dataclass(frozen=True)
class StepVisuals:
    """What a microbatch must know of the images on all ranks.

    Attributes:
        kinds: Which of "image" and "video" the step has, so that a model can refuse on all ranks.
        placeholders: Of the whole step, for the same purpose.
        patches, squared_patches: Summed over the step's pieces.
        awaited_passes: Which of `IMAGES` and `FRAMES` this rank must run even without pixels, as
            others will wait for it where the tower's weights are gathered or its gradients reduced.
    """

    kinds: tuple[str, ...] = ()
    placeholders: Placeholders = field(default_factory=dict)
    patches: int = 0
    squared_patches: int = 0
    awaited_passes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, notes: Sequence[Mapping[str, Any]]) -> Self:
        """From every `PackedVisuals.note` of the step, after they have travelled as JSON."""
        placeholders: Placeholders = {}
        for note in notes:
            for (patches, frames, images), count, source in note["placeholders"]:
                size = VisualSize(patches, frames, tuple(map(tuple, images)))
                placeholders.setdefault((size, count), source)
        kinds = tuple(sorted({kind for note in notes for kind in note["kinds"]}))
        totals = (sum(note[name] for note in notes) for name in ("patches", "squared_patches"))
        return cls(kinds, placeholders, next(totals), next(totals))

    def in_round(
        self, notes: Sequence[Mapping[str, Any]], sync: str, number: int, is_last: bool
    ) -> Self:
        awaited = (
            note for note in notes if (is_last if sync == "free" else note["round"] == number)
        )
        return replace(self, awaited_passes=frozenset().union(*(n["passes"] for n in awaited)))


class PackedVisuals:
    """One member's part in the images and videos of a pack.

    Each piece is decoded and encoded by one member of the group, whichever ranks hold its tokens.
    The constructor decodes this member's pieces, and does not communicate.

    It is no dataclass, or FSDP would cast the pixels of a microbatch that is passed to a model.

    Attributes:
        samples: The pack's samples that have visuals, by their number in the pack. They cannot be
            loaded again.
        kinds: Which of "image" and "video" the pack has.
        patches: The size of every piece in the pack.
        inputs, frames: The tower's inputs for this member's pieces in the passes `IMAGES` and
            `FRAMES`, in host memory. Each is empty if it has none.
        frame_features: How many rows of features each of its pieces in `FRAMES` must give.
        features: How many all of its pieces must give. Those of `IMAGES` come first.
        placeholders: Of the visuals that it has pieces of.
        exchange: Takes those rows to the members that hold their placeholders.
        rows: The local row of each row of features that arrives, in ascending order.
    """

    def __init__(self, rows: Sequence[Row], layout: PackLayout, map_decoding: Map = map) -> None:
        self.samples = {n: _without_pixels(row) for n, row in enumerate(rows) if row.visuals}
        starts = running_sum(np.array(layout.padded_lengths))
        placed = [
            (each, start) for start, row in zip(starts, rows, strict=False) for each in row.visuals
        ]
        visuals = [visual for visual, _ in placed]
        self.kinds = sorted({visual.kind for visual in visuals})
        self.patches = [size for visual in visuals for size in visual.patches]

        # The pack's features are numbered in the order in which the passes make them.
        order = sorted(range(len(visuals)), key=lambda number: visuals[number].is_by_frame)
        group, by_visual = layout.group, _members_of_pieces(visuals, layout.group.size)
        members = np.concatenate([by_visual[number] for number in order])
        sizes = np.concatenate([_features_of_pieces(visuals[number]) for number in order])
        positions = [placed[number][1] + visuals[number].token_positions for number in order]
        located, firsts = (
            _features_by_row(np.concatenate(positions), layout),
            running_sum(sizes)[:-1],
        )
        wanted = [features[features >= 0] for features in located]
        self.exchange = RowExchange(
            [Runs(firsts[members == m], sizes[members == m]) for m in range(group.size)],
            [Runs(features, np.ones_like(features)) for features in wanted],
            *(group, layout.device, layout.waits),
        )
        self.rows = upload(np.flatnonzero(located[group.index] >= 0), layout.device)
        self.features = int(sizes[members == group.index].sum())
        self._decode(pieces_of_member(visuals, group), map_decoding, layout.device)

    def note(self, round_number: int) -> dict[str, Any]:
        """What the other ranks are told, for `StepVisuals`."""
        return {
            "round": round_number,
            "kinds": self.kinds,
            "passes": [IMAGES] * bool(self.inputs) + [FRAMES] * bool(self.frames),
            "placeholders": [(*key, source) for key, source in self.placeholders.items()],
            "patches": sum(self._own_patches),
            "squared_patches": sum(size * size for size in self._own_patches),
        }

    def _decode(
        self, own: Sequence[tuple[Visual, list[int]]], map_decoding: Map, device: torch.device
    ) -> None:
        by_pass: dict[str, list[Inputs]] = defaultdict(list)
        self.placeholders: Placeholders = {}
        self.frame_features: list[int] = []
        self._own_patches = [visual.patches[piece] for visual, pieces in own for piece in pieces]
        loaded = map_decoding(lambda each: _load(*each), own)
        for (visual, pieces), inputs in zip(own, loaded, strict=True):
            by_pass[FRAMES if visual.is_by_frame else IMAGES].append(inputs)
            key = VisualSize.of(visual, inputs), len(visual.token_positions)
            self.placeholders.setdefault(key, visual.source)
            if visual.is_by_frame:
                self.frame_features += _features_of_pieces(visual)[pieces].tolist()
        self.inputs, self.frames = batched(by_pass[IMAGES]), batched(by_pass[FRAMES])
        if device.type == "cuda":
            for inputs in (self.inputs, self.frames):
                inputs.update({name: values.pin_memory() for name, values in inputs.items()})


def pieces_of_member(visuals: Sequence[Visual], group: CpGroup) -> list[tuple[Visual, list[int]]]:
    """Which of a pack's visuals this rank encodes, and which pieces of each."""
    by_visual = zip(visuals, _members_of_pieces(visuals, group.size), strict=True)
    own = ((each, np.flatnonzero(members == group.index).tolist()) for each, members in by_visual)
    return [(visual, pieces) for visual, pieces in own if pieces]


def _members_of_pieces(visuals: Sequence[Visual], cp_size: int) -> list[Ints]:
    """For each visual, the member that encodes each of its pieces.

    Each member has as many of them as the planner counts on, but consecutive ones. A video file
    can only be decoded onwards from a key frame, so scattered frames would cost as much as all.
    """
    members = assign_images([size for visual in visuals for size in visual.patches], cp_size)
    ends = np.cumsum([len(visual.patches) for visual in visuals], dtype=np.int64)
    by_visual = zip(visuals, np.split(members, ends), strict=False)
    return [np.sort(own) if len(set(each.patches)) == 1 else own for each, own in by_visual]


def _features_of_pieces(visual: Visual) -> Ints:
    """The last piece also fills a placeholder that closes a video."""
    each, closing = divmod(len(visual.token_positions), len(visual.patches))
    return np.array([each] * (len(visual.patches) - 1) + [each + closing], np.int64)


def _without_pixels(row: Row) -> Row:
    """A `load` may hold all of a collated row's pixels, which a prefetched step must not keep."""
    return row._replace(visuals=[replace(each, load=lambda _: {}) for each in row.visuals])


def _features_by_row(positions: Ints, layout: PackLayout) -> list[Ints]:
    """For each member and each of its rows: which of the pack's features it takes, or -1.

    `positions` has each feature's token in the whole, padded pack.
    """
    starts, sharding = running_sum(np.array(layout.padded_lengths)), layout.sharding
    features = np.full(starts[-1], -1)
    features[positions] = np.arange(len(positions))
    documents = np.repeat(sharding.documents, sharding.padded_lengths // sharding.cp_size)
    return [features[starts[documents] + sharding.positions(m)] for m in range(sharding.cp_size)]


def _load(visual: Visual, pieces: list[int]) -> Inputs:
    try:
        loaded = visual.load(pieces)
    except Exception as error:  # decoders and file systems raise all kinds
        raise InputError(f"{visual.source} cannot be read: {error}") from error
    inputs = {name: as_host_tensor(values) for name, values in loaded.items() if name != GRID}
    if PIXELS not in inputs or not set(inputs) <= {PIXELS, *SIZES}:
        raise InputError(
            f"{visual.source} has {', '.join(inputs)}; a pack carries {PIXELS}, and besides them "
            f"only {', '.join((GRID, *SIZES))}"
        )
    if (counts := inputs.get(IMAGES_IN_SAMPLE)) is not None:
        # A processor gives an entry for each sample. Here each image gets its sample's.
        inputs[IMAGES_IN_SAMPLE] = counts.repeat_interleave(counts)[: len(inputs[PIXELS])]
    if visual.is_by_frame and len(inputs[PIXELS]) != len(pieces):
        raise InputError(
            f"{visual.source} gives {len(inputs[PIXELS])} frames for {len(pieces)} pieces; give "
            "one for each"
        )
    if visual.grid is not None:
        if len(inputs[PIXELS]) != (planned := len(pieces) * visual.patches[0]):
            raise InputError(
                f"{visual.source} has {len(inputs[PIXELS])} patches, and was measured as "
                f"{planned}; its file or the processor's settings have changed"
            )
        inputs[GRID] = torch.tensor([[len(pieces), *visual.grid[1:]]])
        found = np.ravel(loaded.get(GRID, inputs[GRID]))[1:].tolist()
        if found != list(visual.grid[1:]):  # as many patches, in another order
            raise InputError(
                f"{visual.source} is {found[0]} patches high, and was measured as "
                f"{visual.grid[1]}; its file has changed, or decoders disagree on its rotation"
            )
    return inputs


def batched(parts: Sequence[Mapping[str, Tensor]]) -> Inputs:
    """One batch of them all. As in a processor's own batch, smaller ones are padded with zeros."""
    for one, other in itertools.pairwise(parts):
        if set(one) != set(other):
            raise InputError(
                f"one image has {', '.join(one)} and another {', '.join(other)}; make all images "
                "with one processor"
            )
    return {name: _padded([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def _padded(tensors: list[Tensor]) -> Tensor:
    shapes = np.array([each.shape for each in tensors])
    if (shapes[:, 1:] == shapes[0, 1:]).all():
        return torch.cat(tensors)
    batch = tensors[0].new_zeros(shapes[:, 0].sum(), *shapes[:, 1:].max(0))
    for part, tensor in zip(batch.split(shapes[:, 0].tolist()), tensors, strict=True):
        part[tuple(map(slice, tensor.shape))] = tensor
    return batch
