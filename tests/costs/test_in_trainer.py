"""The trainer's use of the cost and memory models, on real ranks."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from scheduler_service.costs import HARDWARE
from tests.training.harness import (
    make_documents,
    read_metrics,
    run_training,
    words,
    write_dataset,
)
from trainer.app import performance
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.app.models import builtin

LENGTHS = [30, 7, 19, 4]


@pytest.fixture
def job(tmp_path):
    data = write_dataset(tmp_path / "data.arrow", make_documents(LENGTHS))
    return words("--data-path", data, "--global-batch-size 4 --hardware cpu")


def spec_under(argv, memory_bytes=None):
    """On a rank: the job's spec, on a device with that much memory."""
    hardware = HARDWARE["cpu"]
    usual = hardware.memory_bytes
    object.__setattr__(hardware, "memory_bytes", memory_bytes or usual)
    try:
        with assemble(parse_args(argv), torch.device("cpu")) as run:
            return run.loader.spec
    finally:
        object.__setattr__(hardware, "memory_bytes", usual)


def test_costs_follow_recompute_and_sharding(ranks, job):
    plain = ranks.run(2, spec_under, job)[0].cost
    other = ranks.run(2, spec_under, words(job, "--recompute-activations --fsdp"))[0].cost
    assert other.per_token_squared / plain.per_token_squared == pytest.approx(9 / 7)
    assert other.weight_traffic > plain.weight_traffic == 0


def test_an_automatic_budget_is_recorded_and_kept_while_it_fits(ranks, job, tmp_path):
    def budget(*flags, memory=None):
        return ranks.run(2, spec_under, words(auto, *flags), memory)[0].topology.max_tokens_per_rank

    auto = words(job, "--max-seqlen-per-dp-cp-rank auto --vocab-size 4096")
    save = words("--max-seqlen-per-dp-cp-rank 5000 --train-iters 1 --save", tmp_path / "saved")
    assert ranks.run(2, run_training, words(auto, save)) == [None, None]
    (manifest,) = (tmp_path / "saved").glob("*/dyncp.json")
    assert json.loads(manifest.read_text())["budget"]["max_tokens_per_rank"] == 5000

    load = words("--train-iters 2 --load", tmp_path / "saved")
    assert budget(load) == 5000
    assert budget(load, "--recompute-activations") > 5000
    assert budget(load, memory=2**27) in (1024, 2048, 3072, 4096)


def test_a_resume_with_more_memory_keeps_the_budgets_of_planned_recompute(ranks, job, tmp_path):
    auto = words(job, "--max-seqlen-per-dp-cp-rank auto --recompute-policy planned")
    (first,) = ranks.run(1, spec_under, auto, 2**28)
    given = f"--max-seqlen-per-dp-cp-rank {first.topology.max_tokens_per_rank} --train-iters 1"
    assert ranks.run(1, run_training, words(auto, given, "--save", tmp_path)) == [None]
    (resumed,) = ranks.run(1, spec_under, words(auto, "--train-iters 2 --load", tmp_path), 2**29)
    assert resumed.topology == first.topology


def as_if_compiling_failed(function, *args):
    """On a rank: --performance-mode asks for compiling, as on a GPU, and the check drops it."""
    with (
        mock.patch.object(performance, "with_compiling", lambda own, _: replace(own, compile=True)),
        mock.patch.object(
            builtin, "apply_transforms", lambda _, on, __: replace(on, compile=False)
        ),
    ):
        return function(*args)


def test_performance_mode_sizes_and_resumes_a_budget_without_compiling(ranks, job, tmp_path):
    def budget(*flags):
        (spec,) = ranks.run(1, as_if_compiling_failed, spec_under, words(auto, *flags), 2**28)
        return spec.topology.max_tokens_per_rank

    auto, fast = words(job, "--max-seqlen-per-dp-cp-rank auto"), "--performance-mode"
    assert budget(fast) == budget() > 5000
    with pytest.raises(Exception, match="without its fused layers"):
        budget("--compile")

    save = words(job, fast, "--max-seqlen-per-dp-cp-rank 5000 --train-iters 1 --save", tmp_path)
    assert ranks.run(1, as_if_compiling_failed, run_training, save) == [None]
    assert budget(fast, "--train-iters 2 --load", tmp_path) == 5000


def peak_bytes():
    """The kernel's own account of this process's largest resident size."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_metrics_show_peak_memory_and_utilisation(ranks, job, tmp_path):
    flags = words(job, "--train-iters 1 --metrics-file", tmp_path / "metrics")
    before = max(ranks.run(2, peak_bytes))
    assert ranks.run(2, run_training, flags) == [None, None]
    after = max(ranks.run(2, peak_bytes))
    (record,) = read_metrics(tmp_path / "metrics")
    weights = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 192) + 64 * 256
    flops = 6 * weights * sum(LENGTHS) + 2 * 6 * 64 * sum(n * n for n in LENGTHS)
    rate = record["model_flops_per_second_per_rank"]
    assert 2 * rate * record["step_seconds"] == pytest.approx(flops)
    assert record["mfu"] == pytest.approx(rate / 80e9)
    # The kernel sums its per-core page counts lazily, so two readings can differ a little.
    assert 0.98 * before <= record["peak_memory_bytes"] <= 1.02 * after
