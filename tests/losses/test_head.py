"""The chunked head on its plain path, against whole logits."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import dropout, linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from scheduler_service.costs import memory
from tests.losses.cases import ALL, CASES, Case, assert_close
from trainer.losses import head, output_layer, softmax
from trainer.losses.head import ChunkedHead, Distribution, Reader
from trainer.losses.output_layer import LinearLayer, OpaqueLayer


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """Chunks of 9 rows, read 4 rows at a time, and tiles of 16 rows of the weight."""
    monkeypatch.setattr(head, "CHUNK_LOGITS", 9 * 50)
    monkeypatch.setitem(softmax._BLOCK_LOGITS, "cpu", 4 * 50)
    monkeypatch.setattr(output_layer, "_TILE_ELEMENTS", 16 * 6)


class Allocations(TorchDispatchMode):
    """The shape and address of every tensor that an operator has put in new memory."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator not in (torch.ops.aten._local_scalar_dense.default,), "the host waits"
        assert torch.Tag.dynamic_output_shape not in operator.tags, "the host waits"
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operator._schema.returns[0].alias_info:
            self.made.append((tuple(result.shape), result.data_ptr()))
        return result


@pytest.mark.parametrize("name", CASES)
def test_readings_and_gradients_equal_those_of_whole_logits(name):
    replace(CASES[name]).make().check(1e-12)


@pytest.mark.parametrize("name", ["loss", "lora readings", "Jensen-Shannon"])
def test_backward_repeats_the_autocast_of_forward(name):
    case = replace(CASES[name]).make(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = case.read(), case.expected()
    assert_close(ours, theirs, 1e-5)
    assert_close(*(case.gradients(read, case.names[:1]) for read in (ours, theirs)), 0.02)


def test_float32_logits_ignore_autocast():
    case = Case(("log_probs",)).make(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        ours = case.read(float32=True)
    case.tensors = {name: tensor.float() for name, tensor in case.tensors.items()}
    assert_close(ours, case.expected(), 1e-6)


@pytest.mark.parametrize(
    ("case", "products", "everywhere"),
    [
        (Case(), 3, False),
        (Case(("loss", "token_losses")), 3, False),
        (Case(bias=True, cap=3.0, frozen=("bias",)), 3, False),
        (Case(frozen=("weight",)), 2, False),
        (Case(("loss", "entropy", "correct"), targets_only=True), 3, False),
        (Case(("loss", "log_sum_exp"), targets_only=True), 4, False),
        (Case(("log_probs", "correct")), 4, False),
        (Case(("loss", "entropy")), 4, True),
    ],
)
def test_only_rows_that_are_read_are_multiplied(case, products, everywhere):
    case = replace(case, tokens=60, target_share=0.3).make()

    def count(total, left, right, **_):
        return 2 * left[0] * left[1] * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: count}) as counter:
        case.read()[case.names[0]].sum().backward()
    rows = case.tokens if everywhere else len(case.rows)
    assert counter.get_total_flops() == products * 2 * rows * case.width * case.vocabulary


@pytest.mark.parametrize("names", [("loss",), ALL])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_weights_gradient_is_never_copied_and_the_host_never_waits(names, autocast):
    case = Case(names).make(torch.float32)
    weight = case.tensors["weight"]
    with Allocations() as allocations:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            read = case.read()
        (read[names[0]].sum() * 0.3).backward()
    large = [address for shape, address in allocations.made if shape == weight.shape]
    casts = autocast * (1 if names == ("loss",) else 2)
    assert len(large) == 1 + casts and weight.grad.data_ptr() == large[-1]
    assert max(shape[0] for shape, _ in allocations.made if shape[1:] == (50,)) == 9


def test_many_small_chunks_lose_nothing_in_bfloat16(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 50)
    hidden = torch.ones(600, 6, dtype=torch.bfloat16)
    weight = torch.zeros(50, 6, dtype=torch.bfloat16, requires_grad=True)
    own = Distribution(hidden, ChunkedHead(LinearLayer(weight)))
    Reader().read(own, torch.zeros(600, dtype=torch.int64), None, ["loss"])["loss"].backward()
    # A sum in bfloat16 would stop at 256.
    assert weight.grad[0].tolist() == pytest.approx([-600 * 49 / 50] * 6, rel=0.01)


