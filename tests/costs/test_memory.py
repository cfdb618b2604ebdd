"""The memory model beside the peak of real training steps."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from scheduler_service.costs.memory import memory_of

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")


def estimate_over_peak(folder, model, flags):
    from benchmarks.memory import real_peaks, write_inputs

    if dist.get_rank() == 0:
        write_inputs(folder)
    dist.barrier()
    setup, peaks = real_peaks(folder, model, flags)
    return [memory_of(setup).total_bytes / peak for peak in peaks.values()]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("llama", "--use-distributed-optimizer"),
        ("llama", "--lora-rank 8"),
        ("qwen3_moe", "--use-torch-fsdp2 --recompute-activations"),
    ],
)
def test_the_trainers_peak_is_within_a_tenth(ranks, tmp_path, model, flags):
    ratios = ranks.run(2, estimate_over_peak, tmp_path, model, flags)
    assert ratios == [pytest.approx([1], abs=0.1)] * 2


@pytest.mark.parametrize(("model", "flags"), [("llama", ""), ("qwen3_moe", "--use-torch-fsdp2")])
def test_no_choice_of_recompute_passes_the_jobs_estimate(ranks, tmp_path, model, flags):
    flags += " --recompute-policy planned"
    for ratios in ranks.run(2, estimate_over_peak, tmp_path, model, flags):
        assert len(ratios) == 4 and all(1 <= ratio < 1.25 for ratio in ratios), ratios


@pytest.mark.timeout(600)
def test_models_of_full_size_on_fake_tensors_are_within_a_tenth():
    """In a process of its own, which can have a fake process group."""
    cases = ["llama3-8b, 32 ranks, sharding optimizer, full", "gpt-oss-20b"]
    command = [sys.executable, "-m", "benchmarks.memory", "full", *cases]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    errors = [float(row.split("|")[-2].strip(" %")) for row in output.splitlines()]
    assert errors == pytest.approx([0, 0], abs=10)
