"""The real `dyncp serve` and the real trainer, as processes."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from scheduler_service.client import SchedulerClient
from tests.service_process import ServiceProcess, free_address
from tests.training.harness import (
    SMALL,
    job_flags,
    make_documents,
    read_metrics,
    run_training,
    torchrun,
    words,
    write_dataset,
)
from trainer.app import loop

DOCUMENTS = make_documents([90, 3, 17, 40, 9, 21, 1, 22, 14, 5, 18, 45, 47, 20, 23, 19, 16])


def flags(folder, name, iterations, serve=None):
    job = job_flags(folder, DOCUMENTS, cap=48, batch=9, serve=serve)
    job += [word for word in SMALL if word != "--fp64"]
    return words(job, "--device cpu --train-iters", iterations, "--metrics-file", folder / name)


def losses(path):
    return [record["loss"] for record in read_metrics(path)]


def test_torchrun_with_the_service_equals_planning_in_process(ranks, tmp_path):
    assert ranks.run(2, run_training, flags(tmp_path, "local", 6)) == [None] * 2
    with ServiceProcess(tmp_path / "data.arrow") as service:
        status, output = torchrun(2, flags(tmp_path, "served", 6, service.address))
        with SchedulerClient([service.address]) as client:
            (job,) = client.stats()["replicas"][0]["jobs"]
    assert status == 0, output
    assert losses(tmp_path / "served") == losses(tmp_path / "local")
    records = read_metrics(tmp_path / "served")
    assert {size for record in records for size in record["tokens_by_cp_size"]} == {"1", "2"}
    assert all(record["grad_norm"] > 0 and record["step_seconds"] > 0 for record in records)
    assert "attention backend: torch" in output
    assert job["completed_iterations"] == 6


@pytest.mark.slow
def test_a_validation_stream_from_the_service_leaves_training_alone(ranks, tmp_path):
    assert ranks.run(2, run_training, flags(tmp_path, "plain", 4)) == [None] * 2
    held_out = write_dataset(tmp_path / "held.arrow", make_documents([30, 7, 12] * 4, seed=1))
    local = words(flags(tmp_path, "local", 4), "--eval-interval 2 --valid-data-path", held_out)
    assert ranks.run(2, run_training, local) == [None] * 2
    with ServiceProcess(tmp_path / "data.arrow", held_out) as service:
        served = flags(tmp_path, "served", 4, service.address)
        served += words("--dataset data --eval-interval 2 --valid-dataset held")
        assert ranks.run(2, run_training, served) == [None] * 2
    assert losses(tmp_path / "served") == losses(tmp_path / "plain")
    ours, expected = (
        [record["valid_loss"] for record in read_metrics(tmp_path / name)[1::2]]
        for name in ("served", "local")
    )
    assert ours == expected


def train_at_the_pace_of(gate, argv):
    """Each iteration waits until the test has allowed it, so that kills land all over the run."""
    step = loop._train_step

    def paced(run, current):
        while current.iteration >= gate.stat().st_size:
            time.sleep(0.01)
        return step(run, current)

    with mock.patch.object(loop, "_train_step", paced):
        return run_training(argv)


@pytest.mark.slow
def test_kills_of_the_service_change_no_bit_of_any_loss(ranks, tmp_path):
    kills, per_kill = 5, 8  # more than a rank has in hand, so that it needs each new process
    iterations = (kills + 2) * per_kill
    assert ranks.run(2, run_training, flags(tmp_path, "unbroken", iterations)) == [None] * 2
    (gate := tmp_path / "gate").write_bytes(b".")
    metrics, chance = tmp_path / "killed", random.Random(0)
    service = ServiceProcess(tmp_path / "data.arrow", "--lookahead", 1)
    argv = words(flags(tmp_path, "killed", iterations, service.address), "--scheduler-timeout 150")
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(ranks.run, 2, train_at_the_pace_of, gate, argv)
        with service:  # it starts after the ranks
            for kill in range(1, kills + 1):
                gate.write_bytes(b"." * (kill * per_kill + 1))
                moment = (kill - 1) * per_kill + chance.randint(1, per_kill)
                while not training.done() and not (
                    metrics.exists() and metrics.read_text().count("\n") >= moment
                ):
                    time.sleep(0.005)
                time.sleep(chance.random() * 0.02)
                service.restart(wait=False)
            gate.write_bytes(b"." * iterations)
            assert training.result() == [None] * 2
    assert losses(metrics) == losses(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_service_that_stays_down_ends_the_run_with_a_checkpoint(ranks, tmp_path):
    assert ranks.run(2, run_training, flags(tmp_path, "unbroken", 30)) == [None] * 2
    (gate := tmp_path / "gate").write_bytes(b".")
    saved = ["--save", tmp_path / "saved", "--load", tmp_path / "saved"]
    with ServiceProcess(tmp_path / "data.arrow") as service, ThreadPoolExecutor(1) as pool:
        argv = words(flags(tmp_path, "cut", 30, service.address), saved, "--scheduler-timeout 6")
        training = pool.submit(ranks.run, 2, train_at_the_pace_of, gate, argv)
        while not training.done() and not (
            (tmp_path / "cut").exists() and losses(tmp_path / "cut")
        ):
            time.sleep(0.05)
        service.kill()
        gate.write_bytes(b"." * 30)
        assert all(service.address in fault for fault in training.result())
    assert [int(p.name[5:]) for p in (tmp_path / "saved").iterdir()] == [
        len(losses(tmp_path / "cut"))
    ]
    assert ranks.run(2, run_training, words(flags(tmp_path, "cut", 30), saved)) == [None] * 2
    assert losses(tmp_path / "cut") == losses(tmp_path / "unbroken")


def test_faults_reach_every_rank_through_the_service(ranks, tmp_path):
    flags(tmp_path, "unused", 1)
    with ServiceProcess(tmp_path / "data.arrow") as service:
        argv = flags(tmp_path, "metrics", 2, service.address)
        for extra, message in [
            ("--dataset missing", r"missing.*data"),
            ("--max-seqlen-per-dp-cp-rank 8", r"row 0 has 90 tokens.*--max-seqlen-per-dp-cp-rank"),
            ("--vocab-size 32", r"beyond the model's vocabulary of 32"),
            ("--scheduler-timeout 900", r"must be below the 480 s"),
        ]:
            faults = ranks.run(2, run_training, words(argv, extra))
            assert all(re.search(message, fault) for fault in faults), faults


# Once one rank has failed, torchrun would end the other before it has had its say.
DEAF_TO_TORCHRUN = """
import signal
from trainer.__main__ import main

