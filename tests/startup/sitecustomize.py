"""Runs first in every Python process that a test starts, since conftest.py puts it on the path."""

import gc

# By default, a third of the time that importing torch takes goes to collections that free nothing.
gc.set_threshold(200_000)
