"""What meets a run that lasts for weeks: signals, damaged checkpoints, bad rows and full disks."""

import json
import math
import os
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from scheduler_service.client import SchedulerClient
from scheduler_service.output_locks import LOCK_FILE
from tests.lock_holder import held_elsewhere
from tests.service_process import ServiceProcess
from tests.training.harness import (
    SMALL,
    Torchrun,
    job_flags,
    make_documents,
    read_metrics,
    run_training,
    words,
    write_dataset,
)
from trainer.app import loop
from trainer.app.optimizer import Optimizer
from trainer.loader import Loader

DOCUMENTS = make_documents([40, 3, 17, 40, 9, 31, 2, 22, 14, 5, 28, 45])


def run_logged(argv, signalled=None):
    """On a rank: the fault and the warnings. `signalled` is (rank, iteration, signal)."""
    train_step = loop._train_step

    def step_under_fire(run, step):
        if signalled and signalled[:2] == (dist.get_rank(), step.iteration):
            os.kill(os.getpid(), signalled[2])
        return train_step(run, step)

    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGUSR1)}
    with (
        mock.patch.object(loop, "_train_step", step_under_fire),
        mock.patch("logging.root.handlers", []),  # a library may have added one in an earlier test
        mock.patch("logging.lastResort", mock.Mock(level=30)) as handler,
    ):
        fault = run_training(argv)
    for each, before in handlers.items():
        signal.signal(each, before)
    return fault, "\n".join(call.args[0].getMessage() for call in handler.handle.mock_calls)


class Job:
    """One command line that serves the first launch and every requeue."""

    def __init__(self, ranks, folder):
        self.ranks, self.folder, self.saved = ranks, folder, folder / "saved"

    def flags(self, *more, serve=None):
        job = job_flags(self.folder, DOCUMENTS, cap=24, batch=2, serve=serve)
        own = [
            "--save",
            self.saved,
            "--load",
            self.saved,
            "--metrics-file",
            self.folder / "m.jsonl",
        ]
        return words(job, SMALL, own, "--no-shuffle --train-iters 6", *more)

    def run(self, *more, signalled=None):
        """The fault that all ranks end in, if any. Rank 0's warnings go to `log`."""
        (fault, self.log), (other, _) = self.ranks.run(2, run_logged, self.flags(*more), signalled)
        assert (fault is None) == (other is None)
        return fault

    @property
    def losses(self):
        return {r["iteration"]: r["loss"] for r in read_metrics(self.folder / "m.jsonl")}

    @property
    def checkpoints(self):
        names = (path.name for path in self.saved.iterdir() if path.name != "wandb-run-id")
        return sorted(re.sub("iter_0*", "", name) for name in names)


@pytest.fixture
def job(ranks, tmp_path):
    return Job(ranks, tmp_path)


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    job = Job(ranks, tmp_path_factory.mktemp("unbroken"))
    assert job.run("--save-interval 2") is None
    return job


def test_a_signal_to_one_rank_or_a_time_limit_saves_the_last_finished_step(job, unbroken):
    assert job.run("--save-interval 1000", signalled=(1, 1, signal.SIGTERM)) is None
    assert job.checkpoints == ["2"]
    assert "stopped before iteration 2, as rank 1 got SIGTERM; resume with --load" in job.log
    assert job.run("--save-interval 3 --async-save", signalled=(0, 2, signal.SIGUSR1)) is None
    assert job.checkpoints == ["2", "3"]
    assert job.run("--exit-duration-in-mins 1e-7") is None
    assert "3, as rank 0 reached --exit-duration-in-mins; resume with the same command" in job.log
    assert job.run() is None
    assert job.losses == unbroken.losses


def test_saves_in_the_background_hold_their_own_iteration_and_old_ones_go(job, unbroken):
    (aside := job.saved / "iter_0000001.damaged").mkdir(parents=True)
    assert job.run("--save-interval 1 --async-save --keep-checkpoints 3") is None
    assert job.checkpoints == ["1.damaged", "4", "5", "6"] and aside.exists()
    for name in ("iter_0000005", "iter_0000006"):
        shutil.rmtree(job.saved / name)
    assert job.run() is None
    assert job.losses == unbroken.losses


def test_pruning_leaves_what_a_link_points_to(job, unbroken):
    job.saved.mkdir()
    (job.saved / "iter_0000004").symlink_to(unbroken.saved / "iter_0000004")
    assert job.run("--keep-checkpoints 1") is None
    assert job.checkpoints == ["6"]
    assert (unbroken.saved / "iter_0000004" / "dyncp.json").exists()


