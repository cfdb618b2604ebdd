"""Transforms are checked once applied, within a budget of gathers, and ranks decide together."""

import contextlib
import dataclasses
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.tensor import DTensor

from scheduler_service.costs import Settings
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute
from tests.huggingface.models import make_model, pack_alone
from tests.rank_pool import shared_groups
from tests.training.harness import make_documents, whole
from trainer import transforms
from trainer.agreement import Agreement
from trainer.huggingface import PackedCausalLM, adapter
from trainer.losses.terms import RouterLossConfig
from trainer.runtime import set_up


def adapt(model=None, *, device="cpu", groups=None, agreement=None, **settings):
    if model is None:
        model = make_model("llama", intermediate_size=32).to(device)
    return adapter.Adapter(model, 32, RouterLossConfig(), groups, Settings(**settings), agreement)


def sharded(family):
    model = make_model(family, num_hidden_layers=4)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def gradients(adapted, model):
    adapted.run(pack_alone(make_documents([9, 4])), "loss")[0].backward()
    return [whole(parameter.grad) for parameter in model.parameters()]


def gathers_at_start_up(family, recompute):
    """The most gathers of one module, and the most layers that were whole during a gather."""
    model, counts, held = sharded(family), Counter(), []
    real = _fsdp_param_group.foreach_all_gather

    def counted(parameters, *arguments):
        counts[id(parameters)] += 1
        norms = [layer.input_layernorm.weight for layer in model.model.layers]
        held.append(sum(not isinstance(weight, DTensor) for weight in norms))
        return real(parameters, *arguments)

    state = torch.get_rng_state()
    with mock.patch.object(_fsdp_param_group, "foreach_all_gather", counted):
        adapt(model, groups=shared_groups([1, 2]), recompute=recompute)
    assert all(isinstance(each, DTensor) and each.grad is None for each in model.parameters())
    assert torch.get_rng_state().equal(state)
    return max(counts.values()), max(held)


@pytest.mark.parametrize(
    ("family", "recompute", "gathers"), [("qwen3_moe", False, 5), ("llama", True, 9)]
)
def test_start_up_gathers_each_layer_a_few_times_and_one_at_a_time(
    ranks, family, recompute, gathers
):
    for most_gathers, most_held in ranks.run(2, gathers_at_start_up, family, recompute):
        assert most_gathers == gathers and most_held <= 1


def test_the_check_leaves_modes_and_earlier_gradients_alone():
    model = make_model("llama").eval()
    model.lm_head.weight.grad = earlier = torch.ones_like(model.lm_head.weight)
    assert adapt(model, recompute=True).runner.default == Recompute(2, attention=True)
    assert not model.model.layers[0].training
    assert model.lm_head.weight.grad is earlier and earlier.eq(1).all()
    assert model.model.norm.weight.grad is None


def recomputes_in_an_own_loop():
    model = make_model("llama")
    with set_up(model, Settings(recompute=True)) as runtime:
        return PackedCausalLM(model, runtime=runtime)._adapter.runner.default


def test_an_own_loop_gets_what_its_runtime_was_set_up_for(ranks):
    assert ranks.run(2, recomputes_in_an_own_loop) == [Recompute(2, attention=True)] * 2


def fused_norms(fault):
    """A transform in the place of `--compile`, with a fault on rank 1 or in every backward."""

    def fail(_gradient):
        raise RuntimeError("no kernel image")

    def apply(target, _settings, undo):
        if fault == "absent" and dist.get_rank() == 1:
            raise ImportError("no module named fused")
        if fault == "refused" and dist.get_rank() == 1:
            raise InputError("this GPU is too old")
        for norm in (layer.input_layernorm for layer in target.runner.layers):

            def forward(hidden, own=norm.forward):
                output = own(hidden)
                if fault == "crash" and output.requires_grad:
                    output.register_hook(fail)
                is_wrong = fault == "gradient" and dist.get_rank() == 1
                return output + is_wrong * 3 * (output - output.detach())

            transforms.patch(undo, norm, "forward", forward)

    return dataclasses.replace(transforms.TRANSFORMS[-1], name="fusing", apply=apply)


def outcome(fault):
    model, plain = sharded("llama"), sharded("llama")
    with (
        contextlib.closing(Agreement(60)) as agreement,
        mock.patch.object(transforms, "TRANSFORMS", (transforms.TRANSFORMS[0], fused_norms(fault))),
        mock.patch.object(transforms, "_log") as log,
    ):
        try:
            adapted = adapt(
                model, agreement=agreement, recompute=True, compile=True, precision="bf16"
            )
        except InputError as error:
            assert model.config._attn_implementation != "dyncp"
            assert not any("forward" in vars(module) for module in model.modules())
            return str(error)
    torch.testing.assert_close(gradients(adapted, model), gradients(adapt(plain), plain))
    assert adapted.runner.default
    return adapted.settings.compile, [call.args[1] for call in log.warning.call_args_list]


RECOVERS = pytest.mark.skipif(not transforms._FSDP_RECOVERS, reason="FSDP cannot be reset")


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (None, None),
        ("gradient", "fusing failed its check on rank 0: its gradient of"),
        ("absent", "fusing cannot run on rank 1: ImportError: no module named fused"),
        pytest.param("crash", "fusing cannot run on rank 0: RuntimeError", marks=RECOVERS),
    ],
)
def test_a_fast_path_that_fails_is_dropped_on_all_ranks(ranks, fault, warning):
    (kept, said), other = ranks.run(2, outcome, fault)
    assert other == (kept, []) and kept == (fault is None)
    assert [each[: len(warning)] for each in said] == ([warning] if fault else [])


def test_one_that_a_device_rules_out_is_an_error_on_all_ranks(ranks):
    message = "fusing cannot run on rank 1: this GPU is too old"
    assert ranks.run(2, outcome, "refused") == [message] * 2


def test_an_fp8_kernel_with_a_wrong_scale_is_dropped(caplog):
    class Skewed(torch.nn.Linear):
        def forward(self, rows):
            return 1.15 * super().forward(rows)

    with mock.patch.object(transforms, "_torchao_linear", lambda *_: Skewed(1, 1, bias=False)):
        assert adapt(fp8_recipe="tensorwise").settings == Settings()
    assert "FP8 failed its check on rank 0: its output differs" in caplog.text
