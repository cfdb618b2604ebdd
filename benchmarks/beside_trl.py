"""What the benchmarks share that time our trainers beside TRL's."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import transformers

OURS = "dyncp"
# Takes a setting's name, the data and that setting, and returns the seconds and one other figure.
Run = Callable[[str, Any, dict], tuple[float, float]]


def parser_of(description: str, defaults: Mapping[str, Any]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--only", nargs="+", default=[""], help="settings with one of these words")
    return parser


def passes_of(rows: int, share: int) -> dict[str, int]:
    """The arguments with which a rank takes its `share` of a step in passes of `rows`."""
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": share // rows}


def small_llama(args: argparse.Namespace, context: int, **options: Any) -> torch.nn.Module:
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
        max_position_embeddings=context,
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options)


@contextmanager
def one_epoch(config_class: Any, **settings: Any) -> Iterator[Any]:
    """A trainer's arguments for one epoch that prints and saves nothing."""
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        yield config_class(
            folder,
            num_train_epochs=1,
            use_cpu=not on_gpu,
            bf16=on_gpu,
            activation_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )


def timed_training(trainer: transformers.Trainer) -> tuple[float, float]:
    """The seconds of all of `train()` on the slowest rank, and its mean loss."""
    trainer.remove_callback(transformers.PrinterCallback)
    dist.barrier()
    start = time.perf_counter()
    loss = trainer.train().training_loss
    dist.barrier()
    return time.perf_counter() - start, loss


def in_turns(
    run: Run, settings: Mapping[str, dict], warm_up: Any, data: Any, repeats: int
) -> list[dict[str, tuple[float, float]]]:
    """Each repeat's results by setting, after one run of each on `warm_up`."""
    for name, each in settings.items():
        run(name, warm_up, each)
    return [
        {name: run(name, data, each) for name, each in settings.items()} for _ in range(repeats)
    ]


def print_rates(tokens: int, runs: list[dict[str, tuple[float, float]]]) -> None:
    rates = {name: tokens / statistics.median(each[name][0] for each in runs) for name in runs[0]}
    for name, rate in rates.items():
        ratio = f"dyncp is {rates[OURS] / rate:.2f}×" if OURS in rates else ""
        print(f"{name:24} {rate:8.0f} tokens/s  loss {runs[0][name][1]:.5f}  {ratio}")