def test_a_signal_is_answered_while_iterations_are_passed_over(job):
    flags = "--train-iters 100000000 --skip-iterations 2-99999990"
    for _ in range(2):  # the second launch begins inside the span
        assert job.ranks.run(2, run_signalled_when_skipping, job.flags(flags)) == [None, None]
    first, second = sorted(map(int, job.checkpoints))
    assert 2 < first < second < 100 and list(job.losses) == [0, 1]
    state = json.loads((job.saved / f"iter_{second:07d}" / "dyncp.json").read_text())["loader"]
    assert state["skipped"]["iterations"] == f"2-{second - 1}"


def run_signalled_when_skipping(argv):
    def signal_rank_1(*_):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch("trainer.loader.loader._log.warning", signal_rank_1):
        return run_logged(argv)[0]


@pytest.mark.parametrize("flag", ["--save", "--metrics-file"])
def test_a_second_job_is_refused_before_it_touches_anything(job, unbroken, flag):
    shutil.copytree(unbroken.saved, job.saved)
    (job.saved / "iter_0000006" / "dyncp.json").write_text("")  # which a resume would set aside
    (job.saved / "iter_0000007.partial").mkdir()
    shutil.copy(unbroken.folder / "m.jsonl", job.folder)
    place = {"--save": job.saved, "--metrics-file": job.folder / "m.jsonl"}[flag]
    with held_elsewhere(place) as holder:
        fault = job.run()
    assert f"{flag} {place} is in use by another job, process {holder.pid} on " in fault
    assert job.losses == unbroken.losses
    assert [name for name in job.checkpoints if name != LOCK_FILE] == ["2", "4", "6", "7.partial"]


def run_and_lose_the_lock(argv, saved, successor):
    """During iteration 3 the lock file vanishes, and a `successor` leaves its checkpoint."""
    train_step = loop._train_step

    def step(run, step):
        if step.iteration == 3 and dist.get_rank() == 0:
            (saved / LOCK_FILE).unlink()
            if successor:
                shutil.copytree(successor, saved / successor.name)
        return train_step(run, step)

    with mock.patch.object(loop, "_train_step", step):
        return run_training(argv)


def test_a_job_that_was_overtaken_writes_and_deletes_no_checkpoint(job, unbroken):
    argv = job.flags("--save-interval 2 --keep-checkpoints 1")
    successor = unbroken.saved / "iter_0000006"
    for fault in job.ranks.run(2, run_and_lose_the_lock, argv, job.saved, successor):
        assert f"has taken over --save {job.saved}" in fault
    assert job.checkpoints == ["2", "6"]

    shutil.rmtree(job.saved)  # A lock file that is merely deleted costs nothing.
    assert job.ranks.run(2, run_and_lose_the_lock, argv, job.saved, None) == [None, None]
    assert job.checkpoints == ["6"]


def run_spoiled(argv, what, iteration):
    """Rank 1's gradient turns NaN in that iteration, or its update leaves a weight as `what`."""
    update = Optimizer.step

    def step(optimizer, number):
        weight = list(optimizer._parameters.values())[-1]
        is_due = number == iteration
        if is_due and what == "gradient" and dist.get_rank() == 1:
            weight.grad.fill_(math.nan)
        result = update(optimizer, number)
        if is_due and what != "gradient":
            with torch.no_grad():
                weight.fill_(what)
        return result

    with mock.patch.object(Optimizer, "step", step):
        return run_training(argv)


def spoil(job, what, iteration, *flags):
    fault, other = job.ranks.run(2, run_spoiled, job.flags(*flags), what, iteration)
    assert fault == other and fault.startswith("DivergenceError")
    return fault


def test_a_gradient_that_is_not_finite_loses_no_step(job, unbroken):
    fault = spoil(job, "gradient", 3, "--save-interval 2 --async-save --keep-checkpoints 1")
    assert re.search("norm is nan at iteration 3; .* saved as .*iter_0000003.*iterations 3$", fault)
    assert job.checkpoints == ["2", "3"] and "resume from iter_0000002 with a lower --lr" in fault
    assert job.run() is None
    assert job.losses == unbroken.losses


HUGE = 1e308  # finite, but the logits are not


