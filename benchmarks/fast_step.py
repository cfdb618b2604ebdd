"""Whole training steps on one device, with each speed-up switched on in turn, beside TRL.

python benchmarks/fast_step.py                                  # on a GPU: 4 layers of Qwen3-8B
python benchmarks/fast_step.py --device cpu --shrink 32 --longest 512 --median 64

All rows train the same random model on the same chats, with float32 weights and fused AdamW. The
first step is not timed. A row whose package or hardware is missing says so, and is left out of the
rows after it. Utilisation counts no recompute, and the output layer only for targets.
"""

from __future__ import annotations

import argparse
import gc
import os
import tempfile
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from unittest import mock

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# TRL's trainer would spread its batches over all the GPUs that it sees.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import numpy as np
import torch
import torch.distributed as dist
import transformers

import dyncp
from dyncp.huggingface import PackedCausalLM
from dyncp.rollouts import RolloutLoader, Rollouts
from scheduler_service.costs.derivation import model_flops
from scheduler_service.costs.presets import PRESETS
from trainer.losses import fast_paths

GIB = 2**30
FLASH_IN_TRANSFORMERS = {"fa3": "flash_attention_3", "fa4": "flash_attention_4"}
# Each row's changes to the settings of the last row that ran.
CHANGES = {
    "full recompute, FlashAttention 2": {},
    "+ the loss's kernel": {},
    "+ the fastest attention kernel": {"attention_kernel": None},
    "+ attention kept": {"recompute": False, "recompute_policy": "keep-attention"},
    "+ planned recompute": {"recompute": False, "recompute_policy": "planned"},
    "+ Liger": {"liger": True},
    "compiled in place of Liger": {"liger": False, "compile": True},
    "+ FP8": {"fp8_recipe": "tensorwise"},
}


@dataclass
class Result:
    seconds: float
    loss: float
    runtime: dyncp.Runtime | None = None
    predicted_seconds: float = 0.0


