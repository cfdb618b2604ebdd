"""Our trainers lose no work, change nothing silently, and report no loss that was not measured."""

import json
import math
import os
import shutil
from unittest import mock

import datasets
import pyarrow as pa
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dyncp
from tests.huggingface.models import make_model
from tests.huggingface.test_resuming import DATA, STORED
from tests.huggingface.trainers.runs import (
    FSDP,
    LENGTHS,
    SETTINGS,
    assert_alike,
    build,
    fault,
    make_data,
    train,
)
from trainer.divergence import DivergenceError
from trainer.output_locks import LOCK_FILE, OutputLocks

IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2, "budget": 48}
SAVED = IN_ORDER | {"save_strategy": "steps", "save_steps": 2}


def without_targets(rows, count=6):
    def mask(row, number):
        return {"labels": [-100] * len(row["labels"])} if number in rows else row

    return make_data("tokens", LENGTHS[:count]).map(mask, with_indices=True)


def steps_in(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


class After(transformers.TrainerCallback):
    """Calls `action` with the callback's keywords after one step's update."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **keywords):
        if state.global_step == self.step:
            self.action(**keywords)


def after(step, action):
    return {"callbacks": [After(step, action)]}


def trainer_of(form, data, **settings):
    """TRL's preparation would drop the rows without targets, so it is skipped."""
    if form == "text":
        settings["dataset_kwargs"] = {"skip_prepare_dataset": True}
    return settings | {"form": form, "given": {"train_dataset": data, "eval_dataset": data}}


@pytest.mark.parametrize("form", ["tokens", "text"])
def test_a_batch_without_targets_is_left_out_of_the_evaluation(tmp_path, form):
    data, settings = without_targets({2, 3}), {"per_device_eval_batch_size": 2}
    expected = build(tmp_path, ours=False, **settings).evaluate(data)["eval_loss"]
    trainer = build(tmp_path, **trainer_of(form, data, **settings))
    sound = trainer.evaluate(data.select([0, 1, 4, 5]))
    assert math.isnan(trainer.evaluate(data.select([2, 3]))["eval_loss"])
    for compute_metrics in (None, lambda _: {}):  # which needs the padded loop
        trainer.compute_metrics = compute_metrics
        found = trainer.evaluate(data)
        assert found["eval_loss"] == pytest.approx(expected, rel=1e-5)
        if form == "text":
            assert found["eval_entropy"] == pytest.approx(sound["eval_entropy"], rel=1e-5)


@pytest.mark.parametrize("form", ["tokens", "text"])
def test_a_step_without_targets_has_no_loss(tmp_path, form, caplog):
    settings = trainer_of(form, without_targets({2, 3}), **IN_ORDER)
    each = train(tmp_path, **settings)
    assert [line["step"] for line in each.logs if {"loss", "entropy"} & set(line)] == [1, 3]
    mean = [pytest.approx(sum(each.series("loss")) / 2)]
    assert each.series("train_loss") == mean
    assert train(tmp_path, **settings, logging_steps=3).series("loss") == mean
    assert "has no targets" in caplog.text and "learned nothing" not in caplog.text

    nothing = build(tmp_path, **trainer_of(form, without_targets(range(6))))
    assert math.isnan(nothing.train().training_loss)
    assert "the model has learned nothing" in caplog.text


def test_a_resume_on_other_rows_of_the_same_lengths_is_refused(tmp_path):
    whole = train(tmp_path, **SAVED)
    rows, resume = make_data("tokens").to_list(), str(tmp_path / "checkpoint-2")
    copied = train(tmp_path, **SAVED, resume=resume, given={"train_dataset": rows})
    torch.testing.assert_close(copied.weights, whole.weights, rtol=0, atol=0)

    last = rows[-1]
    other_token = last | {"input_ids": [last["input_ids"][0] ^ 1, *last["input_ids"][1:]]}
    other_mask = last | {"labels": [*last["labels"][:-1], -100]}
    for changed in (
        datasets.Dataset.from_list([*rows[:-1], other_token]),
        [*rows[:-1], other_mask],
    ):
        message = fault(tmp_path, **SAVED, resume=resume, given={"train_dataset": changed})
        assert "the same lengths, but other tokens or labels" in message


def test_a_resume_on_another_model_is_refused(tmp_path):
    settings = SAVED | {"lora": True}
    train(tmp_path, **settings)
    message = fault(tmp_path, **settings, resume=True, config={"hidden_act": "gelu"})
    assert 'hidden_act = "silu" in the model\'s config' in message

    trainer = build(tmp_path, lora=True, **{k: v for k, v in SAVED.items() if k != "budget"})
    trainer.model.peft_config["default"].lora_alpha = 3
    with pytest.raises(ValueError, match="lora_alpha = 8 in peft_config"):
        trainer.train(True)
    trainer.model.peft_config["default"].lora_alpha = 8
    trainer.model.get_input_embeddings().weight.data[-1] += 0.5
    with pytest.raises(ValueError, match="frozen weights other than this model's"):
        trainer.train(True)


def test_a_resume_says_what_changed_and_carries_its_totals_on(tmp_path, caplog):
    settings = SAVED | {"form": "text", "optim": "adamw_torch", "logging_steps": 3}
    settings |= {"include_num_input_tokens_seen": "non_padding", "learning_rate": 0.01}
    whole = train(tmp_path, **settings)
    settings["resume"] = str(tmp_path / "checkpoint-2")
    resumed = train(tmp_path, **settings)
    for name in ("num_tokens", "num_input_tokens_seen", "total_flos"):
        assert resumed.series(name) == whole.series(name) != []
    assert "resuming" not in caplog.text

    train(tmp_path, **settings, weight_decay=0.1, adam_beta2=0.9, max_grad_norm=0.5)
    assert "max_grad_norm was 1.0 and is now 0.5" in caplog.text
    assert "weight_decay stays 0.0 and not 0.1" in caplog.text
    assert "adam_beta2) stays (0.9, 0.999) and not (0.9, 0.9)" in caplog.text


@pytest.mark.parametrize("name", ["dyncp_batches.json", "dyncp_run.json"])
def test_a_damaged_record_is_named(tmp_path, name):
    train(tmp_path, **SAVED, max_steps=1)
    for content in (b"", b"[]", b"\xff", b'{"version": 1}'):
        (tmp_path / "checkpoint-1" / name).write_bytes(content)
        assert f"checkpoint-1/{name} is damaged" in fault(tmp_path, **SAVED, resume=True)


def test_a_checkpoint_whose_save_was_cut_short_is_passed_over(tmp_path, caplog):
    whole = train(tmp_path, **SAVED)
    (tmp_path / "checkpoint-3" / "trainer_state.json").unlink()
    resumed = train(tmp_path, **SAVED, resume=True)
    assert resumed.events[0] == ("begin", 2) and "passing over" in caplog.text
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_a_checkpoint_of_the_second_release_still_resumes(tmp_path):
    """The stored files must never be written again: they stand for what users have on disk."""
    saved = shutil.copytree(STORED / "trainer", tmp_path / "saved")
    tokens = pa.ipc.open_file(DATA).read_all()["input_ids"].to_pylist()
    settings = SETTINGS | {"max_steps": 5, "per_device_train_batch_size": 3}
    trainer = dyncp.huggingface.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(STORED / "model"),
        transformers.TrainingArguments(saved, **settings),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokens],
    )
    trainer.train(True)
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert losses[2:] == pytest.approx(json.loads((saved / "later_losses.json").read_text()))


