"""What `dyncp plan` says of memory, and what it recommends."""

import json
import math
import shlex

import pytest

from scheduler_service.cli import main
from scheduler_service.costs import DEFAULT_COST, save_cost_file
from scheduler_service.costs.presets import PRESETS
from tests.data.files import ROWS, write_arrow
from tests.planning.cases import long_tailed
from trainer.app.flags import parse_args

LENGTHS = [131_072, *long_tailed(1, 63)]
QWEN = ["--ranks", 16, "--model", "Qwen/Qwen3-32B"]
PAIRS = {"chosen_input_ids": ROWS, "rejected_input_ids": ROWS}
BUDGET = "--max-seqlen-per-dp-cp-rank"


def test_the_parts_add_up_and_sharding_divides_the_state(plan):
    whole, sharded = (
        plan([100], "--ranks", 16, "--json", *flags)["memory"] for flags in ([], ["--fsdp"])
    )
    parts = ["weights", "gradients", "optimizer", "activations", "ring", "head", "communicators"]
    assert sum(whole[f"{part}_bytes"] for part in parts) == whole["total_bytes"]
    assert whole["optimizer_bytes"] == pytest.approx(8 * 8.03e9, rel=1e-3)
    assert sharded["optimizer_bytes"] == whole["optimizer_bytes"] / 16


def test_frozen_weights_have_no_gradients_or_moments(plan):
    memory = plan([100], "--ranks", 1, "--lora-rank", 16, "--recompute-activations", "--json")
    memory = memory["memory"]
    assert memory["fits"] and memory["weights_bytes"] == pytest.approx(2 * 8.03e9, rel=0.02)
    assert memory["gradients_bytes"] + memory["optimizer_bytes"] < 1e9


def test_what_is_said_to_fit_does_and_a_larger_budget_does_not(plan):
    memory = plan(LENGTHS, "--ranks", 32, "--json")["memory"]
    assert not memory["fits"] and len(memory["would_fit"]) > 2
    for other in memory["would_fit"]:
        flags = ["--ranks", 32, "--json", *other["flags"].split()]
        assert plan([100], *flags)["memory"]["fits"]
        more = other["max_tokens_per_rank"] + 1024
        assert not plan([100], *flags, BUDGET, more)["memory"]["fits"]
        assert plan([100], *flags, BUDGET, "auto")["max_tokens_per_rank"] == more - 1024


def test_405b_on_two_gpus_is_told_how_many_it_needs(plan):
    flags = ["--ranks", 2, "--model", "llama3-405b"]
    assert "does not fit: it needs" in (text := plan([100], *flags))
    assert "would fit on 256 ranks" in text
    assert "it would on 256 ranks with --use-torch" in plan([9], *flags, "--recommend", fails=True)
    assert "under any token budget" in plan([9], *flags, BUDGET, "auto", fails=True)


def test_memory_needs_a_model_beside_a_cost_file(plan, tmp_path):
    save_cost_file(tmp_path / "cost.json", DEFAULT_COST)
    flags = ["--ranks", 8, "--cost-file", tmp_path / "cost.json", "--json"]
    assert plan([100], *flags)["memory"] is None
    small = plan([100], *flags, "--model", "qwen3-8b", "--gpu-memory-gib", 40)["memory"]
    assert small["usable_bytes"] == 36 * 2**30


def test_no_setting_that_fits_beats_the_recommended_one_on_either_side(plan):
    def seconds(side):
        return side["step_seconds"] + side["reduction_seconds"]

    best = plan(LENGTHS, "--ranks", 16, "--recommend", "--json")
    assert best["memory"]["fits"]
    for other in plan(LENGTHS, "--ranks", 16, "--json")["memory"]["would_fit"]:
        report = plan(LENGTHS, "--ranks", 16, "--json", *other["flags"].split())
        for side in ("dynamic", "fixed"):
            assert seconds(best[side]) <= seconds(report[side]) * 1.005


