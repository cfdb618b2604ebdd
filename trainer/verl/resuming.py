"""Compares the model with the one that a verl checkpoint was trained on, which verl does not."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError

from ..agreement import Agreement
from ..huggingface.base_model import config_difference, has_adapters, record_of
from ..huggingface.trainers.records import read_record, write_record

_RECORD = "dyncp_base_model.json"
_FIELDS = {"config": dict, "frozen_weights": str}

_log = logging.getLogger(__name__)


class BaseModelRecord:
    """One model's record in each of its checkpoints. Both methods are collective over the world."""

    def __init__(self, model: Any, agreement: Agreement) -> None:
        self._model, self._agreement = model, agreement
        self._known: dict[str, Any] | None = None

    def save(self, checkpoint: Path) -> None:
        record = self._record()
        with self._agreement.together():
            if self._agreement.rank == 0:
                write_record(checkpoint / _RECORD, record)

    def compare(self, checkpoint: Path) -> None:
        """After each load.

        A LoRA on another base is refused. Full training may go on with another config, such as a
        longer context, so there a difference is only reported.
        """
        self._known = None  # the checkpoint may have replaced the frozen weights
        agreement = self._agreement
        with agreement.together():
            saved = read_record(checkpoint / _RECORD, _FIELDS) if agreement.rank == 0 else None
        if (saved := agreement.gather(saved)[0]) is None:  # verl's own engine has saved it
            return
        fault = None
        if difference := config_difference(saved["config"], self._model.config):
            key, before, after = difference
            fault = f"{key} = {json.dumps(before)} in the model's config, not {json.dumps(after)}"
        elif saved["frozen_weights"] != self._record()["frozen_weights"]:
            fault = "frozen weights other than this model's"
        if fault and has_adapters(self._model):
            raise InputError(
                f"the LoRA in {checkpoint} was trained with {fault}; restore model.path and "
                f"model.override_config, or delete {_RECORD} there to resume on this model"
            )
        if fault and agreement.rank == 0:
            _log.warning("%s was trained with %s", checkpoint, fault)

    def _record(self) -> dict[str, Any]:
        """Made once, since hashing gathers every frozen weight, and training changes none."""
        if self._known is None:
            self._known = record_of(self._model, self._agreement, hash_only_under_adapters=True)
        return self._known
