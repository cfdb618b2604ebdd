"""A fault in the user's data or code stops all ranks, names its cause, and loses no step."""

import pytest
import torch.distributed as dist

from tests.huggingface.trainers.runs import stalling
from tests.huggingface.trainers.trl_runs import batch, make_rows, train

METHODS = ["DPO"]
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
    """`spoil` gets the first row of step 2, or of step 3 under TRL's loader, which reads ahead."""
    first = {"DPO": 2, "GRPO": 2, "Distillation": 4}[method]
    rows = make_rows(method).to_iterable_dataset()
    return rows.map(lambda row, n: spoil(row) if n == first else row, with_indices=True)


@pytest.mark.parametrize("method", METHODS)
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
@pytest.mark.parametrize("method", METHODS[:2])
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
