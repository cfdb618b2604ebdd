"""A Hugging Face model in your own loop, with a distributed optimizer and, if you wish, LoRA.

torchrun --nproc-per-node 4 examples/sharded_loop.py --model NAME --data-path DATASET --epochs 1
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from dyncp import Loader, Lora, Settings, add_loader_arguments, whole_weights
from dyncp.huggingface import PackedCausalLM


def train(args: argparse.Namespace, device: str) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.lora_rank:  # before sharding, or FSDP would not reduce the adapters' gradients
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(args.seed)  # every rank must draw the same adapters
        lora = LoraConfig(r=args.lora_rank, target_modules="all-linear")
        model = get_peft_model(model, lora).get_base_model()
    policy = MixedPrecisionPolicy()
    if device == "cuda":
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mp_policy=policy)

    settings = Settings(sharding="optimizer", lora=Lora(args.lora_rank) if args.lora_rank else None)
    vocab_size = model.config.vocab_size
    with Loader.from_args(args, model=model, settings=settings, vocab_size=vocab_size) as loader:
        longest = loader.info.longest_sample
        packed = PackedCausalLM(model, longest_sample=longest, runtime=loader.runtime).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.SGD(trained, lr=args.lr)
        for step in loader:
            total = torch.zeros((), device=loader.device)
            with whole_weights(model):  # one gather here, and one reduction at the block's end
                for mb in step:
                    output = packed(mb)
                    loss = output.loss + output.router_loss * step.targets / step.tokens
                    (loss * mb.loss_scale).backward()
                    total += output.loss.detach() / step.targets
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(total)
            if dist.get_rank() == 0 and step.supervised_tokens:  # or else it has no loss
                print(f"iteration {step.iteration} loss {total:.6f}", flush=True)
    return model


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_loader_arguments(parser)
    parser.add_argument("--model", required=True, metavar="NAME_OR_PATH")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--lora-rank", type=int)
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
