"""The output layer and its loss, forward and backward, by the share of tokens that are targets.

python benchmarks/head.py                                               # one CPU core
python benchmarks/head.py --device cuda --tokens 16384 --hidden-size 4096 --dtype bfloat16

Each row is set beside the same head made to compute logits for all tokens, and beside plain
PyTorch, which holds them all at once. The variants take turns, and each one's best time counts.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trainer.losses.head import ChunkedHead, Distribution, Reader
from trainer.losses.output_layer import LinearLayer

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of hidden, weight, labels and rows


def chunked(*names: str, all_rows: bool = False) -> Loss:
    def loss(hidden: Tensor, weight: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        own = Distribution(hidden, ChunkedHead(LinearLayer(weight)))
        read = Reader(targets_only=True).read(own, labels, None if all_rows else rows, names)
        return read["loss"] if "loss" in names else -read["log_probs"].sum()

    return loss


def whole_logits(hidden: Tensor, weight: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
    return cross_entropy(linear(hidden, weight).float(), labels, reduction="sum")


VARIANTS = {
    "loss": chunked("loss"),
    "with entropy and accuracy": chunked("loss", "entropy", "correct"),
    "log_probs": chunked("log_probs"),
    "loss from all rows": chunked("loss", all_rows=True),
    "whole logits": whole_logits,
}


def measure(variants: dict[str, Loss], args: argparse.Namespace, share: float) -> dict[str, float]:
    """Each variant's seconds. All must give the same loss."""
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    torch.manual_seed(0)
    hidden = torch.randn(args.tokens, args.hidden_size).to(device, dtype).requires_grad_()
    weight = (0.02 * torch.randn(args.vocabulary, args.hidden_size)).to(device, dtype)
    weight.requires_grad_()
    rows = torch.randperm(args.tokens)[: round(share * args.tokens)].sort().values.to(device)
    labels = torch.full((args.tokens,), -100, device=device)
    labels[rows] = torch.randint(args.vocabulary, rows.shape, device=device)

    seconds, losses = dict.fromkeys(variants, float("inf")), []
    for _ in range(args.repeats):
        for name, loss_of in variants.items():
            hidden.grad = weight.grad = None
            start = time.perf_counter()
            loss = loss_of(hidden, weight, labels, rows) / len(rows)
            loss.backward()
            losses.append(loss.item())  # which also waits for a GPU
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    torch.testing.assert_close(losses, losses[:1] * len(losses), rtol=1e-3, atol=0)
    return seconds


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--hidden-size", type=int, default=896, help="by default Qwen2.5-0.5B's")
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 1.0])
    parser.add_argument("--repeats", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)
    print(f"| targets | {' | '.join(VARIANTS)} | loss ÷ loss from all rows |")
    print("| --- " * (len(VARIANTS) + 2) + "|")
    for share in args.shares:
        seconds = measure(VARIANTS, args, share)
        cells = " | ".join(f"{each:.3g} s" for each in seconds.values())
        ratio = seconds["loss"] / seconds["loss from all rows"]
        print(f"| {share:.0%} | {cells} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
