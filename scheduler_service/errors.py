"""Faults that a user can fix. Commands print these as one message, without a traceback."""


class DyncpError(Exception):
    """Base of every expected fault. The message names the cause and the fix."""


class InputError(DyncpError, ValueError):
    """A flag, an argument or the data is wrong. Retrying will not help."""


class ServiceError(DyncpError, RuntimeError):
    """The scheduler service is unreachable, or refused or failed a call."""
