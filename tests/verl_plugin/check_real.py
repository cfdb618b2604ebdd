"""The plugin against verl's own engine, through verl's worker. scripts/check_verl.sh runs this."""

import functools
import json
import math
import multiprocessing
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import tests.verl_plugin.real_on_cpu  # noqa: F401

# isort: split
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils as tu
from verl.workers import config as configs
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss, sft_loss, value_loss

import dyncp.verl  # noqa: F401
from scheduler_service.costs import save_cost_file
from tests.huggingface.models import make_config, make_model
from tests.lock_holder import held_elsewhere
from tests.rollouts.cases import fault_of
from tests.training.harness import DEAR_RINGS, whole
from trainer.huggingface import base_model
from trainer.verl import engine as ours
from trainer.verl import resuming
from trainer.verl.settings import SHARE_PREFIXES, answer_masks

CAP = 16
# Each rank's prompt and response lengths. Rank 2 has no sample in some rounds.
LENGTHS = [
    [(20, 21), (3, 4), (5, 9), (2, 1)],
    [(4, 9), (6, 14), (7, 8), (1, 5)],
    [(1, 1), (2, 2), (1, 2), (3, 1)],
]


@pytest.fixture(scope="module", autouse=True)
def _import_verl_once(ranks):
    multiprocessing.set_forkserver_preload([__name__])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family, critic=False):
        from transformers import AutoModelForTokenClassification

        folder = tmp_path_factory.mktemp(family)
        model = make_model(family)
        if critic:
            model = AutoModelForTokenClassification.from_config(make_config(family, num_labels=1))
        model.save_pretrained(folder)
        save_cost_file(folder / "cost.json", DEAR_RINGS)
        return folder

    return save


def make_worker(folder, *, stock=False, critic=False, model=None, engine=None, saves=None):
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RAY_LOCAL_WORLD_SIZE": "3"}
    os.environ[ours.COST_FILE] = str(folder / "cost.json")
    model_config = configs.HFModelConfig(
        path=str(folder),
        load_tokenizer=False,
        override_config={"attn_implementation": "sdpa"},
        use_remove_padding=not stock,  # that needs FlashAttention in verl's own engine
        **model or {},
    )
    budget = 4 * CAP if stock else CAP  # its engine cannot split a sample
    settings = {
        "strategy": "fsdp2",
        "mixed_precision": {"param_dtype": "fp32"},
        "use_torch_compile": False,
        "max_token_len_per_gpu": budget,
        "infer_max_token_len_per_gpu": budget + 4,
    }
    config = configs.TrainingWorkerConfig(
        model_type="value_model" if critic else "language_model",
        model_config=model_config,
        engine_config=configs.FSDPEngineConfig(**settings | (engine or {})),
        optimizer_config=configs.FSDPOptimizerConfig(
            optimizer="SGD", lr=0.1, total_training_steps=9
        ),
        checkpoint_config=CheckpointConfig(**saves or {}),
    )
    with patch.dict(os.environ, {"VERL_ENGINE_VENDOR": "other"} if stock else {}):
        worker = TrainingWorker(config)
    assert isinstance(worker.engine, ours.PackedEngine) != stock
    torch.manual_seed(0)
    worker.reset()
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        for name, weight in worker.engine.module.named_parameters():
            if "lora_B" in name:  # at zero, it would leave lora_A without a gradient
                weight.to_local().normal_(std=0.1)
    return worker


def make_batch(sft=False, **options):
    lengths = LENGTHS[dist.get_rank()]
    random = torch.Generator().manual_seed(dist.get_rank())

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    def noise(mean):
        return nested(mean + torch.randn(n, generator=random) for _, n in lengths)

    tokens = [torch.randint(64, (sum(each),), generator=random) for each in lengths]
    if os.environ.get(SHARE_PREFIXES):  # every prompt begins the longest, on all ranks
        for ids, (prompt, _) in zip(tokens, lengths, strict=True):
            ids[:prompt] = 7 * torch.arange(prompt) % 64
    mask = nested((torch.arange(n) != 2).long() for _, n in lengths)
    columns = {
        "input_ids": nested(tokens),
        "position_ids": nested(torch.arange(len(ids)) for ids in tokens),
        "prompts": nested(ids[:n] for ids, (n, _) in zip(tokens, lengths, strict=True)),
        "responses": nested(ids[n:] for ids, (n, _) in zip(tokens, lengths, strict=True)),
        "response_mask": mask,
        "loss_mask": nested((torch.arange(p + n) >= p).long() for p, n in lengths) if sft else mask,
        **{name: noise(-5) for name in ("old_log_probs", "ref_log_prob")},
        **{name: noise(0) for name in ("advantages", "values", "returns")},
    }
    usual = {"temperature": 0.7, "calculate_entropy": True, "global_batch_size": 12}
    return tu.get_tensordict(columns, usual | options)


