"""Turns an exception on one rank into an error on all, in code that has collectives of its own.

`Agreement.together` does that only for a block without collectives: if one rank leaves any other
block early, the rest wait for it in their next collective. So here every rank all-gathers its
status just before each collective. A rank that has failed makes that same all-gather with its
error, and so meets the others at whichever collective is their next.
"""

from __future__ import annotations

import functools
import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any, Self

from scheduler_service.errors import DyncpError, InputError

from ...agreement import Agreement, RankError, describe_fault, raise_fault

# Those of `torch.distributed` that a user's code may call, directly or through accelerate.
TORCH_COLLECTIVES = (
    *("barrier", "broadcast", "reduce", "all_reduce", "gather", "scatter", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather_object"),
    *("broadcast_object_list", "scatter_object_list"),
)

_log = logging.getLogger(__name__)


class SharedFaults:
    """Every rank enters this block, and wraps the collectives in it with `collective`.

    An exception leaves it as an `InputError` on all ranks, so that a trainer can save its steps. If
    the others wait in a collective that was not wrapped, the rank that failed logs its error at
    once, and raises a `RankError` at the agreement's deadline.
    """

    def __init__(self, agreement: Agreement, activity: str) -> None:
        """`activity` is what the block does, as the subject of "... failed"."""
        self._agreement = agreement
        self._activity: str | None = activity  # None inside a collective
        self._others_fault: DyncpError | None = None
        self._thread: threading.Thread | None = None  # the one that is inside the block

    def named(self, activity: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that its exceptions are reported as those of this activity."""

        def call(*args: Any, **kwargs: Any) -> Any:
            outer, self._activity = self._activity, activity
            result = function(*args, **kwargs)
            self._activity = outer  # after an exception it stays, for `__exit__` to read
            return result

        return call

    def collective(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that all ranks call, so that none calls it if one has failed.

        Its own exceptions are raised at once and unchanged, since the others may be stuck in it.
        """

        def call(*args: Any, **kwargs: Any) -> Any:
            self._raise_if_another_failed()
            return self.named(None, function)(*args, **kwargs)

        return call

    def torch_collective(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """As `collective`, for the calls of a torch function in which all ranks are sure to meet.

        Those are blocking calls on the default group, by the thread that is inside the block.
        """

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._activity and threading.current_thread() is self._thread:
                given = inspect.signature(function).bind(*args, **kwargs).arguments
                if given.get("group") is None and not given.get("async_op"):
                    return self.collective(function)(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    def __enter__(self) -> Self:
        self._thread = threading.current_thread()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._thread = None  # a module that was imported in the block may have kept a wrapper
        if error is None or self._others_fault:
            self._raise_if_another_failed()
        elif self._activity and isinstance(error, Exception) and not isinstance(error, RankError):
            self._report(error)

    def _raise_if_another_failed(self) -> None:
        if self._others_fault is None:  # it is kept, as a user's code may catch it and go on
            try:
                raise_fault(self._agreement.gather(None), None)
            except DyncpError as fault:
                self._others_fault = fault
        if self._others_fault:
            raise self._others_fault

    def _report(self, error: Exception) -> None:
        fault = error
        if not isinstance(error, InputError):
            fault = InputError(f"{self._activity} failed: {type(error).__name__}: {error}")
            if self._agreement.size > 1:
                _log.error("%s; rank %d now waits for the others", fault, self._agreement.rank)
        try:
            self._agreement.gather(describe_fault(fault))
        except RankError as silence:
            raise RankError(
                f"{fault}. The other ranks could not be told, so nothing is saved; they may be "
                f"waiting for this one in a collective of that code ({silence})"
            ) from error
        if fault is not error:
            raise fault from error
