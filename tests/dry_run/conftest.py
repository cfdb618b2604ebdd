import json

import numpy as np
import pytest

from scheduler_service.cli import main


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command for one iteration that holds all of `lengths`, and returns its output."""

    def run(lengths, *flags, fails=False):
        np.save(tmp_path / "lengths.npy", lengths)
        once = ["--global-batch-size", len(lengths), "--epochs", 1, "--no-shuffle"]
        words = ["plan", tmp_path / "lengths.npy", "--cache-dir", tmp_path / "cache", *once, *flags]
        assert main(list(map(str, words))) == int(fails)
        output = capsys.readouterr()
        return output.err if fails else json.loads(output.out) if "--json" in flags else output.out

    return run
