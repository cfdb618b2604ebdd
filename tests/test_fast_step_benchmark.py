import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_row_trains_to_the_loss_that_trl_does():
    """The rows that need a GPU, Liger or a compiler are left out."""
    flags = "--device cpu --shrink 64 --layers 2 --longest 128 --median 24 --steps 1"
    command = [sys.executable, "-m", "benchmarks.fast_step", *flags.split()]
    command += ["--global-batch-size", "4", "--without", "Liger", "FP8"]
    root = Path(__file__).parents[1]
    output = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line.split("|") for line in output.splitlines() if line.startswith("|")][2:]
    assert len(rows) == 6 and "TRL" in rows[-1][1] and "not run" not in output, output
    losses = [float(row[-2]) for row in rows]
    assert losses == pytest.approx(losses[:1] * 6, abs=2e-4)
