"""What an operator asks of a run while it goes on: saves, commands, bad batches and its status."""

import json
import math
import shutil
import signal
import time
from collections import UserString
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from tests.service.support import eventually
from tests.service_process import ServiceProcess
from tests.training.harness import read_metrics, write_dataset
from tests.training.test_long_runs import DOCUMENTS, Job, run_logged
from trainer.app import loop
from trainer.app.optimizer import Optimizer
from trainer.loader.skipping import IterationSet
from trainer.loader.status import StatusTracker


@pytest.fixture
def job(ranks, tmp_path):
    return Job(ranks, tmp_path)


def run_with_bad_gradients(argv, iterations):
    update = Optimizer.step

    def step(self, iteration):
        if iteration in iterations:
            self._gradients.parameters[0].grad.fill_(math.inf)
        return update(self, iteration)

    with mock.patch.object(Optimizer, "step", step):
        return run_logged(argv)


def test_bad_batches_are_passed_over_up_to_a_limit_that_outlasts_a_requeue(job, ranks, tmp_path):
    def run(*flags):
        argv = job.flags(
            "--max-non-finite-batches 2 --save-interval 1 --keep-checkpoints 1", *flags
        )
        (fault, log), (other, _) = ranks.run(2, run_with_bad_gradients, argv, {1, 2, 4})
        assert fault == other
        return fault, log

    fault, log = run("--train-iters 2")
    assert fault is None and "iteration 1, so its 2 samples with 57 tokens are passed over" in log
    assert job.checkpoints == ["1", "2"]  # the weights were under suspicion, so nothing was deleted
    fault, log = run()
    assert "iteration 2, so" in log and "(2 of --max-non-finite-batches 2)" in log
    assert "at iteration 4, and the run has used up" in fault and "on iterations 1-2" in fault
    assert run("--max-non-finite-batches 3")[0] is None

    (tmp_path / "asked").mkdir()
    asked = Job(ranks, tmp_path / "asked")
    assert asked.run("--skip-iterations 1-2,4") is None
    ours, theirs = (read_metrics(each.folder / "m.jsonl") for each in (job, asked))
    assert [record["iteration"] for record in ours if record["grad_norm"] is None] == [1, 2, 4]
    assert ours[-1]["non_finite_batches"] == 3
    for key in ("loss", "grad_norm", "skipped_iterations", "skipped_tokens", "trained_tokens"):
        assert ours[-1][key] == theirs[-1][key]
    assert ours[-1]["trained_tokens"] == 43 + 24 + 73


def run_with_request(argv, file, iteration):
    train_step = loop._train_step

    def step(run, step):
        if (dist.get_rank(), step.iteration) == (0, iteration):
            file.touch()
        return train_step(run, step)

    with mock.patch.object(loop, "_train_step", step):
        return run_logged(argv)[0]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        pytest.param(
            "--async-save --valid-data-path DATA --eval-interval 3", marks=pytest.mark.slow
        ),
    ],
)
def test_a_file_asks_for_one_checkpoint_and_training_goes_on(job, flags):
    argv = job.flags(flags.replace("DATA", str(job.folder / "data.arrow")))
    assert job.ranks.run(2, run_with_request, argv, job.saved / "save-now", 2) == [None] * 2
    assert job.checkpoints == ["3", "6"]
    losses = job.losses
    assert job.run("--load", job.saved / "iter_0000003", "--save", job.folder / "again") is None
    assert job.losses == losses and len(losses) == 6


def test_pruning_keeps_milestones_also_in_later_launches(job):
    every = "--save-interval 1 --keep-checkpoints 1"
    milestones = "--save-retain-interval 3 --keep-checkpoints 1 --skip-iterations 2"
    assert job.run(milestones, "--save-interval 2 --train-iters 7 --async-save") is None
    assert job.checkpoints == ["4", "6", "7"]  # iteration 2 was skipped, so there is no third
    assert job.run(every, "--train-iters 8") is None
    (job.saved / "iter_0000004/keep").unlink()
    (job.saved / "iter_0000008/keep").touch()
    assert job.run(every, "--train-iters 10") is None
    assert job.checkpoints == ["10", "6", "7", "8"]


def command(text):
    """`words` would split a string at its spaces."""
    return UserString(f"--after-save-command={text}")


