"""Planned recompute, from the service's plans to `dyncp stats`."""

from collections import Counter

from scheduler_service.cli import main
from scheduler_service.planning import plan_batch
from tests.service.support import (
    LENGTHS,
    eventually,
    in_process,
    jobs_of,
    make_spec,
    member,
    slices,
    with_planned_recompute,
)

KINDS = {(0, False): "none", (1, False): "some-layers", (2, False): "keep-attention"}


def test_a_batch_of_lengths_comes_back_with_its_choices(client):
    spec = with_planned_recompute(make_spec())
    plan = client.plan_lengths(LENGTHS, spec.topology, spec.cost)
    assert plan == plan_batch(LENGTHS, spec.topology, spec.cost)
    assert len({mb.recompute for mb in plan.microbatches}) > 1


def test_the_choices_reach_the_rank_and_the_stats(service, client, rows, run_id, capsys):
    spec = with_planned_recompute(make_spec(1))
    plans = list(client.open_job(spec, member(run_id, 0, 1)).plans(0, 8))
    assert plans == slices(in_process(spec, rows), range(8))
    tokens = Counter()
    for mb in (mb for plan in plans for mb in plan.microbatches):
        kind = KINDS.get((mb.recompute.layers, mb.recompute.attention), "full")
        tokens[kind] += int(mb.samples.lengths.sum())
    assert len(tokens) > 2

    def counted():
        mix = jobs_of(client)[run_id]["totals"]["tokens_by_recompute"]
        return {each["kind"]: each["tokens"] for each in mix}

    eventually(counted, lambda mix: mix == tokens)
    assert main(["stats", "--scheduler-addr", service.address, "--ranks"]) == 0
    lines = capsys.readouterr().out.rpartition(run_id)[2].splitlines()
    shown = next(line for line in lines if line.split()[:1] == ["recompute"])
    assert all(f"{kind} {n / tokens.total():.0%}" in shown for kind, n in tokens.items())
