"""peft's ways to train added tokens, on tied and untied models, against one original process."""

import os
from unittest import mock

import peft
import pytest
import torch
import transformers

import dyncp
from tests.huggingface.models import make_model
from tests.huggingface.trainers.runs import (
    FSDP,
    SETTINGS,
    make_data,
    make_tokenizer,
    whole_weights,
)

NEW = [60, 61, 62, 63]
BOTH = ["embed_tokens", "lm_head"]
WAYS = {
    "copies": {"modules_to_save": BOTH},
    "tied copies": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "rows": {"trainable_token_indices": NEW},
    "rows and head": {"trainable_token_indices": NEW, "modules_to_save": ["lm_head"]},
    "tied factors": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
}
SAVED = {"save_strategy": "steps", "save_steps": 2, "per_device_train_batch_size": 2}


def adapters(**options):
    usual = {"r": 4, "target_modules": ["q_proj"], "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **usual | options)


def tune(folder, way, tied=True, *, ours=True, resume=None, drawn=0.0, **settings):
    """`drawn` stands for the new rows' random values, which may differ in each launch."""
    model = make_model("llama", vocab_size=60, tie_word_embeddings=tied)
    model.resize_token_embeddings(64)
    model.get_input_embeddings().weight.data[NEW] += drawn
    model = peft.get_peft_model(model, adapters(**WAYS[way]))
    with mock.patch.dict(os.environ):
        trainer = (dyncp.huggingface.Trainer if ours else transformers.Trainer)(
            model,
            transformers.TrainingArguments(folder, **SETTINGS | settings),
            train_dataset=make_data("tokens"),
            data_collator=transformers.DataCollatorForSeq2Seq(make_tokenizer()),
            **{"max_tokens_per_rank": 20} if ours else {},
        )
        trainer.train(resume)
    return trained_weights(trainer.model)


def trained_weights(model):
    weights = whole_weights(model)
    return {name: weights[name] for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "tied", "config"),
    [
        ("copies", True, {"cpu_ram_efficient_loading": True}),
        ("tied copies", True, {"state_dict_type": "SHARDED_STATE_DICT"}),
        ("rows", True, {}),
        ("rows and head", False, {}),
    ],
)
def test_two_shards_train_and_resume_as_one_process_does(ranks, tmp_path, way, tied, config):
    sharded = SAVED | FSDP | {"fsdp_config": config}
    theirs = tune(tmp_path, way, tied, ours=False, per_device_train_batch_size=4)
    drawn = 0.5 if way in ("copies", "rows") else 0.0  # nothing reads these frozen rows
    for launch in ({}, {"resume": tmp_path / "checkpoint-2", "drawn": drawn}):
        ours = ranks.run(2, tune, tmp_path, way, tied, **sharded, **launch)[0]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)


def refusal(folder, way, **settings):
    with pytest.raises(ValueError) as caught:
        tune(folder, way, **settings)
    return str(caught.value)


@pytest.mark.slow
def test_what_peft_or_fsdp_cannot_run_is_refused(ranks, tmp_path):
    assert "remove the head from modules_to_save" in refusal(tmp_path, "rows and head")
    for sharding in ({}, FSDP):
        (message, _) = ranks.run(2, refusal, tmp_path, "tied factors", **sharding)
        assert "ensure_weight_tying" in message


def tune_with_template(folder, options, **settings):
    import trl

    settings = SETTINGS | {"chat_template_path": str(folder / "donor")} | settings
    with mock.patch.dict(os.environ):
        trainer = dyncp.huggingface.SFTTrainer(
            make_model("llama"),
            trl.SFTConfig(folder, **settings),
            train_dataset=make_data("chats"),
            processing_class=make_tokenizer(),
            peft_config=adapters(**options),
            max_tokens_per_rank=48,
        )
        before = {n: weight.clone() for n, weight in trained_weights(trainer.model).items()}
        trainer.train()
    after = trained_weights(trainer.model)
    assert not any(after[name].equal(before[name]) for name in after)
    return after


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, WAYS["copies"]], ids=["rows", "copies"])
def test_a_tied_model_learns_the_tokens_of_another_chat_template(ranks, tmp_path, options):
    """TRL's own trainer fails on both."""
    donor = make_tokenizer()
    donor.add_special_tokens({"eos_token": "<end>"})
    donor.chat_template = donor.chat_template.replace("</s>", "<end>")
    donor.save_pretrained(tmp_path / "donor")
    alone = tune_with_template(tmp_path, options, per_device_train_batch_size=4)
    assert any("embed_tokens" in name for name in alone)
    sharded = ranks.run(2, tune_with_template, tmp_path, options, **SAVED, **FSDP)[0]
    torch.testing.assert_close(sharded, alone, rtol=0, atol=2e-6)

    base = make_model("llama")
    base.resize_token_embeddings(128)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-3").state_dict()
    torch.testing.assert_close({name: loaded[name] for name in sharded}, sharded, rtol=0, atol=0)
