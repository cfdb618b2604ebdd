"""Wall-clock tokens per second of our `SFTTrainer` beside TRL's, on long-tailed lengths.

torchrun --nproc-per-node 2 benchmarks/sft_trainer.py

Every setting trains one epoch of the same rows, in global batches of the same size. The clock
covers all of `train()`, so our start-up counts. Each setting has one short run first, to warm up.
"""

import argparse
import os
import statistics
from functools import partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import numpy as np
import torch.distributed as dist
import transformers
import trl
from beside_trl import (
    OURS,
    in_turns,
    one_epoch,
    parser_of,
    passes_of,
    print_rates,
    small_llama,
    timed_training,
)
from tokenizers import Tokenizer, models

from dyncp.huggingface import SFTTrainer


def settings_of(args: argparse.Namespace, mean_length: float) -> dict[str, dict]:
    share = args.global_batch_size // int(os.environ["WORLD_SIZE"])
    rows = partial(passes_of, share=share)

    packs = max(round(share * mean_length / args.longest), 1)  # about as many tokens a step
    return {
        "TRL, padded": rows(args.padded_rows),
        "TRL, one row a pass": rows(1),
        "TRL, group_by_length": rows(1) | {"train_sampling_strategy": "group_by_length"},
        "TRL, batch_rebalance": rows(1) | {"train_sampling_strategy": "batch_rebalance"},
        "TRL, padding_free": rows(2) | {"padding_free": True},
        "TRL, packing": rows(1, share=packs) | {"packing": True},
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
    model = small_llama(args, args.longest, attn_implementation=args.attention)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    fixed = {"max_length": args.longest, "ddp_find_unused_parameters": False}
    with one_epoch(trl.SFTConfig, **fixed, **settings) as training:
        own = {"max_tokens_per_rank": args.max_tokens_per_rank} if name == OURS else {}
        kind = SFTTrainer if name == OURS else trl.SFTTrainer
        trainer = kind(model, training, train_dataset=data, processing_class=tokenizer, **own)
        return timed_training(trainer)


def main() -> None:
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
    args = parser_of(__doc__, defaults).parse_args()
    datasets.disable_progress_bars()

    data = make_data(args)
    lengths = [len(tokens) for tokens in data["input_ids"]]
    settings = {
        name: each
        for name, each in settings_of(args, statistics.mean(lengths)).items()
        if any(word in name for word in args.only)
    }
    short = data.take(args.global_batch_size).map(lambda row: {"input_ids": row["input_ids"][:8]})
    runs = in_turns(partial(run, args), settings, short, data, args.repeats)
    if dist.get_rank() == 0:
        print(f"{len(lengths)} rows, {sum(lengths)} tokens, the longest {max(lengths)}")
        print_rates(sum(lengths), runs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
