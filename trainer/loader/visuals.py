"""A pack's images and videos: who encodes which, and where each row of features goes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from scheduler_service.data import Row, Visual
from scheduler_service.errors import InputError
from scheduler_service.planning.images import assign_images

from ..attention import PackLayout
from ..attention.exchange import RowExchange
from ..attention.sharding import Ints, Runs, running_sum
from ..device import upload
from ..groups import CpGroup
from .fields import as_host_tensor

PIXELS, GRID = "pixel_values", "image_grid_thw"
# With these, they are all that a vision tower is given. Each has its images along dimension 0.
SIZES = ("image_sizes", "batch_num_images")

Inputs = dict[str, Tensor]
Map = Callable[[Callable[[Any], Inputs], Iterable[Any]], Iterable[Inputs]]


@dataclass(frozen=True)
class StepVisuals:
    """What a microbatch must know of the images on all ranks.

    Attributes:
        kinds: Which of "image" and "video" the step has, so that a model can refuse on all ranks.
        needs_tower: Other ranks will wait for this one in the collectives that gather the tower's
            weights or reduce its gradients. So it must run the tower, even if it has no pixels.
    """

    kinds: tuple[str, ...] = ()
    needs_tower: bool = False

    @classmethod
    def of(cls, held: Sequence[Sequence[Any]], sync: str, number: int, is_last: bool) -> Self:
        """`held` has a (round, kind) for each kind of visual in each of the step's packs."""
        in_round = any(each == number for each, _ in held)
        needs_tower = is_last and bool(held) if sync == "free" else in_round
        return cls(tuple(sorted({kind for _, kind in held})), needs_tower)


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
        inputs: The tower's inputs for this member's pieces, in host memory. Empty if it has none.
        features: How many rows of features those must give.
        sources: What to call them in an error.
        exchange: Takes those rows to the members that hold their placeholders.
        rows: The local row of each row of features that arrives, in ascending order.
    """

    def __init__(self, rows: Sequence[Row], layout: PackLayout, map_decoding: Map = map) -> None:
        self.samples = {n: _without_pixels(row) for n, row in enumerate(rows) if row.visuals}
        visuals = [visual for row in rows for visual in row.visuals]
        self.kinds = sorted({visual.kind for visual in visuals})
        self.patches = [size for visual in visuals for size in visual.patches]
        pieces = np.array([len(visual.patches) for visual in visuals])
        sizes = np.repeat([len(visual.token_positions) for visual in visuals] // pieces, pieces)

        group, located = layout.group, _features_by_row(rows, layout)
        wanted = [features[features >= 0] for features in located]
        members, starts = assign_images(self.patches, group.size), running_sum(sizes)[:-1]
        self.exchange = RowExchange(
            [Runs(starts[members == m], sizes[members == m]) for m in range(group.size)],
            [Runs(features, np.ones_like(features)) for features in wanted],
            *(group, layout.device, layout.waits),
        )
        self.rows = upload(np.flatnonzero(located[group.index] >= 0), layout.device)

        is_own = members == group.index
        own = pieces_of_member(visuals, group)
        self.features, self.sources = int(sizes[is_own].sum()), [each.source for each, _ in own]
        self.inputs = batched(list(map_decoding(lambda each: _load(*each), own)))
        if layout.device.type == "cuda":
            self.inputs = {name: values.pin_memory() for name, values in self.inputs.items()}


def pieces_of_member(visuals: Sequence[Visual], group: CpGroup) -> list[tuple[Visual, list[int]]]:
    """Which of a pack's visuals this rank encodes, and which pieces of each."""
    patches = [size for visual in visuals for size in visual.patches]
    is_own = assign_images(patches, group.size) == group.index
    masks = np.split(is_own, np.cumsum([len(visual.patches) for visual in visuals], dtype=int))
    by_visual = zip(visuals, masks, strict=False)
    return [(visual, np.flatnonzero(mask).tolist()) for visual, mask in by_visual if mask.any()]


def _without_pixels(row: Row) -> Row:
    """A `load` may hold all of a collated row's pixels, which a prefetched step must not keep."""
    return row._replace(visuals=[replace(each, load=lambda _: {}) for each in row.visuals])


def _features_by_row(rows: Sequence[Row], layout: PackLayout) -> list[Ints]:
    """For each member and each of its rows: which of the pack's features it takes, or -1."""
    starts, sharding = running_sum(np.array(layout.padded_lengths)), layout.sharding
    positions = np.concatenate(
        [
            start + each.token_positions
            for start, row in zip(starts, rows, strict=False)
            for each in row.visuals
        ]
    )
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
