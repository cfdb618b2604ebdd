"""Faults that a user can fix. Commands print these as one message, without a traceback."""

from typing import Any, get_args


class DyncpError(Exception):
    """Base of every expected fault. The message names the cause and the fix."""


class InputError(DyncpError, ValueError):
    """A flag, an argument or the data is wrong. Retrying will not help."""


class ServiceError(DyncpError, RuntimeError):
    """The scheduler service is unreachable, or refused or failed a call."""


class OutdatedServiceError(InputError):
    """No replica knows these `settings`, such as "topology.ring". Their defaults would work."""

    def __init__(self, message: str, settings: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.settings = settings


def require_choice(name: str, value: object, choices: Any) -> None:
    """Refuses a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}; use one of {', '.join(get_args(choices))}")
