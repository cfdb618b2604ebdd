"""What a checkpoint records so that `dyncp export` needs neither the run's flags nor its data."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.prepare.chat_format import chat_format_of

from ..loader import Loader
from .config import TrainerConfig


def export_record(config: TrainerConfig, loader: Loader) -> dict[str, Any]:
    """As JSON. A fault in the data's chat template stops an export, but not the training."""
    name = config.model.name
    record: dict[str, Any] = {
        "model": str(Path(name).resolve()) if Path(name).is_dir() else name,
        "overrides": config.model.overrides,
    }
    try:
        chat = chat_format_of(loader.info.datasets, config.loader.path_map, config.loader.cache_dir)
    except InputError as error:
        return record | {"chat_error": str(error)}
    return record | {"chat": asdict(chat) if chat else None}
