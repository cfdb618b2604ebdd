"""The installation check on real gloo ranks, which are told that they lie on two nodes."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from scheduler_service.costs import HARDWARE, load_cost_file
from scheduler_service.errors import InputError
from tests.attention.test_two_level import two_level_groups
from tests.rank_pool import shared_groups
from trainer.agreement import Agreement
from trainer.app.config import CheckpointConfig, MetricsConfig
from trainer.attention import accumulate, startup_check
from trainer.attention.selection import Choice
from trainer.check import exactness, rates
from trainer.check.flags import parse_check_args
from trainer.check.report import run_check

CPU = torch.device("cpu")
HOSTS = ["a", "a", "b", "b"]


def small_job(folder):
    return [
        *("--device", "cpu", "--max-seqlen-per-dp-cp-rank", "32", "--steps", "1"),
        *("--num-layers", "1", "--global-batch-size", "6"),
        *("--report", str(folder / "report.json"), "--save-cost-file", str(folder / "cost.json")),
    ]


def check_two_nodes(folder):
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"),
        mock.patch.object(startup_check, "PACKS", startup_check.PACKS[:1]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        run_check(parse_check_args(small_job(folder)), CPU)
    return output.getvalue()


@pytest.mark.slow
def test_it_covers_every_group_ring_and_link_and_writes_both_files(ranks, tmp_path):
    output, *others = ranks.run(4, check_two_nodes, tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["passed"] and output.splitlines()[-1].startswith("passed") and not any(others)
    compared = {(each["ring"], each["cp_size"], each["layer"]) for each in report["exactness"]}
    layers = "full", "window with sinks", "chunks", "soft cap"
    flat = {("flat", size, layer) for size in (1, 2, 4) for layer in layers}
    assert compared == flat | {("two_level", 4, "full")}
    assert all(0 < each["error"] < 1e-9 for each in report["exactness"])
    assert {(link["kind"], link["source"], link["target"]) for link in report["links"]} == {
        (kind, rank, rank ^ bit)
        for kind, bit in (("in_node", 1), ("across_nodes", 2))
        for rank in range(4)
    }
    dynamic, fixed = report["steps"]["dynamic"], report["steps"]["fixed"]
    assert (dynamic["ring"], dynamic["cp_size"], fixed["cp_size"]) == ("two_level", None, 4)
    assert dynamic["first_loss"] == pytest.approx(fixed["first_loss"], rel=1e-5)
    assert vars(load_cost_file(tmp_path / "cost.json")) == report["cost"]


# Beside torch, a machine with GPUs is taken to have only what docs/check.md lists.
ABSENT = "datasets grpc_health grpc_reflection peft polars torchao transformers trl trustme wandb"
BARE_MACHINE = f"""
import importlib.metadata, sys
sys.modules.update(dict.fromkeys({ABSENT.split()}))
found = importlib.metadata.distribution
importlib.metadata.distribution = lambda name: found("absent" if name == "dyncp" else name)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_make_target_needs_no_installation(tmp_path):
    usual = (Path(__file__).parents[1] / "startup/sitecustomize.py").read_text()
    (tmp_path / "sitecustomize.py").write_text(usual + BARE_MACHINE)
    variables = {
        "PYTHON": sys.executable,
        "CHECK_RANKS": "1",
        "CHECK_FLAGS": shlex.join(small_job(tmp_path)),
        "CHECK_SHARED_RANKS": "2",
        "CHECK_SHARED_FLAGS": shlex.join(small_job(tmp_path)),
        "CHECK_ATTENTION": "--tokens 64 --median-lengths 16 --repeats 1",
        "CHECK_STEPS": "--steps 1 --ranks 2 --seq-length 64 --max-seqlen-per-dp-cp-rank 32",
    }
    skipped = "--old-file=check-fast-step"  # it needs transformers, and has a test of its own
    done = subprocess.run(
        [
            "make",
            skipped,
            "check-machine",
            *(f"{name}={value}" for name, value in variables.items()),
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(text in done.stdout for text in (" skipped", "a window of 128", "replay of 2"))
    assert "flat rings of (1, 2) on cpu are right" in done.stdout
    assert "2 ranks, 2 per node" in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["passed"]


def compare_with_a_faulty_rank():
    no_merge = mock.patch.object(accumulate.PLAIN, "merge")
    fault = no_merge if dist.get_rank() == 3 else contextlib.nullcontext()
    with fault, contextlib.closing(Agreement(60)) as agreement:
        backend = Choice("torch", "a test", "cpu")
        return list(exactness.compare_groups(two_level_groups(2), backend, ["full"], agreement))


@pytest.mark.slow
def test_a_wrong_result_fails_on_every_rank(ranks):
    for (comparison,) in ranks.run(4, compare_with_a_faulty_rank):
        assert (comparison.ring, comparison.cp_size, comparison.passed) == ("two_level", 4, False)


def links_with_a_slow_sender(delay):
    groups, real = shared_groups([1, 2, 4]), dist.batch_isend_irecv

    def batch(operations):
        if (dist.get_rank(), operations[0].op, operations[0].peer) == (1, dist.isend, 3):
            time.sleep(delay)
        return real(operations)

    with (
        mock.patch.object(dist, "batch_isend_irecv", batch),
        mock.patch.object(rates, "_REPEATS", 2),
        contextlib.closing(Agreement(60)) as agreement,
    ):
        return rates.measure_links(groups[2], groups[4], CPU, HARDWARE["cpu"], agreement)


def test_a_delay_is_charged_to_its_own_link(ranks):
    links, *_ = ranks.run(4, links_with_a_slow_sender, 0.4)
    (link,) = (link for link in links if (link.source, link.target) == (1, 3))
    assert link.kind == "across_nodes" and link.bytes_per_second < 2**22 / 0.2


def links_with_a_late_rank(ticks):
    groups = shared_groups([1, 2, 4])
    with mock.patch.object(rates, "_REPEATS", 1), contextlib.closing(Agreement(60)) as agreement:
        meet = agreement.all_reduce
        # A clock that only the late rank's wait moves, as all ranks see it.
        clock = lambda: float(len(list(ticks.iterdir())))  # noqa: E731

        def leave_late(tensor):
            meet(tensor)
            if agreement.rank == 1:
                time.sleep(0.05)
                (ticks / str(clock())).touch()

        with (
            mock.patch.object(agreement, "all_reduce", leave_late),
            mock.patch.object(rates, "time", mock.Mock(perf_counter=clock)),
        ):
            return rates._time_arrival(torch.zeros(64), groups[4], 2, agreement)


def test_a_sender_that_leaves_the_meeting_late_is_no_slow_link(ranks, tmp_path):
    assert ranks.run(4, links_with_a_late_rank, tmp_path)[3] == (1, 0.0)


def check_with_no_place_for_the_report(folder):
    config = parse_check_args([*small_job(folder), "--report", str(folder / "file/report.json")])
    with (
        mock.patch.object(exactness, "compare_groups", side_effect=AssertionError),
        pytest.raises(InputError, match="give --report another path"),
    ):
        run_check(config, CPU)


def test_a_bad_path_for_the_report_is_found_before_any_work(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks.run(2, check_with_no_place_for_the_report, tmp_path)


@pytest.mark.parametrize(
    ("speeds", "hosts", "warning"),
    [
        ([200, 190, 40, 38], HOSTS, ""),
        ([200, 190, 40, 9], HOSTS, "from rank 1 on a to rank 3 on b carries 9 GB/s, and others"),
        ([200, 190, 2, 2], HOSTS, "should carry about 40 GB/s; NCCL may be on TCP"),
        ([200, 190, 40, 38], list("aabc"), "rank 2 on b and rank 3 on c count as one node"),
    ],
)
def test_slow_and_misconfigured_links_are_named(speeds, hosts, warning):
    ends = [("in_node", 0, 1), ("in_node", 2, 3), ("across_nodes", 0, 2), ("across_nodes", 1, 3)]
    links = [
        rates.LinkRate(*end, speed * 1e9, 200e9 if end[0] == "in_node" else 40e9)
        for end, speed in zip(ends, speeds, strict=True)
    ]
    warnings = list(rates.link_warnings(links, hosts, on_gpu=True))
    assert len(warnings) == bool(warning) and warning in "".join(warnings)


def test_a_slow_device_is_named():
    rate = rates.KernelRate("torch", "fa2", [350e12, 340e12, 100e12, 350e12], 350e12)
    (warning,) = rates.kernel_warnings(rate, HOSTS, on_gpu=True)
    assert warning.startswith("rank 2 on b attends at 29% of the usual rate")


def test_a_real_jobs_flags_carry_over_and_leave_its_files_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8")
    (tmp_path / "job.txt").write_text(
        "--data-path rows.arrow --tensor-model-parallel-size 2 --max-seqlen-per-dp-cp-rank 100 "
        "--train-iters 9000 --save run --load run --metrics-file run.jsonl --tensorboard-dir board"
    )
    job = parse_check_args(["--args-file", str(tmp_path / "job.txt"), "--steps", "3"]).trainer
    assert (job.loader.train_iters, job.job.batch.seq_length, job.settings.tensor) == (4, 400, 2)
    assert (job.checkpoints, job.metrics) == (CheckpointConfig(), MetricsConfig())


def test_a_service_is_refused():
    with pytest.raises(InputError, match="give --data-path in place of --scheduler-addr"):
        parse_check_args(["--scheduler-addr=127.0.0.1:1"])


def test_the_default_job_is_small_on_a_cpu(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    job = parse_check_args(["--device", "cpu"]).trainer.job
    assert (job.max_tokens_per_rank, job.batch.seq_length) == (512, 1024)
