"""Our trainers in one process: their data, evaluation, checkpoints and refusals."""

import copy
import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers

import dyncp
from scheduler_service.client import SchedulerClient
from scheduler_service.errors import ServiceError
from tests.attention.test_operator import calls_logged
from tests.huggingface.models import make_model
from tests.huggingface.trainers.runs import (
    LENGTHS,
    SETTINGS,
    assert_alike,
    build,
    fault,
    make_data,
    make_tokenizer,
    train,
)
from tests.service_process import ServiceProcess
from trainer import sizing

SMALL = {"per_device_train_batch_size": 3, "budget": 48}


def padded(row):
    fill = 44 - len(row["input_ids"])
    return {
        "input_ids": row["input_ids"] + [0] * fill,
        "attention_mask": [1] * len(row["input_ids"]) + [0] * fill,
        "labels": row["labels"] + [-100] * fill,
    }


def on_disk(folder):
    make_data("tokens").save_to_disk(folder / "data", num_shards=2)
    return {"train_dataset": datasets.load_from_disk(folder / "data").shuffle(seed=1)}


def tokenizing(_folder):
    tokenizer = make_tokenizer()

    def collate(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=20, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return {name: batch[name] for name in ("input_ids", "attention_mask")} | {"labels": labels}

    return {"train_dataset": list(make_data("text")["text"]), "data_collator": collate}


def language_modelling(_folder):
    collator = transformers.DataCollatorForLanguageModeling(
        make_tokenizer(), mlm=False, pad_to_multiple_of=8
    )
    data = make_data("tokens").remove_columns("labels").add_column("source", ["web"] * len(LENGTHS))
    data = data.add_column("labels", [1] * len(LENGTHS))  # classes, which the collator replaces
    return {"train_dataset": data, "data_collator": collator}


def stored_padded(_folder):
    return {"train_dataset": make_data("tokens").map(padded), "data_collator": None}


@pytest.mark.parametrize("source", [on_disk, tokenizing, language_modelling, stored_padded])
def test_datasets_and_collators_give_the_originals_run(tmp_path, source):
    settings = SMALL | {"given": source(tmp_path), "max_steps": 2}
    assert_alike(train(tmp_path, **settings), train(tmp_path, ours=False, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_accumulation_steps": 4, "data_seed": 5},
        {"gradient_accumulation_steps": 3, "dataloader_drop_last": True},
        {"per_device_train_batch_size": 9, "train_sampling_strategy": "sequential"},
    ],
)
def test_epochs_end_as_the_originals_do(tmp_path, settings):
    settings = SMALL | {"max_steps": -1, "num_train_epochs": 1.5} | settings
    settings["include_num_input_tokens_seen"] = "non_padding"
    ours = train(tmp_path, **settings, dataloader_num_workers=2)
    theirs = train(tmp_path, ours=False, **settings)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=2e-6)
    assert [event[:2] for event in ours.events] == [event[:2] for event in theirs.events]
    assert ours.series("num_input_tokens_seen") == theirs.series("num_input_tokens_seen")


def test_evaluation_metrics_and_predictions_are_the_originals(tmp_path):
    def results(ours):
        trainer = build(tmp_path, ours=ours, per_device_eval_batch_size=3)
        sets = {"a": make_data("tokens", [9, 4]), "b": make_data("tokens", LENGTHS[:7])}
        losses = trainer.evaluate(sets)
        trainer.compute_metrics = lambda seen: {"mean": seen.predictions[:, 0].mean()}
        found = trainer.evaluate(), trainer.predict(sets["a"]).metrics
        return (
            losses["eval_a_loss"],
            losses["eval_b_loss"],
            found[0]["eval_mean"],
            found[1]["test_mean"],
        )

    assert results(ours=True) == pytest.approx(results(ours=False), rel=1e-5)


