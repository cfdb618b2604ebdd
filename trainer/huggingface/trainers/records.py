"""The two files that we add to a trainer's checkpoint, and what a resume compares with them."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from scheduler_service.errors import InputError
from scheduler_service.job import first_difference
from scheduler_service.text import plain

from ...agreement import Agreement
from ..base_model import config_difference, record_of

RUN_RECORD = "dyncp_run.json"
NEVER_UPDATED = "never_updated"  # an optional key of that record; see `fsdp.never_updated`
_VERSION = 1
_RUN_FIELDS = {
    **dict.fromkeys(("arguments", "config", "adapters"), dict),
    "adapter_weights": list,
    "frozen_weights": str,
    "tokens": int,
}
# A resume takes these from the new arguments, and there are good reasons to change them.
_REPORTED_ARGUMENTS = (
    *("max_grad_norm", "optim", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("max_steps", "num_train_epochs", "bf16", "loss_type", "router_aux_loss_coef"),
)
# A resume takes the optimizer's settings from the checkpoint. This maps their keys in
# `param_groups` to the names of the trainer's arguments.
_ARGUMENT_OF = {
    "initial_lr": "learning_rate",
    "betas": "(adam_beta1, adam_beta2)",
    "eps": "adam_epsilon",
}
_OPTIMIZER_SETTINGS = (*_ARGUMENT_OF, "weight_decay", "momentum")
# With another value of one of these, the saved factors would make another model.
_ADAPTER_FIELDS = (
    *("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"),
    "trainable_token_indices",
)
_START_ANEW = "or load the checkpoint with from_pretrained and train without resuming"

_log = logging.getLogger(__name__)


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": _VERSION, **record}, indent=2))


def damaged(path: Path, how: object) -> InputError:
    return InputError(
        f"{path} is damaged ({plain(str(how))}); resume from an earlier checkpoint, or delete "
        "that file to resume without its checks"
    )


def read_record(path: Path, fields: Mapping[str, type]) -> dict[str, Any] | None:
    """None if there is no such file, as in a checkpoint of the original trainer."""
    if not path.exists():
        return None
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(saved, dict) or type(saved.get("version")) is not int:
        raise damaged(path, "it has no version")
    if saved["version"] != _VERSION:
        raise InputError(
            f"{path} has version {saved['version']}, and this release reads version {_VERSION}; "
            "upgrade dyncp"
        )
    for name, kind in fields.items():
        if type(saved.get(name)) is not kind or (kind is int and saved[name] < 0):
            raise damaged(path, f"it has no valid {name}")
    return saved


def read_run(checkpoint: Path) -> dict[str, Any] | None:
    saved = read_record(checkpoint / RUN_RECORD, _RUN_FIELDS)
    indices = (saved or {}).get(NEVER_UPDATED, [])
    if type(indices) is not list or any(type(index) is not int for index in indices):
        raise damaged(checkpoint / RUN_RECORD, f"it has no valid {NEVER_UPDATED}")
    return saved


def describe_run(model: Any, args: Any, agreement: Agreement) -> dict[str, Any]:
    """All of the run's record but its count of tokens. Collective over the world."""
    return {
        "arguments": _as_json({name: getattr(args, name, None) for name in _REPORTED_ARGUMENTS}),
        "adapters": _adapters(model),
        "adapter_weights": _adapter_weights(model),
        **record_of(model, agreement, hash_only_under_adapters=True),
    }


def _adapters(model: Any) -> dict[str, Any]:
    return {
        adapter: _as_json({name: getattr(config, name, None) for name in _ADAPTER_FIELDS})
        for adapter, config in getattr(model, "peft_config", {}).items()
    }


def _adapter_weights(model: Any) -> list[str]:
    """Their names, without what wrappers such as `_checkpoint_wrapped_module` put in."""
    adapters = set(getattr(model, "peft_config", ()))
    paths = (name.split(".") for name, _ in model.named_parameters(remove_duplicate=False))
    return sorted(
        ".".join(part for part in path if not part.startswith("_"))
        for path in paths
        if not adapters.isdisjoint(path)
    )


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values, default=lambda value: type(value).__name__)))


def require_same_structure(checkpoint: Path, saved: Mapping[str, Any], model: Any) -> None:
    """Before loading, as peft ignores both saved weights that the model lacks and missing ones."""
    for owner, difference in (
        ("the model's config", config_difference(saved["config"], model.config)),
        ("peft_config", first_difference(saved["adapters"], _adapters(model))),
    ):
        if difference:
            key, before, after = difference
            raise InputError(
                f"{checkpoint} was trained with {key} = {json.dumps(before)} in {owner}, and this "
                f"run has {json.dumps(after)}; restore the saved value, {_START_ANEW}"
            )
    theirs, ours = set(map(str, saved["adapter_weights"])), set(_adapter_weights(model))
    if theirs != ours:
        name = str(checkpoint)
        owner, other = (name, "this run") if theirs - ours else ("this run", name)
        raise InputError(
            f"{owner} has {min(theirs - ours or ours - theirs)}, and {other} has not; restore "
            f"target_modules, modules_to_save and layers_to_transform in peft_config, {_START_ANEW}"
        )


def require_same_frozen_weights(
    checkpoint: Path, saved: Mapping[str, Any], now: Mapping[str, Any]
) -> None:
    """After loading, since peft saves some frozen weights, such as a resized embedding."""
    if saved["frozen_weights"] != now["frozen_weights"]:
        raise InputError(
            f"{checkpoint} was trained on frozen weights other than this model's; give the trainer "
            "the same base model, and call set_seed before anything that draws new weights, such "
            f"as resize_token_embeddings, {_START_ANEW}"
        )


def report_arguments(checkpoint: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changes = [
        f"{name} was {json.dumps(saved['arguments'][name])} and is now {json.dumps(value)}"
        for name, value in now["arguments"].items()
        if saved["arguments"].get(name, value) != value
    ]
    if changes:
        _log.warning("resuming %s with other settings: %s", checkpoint, "; ".join(changes))


def optimizer_settings(optimizer: Any) -> list[dict[str, Any]]:
    """The learning rate, betas and so on of each parameter group that is not empty."""
    groups = (group for group in optimizer.param_groups if group["params"])
    return [
        {
            key: tuple(value) if isinstance(value, list) else value  # as FSDP loads the betas
            for key, value in group.items()
            if key in _OPTIMIZER_SETTINGS
        }
        for group in groups
    ]


def report_optimizer(checkpoint: Path, asked: list[dict[str, Any]], optimizer: Any) -> None:
    """Names each of the `optimizer_settings` that loading the checkpoint has replaced."""

    def replaced() -> Iterator[str]:
        for before, after in zip(asked, optimizer_settings(optimizer), strict=False):
            for key, value in before.items():
                if (kept := after.get(key, value)) != value:
                    yield f"{_ARGUMENT_OF.get(key, key)} stays {kept} and not {value}"

    if changes := "; ".join(dict.fromkeys(replaced())):
        _log.warning(
            "resuming %s with its own optimizer settings, as transformers does: %s",
            *(checkpoint, changes),
        )
