"""What RL and distillation read from PackedCausalLM, against whole logits of single documents."""

import copy

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from scheduler_service.data import Row
from scheduler_service.errors import InputError
from scheduler_service.planning import Topology
from tests.huggingface.models import make_config, make_model, pack_alone
from tests.huggingface.reference import assert_close
from tests.huggingface.test_own_loop import LogitRows
from tests.rank_pool import shared_groups
from tests.training.harness import make_documents
from trainer.huggingface import PackedCausalLM
from trainer.loader.packing import Packer
from trainer.losses import head

DOCUMENTS = make_documents([13, 1, 7])
REAL = 21
CHUNKED = ["loss", "log_probs", "entropy", "correct", "divergence", "hidden_states"]


def plainly(model, read=lambda output: output.logits):
    outputs = (model(torch.tensor([t]), output_hidden_states=True) for t, _ in DOCUMENTS)
    return torch.cat([read(output)[0] for output in outputs])


def gradients(model, value):
    weighted = value * torch.linspace(-1, 2, value.numel()).view(value.shape)
    names, weights = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(weighted.sum(), weights, retain_graph=True, materialize_grads=True)
    return dict(zip(names, found, strict=True))


@pytest.mark.parametrize(("family", "beta"), [("llama", 0), ("granite", 1), ("gemma3_text", 0.3)])
def test_one_pass_gives_every_reading_at_a_temperature(monkeypatch, family, beta):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 20 * 64)
    model, other = make_model(family).double(), make_model("phi", hidden_size=64).double()
    mb, packed = pack_alone(DOCUMENTS), PackedCausalLM(copy.deepcopy(model))
    mb.labels[0] = plainly(model)[0].argmax()
    teacher = PackedCausalLM(copy.deepcopy(other))(mb, returns="distribution").distribution
    output = packed(mb, returns=CHUNKED, temperature=0.7, teacher=teacher, beta=beta)

    labels = mb.labels[:REAL]
    own, taught = (Categorical(logits=plainly(m).double() / 0.7) for m in (model, other))
    taught = Categorical(logits=taught.logits.detach())
    mixed = Categorical(probs=beta * taught.probs + (1 - beta) * own.probs)
    divergence = {0: kl_divergence(taught, own), 1: kl_divergence(own, taught)}.get(beta)
    if divergence is None:
        divergence = beta * kl_divergence(taught, mixed) + (1 - beta) * kl_divergence(own, mixed)
    expected = {
        "log_probs": own.log_prob(labels.clamp(min=0)) * (labels >= 0),
        "entropy": own.entropy(),
        "divergence": divergence * (labels >= 0),
        "hidden_states": plainly(model, lambda output: output.hidden_states[-1]),
    }
    for name, value in expected.items():
        assert_close({name: output[name][:REAL]}, {name: value})
        assert_close(gradients(packed.model, output[name][:REAL]), gradients(model, value), 5e-6)
        assert name == "hidden_states" or not output[name][REAL:].any()
    assert output.correct[0] and output.correct[:REAL].equal(own.logits.argmax(1) == labels)
    for loss in (output.loss, packed(mb, temperature=0.7).loss):
        assert loss.item() == pytest.approx(-expected["log_probs"].sum().item(), rel=1e-6)


def test_no_reading_holds_whole_logits(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 8 * LogitRows.VOCABULARY)
    packed = PackedCausalLM(make_model("llama", vocab_size=LogitRows.VOCABULARY))
    mb = pack_alone(make_documents([50, 46]))
    with LogitRows() as rows:
        teacher = packed(mb, returns="distribution").distribution
        output = packed(mb, returns=CHUNKED, teacher=teacher, beta=0.5)
        (output.loss + output.entropy.sum() + output.divergence.sum()).backward()
    assert rows.most <= 32  # the transposed weight


@pytest.mark.parametrize(
    ("kind", "name"),
    [(AutoModelForSequenceClassification, "rewards"), (AutoModelForTokenClassification, "scores")],
)
def test_reward_and_value_heads(kind, name):
    torch.manual_seed(0)
    model = kind.from_config(make_config("qwen3", num_labels=1)).double().eval()
    packed, mb = PackedCausalLM(copy.deepcopy(model)), pack_alone(DOCUMENTS)
    ours = packed(mb, returns=name)[name][:, 0]
    rows = [12, 13, 20] if name == "rewards" else list(range(REAL))
    expected = plainly(model).flatten()
    assert ours.nonzero().flatten().tolist() == rows
    assert_close({name: ours[rows]}, {name: expected})
    assert_close(gradients(packed.model, ours[rows]), gradients(model, expected), 5e-6)
    with pytest.raises(InputError, match="has a score in place of logits, so it has no loss"):
        packed(mb)


ENDED = [[5, 6, 7, 8, 9, 10, 2], [2], [5, 2, 6, 2, 2, 2, 2, 2, 2], [7, 8]]


def judge_that_pads_with_its_end_token():
    torch.manual_seed(0)
    config = make_config("qwen3", num_labels=1, pad_token_id=2)
    model = AutoModelForSequenceClassification.from_config(config).double().eval()
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model


def rewards_on_a_group(size):
    rows = [Row(np.array(tokens), None) for tokens in ENDED]
    mb = Packer(Topology(ranks=4), torch.device("cpu")).pack(rows, shared_groups([2, 4])[size])
    rewards = PackedCausalLM(judge_that_pads_with_its_end_token())(mb, returns="rewards").rewards
    sums = rewards.new_zeros(len(mb.layout.lengths))
    return sums.index_add(0, mb.documents, rewards.detach()[:, 0])[: len(rows)]


@pytest.mark.parametrize("size", [1, 4])
def test_a_reward_is_read_where_transformers_pools_it(ranks, size):
    model = judge_that_pads_with_its_end_token()
    expected = torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in ENDED])
    ours = sum(ranks.run(4, rewards_on_a_group, size)[:size])
    assert_close({"rewards": ours}, {"rewards": expected})


def test_misuse_is_explained():
    packed, mb = PackedCausalLM(make_model("llama")), pack_alone(DOCUMENTS)
    own = packed(mb, returns="distribution").distribution
    wider = PackedCausalLM(make_model("llama", vocab_size=70))(mb, returns="distribution")
    for given, keywords, message in [
        (mb, {"temperature": 0}, "temperature is 0"),
        (mb, {"beta": 2}, "beta is 2"),
        (mb, {"returns": []}, "give one of"),
        (mb, {"returns": "rewards"}, "AutoModelForSequenceClassification"),
        (mb, {"returns": "divergence"}, "go together"),
        (mb, {"teacher": own}, "go together"),
        (mb, {"returns": "divergence", "teacher": wider.distribution}, "has 70 logits"),
        (pack_alone(DOCUMENTS), {"returns": "divergence", "teacher": own}, "another microbatch"),
    ]:
        with pytest.raises(InputError, match=message):
            packed(given, **keywords)
