"""Cost files and model configs on disk."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from scheduler_service.costs.presets import PRESETS
from scheduler_service.costs.shape import ModelShape
from scheduler_service.errors import InputError
from scheduler_service.files import atomic_write
from scheduler_service.planning import CostModel
from scheduler_service.text import without_repeats

_FORMAT_VERSION = 3
_VERSION_1 = [field.name for field in fields(CostModel) if field.default is MISSING]
_VERSION_2 = [field.name for field in fields(CostModel)][:14]  # up to weight_traffic
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def save_cost_file(path: str | os.PathLike[str], cost: CostModel) -> None:
    """Writes JSON, atomically: a reader sees the old file or the new one.

    The file has the lowest version that holds the terms in use, so older releases can read it.
    """
    values = {name: value for name, value in asdict(cost).items() if value or name in _VERSION_1}
    version = 1 + sum(not set(values) <= set(terms) for terms in (_VERSION_1, _VERSION_2))
    text = json.dumps({"format_version": version, **values}, indent=2) + "\n"
    try:
        with atomic_write(Path(path)) as file:
            file.write(text.encode())
    except OSError as error:
        raise InputError(
            f"cannot write the cost file {path}: {error.strerror}; choose another path"
        ) from error


def load_cost_file(path: str | os.PathLike[str]) -> CostModel:
    """Reads what `save_cost_file` wrote. A file with no `format_version` is version 1."""
    values = _read_object(Path(path), "cost file")
    version = values.pop("format_version", 1)
    if type(version) is not int or version < 1:
        raise InputError(
            f"the cost file {path} has format_version {version!r}; write the number 1, 2 or 3"
        )
    if version > _FORMAT_VERSION:
        raise InputError(
            f"the cost file {path} has format version {version!r}, and this dyncp reads up to "
            f"{_FORMAT_VERSION}; upgrade dyncp"
        )
    names = [field.name for field in fields(CostModel)]
    faults = [f"lacks {name}" for name in _VERSION_1 if name not in values]
    faults += [f"has the unknown key {name!r}" for name in values if name not in names]
    if faults:
        raise InputError(
            f"the cost file {path} {' and '.join(faults)}; it takes {', '.join(names)}"
        )
    try:
        return CostModel(**values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load_model_shape(model: str | os.PathLike[str]) -> ModelShape:
    """From a preset's name, a Hugging Face config.json, its folder, or a name on the hub."""
    return shape_of(load_model_config(model), model)


def shape_of(config: Mapping[str, Any], model: str | os.PathLike[str]) -> ModelShape:
    try:
        return ModelShape.from_config(config)
    except InputError as error:
        raise InputError(f"{model}: {error}") from None


def load_model_config(model: str | os.PathLike[str]) -> Mapping[str, Any]:
    """A preset's own name on the hub needs no download."""
    if isinstance(model, str) and model in PRESETS:
        preset, local = PRESETS[model], Path(model, "config.json")
        if local.exists() and load_model_shape(local) != shape_of(preset.config, model):
            raise InputError(
                f"{model} could mean the preset or the folder of that name, which holds another "
                f"model; give ./{model} for the folder, or {preset.hub_name} for the preset"
            )
        return preset.config
    path = Path(model)
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        adapter = _read_object(path / "adapter_config.json", "adapter config")
        base, rank = adapter.get("base_model_name_or_path") or "BASE", adapter.get("r", "N")
        raise InputError(
            f"{path} holds a LoRA adapter, which does not describe its model; give --model "
            f"{base} --lora-rank {rank}"
        )
    if path.exists():
        return _read_object(path / "config.json" if path.is_dir() else path, "model config")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or path.suffix == ".json":
        raise InputError(
            f"the model {str(model)!r} is neither a preset ({', '.join(PRESETS)}) nor a path; "
            "for any other model, give its config.json, or its name on the hub as OWNER/NAME"
        )
    known = {preset.hub_name: preset.config for preset in PRESETS.values()}
    return known.get(model) or _read_object(_download_config(model), "model config")


def _download_config(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise InputError(
            f"{name} is not a path, and a name on the hub needs `pip install huggingface_hub`"
        ) from error
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub and its HTTP client have types of their own
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"{name} is not a path, and its config.json cannot be had from the hub ({cause}); "
            "check the name and your access, or give the path of the file"
        ) from error


def _read_object(path: Path, kind: str) -> dict[str, Any]:
    try:
        # From bytes, json skips a BOM.
        values = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise InputError(
            f"cannot read the {kind} {path}: {error.strerror}; check the path"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {kind} {path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f'the {kind} {path} must hold a JSON object, as in {{"key": 1}}')
    return values
