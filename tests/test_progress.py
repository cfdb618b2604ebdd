"""A long start-up says what it is doing, also to a user who has not configured logging."""

import logging
import time

import pytest

from trainer import progress


@pytest.mark.parametrize("configured", [False, True])
def test_a_long_activity_is_reported_and_a_short_one_is_not(
    configured, monkeypatch, capsys, caplog
):
    monkeypatch.setattr(logging.getLogger(progress.__name__), "propagate", configured)
    with progress.progress("quick"):
        pass
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.01)
    seen, deadline = "", time.monotonic() + 30
    with progress.progress("loading the weights") as report:
        report("40%")
        while "40%" not in seen and time.monotonic() < deadline:
            time.sleep(0.01)
            seen += caplog.text if configured else capsys.readouterr().err
    assert "dyncp is loading the weights: 40% (" in seen and "quick" not in seen
