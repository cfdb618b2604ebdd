"""Imported once by the process that forks the test ranks, so that no rank repeats this work."""

import gc

from scheduler_service.planning import warm_up
from tests.clean_slate import DEFAULT_GC_THRESHOLD

warm_up()
gc.collect()
gc.freeze()  # or each rank's collector would scan, and so copy, all that has been imported
gc.unfreeze = lambda: None  # a run in performance mode would undo that for all later tests
gc.set_threshold(DEFAULT_GC_THRESHOLD)
