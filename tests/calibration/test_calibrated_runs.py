"""--calibrate on real ranks."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from rich.console import Console

from scheduler_service.cli.stats import render
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import load_cost_file
from scheduler_service.data import BatchSpec, DataSource
from scheduler_service.job import JobSpec
from scheduler_service.planning import Topology
from tests.service.support import eventually
from tests.service_process import ServiceProcess
from tests.training.harness import (
    DEAR_RINGS,
    SMALL,
    job_flags,
    make_documents,
    read_metrics,
    run_training,
    words,
)
from tests.training.test_loader import make_loader, own_rows
from trainer.loader import Loader
from trainer.loader.revisions import Revisions

DOCUMENTS = make_documents([40, 3, 17, 40, 9, 21, 1, 22, 14, 5, 18, 45, 47, 20, 23, 19, 16])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "layout"), [(2, ""), (2, "--fsdp"), (4, "--pipeline-model-parallel-size 2")]
)
def test_calibration_changes_the_constants_and_not_the_training(ranks, tmp_path, world, layout):
    def run(name, *flags):
        job = job_flags(tmp_path, DOCUMENTS, cap=24, batch=9)
        argv = words(job, SMALL, layout, "--metrics-file", tmp_path / name, *flags)
        assert ranks.run(world, run_training, argv) == [None] * world
        return read_metrics(tmp_path / name)

    plain = run("plain", "--train-iters 4")
    saved = ["--save", tmp_path / "saved", "--load", tmp_path / "saved"]
    run("tuned", saved, "--train-iters 2 --calibrate --save-cost-file", tmp_path / "fitted.json")
    tuned = run("tuned", saved, "--train-iters 4")
    assert [record["cost_revision"] for record in plain + tuned] == [0] * 4 + [1] * 4
    assert [r["loss"] for r in tuned] == pytest.approx([r["loss"] for r in plain], rel=1e-9)
    assert load_cost_file(tmp_path / "fitted.json") != DEAR_RINGS


def follow_revisions(source, iterations=None, gate=None):
    """Trains on nothing, far faster than the first constants predict; rank 1 is slow at it.

    Without `iterations` it calibrates. Fits run beside the loop, so that goes on until 8 steps
    have run on fitted constants.
    """
    add = Revisions.add

    def add_then_pause(self, *args):
        add(self, *args)
        if gate and not gate.exists():  # announced on all ranks, but no stream is open for it yet
            gate.with_suffix(f".{dist.get_rank()}").touch()
            while not gate.exists():
                time.sleep(0.01)

    history = []
    source = SchedulerClient(source, timeout_seconds=150) if isinstance(source, str) else source
    options = {"batch": {"global_batch_size": 12}, "train_iters": iterations or 2000, "cap": 24}
    stopwatch = SimpleNamespace(seconds=lambda: 0.002 + 0.02 * dist.get_rank())
    with (
        mock.patch.object(Revisions, "add", add_then_pause),
        make_loader(source, calibrate=not iterations, **options) as loader,
    ):
        for step in loader:
            step._stopwatches = dict.fromkeys(step._stopwatches, stopwatch)
            time.sleep(0.02)  # which leaves the cores to the fit
            rows = own_rows(step.microbatches)
            history.append((step.cost_revision, step.summary.predicted_seconds, rows))
            dist.barrier()
            if sum(revision > 0 for revision, *_ in history) == 8:
                break
    return history


def assert_in_agreement(ranks, source, histories):
    unchanged = ranks.run(2, follow_revisions, source, len(histories[0]))
    first, second = ([entry[:2] for entry in history] for history in histories)
    assert first == second
    revisions = [revision for revision, _ in first]
    assert revisions == sorted(revisions)
    assert (revisions[0], revisions[-1] > 0) == (0, True)
    for at in range(len(first)):
        rows, expected = (sorted(a[at][2] + b[at][2]) for a, b in (histories, unchanged))
        assert rows == expected


def test_ranks_adopt_revisions_together_with_no_service(ranks, tmp_path):
    job_flags(tmp_path, DOCUMENTS, cap=24)
    data = tmp_path / "data.arrow"
    assert_in_agreement(ranks, data, ranks.run(2, follow_revisions, data))


@pytest.mark.slow
def test_a_service_killed_during_an_adoption_parts_no_ranks(ranks, tmp_path):
    job_flags(tmp_path, DOCUMENTS, cap=24)
    gate = tmp_path / "gate"
    with ServiceProcess(tmp_path / "data.arrow") as service, ThreadPoolExecutor(1) as pool:
        unchanged = ranks.run(2, follow_revisions, service.address, 30)
        assert {revision for history in unchanged for revision, *_ in history} == {0}
        with SchedulerClient(service.address) as client:
            stats = eventually(client.stats, lambda s: s["replicas"][0]["jobs"][0]["slow_ranks"])
        (job,) = stats["replicas"][0]["jobs"]
        assert job["fit"]["cost"]["per_hop"] < DEAR_RINGS.per_hop
        assert [slow["world_rank"] for slow in job["slow_ranks"]] == [1]
        assert "slower than its work predicts" in text_of(render(stats))

        running = pool.submit(ranks.run, 2, follow_revisions, service.address, None, gate)
        while not running.done() and len(list(tmp_path.glob("gate.*"))) < 2:
            time.sleep(0.01)
        service.kill()
        gate.touch()
        service.start()
        assert_in_agreement(ranks, service.address, running.result())


def text_of(renderable):
    console = Console(width=200)
    with console.capture() as captured:
        console.print(renderable)
    return captured.get()


def windows_reported(path):
    cost = replace(DEAR_RINGS, window=4, window_per_token_squared=1e-9)
    spec = JobSpec(BatchSpec(global_batch_size=2), Topology(2, max_tokens_per_rank=24), cost)
    with Loader(spec, [DataSource(str(path))], train_iters=1) as loader:
        for step in loader:
            list(step)
            return [(t.window_squares, t.halo_tokens) for t in step.progress().microbatches]


def test_timings_describe_their_packs_windows(ranks, tmp_path):
    job_flags(tmp_path, make_documents([40, 40]), cap=24)
    in_window = 2 * 4 * 40 - 4 * 4
    assert ranks.run(2, windows_reported, tmp_path / "data.arrow") == [[(in_window, 2 * 4)] * 2] * 2
