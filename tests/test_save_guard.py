"""An own loop's checkpoints, beside a second job and through a divergence."""

import math
import os

import pytest
import torch
import torch.distributed as dist

from dyncp import SaveGuard
from scheduler_service.output_locks import LOCK_FILE
from tests.lock_holder import held_elsewhere
from tests.rollouts.cases import fault_of


def open_guard(folder):
    return fault_of(lambda: SaveGuard(folder).close())


def test_every_rank_of_a_second_job_is_refused_until_the_first_has_died(ranks, tmp_path):
    with held_elsewhere(tmp_path) as holder:
        for fault in ranks.run(2, open_guard, tmp_path):
            assert f"folder {tmp_path} is in use by another job, process {holder.pid}" in fault
    assert ranks.run(2, open_guard, tmp_path) == ["no fault"] * 2
    assert not list(tmp_path.iterdir())


def save_twice(folder, between):
    model, rank = torch.nn.Linear(2, 2), dist.get_rank()

    def save(text):
        with guard.saving(model):
            (folder / str(rank)).write_text(text)

    with SaveGuard(folder) as guard:
        save("first")
        if between == "ruin" and rank == 1:
            model.bias.data[1] = -math.inf
        if between != "ruin" and rank == 0:
            (folder / LOCK_FILE).unlink()
            if between == "another job":  # which has come, saved and gone
                os.utime(folder / "0", (2**31, 2**31))
        return fault_of(save, "second")


@pytest.mark.parametrize(
    ("between", "message", "kept"),
    [
        ("ruin", "DivergenceError: the weights are not finite", "first"),
        ("another job", "has taken over the folder", "first"),
        ("a deleted lock", "no fault", "second"),
    ],
)
def test_a_save_is_refused_where_it_would_lose_work(ranks, tmp_path, between, message, kept):
    for fault in ranks.run(2, save_twice, tmp_path, between):
        assert message in fault
    assert [path.read_text() for path in tmp_path.iterdir()] == [kept] * 2
