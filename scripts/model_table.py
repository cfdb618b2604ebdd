"""Tries every causal architecture of the installed transformers at tiny size, on one CPU.

python scripts/model_table.py            # rewrites the table in docs/models.md
python scripts/model_table.py llama gpt2  # only prints these

With `--resume FILE`, verdicts are kept there, and a later run tries only what is missing or named.
With `--bfloat16`, the start-up check must also accept each working model in that type.

An accepted model is then tested independently: a pack's loss and gradients against those
of one document at a time. The script fails if an accepted model gets that wrong.
"""

import argparse
import copy
import json
import logging
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scheduler_service import architectures
from scheduler_service.architectures import Unsupported
from scheduler_service.data import Row
from scheduler_service.planning import Topology
from trainer.groups import CpGroup
from trainer.huggingface import PackedCausalLM
from trainer.loader.packing import Packer

PAGE = Path(__file__).parents[1] / "docs/models.md"
MARKS = "<!-- scripts/model_table.py writes from here -->", "<!-- to here -->"
WORKS, UNTRIED, WRONG = "works", "not tried: no tiny model could be made and run", "WRONG"
LENGTHS = (37, 1, 10)
MOST_PARAMETERS = 20_000_000
TOLERANCE = 1e-3  # of the whole gradient's norm, in float32

# The first pattern that matches a field's name limits its value.
SIZES = {
    r"vocab_size.*": 64,
    r"hidden_size|d_model|n_embd|emb_dim|(word_)?embed(ding)?_(proj_)?(dim|size)|mamba_d_ssm": 32,
    r".*(intermediate|ffn|inner|ff_).*(size|dim).*|d_ff|n_inner|.*_lora_rank|.*per_layer_input": 16,
    r"(.*_)?(num_|n_).*heads?|.*attention_heads": 4,
    r"(mamba_)?n_groups?|num_expert_group|topk_group": 1,
    r"(.*_)?(head_dim|d_head|d_state|state_size)|kv_channels|rotary_dim": 8,
    r".*experts_per_tok.*|moe_k|moe_topk|top_k(_experts)?|num_selected_experts": 2,
    r".*(num|n)_(local_|routed_)?experts": 4,
    r"sliding_window(_size)?|(attention_|mamba_)?chunk_size|floor_scale": 8,
    r"original_max_position_embeddings": 16,
    r"num_kv_shared_layers": 0,
    r"first_k_dense_replace|num_dense_layers": 1,
}
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")


