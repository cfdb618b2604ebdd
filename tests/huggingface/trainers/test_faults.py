"""Our trainers lose no work, change nothing silently, and report no loss that was not measured."""

import json
import math
import os
import shutil
from unittest import mock

import datasets
import peft
import pyarrow as pa
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file

import dyncp
from scheduler_service.output_locks import OutputLocks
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
from trainer.huggingface.trainers import records

IN_ORDER = {"train_sampling_strategy": "sequential", "per_device_train_batch_size": 2, "budget": 48}
LOCK_FILE = "_dyncp.lock"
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
            self.action(control=control, **keywords)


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


def test_a_resume_with_lora_on_other_modules_is_refused(tmp_path):
    def settings(*modules, r=4, rows=(7, 8)):
        adapters = peft.LoraConfig(
            r=r,
            target_modules=list(modules),
            trainable_token_indices=list(rows),
            task_type="CAUSAL_LM",
        )
        return SAVED | {"form": "text", "given": {"peft_config": adapters}}

    train(tmp_path, **settings("q_proj", "k_proj"))
    train(tmp_path, **settings("k_proj", "self_attn.q_proj"), resume=True)
    for other, message in (
        (settings("q_proj", "v_proj"), "0.self_attn.k_proj.lora_A.default.weight, and this run"),
        (settings("q_proj", "k_proj", "v_proj"), "this run has base_model.model.model.layers.0"),
        (settings("q_proj", "k_proj", r=2), "default.r = 4 in peft_config"),
        (settings("q_proj", "k_proj", rows=(7, 9)), "trainable_token_indices = [7, 8]"),
    ):
        assert message in fault(tmp_path, **other, resume=True)


def test_betas_that_fsdp_loads_as_a_list_are_no_change(tmp_path, caplog):
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    asked = records.optimizer_settings(optimizer)
    optimizer.param_groups[0]["betas"] = [0.9, 0.999]
    records.report_optimizer(tmp_path, asked, optimizer)
    assert not caplog.text


def test_weights_that_were_unfrozen_in_mid_run_do_not_stop_a_resume(tmp_path):
    def run(resume):
        trainer = build(tmp_path, save_strategy="steps", save_steps=2)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.3)
        norm = trainer.model.get_decoder().norm.requires_grad_(False)
        trainer.add_callback(After(1, lambda **_: norm.requires_grad_(True)))
        return trainer.train(resume).global_step

    assert run(None) == run(str(tmp_path / "checkpoint-2")) == 3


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
        first.add("theirs", tmp_path / LOCK_FILE)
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


