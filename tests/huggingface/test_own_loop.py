"""PackedCausalLM, in a loop that is not ours."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from examples import huggingface_loop
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology
from tests.huggingface.models import BALANCE, make_model, pack_alone
from tests.huggingface.reference import Reference, assert_close
from tests.huggingface.test_families import arithmetic
from tests.training.harness import (
    DEAR_RINGS,
    job_flags,
    make_documents,
    mixed_lengths,
    whole,
    words,
)
from trainer.huggingface import PackedCausalLM
from trainer.loader import Loader
from trainer.losses import head
from trainer.rollouts import RolloutLoader, Rollouts

DOCUMENTS = make_documents([13, 1, 7])
HEADS = ["llama", "phi", "granite", "gemma3_text"]  # tied, biased, scaled and soft-capped


def packed_copy(reference):
    return PackedCausalLM(copy.deepcopy(reference.model), longest_sample=64)


def gradients_of(packed):
    return {name: whole(p.grad) for name, p in packed.model.named_parameters()}


def run_example(argv):
    huggingface_loop.train(huggingface_loop.parse_args(argv), "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_example_takes_the_steps_of_plain_transformers(ranks, saved, tmp_path, family):
    documents = make_documents(mixed_lengths(4, 16))
    flags = ["--model", saved(family), "--export", tmp_path / "out", "--train-iters 2 --lr 0.5"]
    ranks.run(4, run_example, words(job_flags(tmp_path, documents, cap=16), flags))

    reference = Reference(saved(family))
    for _ in range(2):
        _, gradients = reference.step(documents, balance=BALANCE.get(family))
        for name, parameter in reference.model.named_parameters():
            parameter.data -= 0.5 * gradients[name]
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close(trained.state_dict(), reference.model.state_dict(), 1e-5)  # it runs in float32


def gradients_under_fsdp(argv, shard_head):
    args = huggingface_loop.parse_args(argv)
    packed = PackedCausalLM(Reference(args.model).model)
    for module in (*packed.model.model.layers, *[packed.model.lm_head] * shard_head, packed):
        fully_shard(module)
    with Loader.from_args(args, sync="lockstep") as loader:
        (step,) = loader
        for mb in step:
            (-packed(mb, returns="log_probs").log_probs.sum() * mb.loss_scale).backward()
    return gradients_of(packed)


def test_your_own_fsdp(ranks, saved, tmp_path):
    documents = make_documents(mixed_lengths(4, 16))
    argv = words(job_flags(tmp_path, documents, cap=16), "--train-iters 1 --model", saved("qwen2"))
    _, expected = Reference(saved("qwen2")).step(documents)
    for shard_head in (False, True):
        for gradients in ranks.run(4, gradients_under_fsdp, argv, shard_head):
            assert_close(gradients, expected)


def planned_gradients(folder, documents):
    """FSDP gathers each projection apart, and a repeated layer does so in another order."""
    model, topology = Reference(folder).model, Topology(4, max_tokens_per_rank=64, sync="lockstep")
    with RolloutLoader(topology, DEAR_RINGS, model=model, recompute_policy="planned") as loader:
        packed = PackedCausalLM(model, runtime=loader.runtime)
        projections = [module for layer in model.model.layers for module in layer.mlp.children()]
        for module in (*projections, *model.model.layers, packed):
            fully_shard(module)
        step = loader.plan(Rollouts(*map(list, zip(*documents, strict=True))))
        with arithmetic(model, wide=True):
            for mb in step:
                (packed(mb).loss * mb.loss_scale).backward()
    return gradients_of(packed), {(mb.cp_size, mb.recompute) for mb in step.plan.microbatches}


def test_planned_recompute_under_your_own_fsdp(ranks, saved):
    documents = make_documents([253, 123, 60, 30, 17, 9, 8, 6, 5, 41, 12, 3])
    reference = Reference(saved("qwen2"))
    with arithmetic(reference.model, wide=True):
        _, expected = reference.step(documents)
    for gradients, used in ranks.run(4, planned_gradients, saved("qwen2"), documents):
        assert all(len(set(column)) > 1 for column in zip(*used, strict=True))
        assert_close(gradients, expected, 1e-10)


@pytest.mark.parametrize("returns", ["loss", "log_probs", "logits"])
@pytest.mark.parametrize("family", HEADS)
def test_each_result_matches_for_each_kind_of_head(saved, monkeypatch, family, returns):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5 * 64)
    reference, mb = Reference(saved(family)), pack_alone(DOCUMENTS)
    packed, counted = packed_copy(reference), mb.labels >= 0
    output = packed(mb, returns=returns)
    assert set(output) == {returns, "router_loss"} and output.router_loss == 0

    expected = torch.cat([reference.log_probs(*document) for document in DOCUMENTS])
    if returns == "loss":
        loss = output.loss
    else:
        log_probs = output.log_probs
        if returns == "logits":
            log_probs = -torch.nn.functional.cross_entropy(
                output.logits, mb.labels, reduction="none"
            )
        torch.testing.assert_close(log_probs[counted], expected, rtol=1e-6, atol=0)
        assert not log_probs[~counted].any()
        loss = -log_probs.sum()
    (loss / len(expected)).backward()
    logged, gradients = reference.step(DOCUMENTS)
    assert loss.item() / len(expected) == pytest.approx(logged["loss"], rel=1e-6)
    assert_close(gradients_of(packed), gradients)


class LogitRows(TorchDispatchMode):
    """The most rows of vocabulary width that any operation has produced."""

    VOCABULARY = 67
    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(result, "shape", ())[-1:] == (self.VOCABULARY,):
            self.most = max(self.most, result.numel() // self.VOCABULARY)
        return result


@pytest.mark.parametrize("family", HEADS)
def test_whole_logits_never_exist(monkeypatch, family):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 8 * LogitRows.VOCABULARY)
    packed = PackedCausalLM(make_model(family, vocab_size=LogitRows.VOCABULARY), longest_sample=64)
    mb = pack_alone(make_documents([50, 46]))
    with LogitRows() as rows:
        packed(mb).loss.backward()
    assert rows.most <= 32  # the transposed weight
    with LogitRows() as rows:
        packed(mb, returns="logits")
    assert rows.most == 96


def test_the_default_balance_weight_gives_the_models_own_loss():
    # With one sparse layer and one document, transformers' formula is ours.
    model = make_model("qwen3_moe", num_hidden_layers=1, output_router_logits=True)
    documents = make_documents([19])
    own = model(torch.tensor([documents[0][0]])).aux_loss * model.config.router_aux_loss_coef
    ours = PackedCausalLM(model)(pack_alone(documents)).router_loss / 19
    assert ours.item() == pytest.approx(own.item(), rel=1e-6)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_experts_run_under_autocast(family):
    packed, mb = PackedCausalLM(make_model(family)), pack_alone(DOCUMENTS)
    with torch.autocast("cpu", torch.bfloat16):
        output = packed(mb)
    (output.loss + output.router_loss).backward()
    assert output.loss.item() == pytest.approx(packed(mb).loss.item(), rel=0.02)
    assert all(gradient.isfinite().all() for gradient in gradients_of(packed).values())


def test_reentrant_checkpointing_cannot_drop_the_router_losses_gradients():
    model = make_model("qwen3_moe")
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": True})
    with pytest.raises(InputError, match="use_reentrant"):
        PackedCausalLM(model)(pack_alone(DOCUMENTS))


def test_forgetting_the_microbatch_is_an_error():
    packed, mb = PackedCausalLM(make_model("llama")), pack_alone(DOCUMENTS)
    for call in (
        lambda: packed(),
        lambda: packed(mb.tokens[None]),
        lambda: packed(input_ids=mb.tokens[None]),
        lambda: packed(mb, labels=mb.labels),
        lambda: packed.model(mb.tokens[None], position_ids=mb.positions[None]),
        lambda: packed.model.generate(mb.tokens[None], max_new_tokens=1),
    ):
        with pytest.raises(InputError, match=r"packed\(microbatch\)"):
            call()


def test_the_model_generates_while_unpacked_and_trains_again_afterwards():
    model, mb = make_model("llama"), pack_alone(DOCUMENTS)
    prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 4}
    expected = model.generate(**prompt)
    packed = PackedCausalLM(model)
    loss = packed(mb).loss
    with packed.unpacked():
        assert packed.model.generate(**prompt).equal(expected)
        with pytest.raises(InputError, match="would mix a pack's documents"):
            packed(mb)
    assert packed(mb).loss == loss


def test_a_deep_copy_is_a_model_of_its_own():
    packed, mb = PackedCausalLM(make_model("qwen3_moe")), pack_alone(DOCUMENTS)
    frozen, before = copy.deepcopy(packed), packed(mb)
    for parameter in packed.parameters():
        parameter.data.zero_()
    assert frozen(mb).loss == before.loss != packed(mb).loss
    assert frozen(mb).router_loss == before.router_loss


def test_wrapping_changes_no_weight_mode_or_random_state():
    model = make_model("llama").eval()
    model.model.norm.train()
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    PackedCausalLM(model)
    assert_close(model.state_dict(), weights, tolerance=0)
    assert [module for module in model.modules() if module.training] == [model.model.norm]
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: PackedCausalLM(m, balance="global"), "one of seq_aux_loss, aux_loss, none"),
        (lambda m: PackedCausalLM(m, z_weight=float("nan")), "z_weight is nan"),
        (lambda m: PackedCausalLM(m)(pack_alone(DOCUMENTS), returns="x"), "one of loss, log_probs"),
        (lambda m: PackedCausalLM(torch.nn.Sequential(m)), "got Sequential"),
        (lambda m: PackedCausalLM(m.model), "AutoModelForCausalLM"),
        (lambda m: PackedCausalLM(m.to("meta")), "after loading the weights"),
        (lambda m: PackedCausalLM(PackedCausalLM(m).model), "already has a PackedCausalLM"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse(make_model("llama"))