@pytest.mark.parametrize(
    ("value", "iteration", "flags", "left", "message"),
    [
        (math.nan, 5, "", ["4"], "before iteration 6 are not finite"),
        (math.inf, 3, "--async-save", ["2"], "before iteration 4 are not finite"),
        (math.nan, 2, "", ["2"], "at iteration 3, and the weights before iteration 3 are not"),
        (HUGE, 3, "", ["2", "4"], "norm is nan at iteration 4"),
        (HUGE, 5, "", ["4", "6.diverged"], "set aside as .*; resume from .*iter_0000004"),
        (HUGE, 5, "--valid-data-path DATA", ["4", "6.diverged"], "the loss is not finite"),
    ],
)
def test_ruined_weights_never_displace_sound_ones(job, value, iteration, flags, left, message):
    flags = flags.replace("DATA", str(job.folder / "data.arrow"))
    fault = spoil(job, value, iteration, "--save-interval 2 --keep-checkpoints 1", flags)
    assert re.search(message, fault)
    assert job.checkpoints == left
    lines = (job.folder / "m.jsonl").read_text().splitlines()
    last = [json.loads(line, parse_constant=pytest.fail) for line in lines][-1]
    assert last.get("valid_loss", "absent") == (None if "valid" in flags else "absent")


def test_a_resume_says_which_settings_of_the_optimizer_changed(job):
    assert job.run("--train-iters 1") is None
    assert job.run("--train-iters 2") is None and not job.log
    assert job.run("--train-iters 3 --weight-decay 0.5 --adam-beta2 0.99 --clip-grad 0") is None
    assert job.log.endswith(
        "--weight-decay was 0.01 and is now 0.5; --adam-beta2 was 0.95 and is now 0.99; "
        "--clip-grad was 1.0 and is now 0.0"
    )


def test_a_batch_without_targets_has_no_loss_and_a_run_of_them_says_so(job):
    empty = make_documents([5, 9, 4, 7], supervised=0)
    write_dataset(job.folder / "data.arrow", [*empty, ([1, 2], [True] * 2), ([3], [True])])
    valid = "--valid-data-path", write_dataset(job.folder / "valid.arrow", empty)
    assert job.run("--train-iters 2 --mtp-num-layers 1", *valid) is None
    assert "none of the 2 batches had a target, so the model has learned nothing" in job.log
    assert job.run("--train-iters 3 --mtp-num-layers 1", *valid, job.folder / "data.arrow") is None
    assert not job.log
    first, second, third = read_metrics(job.folder / "m.jsonl")
    assert first["loss"] is second["loss"] is second["valid_loss"] is second["mtp_1_loss"] is None
    assert third["loss"] > 0 and third["mtp_1_loss"] is third["valid.arrow/valid_loss"] is None
    assert third["valid_loss"] == third["data.arrow/valid_loss"] > 0


def zero_4_kib(folder):
    with max(folder.glob("*.distcp"), key=os.path.getsize).open("r+b") as file:
        file.seek(os.fstat(file.fileno()).st_size // 3)
        file.write(bytes(4096))


def edit_manifest(change):
    def edit(folder):
        manifest = json.loads((folder / "dyncp.json").read_text())
        change(manifest)
        (folder / "dyncp.json").write_text(json.dumps(manifest))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (zero_4_kib, "distcp does not match its checksum"),
        (lambda folder: (folder / "dyncp.json").write_text(""), "dyncp.json is empty or garbled"),
        (lambda folder: (folder / ".metadata").unlink(), ".metadata is missing"),
        (edit_manifest(lambda m: m["loader"].pop("batch")), "dyncp.json has no 'batch'"),
        (edit_manifest(lambda m: m["loader"].update(iteration=5)), "does not match its checksum"),
    ],
)
def test_a_requeue_sets_a_damaged_checkpoint_aside(job, unbroken, damage, message):
    shutil.copytree(unbroken.saved, job.saved)
    damage(job.saved / "iter_0000006")
    assert job.run("--keep-checkpoints 1") is None
    assert message in job.log and "iter_0000004 takes its place" in job.log
    assert job.losses == {n: unbroken.losses[n] for n in (4, 5)}
    assert job.checkpoints == ["6", "6.damaged"]


def test_damage_never_starts_a_run_afresh_or_changes_another_runs_folder(job, unbroken, tmp_path):
    shutil.copytree(unbroken.saved, job.saved)
    zero_4_kib(job.saved / "iter_0000006")
    assert f"the one before is --load {job.saved}/iter_0000004" in job.run("--save", tmp_path / "b")
    zero_4_kib(job.saved / "iter_0000004")
    zero_4_kib(job.saved / "iter_0000002")
    assert "has no sound checkpoint" in job.run()
    assert job.checkpoints == ["2", "4", "6"]


def test_damage_to_format_1_is_noticed_too(ranks, tmp_path):
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    zero_4_kib(stored / "iter_0000002")
    flags = (stored / "flags.txt").read_text()
    (fault,) = ranks.run(
        1, run_training, words(flags, "--data-path", stored / "data.arrow", "--load", stored)
    )
    assert "__0_0.distcp is cut short or garbled" in fault


