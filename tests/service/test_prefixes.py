"""Shared prefixes, from the service's plans to `dyncp stats`, and in a dry run."""

import json
from dataclasses import replace

import pytest

from scheduler_service.cli import main
from scheduler_service.client import SchedulerClient
from scheduler_service.costs import DEFAULT_COST
from scheduler_service.errors import InputError
from scheduler_service.planning import Prefixes, Topology, plan_batch
from tests.data.files import write_arrow
from tests.service.support import eventually, in_process, jobs_of, make_spec, member, slices
from tests.service_process import ServiceProcess


@pytest.fixture
def pairs(tmp_path):
    """Twelve pairs, each with a prompt of 21 tokens and two answers of 4."""
    columns = {}
    for side, name in enumerate(("chosen", "rejected")):
        columns[f"{name}_input_ids"] = [[10 + n] * 21 + [side] * 4 for n in range(12)]
        columns[f"{name}_loss_mask"] = [[False] * 21 + [True] * 4] * 12
    return write_arrow(tmp_path / "pairs.arrow", columns)


def test_a_batch_of_lengths_comes_back_with_what_it_shares(client):
    given = [900, 700, 30, 800], Topology(2), DEFAULT_COST, None
    prefixes = Prefixes([3, 0, 1, 2], [0, 600, 500, 0])
    plan = client.plan_lengths(*given, prefixes=prefixes)
    assert plan == plan_batch(*given, prefixes=prefixes) and plan.shared_tokens
    with pytest.raises(InputError, match="leave each sample its last token"):
        client.plan_lengths(*given, prefixes=Prefixes([3, 0, 1, 2], [0, 600, 500, 30]))


def test_only_pairs_of_a_dataset_share(client, run_id):
    with pytest.raises(InputError, match="this data holds none"):
        client.open_job(replace(make_spec(1), share_prefixes=True), member(run_id, 0, 1))


@pytest.mark.slow
def test_the_prompts_of_pairs_reach_the_rank_and_the_stats(pairs, run_id, capsys):
    spec = replace(make_spec(1), datasets=(), share_prefixes=True)
    with ServiceProcess(str(pairs)) as service, SchedulerClient(service.address) as client:
        plans = list(client.open_job(spec, member(run_id, 0, 1)).plans(0, 3))
        assert plans == slices(in_process(spec, pairs), range(3))
        assert all(mb.prefixes for plan in plans for mb in plan.microbatches)
        saved = sum(plan.summary.shared_tokens for plan in plans)
        eventually(lambda: jobs_of(client)[run_id]["totals"]["shared_tokens"], saved.__eq__)
        assert main(["stats", "--scheduler-addr", service.address, "--ranks"]) == 0
    assert "40.0% saved by shared prefixes" in " ".join(capsys.readouterr().out.split())


def test_a_dry_run_shows_the_tokens_saved(pairs, tmp_path, capsys):
    def plan(flags):
        flags = f"--ranks 1 --global-batch-size 12 --epochs 1 --cache-dir {tmp_path}/cache {flags}"
        assert main(["plan", str(pairs), *flags.split()]) == 0
        return capsys.readouterr().out

    plain, shared = (json.loads(plan(f))["dynamic"] for f in ("--json", "--json --share-prefixes"))
    assert (plain["shared_tokens"], shared["shared_tokens"]) == (0, 12 * 20)
    assert shared["step_seconds"] < plain["step_seconds"]
    assert "saved by shared prefixes 40.0% 40.0%" in " ".join(plan("--share-prefixes").split())
