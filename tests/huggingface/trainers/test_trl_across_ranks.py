"""Several ranks of our DPO, GRPO and distillation trainers against TRL's in one process."""

import statistics

import pytest
import torch

from tests.huggingface.models import make_model
from tests.huggingface.trainers.runs import FSDP
from tests.huggingface.trainers.trl_runs import (
    assert_alike,
    batch,
    make_rows,
    share_of_even_tokens,
    train,
)

pytestmark = pytest.mark.slow

CASES = {
    "DPO": {"eval_steps": 3},  # the third batch is the epoch's last, and has 5 of 6 pairs
    "GRPO": {"eval_steps": 3, "beta": 0.1, "num_iterations": 2, "epsilon": 0.02},
    "Distillation": {"eval_steps": 3, "beta": 0.5},
}


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("method", CASES)
def test_three_steps_give_trls_weights_and_logs(ranks, saved, tmp_path, method, lora):
    """Without LoRA, DDP has 2 ranks and FSDP 3, and with LoRA it is the other way round."""
    run = method, saved("llama" if lora else "qwen2"), tmp_path
    settings = CASES[method] | {"eval_strategy": "steps", "lora": lora}
    settings["activation_checkpointing"] = lora
    theirs = train(*run, ours=False, **batch(6), **settings)
    assert min(theirs.series("grad_norm")) > 1e-2
    for size, sharding in zip((3, 2) if lora else (2, 3), ({}, FSDP), strict=True):
        outcomes = ranks.run(size, train, *run, **batch(1, 6 // size), **settings, **sharding)
        for ours in outcomes:
            assert_alike(ours, theirs)
            assert method == "Distillation" or size in ours.cp_sizes
            if method == "Distillation" or not lora:
                assert size in ours.frozen_cp_sizes
                assert ours.frozen_is_sharded == bool(sharding)


@pytest.mark.parametrize(
    ("method", "case"),
    [
        ("DPO", {"loss_type": ["aot", "sft"], "precompute_ref_log_probs": True}),
        (
            "GRPO",
            {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1, "entropy_coef": 0.1},
        ),
    ],
)
def test_losses_over_the_whole_batch_and_other_references_match_too(
    ranks, saved, tmp_path, method, case
):
    def arguments():
        return {"eval_dataset": None} | (
            {"ref_model": make_model("qwen2")} if method == "DPO" else {}
        )

    run, case = (method, saved("llama"), tmp_path), case | {"max_steps": 2}
    theirs = train(*run, ours=False, given=arguments(), **batch(6), **case)
    given = arguments() | {"recompute_policy": "planned"}
    for ours in ranks.run(2, train, *run, given=given, **batch(3), **case, **FSDP):
        assert_alike(ours, theirs)


def test_dpo_resumed_on_fewer_ranks_equals_an_unbroken_run(ranks, saved, tmp_path):
    run, settings = ("DPO", saved("llama"), tmp_path), batch(2) | FSDP | {"max_steps": 5}
    settings |= {"sync_ref_model": True, "ref_model_sync_steps": 2}
    whole = ranks.run(3, train, *run, **settings, save_strategy="steps", save_steps=4)[0]
    resumed = ranks.run(2, train, *run, resume=str(tmp_path / "checkpoint-4"), **settings)[0]
    assert resumed.events[0] == ("begin", 4)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=2e-6)


def test_distillation_on_sampled_completions_resumes_bit_for_bit(ranks, saved, tmp_path):
    run = "Distillation", saved("llama"), tmp_path
    settings = batch(2, 2) | {"fixed": False, "lora": True, "bf16": True} | FSDP
    whole = ranks.run(2, train, *run, **settings, save_strategy="steps", save_steps=2)[0]
    resumed = ranks.run(2, train, *run, resume=str(tmp_path / "checkpoint-2"), **settings)[0]
    assert resumed.events[0] == ("begin", 2)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_sharded_model_generates_and_its_reward_rises(ranks, saved, tmp_path):
    """The reward is the share of even tokens, which is a half by chance."""
    settings = {"optim": "adamw_torch", "learning_rate": 0.02, "lr_scheduler_type": "constant"}
    settings |= batch(12) | {"num_generations": 6, "max_steps": 11, "max_completion_length": 4}
    run = "GRPO", saved("llama"), tmp_path
    outcome = ranks.run(2, train, *run, fixed=False, budget=64, **settings, **FSDP)[0]
    rewards = outcome.series("reward")
    assert outcome.shares_prefixes
    # Over six other seeds, the first 8 steps alone gave a rise of 0.22 to 0.40.
    assert statistics.mean(rewards[-3:]) > statistics.mean(rewards[:2]) + 0.1


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_a_stream_of_uneven_shards_gives_the_batches_of_one_process(ranks, saved, tmp_path, method):
    """It ends within the run. DPO's last batch has one pair, and a GRPO group spans both ranks."""
    stream = make_rows(method, [9, 3, 5, 4, 8] if method == "DPO" else [9, 3, 5])
    given = dict.fromkeys(("train_dataset", "eval_dataset"), stream.to_iterable_dataset(3))
    settings = {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 4, "given": given}
    if method == "GRPO":
        settings |= {"num_generations": 4, "shuffle_dataset": False}
    run = method, saved("llama"), tmp_path
    theirs = train(*run, ours=False, **batch(4), **settings)
    for ours in ranks.run(2, train, *run, **batch(2), **settings):
        torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=3e-6)
        assert ours.events == theirs.events
        assert ours.series("eval_entropy") == pytest.approx(theirs.series("eval_entropy"), rel=3e-5)


def failing_on_rank_1(trainer_state, **keywords):
    if trainer_state.global_step == 1 and torch.distributed.get_rank() == 1:
        raise KeyError("judge")
    return share_of_even_tokens(**keywords)


def fault_of_rewards(*run, **settings):
    with pytest.raises(ValueError) as caught:
        train(*run, given={"reward_funcs": failing_on_rank_1}, **settings)
    return str(caught.value)


def test_a_reward_that_fails_on_one_rank_stops_all_and_loses_no_step(ranks, saved, tmp_path):
    run, settings = ("GRPO", saved("llama"), tmp_path), batch(1, 3) | FSDP | {"max_steps": 2}
    faults = ranks.run(2, fault_of_rewards, *run, **settings, save_strategy="steps", save_steps=9)
    named = "a reward function failed: KeyError: 'judge'"
    assert faults == [f"on rank 1: {named}", named]
    whole = train(*run, ours=False, **batch(6), max_steps=2)
    resumed = ranks.run(2, train, *run, resume=True, **settings)[0]
    assert resumed.events[0] == ("begin", 1)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=3e-6)
