"""The memory model beside the peak of real training steps."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")


def peaks_and_estimates(folder, model, flags):
    from benchmarks.memory import estimates
    from benchmarks.memory_real import real_peaks, write_inputs

    if dist.get_rank() == 0:
        write_inputs(folder)
    dist.barrier()
    setup, peaks = real_peaks(folder, model, flags)
    return peaks, estimates(setup)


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
    for peaks, estimates in ranks.run(2, peaks_and_estimates, tmp_path, model, flags):
        ratios = [estimates[kind] / peak for kind, peak in peaks.items()]
        assert len(ratios) == 4 and all(1 <= ratio < 1.1 for ratio in ratios), ratios
        assert max(peaks.values()) == peaks[", full"]


def test_a_job_with_images_peaks_within_a_tenth_below_the_estimate(ranks, tmp_path):
    flags = "--vision-tower trained --use-torch-fsdp2 --recompute-activations"
    for peaks, estimates in ranks.run(2, peaks_and_estimates, tmp_path, "qwen3_vl", flags):
        assert len(peaks) == 2 and 1 <= estimates[""] / max(peaks.values()) < 1.1


def test_a_model_of_full_width_on_fake_tensors_peaks_within_a_tenth_below_it():
    """In a process of its own, which can have a fake process group."""
    command = [sys.executable, "-m", "benchmarks.memory", "full", "qwen3-8b", "--layers", "4"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    errors = [float(row.split("|")[-2].strip(" %")) for row in output.splitlines()]
    assert len(errors) >= 3 and all(0 <= error < 10 for error in errors), errors
