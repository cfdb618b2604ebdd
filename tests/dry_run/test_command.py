"""`dyncp plan`, on real files."""

import json
import re
from collections import defaultdict
from dataclasses import asdict, replace
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest

from scheduler_service.cli import main
from scheduler_service.costs import DEFAULT_COST, MODELS, derive_cost, save_cost_file
from scheduler_service.costs.presets import PRESETS
from scheduler_service.planning import CostModel, Topology, plan_batch
from tests.data.files import write_arrow
from tests.planning.cases import long_tailed

TAILED = [120_000, *long_tailed(1, 511)]


@pytest.mark.parametrize("ring", ["flat", "two_level"])
def test_the_figures_are_the_planners_own(plan, ring):
    report = plan(TAILED, "--ranks", 32, "--json", "--ring", ring)
    topology = Topology(32, ring=ring)
    dynamic = plan_batch(TAILED, topology, DEFAULT_COST)
    fixed = plan_batch(TAILED, replace(topology, min_cp_size=16, max_cp_size=16), DEFAULT_COST)
    assert report["simulated"] and report["worthwhile"] and report["iterations"] == 1
    assert report["fixed"]["cp_sizes"] == [16]
    assert report["speedup"] == pytest.approx(fixed.predicted_seconds / dynamic.predicted_seconds)
    figures = report["dynamic"]
    assert figures["lower_bound_seconds"] == dynamic.lower_bound_seconds
    busy = sum(mb.cp_size * mb.predicted_seconds for mb in dynamic.microbatches) / 32
    assert figures["idle_share"] == pytest.approx(1 - busy / dynamic.predicted_seconds)
    assert sum(figures["tokens_by_cp_size"].values()) == report["lengths"]["tokens"] == sum(TAILED)
    assert sum(row["samples"] for row in report["lengths"]["histogram"]) == len(TAILED)


def test_the_table_shows_the_gain_or_that_there_is_none(plan):
    text = plan(TAILED, "--ranks", 32)
    assert "× as fast as fixed CP 16 (simulated)" in text
    assert "nothing to gain" not in text and "bubble" not in text
    assert "nothing to gain" in plan([2000] * 64, "--ranks", 8)


def test_the_best_fixed_size_need_not_be_the_smallest_that_fits(plan):
    assert plan([8000], "--ranks", 4, "--json")["fixed"]["cp_sizes"] == [4]


def test_the_fixed_size_must_hold_the_longest_sample_of_the_whole_job(plan):
    flags = ["--ranks", 8, "--global-batch-size", 16, "--iterations", 1, "--json"]
    report = plan([2000] * 63 + [60_000], *flags)
    assert (report["lengths"]["max"], report["fixed"]["cp_sizes"]) == (2000, [8])


def test_a_named_fixed_size_is_the_one_compared(plan):
    flags = ["--sequence-packing-scheduler", "dp_balanced", "--context-parallel-size", 32]
    report = plan(TAILED, "--ranks", 32, "--json", *flags)
    assert (report["fixed"]["cp_sizes"], report["dynamic"]["cp_sizes"][0]) == ([32], 1)


def test_a_pipeline_shows_its_bubble(plan):
    flags = ["--ranks", 1, "--pipeline-model-parallel-size", 4]
    report = plan([8192] * 5, *flags, "--json")
    assert report["sync"] == "pipeline"
    assert report["dynamic"]["bubble_share"] == pytest.approx(3 / (5 + 3))
    assert re.search(r"in the bubble +37\.5%", plan([8192] * 5, *flags))


def test_cut_tokens_are_shown(plan):
    flags = ["--ranks", 1, "--seq-length", 3, "--overlong", "truncate"]
    assert "1 truncated tokens" in plan([4, 2, 3, 1], *flags)