def shrink(config: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    """Smaller sizes, no dropout, and one layer of each kind."""
    small = {}
    kinds = config.get("layer_types") or config.get("layers_block_type") or []
    count = next((config[name] for name in LAYER_COUNTS if config.get(name)), len(kinds))
    kept = sorted({0, 1, *map(kinds.index, kinds), count - 1} & set(range(count)))
    for key, value in config.items():
        name = str(key)
        if name == "per_layer_config":  # it is derived again, for the layers that remain
            continue
        limit = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
        if name in fixed:
            value = fixed[name]
        elif isinstance(value, dict):
            value = shrink(value, fixed)
        elif name in LAYER_COUNTS:
            value = len(kept)
        elif isinstance(value, list) and len(value) == count > 3:
            value = [value[index] for index in kept]
        elif re.search("dropout|pdrop|jitter|layerdrop", name) and isinstance(value, float):
            value = 0.0
        elif name.endswith("_token_id") and isinstance(value, int) and value >= 64:
            value = 1
        elif limit is not None and type(value) is int:
            value = min(value, limit)
        small[key] = value
    return small


def candidates(kind: str) -> list[dict[str, Any]]:
    """Configs tie their sizes together in different ways, so there are several tries."""
    default = AutoConfig.for_model(kind).to_dict()
    common = {"initializer_range": 0.2, "is_decoder": True, "num_key_value_heads": 4}
    tries: list[dict[str, Any]] = [
        {},
        {"head_dim": 8, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_head_dim": 16},
        {"qk_head_dim": 16, "n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2},
        {"head_dim": 128, "mamba_expand": 1, "expand": 1},
        {"hidden_size": 512, "head_dim": 128},
        {"num_key_value_heads": 2, "head_dim": 24, "v_head_dim": 8},
        {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
        {"num_experts": 16, "num_local_experts": 16, "n_routed_experts": 16, "n_group": 2},
        {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
        {"num_heads": 8, "head_dim": 8},
        {"attention_hidden_size": 64, "attention_head_dim": 16, "mamba_headdim": 16},
        {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    ]
    return [shrink(default, common | fixed) for fixed in tries]


def one_at_a_time(model: Any, documents: list[Any]) -> torch.Tensor:
    total = torch.zeros(())
    for tokens in map(torch.from_numpy, documents):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0]
        total = total + cross_entropy(logits[:-1], tokens[1:], reduction="sum")
    return gradient(model, total)


def gradient(model: Any, loss: torch.Tensor) -> torch.Tensor:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    parts = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([loss.detach()[None] / sum(LENGTHS), *(part.flatten() for part in parts)])


def build(kind: str, documents: list[Any]) -> tuple[Any, torch.Tensor]:
    faults = []
    for settings in candidates(kind):
        try:
            config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(settings))
            with torch.device("meta"):
                size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"{size} parameters")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", dtype=torch.float32
            )
            expected = one_at_a_time(model.eval(), documents)
            if expected.isfinite().all():
                return model, expected
        except Exception as error:  # sizes that do not fit together fail in any way
            faults.append(f"{type(error).__name__}: {error}")
    raise ValueError(faults[0] if faults else "its gradients are not finite")


def verdict(kind: str, bfloat16: bool) -> tuple[str, str]:
    """The table's row for the architecture, and any detail."""
    documents = [np.random.default_rng(n).integers(3, 64, size=n) for n in LENGTHS]
    try:
        try:
            default = shrink(AutoConfig.for_model(kind).to_dict(), {"is_encoder_decoder": False})
            architectures.refuse(architectures.obstacles(default))
            model, expected = build(kind, documents)
        except Unsupported:
            raise
        except Exception as error:
            return UNTRIED, str(error)
        narrow = copy.deepcopy(model).bfloat16() if bfloat16 else None
        packed = PackedCausalLM(model, longest_sample=max(LENGTHS), balance="none")
    except Unsupported as refusal:
        details = r" \(.*?\)|:.*| in transformers \d.*"
        return "refused: " + re.sub(details, "", refusal.obstacles[0].feature), str(refusal)
    if narrow is not None:
        PackedCausalLM(narrow, longest_sample=max(LENGTHS), balance="none")
    packer = Packer(Topology(ranks=1, pack_multiple=32), torch.device("cpu"))
    microbatch = packer.pack([Row(each, None) for each in documents], CpGroup((0,), 0, None))
    gap = (gradient(model, packed(microbatch).loss) - expected).norm() / expected.norm()
    return WORKS if gap <= TOLERANCE else WRONG, f"{gap:.1e}"


def table(found: dict[str, str]) -> str:
    rows = defaultdict(list)
    for kind in sorted(found):
        rows[found[kind]].append(kind)
    order = sorted(rows, key=lambda row: (row != WORKS, row == UNTRIED, -len(rows[row]), row))
    lines = [f"| in transformers {transformers.__version__} | count | `model_type` |"]
    lines += ["| --- | --- | --- |"]
    lines += [f"| {row} | {len(rows[row])} | {', '.join(rows[row])} |" for row in order]
    return "\n".join(lines)


def recorded(path: Path | None) -> dict[str, str]:
    """The rows that earlier runs found with this release of transformers."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    entries = map(json.loads, lines)
    return {e["kind"]: e["row"] for e in entries if e["release"] == transformers.__version__}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--resume", type=Path, metavar="FILE")
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args()
    known = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := set(args.kinds) - set(known):
        parser.error(f"transformers has no causal architecture {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a repository
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    found = recorded(args.resume)
    for kind in args.kinds or [kind for kind in known if kind not in found]:
        try:
            row, detail = verdict(kind, args.bfloat16)
        except Exception as error:  # a model must be refused with a reason, or else run
            row, detail = WRONG, f"{type(error).__name__}: {error}"
        print(f"{kind}: {row} [{' '.join(detail.split())[:300]}]", flush=True)
        found[kind] = row
        if args.resume:
            entry = {"release": transformers.__version__, "kind": kind, "row": row}
            with args.resume.open("a") as file:
                print(json.dumps(entry), file=file)
    if wrong := [kind for kind in args.kinds or known if found[kind] == WRONG]:
        sys.exit(f"accepted but wrong, or crashed: {', '.join(wrong)}")
    if not args.kinds:
        before, _, rest = PAGE.read_text().partition(MARKS[0])
        after = rest.partition(MARKS[1])[2]
        PAGE.write_text(f"{before}{MARKS[0]}\n{table(found)}\n{MARKS[1]}{after}")


if __name__ == "__main__":
    main()
