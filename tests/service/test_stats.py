"""What an operator sees, over gRPC, in `dyncp stats` and in Prometheus."""

import http.client
import json
import re
import signal
import subprocess
import sys
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from scheduler_service.cli import main
from scheduler_service.job import Member, MicrobatchTiming, Progress, RunStatus
from tests.service.support import (
    LENGTHS,
    ROOT,
    eventually,
    in_process,
    jobs_of,
    make_spec,
    member,
    opening,
    stats_when,
    take,
)
from tests.service_process import free_address


def scrape(service, run_id, name=""):
    connection = http.client.HTTPConnection(service.wait_for(r"metrics on (\S+)")[1], timeout=60)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
        if (sample.labels.pop("run_id", None), sample.labels.pop("run_name", "")) == (run_id, name)
    }


def table(capsys, service, *flags):
    assert main(["stats", "--scheduler-addr", service.address, *flags]) == 0
    return capsys.readouterr().out


def train(client, run_id, steps_by_rank):
    """Each rank prefetches two slices beyond what it trains. Keep the streams to keep them open."""
    streams = []
    for rank, steps in enumerate(steps_by_rank):
        job = client.open_job(make_spec(), member(run_id, rank))
        streams.append(job.plans(0))
        take(streams[-1], steps + 2)
        for iteration in range(steps):
            job.report(Progress(iteration, step_seconds=0.01, wait_seconds=0))
    return streams


def test_the_trainers_latest_status_is_shown_and_a_job_that_left_has_no_time_left(
    service, client, run_id, capsys
):
    ahead, behind = (client.open_job(make_spec(2), member(run_id, rank, 2)) for rank in range(2))
    latest = RunStatus(loss=0.0, tokens=7_000_000_000, iterations=900, seconds_left=3 * 3600)
    ahead.report(Progress(5, 0.1, 0, status=latest))
    eventually(lambda: jobs_of(client)[run_id]["status"])
    behind.report(Progress(4, 0.1, 0, status=RunStatus(loss=9.0, valid_loss=9.0)))
    eventually(lambda: jobs_of(client)[run_id]["completed_iterations"] == 5)
    assert jobs_of(client)[run_id]["status"] == vars(latest)
    metrics = scrape(service, run_id)
    names = "loss", "valid_loss", "trained_tokens", "total_iterations", "seconds_left"
    assert [metrics.get((f"dyncp_job_{name}",)) for name in names] == list(vars(latest).values())
    shown = table(capsys, service, "--ranks")
    assert re.search(rf"(?m)^{run_id} .* 0\.0000 +3 h *$", shown), shown
    assert "5 of 900 iterations, 7,000,000,000 tokens so far, 3 h left" in shown

    ahead.close()
    behind.close()
    assert jobs_of(client)[run_id]["status"] == vars(latest) | {"seconds_left": None}


def test_the_figures_follow_from_the_plans_and_the_reports(service, client, rows, run_id):
    spec = make_spec(2, cap=64, global_batch_size=25, seq_length=120, overlong="truncate")
    plans = [in_process(spec, rows).plan(iteration).plan for iteration in range(4)]  # one epoch
    for rank in range(2):
        job = client.open_job(spec, member(run_id, rank, 2))
        for each in job.plans(0, 4):
            timing = MicrobatchTiming(0, rank, 1, 64, 4096.0, seconds=0.1 + 0.1 * rank)
            job.report(Progress(each.iteration, 0.5 - 0.1 * rank, 0.25 * rank, (timing,)))
            eventually(lambda r=rank, n=each.iteration: progress(client, run_id, r) == (n + 1,) * 2)

    stats = jobs_of(client)[run_id]
    tokens = sum(min(length, 120) for length in LENGTHS)
    predicted = sum(plan.predicted_seconds for plan in plans)
    expected = {
        "planned_iterations": 4,
        "completed_iterations": 4,
        "queue_capacity": 8,
        "wait_seconds": 1.0,
        "measured_step_seconds": 0.5,
        "tokens_per_second": tokens / 2,
        "predicted_step_seconds": predicted / 4,
        "bound_ratio": predicted / sum(plan.lower_bound_seconds for plan in plans),
    }
    assert {key: stats[key] for key in expected} == pytest.approx(expected)
    assert (stats["slowest_ranks"], stats["missing_ranks"]) == ([1], [])
    assert 0 < stats["planning_seconds"]["p50"] <= stats["planning_seconds"]["p99"]
    mix = Counter()
    for iteration, plan in enumerate(plans):
        lengths = in_process(spec, rows).batches.batch(iteration).samples.lengths
        for mb in plan.microbatches:
            mix[mb.cp_size] += lengths[list(mb.samples)].sum()
    totals = stats["totals"]
    assert {each["cp_size"]: each["tokens"] for each in totals["tokens_by_cp_size"]} == mix
    assert (totals["samples"], totals["tokens"]) == (100, tokens)
    assert totals["truncated_tokens"] == sum(LENGTHS) - tokens
    assert totals["padding_tokens"] == sum(plan.padding_tokens for plan in plans)

    metrics = scrape(service, run_id)
    for key, value in expected.items():
        found = metrics.get((f"dyncp_job_{key}",), metrics.get((f"dyncp_job_{key}_total",)))
        assert found == pytest.approx(value)
    assert metrics["dyncp_job_truncated_tokens_total",] == sum(LENGTHS) - tokens
    assert metrics["dyncp_job_tokens_total", "2"] == mix[2]
    assert metrics["dyncp_rank_cursor", "node-1", "1"] == 4
    assert metrics["dyncp_rank_slowest", "node-1", "1"] == 1


