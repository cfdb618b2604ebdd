"""The trainer, with a record of the samples and tokens that each step's model was given."""

import json
import os
import signal
from unittest import mock

import torch.distributed as dist

from tests.training.harness import run_training
from trainer.app import loop


def run_recorded(folder, argv, killed_at=None):
    """On a rank. The last rank is killed after the update of iteration `killed_at`."""
    train_step = loop._train_step

    def recorded(run, step, *more):
        packs = [mb.samples for mb in step.microbatches if mb.owned_samples]
        columns = [[column.tolist() for column in vars(pack).values()] for pack in packs]
        record = {
            "iteration": step.iteration,
            "samples": [sample for pack in columns for sample in zip(*pack, strict=True)],
            "token_sum": sum(int(mb.tokens[~mb.padding_mask].sum()) for mb in step.microbatches),
        }
        with (folder / f"{dist.get_rank()}.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        result = train_step(run, step, *more)
        if step.iteration == killed_at and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    folder.mkdir(exist_ok=True)
    with mock.patch.object(loop, "_train_step", recorded):
        return run_training(argv)
