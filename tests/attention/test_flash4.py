"""The real FlashAttention 4 on fake tensors. It compiles for an absent GPU, and runs nothing.

That checks our calls and their shapes. test_cuda_kernel.py checks the values.
"""

import itertools
import traceback
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.triton_process import ARCHITECTURES, triton_process
from trainer.attention import AttentionLayer, Sharding, blocks
from trainer.attention.kernel_check import every_kind_of_block
from trainer.attention.kernels.flash4 import Flash4Kernel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GPU = torch.device("cuda", 0)
GROUPED = AttentionLayer(32, 8, 128)
LATENT = AttentionLayer(16, 16, 192, 128)
CAPPED_WINDOW = AttentionLayer(8, 4, 256, window=4096, softcap=50.0)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def on_gpu(architecture):
    """Gives `run(function, *args)`. The function also gets the kernel, and runs on fake tensors."""
    number = ARCHITECTURES[architecture]
    with triton_process(
        "flash_attn",
        FLASH_ATTENTION_ARCH=f"sm_{number}",
        CUTE_DSL_ARCH=f"sm_{number}a",
        FLASH_ATTENTION_NUM_SMS="132",
    ) as run:
        yield lambda *call: run(with_kernel, number // 10, *call)


def with_kernel(capability, function, *args):
    kernel = Flash4Kernel(capability)
    try:
        with FakeTensorMode(), mock.patch.object(blocks, "upload", fake_upload):
            return function(kernel, *args)
    except Exception:  # the compiler's errors cannot be sent to another process
        raise RuntimeError(traceback.format_exc()) from None


def fake_upload(values, device):
    return torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=device)


def call(kernel, block, layer):
    q, k, v = (
        torch.empty(rows.count, heads, width, dtype=torch.bfloat16, device=GPU)
        for rows, heads, width in (
            (block.queries, layer.heads, layer.head_dim),
            (block.keys, layer.kv_heads, layer.head_dim),
            (block.keys, layer.kv_heads, layer.value_dim),
        )
    )
    out, lse = kernel.forward(q, k, v, block, layer)
    assert (out.shape, out.dtype) == ((len(q), layer.heads, layer.value_dim), q.dtype)
    assert (lse.shape, lse.dtype) == (q.shape[:2], torch.float32)
    gradients = kernel.backward(out, q, k, v, out, lse, block, layer)
    assert [(t.shape, t.dtype) for t in gradients] == [(t.shape, t.dtype) for t in (q, k, v)]


def compile_block(kernel, layer, diagonal, many_documents):
    """The names of the kernels that were compiled."""
    import cutlass.cute as cute

    (block, masked), *_ = (
        (block, masked)
        for block, masked in every_kind_of_block(kernel, GPU, layer)
        if (block.diagonal, len(block.keys.lengths) > 256) == (diagonal, many_documents)
        and bool(masked.window) == bool(layer.window)
    )
    with mock.patch.object(cute, "compile", wraps=cute.compile) as compiler:
        call(kernel, block, masked)
    return " ".join(type(each.args[0]).__name__ for each in compiler.call_args_list)


# Each mask, each count of documents and each family of head sizes appears at least once.
CAUSAL = {"Hopper": GROUPED, "Blackwell": CAPPED_WINDOW}


@pytest.mark.parametrize("diagonal", [True, False], ids=["causal", "unmasked, many documents"])
def test_it_compiles_each_kind_of_block(architecture, on_gpu, diagonal):
    layer = CAUSAL[architecture] if diagonal else LATENT
    compiled = on_gpu(compile_block, layer, diagonal, not diagonal)
    assert "FlashAttentionForwardSm" in compiled and "FlashAttentionBackwardSm" in compiled


PACKS = [[1], [8], [8] * 40, [8] * 257, [128, 8], [2048] * 16, [131072], [65536] + [64] * 900]


def compilations(kernel, layer):
    """How many at start-up, and how many for packs of all shapes. The compiler is skipped."""
    import cutlass.cute as cute

    with mock.patch.object(cute, "compile") as compiler:
        start_up = list(every_kind_of_block(kernel, GPU, layer))
        for block, masked in start_up:
            call(kernel, block, masked)
        at_start_up = compiler.call_count
        for lengths, (cp_size, cp_rank) in itertools.product(PACKS, [(1, 0), (4, 1)]):
            if cp_size == 1 or min(lengths) > 1:
                by_member = blocks.ring_blocks(Sharding(lengths, cp_size), cp_rank, GPU)
                for block in set(itertools.chain(*by_member)):
                    for masked in {m for b, m in start_up if b.diagonal == block.diagonal}:
                        call(kernel, block, masked)
        return at_start_up, compiler.call_count - at_start_up


# This comes last, since it leaves the package's caches full of kernels that were never compiled.
@pytest.mark.parametrize("layer", [GROUPED, LATENT, CAPPED_WINDOW, AttentionLayer(14, 2, 64)])
def test_no_pack_needs_a_binary_that_start_up_has_not_compiled(on_gpu, layer):
    at_start_up, later = on_gpu(compilations, layer)
    assert at_start_up and not later
