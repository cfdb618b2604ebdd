"""A fault in the user's data or code stops all ranks, names its cause, and loses no step."""

import os
import sys
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist
import trl
from accelerate.utils import broadcast_object_list

import dyncp
from tests.huggingface.trainers.runs import FSDP, SETTINGS, make_tokenizer, stalling
from tests.huggingface.trainers.test_streams import Stream
from tests.huggingface.trainers.trl_runs import END, batch, make_rows, share_of_even_tokens, train
from tests.huggingface.vision import make_vlm
from trainer.agreement import Agreement, RankError
from trainer.huggingface.trainers.faults import SharedFaults

SAVING = {"save_strategy": "steps", "save_steps": 9, "max_steps": 4, "budget": 40}


def fault(method, model, folder, **settings):
    if method != "DPO":
        settings["shuffle_dataset"] = False
    if method == "GRPO":
        settings["num_generations"] = 2
    with pytest.raises(ValueError) as caught:
        train(method, model, folder, **SAVING | settings)
    return str(caught.value)


def checkpoints(folder):
    return [path.parent.name for path in folder.glob("checkpoint-*/trainer_state.json")]


def stream_with(method, spoil):
    """Spoils row 2, which is read for step 2: GRPO takes one row a step, and reads one ahead."""
    rows = make_rows(method).to_iterable_dataset()
    return rows.map(lambda row, n: spoil(row) if n == 2 else row, with_indices=True)


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_a_stream_that_stalls_is_named_in_one_process(saved, tmp_path, method):
    with stalling() as stall:
        given = {"train_dataset": stream_with(method, lambda _: stall())}
        message = fault(method, saved("llama"), tmp_path, given=given, **batch(2))
    assert message.startswith("train_dataset") and "has stalled for 720 s" in message
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def fault_of_stream(method, model, folder, how):
    with stalling() as stall:
        spoil = {"stalls": lambda _: stall(), "differs": lambda row: row | {"prompt": "w1 "}}[how]
        given = {"train_dataset": stream_with(method, spoil if dist.get_rank() else dict)}
        return fault(method, model, folder, given=given, **batch(1))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@pytest.mark.parametrize(
    ("how", "named"), [("stalls", "has stalled"), ("differs", "rank 1 has train_dataset")]
)
def test_a_stream_that_goes_wrong_on_one_rank_stops_all(ranks, saved, tmp_path, method, how, named):
    faults = ranks.run(2, fault_of_stream, method, saved("llama"), tmp_path, how)
    assert all(named in each for each in faults), faults
    assert checkpoints(tmp_path) == ["checkpoint-1"]


def test_dpo_refuses_to_resume_on_another_stream(saved, tmp_path):
    run, rows = ("DPO", saved("llama"), tmp_path), make_rows("DPO")
    given = {"train_dataset": rows.to_iterable_dataset()}
    train(*run, given=given, **batch(2), **SAVING | {"max_steps": 1})
    given = {"train_dataset": rows.skip(1).to_iterable_dataset()}
    assert "it has other rows in batch 1" in fault(*run, given=given, resume=True, **batch(2))


def test_grpo_resumes_only_on_a_stream_with_the_prompts_that_it_last_trained_on(saved, tmp_path):
    """Step 3 is read and fails, so the checkpoint's last batch is not the last that was read."""
    run, rows = ("GRPO", saved("llama"), tmp_path), make_rows("GRPO", [3, 4, 50, 5])

    def on(*numbers):
        return {"given": {"train_dataset": rows.select(numbers).to_iterable_dataset()}}

    assert "the largest group holds" in fault(*run, **on(0, 1, 2, 3), **batch(1, 2))
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    for numbers, how in {(1, 0, 3): "has other prompts in", (0,): "ends before"}.items():
        message = fault(*run, **on(*numbers), resume=True, **batch(1, 2))
        assert f"it {how} batch 4 of epoch 0" in message

    # The bad row is gone, and a step has another number of passes, as on more ranks.
    settings = SAVING | {"num_generations": 2, "shuffle_dataset": False, "max_steps": 3}
    resumed = train(*run, **on(0, 1, 3), resume=True, **batch(2), **settings)
    assert resumed.events[0] == ("begin", 2)


def test_a_stream_whose_prompts_trl_cannot_repeat_is_refused(saved, tmp_path):
    given = {"train_dataset": Stream(make_rows("Distillation").to_list())}
    message = fault("Distillation", saved("llama"), tmp_path, given=given)
    assert "give a datasets.IterableDataset" in message


def fail_on_rank_1(trainer):
    if trainer.state.global_step == 1 and dist.get_rank() == 1:
        raise KeyError("broken")


def spoil_rollouts(trainer):
    def rollout(prompts, trainer):
        trainer.accelerator.gather(torch.zeros(1))
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        fail_on_rank_1(trainer)
        completion_ids = trainer._generate_single_turn(prompt_ids, None, {}, 1)[0]
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    trainer.rollout_func = rollout


def spoil_rewards(trainer):
    def reward(completions, **_):
        own = torch.ones(1)
        work = dist.all_reduce(own, async_op=True) if dist.get_rank() == 0 else None
        trainer._agreement.gather(None)  # rank 0 gets here only if its call has not waited
        (work or dist.all_reduce(own, async_op=True)).wait()
        dist.all_reduce(own)
        assert own.item() == 4
        fail_on_rank_1(trainer)
        return broadcast_object_list([float(n) for n in range(len(completions))])

    trainer.reward_funcs[0] = reward


def spoil_environment(trainer):
    class Environment:
        def reset(self, **_):
            fail_on_rank_1(trainer)

    trainer.environment_factories, trainer._multi_environment = {None: Environment}, False
    trainer._environment_pool = {None: []}


