"""The one set-up that every entry point runs on its ranks before the first step."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

from scheduler_service.costs import DEFAULT_COST, ModelShape, Settings, forward_only, load_cost_file
from scheduler_service.costs.derivation import adapted_cost, cost_of
from scheduler_service.costs.fitting import (
    BUDGETS,
    with_budget,
    with_patch_budget,
    with_recompute_choices,
)
from scheduler_service.costs.memory import memory_of
from scheduler_service.costs.settings import is_fused, with_policy
from scheduler_service.costs.setup import Setup
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.errors import InputError
from scheduler_service.flags import with_simplest_ring
from scheduler_service.planning import CostModel, Topology

from . import sizing
from .agreement import Agreement, collective_timeout
from .attention import AttentionLayer, Backend, expected_kernel
from .attention.selection import backend_for_kernel, choose_backend
from .groups import WAIT_SECONDS, CpGroups, current_device, ranks_per_node, require_process_group


@dataclass
class Runtime:
    """What `set_up` returns. Give it to a loader and to `PackedCausalLM`, and close it last.

    Attributes:
        topology: The ranks and their token budget, with the ring that `groups` run.
        cost: The cost of forward plus backward, priced for the chosen kernel at its measured rate.
        groups: This rank's CP groups, all built and warmed.
        backend: What attention runs on. None is our ring on PyTorch's own kernel.
        settings: How the job trains, which also says how a model is to be transformed.
    """

    topology: Topology
    cost: CostModel
    groups: CpGroups
    backend: Backend | None
    settings: Settings
    _: KW_ONLY
    _agreement: Agreement  # for checks across ranks by the training thread; loaders have their own
    _backend_name: str | None
    _dtype: torch.dtype
    _owned: ExitStack
    _liger_options: Mapping[str, bool] | None
    _placeholders: BarePlaceholders  # the loaders warn of those that no image fills
    _setup: Setup | None = None  # what the estimates depend on; None if no model was described
    _layers: list[AttentionLayer] = field(default_factory=list)
    _unmeasured_cost: CostModel | None = None

    @property
    def device(self) -> torch.device:
        return self.groups.device

    @property
    def forward_cost(self) -> CostModel:
        """The cost of a forward-only pass."""
        shape = self._setup.shape if self._setup else None
        return forward_only(self.cost, settings=self.settings, shape=shape)

    @property
    def memory_bytes(self) -> int | None:
        """A rank's estimated peak with a full microbatch, if the model's config is known."""
        setup = self._setup
        return memory_of(setup).total_bytes if setup and setup.shape.decoder else None

    def close(self) -> None:
        """Destroys the groups that `set_up` made. Every rank calls it."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # after a fault, destroying a group would wait for its stuck collectives
            self.close()


