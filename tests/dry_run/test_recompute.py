"""Planned recompute in the report, the picture and the trace of `dyncp plan`."""

import json
import re
from collections import Counter
from xml.etree import ElementTree

import pytest

from scheduler_service.planning import CostModel, Topology, plan_batch
from tests.planning.cases import long_tailed

LENGTHS = [131_072, *long_tailed(1, 63, longest=20_000)]
JOB = ["--ranks", 8, "--model", "qwen3-8b", "--fsdp", "--max-seqlen-per-dp-cp-rank", "auto"]
PLANNED = [*JOB, "--recompute-policy", "planned"]


def dynamic_plan(report):
    budgets = report["max_tokens_per_rank"], report["recompute_budgets"]
    planned = {"recompute_budgets": budgets[1], "recompute_by_round": True}
    topology = Topology(8, 8, budgets[0], "lockstep", **planned)
    return plan_batch(LENGTHS, topology, CostModel(**report["cost"]))


def test_the_report_counts_each_choice_and_gives_the_gain_over_full_recompute(plan):
    report = plan(LENGTHS, *PLANNED, "--json")
    tokens = Counter()
    for mb in dynamic_plan(report).microbatches:
        kind = "some-layers" if mb.recompute.layers else "none"
        tokens[kind] += sum(LENGTHS[i] for i in mb.samples)
    assert report["dynamic"]["tokens_by_recompute"] == tokens and len(tokens) == 2
    assert sum(report["fixed"]["tokens_by_recompute"].values()) == sum(LENGTHS)

    full = plan(LENGTHS, *JOB, "--recompute-activations", "--json")
    gain = full["dynamic"]["step_seconds"] / report["dynamic"]["step_seconds"]
    assert report["recompute_speedup"] == pytest.approx(gain) and gain > 1.1
    assert report["memory"] == full["memory"]
    assert (full["recompute_speedup"], full["dynamic"]["tokens_by_recompute"]) == (None, {})

    text = plan(LENGTHS, *PLANNED)
    assert f"Planned recompute is {gain:.2f}× as fast as full recompute (simulated)" in text
    assert re.search(rf"some-layers +{tokens['some-layers'] / sum(LENGTHS):.1%}", text)
    assert f"{report['recompute_budgets'][0]:,} tokens a rank with no recompute" in text


def test_the_picture_and_the_trace_show_what_each_microbatch_repeats(plan, tmp_path):
    files = ["--svg", tmp_path / "plan.svg", "--trace", tmp_path / "trace.json"]
    report = plan(LENGTHS, *PLANNED, "--json", *files)
    planned, cost = dynamic_plan(report), report["cost"]
    (long,) = (mb for mb in planned.microbatches if 0 in mb.samples)
    layers = long.recompute.layers

    picture = list(ElementTree.parse(tmp_path / "plan.svg").getroot())
    last_panel = max(n for n, part in enumerate(picture) if part.tag.endswith("}g"))
    box, marks = picture[last_panel][planned.microbatches.index(long)], picture[last_panel + 1 :]
    assert f"{layers}/36" in [part.text for part in marks]
    dotted = [part for part in marks if part.get("fill") == "url(#dots)"]
    dots = max(float(part.get("width")) for part in dotted if part.get("y") == box.get("y"))
    per_token = cost["per_token"] * cost["recompute_layer_share"] * layers / 36
    seconds = per_token * sum(LENGTHS[i] for i in long.samples) / long.cp_size
    share = dots / float(box.get("width"))
    assert share == pytest.approx(seconds / long.predicted_seconds, rel=0.01)

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    found = [e["args"] for e in events if e["ph"] == "X" and e["pid"] == 2]
    assert {(a["round"], a["recomputed_layers"], a["recompute"]) for a in found} == {
        (mb.round, mb.recompute.layers, "some-layers" if mb.recompute.layers else "none")
        for mb in planned.microbatches
    }