def spoil_dataset(name):
    def spoil(trainer):
        getattr(trainer, name).set_transform(lambda rows: fail_on_rank_1(trainer) or rows)

    return spoil


USER_CODE = {
    "rollout_func": spoil_rollouts,
    "a reward function": spoil_rewards,
    "an environment": spoil_environment,
    "train_dataset": spoil_dataset("train_dataset"),
    "eval_dataset": spoil_dataset("eval_dataset"),
}


def fault_of_user_code(method, model, folder, culprit):
    settings = {"eval_strategy": "steps", "eval_steps": 1} if culprit == "eval_dataset" else {}
    settings |= batch(1) | FSDP | {"fixed": False, "change": USER_CODE[culprit]}
    return fault(method, model, folder, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "culprit"),
    [
        ("GRPO", "rollout_func"),
        ("GRPO", "a reward function"),
        ("Distillation", "an environment"),
        ("GRPO", "train_dataset"),
        ("Distillation", "eval_dataset"),
        ("DPO", "train_dataset"),
    ],
)
def test_an_exception_on_one_rank_is_named_on_all(ranks, saved, tmp_path, method, culprit):
    """Under FSDP, where the other rank would go on to wait in the model's `generate`."""
    told, own = ranks.run(2, fault_of_user_code, method, saved("llama"), tmp_path, culprit)
    assert own.startswith(culprit) and own.endswith("failed: KeyError: 'broken'")
    assert told == f"on rank 1: {own}"
    assert checkpoints(tmp_path) == ["checkpoint-1"]


@pytest.mark.slow
def test_continuous_batching_is_refused_for_a_sharded_model(ranks, saved, tmp_path):
    settings = batch(1) | FSDP | {"use_transformers_continuous_batching": True}
    for message in ranks.run(2, fault, "GRPO", saved("llama"), tmp_path, **settings):
        assert "use_transformers_continuous_batching under FSDP: " in message


def fault_beside_an_unknown_collective():
    agreement = Agreement(timeout=0.01)
    if dist.get_rank() == 1:
        with pytest.raises(RankError) as caught, SharedFaults(agreement, "rollout_func"):
            raise KeyError("broken")
    dist.barrier()  # stands for a collective of the user's, in which rank 0 has waited so far
    if dist.get_rank() == 0:  # completes the all-reduce that rank 1 gave up on
        dist.all_reduce(torch.tensor([0]), dist.ReduceOp.MAX, agreement.group)
    dist.barrier()
    agreement.close()
    return str(caught.value) if dist.get_rank() == 1 else None


@pytest.mark.slow
def test_a_rank_that_cannot_tell_the_others_still_names_its_fault(ranks):
    _, message = ranks.run(2, fault_beside_an_unknown_collective)
    assert message.startswith("rollout_func failed: KeyError: 'broken'. The other ranks could not")


def turns_with_tools(method, model, folder):
    """Only rank 1's first turn of each step calls the tool."""
    calls, turns = [], []

    def echo():
        calls.append(None)
        return "w1"

    def give_tool(trainer):
        def parse(_tokenizer, _ids, **_):
            turns.append(None)
            call = {"type": "function", "function": {"name": "echo", "arguments": {}}}
            is_calling = dist.get_rank() == 1 and len(turns) % 2
            return {"role": "assistant", "content": "", "tool_calls": [call] * is_calling}

        trainer.tools = trainer._standalone_tools = [echo]
        trainer._tokenizer.response_schema = {}
        trainer._get_tool_suffix_ids = lambda _: [END]
        trainer.max_completion_length = 16  # room for a second turn of 4 tokens
        trainer.processing_class.apply_chat_template = lambda **_: {"input_ids": [[7, 8]]}
        parser.side_effect = parse

    chats = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "w1"}]}] * 4)
    settings = batch(1) | FSDP | {"max_steps": 2, "max_completion_length": 4, "fixed": False}
    settings |= {"num_generations": 2} if method == "GRPO" else {}
    home = sys.modules[getattr(trl, f"{method}Trainer").__module__]
    with mock.patch.object(home, "parse_response") as parser:
        train(method, model, folder, given={"train_dataset": chats}, change=give_tool, **settings)
    return len(calls), len(turns)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["GRPO", "Distillation"])
def test_ranks_of_a_sharded_model_may_differ_in_their_tool_calls(ranks, saved, tmp_path, method):
    assert ranks.run(2, turns_with_tools, method, saved("llama"), tmp_path) == [(0, 2), (2, 4)]


@pytest.mark.parametrize(
    ("method", "where"), [("DPO", "row 1 of train_dataset"), ("GRPO", "a prompt")]
)
def test_image_placeholders_without_pixels_are_refused(tmp_path, method, where):
    """This model's placeholder has the id of the word "assistant"."""
    rows = make_rows(method, [3, 3]).map(
        lambda row, n: {"prompt": row["prompt"] + "assistant " * 4 * n}, with_indices=True
    )
    settings, arguments = SETTINGS | batch(4), {"ref_model": make_vlm("llava", torch.float32)}
    if method == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 1}
        arguments = {"reward_funcs": share_of_even_tokens}
    with mock.patch.dict(os.environ), pytest.raises(ValueError) as caught:
        getattr(dyncp.huggingface, f"{method}Trainer")(
            make_vlm("llava", torch.float32),
            args=getattr(trl, f"{method}Config")(tmp_path, **settings),
            train_dataset=rows,
            processing_class=make_tokenizer(),
            **arguments,
        ).train()
    assert f"{where} has 4 placeholder tokens" in str(caught.value)
    assert str(caught.value).endswith("train on text, or use TRL's trainer")