def with_a_bad_token(folder):
    documents = [(list(tokens), mask) for tokens, mask in DOCUMENTS]
    documents[5][0][3] = 999
    write_dataset(folder / "data.arrow", documents)


def test_a_bad_batch_can_be_skipped_and_is_counted(job, unbroken):
    with_a_bad_token(job.folder)
    fault = job.run("--skip-iterations 70")
    assert re.search("row 5 holds token id 999.*changed-data.* --skip-iterations 2,70$", fault)
    assert job.checkpoints == ["2"]
    assert job.run("--skip-iterations 2,4-5,70 --save-interval 3") is None
    assert list(job.losses) == [0, 1, 3]
    assert read_metrics(job.folder / "m.jsonl")[-1]["skipped_tokens"] == 9 + 31
    assert job.checkpoints == ["2", "6"]
    state = json.loads((job.saved / "iter_0000006" / "dyncp.json").read_text())["loader"]
    assert state["skipped"] == {"iterations": "2,4-5", "samples": 6, "tokens": 40 + 19 + 73}


def test_a_run_goes_on_after_its_bad_row_is_repaired(job, unbroken):
    with_a_bad_token(job.folder)
    assert "row 5 holds token id 999" in job.run()
    write_dataset(job.folder / "data.arrow", DOCUMENTS[:5] + DOCUMENTS[6:])
    assert re.search("had 12 usable rows and has 11.*repeats some rows", job.run())
    write_dataset(job.folder / "data.arrow", DOCUMENTS)
    assert re.search("data.arrow.*keeps its rows.*--allow-changed-data", job.run())
    assert job.run("--allow-changed-data") is None
    assert job.losses == unbroken.losses


def test_a_full_disk_under_the_metrics_ends_in_one_line_and_a_save(job):
    fault = job.run("--metrics-file /dev/full")
    assert "cannot write the metrics to /dev/full (No space left on device); make room" in fault
    assert job.checkpoints == ["1"]


def run_with_a_full_board(argv, board):
    """On a rank: the fault, and how many tracebacks threads have printed."""
    train_step = loop._train_step

    def fill(run, step):
        for events in board.iterdir() if step.iteration == 0 else ():
            (board.parent / "full").symlink_to("/dev/full")
            (board.parent / "full").replace(events)
        return train_step(run, step)

    with mock.patch.object(loop, "_train_step", fill), mock.patch("threading.excepthook") as hook:
        return run_training(argv), hook.call_count


def test_a_full_disk_under_tensorboard_ends_in_one_line_and_a_save(job, tmp_path):
    board = tmp_path / "board"
    argv = job.flags("--train-iters 1000 --max-seqlen-per-dp-cp-rank 48 --tensorboard-dir", board)
    ((fault, tracebacks),) = job.ranks.run(1, run_with_a_full_board, argv, board)
    assert "board (No space left on device); make room" in fault and not tracebacks
    assert job.checkpoints == [str(len(job.losses))]


def test_a_save_that_fails_in_the_background_stops_the_run(job):
    argv = job.flags("--train-iters 1000 --save-interval 2 --async-save")
    for fault in job.ranks.run(2, run_with_a_blocked_save, argv, job.saved):
        assert "cannot write" in fault and "iter_0000002" in fault
    assert len(job.losses) <= 4


def run_with_a_blocked_save(argv, saved):
    train_step = loop._train_step

    def block(run, step):
        (saved / f"iter_0000002.{run.loader.run_id}.partial").touch()
        return train_step(run, step)

    with mock.patch.object(loop, "_train_step", block):
        return run_training(argv)


def test_several_validation_sets_are_reported_apart_and_together(job, tmp_path):
    sets = {"a.arrow": make_documents([9, 30], seed=1), "b.arrow": make_documents([7] * 3, seed=2)}
    paths = [write_dataset(tmp_path / name, documents) for name, documents in sets.items()]
    write_dataset(tmp_path / "both.arrow", sets["a.arrow"] + sets["b.arrow"])
    records = []
    for given in (paths, [tmp_path / "both.arrow"], paths[1:]):
        shutil.rmtree(job.saved, ignore_errors=True)
        assert job.run("--train-iters 1 --valid-data-path", given) is None
        records += read_metrics(tmp_path / "m.jsonl")
    assert records[0]["valid_loss"] == pytest.approx(records[1]["valid_loss"], rel=1e-12)
    assert records[0]["b.arrow/valid_loss"] == records[2]["valid_loss"]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def trained(job):
    path = job.folder / "m.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def run_signalled_when_starved(argv, up):
    """Rank 1 gets its signal once a step has failed to arrive within half a second."""
    wait = Loader.wait

    def wait_then_signal(loader, seconds):
        ready = wait(loader, seconds)
        if not ready and seconds and dist.get_rank() == 1 and not up.exists():
            os.kill(os.getpid(), signal.SIGUSR1)
        return ready

    with mock.patch.object(Loader, "wait", wait_then_signal):
        return run_logged(argv)


