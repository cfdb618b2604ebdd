"""A dataset's rows as the user's collator makes them, without their padding."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from numpy.typing import NDArray
from transformers.utils.import_utils import is_datasets_available

from scheduler_service.data import Row, Samples
from scheduler_service.data.visuals import patches_of
from scheduler_service.errors import InputError
from scheduler_service.planning.images import Images

from ... import host_exchange as exchange
from ...agreement import Agreement
from ...attention.sharding import Runs
from ...loader.packing import IGNORED
from .columns import FieldColumns, FieldTypes

_FIELDS = ("input_ids", "labels", "attention_mask", "position_ids")
# They repeat what position_ids says.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_ROWS_AT_A_TIME = 1000


@dataclass(frozen=True)
class Lengths:
    """The length of every sample in a dataset. A row that TRL has packed holds several.

    Attributes:
        contents: The sum of the rows' hashes, so that it is the same however ranks share them.
        images: The pieces of each sample's images and videos, if any sample has one.
        files: `[rows, 2]` hashes of the image files that were measured without decoding: of which
            files a row has used, and of their contents.
    """

    tokens: NDArray[np.int64]
    samples_per_row: NDArray[np.int64]
    contents: int = 0
    images: Images | None = None
    files: NDArray[np.uint32] | None = None

    @classmethod
    def of_rows(cls, rows: Iterable[tuple[int, Mapping[int, Row]]]) -> Lengths:
        """From each row's number and its samples."""
        lengths, patches, contents = [], [], 0
        for row, by_start in rows:
            samples = by_start.values()
            lengths.append([len(sample.tokens) for sample in samples])
            patches += [patches_of(sample.visuals) for sample in samples]
            tokens = np.concatenate([sample.tokens for sample in samples])
            is_target = np.concatenate([np.asarray(sample.loss_mask) for sample in samples])
            contents += _hash(row, tokens, is_target, lengths[-1])
        counts, images = np.array([len(each) for each in lengths]), Images.of(patches, len(patches))
        return cls(np.concatenate(lengths), counts, contents, images)

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.samples_per_row)

    @cached_property
    def digest(self) -> str:
        return exchange.digest(torch.from_numpy(np.append(self.tokens, self.samples_per_row)))

    def of(self, row: int) -> list[int]:
        end = self._ends[row]
        lengths: list[int] = self.tokens[end - self.samples_per_row[row] : end].tolist()
        return lengths

    def samples_of(self, rows: NDArray[np.int64]) -> Samples:
        each = [self.of(row) for row in rows.tolist()]
        lengths = np.concatenate(each)
        starts = np.concatenate([np.cumsum(own) - own for own in each])
        return Samples(
            np.zeros_like(lengths), rows.repeat(self.samples_per_row[rows]), starts, lengths
        )

    def images_of(self, rows: NDArray[np.int64]) -> Images | None:
        """Those of `samples_of(rows)`."""
        if self.images is None:
            return None
        counts = self.samples_per_row[rows]
        return self.images.take(Runs(self._ends[rows] - counts, counts).indices())

    @cached_property
    def patches_per_row(self) -> NDArray[np.int64]:
        assert self.images is not None
        rows = len(self.samples_per_row)
        load = self.images.load(np.arange(rows).repeat(self.samples_per_row), rows)
        return load.patches.astype(np.int64)

    def row_of(self, sample: int) -> int:
        return int(np.searchsorted(self._ends, sample, side="right"))

    def longest(self) -> tuple[int, int]:
        """The longest sample's length, and its row."""
        sample = int(self.tokens.argmax())
        return int(self.tokens[sample]), self.row_of(sample)


def without_padding(collator: Any) -> Any:
    """A twin without `pad_to_multiple_of`. It shares all other attributes, which callbacks set."""
    if not getattr(collator, "pad_to_multiple_of", None):
        return collator
    twin, kind = copy.copy(collator), type(collator)
    if not hasattr(collator, "__dict__"):  # it has slots, which cannot be shared
        twin.pad_to_multiple_of = None
        return twin
    hiding = {"pad_to_multiple_of": property(lambda _: None), "__module__": kind.__module__}
    twin.__dict__ = vars(collator)
    twin.__class__ = type(kind.__name__, (kind,), hiding)
    return twin


def is_arrow(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)


