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
        ("qwen3_moe", "--use-torch-fsdp2"),
    ],
)
def test_each_choice_of_recompute_peaks_within_a_tenth_below_the_estimate(
    ranks, tmp_path, model, flags
):
    for ratios in ranks.run(2, estimate_over_peak, tmp_path, model, flags):
        assert len(ratios) == 4 and all(1 <= ratio < 1.1 for ratio in ratios), ratios


def test_a_model_of_full_width_on_fake_tensors_peaks_within_a_tenth_below_it():
    """In a process of its own, which can have a fake process group."""
    command = [sys.executable, "-m", "benchmarks.memory", "full", "qwen3-8b", "--layers", "4"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    errors = [float(row.split("|")[-2].strip(" %")) for row in output.splitlines()]
    assert len(errors) >= 3 and all(0 <= error < 10 for error in errors), errors
