"""Each layer repeats what its microbatch asks for, compiled or not, and gradients stay the same."""

import copy
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute
from tests.attention.test_operator import calls_logged
from tests.huggingface.models import make_model, pack_alone
from tests.test_transforms import adapt
from tests.training.harness import make_documents
from trainer.layer_runner import _compile

LAYERS = 3


def make(family="llama", **changes):
    return make_model(family, num_hidden_layers=LAYERS, **changes)


def microbatch(recompute=None, lengths=(9, 4)):
    return replace(pack_alone(make_documents(lengths)), recompute=recompute)


class Activations(TorchDispatchMode):
    """Counts the MLPs that run forward."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.silu.default
        return func(*args, **(kwargs or {}))


def repeats(adapted, mb):
    """How many MLPs and how many attentions run forward again in backward."""
    loss, _ = adapted.run(mb, "loss")
    with calls_logged() as log, Activations() as activations:
        loss.backward()
    return activations.count, Counter(name for name, _ in log)["forward"]


def assert_same_gradients(model, plain, **tolerances):
    found, expected = ([each.grad for each in m.parameters()] for m in (model, plain))
    torch.testing.assert_close(found, expected, **tolerances)


@pytest.mark.parametrize(
    ("policy", "planned", "expected"),
    [
        (None, None, (0, 0)),
        ("full", None, (3, 3)),
        ("keep-attention", None, (3, 0)),
        ("planned", None, (3, 3)),
        ("planned", Recompute(0), (0, 0)),
        ("planned", Recompute(2), (2, 0)),
        ("planned", Recompute(3, attention=True), (3, 3)),
    ],
)
def test_backward_repeats_what_was_asked_for(policy, planned, expected):
    model, plain = make().eval(), make()  # RL loops often train in evaluation mode
    assert repeats(adapt(model, recompute_policy=policy), microbatch(planned)) == expected
    repeats(adapt(plain), microbatch())
    assert_same_gradients(model, plain, rtol=0, atol=0)


def test_microbatches_in_flight_keep_their_own_choices():
    """One autocast block holds both, so the second finds the weights' casts in its cache."""
    model, plain = make(), make()
    for each, policy in ((model, "planned"), (plain, None)):
        adapted = adapt(each, recompute_policy=policy)
        choices = [Recompute(1), Recompute(3)] if policy else [None, None]
        with torch.autocast("cpu", torch.bfloat16):
            first, second = (
                adapted.run(microbatch(choice, [5 + 6 * n, 3]), "loss")[0]
                for n, choice in enumerate(choices)
            )
        with calls_logged() as log:
            first.backward(retain_graph=True)
            second.backward()
            first.backward()
        assert {name for name, _ in log} == {"backward"}
    assert_same_gradients(model, plain, rtol=0, atol=0)


@pytest.mark.parametrize("theirs", ["transformers", "torch"])
def test_a_policy_replaces_the_models_own_checkpointing_until_it_is_undone(theirs):
    model = make()
    if theirs == "torch":
        for layer in model.model.layers:
            layer.mlp = checkpoint_wrapper(layer.mlp)
    else:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    adapted = adapt(model, recompute_policy="planned")
    assert repeats(adapted, microbatch(Recompute(1))) == (1, 0)
    adapted.undo_transforms()
    assert not any("forward" in vars(module) for module in model.modules())
    assert repeats(adapted, microbatch(Recompute(1)))[0] == 3


def test_a_plan_that_counts_on_recompute_is_refused_by_a_model_without_it():
    adapted = adapt(make())
    with pytest.raises(InputError, match=r"runtime=loader\.runtime"):
        adapted.run(microbatch(Recompute(1)), "loss")
    with torch.no_grad():  # as a reference model runs
        assert adapted.run(microbatch(Recompute(1)), "loss")[0] > 0


def test_a_deep_copy_runs_on_its_own_weights():
    model = make()
    adapted, mb = adapt(model, recompute_policy="keep-attention"), microbatch()
    copied, loss = copy.deepcopy(adapted), adapted.run(mb, "loss")[0]
    torch.nn.init.zeros_(model.model.layers[1].mlp.up_proj.weight)
    assert copied.run(mb, "loss")[0] == loss != adapted.run(mb, "loss")[0]


@pytest.fixture
def compiler(request, monkeypatch):
    """Stands for Inductor. Forcing a backend with `set_stance` would let a graph split unseen."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(getattr(request, "param", "aot_eager"))
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda *given, **_: counter(*given)
    )
    return counter


@pytest.mark.slow
def test_one_graph_for_each_choice_serves_all_layers_and_packs(compiler):
    model, plain = make("qwen3"), make("qwen3")
    adapted, reference = adapt(model, recompute_policy="planned", compile=True), adapt(plain)
    assert compiler.frame_count == 4  # three kinds of recompute, and evaluation
    for choice, lengths in [(Recompute(0), [2]), (Recompute(2), [31, 5]), (None, [16] * 9)]:
        assert repeats(adapted, microbatch(choice, lengths))[1] == (0 if choice else LAYERS)
        repeats(reference, microbatch(None, lengths))
    with torch.no_grad():
        model.eval()
        adapted.run(microbatch(), "loss")
    assert compiler.frame_count == 4
    assert_same_gradients(model, plain)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager"], indirect=True)
def test_a_layer_that_cannot_be_traced_is_compiled_in_parts(compiler, caplog):
    model, plain = make(), make()
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    adapted = adapt(model, recompute_policy="keep-attention", compile=True)
    assert caplog.text.count("LlamaDecoderLayer cannot be compiled as one graph") == 1
    assert adapted.settings.compile
    graphs = compiler.frame_count
    assert repeats(adapted, microbatch())[1] == 0
    assert compiler.frame_count == graphs > 2
    repeats(adapt(plain), microbatch())
    assert_same_gradients(model, plain)


@pytest.mark.slow
def test_a_compiler_that_fails_is_dropped_with_its_own_reason(compiler, caplog):
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=OSError("no ptxas")):
        assert not adapt(make(), compile=True).settings.compile
    assert "as one graph (no ptxas)" in caplog.text and "going on without it" in caplog.text


def test_a_model_that_the_user_compiled_whole_is_refused():
    in_place = make()
    in_place.compile(backend="eager")
    for model in (in_place, torch.compile(make(), backend="eager")):
        with pytest.raises(InputError, match=r"compiled as a whole.*Settings\(compile=True\)"):
            adapt(model)


def test_layers_that_the_user_compiled_are_checked_without_compiling():
    model, counter = make(), CompileCounterWithBackend("eager")
    for layer in model.model.layers:
        layer.compile(backend=counter)
    adapt(model)
    assert counter.frame_count == 0


@pytest.mark.slow
def test_the_experts_sort_compiles_once_for_packs_of_any_length():
    sort = _compile(lambda picks: torch.sort(picks), fullgraph=True)
    sort(torch.arange(100))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert sort(torch.randperm(40_000)).values.equal(torch.arange(40_000))