class Rows:
    """Reads a dataset through its collator, one row at a time, so that nothing is padded."""

    def __init__(
        self,
        name: str,
        dataset: Any,
        collator: Callable[[list[Any]], Any],
        vocab_size: int,
        fields: FieldColumns,
    ) -> None:
        self.name, self.dataset = name, dataset
        self._collator, self._vocab_size, self._fields = collator, vocab_size, fields
        self._field_types = FieldTypes()  # final once all rows have been measured

    def samples_in(self, row: int, example: Any) -> dict[int, Row]:
        """The samples of what the dataset holds for a row, by where each starts in it."""
        try:
            samples = self._collated(row, self._fields.removed_from(example))
            return self._fields.added_to(samples, example)
        except InputError as error:
            raise InputError(f"row {row} of {self.name} {error}") from None

    def read(self, row: int, planned: list[int] | None = None) -> dict[int, Row]:
        """The row's samples, by where each starts in it."""
        samples = self._field_types.promoted(self.samples_in(row, self._example(row)))
        lengths = [len(each.tokens) for each in samples.values()]
        if planned is not None and lengths != planned:
            raise InputError(
                f"row {row} of {self.name} has lengths {lengths}, and was measured as {planned}; "
                "the dataset and data_collator must give the same tokens at every reading"
            )
        return samples

    def measure(self, agreement: Agreement) -> Lengths:
        """Collective. Each rank measures and hashes its share of the rows."""
        if isinstance(self.dataset, torch.utils.data.IterableDataset):
            raise InputError(
                f"{self.name} is a stream, and this trainer must be able to read any row; load it "
                "without streaming=True, or write it to disk with Dataset.from_generator"
            )
        if not len(self.dataset):
            raise InputError(f"{self.name} has no rows; give at least one")
        count, rank, ranks = len(self.dataset), agreement.rank, agreement.size
        agreement.require_same({f"len({self.name})": count}, fix="give every rank the same data")
        first, last = count * rank // ranks, count * (rank + 1) // ranks
        with agreement.together():
            self._check_repeatable(first)
            parts = [
                self._measure(range(start, min(start + _ROWS_AT_A_TIME, last)))
                for start in range(first, last, _ROWS_AT_A_TIME)
            ]
        self._field_types.agree(agreement)

        def joined(arrays: Iterable[NDArray[np.int64]]) -> NDArray[np.int64]:
            own = torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *arrays]))
            return exchange.concatenate(
                agreement, own, agreement.gather(len(own)), ["int64"]
            ).numpy()

        tokens = joined(part.tokens for part in parts)
        samples_per_row = joined(part.samples_per_row for part in parts)
        contents = sum(agreement.gather(sum(part.contents for part in parts))) % 2**64
        if not any(agreement.gather(any(part.images for part in parts))):
            return Lengths(tokens, samples_per_row, contents)
        counts = joined(part.images.counts if part.images else 0 * part.tokens for part in parts)
        patches = joined(part.images.patches for part in parts if part.images)
        return Lengths(tokens, samples_per_row, contents, Images(counts, patches))

    def _example(self, row: int) -> Any:
        return self.dataset[row]

    def _collated(self, row: int, example: Any) -> dict[int, Row]:
        return samples_of_batch(self._collator([example]), self._vocab_size)

    def _check_repeatable(self, row: int) -> None:
        once, again = (
            [np.asarray(field).tobytes() for sample in self.read(row).values() for field in sample]
            for _ in range(2)
        )
        if once != again:
            raise InputError(
                f"row {row} of {self.name} changes from one reading to the next, so the ranks that "
                "share it would differ; move what is random from data_collator to dataset.map"
            )

    def _measure(self, rows: range) -> Lengths:
        # Rows with fields are all read, so that a bad one is found before training.
        if not self._fields.names and (stored := self._stored_lengths(rows)) is not None:
            return stored
        return Lengths.of_rows((row, self.read(row)) for row in rows)

    def _stored_lengths(self, rows: range) -> Lengths | None:
        """The rows' lengths from Arrow's offsets, or None if they must be collated.

        Offsets suffice with a collator of transformers or TRL, which changes no length.
        """
        dataset, kind = self.dataset, type(self._collator)
        home = getattr(self._collator, "__module__", kind.__module__).partition(".")[0]
        if not is_arrow(dataset) or home not in ("transformers", "trl"):
            return None
        columns = dataset.format["columns"]
        if dataset.format["type"] == "custom" or "position_ids" in columns:
            return None
        table = dataset.with_format("arrow")[rows.start : rows.stop]
        if "attention_mask" in columns and not _flat(table["attention_mask"]).all():
            return None
        if "seq_lengths" in columns:
            lengths = Lengths(_flat(table["seq_lengths"]), _sizes(table["seq_lengths"]))
        else:
            lengths = Lengths(_sizes(table["input_ids"]), np.ones(len(rows), np.int64))
        if not lengths.tokens.all():
            return None  # reading the rows will name the empty one
        # A `labels` column may hold a class for each row, which the collator replaces.
        has_labels = "labels" in columns and pa.types.is_nested(table["labels"].type)
        labels = table["labels" if has_labels else "input_ids"]
        contents = sum(
            _hash(row, np.asarray(ids.values), np.asarray(own.values) != IGNORED, lengths.of(index))
            for index, (row, ids, own) in enumerate(
                zip(rows, table["input_ids"], labels, strict=True)
            )
        )
        return replace(lengths, contents=contents)


