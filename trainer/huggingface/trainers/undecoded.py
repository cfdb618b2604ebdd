"""Runs a collator on rows whose images have not been decoded."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from transformers.utils.import_utils import is_datasets_available

from scheduler_service.images.processing import VisionProcessor

from .held_processors import processors_in
from .lazy_images import (
    FileIndex,
    ImageSource,
    LazyImage,
    PendingImage,
    header_of,
    key_of,
    with_edits,
)
from .lazy_processor import LazyBatch, LazyProcessor, SharedProcessor, can_be_lazy


class UndecodedDataset:
    """A dataset or a stream of `datasets`, with its Image features turned off.

    Attributes:
        stored: Its rows hold the bytes or the path of each such image. Any other dataset, or one
            with a format such as "torch", is left as it is.
    """

    def __init__(self, dataset: Any, *, defers_transform: bool) -> None:
        """With `defers_transform`, a dataset's transform runs in `restored`, on lazy images."""
        self.stored, self._features = dataset, {}
        self._transformed = None  # the user's dataset, whose transform a callback may replace
        self._tokens = getattr(dataset, "_token_per_repo_id", None)  # for a private stream's files
        if not _decodes_last(dataset, defers_transform):
            return
        features = dataset.features.copy()
        self._features = {n: f for n, f in dataset.features.items() if any(_image_features(f))}
        for feature in _image_features(features):
            feature.decode = False
        if self._features and hasattr(dataset, "__len__"):
            self.stored = copy.deepcopy(dataset)  # which shares the table; `cast` would rewrite it
            self.stored.info.features, form = features, dataset.format
            self._transformed = dataset
            self.stored.set_format(None, form["columns"], form["output_all_columns"])
        elif self._features:
            self.stored = dataset.cast(features)

    @property
    def has_image_features(self) -> bool:
        return bool(self._features)

    def restored(self, example: Any, make_lazy: Callable[[Any, Any], Any] | None = None) -> Any:
        """A row of `stored` as the dataset gives it, but for images that `make_lazy` returns."""

        def restore(feature: Any, value: Any) -> Any:
            if value is None or not any(_image_features(feature)):
                return value
            if isinstance(feature, dict):
                return {name: restore(feature.get(name), each) for name, each in value.items()}
            if hasattr(feature, "feature"):
                return [restore(feature.feature, each) for each in value]
            lazy = make_lazy(feature, value) if make_lazy else None
            return feature.decode_example(value, self._tokens) if lazy is None else lazy

        example = restore(self._features, example)
        options = {} if self._transformed is None else self._transformed.format["format_kwargs"]
        if (transform := options.get("transform")) is None:
            return example
        batch = transform({name: [value] for name, value in example.items()})
        return {name: values[0] for name, values in batch.items()}


def _decodes_last(dataset: Any, but_for_transform: bool) -> bool:
    """Whether decoding by its features is the last thing that it does to a row."""
    if not is_datasets_available():
        return False
    import datasets

    if type(dataset) is datasets.IterableDataset:
        # After a `map`, its images may be decoded already. `cast` would then encode them again,
        # which loses detail. It would also lose a state that has been loaded.
        is_decoded = dataset.features in (None, dataset._ex_iterable.features)
        return not (is_decoded or dataset._formatting or dataset._starting_state_dict)
    if type(dataset) is not datasets.Dataset:
        return False
    form = dataset.format
    has_transform = form["type"] == "custom" and not form["output_all_columns"]
    return form["type"] is None or (has_transform and but_for_transform)


def _image_features(feature: Any) -> Iterator[Any]:
    """Those in it that decode."""
    if isinstance(feature, dict):
        for each in feature.values():
            yield from _image_features(each)
    elif hasattr(feature, "feature"):
        yield from _image_features(feature.feature)
    elif getattr(feature, "_type", None) == "Image" and feature.decode:
        yield feature


@dataclass(frozen=True)
class DeferredLoad:
    """A visual's `load`, for an image that the rank which encodes it has yet to decode."""

    processor: VisionProcessor
    source: ImageSource
    edits: Sequence[Sequence[Any]]

    def __call__(self, _pieces: Sequence[int]) -> Mapping[str, Any]:
        return self.processor.image_inputs(with_edits(self.source.open(), self.edits))


class UndecodedImages:
    """One dataset and its collator. Threads may share it.

    Attributes:
        processor: The collator's. None unless it holds exactly one, which can take lazy images.
    """

    def __init__(self, dataset: UndecodedDataset, collator: Any) -> None:
        self.dataset, self.files, self._collator = dataset, FileIndex(), collator
        found = processors_in(collator)
        is_usable = len(found) == 1 and can_be_lazy(found[0])
        self.processor = SharedProcessor(found[0]) if is_usable else None

    def collate(self, example: Any, *, is_measuring: bool) -> tuple[LazyBatch, Sequence[int]]:
        """Returns the batch, and two hashes: of which files it has used, and of their contents."""
        assert self.processor is not None
        keys, digests = list[int](), list[int]()

        def lazy(source: ImageSource) -> LazyImage | None:
            if source.content is not None:
                header = header_of(source.content)
                digest = xxhash.xxh3_64_intdigest(source.content) if is_measuring else 0
            else:
                header = self.files.header(source.path or "", remember=is_measuring)
                digest = source.digest = header.digest if header else 0
            if header is None:
                return None
            keys.append(0 if source.has_feature else key_of(source.path or ""))
            digests.append(digest)
            return LazyImage(PendingImage.of(source, header))

        def of_feature(feature: Any, stored: Any) -> LazyImage | None:
            if not isinstance(stored, dict):
                return None
            return lazy(ImageSource(stored["path"], stored["bytes"], None, True, feature.mode))

        def of_path(path: str) -> Any:
            return path if (image := lazy(ImageSource(path))) is None else image

        own = LazyProcessor(self.processor, of_path, is_measuring=is_measuring)
        example = self.dataset.restored(_with_own_containers(example), of_feature)
        batch = own.run(lambda: self._collator([example]))
        hashes = (
            xxhash.xxh32_intdigest(np.array(each, np.uint64).data) for each in (keys, digests)
        )
        return batch, list(hashes)

    def load_of(self, source: ImageSource, edits: Sequence[Sequence[Any]]) -> DeferredLoad:
        assert self.processor is not None and self.processor.by_image is not None
        return DeferredLoad(self.processor.by_image, source, edits)

    def sendable(self, load: Any) -> dict[str, Any] | None:
        """What another rank needs to decode the image of a `DeferredLoad`. None for any other."""
        if isinstance(load, DeferredLoad):
            return {"source": vars(load.source), "edits": load.edits}
        return None

    def received(self, sent: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.load_of(ImageSource(**sent["source"]), sent["edits"])([0])


def _with_own_containers(value: Any) -> Any:
    """Collators edit a row's lists and dicts in place, and this row may be collated again."""
    if type(value) is dict:
        return {name: _with_own_containers(each) for name, each in value.items()}
    return list(map(_with_own_containers, value)) if type(value) is list else value