@dataclass(frozen=True)
class EntryPoint:
    """What one of our own trainers or plugins adds to the arguments of `set_up`.

    Attributes:
        domains: As for `CpGroups`.
        agreement: One to use in place of a new one.
        choose_budget: Returns the token budget that "auto" stands for.
        reserved_bytes: Memory on this rank's device that other models or a loss hold.
        teacher: A second model that runs on each microbatch without gradients.
        liger_options: Such as `rope=False`.
        placeholders: The model's, if `set_up` gets only its shape.
    """

    domains: Sequence[Sequence[int]] | None = None
    agreement: Agreement | None = None
    choose_budget: Callable[[Setup], int] = sizing.choose_budget
    reserved_bytes: int = 0
    teacher: Any = None
    liger_options: Mapping[str, bool] | None = None
    placeholders: BarePlaceholders | None = None

    def set_up(
        self,
        model: Any = None,
        settings: Settings | None = None,
        *,
        max_tokens_per_rank: int | Literal["auto"] | None = None,
        cost: CostModel | str | os.PathLike[str] | None = None,
        hardware: str | None = None,
        attention_backend: str | None = "auto",
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        timeout: float = WAIT_SECONDS,
        groups: CpGroups | None = None,
        **topology: Any,
    ) -> Runtime:
        """Sizes the token budget, builds the groups, chooses the kernel and prices the plans.

        Every rank calls it, once the default process group exists. A fault is raised on them all.

        Args:
            model: A transformers model or its config, or a `ModelShape`. Without one there is no
                memory estimate, and the default cost is that of an 8B Llama on H100s.
            settings: The job's sharding, recompute, precision and fused kernels.
            max_tokens_per_rank: The token budget. "auto" is the largest that is estimated to fit.
                Under planned recompute it is that of full recompute, and the rest follow from it.
            cost: The cost constants or a file of them, in place of those derived from the model.
            hardware: A preset in `HARDWARE`, in place of the one that matches the device.
            attention_backend: As for `select_backend`. None if the model attends by other means.
            dtype: The type of queries, keys and values. By default it follows from `settings` and
                the device.
            device: By default the current GPU under NCCL, or else the CPU.
            timeout: Seconds to wait for another rank.
            groups: Groups to use in place of new ones. They stay the caller's to close.
            topology: Further fields of `Topology`. By default it is the whole world with its
                nodes, on the faster ring. `recompute_budgets` implies planned recompute.
        """
        require_process_group()
        settings = settings or Settings()
        if topology.get("recompute_budgets") and not settings.policy:
            settings = with_policy(settings, "planned")
        device = groups.device if groups else current_device(device)
        owned = ExitStack()
        agreement = self.agreement or Agreement(timeout)
        if self.agreement is None:
            owned.callback(agreement.close)

        with agreement.together():
            attention_backend = attention_backend and _backend_for(attention_backend, settings)
            shape = None if model is None else shape_of(model)
            ranks = len(self.domains[0]) if self.domains else dist.get_world_size()
            wanted = _topology(settings, max_tokens_per_rank, {"ranks": ranks, **topology})
            if cost is not None and not isinstance(cost, CostModel):
                cost = load_cost_file(os.fspath(cost))
            if groups is None and wanted.ranks != ranks:
                raise InputError(
                    f"the topology has {wanted.ranks} ranks and the world {ranks}; make them equal"
                )
            if max_tokens_per_rank == "auto" and shape is None:
                raise InputError(
                    'a token budget of "auto" needs to know the model; pass it as `model`, or '
                    "give a number, which `dyncp plan --recommend` finds"
                )
            require_agreeing_rounds(wanted)
            if settings.policy == "planned":
                _check_planned(wanted, shape)
        agreement.require_same(
            {
                "topology": asdict(wanted),
                "settings": asdict(settings),
                "cost": cost and asdict(cost),
            }
            | {"max_tokens_per_rank": max_tokens_per_rank, "attention_backend": attention_backend},
            fix="give every rank the same arguments, on nodes of equal size",
        )

        setup = None
        if shape is not None:
            preset = sizing.find_hardware(hardware, device, ranks_per_node(), agreement)
            free_bytes = preset.memory_bytes - max(agreement.gather(self.reserved_bytes))
            preset = replace(preset, memory_bytes=max(free_bytes, 1))
            setup = Setup(shape, preset, settings, groups.priced(wanted) if groups else wanted)
            if self.teacher is not None:
                setup = replace(setup, teacher=shape_of(self.teacher))
            if isinstance(model, torch.nn.Module):
                setup = replace(setup, narrow_weights=next(model.parameters()).itemsize == 2)
            if max_tokens_per_rank == "auto":
                setup = with_budget(setup, self.choose_budget(setup))
            elif max_tokens_per_rank and device.type == "cuda" and agreement.rank == 0:
                sizing.warn_if_too_large(setup)
            if attention_backend and groups is None and "ring" not in topology:
                setup = _on_faster_ring(setup, attention_backend, device)
            wanted = setup.topology

        if groups is None:
            limit = collective_timeout(timeout)
            groups = CpGroups(
                wanted.cp_sizes, device, domains=self.domains, timeout=limit, topology=wanted
            )
            owned.callback(groups.close)
        dtype = dtype or compute_dtype(settings, device)
        runtime = Runtime(
            topology=groups.priced(wanted),
            cost=cost or DEFAULT_COST,
            groups=groups,
            backend=None,
            settings=settings,
            _agreement=agreement,
            _backend_name=attention_backend,
            _dtype=dtype,
            _owned=owned,
            _liger_options=self.liger_options,
            _placeholders=self.placeholders or BarePlaceholders(getattr(model, "config", model)),
        )
        if setup is not None:
            _fit_to_model(runtime, setup, cost, is_auto=max_tokens_per_rank == "auto")
        return runtime


set_up = EntryPoint().set_up


def _fit_to_model(runtime: Runtime, setup: Setup, cost: CostModel | None, *, is_auto: bool) -> None:
    """Chooses the model's kernels, and derives the further budgets and the cost for them."""
    require_attention(runtime, _attention_layers(setup))
    setup = replace(setup, topology=runtime.topology)
    setup = with_patch_budget(sizing.on_backend(setup, runtime.backend, runtime.groups))
    if not setup.topology.recompute_budgets:
        setup = with_recompute_choices(setup, is_auto=is_auto)
    runtime._setup, runtime.topology = setup, setup.topology
    runtime.cost = adapted_cost(cost, setup) if cost else cost_of(setup)
    if cost is None:
        unmeasured = replace(setup, measured_flops=None, measured_window_flops=None)
        runtime._unmeasured_cost = cost_of(unmeasured)


def require_attention(runtime: Runtime, layers: Iterable[AttentionLayer]) -> None:
    """Checks and chooses attention kernels for any of these kinds of layer that are new.

    Running a model reveals options that its config does not show, such as soft caps and sinks.
    Every rank calls this, before the first step.
    """
    known = {replace(layer, scale=None) for layer in runtime._layers}
    new = [layer for layer in layers if replace(layer, scale=None) not in known]
    if runtime._backend_name is not None and any(runtime._agreement.gather(bool(new))):
        runtime._layers += new
        runtime.backend = choose_backend(
            *(runtime._backend_name, runtime.settings.attention_kernel, lambda: runtime._layers),
            *(runtime.groups, runtime._dtype, runtime._agreement),
            earlier=runtime.backend,
        )


