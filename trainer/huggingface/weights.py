"""A published model's weight files, read and written a few tensors at a time.

Files often name and split weights differently from the model. For example, they hold a tensor for
each expert, where the model stacks them. transformers has the conversion rules, but
`from_pretrained` applies them only to a whole model at once.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict

from ..patching import replaced

_SAMPLED_TENSORS, _SAMPLED_VALUES = 64, 256


class WeightFiles:
    """`layout` has each stored tensor's shape and type, as a meta tensor."""

    def __init__(self, paths: Sequence[str]) -> None:
        found = {
            key: (path, tensor)
            for path in paths
            for key, tensor in load_state_dict(path, map_location="meta").items()
        }
        self.layout = {key: found[key][1] for key in sorted(found, key=loading.dot_natural_key)}
        self._paths = {key: path for key, (path, _) in found.items()}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Memory-maps these tensors. Each call reopens the files, so pages are freed with them."""
        tensors: dict[str, Tensor] = {}
        keys = list(keys)
        for path in {self._paths[key] for key in keys}:
            wanted = [key for key in keys if self._paths[key] == path]
            if path.endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    tensors |= {key: file.get_tensor(key) for key in wanted}
            else:
                pickled = load_state_dict(path)
                tensors |= {key: pickled[key] for key in wanted}
        return tensors

    def fingerprint(self) -> str:
        """Tells two models of one shape apart by a sample of their values, wherever they lie."""
        keys = list(self.layout)[:: max(len(self.layout) // _SAMPLED_TENSORS, 1)]
        tensors = self.read(keys)
        sample = torch.cat([tensors[key].flatten()[:_SAMPLED_VALUES].float() for key in keys])
        return hashlib.blake2b(sample.numpy().tobytes(), digest_size=8).hexdigest()


@dataclass
class Entry:
    """Stored tensors that together give some of the model's tensors; most often one gives one.

    Attributes:
        keys: The stored names, each with the converter's pattern that it matches.
        shapes: The model's names for the results, and the shapes that the files give them.
    """

    first_name: str
    converter: Any
    keys: dict[str, str | None] = field(default_factory=dict)
    shapes: dict[str, torch.Size] = field(default_factory=dict)


class Translation:
    """Converts between the files' tensors and a model's, which may be on the meta device.

    Attributes:
        entries: Everything in the files that the model holds.
        unused: The stored names of the rest.
    """

    def __init__(self, files: WeightFiles, model: Any, rules: Sequence[Any]) -> None:
        self.files, self._model = files, model
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        state, prefix = model.state_dict(), model.base_model_prefix
        entries: dict[str, Entry] = {}
        self.unused: list[str] = []
        for key in files.layout:
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                converter = None if pattern is None else by_pattern[pattern]
                entries.setdefault(name, Entry(name, converter)).keys[key] = pattern
            else:
                self.unused.append(key)
        self.entries = list(entries.values())
        for entry in self.entries:
            converted = self._convert(entry, files.layout)
            entry.shapes = {name: t.shape for name, t in converted.items() if name in state}
        # `as_stored` reverts these.
        model._weight_conversions = [rule for rule in rules if rule.was_used()]

    def read(self, entry: Entry) -> dict[str, Tensor]:
        """The entry's tensors under the model's names, in the dtype that the files have."""
        return self._convert(entry, self.files.read(entry.keys))

    def as_stored(self, entry: Entry, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `read`."""
        if entry.converter is None:
            return {next(iter(entry.keys)): tensors[entry.first_name]}
        return dict(loading.revert_weight_conversion(self._model, dict(tensors)))

    def _convert(self, entry: Entry, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if entry.converter is None:
            return {entry.first_name: stored[next(iter(entry.keys))]}
        converter = copy.deepcopy(entry.converter)  # it collects its inputs in itself
        for key, pattern in entry.keys.items():
            converter.add_tensor(entry.first_name, key, pattern, stored[key])
        results = converter.convert(entry.first_name, model=self._model, config=self._model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def load_converted(model: Any, files: WeightFiles) -> tuple[list[str], list[str]]:
    """Loads the files into a model that is not sharded, and holds one entry in memory at a time.

    Returns the missing and the unexpected names, as `load_state_dict` does.
    """
    missing = dict.fromkeys(model.state_dict())
    # `Translation` sets this attribute, which decides the names under which the model is saved.
    with replaced(model, "_weight_conversions", None):
        translation = Translation(files, model, get_model_conversion_mapping(model))
    unexpected = list(translation.unused)
    for entry in translation.entries:
        unexpected += model.load_state_dict(translation.read(entry), strict=False).unexpected_keys
        for name in entry.shapes:
            missing.pop(name, None)
    return list(missing), unexpected
