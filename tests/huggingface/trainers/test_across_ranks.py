"""Several ranks of ours against the original trainers in one process."""

import os
from unittest import mock

import accelerate
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import dyncp
from tests.huggingface.models import make_model
from tests.huggingface.trainers.runs import FSDP, assert_alike, build, fault, make_data, train

pytestmark = pytest.mark.slow

LOGGED = ("loss", "grad_norm", "learning_rate", "epoch", "eval_loss")
LOGGED_BY_TRL = ("entropy", "mean_token_accuracy", "num_tokens")
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
SHARDINGS = pytest.mark.parametrize("sharding", [{}, FSDP], ids=["ddp", "fsdp"])


def batch(rows, passes=1):
    return {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows * passes,
        "gradient_accumulation_steps": passes,
    }


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "case",
    [
        {"form": "tokens"},
        {"form": "completions", "family": "qwen2", "activation_checkpointing": True},
    ],
    ids=["Trainer", "SFTTrainer"],
)
def test_three_steps_give_the_originals_weights_and_logs(ranks, tmp_path, case, lora):
    settings = case | EVALUATED | {"lora": lora}
    theirs = train(tmp_path, ours=False, **batch(6), **settings)
    untrained = train(tmp_path, ours=False, **batch(6), **settings, learning_rate=0.0)
    assert max((theirs.weights[n] - w).abs().max() for n, w in untrained.weights.items()) > 1e-2
    metrics = LOGGED
    if case["form"] != "tokens":
        metrics += (*LOGGED_BY_TRL, *(f"eval_{name}" for name in LOGGED_BY_TRL))
    for sharding in ({}, FSDP):
        for ours in ranks.run(3, train, tmp_path, **batch(1, 2), **settings, **sharding):
            assert ours.cp_sizes == {1, 3}
            assert ours.is_sharded == bool(sharding)
            assert_alike(ours, theirs, metrics)


@pytest.mark.parametrize(
    ("case", "sharding"),
    [
        ({"form": "chats", "assistant_only_loss": True}, {}),
        ({"form": "text", "packing": True, "max_length": 40, "loss_type": "dft"}, FSDP),
        ({"family": "qwen3_moe"}, FSDP | {"fsdp_config": {"activation_checkpointing": True}}),
    ],
    ids=["assistant only", "packed rows", "experts"],
)
def test_other_losses_and_models_match_too(ranks, tmp_path, case, sharding):
    case = case | {"logging_steps": 2}  # so that train_loss takes in a step that was not logged
    theirs = train(tmp_path, ours=False, **batch(3), **case)
    for ours in ranks.run(3, train, tmp_path, **batch(1), **case, **sharding):
        assert 3 in ours.cp_sizes
        assert_alike(ours, theirs, ("loss", "grad_norm", "train_loss"))


@SHARDINGS
def test_bfloat16_stays_near_the_original(ranks, tmp_path, sharding):
    case = {"form": "text", "bf16": True, "learning_rate": 0.03}
    theirs = train(tmp_path, ours=False, **batch(6), **case)
    ours = ranks.run(3, train, tmp_path, **batch(2), **case, **sharding)[0]
    for name in ("loss", "grad_norm"):
        assert ours.series(name) == pytest.approx(theirs.series(name), rel=0.03)