def test_a_second_job_on_one_output_dir_is_refused(tmp_path):
    with OutputLocks() as first:
        first.add_folder("output_dir", tmp_path)
        first.acquire()
        message = fault(tmp_path, **SAVED)
    assert f"output_dir {tmp_path} is in use by another job, process {os.getpid()}" in message


def test_a_job_that_was_overtaken_saves_no_more(tmp_path):
    def come_and_go(**_):
        (tmp_path / LOCK_FILE).unlink()
        (tmp_path / "checkpoint-9").mkdir()

    assert "has taken over output_dir" in fault(tmp_path, **SAVED, given=after(1, come_and_go))
    assert steps_in(tmp_path) == [9]


def spoil_gradient(model, **_):
    model.get_decoder().norm.register_forward_hook(lambda _, __, output: output * math.nan)


def diverge(folder, step, action, **settings):
    with pytest.raises(DivergenceError) as caught:
        train(folder, **SAVED | settings, given=after(step, action))
    return str(caught.value)


def check_that_good_steps_are_kept(run, folder, **settings):
    settings |= {"max_steps": 5, "save_total_limit": 1, "include_num_input_tokens_seen": "all"}
    whole = run(train, folder / "whole", **SAVED | settings)
    message = run(diverge, folder, 3, spoil_gradient, **settings)
    assert (
        f"nan in step 4, so that step is not applied; the latest checkpoint is {folder}" in message
    )
    assert steps_in(folder) == [2, 3]
    resumed = run(train, folder, **SAVED | settings, resume=True)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert resumed.series("num_input_tokens_seen") == whole.series("num_input_tokens_seen")