@pytest.mark.parametrize("name", ["loss", "log_probs"])
def test_a_layer_with_dropout_gets_the_gradient_of_the_values_that_it_gave(name):
    case, masks = Case(target_share=1).make(), []
    hidden, weight = case.tensors["hidden"], case.tensors["weight"]

    def layer(rows):
        masks.append(dropout(torch.ones_like(rows)))
        return linear(rows * masks[-1], weight)

    own = Distribution(hidden, ChunkedHead(OpaqueLayer(layer, [weight], 50)))
    ours = Reader().read(own, case.labels, None, [name])
    case.tensors, case.names = case.tensors | {"hidden": hidden * torch.cat(masks)}, (name,)
    theirs, state = case.expected(), torch.get_rng_state()
    case.tensors["hidden"] = hidden
    assert_close(case.gradients(ours, [name]), case.gradients(theirs, [name]), 1e-12)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", ["loss", "lora", "lora readings"])
def test_the_head_can_be_recomputed_and_run_without_gradients(name):
    case = replace(CASES[name]).make()
    theirs, first = case.expected(), case.names[:1]
    ours = checkpoint(case.read, use_reentrant=False)
    assert_close(case.gradients(ours, first), case.gradients(theirs, first), 1e-12)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(case.read(), theirs, 1e-12)


def test_a_hook_on_a_parameter_gets_its_whole_gradient_once():
    case, seen = replace(CASES["lora"]).make(), []
    expected = case.gradients(case.expected(), ["loss"])["up"]
    case.tensors["up"].register_hook(seen.append)
    case.gradients(case.read(), ["loss"])
    torch.testing.assert_close(seen, [expected])


def test_a_token_that_a_bias_rules_out_leaves_all_else_finite():
    case = Case(("loss", "log_sum_exp", "entropy", "divergence"), bias=True, beta=1).make()
    case.labels[case.labels == 7] = 8
    results = []
    for value in (-torch.inf, -500):
        case.tensors["bias"].data[7] = value
        read = case.read()
        results.append(read | case.gradients(read, case.names))
    assert_close(*results, 1e-12)


def test_what_trls_trainers_read_from_logits():
    chunked = pytest.importorskip("trl.kernels.chunked_logprob")
    case = Case(ALL, bias=True, scale=0.7, cap=5.0, temperature=0.8, target_share=1)
    t = case.make(torch.float32).tensors
    support = (case.labels[:, None] + torch.arange(5) * 7) % 50
    support[::2, 3:] = -1
    names = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logit", "correct")
    for given in (None, support):
        inputs = t["hidden"], t["weight"], t["bias"], case.labels
        read = chunked.ChunkedLogProbFunction.apply(
            *inputs, 0.8, 16, 5.0, 0.7, chunked.OPTIONAL_OUTPUTS, given, None
        )
        theirs, ours = dict(zip(names, read, strict=False)), case.read(support=given)
        assert_close({name: ours[name] for name in names}, theirs, 1e-5)
        assert_close(*(case.gradients(each, names[:2]) for each in (ours, theirs)), 1e-5)


def test_the_memory_model_knows_the_sizes_of_chunks(monkeypatch):
    monkeypatch.undo()
    for kind, device in (("cpu", "cpu"), ("gpu", "cuda")):
        assert memory._CHUNK_LOGITS[kind] == head.chunk_rows(1, torch.device(device))
    assert memory._WIDENED_LOGITS["cpu"] == softmax._BLOCK_LOGITS["cpu"]


@pytest.mark.parametrize("label", [50, -1])
def test_a_label_outside_the_vocabulary_is_an_error(label):
    case = Case().make()
    case.labels[case.rows[0]] = label
    with pytest.raises(RuntimeError, match="outside the vocabulary; give ids below 50, or -100"):
        case.read()


def test_a_target_outside_the_rows_is_an_error():
    case = Case().make()
    case.rows = case.rows[1:]
    with pytest.raises(RuntimeError, match="the labels gained targets"):
        case.read()