def test_costs_come_from_the_model_and_hardware_or_from_a_file(plan, tmp_path):
    flags = ["--model", "qwen3-32b", "--hardware", "b200", "--tensor-model-parallel-size", 4]
    report = plan([100], "--ranks", 4, "--json", *flags)
    assert report["cost"] == asdict(
        derive_cost(MODELS["qwen3-32b"], "b200", tensor_parallel_size=4)
    )
    assert report["ranks_per_node"] == 2

    save_cost_file(tmp_path / "cost.json", CostModel(0, 0, 0, 0, 0, 0))
    flags = ["--cost-file", tmp_path / "cost.json", "--svg", tmp_path / "empty.svg"]
    assert "0.000 s" in plan([100], "--ranks", 4, *flags)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_trace_holds_every_token_and_ends_with_the_step(plan, tmp_path, stages):
    flags = ["--trace", tmp_path / "trace.json", "--pipeline-model-parallel-size", stages]
    report = plan(TAILED, "--ranks", 16, "--json", *flags)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert len(names) == 2 * stages
    threads, tokens = defaultdict(list), 0
    for event in events:
        if event["ph"] == "X" and "dynamic" in names[event["pid"]]:
            threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
            tokens += event["args"]["tokens"] / int(event["name"].split()[1])
    assert tokens == pytest.approx(sum(TAILED) * (1 if stages == 1 else 2 * stages))
    assert all(a[1] <= b[0] for spans in threads.values() for a, b in pairwise(sorted(spans)))
    last = max(end for spans in threads.values() for _, end in spans)
    assert last / 1e6 == pytest.approx(report["dynamic"]["step_seconds"], abs=1e-5)


def test_the_picture_draws_both_steps_to_one_scale(plan, tmp_path):
    report = plan(TAILED, "--ranks", 32, "--json", "--svg", tmp_path / "plan.svg")
    panels = ElementTree.parse(tmp_path / "plan.svg").findall("{*}g")
    widths = [
        max(float(box.get("x")) + float(box.get("width")) for box in panel)
        - min(float(box.get("x")) for box in panel)
        for panel in panels
    ]
    assert widths[0] / widths[1] == pytest.approx(report["speedup"], rel=1e-3)
    planned = plan_batch(TAILED, Topology(32, ring="two_level"), DEFAULT_COST)
    assert len(panels[1]) == len(planned.microbatches)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-seqlen-per-dp-cp-rank", 10], "has 21 tokens, and the largest group holds 20"),
        (["--model", "llama-9"], "neither a preset"),
        (["--cost-file", "cost.json", "--hardware", "a100"], "replaces --model and --hardware"),
        (["--sync", "free", "--pipeline-model-parallel-size", 2], "need sync 'pipeline'"),
        (["--cost-file", "cost.json", "--recommend"], "holds for one setting"),
        (["--fp8-recipe", "mxfp8"], "the h100 has no kernels for --fp8-recipe mxfp8"),
        (["--attention-kernel", "cudnn", "--ring", "two_level"], "whose ring is flat"),
        (["--attention-kernel", "cudnn", "--recompute-policy", "planned"], "cannot keep the"),
        (["--expert-model-parallel-size", 2], "number of experts (none)"),
        (["--svg", "absent/plan.svg"], "cannot write absent/plan.svg"),
    ],
)
def test_faults_end_in_one_message(plan, flags, message):
    assert message in plan([21], "--ranks", 2, *flags, fails=True)


def test_transfers_that_attention_cannot_hide_are_shown(plan, tmp_path):
    """Each of two ranks computes for 10 s, and sends its 10 tokens once, which takes 30 s."""
    save_cost_file(tmp_path / "cost.json", CostModel(1, 0, 0, 0, 3, 3))
    flags = ["--cost-file", tmp_path / "cost.json", "--max-seqlen-per-dp-cp-rank", 10]
    assert plan([20], "--ranks", 2, "--json", *flags)["dynamic"]["transfer_share"] == 0.75


