"""What `--performance-mode` changes in the job. None of it changes the mathematics."""

from __future__ import annotations

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from scheduler_service.costs.settings import Settings
from scheduler_service.costs.setup import Setup

GC_INTERVAL = 100

_log = logging.getLogger(__name__)


def with_compiling(settings: Settings, device_type: str) -> Settings:
    """On a CPU, compiling takes longer than it saves. Liger fuses the same operations."""
    return (
        replace(settings, compile=True)
        if device_type == "cuda" and not settings.liger
        else settings
    )


def as_sized(setup: Setup, requested: Settings) -> Setup:
    """The setup that the token budget is sized for. `requested` is the user's own settings.

    Compiling is dropped if it fails its start-up check, so a job that has not asked for it must
    fit in memory without it. Only planned recompute always counts on it, for its smaller budgets.
    """
    if requested.policy == "planned":
        return setup
    return replace(setup, settings=replace(setup.settings, compile=requested.compile))


def overlaps_reduction(settings: Settings) -> bool:
    """FSDP overlaps its own reduction, and a stage must hand its last gradient on first."""
    return settings.pipeline == 1 and settings.sharding == "none"


def log_choices(settings: Settings) -> None:
    overlap = "on" if overlaps_reduction(settings) else "off (left to FSDP or the pipeline)"
    _log.info("performance mode: gradient reduction during the last backward: %s", overlap)
    _log.info("performance mode: compiled layers: %s", "on" if settings.compile else "off")
    _log.info("performance mode: fused optimizer: on")
    _log.info("performance mode: garbage collection: every %d iterations", GC_INTERVAL)


@contextmanager
def garbage_collection(in_step: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call after each iteration.

    Left alone, each rank pauses at a moment of its own, and all the others wait for it each time.
    """
    manual = in_step and gc.isenabled()

    def after(iteration: int) -> None:
        if manual and (iteration + 1) % GC_INTERVAL == 0:
            gc.collect()

    if manual:
        gc.collect()
        gc.freeze()  # what start-up made is never scanned again
        gc.disable()
    try:
        yield after
    finally:
        if manual:
            gc.unfreeze()
            gc.enable()
