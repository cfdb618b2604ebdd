"""Cost files and model configs on disk."""

from __future__ import annotations

import json
import os
import uuid
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from scheduler_service.costs.shape import MODELS, ModelShape
from scheduler_service.errors import InputError
from scheduler_service.planning import CostModel

_FORMAT_VERSION = 1


def save_cost_file(path: str | os.PathLike[str], cost: CostModel) -> None:
    """Writes JSON, atomically: a reader sees the old file or the new one."""
    target = Path(path)
    unused = {field.name for field in fields(cost) if getattr(cost, field.name) == field.default}
    values = {name: value for name, value in asdict(cost).items() if name not in unused}
    text = json.dumps({"format_version": _FORMAT_VERSION, **values}, indent=2) + "\n"
    draft = target.parent / f".{target.name}.{uuid.uuid4().hex}"
    try:
        draft.write_text(text, encoding="utf-8")
        try:
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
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
            f"the cost file {path} has format_version {version!r}; write the number "
            f"{_FORMAT_VERSION}"
        )
    if version > _FORMAT_VERSION:
        raise InputError(
            f"the cost file {path} has format version {version!r}, and this dyncp reads version "
            f"{_FORMAT_VERSION}; upgrade dyncp"
        )
    names = [field.name for field in fields(CostModel)]
    needed = [field.name for field in fields(CostModel) if field.default is MISSING]
    faults = [f"lacks {name}" for name in needed if name not in values]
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
    """From a preset's name, a Hugging Face config.json, or a folder that holds one."""
    if isinstance(model, str) and model in MODELS:
        return MODELS[model]
    path = Path(model)
    if not path.exists():
        raise InputError(
            f"the model {str(model)!r} is neither a preset ({', '.join(MODELS)}) nor a path; "
            "for any other model, give the path of its config.json"
        )
    if path.is_dir():
        path /= "config.json"
    config = _read_object(path, "model config")
    try:
        return ModelShape.from_config(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_object(path: Path, kind: str) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())  # from bytes, json skips a BOM
    except OSError as error:
        raise InputError(
            f"cannot read the {kind} {path}: {error.strerror}; check the path"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the {kind} {path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f'the {kind} {path} must hold a JSON object, as in {{"key": 1}}')
    return values
