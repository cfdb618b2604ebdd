"""One script, run with the original trainers and with ours: only the import differs."""

import os
import random
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import datasets
import huggingface_hub
import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor

import dyncp
from tests.huggingface.models import make_model
from trainer.huggingface.trainers.stream_reader import ReadingThread

WORDS = [f"w{number}" for number in range(58)]
# With a budget of 16 tokens, those above it need all of 3 ranks.
LENGTHS = [40, 3, 9, 5, 14, 33, 2, 7, 11, 4, 25, 6, 8, 12, 3, 38, 10]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }} </s> {% endgeneration %}"
    "{% else %}{{ message.content }} </s> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "optim": "sgd",  # Adam would hide a wrong scale of the gradients
    "learning_rate": 0.3,
    "max_steps": 3,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
FSDP = {"fsdp": True}


def make_tokenizer():
    names = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", *WORDS]
    words = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=TEMPLATE, **special
    )


def make_data(form, lengths=LENGTHS):
    draw = random.Random(0)

    def text(count):
        return " ".join(draw.choices(WORDS, k=count))

    def row(length):
        if form == "tokens":
            tokens = draw.choices(range(6, 64), k=length)
            return {"input_ids": tokens, "labels": [-100] * (length // 3) + tokens[length // 3 :]}
        if form == "text":
            return {"text": text(length - 1)}
        if form == "completions":
            return {"prompt": text(1 + length // 3) + " ", "completion": text(length // 2)}
        turns = ["user", "assistant"] * (1 + length // 30)
        return {"messages": [{"role": r, "content": text(1 + length // 7)} for r in turns]}

    return datasets.Dataset.from_list([row(length) for length in lengths])


class Spy(transformers.TrainerCallback):
    """Notes the loop's events."""

    def __init__(self):
        self.events = []

    def on_step_begin(self, args, state, control, **_):
        self.events.append(("begin", state.global_step))

    def on_step_end(self, args, state, control, **_):
        self.events.append(("end", state.global_step, state.epoch))

    def on_epoch_end(self, args, state, control, **_):
        self.events.append(("epoch", state.global_step))

    def on_evaluate(self, args, state, control, **_):
        self.events.append(("evaluate", state.global_step))


def build(folder, *, ours=True, form="tokens", family="llama", lora=False, given=None, **settings):
    """Text goes to `SFTTrainer`, and tokens to `Trainer`. `given` are the trainer's arguments."""
    assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
    model = make_model(family, **settings.pop("config", {}))
    tokenizer = make_tokenizer()
    adapters = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    settings = SETTINGS | {"output_dir": str(folder)} | settings
    arguments = {"train_dataset": make_data(form), "eval_dataset": make_data(form, LENGTHS[:8])}
    if form == "tokens":
        kind = dyncp.huggingface.Trainer if ours else transformers.Trainer
        model = peft.get_peft_model(model, adapters) if lora else model
        arguments["args"] = transformers.TrainingArguments(**settings)
        arguments["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)
    else:
        import trl

        kind = dyncp.huggingface.SFTTrainer if ours else trl.SFTTrainer
        arguments["args"] = trl.SFTConfig(**settings)
        arguments["peft_config"] = adapters if lora else None
    return kind(model, processing_class=tokenizer, **arguments | (given or {}))


@dataclass
class Outcome:
    weights: dict
    logs: list
    events: list
    cp_sizes: set = field(default_factory=set)
    is_sharded: bool = False

    def series(self, name):
        return [line[name] for line in self.logs if name in line]


def train(folder, *, ours=True, resume=None, budget=16, given=None, **settings):
    given = ({"max_tokens_per_rank": budget} if ours else {}) | (given or {})
    with mock.patch.dict(os.environ):  # accelerate keeps settings there
        trainer = build(folder, ours=ours, given=given, **settings)
        trainer.add_callback(spy := Spy())
        cp_sizes = set()

        def note(_module, _inputs, keywords):
            if (pack := keywords.get("dyncp_pack")) and torch.is_grad_enabled():
                cp_sizes.add(pack.layout.group.size)

        trainer.model.get_decoder().register_forward_pre_hook(note, with_kwargs=True)
        trainer.train(resume_from_checkpoint=resume)
    is_sharded = any(isinstance(value, DTensor) for value in trainer.model.state_dict().values())
    weights = whole_weights(trainer.model)
    return Outcome(weights, trainer.state.log_history, spy.events, cp_sizes, is_sharded)


def whole_weights(model):
    return {
        name.replace("._checkpoint_wrapped_module", ""): (
            value.full_tensor() if isinstance(value, DTensor) else value
        )
        for name, value in model.state_dict().items()
    }


def fault(folder, **settings):
    with pytest.raises(ValueError) as caught:
        train(folder, **settings)
    return str(caught.value)


@contextmanager
def stalling():
    """Gives a function that blocks a stream. Only then does the read's deadline pass, at once."""
    stalled, released, run = threading.Event(), threading.Event(), ReadingThread.run

    def stall():
        stalled.set()
        released.wait()

    def impatient(thread, call, _timeout):
        outcome = run(thread, call, 0)
        while not (outcome.done() or stalled.wait(0.001)):
            pass
        return outcome

    try:
        with mock.patch.object(ReadingThread, "run", impatient):
            yield stall
    finally:
        released.set()


def assert_alike(ours, theirs, metrics=("loss", "grad_norm", "learning_rate", "epoch")):
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=2e-6)
    assert ours.events == theirs.events
    for name in metrics:
        assert theirs.series(name), name
        assert ours.series(name) == pytest.approx(theirs.series(name), rel=2e-5), name
