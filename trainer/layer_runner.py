"""Runs each decoder layer with the recompute that its microbatch asks for, compiled if wanted.

It replaces the layers' `forward`, and so sits inside FSDP's hooks. Ranks therefore gather and
reduce in the same order, whatever each of them recomputes.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, Literal

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint

from scheduler_service.planning import Recompute
from scheduler_service.planning.recompute import layers_of_stage

from .attention import keep_attention
from .patching import patch

Repeated = Literal["nothing", "all but attention", "all"]
Forward = Callable[..., Any]

_COMPILED_VARIANTS = 64  # of one function: a norm has one for each rank, type and gradient mode
_WHOLE_LAYER_CONFIG = {
    "specialize_float": True,  # a norm's epsilon and attention's scale are constants
    "specialize_int": True,  # so is a head's size, which under FSDP would be an input of the graph
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # routers record their logits once
    "optimize_ddp": False,  # it would cut a layer that compiles inside DDP at each gradient bucket
}
# On a GPU, Inductor decides by the number of tokens whether to fuse the two sums of a norm's
# backward, and so would compile again for longer packs.
_INDUCTOR_OPTIONS: Any = {"triton.mix_order_reduction": False}

_log = logging.getLogger(__name__)


class LayerRunner:
    """The decoder layers of one model or pipeline stage.

    They change only inside `running`, so the model can still generate as it did before.

    Attributes:
        layers: In the order in which they run.
        model_layers: How many the whole model has, over all pipeline stages.
        default: For a microbatch whose plan names no recompute. If it is None, the runner
            recomputes nothing, and leaves that to the model's own checkpointing.
    """

    def __init__(self, layers: Sequence[nn.Module], model_layers: int) -> None:
        self.layers, self.model_layers = layers, model_layers
        self.default: Recompute | None = None
        self._current: Recompute | None = None
        self._is_attached = False
        self._whole: set[nn.Module] = set()  # the layers that are each compiled as one graph
        self._compile_in_parts: Callable[[nn.Module], None] | None = None

    @contextmanager
    def running(self, planned: Recompute | None) -> Iterator[None]:
        """Surrounds a microbatch's forward pass. Backward may run outside of it."""
        self._current = Recompute(0) if self.default is None else planned or self.default
        try:
            yield
        finally:
            self._current = None

    def recompute(self, default: Recompute, undo: ExitStack) -> None:
        self._attach(undo)
        patch(undo, self, "default", default)

    def compile(
        self, in_parts: Collection[nn.Module], eager: Collection[nn.Module], undo: ExitStack
    ) -> None:
        """Compile each layer as one graph, with its recompute inside.

        A layer that is `in_parts`, or that the compiler cannot trace whole, has its submodules
        compiled one by one, except for the `eager` ones. Its recompute then stays outside the
        graphs, because torch compiles nothing in a recomputed region whose graph is split.
        """
        # Otherwise a pack that happens to be as long as some other dimension would be tied to it.
        shape_config.use_duck_shape = False
        limits = torch._dynamo.config
        limits.recompile_limit = max(limits.recompile_limit, _COMPILED_VARIANTS)
        self._attach(undo)
        whole, parts = set(self.layers) - set(in_parts), undo.enter_context(ExitStack())

        def compile_in_parts(failed: nn.Module) -> None:
            for layer in [each for each in whole if _structure(each) == _structure(failed)]:
                whole.remove(layer)
                _compile_parts(layer, set(eager), parts)

        patch(undo, self, "_whole", whole)
        patch(undo, self, "_compile_in_parts", compile_in_parts)
        for layer in in_parts:
            _compile_parts(layer, set(eager), parts)

    def _attach(self, undo: ExitStack) -> None:
        if not self._is_attached:
            patch(undo, self, "_is_attached", True)
            for index, layer in enumerate(self.layers):
                forward = functools.partial(self._forward, index, vars(layer).get("forward"))
                patch(undo, layer, "forward", forward)

    def _forward(self, index: int, own: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
        layer, recompute = self.layers[index], self._current
        repeated: Repeated = "nothing"
        if recompute is None:
            return _run_layer(layer, own, repeated, args, kwargs)
        count = layers_of_stage(recompute, len(self.layers), self.model_layers)
        if index < count and torch.is_grad_enabled():
            repeated = "all" if recompute.attention else "all but attention"
        if layer in self._whole:
            try:
                with torch._dynamo.config.patch(_WHOLE_LAYER_CONFIG):
                    return _compiled_layer()(layer, own, repeated, args, kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:  # raised before anything ran
                assert self._compile_in_parts is not None
                self._compile_in_parts(layer)
                cause = getattr(error, "inner_exception", error)  # if Inductor itself failed
                reason = str(cause).strip().partition("\n")[0]
                _log.warning(
                    "%s cannot be compiled as one graph (%s), so its parts are compiled one by one",
                    *(type(layer).__name__, reason),
                )
        return _run_layer(layer, own, repeated, args, kwargs)


def _run_layer(
    layer: nn.Module,
    own: Forward | None,
    repeated: Repeated,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`own` is a `forward` that was set on this one layer before the runner's."""

    def forward(*args: Any) -> Any:
        return own(*args, **kwargs) if own else type(layer).forward(layer, *args, **kwargs)

    if repeated == "nothing":
        return forward(*args)
    if repeated == "all":
        return checkpoint(forward, *args, use_reentrant=False)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=keep_attention)


@functools.cache
def _compiled_layer() -> Forward:
    """Layers of one structure share its graphs, since their weights are the graphs' inputs."""
    return _compile(_run_layer, fullgraph=True)


def _compile(function: Forward, *, fullgraph: bool = False) -> Forward:
    from torch._inductor.lowering import make_fallback  # importing Inductor takes seconds

    # Experts sort their tokens. Inductor leaves a sort of symbolic length to PyTorch anyway, but
    # first guards on that length, and so would compile again when a pack passes 32,767 picks.
    make_fallback(torch.ops.aten.sort.default, warn=False)
    return torch.compile(function, fullgraph=fullgraph, dynamic=True, options=_INDUCTOR_OPTIONS)


def _compile_parts(module: nn.Module, eager: set[nn.Module], undo: ExitStack) -> None:
    """Compile the largest submodules that hold none of the eager ones."""
    for child in module.children():
        if eager.isdisjoint(child.modules()) and type(child).forward is not nn.Module.forward:
            patch(undo, child, "forward", MethodType(_compile(_unbound(child.forward)), child))
        elif child not in eager:
            _compile_parts(child, eager, undo)


def _unbound(forward: Forward) -> Forward:
    """A function that takes the module, so that a deep copy of the model uses its own weights."""
    if isinstance(forward, MethodType):
        return forward.__func__
    return lambda _module, *args, **kwargs: forward(*args, **kwargs)


def _structure(layer: nn.Module) -> list[type]:
    return [type(module) for module in layer.modules()]
