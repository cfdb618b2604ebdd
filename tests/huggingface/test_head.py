"""The chunked head behind PackedCausalLM: which rows it multiplies, and in which output layers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from tests.huggingface.models import make_model, pack_alone
from tests.huggingface.reference import assert_close
from tests.training.harness import whole
from trainer.huggingface import PackedCausalLM
from trainer.losses import head
from trainer.losses.output_layer import LinearLayer

VOCABULARY = 67
TOKENS = list(range(3, 23))


def answered(targets):
    """A microbatch of one document of 20 tokens, whose last `targets` are trained on."""
    return pack_alone([(TOKENS, (np.arange(20) >= 20 - targets).tolist())])


def make(kind="plain"):
    model = make_model("phi", vocab_size=VOCABULARY).double().eval()
    if kind == "hooked":
        model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits.sin())
    elif kind != "plain":
        peft = pytest.importorskip("peft")
        options = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
        if kind == "lora":
            options = {"target_modules": ["q_proj", "lm_head"]}
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
    return model


def plain_loss(model, mb, z_weight=0.0):
    logits, labels = model(torch.tensor([TOKENS])).logits[0], mb.labels[:20]
    z_loss = (logits.logsumexp(1).square() * (labels >= 0)).sum()
    return cross_entropy(logits, labels, reduction="sum") + z_weight * z_loss


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}


class RowsOfLogits(TorchDispatchMode):
    """Counts the rows that the output layer's weight multiplies, in the forward direction."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_product and args[-1].shape == (32, VOCABULARY):
            self.rows += len(args[-2])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["plain", "hooked", "lora", "saved copy"])
def test_the_loss_and_its_metrics_take_one_pass_over_the_targets(kind):
    model, mb = make(kind), answered(5)
    packed = PackedCausalLM(copy.deepcopy(model))
    with RowsOfLogits() as counted:
        output = packed(mb, returns=("loss", "entropy", "correct"), targets_only=True)
        output.loss.backward()
    assert counted.rows == 5 + 1  # the model's own forward pass is left one row
    assert output.entropy.nonzero().flatten().tolist() == [14, 15, 16, 17, 18]
    (expected := plain_loss(model, mb)).backward()
    assert_close({"loss": output.loss}, {"loss": expected})
    assert_close(gradients(packed.model), gradients(model))
    # Only a plain product has its gradient added in place.
    is_linear = isinstance(packed._adapter._head._chunked().layer, LinearLayer)
    assert is_linear == (kind in ("plain", "saved copy"))


def test_a_reading_covers_real_tokens_unless_targets_alone_are_asked_for():
    model, mb = make(), answered(5)
    packed = PackedCausalLM(copy.deepcopy(model))
    expected = model(torch.tensor([TOKENS])).logits[0].logsumexp(1)
    everywhere = packed(mb, returns="log_sum_exp").log_sum_exp
    assert_close({"lse": everywhere}, {"lse": torch.cat([expected, expected.new_zeros(4)])})
    at_targets = packed(mb, returns="log_sum_exp", targets_only=True).log_sum_exp
    torch.testing.assert_close(at_targets, everywhere * (mb.labels >= 0))


def test_edited_labels_are_trained_on():
    model, mb = make(), answered(5)
    packed = PackedCausalLM(copy.deepcopy(model))
    mb.labels[2], mb.labels[15] = 9, -100
    other = replace(mb, labels=mb.labels.where(mb.positions != 7, 11))
    for each in (mb, other):
        assert packed(each).loss.item() == pytest.approx(plain_loss(model, each).item(), rel=1e-6)


def gradients_with_an_idle_rank(wrapper, kind):
    """Rank 1 has no target at all. Two microbatches are in flight, with losses of both sorts."""
    packed = wrapped = PackedCausalLM(make(kind))
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(packed)
    else:
        layers = [m for m in packed.modules() if type(m).__name__.endswith("DecoderLayer")]
        ends = [packed.model.get_output_embeddings()] * (wrapper == "fsdp by parts")
        for module in (*layers, *ends, packed.model):
            fully_shard(module)
    microbatches = [answered(n if dist.get_rank() == 0 else 0) for n in (5, 12)]
    chunk, head.CHUNK_LOGITS = head.CHUNK_LOGITS, 8 * VOCABULARY
    try:
        read = wrapped(microbatches[1], returns=("loss", "log_sum_exp"), targets_only=True)
        losses = [read.loss + 0.1 * read.log_sum_exp.square().sum()]
        if wrapper == "ddp":  # which allows only one in flight
            losses.pop().backward()
        losses.insert(0 if wrapper == "fsdp by parts" else 1, wrapped(microbatches[0]).loss)
        for loss in losses:
            loss.backward()
    finally:
        head.CHUNK_LOGITS = chunk
    return gradients(packed.model)


@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_a_rank_without_targets_takes_part_in_backward(ranks, kind):
    model = make(kind)
    ((plain_loss(model, answered(5)) + plain_loss(model, answered(12), 0.1)) / 2).backward()
    for wrapper in ("ddp", "fsdp", "fsdp by parts"):
        for found in ranks.run(2, gradients_with_an_idle_rank, wrapper, kind):
            assert_close(found, gradients(model))
