"""Compares a fast or distributed computation with a plain one, for every start-up check.

difference = compare_functions(fused_norm, plain_norm, {"input": x, "weight": w}, KERNEL)
if not difference.passed:
    log.warning("the fused norm is not used: %s", difference)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

_TILE_ROWS = 64  # no GPU kernel that we call has a smaller tile

Function = Callable[..., Tensor | Mapping[str, Tensor]]


# Each measure gives a relative error from two tensors of one shape, `[rows, columns]`: the
# difference from the reference, and the reference.
def _norm(error: Tensor, reference: Tensor) -> Tensor:
    return _ratio(error.norm(), reference.norm())


def _largest_element(error: Tensor, reference: Tensor) -> Tensor:
    return _ratio(error.abs().max(), reference.abs().max())


def _median_row(error: Tensor, reference: Tensor) -> Tensor:
    """For mixtures of experts, where rounding sends a few tokens to other experts."""
    return _ratio(error.norm(dim=1), reference.norm(dim=1)).median()


def _worst_row(error: Tensor, reference: Tensor) -> Tensor:
    return _ratio(error.norm(dim=1), reference.norm(dim=1)).max()


def _worst_tile(error: Tensor, reference: Tensor) -> Tensor:
    """`_norm` of the whole or of its worst tile of rows, so that right tiles hide no wrong one."""
    padding = (0, 0, 0, -len(error) % _TILE_ROWS)
    errors, sizes = (
        pad(each, padding).reshape(-1, _TILE_ROWS * each.size(1)).norm(dim=1)
        for each in (error, reference)
    )
    # A tile whose true values are about 0 holds only rounding, so it is held to the median's size.
    return _ratio(errors, sizes.maximum(sizes.quantile(0.5))).max().maximum(_norm(error, reference))


def _ratio(error: Tensor, size: Tensor) -> Tensor:
    return error / size.clamp(min=1e-30)


@dataclass(frozen=True)
class Tolerance:
    """Allows a relative error of `least`, or of `roundings` machine epsilons if that is more."""

    measure: Callable[[Tensor, Tensor], Tensor]
    least: float
    roundings: float = 0


# A kernel in bfloat16 is off by about 1% if it is right, and by tens if its mask or layout is not.
KERNEL = Tolerance(_worst_tile, 0.05)
ACCUMULATION = Tolerance(_worst_row, 1e-5, roundings=2)  # of a block into the ring's totals
RECURRENT_KERNEL = Tolerance(_norm, 0.03)
BROKEN_RECURRENT_KERNEL = Tolerance(_norm, 0.1)  # no rounding explains more
# `dyncp.check`, by the type that attention runs in.
EXACT_ATTENTION = {
    torch.float64: Tolerance(_largest_element, 1e-9),
    torch.bfloat16: Tolerance(_largest_element, 0.03),
}
# A model's logits on a pack. The second also applies to dense models in float32 or wider.
LOGITS = Tolerance(_median_row, 1e-4, roundings=8)
EVERY_LOGIT_ROW = Tolerance(_worst_row, 1e-3)
LOSS = Tolerance(_norm, 1e-4, roundings=4)
# One kind of parameter in a transformed model, with a row for each layer. In pretrained models,
# right bfloat16 or FP8 arithmetic moves single layers' gradients by far more than the median.
GRADIENTS = Tolerance(_median_row, 1e-3, roundings=48)
FP8_PRODUCT = Tolerance(_norm, 0.1)
IDENTICAL = Tolerance(_largest_element, 0.0)


@dataclass(frozen=True)
class Difference:
    """How far one named result is from its reference. Its text completes a message to the user."""

    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        if math.isinf(self.error):
            return f"its {self.name} is not finite, or has the wrong shape"
        return (
            f"its {self.name} differs from the reference by {100 * self.error:.3g}%, where "
            f"{100 * self.limit:.3g}% is allowed"
        )


def compare(
    name: str, found: Tensor, expected: Tensor, tolerance: Tolerance, epsilon: float = 0.0
) -> Difference:
    """`epsilon` is the machine epsilon of the narrowest type that the computation used."""
    limit = max(tolerance.least, tolerance.roundings * epsilon)
    if found.shape != expected.shape or not (found.isfinite().all() and expected.isfinite().all()):
        return Difference(name, math.inf, limit)
    if not found.numel():
        return Difference(name, 0.0, limit)
    wide = torch.promote_types(expected.dtype, torch.float32)
    reference = expected.detach().to(wide).reshape(len(expected) if expected.dim() else 1, -1)
    error = found.detach().to(reference).reshape_as(reference) - reference
    return Difference(name, float(tolerance.measure(error, reference)), limit)


def worst(differences: Iterable[Difference]) -> Difference:
    """The first that fails, since later ones tend to follow from it, or else the largest.

    It consumes them all, so that ranks that compute them together stay in step.
    """
    listed = list(differences)
    failed = (each for each in listed if not each.passed)
    return next(failed, max(listed, key=lambda each: each.error))


def compare_functions(
    fast: Function, plain: Function, inputs: Mapping[str, Tensor], tolerance: Tolerance
) -> Difference:
    """The worst difference in two functions' results, and in the gradients of their inputs.

    Each function takes its own copies of `inputs` by position, so it may overwrite them, and
    returns a tensor or a mapping of names to tensors. Floating-point inputs get gradients.
    """
    expected, found = _differentiate(plain, inputs), _differentiate(fast, inputs)
    return worst(compare(name, found[name], expected[name], tolerance) for name in expected)


@torch.enable_grad()
def _differentiate(function: Function, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    leaves = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in inputs.items()}
    returned = function(*(leaf.clone() for leaf in leaves.values()))
    results = {"output": returned} if isinstance(returned, Tensor) else dict(returned)
    outputs = [results[name] for name in sorted(results) if results[name].requires_grad]
    wanted = {f"{name} gradient": leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if not outputs:
        return results | {name: torch.zeros_like(leaf) for name, leaf in wanted.items()}
    # Drawn in bfloat16, so that functions of different precision get the very same numbers.
    generator = torch.Generator().manual_seed(0)
    upstream = [
        torch.randn(each.shape, generator=generator, device="cpu").bfloat16().to(each)
        for each in outputs
    ]
    gradients = torch.autograd.grad(outputs, [*wanted.values()], upstream, materialize_grads=True)
    return results | dict(zip(wanted, gradients, strict=True))


def sampler(device: torch.device) -> Callable[..., Tensor]:
    """Returns `sample(dtype, *shape)`, which draws the same normal values in every check."""
    generator = torch.Generator(device).manual_seed(0)  # leaves the user's seed alone
    return lambda dtype, *shape: torch.randn(shape, generator=generator, dtype=dtype, device=device)
