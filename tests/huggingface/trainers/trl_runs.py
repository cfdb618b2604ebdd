"""DPO, GRPO and distillation, with TRL's trainers and with ours: only the import differs."""

import os
import random
from dataclasses import dataclass
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl
from torch.distributed.tensor import DTensor

import dyncp
from tests.huggingface.models import make_model
from tests.huggingface.trainers.runs import SETTINGS, WORDS, Spy, make_tokenizer, whole_weights

# With a budget of 16 tokens, the long prompts need several ranks.
PROMPTS = [20, 3, 9, 5, 18, 2, 7, 11, 4, 19, 6, 8, 12, 3, 17, 10, 5]
END = 2
TIMES = ("step_time", "runtime", "per_second", "preparation_time", "total_flos")


def make_rows(method, lengths=PROMPTS):
    draw = random.Random(0)

    def text(count):
        return " ".join(draw.choices(WORDS, k=count))

    rows = [{"prompt": text(length) + " "} for length in lengths]
    for row in rows if method == "DPO" else ():
        row |= {"chosen": text(draw.randint(1, 4)), "rejected": text(draw.randint(1, 4))}
    return datasets.Dataset.from_list(rows)


def share_of_even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def fix_completions(trainer):
    """They follow from the prompt and the place in the global batch. Some are cut off."""

    def complete(prompts, *_, **__):
        completions = []
        for place, prompt in enumerate(prompts, trainer.args.process_index * len(prompts)):
            draw = random.Random(f"{prompt} {place}")
            completions.append(draw.choices(range(6, 64), k=draw.randint(1, 7)))
            completions[-1] += [END] * (draw.random() < 0.8)
        return (completions, None, None) if isinstance(trainer, trl.GRPOTrainer) else completions

    trainer._generate_single_turn = complete


def build(method, model, folder, *, ours=True, lora=False, fixed=True, given=None, **settings):
    """`model` is a folder, from which TRL also loads the reference."""
    settings = SETTINGS | {"output_dir": str(folder), "learning_rate": 0.1} | settings
    arguments = {"train_dataset": make_rows(method), "eval_dataset": make_rows(method, PROMPTS[:6])}
    if lora:
        arguments["peft_config"] = peft.LoraConfig(
            r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
    if method != "DPO":
        settings = {"max_completion_length": 8} | settings
    if method == "GRPO":
        settings = {"num_generations": 3} | settings
        arguments["reward_funcs"] = share_of_even_tokens
    if method == "Distillation":
        arguments["teacher_model"] = make_model("qwen3", hidden_size=48)
    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    # If it were equal to its reference, rounding would decide the first step's reward accuracy.
    policy.get_decoder().norm.weight.data *= 0.8
    trainer = getattr(dyncp.huggingface if ours else trl, f"{method}Trainer")(
        policy,
        args=getattr(trl, f"{method}Config")(**settings),
        processing_class=make_tokenizer(),
        **arguments | (given or {}),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if fixed and method != "DPO":
        fix_completions(trainer)
    return trainer


@dataclass
class Outcome:
    weights: dict
    logs: list
    events: list
    cp_sizes: set
    shares_prefixes: bool
    frozen_cp_sizes: set
    frozen_is_sharded: bool

    def series(self, name):
        return [line[name] for line in self.logs if name in line]


def _watch(trainer, model, layouts):
    def note(_module, _inputs, keywords):
        # The first step includes the packs of the start-up check.
        if (pack := keywords.get("dyncp_pack")) and trainer.state.global_step:
            layouts.append(pack.layout)

    model.get_decoder().register_forward_pre_hook(note, with_kwargs=True)


def train(
    method, model, folder, *, ours=True, resume=None, budget=16, given=None, change=None, **settings
):
    """`change` gets the trainer before it trains."""
    given = ({"max_tokens_per_rank": budget} if ours else {}) | (given or {})
    with mock.patch.dict(os.environ):  # accelerate keeps settings there
        trainer = build(method, model, folder, ours=ours, given=given, **settings)
        trainer.add_callback(spy := Spy())
        if change is not None:
            change(trainer)
        frozen = trainer.teacher_models[None] if method == "Distillation" else trainer.ref_model
        own, theirs = [], []
        _watch(trainer, trainer.model, own)
        if frozen is not None:
            _watch(trainer, frozen, theirs)
        trainer.train(resume_from_checkpoint=resume)
    layer = frozen and frozen.get_decoder().layers[0]
    return Outcome(
        whole_weights(trainer.model),
        trainer.state.log_history,
        spy.events,
        {layout.group.size for layout in own if layout.prefixes},
        any(layout.prefixes for layout in own),
        {layout.group.size for layout in theirs},
        hasattr(layer, "unshard") and isinstance(next(layer.parameters()), DTensor),
    )


def batch(rows, passes=1):
    return {
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows * passes,
        "gradient_accumulation_steps": passes,
    }


def assert_alike(ours, theirs):
    """In the weights, the loop's events, and everything that is logged but times."""
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=3e-6)
    assert ours.events == theirs.events
    assert len(ours.logs) == len(theirs.logs)
    for lines in zip(ours.logs, theirs.logs, strict=True):
        own, expected = ({n: v for n, v in line.items() if not n.endswith(TIMES)} for line in lines)
        assert own.keys() == expected.keys()
        for name, value in expected.items():
            assert own[name] == pytest.approx(value, rel=3e-5, abs=3e-6), (name, own[name], value)
