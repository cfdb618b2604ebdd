import argparse
import contextlib
import io
import re

import torch

from benchmarks.attention import Bench


def report():
    sizes = {"ranks": 2, "tokens": 256, "heads": 1, "kv_heads": 1, "head_dim": 8, "repeats": 1}
    args = argparse.Namespace(
        **sizes, median_lengths=[64], window=16, dtype="float32", backend="torch"
    )
    bench = Bench(args, torch.device("cpu"))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        bench.ring()
        bench.pack()
        bench.merging()
        bench.window()
        args.tokens = 3072  # where the kernel's scratch space has reached its full size
        bench.memory()
    bench.groups.close()
    return output.getvalue()


def test_every_part_reports_and_memory_per_token_does_not_grow(ranks):
    output, silent = ranks.run(2, report)
    assert "% of ideal" in output and " times (" in output and not silent
    assert "a window of 16" in output
    assert re.search(r"64 tokens on each of 8 ranks: the ring adds \d+\.\d% to", output)
    for cp_size in 1, 2:
        per_token = [int(n) for n in re.findall(rf"cp {cp_size}, .* (\d+) bytes per token", output)]
        assert len(per_token) == 3
        assert per_token[0] >= per_token[1] >= per_token[2] > 0
