"""Dynamic context parallelism in your own model and loop, under plain DDP.

torchrun --nproc-per-node 4 examples/own_loop.py --data-path DATASET --train-iters 20
"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from dyncp import Loader, PackLayout, add_loader_arguments, attention

VOCABULARY, WIDTH, HEADS = 256, 64, 4


class Model(nn.Module):
    """Any model will do if it takes positions from the loader and calls `attention`."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, layout: PackLayout) -> Tensor:
        speeds = torch.logspace(0, -4, WIDTH, device=tokens.device)
        hidden = self.embedding(tokens) + (positions[:, None] * speeds).sin()
        q, k, v = self.qkv(hidden).view(len(tokens), 3, HEADS, -1).unbind(1)
        return self.mlp(hidden + attention(q, k, v, layout).flatten(1))


def train(args: argparse.Namespace, model: DistributedDataParallel) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with Loader.from_args(args, vocab_size=VOCABULARY) as loader:
        for step in loader:
            total = torch.zeros((), device=loader.device)
            for mb in step:
                with nullcontext() if mb.is_last else model.no_sync():
                    with torch.autocast("cuda", torch.bfloat16, enabled=mb.tokens.is_cuda):
                        logits = model(mb.tokens, mb.positions, mb.layout)
                        loss = cross_entropy(logits, mb.labels, reduction="sum")
                    (loss * mb.loss_scale).backward()
                total += loss.detach() / step.targets
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total)
            if dist.get_rank() == 0 and step.supervised_tokens:  # or else it has no loss
                print(f"iteration {step.iteration} loss {total:.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_loader_arguments(parser)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(args.seed)
    train(args, DistributedDataParallel(Model().to(device)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
