"""Our DPO, GRPO and distillation trainers in one process, where a step has many microbatches."""

import math
import random

import pytest
import torch
import trl
from torch.utils._python_dispatch import TorchDispatchMode

import dyncp
from tests.huggingface.trainers.trl_runs import assert_alike, batch, build, make_rows, train
from trainer.divergence import DivergenceError
from trainer.losses import head

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
TWICE = {"num_iterations": 2, "epsilon": 0.02}  # so that ratios leave 1, and some are clipped


def compare(method, model, folder, budget=40, **settings):
    settings = {"max_steps": 2} | settings
    theirs = train(method, model, folder, ours=False, **batch(6), **settings)
    ours = train(method, model, folder, budget=budget, **batch(3, 2), **settings)
    assert min(theirs.series("grad_norm")) > 1e-2
    assert_alike(ours, theirs)
    return ours


@pytest.mark.parametrize(
    "case",
    [
        EVALUATED | {"ld_alpha": 0.5, "use_weighting": True},
        {"loss_type": ["ipo", "sft"], "max_length": 4, "truncation_mode": "keep_end"},
        {"loss_type": ["aot"], "max_steps": 1, "lora": True},
    ],
    ids=["pairwise", "mean over tokens", "sorted batch"],
)
def test_dpo_gives_trls_weights_and_logs(saved, tmp_path, case):
    compare("DPO", saved("llama"), tmp_path, budget=8 if "max_length" in case else 40, **case)


@pytest.mark.parametrize(
    "case",
    [
        EVALUATED | TWICE | {"beta": 0.1, "temperature": 0.7, "mask_truncated_completions": True},
        TWICE | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.5},
        {"loss_type": "bnpo", "entropy_coef": 0.1},
        # This threshold lies well between two entropies, so rounding cannot move a token across it.
        {"top_entropy_quantile": 0.4375, "lora": True, "beta": 0.1, "max_steps": 1},
    ],
    ids=["sum over tokens", "mean over samples", "mean over tokens", "quantile of the batch"],
)
def test_grpo_gives_trls_weights_and_logs(saved, tmp_path, case):
    ours = compare("GRPO", saved("llama"), tmp_path, **case)
    assert ours.shares_prefixes or case.get("max_steps") == 1  # packs are watched from step 2 on


def test_distillation_gives_trls_weights_and_logs(saved, tmp_path):
    compare("Distillation", saved("llama"), tmp_path, beta=0.3, temperature=0.8, **EVALUATED)


def test_distillation_takes_a_list_of_prompts_as_trl_does(saved, tmp_path):
    rows = make_rows("Distillation").to_list()
    compare("Distillation", saved("llama"), tmp_path, given={"train_dataset": rows})


def as_from_vllm(trainer):
    """Adds what vLLM returns with each token: its log-probability, and its candidates."""
    complete = trainer._generate_single_turn

    def with_candidates(*args, **kwargs):
        completions, draw = complete(*args, **kwargs)[0], random.Random(0)
        log_probs = [[-draw.random() for _ in ids] for ids in completions]
        candidates = [
            [[token, *draw.sample([0, 1, 3, 4, 5], k=draw.randint(1, 4))] for token in ids]
            for ids in completions
        ]
        return completions, log_probs, candidates

    trainer._generate_single_turn, trainer.use_vllm = with_candidates, True
    trainer.args.vllm_mode = "server"


def test_grpo_corrects_for_another_sampler_as_trl_does(saved, tmp_path):
    mode = {"vllm_importance_sampling_mode": "token_truncate"}
    ours = compare("GRPO", saved("llama"), tmp_path, change=as_from_vllm, **mode)
    assert ours.series("sampling/importance_sampling_ratio/min")[0] < 0.9


def with_tool_results(trainer):
    """Marks every third token of a completion as a tool's."""
    generate = trainer._generate

    def marked(prompts):
        prompt_ids, completion_ids, _, *others = generate(prompts)
        masks = [[int(place % 3 != 1) for place in range(len(ids))] for ids in completion_ids]
        return prompt_ids, completion_ids, masks, *others

    trainer._generate = marked


@pytest.mark.parametrize("method", ["GRPO", "Distillation"])
def test_tool_results_are_not_trained_on(saved, tmp_path, method):
    compare(method, saved("llama"), tmp_path, change=with_tool_results, max_steps=1)


