"""Faults that a user can fix. Commands print these as one message, without a traceback."""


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
