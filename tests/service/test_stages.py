"""A stage is part of the spec, so the service plans it like any job, and shows its blend."""

import urllib.request
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from scheduler_service.cli import main
from scheduler_service.data import BatchSpec
from scheduler_service.data.sampling.batches import taken_under
from scheduler_service.data.sampling.stage import DatasetCursor, Stage
from scheduler_service.errors import InputError
from tests.service.support import eventually, in_process, jobs_of, make_spec, member, slices

EARLIER = BatchSpec(1, seed=0, seq_length=20, overlong="split", shuffle=False)
STAGE = Stage(2, 50, (DatasetCursor(1, (taken_under(EARLIER, 90),)), DatasetCursor(0)))
SETTINGS = {"blend_by": "tokens", "long_rows_above": 100, "long_rows_weight": 3.0}
SPEC = make_spec(1, ("rows", "short"), (0.9, 0.1), train_tokens=1500, **SETTINGS)


def test_a_run_moves_to_its_stage_and_the_stats_show_each_dataset(
    service, client, run_id, rows, short_rows, capsys
):
    job = client.open_job(SPEC, member(run_id, 0, 1))
    job.begin(STAGE)
    plans = list(job.plans(50))
    local = in_process(replace(SPEC, stage=STAGE), rows, short_rows)
    assert job.info == local.info and plans == slices(local, range(50, local.info.iterations))

    samples = [mb.samples for plan in plans for mb in plan.microbatches]
    tokens = [sum(int(s.lengths[s.datasets == n].sum()) for s in samples) for n in (0, 1)]
    stats = eventually(
        lambda: jobs_of(client)[run_id], lambda job: job["totals"]["tokens"] == sum(tokens)
    )
    assert [use["tokens"] for use in stats["totals"]["datasets"]] == tokens and stats["stage"] == 2
    last, share = plans[-1].summary.datasets[0], tokens[0] / sum(tokens)

    assert main(["stats", "--scheduler-addr", service.address, "--ranks"]) == 0
    line = f"rows: {share:.1%} of the tokens, {last.epochs:.2f} epochs ({last.long_epochs:.2f} of"
    assert line in capsys.readouterr().out

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    address = service.wait_for(r"metrics on (\S+)")[1]
    with opener.open(f"http://{address}/metrics") as page:
        found = {
            sample.name.removeprefix("dyncp_job_dataset_"): sample.value
            for family in text_string_to_metric_families(page.read().decode())
            for sample in family.samples
            if (sample.labels.get("run_id"), sample.labels.get("dataset")) == (run_id, "rows")
        }
    assert found == {
        "tokens_total": tokens[0],
        "token_share": share,
        "epochs": last.epochs,
        "long_epochs": last.long_epochs,
    }


def test_a_rank_cannot_move_a_run_that_is_streaming_to_another_stage(client, run_id):
    spec = replace(SPEC, topology=make_spec(2).topology, batch=BatchSpec(4))
    first, second = (client.open_job(spec, member(run_id, rank, 2)) for rank in (0, 1))
    plans = first.plans(0)
    next(plans)
    with pytest.raises(InputError, match=r"rank 1 has stage=.*rank 0 of run .* has None"):
        second.begin(STAGE)
    assert next(plans).iteration == 1


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (replace(STAGE, cursors=STAGE.cursors[:1]), "1 cursors for 2 datasets"),
        (replace(STAGE, first_iteration=2**41), "first iteration is 2,199"),
        (
            Stage(2, 0, (DatasetCursor(0, (taken_under(EARLIER, 1),) * 257),) * 2),
            "earlier stages is 257",
        ),
    ],
)
def test_a_stage_that_cannot_be_is_refused(client, run_id, stage, message):
    with pytest.raises(InputError, match=message):
        client.open_job(replace(SPEC, stage=stage), member(run_id, 0, 1))