def test_transformer_engine_is_priced_with_its_kernel_and_its_flat_ring(plan):
    report = plan([100], "--ranks", 16, "--attention-kernel", "cudnn", "--json")
    assert report["ring"] == "flat"
    assert report["cost"] == asdict(derive_cost(MODELS["llama3-8b"], "h100", kernel="cudnn"))


def test_a_model_gets_the_trainers_verdict_after_its_overrides(plan, tmp_path):
    config = {**PRESETS["qwen3-8b"].config, "attention_dropout": 0.1, "alibi": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--ranks", 2, "--model", tmp_path]
    refusal = plan([100], *flags, fails=True)
    assert "ALiBi" in refusal and "--model-config attention_dropout=0" in refusal
    overrides = ["--model-config", "attention_dropout=0", "--model-config", "alibi=false"]
    assert "memory per GPU" in plan([100], *flags, *overrides)


@pytest.mark.parametrize(
    ("config", "obstacle"),
    [
        ({"model_type": "mamba", "hidden_size": 768, "num_hidden_layers": 24}, "(Mamba-1)"),
        ({**PRESETS["deepseek-v3"].config, "model_type": "deepseek_v32"}, "indexed_attention"),
    ],
)
def test_a_config_gets_the_verdict_as_it_was_published(plan, tmp_path, config, obstacle):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert obstacle in plan([100], "--ranks", 2, "--model", tmp_path, fails=True)


def test_new_rope_parameters_replace_those_under_the_older_name(plan, tmp_path):
    dynamic = {"max_position_embeddings": 50, "rope_scaling": {"type": "dynamic", "factor": 2}}
    (tmp_path / "config.json").write_text(json.dumps({**PRESETS["qwen3-8b"].config, **dynamic}))
    flags = ["--ranks", 2, "--model", tmp_path]
    assert "RoPE (dynamic)" in plan([100], *flags, fails=True)
    yarn = 'rope_parameters={"rope_type":"yarn","factor":2}'
    assert "memory per GPU" in plan([100], *flags, "--model-config", yarn)


def test_both_sides_keep_a_pair_in_one_microbatch(tmp_path, capsys):
    """Each answer alone would fit a rank."""
    sides = {"chosen_input_ids": [[1] * 6] * 4, "rejected_input_ids": [[2] * 7] * 4}
    data = write_arrow(tmp_path / "pairs.arrow", sides)
    flags = "--ranks 2 --max-seqlen-per-dp-cp-rank 8 --global-batch-size 4 --epochs 1 --json"
    assert main(["plan", str(data), "--cache-dir", str(tmp_path / "cache"), *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    for side in ("dynamic", "fixed"):
        assert report[side]["tokens_by_cp_size"] == {"2": 4 * 13}


def test_an_adapter_is_answered_with_the_flags_that_describe_it(plan, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "a/b", "r": 4}')
    refusal = plan([100], "--ranks", 2, "--model", tmp_path, fails=True)
    assert "give --model a/b --lora-rank 4" in refusal


def test_a_blend_shows_each_datasets_share_and_epochs_over_the_whole_job(tmp_path, capsys):
    for name, lengths in (("web", [10] * 90), ("books", [100] * 3 + [300])):
        np.save(tmp_path / f"{name}.npy", lengths)
    blend = ["plan", "3", str(tmp_path / "web.npy"), "1", str(tmp_path / "books.npy")]
    flags = "--ranks 1 --iterations 1 --global-batch-size 8"

    def shown(more):
        assert main([*blend, *flags.split(), *more.split()]) == 0
        return capsys.readouterr().out

    web, books = json.loads(shown("--train-iters 30 --json"))["blend"]["datasets"]
    assert (web["name"], web["tokens"], web["epochs"]) == ("web.npy", 1800, 2)
    assert (books["token_share"], books["epochs"]) == (9000 / 10800, 15)
    table = shown("--blend-by tokens --weight-long-rows 100 3 --train-tokens 4.8e6")
    assert re.search(r"books.npy +1,2\d\d,\d+ +25.0% +1,000.\d\d +3,000.\d\d", table)
