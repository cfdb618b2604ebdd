"""Answers a collator's calls of its processor with tokens made from the sizes of lazy images.

In place of pixels it returns tensors that compute themselves at their first use. If the collator
passes those on untouched, nothing has been decoded. The collator itself is neither copied nor
changed, so whatever state it keeps works as in plain training.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import BatchFeature, ProcessorMixin

from scheduler_service.errors import InputError
from scheduler_service.images.processing import Extent, VisionProcessor

from ...loader.visuals import PIXELS
from .lazy_images import LazyImage, PendingImage
from .pixels import VIDEO_PIXELS

# A video's path is left alone, and only those of its frames are looked into.
_FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
# These steps change no shape, and a tensor without values cannot go through them.
_SHAPES_ONLY = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}

_PIXEL_PARTS = ("image_processor", "video_processor")

Processed = tuple[Mapping[str, Any], list[str]]  # tensors, and the text for each placeholder

_serving: ContextVar[LazyProcessor | None] = ContextVar("dyncp_lazy_processor", default=None)


def can_be_lazy(processor: Any) -> bool:
    """Whether only the methods that `LazyProcessor` replaces look at its images."""
    kind, names = type(processor), ("__call__", "prepare_inputs_layout")
    return all(getattr(kind, name) is getattr(ProcessorMixin, name) for name in names)


@functools.cache
def _divert_calls() -> None:
    """Wraps all processors' `__call__`. It differs only in a thread that is in `LazyProcessor.run`.

    An attribute on the user's processor would be seen by other threads, and saved with it.
    """
    own_call = ProcessorMixin.__call__

    @functools.wraps(own_call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        lazy = _serving.get()
        return own_call(lazy.stand_in_for(self) if lazy else self, *args, **kwargs)

    ProcessorMixin.__call__ = call  # type: ignore[method-assign]


def _settings_of(processor: Any) -> str:
    """All that can decide an image's pixels or its placeholders."""
    own = {n: v for n, v in vars(processor).items() if n not in ("tokenizer", "chat_template")}
    return repr(own | {name: vars(own[name]) for name in _PIXEL_PARTS if own.get(name)})


class SharedProcessor:
    """The user's processor as it was at the start. Threads may share it.

    Attributes:
        processor: A copy, for the work that is put off. By then, a collator or a callback may have
            given the user's own processor other settings.
    """

    def __init__(self, users: Any) -> None:
        self._users, self._settings = users, _settings_of(users)
        self.processor = copy.copy(users)
        for name in vars(users).keys() & _PIXEL_PARTS:
            setattr(self.processor, name, copy.deepcopy(getattr(users, name)))
        _divert_calls()

    def can_replace(self, called: Any) -> bool:
        return called is self._users and _settings_of(called) == self._settings

    @functools.cached_property
    def by_image(self) -> VisionProcessor | None:
        """None if it cannot take one image at a time."""
        try:
            processor = VisionProcessor(self.processor)
            processor.check()
        except InputError:
            return None
        return processor

    @functools.cached_property
    def image_outputs(self) -> Sequence[str]:
        return list(self.processor.image_processor(Image.new("RGB", (64, 64))))

    @functools.cached_property
    def default_options(self) -> Mapping[str, Any]:
        """What its image processor is given in a call without options for images."""
        given = {"tokenizer_init_kwargs": self.processor.tokenizer.init_kwargs}
        return dict(self.processor._merge_kwargs(**given, return_tensors="pt")["images_kwargs"])


@dataclass
class _Call:
    """One call's images or videos, whose real processing has been put off.

    Attributes:
        deferred: Each image, if the rank that encodes it can process it alone.
        blanks: Otherwise, tensors of the right shapes, which serve only for measuring.
    """

    process: Callable[[], Processed]
    deferred: Sequence[tuple[PendingImage, Extent]] = ()
    blanks: Mapping[str, Any] = field(default_factory=dict)
    outputs: dict[str, _LazyTensor] = field(default_factory=dict)
    real: Mapping[str, Any] | None = None

    def lazy(self, names: Sequence[str]) -> dict[str, Any]:
        for name in names:
            self.outputs[name] = torch.empty(0, device="meta").as_subclass(_LazyTensor)
            self.outputs[name].compute = functools.partial(self._computed, name)
        return {**self.blanks, **self.outputs}

    def is_untouched_in(self, batch: Mapping[str, Any]) -> bool:
        return self.real is None and all(batch.get(n) is own for n, own in self.outputs.items())

    def _computed(self, name: str) -> Any:
        if self.real is None:
            self.real = BatchFeature(dict(self.process()[0]), "pt")
        return self.real[name]


class _LazyTensor(Tensor):
    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _computed((args, kwargs or {}))
        return func(*args, **kwargs)


def _computed(values: Any) -> Any:
    return tree_map_only(_LazyTensor, lambda lazy: lazy.compute(), values)


@dataclass
class LazyBatch:
    """What a collator has returned.

    Attributes:
        fields: They lack the tensors of the `deferred` images.
        blank: The fields that have the right shapes, and no real pixels.
    """

    fields: dict[str, Any]
    deferred: Sequence[tuple[PendingImage, Extent]] = ()
    blank: Sequence[str] = ()

    @property
    def shortcuts(self) -> str:
        """Names what was put off, and how. It is empty if the processor did all of its work."""
        edits = {method for image, _ in self.deferred for method, _ in image.edits}
        count = ["one image", "several images"][: len(self.deferred)]
        return " ".join([*count, *sorted(edits), *self.blank])