def test_a_signal_is_answered_while_the_service_is_down(job):
    job.flags()
    (up := job.folder / "up").touch()
    with ThreadPoolExecutor(1) as pool, ServiceProcess(job.folder / "data.arrow") as service:
        argv = job.flags(
            "--train-iters 100000 --scheduler-timeout 400 --run-name nightly", serve=service.address
        )
        training = pool.submit(job.ranks.run, 2, run_signalled_when_starved, argv, up)
        try:
            wait_for(lambda: trained(job) or training.done())
            with SchedulerClient(service.address) as client:
                (stats,) = client.stats()["replicas"][0]["jobs"]
        finally:
            service.kill()
            up.unlink()
        assert [fault for fault, _ in training.result()] == [None, None]
    assert job.checkpoints == [str(trained(job))]
    assert stats["run_name"] == "nightly"


@pytest.mark.slow
def test_sigterm_to_torchrun_keeps_every_finished_step(job):
    with Torchrun(
        2,
        job.flags("--train-iters 100000 --save-interval 100000 --log-interval 1000"),
        program=("-m", "dyncp.train"),
    ) as torchrun:
        wait_for(lambda: trained(job) >= 50 or torchrun.poll() is not None)
        torchrun.terminate()
        output, _ = torchrun.communicate()
    assert job.checkpoints == [str(trained(job))], output
    assert "got SIGTERM; resume with --load" in output


@pytest.mark.slow
def test_a_frozen_rank_is_one_line_on_the_other(job):
    more = "--train-iters 100000 --log-interval 1000 --distributed-timeout-minutes 0.4"
    with Torchrun(2, job.flags(more)) as torchrun:
        wait_for(lambda: trained(job) or torchrun.poll() is not None)
        frozen = max(
            psutil.Process(torchrun.pid).children(), key=lambda p: p.environ().get("RANK", "")
        )
        frozen.suspend()
        try:
            lines = []
            for line in torchrun.stdout:
                lines.append(line)
                if "error:" in line or "Traceback" in line:
                    break
        finally:
            frozen.kill()
    assert re.match(r"rank 0: error: .*(another rank|another is not)", lines[-1]), lines


def run_offline(argv):
    import wandb

    with mock.patch.dict(os.environ, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"):
        try:
            return run_training(argv)
        finally:
            wandb.teardown()


@pytest.mark.slow
def test_weights_and_biases_gets_every_loss_in_one_run_for_each_save_folder(job, tmp_path):
    def launch(name, *flags):
        argv = job.flags("--wandb-project long-runs --run-name nightly", *flags)
        argv += words("--wandb-save-dir", tmp_path / name)
        (tmp_path / name).mkdir()
        assert job.ranks.run(2, run_offline, argv) == [None, None]
        (stored,) = (tmp_path / name).glob("wandb/offline-run-*/*.wandb")
        return stored

    first, second = launch("first", "--train-iters 3"), launch("second")
    contents = first.read_bytes() + second.read_bytes()
    assert b"nightly" in contents and b"global-batch-size" in contents
    assert b"loss_by_position/1-127" in contents
    assert all(repr(loss).encode() in contents for loss in job.losses.values())
    branch = launch("branch", "--train-iters 7 --save", tmp_path / "other")
    assert first.name == second.name != branch.name  # each has its run's id


@pytest.mark.slow
def test_a_signal_that_ends_the_helper_of_weights_and_biases_loses_no_step(job, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    more = "--train-iters 100000 --log-interval 1000 --wandb-project long-runs --wandb-save-dir"
    with Torchrun(1, job.flags(more, job.folder, "--max-seqlen-per-dp-cp-rank 48")) as torchrun:
        wait_for(lambda: trained(job) or torchrun.poll() is not None)
        (rank,) = psutil.Process(torchrun.pid).children()
        for helper in rank.children():
            helper.kill()
        then = trained(job)
        wait_for(lambda: trained(job) > then + 10 or torchrun.poll() is not None)
        rank.terminate()
        output, _ = torchrun.communicate()
    assert (torchrun.returncode, job.checkpoints) == (0, [str(trained(job))]), output
    assert output.count("Weights & Biases has stopped") == 1 and "Traceback" not in output, output