def test_a_slow_command_gets_every_checkpoint_whole_and_holds_up_no_step(job, tmp_path):
    # It cannot end before the last checkpoint exists, so training must not wait for it.
    script = f"""
        until [ -d "{job.saved}/iter_0000006" ]; do sleep 0.05; done
        cp "$DYNCP_CHECKPOINT/dyncp.json" "{tmp_path}/copy-$DYNCP_ITERATION$RANK"
        [ $DYNCP_ITERATION != 4 ] || exit 3"""
    assert job.run("--save-interval 2 --keep-checkpoints 1 --async-save", command(script)) is None
    copies = {path.name: json.loads(path.read_text()) for path in tmp_path.glob("copy-*")}
    assert {n: copy["loader"]["iteration"] for n, copy in copies.items()} == {
        f"copy-{n}": n for n in (2, 4, 6)
    }
    assert f"ended with status 3 for {job.saved}/iter_0000004" in job.log
    assert "--after-save-command failed for iter_0000004" in job.log


def test_the_next_launch_runs_a_failed_command_again_for_the_checkpoints_that_remain(job, tmp_path):
    assert job.run(command("exit 20"), "--save-interval 1 --train-iters 2") is None
    shutil.rmtree(job.saved / "iter_0000001")
    assert job.run(command(f"echo $DYNCP_ITERATION >> {tmp_path}/done"), "--train-iters 3") is None
    assert (tmp_path / "done").read_text() == "2\n3\n" and not list(job.saved.glob(".*"))


def has_ended(pid_file):
    pid = int(pid_file.read_text())
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_command_that_hangs_is_killed_with_its_children(job, tmp_path):
    hangs = command(f"sleep 600 & echo $! > {tmp_path}/pid; wait")
    assert job.run(hangs, "--train-iters 1 --after-save-timeout-minutes 0.02") is None
    assert "was killed at --after-save-timeout-minutes 0.02" in job.log
    eventually(lambda: has_ended(tmp_path / "pid"))


def run_deaf_by_default(argv):
    """SIGTERM must not end a shared rank at a moment when the trainer has no handler for it."""
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        return run_logged(argv)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_command_that_a_signal_cuts_short_runs_again_at_the_next_launch(job, tmp_path):
    # $PPID is rank 0.
    endless = command(f"echo $$ > {tmp_path}/pid; while kill -TERM $PPID; do sleep 0.2; done")
    (fault, log), _ = job.ranks.run(2, run_deaf_by_default, job.flags(endless, "--train-iters 1"))
    assert fault is None and "has not finished for iter_0000001" in log
    eventually(lambda: has_ended(tmp_path / "pid"))
    record = command(f"echo $DYNCP_ITERATION >> {tmp_path}/done")
    assert job.run(record, "--train-iters 2") is None
    assert (tmp_path / "done").read_text() == "1\n2\n"


def test_the_stats_have_the_loss_and_the_tokens_of_all_launches(job):
    data = write_dataset(job.folder / "data.arrow", DOCUMENTS)
    with ServiceProcess(data) as service, SchedulerClient(service.address) as client:
        for name, flags in (("a", "--train-iters 2"), ("b", "--new-stage --global-batch-size 1")):
            argv = job.flags(
                flags, "--run-name", name, "--valid-data-path", data, serve=service.address
            )
            assert job.ranks.run(2, run_logged, argv)[0][0] is None
        (stats,) = (j for j in client.stats()["replicas"][0]["jobs"] if j["run_name"] == "b")
    last = read_metrics(job.folder / "m.jsonl")[-1]
    tokens = sum(len(tokens) for tokens, _ in DOCUMENTS[:8])
    losses = {name: last[name] for name in ("loss", "valid_loss")}
    assert stats["status"] == losses | {"tokens": tokens, "iterations": 6, "seconds_left": None}


def test_the_time_left_counts_pauses_and_leaves_out_skipped_iterations():
    tracker = StatusTracker(100, IterationSet.parse("0-5,20-29,95-200"))
    with mock.patch.object(time, "monotonic", side_effect=[50.0, 52.0, 60.0]):
        statuses = [
            tracker.after({"iteration": n, "step_seconds": seconds, "loss": loss})
            for n, seconds, loss in ((10, 30.0, 4.0), (11, 2.0, 3.0), (12, 2.0, math.nan))
        ]
    assert [each.seconds_left for each in statuses] == [30 * 74, 2 * 73, 5 * 72]
    assert [each.loss for each in statuses] == [4, 3, 3]