class LazyProcessor:
    """Serves one call of a collator.

    Args:
        open_path: Makes a lazy image of a path, or returns the path if it cannot.
        is_measuring: Only shapes are needed, so blank images may stand for the real ones.
    """

    def __init__(
        self, shared: SharedProcessor, open_path: Callable[[str], Any], *, is_measuring: bool
    ) -> None:
        self._shared, self._open_path, self._is_measuring = shared, open_path, is_measuring
        self._real, self._calls = shared.processor, list[_Call]()
        self._frames: Any = None  # of the videos in the present call, if blanks have replaced them

    def run(self, collate: Callable[[], Mapping[str, Any]]) -> LazyBatch:
        before = _serving.set(self)
        try:
            collated = collate()
        finally:
            _serving.reset(before)
        return self._finish(collated)

    def stand_in_for(self, called: Any) -> Any:
        """What takes one call of a processor. That itself does, if its settings have changed."""
        if not self._shared.can_replace(called):
            return called
        stand_in = copy.copy(called)
        stand_in.prepare_inputs_layout = self._prepare_inputs_layout
        stand_in._process_images = self._process_images
        stand_in._process_videos = self._process_videos
        return stand_in

    def _finish(self, collated: Mapping[str, Any]) -> LazyBatch:
        batch = LazyBatch(dict(collated))
        for call in self._calls:
            if call.is_untouched_in(batch.fields):
                for name in call.outputs:
                    del batch.fields[name]
                    if name in call.blanks:
                        batch.fields[name], batch.blank = call.blanks[name], [*batch.blank, name]
                batch.deferred = call.deferred or batch.deferred
        batch.fields = _computed(batch.fields)
        for name, values in batch.fields.items():
            # `torch.tensor` copies a lazy tensor without asking it to compute itself.
            if name not in batch.blank and getattr(values, "is_meta", False):
                raise ValueError(f"it copies {name}")
        # Reference cycles would keep these pixels until the next garbage collection.
        for call in self._calls:
            call.outputs, call.blanks = {}, {}
        self._calls, self._frames = [], None
        return batch

    def _prepare_inputs_layout(self, images: Any = None, videos: Any = None, **others: Any) -> Any:
        images, videos = _mapped(self._lazy, images), _mapped(self._lazy_frame, videos)
        can_be_blank = self._is_measuring and others.get("return_tensors") == "pt"
        blanks = _blank_videos(videos) if can_be_blank else None
        self._frames = None if blanks is None else _mapped(_pending, videos)
        videos = _mapped(_opened, videos) if blanks is None else blanks
        return self._real.prepare_inputs_layout(images=images, videos=videos, **others)

    def _lazy(self, image: Any) -> Any:
        return self._open_path(image) if isinstance(image, str) else image

    def _lazy_frame(self, frame: Any) -> Any:
        is_image = isinstance(frame, str) and frame.lower().endswith(_FRAME_SUFFIXES)
        return self._open_path(frame) if is_image else frame

    def _process_images(self, images: Any, **options: Any) -> Processed:
        images, real = _mapped(_pending, images), self._real

        def process() -> Processed:
            fetched = real.image_processor.fetch_images(_mapped(_opened, images))
            return real._process_images(fetched, **options)  # type: ignore[no-any-return]

        flat = list(_leaves(images))
        is_pending = flat and all(isinstance(i, PendingImage) and not i.decoded for i in flat)
        if not is_pending or options.get("return_tensors") != "pt":
            return process()
        if options == self._shared.default_options and (by_image := self._shared.by_image):
            extents = [by_image.image(*each.size[::-1]) for each in flat]
            call = _Call(process, list(zip(flat, extents, strict=True)))
            names, texts = self._shared.image_outputs, [extent.text for extent in extents]
        elif self._is_measuring:
            blanks = _mapped(lambda each: Image.new("RGB", each.size), images)
            outputs, texts = real._process_images(blanks, **options)
            call, names = _Call(process, blanks=outputs), [PIXELS]
        else:
            return process()
        self._calls.append(call)
        return call.lazy(names), texts

    def _process_videos(self, videos: Any, **options: Any) -> Processed:
        frames, process = self._frames, self._real._process_videos
        if frames is None:
            return process(videos, **options)  # type: ignore[no-any-return]
        outputs, texts = process(videos, **copy.deepcopy(options) | _SHAPES_ONLY)
        call = _Call(lambda: process(_mapped(_opened, frames), **options), blanks=outputs)
        self._calls.append(call)
        return call.lazy([VIDEO_PIXELS]), texts


def _blank_videos(videos: Any) -> Any:
    """The same videos as tensors without values, or None unless each is a list of lazy frames."""
    if not isinstance(videos, list | tuple) or not videos:
        return None
    if all(isinstance(frame, LazyImage) for frame in videos):
        (width, height), *others = {frame.size for frame in videos}
        shape = len(videos), 3, height, width
        return None if others else torch.empty(shape, dtype=torch.uint8, device="meta")
    blanks = list(map(_blank_videos, videos))
    return None if any(each is None for each in blanks) else blanks


def _pending(image: Any) -> Any:
    """A lazy image as it is now, whatever the collator does to it later."""
    return image.pending if isinstance(image, LazyImage) else image


def _opened(image: Any) -> Any:
    image = _pending(image)
    return image.open() if isinstance(image, PendingImage) else image


def _mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, list | tuple):
        return [_mapped(function, each) for each in nested]
    return function(nested)


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list):
        for each in nested:
            yield from _leaves(each)
    else:
        yield nested