def make_model(args: argparse.Namespace, **options) -> transformers.PreTrainedModel:
    sizes = {**PRESETS[args.model].config, "num_hidden_layers": args.layers}
    for name in ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads"):
        sizes[name] = max(sizes[name] // args.shrink, 1)
    sizes["num_key_value_heads"] = max(sizes["num_key_value_heads"] // args.shrink, 1)
    config = transformers.AutoConfig.for_model(**sizes | {"max_position_embeddings": args.longest})
    torch.manual_seed(0)
    with torch.device(args.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)


def make_batches(args: argparse.Namespace) -> list[Rollouts]:
    """Lognormal lengths. The last half of each chat is its answer."""
    draw = np.random.default_rng(0)
    shape = args.steps + 1, args.global_batch_size
    lengths = draw.lognormal(np.log(args.median), 1.2, shape).clip(8, args.longest).astype(int)
    return [
        Rollouts(
            [draw.integers(2, 1000, n) for n in batch], [np.arange(n) >= n // 2 for n in batch]
        )
        for batch in lengths
    ]


def now(args: argparse.Namespace) -> float:
    if args.device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run_ours(args: argparse.Namespace, batches: list[Rollouts], settings: dyncp.Settings) -> Result:
    model, budget = make_model(args), args.max_tokens_per_rank or args.longest
    with (
        dyncp.set_up(model, settings, max_tokens_per_rank=budget, device=args.device) as runtime,
        RolloutLoader(runtime=runtime) as loader,
    ):
        packed = PackedCausalLM(model, runtime=runtime)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)
        ends, losses, predicted = [], [], []
        try:
            if packed._adapter.settings != settings:
                raise RuntimeError("a fast path failed its start-up check")
            for batch in batches:
                step, total = loader.plan(batch), 0
                for microbatch in step:
                    with torch.autocast(args.device, torch.bfloat16, args.device == "cuda"):
                        loss = packed(microbatch).loss * microbatch.loss_scale
                    loss.backward()
                    total += loss.detach()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(float(total))
                predicted.append(step.summary.predicted_seconds)
                ends.append(now(args))
        finally:
            packed._adapter.undo_transforms()  # Liger changes transformers for the whole process
    return Result(ends[-1] - ends[0], float(np.mean(losses)), runtime, sum(predicted[1:]))


def run_trl(
    args: argparse.Namespace, batches: list[Rollouts], attention: str, liger: bool
) -> Result:
    """Without padding: several rows in a pass under FlashAttention 3 or 4, and else one."""
    import datasets
    import trl
    from tokenizers import Tokenizer, models

    rows, ends = 1 if attention == "sdpa" else 2, []
    tokens = [each for batch in batches for each in batch.tokens]
    masks = [each.astype(int) for batch in batches for each in batch.loss_masks]
    words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1}, "<pad>"))

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(now(args))

    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=args.global_batch_size // rows,
            train_sampling_strategy="sequential",
            padding_free=rows > 1,
            max_length=None,
            completion_only_loss=True,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            use_cpu=args.device == "cpu",
            bf16=args.device == "cuda",
            use_liger_kernel=liger,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(
            make_model(args, attn_implementation=attention),
            config,
            train_dataset=datasets.Dataset.from_dict(
                {"input_ids": tokens, "completion_mask": masks}
            ),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, pad_token="<pad>", eos_token="</s>"
            ),
            callbacks=[Clock()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
    return Result(ends[-1] - ends[0], loss)


def attempt(args: argparse.Namespace, name: str, run, *arguments) -> Result | None:
    gc.collect()
    if args.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        return run(args, *arguments)
    except Exception as error:  # one missing package must not cost the other rows
        print(f"| {name} | not run: {type(error).__name__}: {error}".splitlines()[0], flush=True)
        return None


def report(
    args: argparse.Namespace, name: str, result: Result, timed: list[Rollouts], setup
) -> None:
    lengths = np.array([len(each) for batch in timed for each in batch.tokens])
    prompts = sum(int((~each).sum()) for batch in timed for each in batch.loss_masks)
    flops = model_flops(setup.shape, setup.settings, lengths.sum(), (lengths**2).sum())
    flops -= 6 * setup.shape.decoder.head_parameters * prompts
    most = setup.hardware.peak_flops
    cells = [
        f"{lengths.sum() / result.seconds:,.0f}",
        f"{lengths.sum() / result.predicted_seconds:,.0f}" if result.runtime else "",
        f"{flops / result.seconds / most:.0%}" if most else "",
        f"{torch.cuda.max_memory_allocated() / GIB:.1f} GiB" if args.device == "cuda" else "",
        f"{result.runtime.memory_bytes / GIB:.1f} GiB" if result.runtime else "",
        f"{result.loss:.4f}",
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--model", default="qwen3-8b", choices=PRESETS)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--shrink", type=int, default=1, help="divide the model's widths by this")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--global-batch-size", type=int, default=16)
    parser.add_argument("--median", type=int, default=4096)
    parser.add_argument("--longest", type=int, default=32768)
    parser.add_argument("--max-tokens-per-rank", type=int, help="by default the longest sample")
    parser.add_argument("--without", nargs="+", default=[], help="skip rows with these words")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    on_gpu, batches = args.device == "cuda", make_batches(args)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    print("| | tokens/s | predicted | utilisation | peak memory | estimate | mean loss |")
    print("| --- " * 7 + "|")
    settings = dyncp.Settings(recompute=True, attention_kernel="fa2" if on_gpu else None)
    runtime = None
    for number, (name, changes) in enumerate(CHANGES.items()):
        if any(word in name for word in args.without):
            continue
        wanted = replace(settings, **changes)
        fast_paths.can_add_in_float32.cache_clear()
        fast_paths._checked_softmax.cache_clear()
        with mock.patch.object(fast_paths, "DEVICE_TYPE", "cuda" if number else "none"):
            result = attempt(args, name, run_ours, batches, wanted)
        if result is not None:
            settings, runtime = wanted, result.runtime
            report(args, name, result, batches[1:], runtime._setup)
    dist.destroy_process_group()
    if runtime is None:
        raise SystemExit("no row could run")
    attention = FLASH_IN_TRANSFORMERS.get(runtime.backend.kernel, "sdpa")
    liger = on_gpu and find_spec("liger_kernel") is not None
    name = f"TRL with full recompute, {attention}{' and Liger' * liger}"
    if result := attempt(args, name, run_trl, batches, attention, liger):
        report(args, name, result, batches[1:], runtime._setup)


if __name__ == "__main__":
    main()