def require_room(runtime: Runtime, applied: Settings) -> None:
    """Refuses the token budget if it fits only with fused kernels that failed their check."""
    if runtime._setup is not None and is_fused(runtime.settings) and not is_fused(applied):
        sizing.require_room_unfused(runtime._setup)


def comparable_cost(runtime: Runtime, cost: CostModel) -> CostModel:
    """`cost` with the preset's kernel rate in place of the one measured at this launch.

    A checkpoint stores this form, so that a resume can tell whether the job's costs changed.
    """
    return runtime._unmeasured_cost if runtime._unmeasured_cost and cost == runtime.cost else cost


def compute_dtype(settings: Settings, device: torch.device) -> torch.dtype:
    """The type that layers multiply in. A GPU's attention kernels take nothing above 16 bits."""
    if settings.precision == "fp64":
        return torch.float64
    is_narrow = settings.precision == "bf16" or settings.fp8_recipe or device.type == "cuda"
    return torch.bfloat16 if is_narrow else torch.float32


def shape_of(model: Any) -> ModelShape:
    """The shape of a transformers model or config. A `ModelShape` is returned as it is."""
    if isinstance(model, ModelShape):
        return model
    config = getattr(model, "config", model)
    if not hasattr(config, "get_text_config"):
        raise InputError(
            f"cannot tell the shape of a {type(model).__name__}; pass a transformers model or "
            "config, or a ModelShape"
        )
    text = config.get_text_config()
    aliases = {name: getattr(text, name, None) for name in text.attribute_map}
    vision = getattr(config, "vision_config", None)
    tower = {"vision_config": vision.to_dict()} if vision and hasattr(vision, "to_dict") else {}
    return ModelShape.from_config(aliases | text.to_dict() | tower)


def _topology(settings: Settings, budget: int | str | None, given: Mapping[str, Any]) -> Topology:
    fields = {
        "ranks_per_node": ranks_per_node(),
        "ring": "flat" if settings.attention_kernel == "cudnn" else "two_level",
        "sync": settings.sync,
        "pipeline_stages": settings.pipeline,
        "sample_multiple": settings.sample_multiple,
        "pack_multiple": settings.pack_multiple,
        **given,
    }
    if budget is not None:
        fields["max_tokens_per_rank"] = BUDGETS[0] if budget == "auto" else budget
    return with_simplest_ring(Topology(**fields))


def _check_planned(topology: Topology, shape: ModelShape | None) -> None:
    if shape is None and not topology.recompute_budgets:
        raise InputError(
            'recompute_policy "planned" derives its token budgets from the model; pass it as '
            "`model`, or choose another policy"
        )
    if shape and topology.recompute_budgets and topology.model_layers != shape.layers:
        raise InputError(
            f"recompute_budgets has {topology.model_layers + 1} entries, and the model "
            f"{shape.layers} layers; give {shape.layers + 1}, or leave them to be derived"
        )


def require_agreeing_rounds(topology: Topology) -> None:
    is_planned_lockstep = topology.recompute_budgets and topology.sync == "lockstep"
    if is_planned_lockstep and not topology.recompute_by_round:
        raise InputError(
            "under lockstep, recompute_budgets need recompute_by_round=True: a repeated layer "
            "repeats its collectives, so ranks that recompute differently in one round would hang"
        )


def _attention_layers(setup: Setup) -> list[AttentionLayer]:
    """Each kind of attention layer in the config, with one tensor-parallel rank's heads."""
    peers = setup.settings.tensor
    kinds = dict.fromkeys(layer.attention for layer in setup.shape.each_layer if layer.attention)
    return [
        AttentionLayer(
            kind.heads // peers,
            max(kind.kv_heads // peers, 1),
            kind.head_dim,
            kind.value_dim,
            window=kind.window,
        )
        for kind in kinds
    ]


def _backend_for(name: str, settings: Settings) -> str:
    """Resolves the backend's name, given the kernel, recompute and compiling in `settings`.

    Selective checkpointing and whole-layer compiling need attention to be a torch.library operator.
    Ours is one, and Transformer Engine's is not.
    """
    name = backend_for_kernel(name, settings.attention_kernel)
    keeps_attention = settings.policy in ("keep-attention", "planned")
    if name == "te" and keeps_attention:
        raise InputError(
            f"the recompute policy {settings.policy} cannot keep the output of Transformer "
            "Engine's attention; use the policy full, or our attention"
        )
    return "torch" if name == "auto" and (keeps_attention or settings.compile) else name


def _on_faster_ring(setup: Setup, backend: str, device: torch.device) -> Setup:
    """Chooses between Transformer Engine's flat ring and our two-level ring, by predicted time."""
    ours = expected_kernel(backend, device, setup.topology.ring != "flat")
    if ours == expected_kernel(backend, device):
        return setup
    return sizing.faster_ring(sizing.with_known_kernel(setup, ours))
