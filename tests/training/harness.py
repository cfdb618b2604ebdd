"""Small datasets, and runs of the real trainer on the shared ranks or under torchrun."""

import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.distributed.tensor import DTensor

from scheduler_service.costs import save_cost_file
from scheduler_service.planning import CostModel
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.app.loop import train

SMALL = ["--hidden-size", 32, "--ffn-hidden-size", 24, "--vocab-size", 64, "--fp64"]
# Rings are dear, so each sample gets the smallest group that holds it, and sizes mix.
DEAR_RINGS = CostModel(1e-3, 1e-6, 1e-3, 1.0, 1e-3, 1e-3)


def make_documents(lengths, *, supervised=0.8, seed=0):
    random = np.random.default_rng(seed)
    return [
        (random.integers(0, 64, n).tolist(), (random.random(n) < supervised).tolist())
        for n in lengths
    ]


def mixed_lengths(ranks, cap):
    """One sample needs every rank, one needs two, and the rest are too many to ride along."""
    short = [1, 2, 3] + [cap - 1 - n % 7 for n in range(ranks + 2)]
    return [ranks * cap - 3, min(ranks, 2) * cap - 5, *short]


def write_dataset(path, documents):
    tokens, masks = zip(*documents, strict=True)
    table = pa.table({"input_ids": list(tokens), "loss_mask": list(masks)})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
    return path


def job_flags(folder, documents, *, cap, batch=None, serve=None):
    save_cost_file(folder / "cost.json", DEAR_RINGS)
    source = ["--scheduler-addr", serve] if serve else ["--data-path", folder / "data.arrow"]
    if not (folder / "data.arrow").exists():
        write_dataset(folder / "data.arrow", documents)
    return [
        *source,
        *("--cost-file", folder / "cost.json"),
        *("--global-batch-size", batch or len(documents)),
        *("--max-seqlen-per-dp-cp-rank", cap),
    ]


def words(*flags):
    """Flatten lists, and split strings at spaces."""
    flat = [item for flag in flags for item in (flag if isinstance(flag, list) else [flag])]
    return [
        word for item in flat for word in (item.split() if isinstance(item, str) else [str(item)])
    ]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


@dataclass
class Outcome:
    logged: dict
    norm: float
    weights: dict
    gradients: dict
    microbatches: list  # (cp_size, rows), with no rows on a zero-weight one
    recomputes: set  # of the microbatches that have rows


def run_first_step(argv):
    """On a rank: one forward and backward, as the trainer would do it."""
    with assemble(parse_args([*argv, "--train-iters", "1"]), torch.device("cpu")) as run:
        (step,) = run.loader
        logged = run.engine.forward_backward(step)
        parameters = dict(run.engine.model.named_parameters())
        return Outcome(
            logged,
            run.engine.gradients.norm(),
            {name: whole(p) for name, p in parameters.items()},
            {name: whole(p.grad) for name, p in parameters.items() if p.grad is not None},
            [
                (mb.layout.group.size, mb.samples.rows.tolist() if mb.samples else [])
                for mb in step.microbatches
            ],
            {mb.recompute for mb in step.microbatches if mb.samples},
        )


def all_weights(outcomes):
    return {name: value for outcome in outcomes for name, value in outcome.weights.items()}


def cp_sizes_used(outcomes):
    return {size for outcome in outcomes for size, rows in outcome.microbatches if rows}


def assert_matches(outcomes, logged, gradients, tolerance=1e-9):
    """Every rank's values and gradients, the latter relative to each tensor's largest entry."""
    assert {name for outcome in outcomes for name in outcome.gradients} == set(gradients)
    norm = sum(gradient.square().sum() for gradient in gradients.values()).sqrt().item()
    for outcome in outcomes:
        assert outcome.logged == pytest.approx(logged, rel=tolerance, abs=1e-14)
        assert outcome.norm == pytest.approx(norm, rel=tolerance, abs=1e-14)
        for name, ours in outcome.gradients.items():
            error = (ours - gradients[name]).abs().max()
            assert error <= tolerance * gradients[name].abs().max() + 1e-17, name


def run_training(argv):
    """On a rank: the whole loop. Returns the error's type and text, if it ends in one."""
    from scheduler_service.errors import DyncpError

    try:
        train(parse_args(argv), torch.device("cpu"))
    except DyncpError as error:
        return f"{type(error).__name__}: {error}"
    return None


def run_with_own_flags(argv):
    return run_training(argv[torch.distributed.get_rank()])


def read_metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def torchrun_command(ranks, *flags, launcher=(), program=("-m", "trainer")):
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    options = words(rendezvous, "--nproc-per-node", ranks, *launcher)
    return [sys.executable, "-m", "torch.distributed.run", *options, *program, *words(*flags)]


class Torchrun(subprocess.Popen):
    """Ends the ranks too, however the test ends."""

    def __init__(self, *args, **kwargs):
        command = torchrun_command(*args, **kwargs)
        super().__init__(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def __exit__(self, *exc):
        self.terminate()
        super().__exit__(*exc)


def torchrun(*args, timeout=170, **kwargs):
    """The exit status and all output."""
    with Torchrun(*args, **kwargs) as process:
        output, _ = process.communicate(timeout=timeout)
    return process.returncode, output
