"""The rows of a dataset for a vision-language model, with the images and videos in them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch.utils.data import IterableDataset

from scheduler_service import architectures
from scheduler_service.data import Row
from scheduler_service.data.visuals import Visual, placeholders
from scheduler_service.errors import InputError

from ... import host_exchange as exchange
from ...agreement import Agreement
from ...loader.fields import as_host_tensor
from ...loader.visuals import GRID, PIXELS, Inputs, batched
from ...patching import replaced
from ..vision import description_of
from .lazy_images import ChangedFile
from .lazy_processor import LazyBatch
from .pixels import PIXEL_FIELDS, TYPES, VIDEO_PIXELS, visuals_in
from .placeholders import RowsForTower
from .rows import Lengths, Rows, is_arrow, samples_of_batch
from .undecoded import UndecodedDataset, UndecodedImages

_TRL_COLLATOR = "DataCollatorForVisionLanguageModeling"

_log = logging.getLogger(__name__)


class ImageRows(RowsForTower):
    """Rows for which the collator may return pixels. Each row that has any is one sample.

    The collator is given lazy images where that is possible. The first row that takes each kind of
    shortcut is also collated on decoded images, and the shortcuts end if the two differ.

    Attributes:
        has_images: Whether images have been found, or are to be expected.
    """

    def __init__(self, rows: Rows, config: Any) -> None:
        super().__init__(rows, config)
        self._config = config
        self._obstacles = list(architectures.image_obstacles(config.to_dict()))
        # The columns for a `TokenLoss` are taken before `restored`, and a transform may make them.
        dataset = UndecodedDataset(self.dataset, defers_transform=not self._fields.names)
        self._undecoded = undecoded = UndecodedImages(dataset, self._collator)
        self._is_measuring, self._checked = False, set[str]()
        self._trusts_tokens = self._trusts_pixels = undecoded.processor is not None
        self._file_hashes = np.zeros((0, 2), np.uint32)  # as `Lengths.files`
        self._lock: AbstractContextManager[Any] = nullcontext()
        collator = getattr(self._collator, "data_collator", self._collator)
        self._has_trls_collator = type(collator).__name__ == _TRL_COLLATOR
        self.has_images = True
        if isinstance(self.dataset, IterableDataset):
            self.dataset = undecoded.dataset.stored
            self.has_images = not self._obstacles and (
                self._has_trls_collator
                or (undecoded.dataset.has_image_features and undecoded.processor is not None)
            )

    def take_turns(self, lock: AbstractContextManager[Any]) -> None:
        """Holds this lock in each call of a user's own collator.

        That may keep a row's data in its attributes, or change its processor for a row. In the
        original it can, since each worker is a process.
        """
        if not self._has_trls_collator:
            self._lock = lock

    def measure(self, agreement: Agreement) -> Lengths:
        self._file_hashes = np.zeros((len(self.dataset) * self._trusts_tokens, 2), np.uint32)
        with replaced(self, "_is_measuring", True):
            lengths = super().measure(agreement)
        self.has_images = lengths.images is not None
        if not self.has_images or self._undecoded.processor is None:
            return lengths
        notes = agreement.gather([self._trusts_tokens, self._trusts_pixels, sorted(self._checked)])
        tokens, pixels, checked = zip(*notes, strict=True)
        self._trusts_tokens, self._trusts_pixels = all(tokens), all(pixels)
        self._checked = set().union(*checked)
        if not self._trusts_tokens:  # the lengths that other ranks have found are in doubt too
            return super().measure(agreement) if any(tokens) else lengths
        self._undecoded.files.share(agreement)
        exchange.merge(agreement, torch.from_numpy(self._file_hashes.view(np.int32)))
        return replace(lengths, files=self._file_hashes)

    def sendable(self, visual: Visual, pieces: Sequence[int]) -> dict[str, Any]:
        """What another rank needs to encode these pieces, which it gives to `received`."""
        return self._undecoded.sendable(visual.load) or {"inputs": dict(visual.load(pieces))}

    def received(self, sent: Mapping[str, Any]) -> Mapping[str, Any]:
        return sent.get("inputs") or self._undecoded.received(sent)

    def _example(self, row: int) -> Any:
        try:
            with _explaining():
                return self._undecoded.dataset.stored[row]
        except InputError as error:
            raise InputError(f"row {row} of {self.name} {error}") from error.__cause__

    def _collated(self, row: int, example: Any) -> dict[int, Row]:
        is_trusted = self._trusts_tokens if self._is_measuring else self._trusts_pixels
        if not (is_trusted and self.has_images):
            return self._decoded(row, example)
        try:
            with self._lock:
                batch, hashes = self._undecoded.collate(example, is_measuring=self._is_measuring)
        except ChangedFile as error:
            raise InputError(f"cannot be read: {error}") from None
        except Exception as error:
            samples = self._decoded(row, example)  # which raises, if the row itself is at fault
            self._distrust_tokens(row, f"fails ({type(error).__name__}: {error})")
            return samples
        samples = self._samples(row, batch)
        if self._is_measuring:
            self._file_hashes[row] = hashes
        if not batch.shortcuts or batch.shortcuts in self._checked:
            return samples
        return self._checked_against_decoded(row, example, batch, samples[0])

    def _decoded(self, row: int, example: Any) -> dict[int, Row]:
        with _explaining():
            restored = self._undecoded.dataset.restored(example)
            with self._lock if self.has_images else nullcontext():
                batch = dict(self._collator([restored]))
        return self._samples(row, LazyBatch(batch))

    def _checked_against_decoded(
        self, row: int, example: Any, batch: LazyBatch, lazy: Row
    ) -> dict[int, Row]:
        samples = self._decoded(row, example)
        if _without_pixels(lazy) != _without_pixels(samples[0]):
            self._distrust_tokens(row, "gives other tokens or labels")
            return samples
        if batch.deferred and not _have_equal_images(lazy, samples[0]):
            self._trusts_pixels = False  # as when it augments some rows at random
        self._checked.add(batch.shortcuts)
        return {0: lazy} if self._is_measuring or self._trusts_pixels else samples

    def _distrust_tokens(self, row: int, outcome: str) -> None:
        self._trusts_tokens = self._trusts_pixels = False
        _log.warning(
            "data_collator %s on row %d of %s unless its images are decoded first, so all will be",
            *(outcome, row, self.name),
        )

    def _samples(self, row: int, collated: LazyBatch) -> dict[int, Row]:
        batch, deferred = dict(collated.fields), collated.deferred
        pixels = {n: batch.pop(n) for n in PIXEL_FIELDS if batch.get(n) is not None}
        if not (deferred or PIXELS in pixels or VIDEO_PIXELS in pixels):
            return samples_of_batch(batch, self._vocab_size)
        if self._obstacles:
            raise InputError(f"has pixels, but we {architectures.Unsupported(*self._obstacles)}")
        if batch.get("position_ids") is not None:
            raise InputError(
                "has position_ids beside its pixels; drop them, as the model makes them"
            )
        sample, where = samples_of_batch(batch, self._vocab_size)[0], f"row {row} of {self.name}"
        visuals = visuals_in(pixels, sample.tokens, self._config, where)
        if deferred:
            counts = [extent.tokens for _, extent in deferred]
            positions = placeholders(sample.tokens, self._config.image_token_id, counts)
            for number, (image, extent) in enumerate(deferred):
                load = self._undecoded.load_of(image.source, image.edits)
                source = f"image {number + 1} in {where}"
                visuals.append(Visual(positions[number], extent.patches, load, source, extent.grid))
        sample = sample._replace(visuals=sorted(visuals, key=lambda v: v.token_positions[0]))
        self._check_types(sample, pixels.get(TYPES), batch.get("attention_mask"))
        return {0: sample}

    def _check_types(self, sample: Row, types: Any, mask: Any) -> None:
        """The model would take its three-part positions from these, where we use the tokens."""
        rope = getattr(self._config.get_text_config(), "rope_parameters", None) or {}
        if "mrope_section" not in rope:
            return
        given = None if types is None else np.ravel(types)
        if given is not None and mask is not None and given.size == np.size(np.asarray(mask)):
            given = given[np.ravel(mask) != 0]
        if given is None or not np.array_equal(given, description_of(sample)[TYPES][0]):
            raise InputError(
                f"has no {TYPES} that mark its placeholders, so the model would give them wrong "
                "positions; have data_collator return those of the processor"
            )

    def _stored_lengths(self, rows: range) -> Lengths | None:
        columns = set(self.dataset.format["columns"]) if is_arrow(self.dataset) else set()
        is_text = "input_ids" in columns and columns.isdisjoint({PIXELS, VIDEO_PIXELS})
        if not is_text or (lengths := super()._stored_lengths(rows)) is None:
            return None
        tokens = self.dataset.with_format("arrow")[rows.start : rows.stop]["input_ids"]
        bare = self._bare.token_positions(np.asarray(pc.list_flatten(tokens)))
        ends = np.cumsum(np.asarray(pc.list_value_length(tokens)))
        for index in np.unique(ends.searchsorted(bare, "right")).tolist():
            self.read(rows[index])  # so that it is refused now, and not in its step
        return lengths


def _without_pixels(sample: Row) -> list[Any]:
    """Its tokens, its targets, and all that decides their positions."""
    described = description_of(sample).values()
    return [np.asarray(values).tolist() for values in (*sample, *described)]


def _have_equal_images(lazy: Row, decoded: Row) -> bool:
    def inputs(sample: Row) -> Inputs:
        loaded = (visual.load([0]) for visual in sample.visuals if not visual.is_video)
        return batched([{n: as_host_tensor(v) for n, v in i.items() if n != GRID} for i in loaded])

    try:
        ours, theirs = inputs(lazy), inputs(decoded)
    except InputError:  # as for a temporary file, which the collator has removed again
        return False
    return set(ours) == set(theirs) and all(torch.equal(ours[n], theirs[n]) for n in ours)


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders, processors and collators raise all kinds
        raise InputError(f"cannot be read: {type(error).__name__}: {error}") from error
