"""Wall-clock seconds of our `DPOTrainer` and `GRPOTrainer` beside TRL's, on lognormal lengths.

torchrun --nproc-per-node 2 benchmarks/trl_trainers.py

Every setting trains one epoch of the same rows, in global batches of the same size. GRPO gets
fixed completions, since generating them is TRL's work on both sides. The clock covers all of
`train()`, so our start-up counts. Each setting has one short run first, to warm up.
"""

import argparse
import copy
import os
import statistics
from functools import partial

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers
import trl
from beside_trl import (
    OURS,
    in_turns,
    one_epoch,
    parser_of,
    passes_of,
    small_llama,
    timed_training,
)
from tokenizers import Tokenizer, models, pre_tokenizers

import dyncp


def settings_of(args: argparse.Namespace, method: str) -> dict[str, dict]:
    samples = args.pairs if method == "DPO" else args.prompts * args.generations
    share = samples // int(os.environ["WORLD_SIZE"])
    rows = partial(passes_of, share=share)

    settings = {f"TRL, {count} a pass": rows(count) for count in sorted({1, 2, share})}
    if method == "DPO":
        grouped = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
        settings["TRL, group_by_length"] = rows(1) | grouped
    wanted = {name: each for name, each in settings.items() if any(w in name for w in args.only)}
    return wanted | {OURS: rows(share)}


def make_data(args: argparse.Namespace, method: str) -> datasets.Dataset:
    draw = np.random.default_rng(args.seed)

    def text(median: int) -> str:
        length = int(np.clip(draw.lognormal(np.log(median), args.sigma), 2, args.longest))
        return " ".join(map(str, draw.integers(2, args.vocab_size, length))) + " "

    def row() -> dict:
        prompt = text(args.prompt_median)
        if method == "GRPO":
            answers = [text(args.answer_median) for _ in range(args.generations)]
            return {"prompt": prompt, "answers": answers}
        chosen, rejected = text(args.answer_median), text(args.answer_median)
        length = len(prompt.split()) + max(len(chosen.split()), len(rejected.split()))
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "length": length}

    rows = args.steps * (args.pairs if method == "DPO" else args.prompts)
    return datasets.Dataset.from_list([row() for _ in range(rows)])


def replaying(data: datasets.Dataset):
    """A `rollout_func` that gives each prompt its stored answers."""
    answers = dict(zip(data["prompt"], data["answers"], strict=True))

    def rollout(prompts: list[str], trainer: trl.GRPOTrainer) -> dict:
        numbered = enumerate(prompts, trainer.args.process_index * len(prompts))
        texts = [answers[prompt][n % trainer.num_generations] for n, prompt in numbered]
        ids = [trainer.processing_class(each).input_ids for each in (prompts, texts)]
        return {"prompt_ids": ids[0], "completion_ids": ids[1], "logprobs": None}

    return rollout


def mean_token(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [statistics.mean(ids) for ids in completion_ids]


def run(
    args: argparse.Namespace, method: str, name: str, data: datasets.Dataset, settings: dict
) -> tuple[float, float]:
    """The seconds of one epoch, and the norm of its last gradient."""
    model = small_llama(args, 2 * args.longest + 1)
    names = ["<pad>", "</s>", *map(str, range(2, args.vocab_size))]
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
    )
    given = {"max_tokens_per_rank": args.max_tokens_per_rank} if name == OURS else {}
    if method == "DPO":
        settings = settings | {"max_length": None}
        given["ref_model"] = copy.deepcopy(model)
    else:
        settings = settings | {"num_generations": args.generations}
        given |= {"reward_funcs": mean_token, "rollout_func": replaying(data)}
    padding = 128 if torch.cuda.is_available() else None
    fixed = {"pad_to_multiple_of": padding, "ddp_find_unused_parameters": False}
    with one_epoch(getattr(trl, f"{method}Config"), **fixed, **settings) as training:
        kind = getattr(dyncp.huggingface if name == OURS else trl, f"{method}Trainer")
        trainer = kind(
            model, args=training, train_dataset=data, processing_class=tokenizer, **given
        )
        seconds, _ = timed_training(trainer)
        return seconds, trainer.state.log_history[-2]["grad_norm"]


def compare(args: argparse.Namespace, method: str) -> None:
    data, settings = make_data(args, method), settings_of(args, method)
    small = {"steps": 1, "prompt_median": 8, "answer_median": 4}
    short = make_data(argparse.Namespace(**vars(args) | small), method)
    runs = in_turns(partial(run, args, method), settings, short, data, args.repeats)
    if dist.get_rank() == 0:
        prompts = [len(prompt.split()) for prompt in data["prompt"]]
        print(f"{method}: {len(prompts)} prompts of {min(prompts)} to {max(prompts)} tokens")
        ours = statistics.median(each[OURS][0] for each in runs)
        for name in settings:
            seconds = [each[name][0] for each in runs]
            median, norm = statistics.median(seconds), runs[0][name][1]
            print(
                f"{name:22} {median:6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})  "
                f"last gradient {norm:.5f}  dyncp is {median / ours:.2f}×",
                flush=True,
            )


def main() -> None:
    defaults = {
        "steps": 3,
        "pairs": 8,
        "prompts": 2,
        "generations": 8,
        "prompt-median": 400,
        "answer-median": 100,
        "sigma": 0.8,
        "longest": 2048,
        "max-tokens-per-rank": 4096,
        "hidden-size": 128,
        "layers": 4,
        "vocab-size": 4096,
        "repeats": 3,
        "seed": 0,
    }
    parser = parser_of(__doc__, defaults)
    parser.add_argument("--methods", nargs="+", choices=["DPO", "GRPO"], default=["DPO", "GRPO"])
    args = parser.parse_args()
    datasets.disable_progress_bars()
    for method in args.methods:
        compare(args, method)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