def loss_function(name):
    sizes = {"strategy": "fsdp2", "use_dynamic_bsz": True}
    if name == "value":
        return functools.partial(value_loss, configs.CriticConfig(**sizes))
    mode, mean = ("gspo", "seq-mean-token-mean") if name == "gspo" else ("vanilla", "token-mean")
    config = configs.ActorConfig(
        **sizes,
        rollout_n=1,
        entropy_coeff=0.1,
        use_kl_loss=True,
        loss_agg_mode=mean,
        policy_loss=configs.PolicyLossConfig(loss_mode=mode),
    )
    return functools.partial(sft_loss if name == "sft" else ppo_loss, config)


def score(worker, **options):
    """A sample's last log-probability is left out: verl's is of the next sample's first token."""
    output = worker.infer_batch(make_batch(compute_loss=False, **options))
    # With shared prefixes, only the outputs that verl slices out for the response are computed.
    starts = [(n - 1) * (SHARE_PREFIXES in os.environ) for n, _ in LENGTHS[dist.get_rank()]]
    return {
        name: torch.cat(
            [
                row[start : -1 if name == "log_probs" else None]
                for row, start in zip(rows.unbind(), starts, strict=True)
            ]
        )
        for name, rows in output.items()
        if name != "metrics"
    }


def exercise(folder, loss, options, stock):
    worker = make_worker(folder, stock=stock, critic=loss == "value", **options)
    worker.set_loss_fn(loss_function(loss))
    found = {"outputs": score(worker)}
    if worker.engine.optimizer is None:
        return found, None
    if "lora_rank" in options.get("model", {}):
        found["without adapter"] = score(worker, no_lora_adapter=True)

    def record(*_):
        weights = worker.engine.module.named_parameters()
        gradients = {name: whole(each.grad) for name, each in weights if each.requires_grad}
        found[f"gradients {len(found)}"] = gradients

    worker.engine.optimizer.register_step_pre_hook(record)
    output = worker.train_mini_batch(make_batch(loss == "sft", num_mini_batch=1, epochs=2))
    found["outputs after training"] = score(worker)
    return found, tu.get(output, "metrics")


def both_engines(folder, loss, options):
    sizes, options = set(), dict(options)
    environment = {SHARE_PREFIXES: "1"} if options.pop("share_prefixes", False) else {}

    class Spy(ours.Homeward):
        def __init__(self, plan, *others):
            super().__init__(plan, *others)
            sizes.update(mb.cp_size for mb in plan.microbatches)
            assert bool(plan.shared_tokens) == bool(environment)

    with patch.object(ours, "Homeward", Spy), patch.dict(os.environ, environment):
        return *(exercise(folder, loss, options, stock) for stock in (False, True)), sizes


PLAIN = {
    "model": {"enable_gradient_checkpointing": False},
    "engine": {"reshard_after_forward": False, "use_no_sync_for_gradient_accumulation": False},
}


@pytest.mark.parametrize(
    ("family", "loss", "options"),
    [
        pytest.param("qwen3", "ppo", {}, id="ppo"),
        pytest.param("llama", "gspo", {}, id="tied-gspo"),
        pytest.param("qwen3_moe", "ppo", {}, id="experts"),
        pytest.param("qwen2", "sft", PLAIN, id="sft"),
        pytest.param("qwen3", "ppo", {"model": {"lora_rank": 3}}, id="lora"),
        pytest.param("qwen3", "value", {}, id="critic"),
        pytest.param("qwen3", "ppo", {"engine": {"forward_only": True}}, id="reference"),
        pytest.param("qwen3", "ppo", {"share_prefixes": True}, id="shared-ppo"),
        pytest.param("qwen2", "sft", {"share_prefixes": True}, id="shared-sft"),
        pytest.param("qwen3", "value", {"share_prefixes": True}, id="shared-critic"),
    ],
)
def test_outputs_and_gradients_match_verls_own_engine(ranks, saved, family, loss, options):
    folder = saved(family, critic=loss == "value")
    for (found, metrics), (expected, theirs), sizes in ranks.run(
        3, both_engines, folder, loss, options
    ):
        assert sizes == {1, 3}
        assert found.keys() == expected.keys()
        for part, tensors in expected.items():
            assert tensors and found[part].keys() == tensors.keys()
            for name, tensor in tensors.items():
                error = (found[part][name] - tensor).abs().max() / tensor.abs().max()
                assert error <= 1e-4, (part, name)
        if theirs is not None:
            assert metrics.keys() == theirs.keys()
            sums = {"loss", "grad_norm", "actor/pg_loss", "kl_loss", "critic/vf_loss"}
            for name in sums & theirs.keys():
                assert metrics[name] == pytest.approx(theirs[name], rel=1e-4), name


