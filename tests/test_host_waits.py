"""On a real GPU, which also shows the copies from the host that fake tensors let pass."""

import numpy as np
import pytest
import torch

from scheduler_service.data import Row
from scheduler_service.planning import Topology
from trainer.loader.packing import Packer
from trainer.transforms import ALONE


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_microbatch_on_a_gpu_never_makes_the_host_wait(family):
    pytest.importorskip("transformers")
    from tests.huggingface.models import make_model
    from tests.test_transforms import adapt

    if family == "qwen3_moe" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch's grouped product waits on this GPU")
    adapted = adapt(make_model(family).cuda(), recompute_policy="keep-attention")
    packer = Packer(Topology(1), torch.device("cuda", 0))
    rows = [Row(np.arange(length), None) for length in (29, 4)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            loss, routers = adapted.run(packer.pack(rows, ALONE), "loss")
        sum(routers.values(), loss).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
