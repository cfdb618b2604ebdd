"""Compares a model's loss and gradients before and after it is transformed, in little memory."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .compare import GRADIENTS, LOSS, Difference, compare, worst
from .loader.packing import PackedMicrobatch
from .sharding import local, reshard, sharded_modules

_SKETCH_SIZE = 1021  # a prime, so that it lines up with no weight's rows
_RARE = "the parameters that few layers have"


class Baseline:
    """The loss and the gradients of one microbatch, as the model gives them when this is made."""

    def __init__(
        self, model: nn.Module, loss: Callable[[PackedMicrobatch], Tensor], pack: PackedMicrobatch
    ) -> None:
        self._model, self._loss, self._device = model, loss, pack.tokens.device
        self._expected = self._loss_and_gradients(pack)

    def compare(self, microbatch: PackedMicrobatch, epsilon: float) -> Difference:
        """The model as it is now, on the same samples. The microbatch's recompute may differ."""
        loss, gradients = self._loss_and_gradients(microbatch)
        plain_loss, plain = self._expected
        found = [compare("loss", loss, plain_loss, LOSS, epsilon)]
        # A gradient that is really 0, as a key bias's may be, consists of rounding. So every
        # gradient is compared as if it had a further element of a tenth of the usual norm.
        norms = torch.cat([each.norm(dim=1) for each in plain.values()])
        floor = norms[norms > 0].median().nan_to_num(1.0).item() / 10
        for kind in plain:
            pair = (pad(each[kind], (0, 1), value=floor) for each in (gradients, plain))
            found.append(compare(f"gradient of {kind}", next(pair), next(pair), GRADIENTS, epsilon))
        return worst(found)

    def run_other_modes(self, microbatches: Sequence[PackedMicrobatch]) -> None:
        """Runs as validation and as dropout will, so that neither compiles in mid-run."""
        with leaving_no_trace(self._model, self._device, training=False), torch.no_grad():
            self._loss(microbatches[0])
        for microbatch in microbatches if _dropouts(self._model) else ():
            self._loss_and_gradients(microbatch, with_dropout=True)

    def _loss_and_gradients(
        self, microbatch: PackedMicrobatch, *, with_dropout: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """For each kind of parameter, a sketch of this rank's gradient in each layer."""
        model, sketches = self._model, defaultdict(list)
        with leaving_no_trace(model, self._device, training=True), torch.enable_grad():
            for module in _dropouts(model):  # compiled code would draw other random numbers
                module.train(with_dropout)
            loss = self._loss(microbatch)
            if loss.requires_grad:
                loss.backward()
            for kind, parameter in zip(_kinds(model), model.parameters(), strict=True):
                sketches[kind].append(_sketch(parameter.grad))
        return loss.detach(), {kind: torch.stack(each) for kind, each in sketches.items()}


def _dropouts(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Dropout) and module.p]


def _kinds(model: nn.Module) -> list[str]:
    """Each parameter's name without its layer's number.

    The check takes a median over each kind, so kinds with too few members are pooled.
    """
    kinds = [re.sub(r"\.\d+", ".*", name) for name, _ in model.named_parameters()]
    counts = Counter(kinds)
    return [kind if counts[kind] > 3 or max(counts.values()) <= 3 else _RARE for kind in kinds]


def _sketch(gradient: Tensor | None) -> Tensor:
    """Folds a gradient into `_SKETCH_SIZE` sums, so that the check keeps no copy of it."""
    values = torch.zeros(0) if gradient is None else local(gradient).flatten()
    rows = pad(values, (0, -len(values) % _SKETCH_SIZE)).view(-1, _SKETCH_SIZE)
    return rows.sum(0, dtype=torch.float32).cpu()


@contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device, *, training: bool) -> Iterator[None]:
    """For a check's pass: restores modes, gradients and random state, and reshards the weights."""
    shards: list[Any] = sharded_modules(model)
    reshard(model)
    modes = {module: module.training for module in model.modules()}
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.train(training).zero_grad()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    except Exception:
        model.zero_grad()  # a backward that broke off has left gradients on the gathered weights
        with suppress(IndexError, AttributeError):  # not sharded, not yet run, or an older torch
            shards[0].reset_iter_state()
        raise
    finally:
        reshard(model)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for module, mode in modes.items():
            module.training = mode
