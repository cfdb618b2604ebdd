"""One test's dead rank must not fail the tests after it."""

import os

import psutil
import pytest


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_between_tests_is_replaced(ranks, victim):
    before = ranks.run(2, os.getpid)
    process = psutil.Process(before[victim])
    process.kill()
    process.wait(60)
    assert not set(before) & set(ranks.run(2, os.getpid))
