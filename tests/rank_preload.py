"""Imported once by the process that forks the test ranks, so that no rank repeats this work."""

import gc

from scheduler_service.planning import warm_up

warm_up()
gc.collect()
gc.freeze()  # or each rank's collector would scan, and so copy, all that has been imported
