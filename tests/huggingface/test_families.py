"""Windows, chunks, sinks, caps and recurrences get the gradients of one document at a time."""

import contextlib
import functools
import logging
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from scheduler_service.data import Row
from scheduler_service.planning import Topology
from tests.huggingface.families import FAMILIES, make_family
from tests.huggingface.models import make_model, pack_alone
from tests.huggingface.reference import assert_close
from tests.rank_pool import shared_groups
from tests.training.harness import job_flags, make_documents, run_first_step, whole, words
from trainer.groups import CpGroup
from trainer.huggingface import PackedCausalLM
from trainer.loader.packing import Packer

CPU = torch.device("cpu")
# Far longer than the window, shorter than the convolution, a single token, just inside the window.
DOCUMENTS = [np.random.default_rng(n).integers(64, size=n) for n in (75, 3, 1, 22)]
PARTITIONS = [((0, 1, 2, 3),), ((0, 1, 2), (3,)), ((0, 1), (2, 3))]
FAST = ["gpt_oss", "qwen3_5", "nemotron_h"]


class WideTorch:
    float = float32 = torch.float64

    def __getattr__(self, name):
        return getattr(torch, name)


@contextlib.contextmanager
def arithmetic(model, wide):
    """transformers computes softmax, norms and scans in float32, unless it is made `wide`."""
    with pytest.MonkeyPatch.context() as patch:
        if wide:
            patch.setattr(torch.Tensor, "float", torch.Tensor.double)
            for source in {type(module).__module__ for module in model.modules()}:
                if source.startswith("transformers.models."):
                    patch.setattr(sys.modules[source], "torch", WideTorch())
        yield


def one_at_a_time(family, wide):
    model, total = make_family(family), 0
    with arithmetic(model, wide):
        for tokens in map(torch.from_numpy, DOCUMENTS):
            logits = model(input_ids=tokens[None], use_cache=False).logits[0].double()
            total = total + F.cross_entropy(logits[:-1], tokens[1:], reduction="sum")
        total.backward()
    return total.item(), {n: p.grad for n, p in model.named_parameters() if p.grad is not None}


@functools.cache
def group_in(partition):
    handles = {part: dist.new_group(list(part)) if len(part) > 1 else None for part in partition}
    own = next(part for part in partition if dist.get_rank() in part)
    return CpGroup(own, own.index(dist.get_rank()), handles[own])


@functools.cache
def world_mesh():
    return dist.device_mesh.init_device_mesh("cpu", (4,))


def on_groups(family, *, fsdp, wide):
    """For each partition of 4 ranks, the loss and gradients that its groups get on average."""
    model = make_family(family).train()
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if fsdp:
        inside = model.get_decoder().modules()
        for module in (*(m for m in inside if isinstance(m, GradientCheckpointingLayer)), model):
            fully_shard(module, mesh=world_mesh())
    with arithmetic(model, wide):  # longrope keeps the factors that it first computes
        packed = PackedCausalLM(model, balance="none", groups=shared_groups([2, 4]))
    outcomes = []
    for partition in PARTITIONS[1:2] if fsdp else PARTITIONS:  # unequal groups are FSDP's hard case
        rows = [Row(tokens, None) for tokens in DOCUMENTS]
        microbatch = Packer(Topology(ranks=12), CPU).pack(rows, group_in(partition))
        with arithmetic(model, wide):
            loss = packed(microbatch).loss / len(partition)
            (loss * (4 if fsdp else 1)).backward()
        gradients = {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}
        model.zero_grad()
        outcomes.append((loss.item(), gradients))
    return outcomes


def results(ranks, family, **options):
    """The loss and the gradients, for each partition."""
    for outcomes in zip(*ranks.run(4, on_groups, family, **options), strict=True):
        losses, shares = zip(*outcomes, strict=True)
        shares = shares[:1] if options["fsdp"] else shares
        names = {name for share in shares for name in share}
        yield sum(losses), {name: sum(share.get(name, 0) for share in shares) for name in names}


@pytest.mark.parametrize(
    "family", [f if f in FAST else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_in_float64_throughout_groups_of_1_to_4_are_exact(ranks, family):
    exact_loss, exact = one_at_a_time(family, wide=True)
    for loss, gradients in results(ranks, family, fsdp=False, wide=True):
        assert loss == pytest.approx(exact_loss, rel=1e-12)
        assert_close(gradients, exact, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_under_fsdp_each_is_as_precise_as_its_own_arithmetic(ranks, family):
    exact_loss, exact = one_at_a_time(family, wide=True)
    _, plain = one_at_a_time(family, wide=False)
    own_error = max((plain[n] - exact[n]).abs().max() / exact[n].abs().max() for n in exact)
    assert own_error < 1e-4
    for loss, gradients in results(ranks, family, fsdp=True, wide=False):
        assert loss == pytest.approx(exact_loss, rel=1e-6)
        assert_close(gradients, exact, max(5e-6, 4 * own_error))


def test_padding_avoids_a_pad_token_whose_gradient_is_not_finite():
    def scale_by_magnitude(_module, _inputs, output):  # as Gemma 3n does
        return output * output.square().mean(-1, keepdim=True) ** 0.5

    model = make_model("llama", pad_token_id=0, tie_word_embeddings=False)
    model.model.layers[0].input_layernorm.register_forward_hook(scale_by_magnitude)
    PackedCausalLM(model)(pack_alone([([5, 6, 7], [True] * 3)])).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def warnings_of_the_trainer(argv):
    with mock.patch.object(logging.Logger, "handle") as handle:
        run_first_step(argv)
    return [call.args[0].getMessage() for call in handle.call_args_list]


def test_the_trainer_says_which_layers_need_the_slow_kernel(ranks, tmp_path):
    make_family("gemma2").save_pretrained(tmp_path / "model")
    flags = job_flags(tmp_path, make_documents([9, 4]), cap=16)
    said = ranks.run(4, warnings_of_the_trainer, words(flags, "--model", tmp_path / "model"))[0]
    assert sum("can run layers with a soft cap" in each for each in said) == 1