def test_the_trainer_accepts_the_recommended_command(plan):
    report = plan(LENGTHS, *QWEN, "--seed", 7, "--recommend", "--json")
    launcher, _, flags = report["command"].partition(" -m dyncp.train ")
    assert launcher.startswith("torchrun --nnodes 2 --nproc-per-node 8 ")
    config = parse_args(shlex.split(flags))
    chosen = report["fixed" if config.job.fixed_cp else "dynamic"]["settings"]
    assert (config.model.name, config.job.batch.seed) == ("Qwen/Qwen3-32B", 7)
    assert (config.settings.sharding, config.settings.policy) == ("fsdp", "planned")
    assert config.job.max_tokens_per_rank == chosen["max_tokens_per_rank"] >= 8192
    assert report["command"] in plan(LENGTHS, *QWEN, "--seed", 7, "--recommend")


def test_the_recommended_command_repeats_a_flag_that_takes_one_value(plan):
    given = ["--ignore-column", "a", "--ignore-column", "b"]
    command = plan([100], "--ranks", 8, *given, "--recommend", "--json")["command"]
    flags = parse_args(shlex.split(command.partition(" -m dyncp.train ")[2])).shared_flags
    assert flags["--ignore-column"] == ["a", "b"]


def test_no_command_is_given_that_the_trainer_would_refuse(plan):
    flags = [*QWEN, "--tensor-model-parallel-size", 2, "--recommend"]
    assert plan([100], *flags, "--json")["command"] is None
    assert "only for its built-in model" in plan([100], *flags)


@pytest.mark.parametrize(
    ("flags", "policy"),
    [
        ([], "planned"),
        (["--recompute-activations"], "full"),
        (["--recompute-policy", "keep-attention"], "keep-attention"),
        (["--attention-kernel", "cudnn"], "full"),
        (["--tensor-model-parallel-size", 2, "--ranks", 8], "full"),
    ],
)
def test_recompute_is_planned_unless_it_is_given_or_cannot_be(plan, flags, policy):
    report = plan([131_072, 500], *QWEN, "--fsdp", "--recommend", "--json", *flags)
    for side in ("dynamic", "fixed"):
        settings = report[side]["settings"]
        assert (settings["recompute"], settings["recompute_policy"]) == (True, policy)


def test_dynamic_cp_gives_up_sizes_where_their_communicators_do_not_fit(plan):
    def memory(*flags):
        job = ["--ranks", 16, "--fsdp", "--recompute-activations", BUDGET, 8192, "--json"]
        return plan([100], *job, *flags)["memory"]["total_bytes"] / 2**30

    gib = math.ceil(memory() / 0.9) - 1  # just too little for all sizes
    assert memory("--min-dynamic-context-parallel-size", 16) < 0.9 * gib
    report = plan(LENGTHS, "--ranks", 16, "--gpu-memory-gib", gib, "--recommend", "--json")
    assert report["memory"]["fits"]
    smallest = report["dynamic"]["cp_sizes"][0]
    assert smallest > 1
    assert f"--min-dynamic-context-parallel-size {smallest}" in report["command"]


@pytest.mark.parametrize(
    ("data", "flags", "problem"),
    [
        ({"input_ids": ROWS}, ["--global-batch-size", 4], None),
        ({"length": [5, 6]}, ["--global-batch-size", 2], "holds lengths but no tokens"),
        ({"input_ids": ROWS}, ["--global-batch-size", 5], "only 4 different samples"),
        ({"input_ids": ROWS}, ["--epochs", 1], "the batch is larger than the data"),
        ({"input_ids": ROWS}, ["--global-batch-tokens", 99], "lower --global-batch-tokens"),
        ({"input_ids": ROWS}, ["--global-batch-size", 4, "--model", "."], "holds no weights"),
        (PAIRS, ["--global-batch-size", 4], "holds preference pairs"),
    ],
)
def test_a_command_that_cannot_train_says_so(tmp_path, monkeypatch, capsys, data, flags, problem):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama3-8b"].config))
    words = ["plan", write_arrow(tmp_path / "d.arrow", data), "--ranks", 2, "--iterations", 1]
    assert main(list(map(str, [*words, "--recommend", *flags]))) == 0
    _, _, problems = capsys.readouterr().out.partition("Do not run this command as it stands:")
    assert [problem in line for line in problems.strip().splitlines()] == [True] * bool(problem)
