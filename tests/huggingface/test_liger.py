"""The real Liger, whose kernels run in Triton's interpreter."""

import sys

import pytest
import torch

from scheduler_service.errors import InputError
from tests.huggingface.models import make_model, pack_alone
from tests.test_transforms import adapt
from tests.training.harness import make_documents
from trainer import transforms


def gradients_with_and_without(family):
    from liger_kernel.transformers import rms_norm

    transforms._FAST_PATH_PACK_TOKENS = 32  # the interpreter takes a millisecond for each row
    results = []
    for settings in ({"liger": True, "recompute_policy": "keep-attention"}, {}):
        model = make_model(family)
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
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_liger_gives_the_plain_gradients_and_can_be_undone(triton_interpreter, family):
    triton_interpreter(gradients_with_and_without, family)


def refusal(family):
    with pytest.raises(InputError) as caught:
        adapt(make_model(family), liger=True)
    return str(caught.value)


@pytest.mark.slow
def test_a_family_without_kernels_is_refused(triton_interpreter):
    assert "Liger has no kernels for phi models" in triton_interpreter(refusal, "phi")