def test_a_pair_that_fits_no_group_is_split_up(saved, tmp_path):
    """Each side has 12 tokens or fewer, and together they have at least 15."""
    data = make_rows("DPO", [3] * 6).map(
        lambda row: {side: f"{row[side]} w1 w2 w3 w4" for side in ("chosen", "rejected")}
    )
    compare("DPO", saved("llama"), tmp_path, budget=12, given={"train_dataset": data}, max_steps=1)


@pytest.mark.slow
def test_experts_get_a_balance_loss(saved, tmp_path):
    """Its value is ours, so TRL's run with the coefficient at 0 is the reference."""
    run, settings = ("DPO", saved("qwen3_moe"), tmp_path), batch(6) | {"max_steps": 1}
    plain = train(*run, ours=False, router_aux_loss_coef=0.0, **settings)
    ours = train(*run, budget=40, router_aux_loss_coef=0.5, **settings)
    (balance,) = ours.series("aux_loss")
    assert 2 <= balance < 8  # 2 experts a token, if all have equal loads
    assert ours.series("loss")[0] == pytest.approx(plain.series("loss")[0] + 0.5 * balance)
    name = "model.layers.0.mlp.gate.weight"
    assert (ours.weights[name] - plain.weights[name]).abs().max() > 1e-3


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._log_softmax.default:
            self.rows = max(self.rows, result.numel() // 64)
        return result


def test_distillation_holds_only_a_chunk_of_either_models_logits(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 2 * 3 * 64)  # 3 rows of each model's
    trainer = build("Distillation", saved("llama"), tmp_path, **batch(6), max_steps=1)
    seen = []
    for model in (trainer.model, trainer.teacher_models[None]):
        model.lm_head.register_forward_hook(lambda _m, _i, logits: seen.append(logits.size(-2)))
    with LargestLogits() as largest:
        update = trainer._run_batch

        def watched(*args, **kwargs):
            for model in (trainer.model, trainer.teacher_models[None]):
                trainer._runner_of(model)  # the start-up check makes a few whole logits
            seen.clear()
            largest.rows = 0
            return update(*args, **kwargs)

        trainer._run_batch = watched
        trainer.train()
    assert 0 < max(seen) <= 3 and 0 < largest.rows <= 3


SAVING = {"save_strategy": "steps", "save_steps": 1, "budget": 40}


@pytest.mark.slow
def test_grpo_resumes_inside_a_generation_of_a_later_epoch(saved, tmp_path):
    """An epoch has 2 generations of 2 steps each. The model samples its own completions."""
    run, given = ("GRPO", saved("llama"), tmp_path), {"train_dataset": make_rows("GRPO", [3] * 4)}
    settings = batch(3) | {"steps_per_generation": 2, "max_steps": 7, "fixed": False, "budget": 40}
    settings |= {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2}
    whole = train(*run, given=given, **settings, save_strategy="steps", save_steps=5)
    checkpoint = str(tmp_path / "checkpoint-5")
    resumed = train(*run, given=given, resume=checkpoint, **settings)
    assert resumed.events[0] == ("begin", 5) and min(resumed.series("grad_norm")[5:]) > 0
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)

    with pytest.raises(ValueError, match="seed = 42, and this run has 1"):
        train(*run, given=given, resume=checkpoint, **settings, seed=1)
    given = {"train_dataset": make_rows("GRPO", [4] * 4)}
    with pytest.raises(ValueError, match="train_dataset has other prompts"):
        train(*run, given=given, resume=checkpoint, **settings)


@pytest.mark.parametrize(("method", "is_stream"), [("GRPO", False), ("GRPO", True), ("DPO", True)])
def test_a_resume_after_an_epochs_short_last_step_goes_on_in_place(
    saved, tmp_path, method, is_stream
):
    """An epoch has 3 passes, in 2 steps. Under GRPO they are one generation."""
    rows = make_rows(method, [3, 4, 5])
    given = {"train_dataset": rows.to_iterable_dataset() if is_stream else rows}
    settings = batch(1, 2)
    if method == "GRPO":
        settings = batch(3, 2) | {"steps_per_generation": 3, "fixed": False}
    run, settings = (method, saved("llama"), tmp_path), settings | {"max_steps": 4, "budget": 40}
    whole = train(*run, given=given, **settings, save_strategy="steps", save_steps=3)
    resumed = train(*run, given=given, resume=str(tmp_path / "checkpoint-3"), **settings)
    assert resumed.events[:2] == whole.events[7:9] and resumed.events[0] == ("begin", 3)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    if is_stream:
        given = {"train_dataset": make_rows(method, [5, 4, 3]).to_iterable_dataset()}
        with pytest.raises(ValueError, match=r"is not the checkpoint's: .* of epoch 1"):
            train(*run, given=given, resume=str(tmp_path / "checkpoint-3"), **settings)


