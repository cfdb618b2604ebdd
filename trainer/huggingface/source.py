"""Reads what `--model` names, from a folder or the hub. No code from there is ever run."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from scheduler_service.costs.configs import apply_overrides, text_config
from scheduler_service.errors import InputError

from .weights import WeightFiles

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_KEPT_BY_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_FIX = "give --model a name on the Hugging Face hub, or a folder written by save_pretrained"

Overrides = Sequence[tuple[str, Any]]


class Source:
    """A model as it was published, with the user's overrides of its config.

    Attributes:
        name: Where the model's weights are.
        adapter: Where the LoRA adapter on top of them is, if `--model` named one.
        stored_config: The contents of its config.json.
        config: The same, as transformers reads it.
    """

    def __init__(self, name: str, overrides: Overrides = ()) -> None:
        self.name = _checked(name, _FIX)
        self.adapter: str | None = None
        with self.reading("the config", _FIX):
            adapter_config = _find(name, ADAPTER_CONFIG)
            if adapter_config is not None:
                self.adapter = name
                base = json.loads(adapter_config.read_bytes())["base_model_name_or_path"] or ""
        fix = _FIX
        if self.adapter is not None and _find(name, CONFIG) is None:
            fix = f"correct base_model_name_or_path in {adapter_config}"
            self.name = _checked(str(base), fix)
        with self.reading("the config", fix):
            path = cached_file(self.name, CONFIG)
            if path is None:
                raise FileNotFoundError("there is no config.json")
            self.stored_config: dict[str, Any] = json.loads(Path(path).read_bytes())
            kind = self.stored_config["model_type"]
        if kind not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{name} is of the type {kind!r}, which transformers {transformers.__version__} "
                "does not have; upgrade transformers (code that comes with a model is never run)"
            )
        with self.reading("the config", "correct its config.json"):
            self.config: Any = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if not _writes_text(self.config):
            raise InputError(f"{name} is of the type {kind!r}; give a causal language model")
        if getattr(self.config, "quantization_config", None):
            raise InputError(f"{name} is quantized; give its bfloat16 or float32 version")
        for key, value in overrides:
            self._override(key, value)

    def weight_files(self) -> WeightFiles:
        """The model's weight files, which are downloaded if they are on the hub."""
        named = getattr(self.config, "transformers_weights", None)
        with self.reading("the weights", "check that they are complete"):
            return find_weight_files(self.name, named)

    def load_tokenizer(self) -> Any:
        """The tokenizer, or None if it has no files. transformers might invent an empty one."""
        with self.reading("the tokenizer", "repair or remove its tokenizer files"):
            for location in self.locations:
                if any(_find(location, file) for file in _TOKENIZER_FILES):
                    options = {"config": self.config, "trust_remote_code": False}
                    return AutoTokenizer.from_pretrained(location, **options)
        return None

    def find(self, file: str) -> Path | None:
        """The path of this file in the adapter, or else in the model; None if neither has it."""
        return next(filter(None, (_find(location, file) for location in self.locations)), None)

    def find_together(self, files: Sequence[str]) -> dict[str, Path]:
        """Those of these files that the adapter has, or the model's if the adapter has none."""
        for location in self.locations:
            if found := {file: path for file in files if (path := _find(location, file))}:
                return found
        return {}

    @contextmanager
    def reading(self, what: str, fix: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except InputError:
            raise
        except Exception as error:  # the hub, safetensors and each config have types of their own
            raise InputError(
                f"cannot read {what} of {self.name} ({summary(error)}); {fix}"
            ) from error

    @property
    def locations(self) -> list[str]:
        """The folders or hub names to look for files in: the adapter's, then the model's."""
        return [location for location in (self.adapter, self.name) if location is not None]

    def _override(self, key: str, value: Any) -> None:
        stored, text = self.stored_config, self.config.get_text_config()
        first = key.partition(".")[0]
        if first in _ROPE_KEYS and getattr(text, "rope_parameters", None):
            stored, key, value = _rope_override(stored, text.rope_parameters, key, value)
        elif not any(
            first in vars(part) or first in part.attribute_map for part in (text, self.config)
        ):
            raise InputError(
                f"--model-config {key}: a config of the type {self.config.model_type} has no "
                f"{first!r}; see the keys in its config.json"
            )
        else:
            key = text.attribute_map.get(key, key)
        self.stored_config = apply_overrides(stored, [(key, value)])
        with (
            self.reading("the changed config", f"correct --model-config {key}"),
            tempfile.TemporaryDirectory() as folder,
        ):
            Path(folder, CONFIG).write_text(json.dumps(self.stored_config))
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)


def find_weight_files(location: str, named: str | None = None) -> WeightFiles:
    """The weights in a folder or on the hub, under the usual file names unless one is `named`."""
    usual = [file + suffix for file in _WEIGHT_FILES for suffix in ("", ".index.json")]
    for file in [named] if named else usual:
        if (path := _find(location, file)) is None:
            continue
        if file.endswith(".json"):
            return WeightFiles(get_checkpoint_shard_files(location, str(path))[0])
        return WeightFiles([str(path)])
    raise FileNotFoundError(f"there is no {named or usual[0]}")


def _rope_override(
    stored: Mapping[str, Any], current: Mapping[str, Any], key: str, value: Any
) -> tuple[dict[str, Any], str, Any]:
    """Rewrites the config and a RoPE override to use `rope_parameters` alone.

    transformers also accepts `rope_scaling` and `rope_theta`. If a config mixes the three, it
    silently drops one of them, or RoPE's base.
    """
    changed = copy.deepcopy(dict(stored))
    section: Any = text_config(changed)
    for name in _ROPE_KEYS:
        section.pop(name, None)
    section["rope_parameters"] = copy.deepcopy(dict(current))
    first, *path = key.split(".")
    path = [first] if first == "rope_theta" else path
    kinds = [name for name, nested in current.items() if isinstance(nested, Mapping)]
    if kinds and not (path and path[0] in kinds):
        raise InputError(
            f"--model-config {key}: each kind of layer has its own RoPE here; "
            f"set rope_parameters.{kinds[0]}, or that of another of {', '.join(kinds)}"
        )
    if len(path) == bool(kinds) and isinstance(value or {}, Mapping):  # a whole set of parameters
        old = current[path[0]] if kinds else current
        value = {name: old[name] for name in _KEPT_BY_SCALING if name in old} | (value or {})
    return changed, ".".join(["rope_parameters", *path]), value


def _checked(name: str, fix: str) -> str:
    is_path = not name or name.startswith(("/", ".", "~"))
    if not name or Path(name).is_file() or (is_path and not Path(name).exists()):
        raise InputError(f"{name or 'an empty name'} is not a folder; {fix}")
    return name


def _find(location: str, file: str) -> Path | None:
    path = cached_file(location, file, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def _writes_text(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (
        type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and config.get_text_config() is not config
    )


def summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    first = " ".join(map(str.strip, lines[:2])) if lines[0].endswith(":") else lines[0]
    return f"no {first}" if isinstance(error, KeyError) else first.rstrip(".")


@contextmanager
def quietly() -> Iterator[None]:
    """Silences transformers' progress bars and warnings, which every rank would print."""
    settings = transformers.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
