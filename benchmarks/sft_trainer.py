"""Wall-clock tokens per second of our `SFTTrainer` beside TRL's, on long-tailed lengths.

torchrun --nproc-per-node 2 benchmarks/sft_trainer.py

Every setting trains one epoch of the same rows, in global batches of the same size. The clock
covers all of `train()`, so our start-up counts. Each setting has one short run first, to warm up.
"""

import argparse
import os
import statistics
import tempfile
import time

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from tokenizers import Tokenizer, models

from dyncp.huggingface import SFTTrainer

PADDED, OURS = "TRL, padded", "dyncp"


def settings_of(args: argparse.Namespace, mean_length: float) -> dict[str, dict]:
    share = args.global_batch_size // int(os.environ["WORLD_SIZE"])

    def rows(count: int, share: int = share) -> dict:
        return {"per_device_train_batch_size": count, "gradient_accumulation_steps": share // count}

    packs = max(round(share * mean_length / args.longest), 1)  # about as many tokens a step
    return {
        PADDED: rows(args.padded_rows),
        "TRL, one row a pass": rows(1),
        "TRL, group_by_length": rows(1) | {"train_sampling_strategy": "group_by_length"},
        "TRL, batch_rebalance": rows(1) | {"train_sampling_strategy": "batch_rebalance"},
        "TRL, padding_free": rows(2) | {"padding_free": True},
        "TRL, packing": rows(1, packs) | {"packing": True},
        OURS: rows(args.padded_rows),
    }


def make_data(args: argparse.Namespace) -> datasets.Dataset:
    draw = np.random.default_rng(args.seed)
    lengths = draw.lognormal(np.log(args.median), args.sigma, args.steps * args.global_batch_size)
    lengths = lengths.clip(8, args.longest).astype(int)
    return datasets.Dataset.from_dict(
        {"input_ids": [draw.integers(2, args.vocab_size, length) for length in lengths]}
    )


def run(args: argparse.Namespace, name: str, data: datasets.Dataset, settings: dict) -> tuple:
    """The seconds of one epoch, and its mean loss."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=args.vocab_size,
        hidden_size=args.hidden_size,
        intermediate_size=3 * args.hidden_size,
        num_hidden_layers=args.layers,
        num_attention_heads=args.hidden_size // 64,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
        max_position_embeddings=args.longest,
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=args.attention
    )
    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        training = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            max_length=args.longest,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            activation_checkpointing=False,
            ddp_find_unused_parameters=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        own = {"max_tokens_per_rank": args.max_tokens_per_rank} if name == OURS else {}
        kind = SFTTrainer if name == OURS else trl.SFTTrainer
        trainer = kind(model, training, train_dataset=data, processing_class=tokenizer, **own)
        trainer.remove_callback(transformers.PrinterCallback)
        dist.barrier()
        start = time.perf_counter()
        loss = trainer.train().training_loss
        dist.barrier()
        return time.perf_counter() - start, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {
        "steps": 4,
        "global-batch-size": 32,
        "padded-rows": 4,
        "median": 200,
        "sigma": 1.2,
        "longest": 4096,
        "max-tokens-per-rank": 2048,
        "hidden-size": 128,
        "layers": 4,
        "vocab-size": 4096,
        "attention": "sdpa",
        "repeats": 1,
        "seed": 0,
    }
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--only", nargs="+", default=[""], help="settings with one of these words")
    args = parser.parse_args()
    datasets.disable_progress_bars()

    data = make_data(args)
    lengths = [len(tokens) for tokens in data["input_ids"]]
    settings = {
        name: each
        for name, each in settings_of(args, statistics.mean(lengths)).items()
        if any(word in name for word in args.only)
    }
    short = data.take(args.global_batch_size).map(lambda row: {"input_ids": row["input_ids"][:8]})
    for name, each in settings.items():
        run(args, name, short, each)
    runs = [
        {name: run(args, name, data, each) for name, each in settings.items()}
        for _ in range(args.repeats)
    ]
    if dist.get_rank() == 0:
        print(f"{len(lengths)} rows, {sum(lengths)} tokens, the longest {max(lengths)}")
        rates = {n: sum(lengths) / statistics.median(r[n][0] for r in runs) for n in settings}
        for name, rate in rates.items():
            ratio = f"dyncp is {rates[OURS] / rate:.2f}×" if OURS in rates else ""
            print(f"{name:22} {rate:8.0f} tokens/s  loss {runs[0][name][1]:.5f}  {ratio}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