class Repair(transformers.TrainerCallback):
    """Passes over a bad step, as people do."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)


def test_a_callback_may_repair_a_gradient(tmp_path):
    def spoil_one_gradient(model, **_):
        model.get_decoder().norm.weight.register_hook(lambda gradient: gradient * math.nan)

    callbacks = [After(2, spoil_one_gradient), Repair()]
    ours = train(tmp_path, **IN_ORDER, given={"callbacks": callbacks})
    theirs = train(tmp_path, **IN_ORDER, given={"callbacks": callbacks}, ours=False)
    assert math.isnan(ours.series("grad_norm")[-1])
    assert_alike(ours, theirs, metrics=["epoch"])

    def spoil_one_batch(model, **_):
        bad = make_data("tokens")[4]["input_ids"][:9]

        def spoil(_, inputs, output):
            tokens = inputs[0].flatten().tolist()
            is_bad = any(tokens[at : at + 9] == bad for at in range(len(tokens)))
            return output * math.nan if is_bad else output

        model.get_input_embeddings().register_forward_hook(spoil)

    # The last batch has no finite loss on any weights, which is no fault of theirs.
    last = train(tmp_path, **SAVED, given={"callbacks": [After(2, spoil_one_batch), Repair()]})
    assert math.isnan(last.series("grad_norm")[-1]) and steps_in(tmp_path) == [2, 3]

    def overflow(model, **_):  # Clipping by an infinite norm leaves zeros, which is no repair.
        model.get_decoder().norm.weight.register_hook(lambda gradient: gradient + 3e38)

    assert "norm is inf in step 3" in diverge(tmp_path, 2, overflow)


def test_a_trial_that_diverges_does_not_end_a_search(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hp_params", lambda _: {})  # needs optuna
    trainer = build(tmp_path, given=after(1, spoil_gradient))
    trainer.hp_search_backend = transformers.trainer_utils.HPSearchBackend.OPTUNA
    trainer.hp_space = lambda _: {}
    trainer.train(trial=mock.Mock(number=0))
    assert math.isnan(trainer.evaluate()["eval_loss"])


def ask_to_save(control, **_):
    control.should_save = True


def save_on_one_rank(folder, how, **settings):
    """Rank 0 alone wants a checkpoint after step 2, as when each rank reads its own clock."""
    given = {"max_tokens_per_rank": 48}
    rows = 2 // settings.get("gradient_accumulation_steps", 1)
    settings |= {"train_sampling_strategy": "sequential", "per_device_train_batch_size": rows}
    with mock.patch.dict(os.environ), mock.patch("signal.signal"):
        trainer = build(folder, given=given, ddp_timeout=30, **settings)
        callbacks = trainer.callback_handler.callbacks
        managers = [each.jit_manager for each in callbacks if hasattr(each, "jit_manager")]
        actions = {
            "control": ask_to_save,
            "signal": lambda **_: managers[0]._enable_checkpoint(),
        }
        if trainer.is_world_process_zero():
            trainer.add_callback(After(2, actions[how]))
        return trainer.train().global_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "settings", "steps"),
    [
        ("control", FSDP | {"save_total_limit": 1}, 3),
        ("signal", {"enable_jit_checkpoint": True, "gradient_accumulation_steps": 2}, 2),
    ],
)
def test_one_rank_alone_may_ask_for_a_checkpoint(ranks, tmp_path, how, settings, steps):
    assert ranks.run(2, save_on_one_rank, tmp_path, how, **settings) == [steps] * 2
    assert steps_in(tmp_path) == [2]
    assert (tmp_path / "checkpoint-2" / "dyncp_run.json").exists()
    sharding = {"fsdp": settings["fsdp"]} if "fsdp" in settings else {}
    (resumed, _) = ranks.run(2, train, tmp_path, **IN_ORDER, **sharding, resume=True)
    whole = train(tmp_path, **IN_ORDER | {"per_device_train_batch_size": 4})
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=2e-6)


def test_a_checkpoint_that_a_callback_asks_for_is_guarded_too(tmp_path):
    settings = IN_ORDER | {"lora": True, "given": after(1, ask_to_save)}
    with OutputLocks() as other:
        other.add("theirs", tmp_path / LOCK_FILE)
        other.acquire()
        assert "another job" in fault(tmp_path, **settings)
    train(tmp_path, **settings)
    assert "hidden_act" in fault(tmp_path, **settings, resume=True, config={"hidden_act": "gelu"})


def test_the_lock_is_not_pushed_to_the_hub(tmp_path):
    def push(**_):
        trainer.hub_model_id, trainer.args.hub_strategy = "owner/model", "every_save"
        with mock.patch("huggingface_hub.HfApi.upload_folder") as upload:
            trainer._push_from_checkpoint(str(tmp_path / "checkpoint-2"))
        names = [path.name for path in tmp_path.iterdir()]
        ignored = upload.call_args.kwargs["ignore_patterns"]
        assert LOCK_FILE in names
        pushed.extend(filter_repo_objects(names, ignore_patterns=ignored))

    pushed = []
    trainer = build(tmp_path, save_strategy="steps", save_steps=2, given=after(3, push))
    trainer.push_in_progress = None
    trainer.train()
    assert "model.safetensors" in pushed and LOCK_FILE not in pushed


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