def _hash(row: int, tokens: NDArray[Any], is_target: NDArray[np.bool_], lengths: list[int]) -> int:
    """Hashes a row's tokens and targets. A sample's first label is unused, and left out."""
    digest = xxhash.xxh3_64(tokens.astype(np.int64).data, seed=row)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)]):
        digest.update(np.ascontiguousarray(is_target[start + 1 : stop]).data)
    return digest.intdigest()


def _flat(lists: Any) -> NDArray[np.int64]:
    return np.asarray(pc.list_flatten(lists), np.int64)


def _sizes(lists: Any) -> NDArray[np.int64]:
    return np.asarray(pc.list_value_length(lists), np.int64)


def samples_of_batch(batch: Mapping[str, Any], vocab_size: int) -> dict[int, Row]:
    """Cuts a batch of one row wherever its positions start again."""
    fields = _fields(batch)
    tokens, labels = fields["input_ids"], fields["labels"]
    real = fields.get("attention_mask", np.ones_like(tokens)) != 0
    if not real.any():
        raise InputError("has no tokens; filter it out")
    held = np.flatnonzero(real)
    span = slice(held[0], held[-1] + 1)
    if not real[span].all():
        raise InputError("has a gap in its attention_mask; mask only the padding at either end")
    if (labels[~real] != IGNORED).any():
        raise InputError("has labels on its padding; set them to -100, or store it unpadded")
    tokens, labels = tokens[span], labels[span]
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise InputError(
            f"has token ids from {tokens.min()} to {tokens.max()}, and the model's vocabulary has "
            f"{vocab_size}; use its own tokenizer, or resize_token_embeddings"
        )
    is_target = labels != IGNORED
    if (labels != tokens)[is_target].any():
        raise InputError(
            "has labels that differ from its input_ids; each must be its own token, unshifted, or "
            "-100 (in DataCollatorForLanguageModeling, set mlm=False)"
        )
    positions = fields["position_ids"][span] if "position_ids" in fields else np.arange(len(tokens))
    if positions[0] or (positions[1:] * (np.diff(positions) != 1)).any():
        raise InputError("has position_ids that do not count up from 0 in each sample; drop them")
    cuts = itertools.pairwise([*np.flatnonzero(positions == 0), len(tokens)])
    return {int(start): Row(tokens[start:stop], is_target[start:stop]) for start, stop in cuts}


def _fields(batch: Mapping[str, Any]) -> dict[str, NDArray[np.int64]]:
    given = {name: value for name, value in batch.items() if value is not None}
    if pixels := [name for name in given if name.startswith("pixel_values")]:
        raise InputError(
            f"has {pixels[0]}, and images need a vision-language model and Pillow; load the model "
            "with AutoModelForImageTextToText, and install dyncp[images]"
        )
    if others := sorted(set(given) - {*_FIELDS, *_BOUNDARIES}):
        raise InputError(
            f"has {', '.join(others)}, which a pack cannot carry; have data_collator return only "
            f"{', '.join(_FIELDS)}"
        )
    for name in _FIELDS[:2]:
        if name not in given:
            raise InputError(
                f"has no {name}; add that column, or a data_collator that makes it, such as "
                "DataCollatorForLanguageModeling(tokenizer, mlm=False)"
            )
    fields = {name: np.asarray(given[name], np.int64) for name in _FIELDS if name in given}
    shape = (1, fields["input_ids"].shape[-1])
    for name, values in fields.items():
        if values.shape != shape:
            raise InputError(f"has {name} of shape {values.shape}; give one value a token, {shape}")
    return {name: values[0] for name, values in fields.items()}
