"""What an automatic token budget leaves room for, beside the peaks of real steps."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.distributed._tools.mem_tracker import MemTracker

from scheduler_service.costs.memory import memory_of
from tests.huggingface.models import make_model
from tests.huggingface.trainers.test_trl_one_process import as_from_vllm
from tests.huggingface.trainers.trl_runs import END, batch, build, make_rows


@pytest.fixture(autouse=True)
def restored_environment():
    with mock.patch.dict(os.environ):  # accelerate keeps settings there
        yield


def peaks_of(trainer, method):
    """Trains, and returns the most bytes of new tensors in each call of one of its methods."""
    run, peaks = getattr(trainer, method), []

    def tracked(*args, **kwargs):
        tracker = MemTracker()
        tracker._mod_tracker = mock.MagicMock(is_bw=False, parents=set())
        with tracker:
            result = run(*args, **kwargs)
        peaks.append(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
        return result

    setattr(trainer, method, tracked)
    trainer.train()
    return peaks


def setup_of(trainer):
    with trainer._running():
        return trainer._opened().runtime._setup


def test_an_automatic_budget_leaves_room_for_the_teacher(saved, tmp_path):
    free_bytes = []
    for width in (32, 64):
        teacher = make_model("qwen3", hidden_size=width)
        given = {"teacher_model": teacher, "max_tokens_per_rank": "auto"}
        trainer = build("Distillation", saved("llama"), tmp_path, given=given)
        with trainer._running():
            hardware = trainer._opened().runtime._setup.hardware
        free_bytes.append(hardware.memory_bytes + 4 * teacher.num_parameters())
    assert free_bytes[0] == free_bytes[1]


@pytest.mark.slow
def test_the_estimate_covers_a_teacher_that_is_much_wider_than_its_student(saved, tmp_path):
    teacher = make_model("qwen3", hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
    given = {"teacher_model": teacher, "max_tokens_per_rank": 256}
    given["train_dataset"] = make_rows("Distillation", [24] * 8)
    settings = batch(8) | {"max_steps": 1, "bf16": True}
    trainer = build("Distillation", saved("llama"), tmp_path, given=given, **settings)
    trainer._generate_single_turn = lambda prompts, *_: [[7] * 7 + [END]] * len(prompts)
    setup = setup_of(trainer)
    with_teacher, without = (
        memory.activations + memory.head + memory.gradients
        for memory in (memory_of(setup), memory_of(replace(setup, teacher=None)))
    )
    peak = max(peaks_of(trainer, "_forward_pack"))
    assert without < peak <= with_teacher < 3 * peak, (without, peak, with_teacher)
    assert all(weight.requires_grad for weight in teacher.parameters())


def test_the_budget_leaves_room_for_trls_largest_loss(saved, tmp_path):
    settings = batch(6) | {"max_steps": 1, "max_completion_length": 100, "lora": True, "beta": 0.1}
    settings |= {"entropy_coef": 0.1, "top_entropy_quantile": 0.2, "off_policy_mask_threshold": 0.5}
    settings |= {"loss_type": "bnpo", "vllm_importance_sampling_mode": "token_truncate"}
    trainer = build("GRPO", saved("llama"), tmp_path, **settings)
    trainer._generate_single_turn = lambda prompts, *_: [[[7] * 99 + [END]] * len(prompts)]
    as_from_vllm(trainer)
    peak = max(peaks_of(trainer, "_loss_gradients"))
    assert peak <= trainer._reserved_bytes() < 2 * peak


def test_dpo_sizes_its_loss_by_the_longest_completion_in_the_data(saved, tmp_path):
    rows = make_rows("DPO").map(lambda row, n: {"rejected": "w1 " * (1 + n)}, with_indices=True)
    settings = batch(3, 2) | {"lora": True, "max_length": None, "given": {"train_dataset": rows}}
    trainer = build("DPO", saved("llama"), tmp_path, **settings)
    assert trainer._largest_batch() == (12, len(rows) + 1)  # with the token that ends it
