"""What a checkpoint records of its run, and what a resume does about each difference."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of
from scheduler_service.job import first_difference

from ..agreement import Agreement
from .checkpoint_files import Found
from .config import BUILT_IN, ScheduleConfig, TrainerConfig

# They change the updates, and yet there are good reasons to change them in mid-run.
_REPORTED_FLAGS = (
    *("--weight-decay", "--adam-beta1", "--adam-beta2", "--adam-eps", "--clip-grad"),
    *("--moe-router-load-balancing-type", "--moe-aux-loss-coeff", "--moe-z-loss-coeff"),
    "--mtp-loss-scaling-factor",
)

_log = logging.getLogger(__name__)


class RunRecord:
    """Its methods are collective over the world.

    Attributes:
        as_json: Everything in a manifest but the loader's cursor.
    """

    def __init__(
        self,
        config: TrainerConfig,
        model: Any,
        identity: Mapping[str, Any],
        schedule: ScheduleConfig,
        budget: Mapping[str, Any],
        agreement: Agreement,
    ) -> None:
        """`identity` is the blueprint's, and `budget` lets a resume keep its tokens per rank."""
        self.config, self._model, self._agreement = config, model, agreement
        settings, checkpoints = config.settings, config.checkpoints
        flags = {flag: config.shared_flags[flag] for flag in _REPORTED_FLAGS}
        self.as_json: dict[str, Any] = {
            "model": dict(identity),
            "schedule": asdict(schedule),
            "budget": dict(budget),
            "model_config": config.model.recorded_overrides,
            "flags": flags | {"precision": settings.precision, "--fp8-recipe": settings.fp8_recipe},
        }
        if config.model.name != BUILT_IN and (checkpoints.save or checkpoints.load):
            from ..huggingface.base_model import record_of  # needs transformers

            self.as_json["base_model"] = record_of(model.model, agreement)

    def compare(self, found: Found) -> None:
        """Refuses another model, and reports other settings.

        Earlier releases recorded neither `base_model` nor `flags`.
        """
        with self._agreement.together():
            self._check_model(found)
            if not found.weights_only:
                self._check_config(found)
                self._check_schedule(found)
                self._report_flags(found)

    def _check_model(self, found: Found) -> None:
        if difference := first_difference(found.manifest["model"], self.as_json["model"]):
            field, saved, now = difference
            raise InputError(
                f"{found.path} holds a model with {field} = {saved}, and this one has {now}; "
                "resume with the same model flags"
            )
        base = found.manifest.get("base_model")
        if base and base["frozen_weights"] != self.as_json["base_model"]["frozen_weights"]:
            raise InputError(
                f"{found.path} was trained on frozen weights other than those of --model "
                f"{self.config.model.name}; resume with the base model that it was trained on"
            )

    def _check_config(self, found: Found) -> None:
        changed = None
        if base := found.manifest.get("base_model"):
            from ..huggingface.base_model import config_difference

            if (changed := config_difference(base["config"], self._model.model.config)) is None:
                return
        fix = "give the saved value, or --finetune to start anew from its weights"
        overrides = found.manifest.get("model_config", {})
        if difference := first_difference(overrides, self.as_json["model_config"]):
            key, saved, now = difference
            raise InputError(
                f"{found.path} was trained with --model-config {key} = {saved or 'nothing'}, and "
                f"this run has {now or 'nothing'}; {fix}"
            )
        if changed:
            key, saved, now = changed
            raise InputError(
                f"{found.path} was trained with {key} = {json.dumps(saved)} in the model's config, "
                f"and --model {self.config.model.name} has {json.dumps(now)}; with --model or "
                f"--model-config, {fix}"
            )

    def _check_schedule(self, found: Found) -> None:
        difference = first_difference(found.manifest["schedule"], self.as_json["schedule"])
        if difference and not self.config.checkpoints.override_schedule:
            field, saved, now = difference
            raise InputError(
                f"{found.path} was trained with {flag_of(field)} {saved}, and this run has {now}; "
                "give the saved value, or --override-opt-param-scheduler to change it"
            )

    def _report_flags(self, found: Found) -> None:
        saved, now = found.manifest.get("flags", {}), self.as_json["flags"]
        changes = [
            f"{flag} was {_shown(saved[flag])} and is now {_shown(value)}"
            for flag, value in now.items()
            if saved.get(flag, value) != value
        ]
        if changes:
            _log.warning("resuming %s with other settings: %s", found.path, "; ".join(changes))


def _shown(value: object) -> object:
    return "not given" if value is None else value
