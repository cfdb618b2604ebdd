"""Reads a mixture of experts' routers, for our balance loss and z-loss in place of the model's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, logsigmoid
from torch.overrides import TorchFunctionMode

from scheduler_service import advice
from scheduler_service.architectures import Obstacle, Unsupported
from scheduler_service.errors import InputError

from ..loader.borrowing import Borrowing
from ..loader.packing import PackedMicrobatch
from ..losses.routers import RouterLosses, Tally, tally
from ..losses.terms import RouterLossConfig

_TOP_K_FIELDS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_topk",
)


@dataclass(frozen=True)
class _Router:
    module: nn.Module
    index: int  # of the logits among the module's results
    sigmoid: bool


class Routers:
    """The routers of all sparse layers; a dense model has none.

    Attributes:
        weights: Each loss term's weight in the objective.
    """

    def __init__(self, model: Any, config: RouterLossConfig, run: Callable[[], Tensor]) -> None:
        """Watches `run`, a call of the model, to learn how each router scores."""
        text = model.config.get_text_config()
        counts = (getattr(text, name, None) for name in _TOP_K_FIELDS)
        self._top_k: int = next((count for count in counts if isinstance(count, int)), 0)
        gates = list(_gates(model))
        self._routers = _identify(gates, run) if self._top_k else []
        layers = max(len(gates), 1)
        default = _own_balance_weight(text, self._top_k, layers)
        self._losses = RouterLosses(config, layers, default)
        self.weights = self._losses.weights if self._routers else {}
        if gates and not self._routers and any(self._losses.weights.values()):
            fix = advice.current().drop_router_losses
            raise Unsupported(Obstacle("routers whose logits cannot be read", fix))

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """After the block, holds each router's `[T, E]` logits, and none from recompute."""
        recorded: list[Tensor] = []
        needs_graph = torch.is_grad_enabled() and any(self.weights.values())

        def record(own: list[Tensor], index: int, _module: Any, _inputs: Any, output: Any) -> None:
            if needs_graph and not torch.is_grad_enabled():
                raise InputError(
                    "reentrant checkpointing would leave the router losses without gradients; "
                    "enable checkpointing with {'use_reentrant': False}"
                )
            own.append(_results(output)[index].flatten(0, -2))

        # Each hook has a list of its own, so that all layers look alike to the compiler.
        lists: list[list[Tensor]] = [[] for _ in self._routers]
        with ExitStack() as hooks:
            for router, own in zip(self._routers, lists, strict=True):
                hook = functools.partial(record, own, router.index)
                hooks.enter_context(router.module.register_forward_hook(hook))
            yield recorded
        recorded += itertools.chain(*lists)

    def sums(self, recorded: Sequence[Tensor], microbatch: PackedMicrobatch) -> dict[str, Tensor]:
        """This rank's sum of each term. Collective over the microbatch's group."""
        pairs = zip(self._routers, recorded, strict=True)
        tallies = [self._tally(router, logits, microbatch) for router, logits in pairs]
        return self._losses.sums(tallies, [microbatch.layout.group.process_group])

    def _tally(self, router: _Router, logits: Tensor, microbatch: PackedMicrobatch) -> Tally:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        picks = logits.topk(self._top_k).indices  # before any bias or limit on groups of experts
        pack = microbatch.documents, microbatch.padding_mask, len(microbatch.layout.lengths)
        borrowing = Borrowing.of(microbatch.layout)
        counted = tally(logits, picks, *pack, borrowing)
        if not router.sigmoid:
            return counted
        # The softmax of a log-sigmoid is the sigmoid, normalised over all experts.
        normalised = tally(logsigmoid(logits), picks, *pack, borrowing)
        return counted._replace(probabilities=normalised.probabilities)


def _own_balance_weight(config: Any, top_k: int, layers: int) -> float:
    """The config's balance coefficient, converted to a weight for each layer's loss.

    Our loss is 1 for each layer when routing is even.
    """
    if coefficient := getattr(config, "router_aux_loss_coef", None):
        # Theirs is one loss for all layers, and equals top_k when routing is even.
        return float(coefficient) * max(top_k, 1) / layers
    return float(getattr(config, "aux_loss_alpha", None) or 0)  # already a weight for each layer


def _gates(model: nn.Module) -> Iterator[nn.Module | None]:
    """Each sparse layer's router, or None if it has a name that we do not know."""
    for module in model.modules():
        children = dict(module.named_children())
        if "experts" in children or "router" in children:
            yield children.get("gate", children.get("router"))


def _results(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


class _Scoring(TorchFunctionMode):
    """Notes whether a sigmoid or a softmax comes first once a router has started."""

    def __init__(self) -> None:
        super().__init__()
        self.current: nn.Module | None = None
        self.names: dict[nn.Module, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self.current is not None and name in ("sigmoid", "softmax"):
            self.names.setdefault(self.current, name)
        return func(*args, **(kwargs or {}))


def _identify(gates: Sequence[nn.Module | None], run: Callable[[], Tensor]) -> list[_Router]:
    """All routers in the order in which they run, or none if one cannot be read."""
    scoring = _Scoring()
    indices: list[tuple[nn.Module, int]] = []

    def start(module: nn.Module, _inputs: Any) -> None:
        scoring.current = module

    def finish(module: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if inputs and (index := _index_of_logits(module, inputs[0], _results(output))) is not None:
            indices.append((module, index))

    with ExitStack() as hooks, scoring:
        for gate in gates:
            if gate is None:
                return []
            hooks.enter_context(gate.register_forward_pre_hook(start))
            hooks.enter_context(gate.register_forward_hook(finish))
        if gates:
            run()
    if not len(indices) == len(scoring.names) == len(gates):
        return []
    return [_Router(gate, index, scoring.names[gate] == "sigmoid") for gate, index in indices]


def _index_of_logits(router: nn.Module, hidden: Tensor, results: Sequence[Any]) -> int | None:
    """Which of a router's outputs is its logits, found by recomputing its projection."""
    owner = next((m for m in router.modules() if getattr(m, "weight", None) is not None), None)
    weight: Any = getattr(owner, "weight", None)
    if weight is None or weight.shape[1:] != hidden.shape[-1:]:
        return None
    expected = linear(hidden.float(), weight.float()).flatten(0, -2)
    if isinstance(bias := getattr(owner, "bias", None), Tensor):
        expected += bias
    for index, result in enumerate(results):
        is_alike = isinstance(result, Tensor) and result.numel() == expected.numel()
        if is_alike and (result.reshape_as(expected) - expected).norm() <= 0.02 * expected.norm():
            return index
    return None
