"""verl's FSDP2 engines, with each pass planned over all ranks.

Only token ids leave the rank that verl gave a sample to. In each round the outputs come home, where
verl's loss runs on whole samples and on its own data, and their gradients go back.
"""

from __future__ import annotations

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_name, get_vendor
from verl.utils.metric import AggregationType, Metric
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.engine.utils import postprocess_batch_func

from scheduler_service import advice
from scheduler_service.costs import Lora, Settings
from scheduler_service.output_locks import LOCK_FILE

from ..groups import ranks_per_node
from ..huggingface import PackedCausalLM
from ..rollouts import RolloutLoader, RolloutMicrobatch, Rollouts, RolloutStep
from ..runtime import EntryPoint, Runtime
from ..save_guard import SaveGuard
from .homes import Homeward
from .resuming import BaseModelRecord
from .settings import NoGroup, Request, answer_masks, check_configs, read_request

COST_FILE = "DYNCP_COST_FILE"

Loss = Callable[..., tuple[Tensor, dict[str, Any]]]
Report = dict[str, Any]  # of one call of the loss, as verl's `forward_step` makes it

_log = logging.getLogger(__name__)
_log.setLevel(os.environ.get("VERL_LOGGING_LEVEL", "INFO"))  # as verl's own modules do


def register() -> None:
    """verl takes no new strategy's name, but an engine for the vendor outranks its own.

    FSDP1 is verl's default, so we take that name too: to refuse it, and not be passed over.
    """
    for model_type in ("language_model", "value_model"):
        names = model_type, ["fsdp", "fsdp2"], get_device_name(), get_vendor()
        EngineRegistry.register(*names)(PackedEngine)


class PackedEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """Replaces the pass, and guards checkpoints. The model, optimizer and offloading are verl's."""

    # Actor, reference and critic often share a process, and each group takes GPU memory.
    _first_runtime: ClassVar[Runtime | None] = None

    def __init__(self, model_config: Any, engine_config: Any, *args: Any, **kwargs: Any) -> None:
        check_configs(model_config, engine_config)
        super().__init__(model_config, engine_config, *args, **kwargs)
        self._loaders: dict[int, RolloutLoader] = {}
        self._guard: SaveGuard | None = None
        self._logged_passes: set[str] = set()

    @advice.worded_for(advice.VERL)
    def _build_model_optimizer(self) -> None:
        super()._build_model_optimizer()
        self._runtime = runtime = self._set_up()
        self._base_model = BaseModelRecord(self.module, runtime._agreement)
        # Backward starts below the model's result, whose hook would gather the root's weights.
        self.module.set_reshard_after_forward(False, recurse=False)
        # The start-up check runs on the embedding's device, but shards may be on the host.
        embedding = self.module.get_input_embeddings()
        (embedding if isinstance(embedding, FSDPModule) else self.module).unshard()
        # The longest sample is unknown, so each pack is checked. verl has no balance loss.
        self._packed = PackedCausalLM(
            self.module, longest_sample=1, balance="none", runtime=runtime
        )

    def _set_up(self) -> Runtime:
        first, lora_rank = PackedEngine._first_runtime, self.model_config.lora_rank
        runtime = EntryPoint(agreement=first._agreement if first else None).set_up(
            self.module,
            Settings(
                sharding="fsdp",
                recompute=self.model_config.enable_gradient_checkpointing,
                lora=Lora(lora_rank) if lora_rank else None,
            ),
            cost=os.environ.get(COST_FILE) or None,
            attention_backend="torch",
            dtype=self._autocast_dtype,
            device=get_device_name(),
            groups=first.groups if first else None,
            # Ray's workers each see one GPU, and a LOCAL_WORLD_SIZE of 1.
            ranks_per_node=int(os.environ.get("RAY_LOCAL_WORLD_SIZE", 0)) or ranks_per_node(),
        )
        PackedEngine._first_runtime = first or runtime
        return runtime

    @advice.worded_for(advice.VERL)
    def forward_backward_batch(
        self, data: Any, loss_function: Loss | None, forward_only: bool = False
    ) -> Any:
        agreement = self._runtime._agreement
        with agreement.together():
            request = read_request(data)
            masks = answer_masks(data) if request.share_prefixes else None
        agreement.require_same(request._asdict(), fix="give every rank the same settings")
        counts, targets = np.transpose(
            agreement.gather([len(data), data["loss_mask"].sum().item()])
        )
        if loss_function is not None and agreement.rank == 0 and not targets.any():
            _log.warning("this batch's loss_mask is all 0, so it has no loss and teaches nothing")
        tu.assign_non_tensor(
            data, sp_size=1, dp_size=agreement.size, batch_num_tokens=targets.sum().item()
        )
        first = int(counts[: agreement.rank].sum())
        own = range(first, first + len(data))

        loader = self._loader(request.max_tokens_per_rank)
        batch = loader.share(Rollouts(data["input_ids"].unbind(), masks))
        batch.ties = np.arange(len(batch)) // request.tied
        lengths = np.array([len(tokens) for tokens in batch.tokens])
        step = loader.plan(batch, forward_only=forward_only, share_prefixes=request.share_prefixes)
        self._log_first("a forward pass" if forward_only else "an update", step, request)

        reports = []
        for mb in step:
            way = Homeward(step.plan, mb, lengths, own)
            syncing = self._gradient_sync_context(is_last_micro_batch=mb.is_last)
            with (
                torch.no_grad() if forward_only else syncing,
                torch.profiler.record_function(f"micro_batch{mb.round}"),
            ):
                names, outputs = self._forward(mb, request)
                arrived = way.send_home(outputs).requires_grad_(not forward_only)
                if way.samples:
                    piece = tu.index_select_tensor_dict(data, way.samples).to(arrived.device)
                    report = self._score(names, arrived, piece, loss_function)
                    reports.append(report | {"samples": way.samples})
                if not forward_only:
                    gradients = torch.zeros_like(arrived) if arrived.grad is None else arrived.grad
                    outputs.backward(way.fetch(gradients))
        for module in self.module.modules():  # only a backward pass frees the output layer
            if isinstance(module, FSDPModule):
                module.reshard()
        return _summarize(reports, data, forward_only)

    def save_checkpoint(self, local_path: str, *args: Any, **kwargs: Any) -> None:
        """The job's folder is locked from here on, since only a save tells an engine of it."""
        folder, role = _folder_and_role(Path(local_path))
        if self._guard is None or self._guard.folder != folder:
            if self._guard is not None:
                self._guard.close()
            self._guard = None  # in case the new folder is refused
            self._guard = _RoleGuard(folder, role)
        with self._guard.saving(self.module):
            super().save_checkpoint(local_path, *args, **kwargs)
            self._base_model.save(Path(local_path))

    def load_checkpoint(self, local_path: str | None, *args: Any, **kwargs: Any) -> None:
        super().load_checkpoint(local_path, *args, **kwargs)
        if local_path is not None:
            self._base_model.compare(Path(local_path))

    def _log_first(self, kind: str, step: RolloutStep, request: Request) -> None:
        """Nothing else shows that the plugin has reached Ray's workers: verl runs without it."""
        if self._runtime._agreement.rank == 0 and kind not in self._logged_passes:
            self._logged_passes.add(kind)
            sizes = sorted({mb.cp_size for mb in step.plan.microbatches})
            _log.info(
                "dyncp planned %s of a %s within %d tokens per GPU, on CP sizes %s; shared "
                "prefixes save %d of its %d tokens",
                *(kind, self.model_config.model_type, request.max_tokens_per_rank, sizes),
                *(step.plan.shared_tokens, step.tokens),
            )

    def _forward(self, mb: RolloutMicrobatch, request: Request) -> tuple[list[str], Tensor]:
        """verl's names for the outputs, and those as `[local tokens, names]`."""
        with self._autocast():
            if self.model_config.model_type == "value_model":
                return ["values"], self._packed(mb, returns="scores").scores.float()
            names = ["log_probs", "entropy"] if request.entropy else ["log_probs"]
            output = self._packed(mb, returns=names, temperature=request.temperature)
        return names, torch.stack([output[name] for name in names], 1).float()

    def _score(self, names: list[str], outputs: Tensor, piece: Any, loss_of: Loss | None) -> Report:
        """Runs the loss on whole samples, and its backward as far as `outputs`."""
        offsets = piece["input_ids"].offsets()

        def by_sample(values: Tensor) -> dict[str, Tensor]:
            return {
                name: torch.nested.nested_tensor_from_jagged(column.contiguous(), offsets)
                for name, column in zip(names, values.unbind(1), strict=True)
            }

        report = {"model_output": by_sample(outputs.detach()), "loss": 1.0, "metrics": {}}
        if loss_of is None:
            return report
        with self._autocast():
            loss, metrics = loss_of(model_output=by_sample(outputs), data=piece, dp_group=NoGroup())
        if outputs.requires_grad:
            (self.scaler.scale(loss) if self.scaler else loss).backward()
        weight = piece["loss_mask"].sum().item()
        return report | {"loss": loss.item(), "metrics": metrics, "weight": weight}

    def _autocast(self) -> AbstractContextManager[Any]:
        if self._autocast_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(get_device_name(), self._autocast_dtype)

    def _loader(self, budget: int) -> RolloutLoader:
        """verl states the budget anew with each batch."""
        if budget not in self._loaders:
            self._loaders[budget] = RolloutLoader(
                replace(self._runtime.topology, max_tokens_per_rank=budget),
                forward_tokens_per_rank=budget,
                vocab_size=self.module.config.get_text_config().vocab_size,
                runtime=self._runtime,
            )
        return self._loaders[budget]


class _RoleGuard(SaveGuard):
    """Actor and critic may be in different processes, so each role has a lock of its own."""

    def __init__(self, folder: Path, role: str) -> None:
        self._lock_name = f".{role}{LOCK_FILE}"
        super().__init__(folder)


def _folder_and_role(checkpoint: Path) -> tuple[Path, str]:
    """verl saves to `FOLDER/global_step_N/ROLE`, and its SFT trainer leaves the role out."""
    if checkpoint.parent.name.startswith("global_step_"):
        return checkpoint.parent.parent, checkpoint.name
    return checkpoint.parent if checkpoint.name.startswith("global_step_") else checkpoint, "model"


def _summarize(reports: Sequence[Report], data: Any, forward_only: bool) -> Any:
    if not forward_only and not tu.get_non_tensor_data(data, "return_model_output", False):
        for report in reports:
            del report["model_output"]
    result = postprocess_batch_func(reports, [report["samples"] for report in reports], data)
    # verl wants equally many values from each rank, and ranks call the loss unequally often.
    weights: dict[str, list[float]] = defaultdict(list)
    for report in reports:
        for name, metric in report["metrics"].items():
            if isinstance(metric, Metric):
                weights[name] += [report["weight"]] * len(metric.values)
    for name, tokens in weights.items():
        metric = result["metrics"][name]
        by_token = metric.aggregation == AggregationType.MEAN and any(tokens)
        value = np.average(metric.values, weights=tokens) if by_token else metric.aggregate()
        metric.values = [float(value)]
    return result
