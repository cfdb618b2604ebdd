"""The two kinds of output layer, as the chunked head runs them forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import linear

from .fast_paths import add_in_float32, can_add_in_float32

_TILE_ELEMENTS = 2**23  # of the weight's gradient, where a product cannot add into float32 itself

# Called once the logits have been overwritten with their gradient. It adds each parameter's
# gradient to its sum, which is None for a frozen one, and returns the inputs' gradient if asked to.
Backward = Callable[[Sequence[Tensor | None], bool], Tensor | None]


class OutputLayer(Protocol):
    """Makes `[rows, V]` logits from `[rows, H]` hidden states.

    Attributes:
        footprint: Roughly how many tensors of the logits' size it holds at once.
    """

    parameters: Sequence[Tensor]
    vocabulary: int
    footprint: int

    def cast(self, dtype: torch.dtype) -> OutputLayer:
        """The layer, ready to multiply any number of chunks in `dtype`."""

    def forward(self, inputs: Tensor, *, training: bool) -> tuple[Tensor, Backward]:
        """Contiguous logits that the caller may overwrite, and their backward if `training`."""


class LinearLayer:
    """`inputs @ weight.T + bias`, whose backward makes no temporary of the weight's size."""

    footprint = 1

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.parameters: Sequence[Tensor] = (weight,) if bias is None else (weight, bias)
        self.vocabulary = len(weight)

    def cast(self, dtype: torch.dtype) -> OutputLayer:
        return LinearLayer(*(parameter.to(dtype) for parameter in self.parameters))

    def forward(self, inputs: Tensor, *, training: bool) -> tuple[Tensor, Backward]:
        weight = self.parameters[0]
        inputs = inputs.to(weight.dtype)
        logits = linear(inputs, *self.parameters)

        def backward(sums: Sequence[Tensor | None], for_inputs: bool) -> Tensor | None:
            if sums[0] is not None:
                add_product(sums[0], logits.T, inputs)
            if len(sums) > 1 and sums[1] is not None:
                add_product(sums[1][:, None], logits.T, inputs.new_ones(len(inputs), 1))
            return logits @ weight if for_inputs else None

        return logits, backward


class OpaqueLayer:
    """Any other function, such as a layer with LoRA or quantized weights.

    Only its inputs and `parameters` get gradients.
    """

    footprint = 4

    def __init__(
        self, function: Callable[[Tensor], Tensor], parameters: Sequence[Tensor], vocabulary: int
    ) -> None:
        self._function, self.parameters, self.vocabulary = function, parameters, vocabulary

    def cast(self, dtype: torch.dtype) -> OutputLayer:
        return self  # autocast does that, if it is on

    def forward(self, inputs: Tensor, *, training: bool) -> tuple[Tensor, Backward]:
        with torch.set_grad_enabled(training):
            inputs = inputs.detach().requires_grad_(training)
            output = self._function(inputs)
        # A copy, because the layer's own backward may need its output.
        logits = output.detach().clone(memory_format=torch.contiguous_format)

        def backward(sums: Sequence[Tensor | None], for_inputs: bool) -> Tensor | None:
            pairs = zip(self.parameters, sums, strict=True)
            trained = {parameter: total for parameter, total in pairs if total is not None}
            with _without_hooks(trained):
                d_inputs, *parts = torch.autograd.grad(
                    output, [inputs, *trained], logits, materialize_grads=True
                )
            for total, part in zip(trained.values(), parts, strict=True):
                total += part
            return d_inputs if for_inputs else None

        return logits, backward


@contextmanager
def _without_hooks(parameters: Iterable[Tensor]) -> Iterator[None]:
    """A parameter's gradient hooks are to run once, when autograd gets the sum over all chunks."""
    with ExitStack() as restore:
        for hooks in filter(None, (parameter._backward_hooks for parameter in parameters)):
            restore.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may be wider than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif can_add_in_float32(total.device, left.dtype):
        add_in_float32(total, left, right)
    else:
        rows = max(_TILE_ELEMENTS // total.size(1), 1)
        for tile, factor in zip(total.split(rows), left.split(rows), strict=True):
            tile += factor @ right