def test_answers_are_found_behind_padded_prompts_and_in_a_loss_mask():
    tokens, expected = [torch.arange(5), torch.arange(3)], [[0, 0, 0, 1, 1], [0, 1, 1]]
    data = {"input_ids": torch.nested.as_nested_tensor(tokens, layout=torch.jagged)}
    real = torch.tensor([[1, 1, 1, 1, 1, 0], [0, 0, 1, 1, 1, 0]])
    masks = [torch.tensor([0, 0, 0, 1, 0]), torch.tensor([0, 1, 1])]
    for columns in (
        {"prompts": torch.zeros(2, 3), "attention_mask": real},
        {"loss_mask": torch.nested.as_nested_tensor(masks, layout=torch.jagged)},
    ):
        assert [mask.tolist() for mask in answer_masks(data | columns)] == expected


def resume(folder, checkpoint):
    """In verl's default precision, and with costs derived from the model."""
    options = {"engine": {"mixed_precision": None}}
    first, second, stock = (make_worker(folder, stock=n == 2, **options) for n in range(3))
    del os.environ[ours.COST_FILE]
    first.set_loss_fn(loss_function("ppo"))
    before = score(first)
    first.train_batch(make_batch())
    first.save_checkpoint(checkpoint)
    for worker in (second, stock):
        worker.load_checkpoint(checkpoint)
    for_rollouts = [dict(each.engine.get_per_tensor_param()[0]) for each in (first, stock)]
    torch.testing.assert_close(*for_rollouts, rtol=0, atol=0)
    return [each["log_probs"] for each in (before, *map(score, (first, second, stock)))]


def test_checkpoints_and_weights_for_rollouts_stay_verls(ranks, saved, tmp_path):
    for before, trained, resumed, stock in ranks.run(3, resume, saved("qwen3"), str(tmp_path)):
        assert trained.equal(resumed) and not trained.equal(before)
        assert (trained - stock).abs().max() <= 8 * 2**-8 * stock.abs().max()  # bfloat16


def resume_on_other_bases(folder, outputs):
    """What each resume says: unchanged, with another config, and with other frozen weights."""
    lora = make_worker(folder, model={"lora_rank": 3}, saves={"save_lora_only": True})
    full, said = make_worker(folder), []
    for name, worker in {"lora": lora, "full": full}.items():
        model, checkpoint = worker.engine.module, str(outputs / name)
        worker.save_checkpoint(checkpoint)
        with patch.object(resuming._log, "warning") as warning:
            said.append(fault_of(worker.load_checkpoint, checkpoint))
            with patch.object(model.config, "hidden_act", "gelu"):
                said.append(fault_of(worker.load_checkpoint, checkpoint))
            model.get_input_embeddings().weight.to_local().data.add_(1)
            said.append(fault_of(worker.load_checkpoint, checkpoint))
    return said, [call.args[-1] for call in warning.call_args_list]


def test_a_lora_resumes_only_on_its_base(ranks, saved, tmp_path):
    outcomes = ranks.run(3, resume_on_other_bases, saved("qwen3"), tmp_path)
    for (same, other_config, other_weights, *without_lora), _ in outcomes:
        assert {same, *without_lora} == {"no fault"}
        assert 'hidden_act = "silu"' in other_config and "frozen weights other" in other_weights
    assert outcomes[0][1] == ['hidden_act = "silu" in the model\'s config, not "gelu"']


def count_hashing(folder, outputs):
    """How often the frozen weights have been hashed after each call, and the saved digests."""
    worker, counts = make_worker(folder, model={"lora_rank": 3}), []
    first, second, third = (outputs / f"global_step_{n}" for n in (1, 2, 3))
    save, load = worker.save_checkpoint, worker.load_checkpoint
    with patch.object(base_model, "frozen_digest", wraps=base_model.frozen_digest) as hashing:
        for call, place in ((save, first), (save, second), (load, first), (save, third)):
            call(str(place))
            counts.append(hashing.call_count)
    records = outputs.glob("*/dyncp_base_model.json")
    return counts, [json.loads(path.read_text())["frozen_weights"] for path in records]


