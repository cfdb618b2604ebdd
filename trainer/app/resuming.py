"""What a checkpoint records of its run, and what a resume does about each difference."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.flags import flag_of
from scheduler_service.job import first_difference
from scheduler_service.prepare.chat_format import chat_format_of

from ..agreement import Agreement
from ..loader import Loader
from .checkpoint_files import Found
from .config import BUILT_IN, ScheduleConfig, TrainerConfig
from .staging import saved_schedule

# A resume that changes one of these gets a warning and no refusal, since it may well be meant.
_REPORTED_FLAGS = (
    *("--weight-decay", "--adam-beta1", "--adam-beta2", "--adam-eps", "--clip-grad"),
    *("--moe-router-load-balancing-type", "--moe-aux-loss-coeff", "--moe-z-loss-coeff"),
    "--mtp-loss-scaling-factor",
)
# The keys of a model's config that a new stage may change.
_ROPE_KEY = re.compile(r"(.*_)?(rope|rotary)(_.*)?|(original_)?max_position_embeddings")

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
        loader: Loader,
        agreement: Agreement,
    ) -> None:
        """`identity` is the blueprint's, and `budget` lets a resume keep its tokens per rank."""
        self.config, self._model, self._agreement = config, model, agreement
        self._schedule = schedule
        settings, checkpoints = config.settings, config.checkpoints
        flags = {flag: config.shared_flags[flag] for flag in _REPORTED_FLAGS}
        self.as_json: dict[str, Any] = {
            "model": dict(identity),
            "schedule": _flags_of(schedule),
            "schedule_start": schedule.start,
            "budget": dict(budget),
            "model_config": config.model.recorded_overrides,
            "flags": flags | {"precision": settings.precision, "--fp8-recipe": settings.fp8_recipe},
        }
        if config.model.name != BUILT_IN and (checkpoints.save or checkpoints.load):
            from ..huggingface.base_model import record_of  # needs transformers

            self.as_json["base_model"] = record_of(model.model, agreement)
            if checkpoints.save and agreement.rank == 0:
                self.as_json["export"] = _export_record(config, loader)

    def compare(self, found: Found, iteration: int, *, begins_stage: bool) -> None:
        """Refuses another model, and reports other settings.

        Earlier releases recorded neither `base_model` nor `flags`.
        """
        with self._agreement.together():
            self._check_model(found)
            if not found.weights_only:
                self._check_config(found, begins_stage)
                if not begins_stage:
                    self._check_schedule(found, iteration)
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

    def _check_config(self, found: Found, begins_stage: bool) -> None:
        changed = None
        if base := found.manifest.get("base_model"):
            from ..huggingface.base_model import config_difference

            config = self._model.model.config
            if (changed := config_difference(base["config"], config)) is None:
                return
        before, overrides = found.manifest.get("model_config", {}), self.as_json["model_config"]
        if begins_stage:
            _require_rope_overrides(found, before, overrides)
            before = _with_rope_of(overrides, before)
            if base and changed:
                only_rope = _with_rope_of(self.as_json["base_model"]["config"], base["config"])
                if (other := config_difference(only_rope, config)) is None:
                    _log.info("this stage changes RoPE: %s was %s and is now %s", *changed)
                    return
                changed = other
        if difference := first_difference(before, overrides):
            key, saved, now = difference
            raise InputError(
                f"{found.path} was trained with --model-config {key} = {saved or 'nothing'}, and "
                f"this run has {now or 'nothing'}; {_how_to_change(key)}"
            )
        if changed:
            key, saved, now = changed
            raise InputError(
                f"{found.path} was trained with {key} = {json.dumps(saved)} in the model's config, "
                f"and --model {self.config.model.name} has {json.dumps(now)}; with --model or "
                f"--model-config, {_how_to_change(key)}"
            )

    def _check_schedule(self, found: Found, iteration: int) -> None:
        before, ours = saved_schedule(found), self._schedule
        decays = [each.decay for each in (before, ours)]
        if ours.lr_decay_style == "WSD" and all(d and iteration <= d.start for d in decays):
            # Until it begins, the decay can move: no step so far would have been different.
            lengths = {n: getattr(ours, n) for n in ("lr_decay_iters", "lr_wsd_decay_iters")}
            before = replace(before, **lengths) if before.lr_decay_style == "WSD" else before
        difference = first_difference(_flags_of(before), _flags_of(ours))
        if difference and not self.config.checkpoints.override_schedule:
            field, saved, now = difference
            raise InputError(
                f"{found.path} was trained with {flag_of(field)} {saved}, and this run has {now}; "
                "give the saved value, --override-opt-param-scheduler to change this schedule, or "
                "--new-stage to begin another"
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


def _export_record(config: TrainerConfig, loader: Loader) -> dict[str, Any]:
    """What `dyncp export` needs, so that it can do without the run's flags and data.

    A fault in the data's chat template stops an export, but not the training.
    """
    name = config.model.name
    record: dict[str, Any] = {
        "model": str(Path(name).resolve()) if Path(name).is_dir() else name,
        "overrides": config.model.overrides,
    }
    try:
        chat = chat_format_of(loader.info.datasets, config.loader.path_map)
    except InputError as error:
        return record | {"chat_error": str(error)}
    return record | {"chat": asdict(chat) if chat else None}


def _flags_of(schedule: ScheduleConfig) -> dict[str, Any]:
    return {name: value for name, value in asdict(schedule).items() if name != "start"}


def _is_rope(key: str) -> bool:
    return any(map(_ROPE_KEY.fullmatch, key.split(".")))


def _require_rope_overrides(found: Found, saved: Mapping[str, str], now: Mapping[str, str]) -> None:
    """Refuses a stage that omits a saved RoPE override, which would silently undo it."""
    for key, value in saved.items():
        if _is_rope(key) and key not in now:
            raise InputError(
                f"{found.path} was trained with --model-config {key} = {value}, and this stage "
                "leaves that out; give it again, with that value or a new one"
            )


def _with_rope_of(ours: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config, or its overrides, with our RoPE at every depth."""
    merged = {key: value for key, value in saved.items() if not _is_rope(key)}
    for key, value in ours.items():
        if _is_rope(key):
            merged[key] = value
        elif isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = _with_rope_of(value, merged[key])
    return merged


def _how_to_change(key: str) -> str:
    if _is_rope(key):
        return "give the saved value, or change it with --model-config in a --new-stage"
    return "give the saved value, or --finetune to start anew from its weights"


def _shown(value: object) -> object:
    return "not given" if value is None else value
