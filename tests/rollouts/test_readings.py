"""What RL and distillation read from Hugging Face models, with samples spread over ranks."""

import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForSequenceClassification

from tests.huggingface.models import make_config, make_model
from tests.huggingface.reference import assert_close
from tests.rollouts.cases import cp_sizes, make_rollouts, open_loader
from trainer.huggingface import PackedCausalLM

LENGTHS = [41, 5, 14, 2, 9]


def make_models():
    student, teacher = make_model("qwen3"), make_model("llama")
    judge = AutoModelForSequenceClassification.from_config(make_config("qwen3", num_labels=1))
    return [model.double().eval() for model in (student, teacher, judge)]


@torch.no_grad()
def read():
    student, teacher, judge = map(PackedCausalLM, make_models())
    names, outputs, rewards = ["log_probs", "entropy", "divergence"], [], []
    with open_loader() as loader:
        step = loader.plan(make_rollouts(LENGTHS))
        for mb in step:
            taught = teacher(mb, returns="distribution").distribution
            outputs.append(student(mb, returns=names, temperature=0.7, teacher=taught, beta=1))
            at_last_token = judge(mb, returns="rewards").rewards[:, 0]
            rewards.append(mb.sum_per_sample(at_last_token, where=~mb.padding_mask))
        found = {
            name: torch.cat([row[1:] for row in step.gather_at_labels(o[name] for o in outputs)])
            for name in names
        }
        return found | {"rewards": step.gather_per_sample(rewards)}, cp_sizes(step)


@torch.no_grad()
def test_readings_equal_those_of_whole_samples(ranks):
    *models, judge = make_models()
    batch, rows = make_rollouts(LENGTHS), []
    for tokens, mask in zip(batch.tokens, batch.loss_masks, strict=True):
        own, taught = (Categorical(logits=m(tokens[None]).logits[0, :-1] / 0.7) for m in models)
        rows.append(
            {
                "log_probs": own.log_prob(tokens[1:]) * mask[1:],
                "entropy": own.entropy(),
                "divergence": kl_divergence(own, taught) * mask[1:],
                "rewards": judge(tokens[None]).logits[0],
            }
        )
    expected = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    for found, sizes in ranks.run(3, read):
        assert sizes == {1, 3}
        assert_close(found, expected)
