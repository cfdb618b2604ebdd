"""The rules of `scheduler_service.architectures`, for transformers' own objects."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from scheduler_service import architectures
from scheduler_service.architectures import LengthLimit, Unsupported

__all__ = ["Unsupported", "check_before_data", "check_config", "config_limits", "position_limits"]


def check_config(config: Any, longest_sample: int | None = None) -> None:
    """Refuses a config that cannot be packed exactly, as `dyncp plan` does."""
    architectures.check(config.to_dict(), longest_sample)


def check_before_data(config: Any) -> None:
    """Checks the config before the data is opened, unless the model has a length limit.

    With a length limit, the check is left to a later `check_config`, so that one message can list
    overlong samples along with the other obstacles. An unsupported architecture is always refused
    now.
    """
    if any(architectures.structural_obstacles(config.to_dict())) or not any(config_limits(config)):
        check_config(config)


def config_limits(config: Any) -> Iterator[LengthLimit]:
    return architectures.length_limits(config.to_dict())


def position_limits(model: Any) -> Iterator[LengthLimit]:
    """Finds the position tables of architectures that the rules do not name."""
    config = model.config.get_text_config()
    rows = getattr(config, "max_position_embeddings", None)
    tables = [each for each in model.get_decoder().modules() if isinstance(each, nn.Embedding)]
    if rows and len(tables) > 1 and not getattr(config, "rope_parameters", None):
        yield LengthLimit(rows, "a position table")