signal.signal(signal.SIGTERM, signal.SIG_IGN)
main()
"""


@pytest.mark.slow
def test_a_wrong_address_is_one_line_and_a_failure_on_every_rank(tmp_path):
    address = free_address()
    argv = words(flags(tmp_path, "metrics", 1, address), "--scheduler-timeout 1")
    (script := tmp_path / "script.py").write_text(DEAF_TO_TORCHRUN)
    status, output = torchrun(2, argv, program=[script])
    assert status != 0
    for rank in (0, 1):
        assert re.search(rf"^rank {rank}: error: .*{address}.*dyncp serve", output, re.M), output
    assert "trainer/" not in output  # no traceback of ours


KILLED_WHILE_SAVING = """
import os, signal
from trainer.app.checkpoint_files import Writer
from trainer.__main__ import main

finish = Writer.finish
def finish_or_die(self, *args, **kwargs):
    if self.final.name.endswith("4") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    finish(self, *args, **kwargs)
Writer.finish = finish_or_die
main()
"""


@pytest.mark.slow
def test_a_kill_during_a_save_restarts_from_the_previous_checkpoint(ranks, tmp_path):
    assert ranks.run(2, run_training, flags(tmp_path, "unbroken", 6)) == [None] * 2
    (script := tmp_path / "script.py").write_text(KILLED_WHILE_SAVING)
    saved = tmp_path / "saved"
    argv = words(
        flags(tmp_path, "restarted", 6), "--save-interval 2 --save", saved, "--load", saved
    )
    status, output = torchrun(2, argv, launcher=["--max-restarts 1"], program=[script])
    assert status == 0, output
    assert f"resumed from {saved / 'iter_0000002'}" in output
    assert losses(tmp_path / "restarted") == losses(tmp_path / "unbroken")
    assert sorted(path.name for path in saved.iterdir()) == [f"iter_000000{n}" for n in (2, 4, 6)]