def test_a_gradient_that_is_not_finite_costs_no_good_step(tmp_path):
    check_that_good_steps_are_kept(lambda f, *args, **kwargs: f(*args, **kwargs), tmp_path)


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_stops_all_shards_together(ranks, tmp_path):
    check_that_good_steps_are_kept(lambda *a, **k: ranks.run(2, *a, **k)[1], tmp_path, **FSDP)


@pytest.mark.parametrize(("value", "what"), [(math.nan, "weights are"), (3e38, "loss is")])
def test_ruined_weights_never_displace_sound_ones(tmp_path, value, what):
    def ruin(model, **_):
        model.get_decoder().norm.weight.data.fill_(value)

    assert f"after step 3 the {what} not finite" in diverge(tmp_path, 3, ruin, save_total_limit=1)
    assert steps_in(tmp_path) == [2]
    weights = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    assert all(weight.abs().max() < 10 for weight in weights.values())
    assert "there is no checkpoint" in diverge(tmp_path, 3, ruin, save_strategy="no")


def test_a_bad_row_costs_no_good_step(tmp_path):
    data = make_data("tokens").map(
        lambda row, n: {"labels": [0] * len(row["labels"])} if n == 7 else row, with_indices=True
    )
    assert "row 7" in fault(tmp_path, **SAVED, max_steps=5, given={"train_dataset": data})
    assert steps_in(tmp_path) == [2, 3]


class Reader(transformers.TrainerCallback):
    """Looks at loss masks, as people do."""

    def __init__(self):
        self.labels = []

    def on_train_begin(self, args, state, control, train_dataloader, **_):
        self.labels.append(next(iter(train_dataloader))["labels"].tolist())

    on_step_end = on_train_begin

    def on_evaluate(self, args, state, control, eval_dataloader, **_):
        self.labels.append([batch["labels"].tolist() for batch in eval_dataloader])


@pytest.mark.parametrize("form", ["tokens", "completions"])
def test_callbacks_and_scripts_read_the_originals_batches(tmp_path, form):
    settings = {"form": form, "budget": 48, "eval_strategy": "steps", "eval_steps": 2}
    ours, theirs = Reader(), Reader()
    assert_alike(
        train(tmp_path, **settings, given={"callbacks": [ours]}),
        train(tmp_path, **settings, given={"callbacks": [theirs]}, ours=False),
    )
    assert ours.labels == theirs.labels
    loader = build(tmp_path, form=form).get_train_dataloader()
    assert next(iter(loader))["labels"].tolist() == theirs.labels[0]
    assert not torch.distributed.is_initialized()


def launched_by_accelerate(folder, run, version):
    environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": version}
    environment |= {"FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
    with mock.patch.dict(os.environ, environment):
        return run(folder, per_device_train_batch_size=2, budget=20)


@pytest.mark.slow
def test_fsdp_from_accelerates_yaml_shards_on_cpus(ranks, tmp_path):
    ours = ranks.run(2, launched_by_accelerate, tmp_path, train, "2")[0]
    assert ours.is_sharded
    assert_alike(ours, train(tmp_path, ours=False, per_device_train_batch_size=4))
    assert "only FSDP2 works" in ranks.run(2, launched_by_accelerate, tmp_path, fault, "1")[0]


@pytest.mark.parametrize(
    ("form", "advice"),
    [("tokens", "cut the rows of the dataset to 16"), ("text", "set max_length=16 in SFTConfig")],
)
def test_a_models_refusal_advises_in_the_trainers_own_terms(tmp_path, form, advice):
    config = {"attention_dropout": 0.1, "max_position_embeddings": 16}
    config["rope_parameters"] = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    message = fault(tmp_path, form=form, config=config, budget=48)
    assert advice in message and "pass attention_dropout=0.0 to from_pretrained" in message
    assert "--" not in message


def test_a_models_refusal_advises_an_own_loop_in_its_terms():
    with pytest.raises(ValueError, match=r"pass attention_dropout=0\.0 to from_pretrained"):
        dyncp.huggingface.PackedCausalLM(make_model("llama", attention_dropout=0.1))