def test_a_step_that_is_saved_again_under_other_max_steps_keeps_its_position(saved, tmp_path):
    """A resume at an epoch's end first ends that epoch again, and so overwrites the checkpoint."""
    given = {"train_dataset": make_rows("GRPO", [3, 4]).to_iterable_dataset()}
    run = "GRPO", saved("llama"), tmp_path
    settings = batch(3) | {"given": given, "budget": 40, "save_strategy": "epoch"}
    train(*run, **settings, max_steps=5)
    first, second = (
        train(*run, **settings, max_steps=3, resume=str(tmp_path / "checkpoint-2"))
        for _ in range(2)
    )
    assert ("end", 3, pytest.approx(1 + 1 / 3)) in first.events
    assert second.events == first.events


def test_an_overlong_completion_is_refused_and_the_steps_before_are_saved(saved, tmp_path):
    given = {"train_dataset": make_rows("GRPO", [3, 40])}
    settings = batch(3) | {"shuffle_dataset": False, "save_strategy": "steps", "save_steps": 9}
    with pytest.raises(ValueError, match=r"largest group holds 16 .* max_completion_length"):
        train("GRPO", saved("llama"), tmp_path, given=given, **settings)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_gradient_that_is_not_finite_is_not_applied(saved, tmp_path):
    def spoil(trainer):
        trainer.model.get_decoder().norm.weight.register_hook(
            lambda gradient: gradient * (torch.nan if trainer.state.global_step else 1)
        )

    with pytest.raises(DivergenceError, match=r"in step 2.*checkpoint-1"):
        train("DPO", saved("llama"), tmp_path, change=spoil, **batch(2), **SAVING)


@pytest.mark.parametrize(
    ("method", "given", "named"),
    [
        ("GRPO", {"train_dataset": make_rows("GRPO", [3]).add_column("image", [0])}, "images"),
        ("Distillation", {"teacher_model": None}, "teacher_model"),
    ],
)
def test_what_cannot_be_packed_is_refused_by_name(saved, tmp_path, method, given, named):
    with pytest.raises(ValueError, match=f"{method}Trainer cannot honour:\\s+{named}: "):
        build(method, saved("llama"), tmp_path, given=given, **batch(3))


def test_forked_workers_are_refused_beside_a_service(saved, tmp_path):
    settings = batch(3) | {"dataloader_num_workers": 1, "given": {"scheduler_addr": "127.0.0.1:1"}}
    with pytest.raises(ValueError, match="dataloader_num_workers with scheduler_addr: "):
        build("GRPO", saved("llama"), tmp_path, **settings)


def test_images_that_show_only_in_a_batch_are_refused_too(saved, tmp_path):
    def add_pixels(trainer):
        score = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda rows: (
            score(rows) | {"pixel_values": torch.zeros(len(rows), 3), "num_images": [1] * len(rows)}
        )

    with pytest.raises(ValueError, match="this batch has images"):
        train("GRPO", saved("llama"), tmp_path, change=add_pixels, **batch(3))


def test_an_overridden_loss_is_refused():
    class Mine(dyncp.huggingface.GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return 2 * super()._compute_loss(model, inputs)

    assert issubclass(Mine, trl.GRPOTrainer)
    with pytest.raises(ValueError, match="Mine overrides _compute_loss"):
        Mine("unread")


def test_dpo_takes_a_stream(saved, tmp_path):
    stream = make_rows("DPO").to_iterable_dataset()
    compare("DPO", saved("llama"), tmp_path, given={"train_dataset": stream}, max_steps=1)


def test_grpo_evaluates_with_continuous_batching(saved, tmp_path):
    settings = batch(3) | {"use_transformers_continuous_batching": True, "max_completion_length": 2}
    settings["transformers_continuous_batching_config"] = {"num_blocks": 16, "max_batch_tokens": 64}
    given = {"eval_dataset": make_rows("GRPO", [3])}
    trainer = build("GRPO", saved("llama"), tmp_path, fixed=False, given=given, **settings)
    metrics = trainer.evaluate()
    assert 0 < metrics["eval_entropy"] < math.log(64) and not trainer.model.training
