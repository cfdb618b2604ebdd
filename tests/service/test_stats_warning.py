"""What `dyncp stats` says of a cost model that does not match the measured steps."""

from dataclasses import replace

import pytest

from scheduler_service.cli import main
from scheduler_service.job import Progress
from tests.service.support import eventually, jobs_of, make_spec, member


@pytest.mark.parametrize(
    ("factor", "revision", "advice"),
    [
        (1.1, 0, None),
        (12, 0, "--calibrate"),
        (0.25, 0, "--calibrate"),
        (12, 1, "a slow rank"),
        (0.25, 1, "the costs are calibrated"),
    ],
)
def test_a_prediction_that_is_far_off_does_not_read_as_nearly_optimal(
    service, client, run_id, capsys, factor, revision, advice
):
    job = client.open_job(replace(make_spec(1), revision=revision), member(run_id, 0, 1))
    (plan,) = job.plans(0, 1)
    job.report(Progress(0, factor * plan.summary.predicted_seconds, 0.0))
    eventually(lambda: jobs_of(client)[run_id]["measured_step_seconds"])
    assert main(["stats", "--scheduler-addr", service.address, "--ranks"]) == 0
    shown = " ".join(capsys.readouterr().out.rpartition(run_id)[2].partition("CP mix")[0].split())
    assert ("× the bound" in shown) == (advice is None) != ("far off" in shown)
    assert advice is None or (f"take {factor} × as long" in shown and advice in shown)


def test_a_job_with_its_own_batches_is_advised_in_its_own_terms_until_it_is_calibrated(
    service, client, run_id, capsys
):
    spec = make_spec(1)
    (plan,) = client.open_job(spec, member("source of a summary", 0, 1)).plans(0, 1)
    summary = replace(plan.summary, datasets=())
    reporter = client._report_as(replace(spec, datasets=()), member(run_id, 0, 1))
    for revision, advice in enumerate(("calibrate=True", "the costs are calibrated")):
        reporter.revision = revision
        reporter.report(Progress(revision, 12 * summary.predicted_seconds, 0.0, summary=summary))
        eventually(
            lambda n=revision: jobs_of(client).get(run_id, {}).get("completed_iterations") == n + 1
        )
        assert main(["stats", "--scheduler-addr", service.address, "--ranks"]) == 0
        shown = capsys.readouterr().out.rpartition(run_id)[2].partition("CP mix")[0]
        assert advice in " ".join(shown.split()) and "--calibrate" not in shown
