"""The CUDA adapter: on a GPU where there is one, and on a CPU through the real operator schemas."""

import collections
import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from scheduler_service.errors import InputError
from tests.attention import signatures
from tests.attention.flash_double import cuda_kernel_on_cpu
from tests.attention.one_process import run_group, verify_group
from tests.attention.reference import ALONE, Pack
from trainer.attention import PackLayout, attention, blocks, ring
from trainer.attention.kernels import cpu as cpu_kernel
from trainer.attention.kernels import cuda as cuda_kernel

CP_SIZES = [1, 2, 3, 4]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with cuda_kernel_on_cpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize("cp_size", CP_SIZES)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        pytest.param([300, 1, 37, 130, 0], {"widths": (64, 64)}, id="mixed"),
        pytest.param([521], {"widths": (128, 128), "heads": (2, 2)}, id="one document"),
        pytest.param([1, 1, 1], {"heads": (4, 1)}, id="one-token chunks"),
        pytest.param([90, 11], {"widths": (192, 128), "scale": 0.1}, id="narrow values"),
        pytest.param([90, 11], {"dtype": torch.float16}, id="float16"),
    ],
)
def test_the_ring_matches_float32(device, cp_size, lengths, options):
    options = {"dtype": torch.bfloat16, **options}
    verify_group(Pack(lengths, cp_size, device=device, **options), cp_size)


@pytest.mark.parametrize("cp_size", CP_SIZES)
def test_simulated_ranks_are_exact_on_the_cpu_kernel(cp_size):
    verify_group(Pack([13, 1, 6, 20], cp_size), cp_size)


def test_simulated_ranks_expose_a_wrong_ring():
    with mock.patch.object(ring, "_merge"), pytest.raises(AssertionError, match="out: "):
        verify_group(Pack([40], 2, dtype=torch.bfloat16), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("cp_size", CP_SIZES)
def test_the_host_never_waits_for_the_gpu(cp_size):
    pack = Pack([300, 37], cp_size, dtype=torch.bfloat16, device="cuda")
    qkv = [t[: len(t) // cp_size] for t in pack.qkv]

    def one_layer(group):
        leaves = [t.clone().requires_grad_() for t in qkv]
        out = attention(*leaves, pack.layout(group))
        return torch.autograd.grad(out, leaves, out)

    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_group(cp_size, one_layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(t.isfinite().all() for _, gradients in results for t in gradients)


def operators_on_meta(documents, cp_size):
    """Meta tensors have the real operators' shapes and no values, so reading one raises."""

    def one_layer(group):
        counts = collections.Counter()

        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                counts[function.overloadpacket.__name__] += 1
                return function(*args, **kwargs or {})

        layout = PackLayout([20] * documents, [24] * documents, group, "meta")
        qkv = [
            torch.empty(layout.local_tokens, heads, 64, dtype=torch.bfloat16, device="meta")
            for heads in (8, 2, 2)
        ]
        cuda_kernel._no_dropout_state(layout.device)
        with Count():
            out = attention(*(t.requires_grad_() for t in qkv), layout)
            gradients = torch.autograd.grad(out, qkv, out)
        assert [t.shape for t in gradients] == [t.shape for t in qkv]
        return counts

    with mock.patch.dict(ring.KERNELS, meta=cuda_kernel.CudaKernel()):
        return [counts for _, counts in run_group(cp_size, one_layer)]


@pytest.mark.parametrize("cp_size", [1, 3])
def test_a_layer_makes_one_kernel_call_per_step_and_no_index_tensor(cp_size):
    few = operators_on_meta(2, cp_size)
    assert few == operators_on_meta(200, cp_size)
    for counts in few:
        assert counts["_flash_attention_forward"] == counts["_flash_attention_backward"] == cp_size
        assert not counts.keys() & {"lift_fresh", "arange", "cumsum", "nonzero"}


def test_index_tensors_reach_a_gpu_by_pinned_non_blocking_copies():
    device = torch.device("cuda", 1)
    with mock.patch.object(torch.Tensor, "pin_memory") as pin:
        assert blocks.upload(np.arange(3), device) is pin.return_value.to.return_value
    pin.return_value.to.assert_called_once_with(device, non_blocking=True)


@pytest.mark.parametrize("version", signatures.versions("torch"))
@pytest.mark.parametrize("module", [cpu_kernel, cuda_kernel])
def test_calls_fit_the_oldest_supported_torch(monkeypatch, version, module):
    called = []
    for name in "_FORWARD", "_BACKWARD":

        def bound(*args, operator=getattr(module, name), **kwargs):  # noqa: B008
            old = signatures.signature("torch", version, operator.overloadpacket.__name__)
            old.bind(*args, **kwargs)
            current = [argument.name for argument in operator._schema.arguments]
            assert list(old.parameters)[: len(args)] == current[: len(args)]
            called.append(operator)
            return operator(*args, **kwargs)

        monkeypatch.setattr(module, name, bound)
    with cuda_kernel_on_cpu() if module is cuda_kernel else contextlib.nullcontext():
        Pack([9], 1, dtype=torch.bfloat16).verify(ALONE)
    assert len(called) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float32}, "bfloat16 or float16, not torch.float32"),
        ({"dtype": torch.bfloat16, "widths": (20, 16)}, "multiple of 8 and at most 256, not 20"),
        ({"dtype": torch.bfloat16, "widths": (512, 64)}, "at most 256, not 512"),
    ],
)
def test_what_the_kernel_cannot_run_is_refused(device, options, message):
    with pytest.raises(InputError, match=message):
        Pack([8], 1, device=device, **options).run(ALONE)


def test_a_gpu_older_than_ampere_is_refused(monkeypatch):
    monkeypatch.setattr(cuda_kernel, "_capability", lambda device: (7, 5))
    with pytest.raises(InputError, match=r"8\.0 or newer, and cuda:0 has 7\.5"):
        ring.kernel_for(torch.device("cuda", 0), torch.bfloat16, 128, 128)
