"""The CUDA adapter: on a GPU where there is one, and on a CPU through the real operator schemas."""

import collections
import contextlib
from unittest import mock

import pytest
import torch

from scheduler_service.errors import InputError
from tests.attention import signatures
from tests.attention.flash_double import BLACKWELL, HOPPER, cuda_kernel_on_cpu
from tests.attention.one_process import run_group, verify_group
from tests.attention.reference import ALONE, InsideAttention, Pack
from trainer.attention import AttentionLayer, PackLayout, accumulate, attention, kernels
from trainer.attention.kernel_check import fused_accumulator
from trainer.attention.kernels import cpu as cpu_kernel
from trainer.attention.kernels import cuda as cuda_kernel
from trainer.attention.kernels.chosen import ChosenKernel, LayerKind
from trainer.attention.layout import Choice

CP_SIZES = [1, 2, 3, 4]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with cuda_kernel_on_cpu() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


CASES = pytest.mark.parametrize(
    ("lengths", "options"),
    [
        pytest.param([300, 1, 37, 130, 0], {"widths": (64, 64)}, id="mixed"),
        pytest.param([521], {"widths": (128, 128), "heads": (2, 2)}, id="one document"),
        pytest.param([1, 1, 1], {"heads": (4, 1)}, id="one-token chunks"),
        pytest.param([90, 11], {"widths": (192, 128), "scale": 0.1}, id="narrow values"),
        pytest.param([90, 11], {"dtype": torch.float16}, id="float16"),
        pytest.param([90, 11], {"widths": (20, 12)}, id="a head size that is no multiple of 8"),
        pytest.param([40, 11], {"widths": (512, 512), "heads": (2, 1)}, id="wide heads"),
        pytest.param([150, 1, 37, 0], {"window": 33, "sinks": True}, id="window and sinks"),
        pytest.param([150, 1, 37], {"chunk": 24}, id="chunks"),
        pytest.param([150, 1, 37], {"softcap": 2.0, "window": 50}, id="soft cap"),
    ],
)


@pytest.mark.parametrize("cp_size", CP_SIZES)
@CASES
def test_the_ring_matches_float32(device, cp_size, lengths, options):
    options = {"dtype": torch.bfloat16, **options}
    verify_group(Pack(lengths, cp_size, device=device, **options), cp_size)


# On a GPU, version 4 compiles for minutes, since nearly every case needs binaries of its own.
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]
)
@pytest.mark.parametrize(("name", "gpu"), [("fa3", HOPPER), ("fa4", HOPPER), ("fa4", BLACKWELL)])
@CASES
def test_a_ring_on_a_newer_flash_attention_matches_float32(device, name, gpu, lengths, options):
    pack = Pack(lengths, 3, device=device, **{"dtype": torch.bfloat16} | options)
    with cuda_kernel_on_cpu(name, capability=gpu) if device == "cpu" else contextlib.nullcontext():
        where = torch.device(device)
        if name not in kernels.installed(where) or cuda_kernel.capability(where)[0] != gpu[0]:
            pytest.skip(f"needs {name} on a GPU of compute capability {gpu[0]}")
        kernel = kernels.load(name, where)
        accumulator = fused_accumulator() if device == "cuda" else accumulate.PLAIN
        chosen = ChosenKernel(
            kernels.UNFUSED if kernel.obstacle(pack.layer) else kernel, accumulator
        )
        backend = Choice("torch", "a test", name, None, {LayerKind.of(pack.layer): chosen})
        verify_group(pack, 3, backend=backend)


@pytest.mark.parametrize(("cp_size", "lap"), [(4, 2), (6, 3), (6, 2)])
def test_the_two_level_ring_matches_float32(device, cp_size, lap):
    verify_group(Pack([200, 1, 37], cp_size, dtype=torch.bfloat16, device=device), cp_size, lap)


@pytest.mark.parametrize("cp_size", CP_SIZES)
def test_simulated_ranks_are_exact_on_the_cpu_kernel(cp_size):
    verify_group(Pack([13, 1, 6, 20], cp_size), cp_size)


def test_simulated_ranks_expose_a_wrong_ring():
    with mock.patch.object(accumulate.PLAIN, "merge"), pytest.raises(AssertionError, match="out: "):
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

        def count(function, kwargs, result):
            counts[function.overloadpacket.__name__] += 1

        layout = PackLayout([20] * documents, [24] * documents, group, "meta")
        qkv = [
            torch.empty(layout.local_tokens, heads, 64, dtype=torch.bfloat16, device="meta")
            for heads in (8, 2, 2)
        ]
        cuda_kernel._no_dropout_state(layout.device)
        with InsideAttention(count):
            out = attention(*(t.requires_grad_() for t in qkv), layout)
            gradients = torch.autograd.grad(out, qkv, out)
        assert [t.shape for t in gradients] == [t.shape for t in qkv]
        return counts

    with mock.patch.dict(kernels.FUSED, meta=cuda_kernel.Flash2Kernel()):
        return [counts for _, counts in run_group(cp_size, one_layer)]


@pytest.mark.parametrize("cp_size", [1, 3])
def test_a_layer_makes_one_kernel_call_per_step_and_no_index_tensor(cp_size):
    few = operators_on_meta(2, cp_size)
    assert few == operators_on_meta(200, cp_size)
    for counts in few:
        assert counts["_flash_attention_forward"] == counts["_flash_attention_backward"] == cp_size
        assert not counts.keys() & {"lift_fresh", "arange", "cumsum", "nonzero"}


@pytest.mark.parametrize("window", [None, 5])
def test_a_layout_makes_its_index_tensors_once_and_never_reads_the_device(window):
    def uploads_in_each_layer(group):
        layout = PackLayout([20, 9], [24, 12], group, "meta")  # reading a meta tensor raises
        q = torch.empty(layout.local_tokens, 2, 8, dtype=torch.bfloat16, device="meta")
        counts = []

        def count(function, kwargs, result):
            counts[-1] += "device" in kwargs and function.__name__.startswith("_to_copy")

        for _ in range(2):
            counts.append(0)
            with InsideAttention(count):
                attention(q, q, q, layout, window=window)
        return counts

    with mock.patch.dict(kernels.FUSED, meta=cuda_kernel.Flash2Kernel()):
        for _, (first, second) in run_group(3, uploads_in_each_layer):
            assert bool(first) == bool(window) and second == 0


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
        for window in None, 4:
            Pack([9], 1, dtype=torch.bfloat16, window=window).verify(ALONE)
    assert len(called) == 4


def test_float32_is_refused(device):
    with pytest.raises(InputError, match=r"bfloat16 or float16, not torch\.float32"):
        Pack([8], 1, device=device, dtype=torch.float32).run(ALONE)


def test_a_gpu_older_than_ampere_is_refused(monkeypatch):
    monkeypatch.setattr(cuda_kernel, "capability", lambda device: (7, 5))
    with pytest.raises(InputError, match=r"8\.0 or newer, and cuda:0 has 7\.5"):
        kernels.kernel_for(torch.device("cuda", 0), torch.bfloat16, AttentionLayer(8, 2, 128))