def progress(client, run_id, rank):
    record = jobs_of(client)[run_id]["ranks"][rank]
    return record["cursor"], record["completed_iterations"]


def test_a_rank_that_falls_behind_is_named_on_the_first_screen(service, client, run_id, capsys):
    streams = train(client, run_id, [5, 5, 3, 5])
    stats = stats_when(client, run_id, state="stalled", completed_iterations=3, queue_depth=8)
    assert stats["slowest_ranks"] == [2]
    assert [rank["cursor"] for rank in stats["ranks"]] == [7, 7, 5, 7]
    reason = "waiting for rank 2 (node-2): trained 3 iterations and took up 5"
    assert f"{run_id} stalled: {reason}" in table(capsys, service)
    assert scrape(service, run_id)["dyncp_job_state", "stalled"] == 1
    assert [next(stream).iteration for stream in streams] == [7, 7, 5, 7]  # looking took nothing


def test_lost_and_absent_ranks_are_told_apart(service, client, stub, run_id):
    streams = train(client, run_id, [1, 1])
    list(stub.StreamPlans(iter([opening(make_spec(), member(run_id, 2))])))  # ends unannounced
    stats = stats_when(client, run_id, state="stalled", missing_ranks=[2, 3])
    assert stats["reason"] == "lost rank 2 (node-2); rank 3 never connected to this replica"
    assert scrape(service, run_id)["dyncp_rank_missing", "node-2", "2"] == 1
    streams.clear()
    stats_when(client, run_id, state="abandoned")


def test_a_killed_rank_is_lost(service, client, run_id):
    program = f"""
import time
from scheduler_service.client import SchedulerClient
from tests.service.support import make_spec, member
client = SchedulerClient({service.address!r})
plans = client.open_job(make_spec(1), member({run_id!r}, 0, 1)).plans(0)
next(plans)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as rank:
        try:
            stats_when(client, run_id, state="paused")
        finally:
            rank.kill()
    assert "lost rank 0 (node-0)" in stats_when(client, run_id, state="abandoned")["reason"]


def test_level_ranks_are_paused_and_not_stalled(client, run_id):
    streams = train(client, run_id, [2] * 4)
    assert "evaluating" in stats_when(client, run_id, state="paused")["reason"]
    assert len(streams) == 4


def test_validation_is_idle_between_evaluations_and_finishes_on_close(client, run_id):
    name = f"{run_id}/validation"
    jobs = [client.open_job(make_spec(2), member(name, rank, 2)) for rank in range(2)]
    for _ in range(2):
        for rank, job in enumerate(jobs):
            take(job.plans(0), 3 + rank)  # each leaves its stream at another place
        stats = stats_when(client, name, state="idle", missing_ranks=[])
        assert stats["totals"]["samples"] == 4 * 12
    for job in jobs:
        job.close()
    stats_when(client, name, state="finished")


def test_names_stay_plain_text_everywhere(service, client, capsys):
    client.open_job(make_spec(), Member('[red]a\n\x1b[2J"\u202e', 0, 0, 4, "[/b]\r:smile:"))
    shown = r'[red]a\n\x1b[2J"\u202e'
    assert jobs_of(client)[shown]["ranks"][0]["host"] == r"[/b]\r:smile:"
    screen = table(capsys, service, "--ranks")
    assert shown in screen
    assert r"[/b]\r:smile:" in screen
    assert scrape(service, shown)["dyncp_rank_cursor", r"[/b]\r:smile:", "0"] == 0
    service.wait_for(r'job \[red\]a\\n\\x1b\[2J"\\u202e: opened')


def test_a_run_name_is_in_the_stats_the_table_and_every_metric(service, client, run_id, capsys):
    client.open_job(make_spec(), Member(run_id, 0, 0, 4, run_name="sft\n7"))
    assert jobs_of(client)[run_id]["run_name"] == r"sft\n7"
    assert rf"sft\n7 ({run_id})" in table(capsys, service)
    assert scrape(service, run_id, r"sft\n7")["dyncp_job_missing_ranks",] == 3
    assert not scrape(service, run_id)


def test_json_lists_every_replica_and_says_which_is_down(service, capsys):
    down = free_address()
    assert main(["stats", "--scheduler-addr", f"{down},{service.address}", "--json"]) == 0
    dead, alive = json.loads(capsys.readouterr().out)["replicas"]
    assert dead["address"] == down
    assert "connection refused" in dead["error"]
    assert (alive["error"], alive["state"]) == (None, "serving")
    assert [(d["name"], d["rows"]) for d in alive["datasets"]] == [("rows", 100), ("short", 30_000)]

    assert main(["stats", "--scheduler-addr", down]) == 1
    assert f"{down}: connection refused" in capsys.readouterr().err


def test_watch_goes_on_through_an_outage_until_interrupted(service):
    # A shell's background job inherits an ignored SIGINT.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += "import scheduler_service.cli.__main__"
    command = [sys.executable, "-c", program, "stats", "--json", "--watch", "0.1"]
    command += ["--scheduler-addr", service.address, "--scheduler-timeout", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        try:
            errors = (json.loads(line)["replicas"][0]["error"] for line in watch.stdout)
            assert any(error is None for error in errors)
            service.freeze()
            try:
                assert "silent" in next(error for error in errors if error)
            finally:
                service.thaw()
            assert any(error is None for error in errors)
            watch.send_signal(signal.SIGINT)
            watch.communicate(timeout=60)
        finally:
            watch.kill()
    assert watch.returncode == 0