@SHARDINGS
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_run_resumed_on_fewer_ranks_equals_an_unbroken_one(ranks, tmp_path, sharding, lora):
    """The checkpoint of step 4 lies inside the second epoch."""
    settings = batch(1, 2) | sharding | {"lora": lora, "budget": 20, "max_steps": 7}
    settings |= {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 0.01}
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 3}
    whole = ranks.run(3, train, tmp_path, **settings, **saving)[0]
    assert {path.name for path in tmp_path.iterdir()} == {f"checkpoint-{n}" for n in (4, 6, 7)}

    checkpoint = str(tmp_path / "checkpoint-4")
    for size, tolerance in ((3, 0), (2, 2e-6)):
        resumed = ranks.run(size, train, tmp_path, resume=checkpoint, **settings)[0]
        assert resumed.events[0] == ("begin", 4)
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=tolerance)
        assert resumed.series("loss") == pytest.approx(whole.series("loss"), rel=1e-5)

    last = tmp_path / "checkpoint-7"
    if lora:
        loaded = PeftModel.from_pretrained(make_model("llama"), last)
    else:
        loaded = AutoModelForCausalLM.from_pretrained(last)
    torch.testing.assert_close(loaded.state_dict(), whole.weights, rtol=0, atol=0)


def evaluate_and_train_twice(folder, **settings):
    with mock.patch.dict(os.environ):
        trainer = build(folder, max_steps=1, **settings)
        trainer.evaluate()
        trainer.train()
        trainer.train()
    return trainer.model.state_dict()


def test_an_evaluation_before_training_does_not_cost_ddp(ranks, tmp_path):
    theirs = evaluate_and_train_twice(tmp_path, ours=False, **batch(6))
    for ours in ranks.run(3, evaluate_and_train_twice, tmp_path, **batch(2)):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


def test_a_bad_row_stops_every_rank_and_is_named(ranks, tmp_path):
    data = make_data("tokens").map(
        lambda row, n: {"labels": [0] * len(row["labels"])} if n == 7 else row, with_indices=True
    )
    for message in ranks.run(3, fault, tmp_path, **batch(2), given={"train_dataset": data}):
        assert "row 7 of train_dataset has labels that differ" in message


def fault_of_a_lone_trainer(folder):
    with mock.patch.object(accelerate.Accelerator, "num_processes", 1):
        return fault(folder)


def test_ranks_that_the_trainer_does_not_see_are_refused(ranks, tmp_path):
    """It would wrap nothing in DDP, so each rank would step on its share of the gradient."""
    for message in ranks.run(2, fault_of_a_lone_trainer, tmp_path):
        assert "the process group" in message


def test_a_cost_file_decides_the_plans_and_calibration_leaves_one(ranks, tmp_path):
    """Rings are free in one file and dear in the other, and every sample fits one rank."""
    sizes = {}
    for name, per_hop in (("free", 0.0), ("dear", 1e3)):
        dyncp.save_cost_file(tmp_path / name, dyncp.CostModel(1.0, 1.0, 0.0, per_hop, 0.0, 0.0))
        given = {"cost_file": tmp_path / name}
        (outcome, _) = ranks.run(2, train, tmp_path, **batch(1), budget="auto", given=given)
        sizes[name] = outcome.cp_sizes
    assert 2 in sizes["free"] and sizes["dear"] == {1}

    given |= {"calibrate": True}
    ranks.run(2, train, tmp_path, **batch(4), budget=24, given=given, max_steps=12)
    assert dyncp.load_cost_file(tmp_path / "dyncp-cost.json").per_token < 0.01


@pytest.mark.parametrize(
    ("policy", "case"),
    [
        ("planned", {"form": "completions", "activation_checkpointing": True}),
        ("planned", FSDP | {"lora": True, "fsdp_config": {"activation_checkpointing": True}}),
        ("keep-attention", FSDP | {"torch_compile_backend": "aot_eager"}),
    ],
    ids=["planned", "planned with LoRA under FSDP", "compiled"],
)
def test_recompute_policies_and_compiling_give_the_originals_weights(ranks, tmp_path, policy, case):
    plain = {name: case[name] for name in ("form", "lora") if name in case}
    theirs = train(tmp_path, ours=False, **batch(4), **plain, **EVALUATED)
    given = {"recompute_policy": policy}
    for ours in ranks.run(
        2, train, tmp_path, budget=24, given=given, **batch(2), **case, **EVALUATED
    ):
        assert 2 in ours.cp_sizes
        assert_alike(ours, theirs, LOGGED)