def test_the_model_stays_an_ordinary_one(tmp_path):
    generated = []

    class Sample(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            generated.append(model.generate(torch.tensor([[7, 8]]), max_new_tokens=2))

    trainer = build(tmp_path, given={"callbacks": [Sample()]}, max_steps=1)
    trainer.train()
    plain = make_model("llama")
    plain.load_state_dict(copy.deepcopy(trainer.model).state_dict())
    assert generated[0].equal(plain.generate(torch.tensor([[7, 8]]), max_new_tokens=2))
    assert trainer.model.config._attn_implementation == plain.config._attn_implementation
    assert not torch.distributed.is_initialized()


def test_a_recurrent_model_trains_and_then_evaluates(tmp_path):
    config = {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}

    def loss(ours):
        trainer = build(tmp_path, ours=ours, family="lfm2", config=config, max_steps=1)
        trainer.train()
        return trainer.evaluate()["eval_loss"]

    assert loss(ours=True) == pytest.approx(loss(ours=False), rel=1e-5)


def test_the_best_checkpoint_is_loaded_and_logs_reach_tensorboard(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = build(
        tmp_path,
        **every,
        report_to="tensorboard",
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    trainer.train()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    losses = [event.value for event in board.Scalars("eval/loss")]
    assert max(losses) > losses[-1]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(max(losses))


@pytest.mark.slow
def test_the_balance_loss_of_one_sample_and_layer_is_trls(tmp_path):
    settings = {"form": "text", "family": "qwen3_moe", "router_aux_loss_coef": 0.5}
    settings |= {"config": {"num_hidden_layers": 2}, "per_device_train_batch_size": 1, "budget": 48}
    ours, theirs = train(tmp_path, **settings), train(tmp_path, ours=False, **settings)
    assert_alike(ours, theirs, ("loss", "aux_loss", "grad_norm"))


def test_a_resume_that_would_skip_rows_is_refused(tmp_path):
    whole = train(tmp_path, **SMALL, save_strategy="steps", save_steps=2)
    saved = SMALL | {"resume": str(tmp_path / "checkpoint-2")}
    for change, expected in [
        ({"gradient_accumulation_steps": 2}, "global batch has 3 rows and this run's has 6"),
        ({"data_seed": 1}, "restore seed, data_seed"),
        ({"given": {"train_dataset": make_data("tokens", LENGTHS[::-1])}}, "train_dataset is not"),
    ]:
        assert expected in fault(tmp_path, **saved | change)
    assert train(tmp_path, **saved, data_seed=1, ignore_data_skip=True).events[0] == ("begin", 2)

    theirs = train(tmp_path, ours=False, **saved)
    torch.testing.assert_close(theirs.weights, whole.weights, rtol=0, atol=2e-6)

    record = tmp_path / "checkpoint-3" / "dyncp_batches.json"
    record.write_text(json.dumps({"version": 2}))
    assert "upgrade dyncp" in fault(tmp_path, **SMALL, resume=True)


def test_a_resume_keeps_the_kernels_measured_rate(tmp_path, monkeypatch):
    """A CPU's kernel is not timed, so each launch is given a rate here."""

    def last_price(flops, **settings):
        monkeypatch.setattr(sizing, "on_backend", lambda s, *_: replace(s, measured_flops=flops))
        train(tmp_path, **SMALL, save_strategy="steps", save_steps=2, **settings)
        record = json.loads((tmp_path / "checkpoint-3" / "dyncp_batches.json").read_text())
        return record["cost"]["per_token_squared"]

    first, resume = last_price(1e9), str(tmp_path / "checkpoint-2")
    assert last_price(2e9, resume=resume) == first
    assert last_price(2e9) == first / 2


def test_a_checkpoint_of_the_original_resumes(tmp_path):
    whole = train(tmp_path, ours=False, **SMALL, save_strategy="steps", save_steps=2)
    resumed = train(tmp_path, **SMALL, resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=2e-6)


def test_a_run_that_is_too_short_to_calibrate_says_so(tmp_path, caplog):
    train(tmp_path, **SMALL, given={"calibrate": True})
    assert "dyncp-cost.json holds those that the run began with" in caplog.text


def test_experts_that_are_saved_one_by_one_come_back_from_a_checkpoint(tmp_path):
    settings = SMALL | {"family": "qwen3_moe", "save_strategy": "steps", "save_steps": 1}
    whole = train(tmp_path, **settings)
    resumed = train(tmp_path, **settings, resume=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)

    worst = {"load_best_model_at_end": True, "greater_is_better": True, "eval_strategy": "steps"}
    loaded = train(tmp_path / "best", **settings, **worst)
    losses = loaded.series("eval_loss")
    step = 1 + losses.index(max(losses))
    assert step < 3
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"best/checkpoint-{step}")
    torch.testing.assert_close(loaded.weights, dict(saved.state_dict()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_service_gives_the_same_run(tmp_path):
    make_data("tokens").select_columns("input_ids").save_to_disk(tmp_path / "data")
    with ServiceProcess(tmp_path / "data") as service:
        served = train(tmp_path, **SMALL, given={"scheduler_addr": service.address})
        with SchedulerClient(service.address) as client:
            (job,) = client.stats()["replicas"][0]["jobs"]
        assert (job["state"], job["completed_iterations"]) == ("finished", 3)
        assert job["totals"]["samples"] == 3 * SMALL["per_device_train_batch_size"]
        assert job["tokens_per_second"] > 0 and job["run_name"] == str(tmp_path)[-100:]
        assert job["status"]["loss"] == pytest.approx(served.series("loss")[-1])
        assert job["status"]["iterations"] == 3

        # The service takes no negative number. Such a loss is left out, and the step still counts.
        negative = dyncp.huggingface.TokenLoss(lambda output, _: output.log_probs)
        given = {"scheduler_addr": service.address, "token_loss": negative}
        train(tmp_path, **SMALL, given=given, max_steps=1, run_name="negative")
        with SchedulerClient(service.address) as client:
            jobs = {job["run_name"]: job for job in client.stats()["replicas"][0]["jobs"]}
        assert jobs["negative"]["completed_iterations"] == 1
        assert jobs["negative"]["status"]["loss"] is None
        service.kill()
        with pytest.raises(ServiceError, match=service.address):
            train(tmp_path, **SMALL, given={"scheduler_addr": service.address}, ddp_timeout=2)
    assert_alike(served, train(tmp_path, **SMALL))


def test_arguments_that_cannot_be_honoured_are_all_named(tmp_path):
    settings = {
        "auto_find_batch_size": True,
        "ddp_static_graph": True,
        "label_names": ["targets"],
        "label_smoothing_factor": 0.1,
        "neftune_noise_alpha": 5.0,
        "optim": "galore_adamw_layerwise",
        "torch_compile_mode": "reduce-overhead",
        "train_sampling_strategy": "batch_rebalance",
    }
    nested = {"dispatch_batches": True, "gradient_accumulation_kwargs": {"sync_each_batch": True}}
    message = fault(
        tmp_path, **settings, accelerator_config=nested, given={"compute_loss_func": torch.sum}
    )
    for name in (*settings, "dispatch_batches", "sync_each_batch", "compute_loss_func"):
        assert f"\n  {name}" in message


def test_models_and_subclasses_that_need_padded_batches_are_refused(tmp_path):
    class Weighted(dyncp.huggingface.Trainer):
        def compute_loss(self, model, inputs, **_):
            return 2 * model(**inputs).loss

    model, args = make_model("llama"), transformers.TrainingArguments(tmp_path, **SETTINGS)
    with pytest.raises(ValueError, match="Weighted overrides compute_loss"):
        Weighted(model, args)
    with pytest.raises(ValueError, match="max_tokens_per_rank"):
        dyncp.huggingface.Trainer(model, args, max_tokens_per_rank=0)
    with pytest.raises(ValueError, match="no causal language model"):
        dyncp.huggingface.Trainer(transformers.LlamaForSequenceClassification(model.config), args)
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="peft_config"):
        dyncp.huggingface.Trainer(peft.get_peft_model(model, prompts), args)


def test_a_models_own_loss_is_not_silently_left_out(tmp_path):
    trainer = build(tmp_path)
    plain = trainer.model.loss_function

    def with_z_loss(logits, **others):
        return plain(logits, **others) + 1e-3 * logits.logsumexp(-1).square().mean()

    trainer.model.loss_function = with_z_loss
    with pytest.raises(ValueError, match="LlamaForCausalLM has a loss of its own"):
        trainer.train()


def test_a_data_loader_of_the_users_own_is_refused(tmp_path):
    trainer = build(tmp_path)
    trainer.get_train_dataloader = lambda: transformers.Trainer.get_train_dataloader(trainer)
    with pytest.raises(ValueError, match="do not override get_train_dataloader"):
        trainer.train()


def noisy(rows):
    tokens = torch.randint(64, (1, len(rows[0]["input_ids"])))
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [7] * 49, "labels": [7] * 49}, "49 tokens.*raise max_tokens_per_rank"),
        ({"input_ids": [7, 8, 9], "labels": [8, 9, -100]}, "unshifted"),
        ({"input_ids": [7, 8]}, "has no labels"),
        ({"input_ids": [7, 8], "labels": [7]}, "labels of shape"),
        ({"input_ids": [7, 64], "labels": [7, 64]}, "vocabulary has 64"),
        ({"input_ids": [], "labels": []}, "has no tokens"),
        (
            {"input_ids": [7, 0], "labels": [7, 0], "attention_mask": [1, 0]},
            "labels on its padding",
        ),
        ({"input_ids": [7] * 3, "labels": [7] * 3, "attention_mask": [1, 0, 1]}, "a gap"),
        ({"input_ids": [7, 8], "labels": [7, 8], "position_ids": [4, 5]}, "position_ids"),
        ({"input_ids": [7, 8], "labels": [7, 8], "inputs_embeds": [0, 0]}, "has inputs_embeds"),
    ],
)
def test_a_row_that_cannot_be_packed_is_named(tmp_path, row, expected):
    given = {"train_dataset": [row], "data_collator": transformers.default_data_collator}
    with pytest.raises(ValueError, match=f"row 0 of train_dataset .*{expected}"):
        train(tmp_path, **SMALL, given=given)


