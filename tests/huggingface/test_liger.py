"""The real Liger, whose kernels run in Triton's interpreter."""

import sys
from unittest import mock

import pytest
import torch

from scheduler_service.errors import InputError
from tests.huggingface.models import make_model, pack_alone
from tests.test_transforms import adapt
from tests.training.harness import make_documents
from trainer import transforms


def suit_the_interpreter():
    """It lacks CUDA's own functions, leaves float arguments as Python's, and is slow."""
    import triton
    import triton.language as tl
    from liger_kernel.ops import rms_norm, swiglu

    class Scalar(float):
        def to(self, _dtype):
            return float(self)

    rms_norm.rsqrt, swiglu.float = lambda value: tl.rsqrt(value), Scalar
    transforms._FAST_PATH_PACK_TOKENS = 32
    if triton.__version__.startswith("3.6."):  # the one that comes with torch 2.11
        index_with_arrays_of_one_value()


def index_with_arrays_of_one_value():
    """Triton 3.6's interpreter calls `int` on such an array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


def gradients_with_and_without(family):
    from liger_kernel.transformers import rms_norm

    suit_the_interpreter()
    results = []
    for settings in ({"liger": True, "recompute_policy": "keep-attention"}, {}):
        model = make_model(family, num_hidden_layers=1)
        modeling = vars(sys.modules[type(model).__module__])
        before = dict(modeling)
        adapted = adapt(model, **settings)
        assert adapted.settings.liger == bool(settings)
        is_fused = model.model.norm.forward.__func__ is rms_norm.LigerRMSNorm.forward
        assert is_fused == (modeling != before) == bool(settings)
        adapted.run(pack_alone(make_documents([9, 4])), "loss")[0].backward()
        results.append([parameter.grad for parameter in model.parameters()])
        adapted.undo_transforms()
        assert modeling == before
        assert not any("forward" in vars(module) for module in model.modules())
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_liger_gives_the_plain_gradients_and_can_be_undone(triton_interpreter):
    triton_interpreter(gradients_with_and_without, "qwen3_moe")


def train_with_and_without(folder):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction as Gate

    from tests.huggingface.trainers.runs import assert_alike, train

    suit_the_interpreter()
    job = {"form": "completions", "lora": True, "max_steps": 1, "per_device_train_batch_size": 2}
    job["config"] = {"num_hidden_layers": 1}
    with mock.patch.object(Gate, "apply", wraps=Gate.apply) as gate:
        ours = train(folder, budget=64, use_liger_kernel=True, **job)
    assert 32 != gate.call_args.args[0].size(1) > 1  # the step's pack, and not the check's
    assert_alike(ours, train(folder, ours=False, **job))


@pytest.mark.slow
def test_a_trainer_with_liger_gives_the_originals_weights(triton_interpreter, tmp_path):
    triton_interpreter(train_with_and_without, tmp_path)


def refusal(family):
    with pytest.raises(InputError) as caught:
        adapt(make_model(family), liger=True)
    return str(caught.value)


@pytest.mark.slow
def test_a_family_without_kernels_is_refused(triton_interpreter):
    assert "Liger has no kernels for phi models" in triton_interpreter(refusal, "phi")
