"""What one test does to the ranks must not fail the tests after it."""

import os

import psutil
import pytest
import torch

from tests import rank_pool


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_between_tests_is_replaced(ranks, victim):
    before = ranks.run(2, os.getpid)
    process = psutil.Process(before[victim])
    process.kill()
    process.wait(60)
    assert not set(before) & set(ranks.run(2, os.getpid))


def test_ranks_with_many_threads_are_replaced_between_tests_and_never_within_one(
    ranks, monkeypatch
):
    monkeypatch.setattr(rank_pool, "_MOST_THREADS", 0)
    before = ranks.run(1, os.getpid)
    assert ranks.run(1, os.getpid) == before
    ranks.pause()
    assert ranks.run(1, os.getpid) != before


def draw_and_leave_a_variable():
    found, os.environ["LEFT_BEHIND"] = os.environ.get("LEFT_BEHIND"), "yes"
    return torch.rand(()).item(), found


def test_every_test_meets_the_same_draws_and_environment(ranks):
    def a_test():
        return [each for _ in range(2) for each in ranks.run(2, draw_and_leave_a_variable)]

    first = a_test()
    ranks.pause()
    draws, variables = zip(*first, strict=True)
    assert a_test() == first and len(set(draws)) == 4 and not any(variables)
