"""Each rank's peak private memory while the trainer loads and exports a sharded model.

python benchmarks/loading.py [--ranks 4] [--experts] [trainer flags, by default --use-torch-fsdp2]

It ends with `dyncp export` of the ranks' checkpoint, in a process of its own.

The model is a random Llama, or Qwen3 mixture of experts, of over 1 GB in bfloat16. Memory is the
anonymous part of the resident set, which leaves out mapped files, sampled every millisecond. It is
counted from just before the job, when Python and its libraries are loaded, and is also given whole.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

import trainer.app.models.pretrained  # noqa: F401  (so that importing it is not counted)
from trainer.app.assembly import assemble
from trainer.app.exporting import export_checkpoint
from trainer.app.flags import parse_args

SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"vocab_size": 16384, "num_hidden_layers": 32}
DENSE = {"intermediate_size": 4096}
SPARSE = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MB = 1e6


def write_model(folder: Path, experts: bool) -> int:
    """Returns its number of parameters."""
    kind, sizes = ("qwen3_moe", SPARSE) if experts else ("llama", DENSE)
    config = AutoConfig.for_model(kind, dtype="bfloat16", **SIZES, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    noise = (0.02 * torch.randn(SIZES["vocab_size"] * 1024 + 1024)).bfloat16()
    weights = {}
    for n, (key, meta) in enumerate(revert_weight_conversion(model, model.state_dict()).items()):
        values = noise[n % 1024 :][: meta.numel()].view(meta.shape)
        weights[key] = values.clone() if meta.ndim > 1 else torch.ones_like(values)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model.num_parameters()


def private_bytes() -> int:
    resident, shared = Path("/proc/self/statm").read_text().split()[1:3]
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def peak(peaks: dict[str, int], phase: str) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        while not done.is_set():
            peaks[phase] = max(peaks.get(phase, 0), private_bytes())
            time.sleep(0.001)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def run_rank(rank: int, ranks: int, folder: Path, flags: list[str]) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    job = ["--mock-data", "--seq-length", "16", "--global-batch-size", "4", "--train-iters", "1"]
    job += ["--save", f"{folder}/saved"]
    config = parse_args([*job, "--model", f"{folder}/model", "--export", f"{folder}/out", *flags])
    peaks = {"before": private_bytes()}
    job_context = assemble(config, torch.device("cpu"))
    started = time.monotonic()
    with peak(peaks, "loading and checking"):
        run = job_context.__enter__()
    peaks["seconds"] = round(time.monotonic() - started)
    with peak(peaks, "export"):
        run.engine.model.export(folder / "out")
    run.loader.iteration = 1  # as if a step had been trained, so that there is something to save
    run.checkpointer.save()
    job_context.__exit__(None, None, None)
    (folder / f"{rank}.json").write_text(json.dumps(peaks))
    dist.destroy_process_group()


def export_alone(folder: Path) -> None:
    peaks = {"before": private_bytes()}
    with peak(peaks, "dyncp export"):
        export_checkpoint(folder / "saved", folder / "later")
    (folder / "alone.json").write_text(json.dumps(peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--experts", action="store_true")
    args, flags = parser.parse_known_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trainer.app.loop", "trainer.app.models.pretrained"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parameters = write_model(folder / "model", args.experts)
        arguments = args.ranks, folder, flags or ["--use-torch-fsdp2"]
        ranks = [context.Process(target=run_rank, args=(r, *arguments)) for r in range(args.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        alone = context.Process(target=export_alone, args=(folder,))
        alone.start()
        alone.join()
        if any(process.exitcode for process in (*ranks, alone)):
            raise SystemExit("a process failed")
        later = json.loads((folder / "alone.json").read_text())
        peaks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(args.ranks)]
    whole = 4 * parameters
    print(f"{2 * parameters / MB:.0f} MB of files, {whole / MB:.0f} MB in float32")
    print(f"start-up took {max(p['seconds'] for p in peaks)} s")
    print(
        f"dyncp export: adds {(later['dyncp export'] - later['before']) / MB:.0f} MB; with Python "
        f"and its libraries, {later['dyncp export'] / MB:.0f} MB"
    )
    for phase in ("loading and checking", "export"):
        added, total = max(p[phase] - p["before"] for p in peaks), max(p[phase] for p in peaks)
        print(
            f"{phase}: the worst rank adds {added / MB:.0f} MB, {added / whole:.0%} of the float32 "
            f"model; with Python and its libraries, {total / MB:.0f} MB or {total / whole:.0%}"
        )


if __name__ == "__main__":
    main()