def test_frozen_weights_are_hashed_once_and_again_only_after_a_load(ranks, saved, tmp_path):
    for counts, digests in ranks.run(3, count_hashing, saved("qwen3"), tmp_path):
        assert counts == [1, 1, 2, 2]
        assert digests[0] and digests == 3 * digests[:1]


def diverge(folder, outputs):
    worker = make_worker(folder)
    worker.set_loss_fn(loss_function("ppo"))
    before, batch = score(worker), make_batch()
    batch["advantages"].values().fill_(math.nan if dist.get_rank() == 1 else 1)
    worker.train_batch(batch)
    torch.testing.assert_close(score(worker), before, rtol=0, atol=0)  # verl skips the update

    def save(place):
        return fault_of(worker.save_checkpoint, str(outputs / place), max_ckpt_to_keep=1)

    faults = [save("taken/global_step_1/actor"), save("own/global_step_1/actor")]
    if dist.get_rank() == 1:
        next(worker.engine.module.parameters()).to_local().data.fill_(math.inf)
    return [*faults, save("own/global_step_2/actor")]


def test_neither_a_second_job_nor_a_divergence_costs_a_checkpoint(ranks, saved, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "actor").touch()  # a file's lock has the name that this role's has
    with held_elsewhere(tmp_path / "taken" / "actor") as holder:
        for taken, sound, ruined in ranks.run(3, diverge, saved("qwen3"), tmp_path):
            assert f"{tmp_path}/taken is in use by another job, process {holder.pid}" in taken
            assert sound == "no fault" and "the weights are not finite" in ruined
    assert [path.parents[2].name for path in tmp_path.glob("*/*/actor/model*rank_0.pt")] == ["own"]
    assert [path.name for path in tmp_path.glob("*/global_step_*")] == ["global_step_1"]


def misuse(folder):
    faults = [
        fault_of(make_worker, folder, **options)
        for options in (
            {"engine": {"strategy": "fsdp"}},
            {"engine": {"ulysses_sequence_parallel_size": 3}},
            {"model": {"use_fused_kernels": True}},
            {"model": {"enable_activation_offload": True}},
        )
    ]
    worker, odd = make_worker(folder), dist.get_rank() == 1
    for options in (
        {"use_dynamic_bsz": False},
        {"calculate_sum_pi_squared": True},
        {"distillation_use_topk": odd},
        {"temperature": 0.5 + odd},
        {"max_token_len_per_gpu": 8},
    ):
        faults.append(fault_of(score, worker, **options))
    shifted, varied = make_batch(), make_batch()
    shifted["position_ids"].values().add_(int(odd))
    varied["temperature"] = torch.tensor([1, 1, 1, 0.5])
    faults += [fault_of(worker.infer_batch, batch) for batch in (shifted, varied)]

    pieces = []

    def note_pieces(model_output, data, dp_group):
        pieces.append(data["input_ids"].offsets().diff().tolist())
        with pytest.raises(ValueError) as caught:  # torch's logger adds an error of its own
            dist.all_reduce(torch.zeros(1), group=dp_group)
        assert "cannot communicate over dp_group" in str(caught.value.__context__)
        return torch.zeros(()), {}

    worker.set_loss_fn(note_pieces)
    worker.infer_batch(make_batch(force_group_size=2, max_token_len_per_gpu=24))
    return faults, [piece[at : at + 2] for piece in pieces for at in range(0, len(piece), 2)]


def test_what_it_cannot_honour_is_refused_on_every_rank_and_groups_stay_whole(ranks, saved):
    expected = [
        *("strategy=fsdp ", "ulysses_sequence_parallel_size=3", "use_fused_kernels"),
        "enable_activation_offload",
        *("use_dynamic_bsz=True", "calculate_sum_pi_squared", "distillation_use_topk"),
        *("rank 1 has temperature", "has 41 tokens", "position_ids", "a temperature for each"),
    ]
    for own, (faults, pairs) in zip(LENGTHS, ranks.run(3, misuse, saved("qwen3")), strict=True):
        for text, fault in zip(expected, faults, strict=True):
            assert fault.startswith("InputError") and text in fault
        lengths = list(map(sum, own))
        assert sorted(pairs) == sorted([lengths[:2], lengths[2:]])


def test_verl_loads_the_plugin_by_its_name():
    program = (
        "from verl.workers.engine import EngineRegistry as registry;"
        "print(registry.get_engine_cls('language_model', 'fsdp2').__name__)"
    )
    environment = os.environ | {"VERL_USE_EXTERNAL_MODULES": "dyncp.verl"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split()[-1] == "PackedEngine"
