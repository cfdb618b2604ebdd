"""Runs of the trainer on nodes of two ranks, and the updates that one process would make."""

import os
from dataclasses import dataclass, field
from unittest import mock

import torch

from tests.training.harness import Outcome, run_training, whole
from trainer.app.assembly import assemble
from trainer.app.flags import parse_args
from trainer.sharding import local

OPTIMIZER = "--use-distributed-optimizer"
FSDP = "--use-torch-fsdp2"
HYBRID = "--hybrid-sharding"
EXPERT_PARALLEL = "--expert-model-parallel-size 2"
# With the default epsilon, Adam would turn the rounding of a tiny gradient into a whole step.
UPDATES = "--train-iters 3 --lr 0.01 --adam-eps 1e-3 --clip-grad 0.5 --weight-decay 0.1"


def nodes_of_two():
    return mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2")


def train_on_nodes(*command_lines):
    """On a rank: one run after another. Returns each one's error, if any."""
    with nodes_of_two():
        return [run_training(argv) for argv in command_lines]


@dataclass
class Updates:
    first: Outcome = None
    weights: dict = field(default_factory=dict)  # after the last update
    sync: str = ""
    held: float = 0  # the share of the trained weights that this rank stores
    dtypes: set = field(default_factory=set)  # (is trained, type)
    reductions_across_nodes: int = 0  # in the first step


def run_updates(argv):
    """On a rank: the first step's raw gradients, and the weights after all steps."""
    with nodes_of_two(), assemble(parse_args(argv), torch.device("cpu")) as run:
        engine, result = run.engine, Updates(sync=run.loader.spec.topology.sync)
        parameters = dict(engine.model.named_parameters())
        before = _sent_across_nodes(engine.mesh)
        for step in run.loader:
            logged = engine.forward_backward(step)
            if step.iteration == 0:
                result.reductions_across_nodes = _sent_across_nodes(engine.mesh) - before
                result.first = Outcome(
                    logged,
                    engine.gradients.norm(),
                    {name: whole(p) for name, p in parameters.items()},
                    {name: whole(p.grad) for name, p in parameters.items() if p.requires_grad},
                    [
                        (mb.layout.group.size, mb.samples.rows.tolist() if mb.samples else [])
                        for mb in step.microbatches
                    ],
                    {mb.recompute for mb in step.microbatches if mb.samples},
                )
            run.optimizer.step(step.iteration)
        trained = engine.gradients.parameters
        result.weights = {name: whole(p) for name, p in parameters.items()}
        result.held = sum(local(p).numel() for p in trained) / sum(p.numel() for p in trained)
        result.dtypes = {(p.requires_grad, p.dtype) for p in parameters.values()}
        return result


def _sent_across_nodes(mesh):
    if mesh.shards is None or mesh.shards.ndim == 1:
        return 0
    return mesh.shards.get_group("replicas")._get_sequence_number_for_group()


def update_alone(weights, step):
    """`UPDATES` in plain torch. `step` returns the logged values and the gradients by name."""
    matrices = [weight for weight in weights.values() if weight.ndim > 1]
    vectors = [weight for weight in weights.values() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-3)
    steps = []
    for _ in range(3):
        steps.append(step())
        gradients = steps[-1][1]
        norm = sum(gradient.square().sum() for gradient in gradients.values()).sqrt()
        for name, weight in weights.items():
            weight.grad = gradients[name] * min(0.5 / norm, 1)
        adam.step()
    return steps[0]


def real_counts(results):
    """The different numbers of microbatches with samples that ranks ran."""
    return {sum(bool(rows) for _, rows in each.first.microbatches) for each in results}
