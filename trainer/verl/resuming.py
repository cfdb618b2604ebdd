"""Compares the model with the one that a verl checkpoint was trained on, which verl does not."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..huggingface.base_model import config_as_json, config_difference, frozen_digest
from ..huggingface.trainers.records import read_record, write_record

_RECORD = "dyncp_base_model.json"
_FIELDS = {"config": dict, "frozen_weights": str}

_log = logging.getLogger(__name__)


def record_base_model(checkpoint: Path, model: Any, agreement: Agreement) -> None:
    """Collective over the world."""
    record = {"config": config_as_json(model.config), "frozen_weights": _digest(model, agreement)}
    with agreement.together():
        if agreement.rank == 0:
            write_record(checkpoint / _RECORD, record)


def compare_base_model(checkpoint: Path, model: Any, agreement: Agreement) -> None:
    """After loading. Collective over the world.

    A LoRA on another base is refused. Full training may go on with another config, such as a
    longer context, so there a difference is only reported.
    """
    with agreement.together():
        saved = read_record(checkpoint / _RECORD, _FIELDS) if agreement.rank == 0 else None
    if (saved := agreement.gather(saved)[0]) is None:  # verl's own engine has saved it
        return
    fault = None
    if difference := config_difference(saved["config"], model.config):
        key, before, after = difference
        fault = f"{key} = {json.dumps(before)} in the model's config, not {json.dumps(after)}"
    elif saved["frozen_weights"] != _digest(model, agreement):
        fault = "frozen weights other than this model's"
    if fault and _has_lora(model):
        raise InputError(
            f"the LoRA in {checkpoint} was trained with {fault}; restore model.path and "
            f"model.override_config, or delete {_RECORD} there to resume on this model"
        )
    if fault and agreement.rank == 0:
        _log.warning("%s was trained with %s", checkpoint, fault)


def _has_lora(model: Any) -> bool:
    return hasattr(model, "peft_config")


def _digest(model: Any, agreement: Agreement) -> str:
    """Only a LoRA's checkpoint can leave the frozen weights out."""
    return frozen_digest(model, agreement) if _has_lora(model) else ""
