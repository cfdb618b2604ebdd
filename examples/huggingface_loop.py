"""A Hugging Face model in your own loop, under plain DDP.

torchrun --nproc-per-node 2 examples/huggingface_loop.py --model NAME --data-path DATASET --epochs 1
"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from dyncp import Loader, add_loader_arguments
from dyncp.huggingface import PackedCausalLM, save_with_tokenizer


def train(args: argparse.Namespace, device: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    vocab_size = model.config.get_text_config().vocab_size
    with Loader.from_args(args, model=model, vocab_size=vocab_size) as loader:
        longest = loader.info.longest_sample
        packed = PackedCausalLM(model, longest_sample=longest, runtime=loader.runtime)
        ddp = DistributedDataParallel(packed).train()
        optimizer = torch.optim.SGD(ddp.parameters(), lr=args.lr)
        for step in loader:
            total = torch.zeros((), device=loader.device)
            for mb in step:
                with nullcontext() if mb.is_last else ddp.no_sync():
                    with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
                        output = ddp(mb)
                    # The loss is a mean over targets, and the routers' is one over all tokens.
                    loss = output.loss + output.router_loss * step.targets / step.tokens
                    (loss * mb.loss_scale).backward()
                total += output.loss.detach() / step.targets
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total)
            if dist.get_rank() == 0 and step.supervised_tokens:  # or else it has no loss
                print(f"iteration {step.iteration} loss {total:.6f}", flush=True)
    if args.export and dist.get_rank() == 0:
        save_with_tokenizer(model, args.export, loader)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_loader_arguments(parser)
    parser.add_argument("--model", required=True, metavar="NAME_OR_PATH")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--export", metavar="DIR")
    return parser.parse_args(argv)


def main() -> None:
    args = parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
