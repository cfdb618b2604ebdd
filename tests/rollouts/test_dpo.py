"""examples/dpo.py against TRL's DPOTrainer, with pairs from rollouts and from a dataset."""

import contextlib
import io
import re

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from examples import dpo
from scheduler_service.data import Row
from tests.huggingface.models import make_model
from tests.huggingface.reference import assert_close
from tests.rollouts.cases import CAP, cp_sizes, fault_of, open_loader
from tests.training.harness import job_flags, words
from trainer.huggingface import PackedCausalLM
from trainer.loader import Loader
from trainer.rollouts import Rollouts

BETA = 0.1
LENGTHS = [(9, 14, 5), (3, 2, 4), (2, 5, 1), (4, 1, 6), (1, 2, 2), (7, 3, 8)]


def make_pairs():
    random = torch.Generator().manual_seed(0)
    return [
        {
            f"{part}_ids": torch.randint(3, 64, (length,), generator=random).tolist()
            for part, length in zip(("prompt", "chosen", "rejected"), lengths, strict=True)
        }
        for lengths in LENGTHS
    ]


def side(pair, name):
    prompt, answer = pair["prompt_ids"], pair[f"{name}_ids"]
    return prompt + answer, [False] * len(prompt) + [True] * len(answer)


def make_models():
    policy, reference = make_model("qwen3"), make_model("qwen3")
    with torch.no_grad():
        for weight in reference.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return policy, reference


@pytest.fixture
def flags(tmp_path):
    columns = {
        f"{name}_{column}": [side(pair, name)[index] for pair in make_pairs()]
        for name in ("chosen", "rejected")
        for index, column in enumerate(("input_ids", "loss_mask"))
    }
    table = pa.table(columns)
    with pa.ipc.new_file(str(tmp_path / "data.arrow"), table.schema) as writer:
        writer.write_table(table)
    make_model("qwen3").save_pretrained(tmp_path / "model")
    return words(job_flags(tmp_path, LENGTHS, cap=CAP), "--model", tmp_path / "model")


@pytest.fixture(scope="module")
def by_trl(tmp_path_factory):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import DPOConfig, DPOTrainer

    backend = Tokenizer(models.WordLevel({"?": 0, "!": 1, ".": 2}, "?"))
    policy, reference = make_models()
    trainer = DPOTrainer(
        policy,
        reference,
        DPOConfig(tmp_path_factory.mktemp("trl"), beta=BETA, use_cpu=True, bf16=False),
        train_dataset=Dataset.from_list([{"prompt": "?", "chosen": "!", "rejected": "?"}]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="."),
    )
    loss = trainer.compute_loss(policy, trainer.data_collator(make_pairs()))
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in policy.named_parameters()}


def one_pass(flags, share_prefixes):
    model, reference = make_models()
    arguments = DistributedDataParallel(PackedCausalLM(model)), PackedCausalLM(reference)
    if flags:
        with Loader.from_args(
            dpo.parse_args(flags + ["--share-prefixes"] * share_prefixes), pairs=True
        ) as loader:
            step = next(iter(loader))
            sizes = set(dict(step.summary.tokens_by_cp_size))
            loss, _ = dpo.backward(*arguments, step, step.summary.samples // 2, BETA)
    else:
        own = list(enumerate(make_pairs()))[dist.get_rank() :: dist.get_world_size()]
        rows = [(*side(pair, name), tie) for tie, pair in own for name in ("chosen", "rejected")]
        tokens, masks, ties = zip(*rows, strict=True)
        with open_loader() as loader:
            batch = loader.share(Rollouts(tokens, masks, ties=ties))
            step = loader.plan(batch, share_prefixes=share_prefixes)
            sizes = cp_sizes(step)
            loss, _ = dpo.backward(*arguments, step, len(LENGTHS), BETA)
    assert bool(step.summary.shared_tokens) == share_prefixes
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}, sizes


@pytest.mark.parametrize("source", ["rollouts", "dataset"])
@pytest.mark.parametrize("share_prefixes", [False, True])
def test_loss_and_gradients_match_trls(ranks, by_trl, flags, source, share_prefixes):
    flags = flags if source == "dataset" else None
    for loss, gradients, sizes in ranks.run(3, one_pass, flags, share_prefixes):
        assert sizes == {1, 3}
        assert loss == pytest.approx(by_trl[0], rel=1e-5)
        assert_close(gradients, by_trl[1], 1e-4)


def read_other_rows(flags, fault):
    def read_row(_dataset, row, _start, length):
        tokens, mask = map(np.array, side(make_pairs()[row // 2], ("chosen", "rejected")[row % 2]))
        return Row(tokens + row % 2, mask) if fault == "tokens" else Row(tokens, None)

    args = dpo.parse_args([*flags, "--share-prefixes"])
    with Loader.from_args(args, pairs=True, read_row=read_row) as loader:
        next(iter(loader))


def test_rows_that_do_not_share_what_was_planned_are_refused(ranks, flags):
    for fault, words_of_it in ("tokens", "begins differently"), ("mask", "has a label among them"):
        assert all(
            words_of_it in each for each in ranks.run(3, fault_of, read_other_rows, flags, fault)
        )


def run_example(flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        dpo.train(dpo.parse_args(flags), "cpu")
    return output.getvalue()


def test_the_example_learns_the_preferences(ranks, flags):
    output = ranks.run(3, run_example, [*flags, "--train-iters", "3", "--lr", "1e-2"])[0]
    first, *_, last = re.findall(r"loss (\S+) accuracy (\S+)", output)
    assert first[0] == "0.693147"  # log 2, while the policy is the reference
    assert float(last[0]) < 0.3 and last[1] == "1.00"