def test_a_random_collator_is_refused(tmp_path):
    assert "changes from one reading" in fault(tmp_path, **SMALL, given={"data_collator": noisy})


@pytest.mark.slow
def test_trl_is_needed_only_for_its_trainer():
    program = (
        "import sys; sys.modules['trl'] = None\n"
        "from dyncp.huggingface import *\n"
        "from dyncp.huggingface import Trainer\n"
        "from dyncp.huggingface import SFTTrainer"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "line 4" in result.stderr
    assert "pip install 'dyncp[trl]'" in result.stderr


@pytest.mark.slow
def test_trls_own_memory_savers_work_or_are_refused(tmp_path):
    settings = SMALL | {"form": "text", "activation_checkpointing": True}
    selective = {"activation_checkpointing_kwargs": {"selective": True}}
    with calls_logged() as log:
        ours = train(tmp_path, **settings, **selective)
    assert_alike(ours, train(tmp_path, ours=False, **settings))
    passes = "".join(name[0] for name, _ in log)
    assert passes.rstrip("f").endswith("ffbb" * 3)  # the last weights are tried forward only
    offloading = {"activation_checkpointing_kwargs": {"offload": True}}
    planned = {"recompute_policy": "planned"}
    assert "offload in" in fault(tmp_path, given=planned, **settings, **offloading)
    reentrant = {"activation_checkpointing_kwargs": {"use_reentrant": True}, "lora": True}
    ours = train(tmp_path, **settings, **reentrant)
    assert_alike(ours, train(tmp_path, ours=False, **settings, **reentrant))


@pytest.mark.slow
def test_the_example_learns_its_chats_and_reports_to_wandb(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    make_model("llama").save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    make_data("chats").to_json(tmp_path / "chats.jsonl")
    example = Path(__file__).parents[3] / "examples" / "sft_trainer.py"
    flags = "--model base --data chats.jsonl --output_dir tuned --use_cpu --bf16 false"
    flags += " --assistant_only_loss --learning_rate 0.01 --logging_steps 3 --lora_rank 4"
    flags += " --report_to wandb"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sys, "argv", [str(example), *flags.split()])
    try:
        runpy.run_path(str(example), run_name="__main__")
    finally:
        wandb.teardown()
    logs = json.loads(Path("tuned/checkpoint-9/trainer_state.json").read_text())["log_history"]
    assert logs[-1]["loss"] < logs[0]["loss"] - 0.1
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(line["loss"]).encode() in stored.read_bytes() for line in logs)
    assert (
        peft.PeftModel.from_pretrained(make_model("llama"), "tuned").peft_config["default"].r == 4
    )
