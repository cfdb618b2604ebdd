"""DPO in one pass: a chosen answer and its rejected one always share a microbatch.

dyncp prepare pairs.jsonl --tokenizer NAME -o pairs.arrow
torchrun --nproc-per-node 2 examples/dpo.py --model NAME --data-path pairs.arrow --epochs 1
"""

import argparse
import copy
import os
from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from dyncp import Loader, PackedMicrobatch, add_loader_arguments
from dyncp.huggingface import PackedCausalLM, save_with_tokenizer


def answer_log_probs(model: nn.Module, mb: PackedMicrobatch) -> Tensor:
    """`[pairs, 2]`, chosen and rejected. Only the first rank of a group gets any rows."""
    with torch.autocast("cuda", torch.bfloat16, enabled=mb.tokens.is_cuda):
        return mb.sum_per_sample(model(mb, returns="log_probs").log_probs).view(-1, 2)


def backward(
    policy: DistributedDataParallel,
    reference: nn.Module,
    step: Iterable[PackedMicrobatch],
    pairs: int,
    beta: float,
) -> Tensor:
    """Adds the mean loss's gradient. Returns that loss, and the share of pairs ranked rightly."""
    sums = []
    for mb in step:
        with torch.no_grad():
            before = answer_log_probs(reference, mb)
        with nullcontext() if mb.is_last else policy.no_sync():
            chosen, rejected = (answer_log_probs(policy, mb) - before).unbind(1)
            loss = -logsigmoid(beta * (chosen - rejected)).sum()
            (loss * dist.get_world_size() / pairs).backward()  # DDP averages over ranks
        sums.append(torch.stack([loss.detach(), (chosen > rejected).sum()]))
    totals = torch.stack(sums).sum(0)
    dist.all_reduce(totals)
    return totals / pairs


def train(args: argparse.Namespace, device: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    vocabulary = model.config.get_text_config().vocab_size
    with Loader.from_args(args, pairs=True, model=model, vocab_size=vocabulary) as loader:
        longest = loader.info.longest_sample
        reference = PackedCausalLM(copy.deepcopy(model), longest_sample=longest)
        # It stays in eval mode, since dropout would add noise to the ratio.
        packed = PackedCausalLM(model, longest_sample=longest, runtime=loader.runtime)
        policy = DistributedDataParallel(packed)
        optimizer = torch.optim.AdamW(policy.parameters(), lr=args.lr)
        for step in loader:
            loss, accuracy = backward(policy, reference, step, step.summary.samples // 2, args.beta)
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"iteration {step.iteration} loss {loss:.6f} accuracy {accuracy:.2f}")
    if args.export and dist.get_rank() == 0:
        save_with_tokenizer(model, args.export, loader)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_loader_arguments(parser)
    parser.add_argument("--model", required=True, metavar="NAME_OR_PATH")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--beta", type=float, default=0.1)
    parser.add_argument("--export", metavar="DIR")
    return parser.parse_args(argv)


if __name__ == "__main__":
    arguments, has_gpu = parse_args(), torch.cuda.is_available()
    if has_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpu else "gloo")
    train(arguments, "cuda" if has_gpu else "cpu")
    dist.destroy_process_group()
