"""What the trainer asks of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from scheduler_service.costs import ModelShape
from scheduler_service.costs.settings import Lora, Settings
from scheduler_service.data.visuals import BarePlaceholders
from scheduler_service.planning import Topology

from ...agreement import Agreement
from ...attention import AttentionLayer
from ...groups import CpGroups
from ...loader.packing import PackedMicrobatch
from ..parallel.mesh import Mesh


class LanguageModel(nn.Module):
    """One pipeline stage of a causal language model; without a pipeline, all of it.

    Attributes:
        loss_weights: Every term of the whole model's objective, and its weight there.
        settings: The job's, without any fast path that failed its check.
        hidden_size: The width of what stages exchange.
        attention_layers: Each kind, unless all are the full attention that the shape describes.
        optional_parameters: Those that a step may not use, as one without images a vision tower's.
    """

    loss_weights: Mapping[str, float]
    settings: Settings
    hidden_size: int
    attention_layers: Sequence[AttentionLayer] = ()
    optional_parameters: Sequence[nn.Parameter] = ()

    def forward(
        self, microbatch: PackedMicrobatch, hidden: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """The input for the next stage, if there is one, and this rank's sum of each loss term.

        The trainer divides each sum by the step's global count: of targets for a cross-entropy,
        and of tokens for a router's loss. Beside the sums, the last stage may give `TOKEN_LOSSES`,
        with an entry for each of the microbatch's tokens.
        """
        raise NotImplementedError

    def export(self, folder: Path, finish: Callable[[Path], None] | None = None) -> None:
        """Write the model for use elsewhere. Every rank calls it.

        On rank 0, `finish` may edit the finished files before they take their place.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class BuildContext:
    """What building a model needs to know of its job."""

    mesh: Mesh
    topology: Topology
    groups: CpGroups
    agreement: Agreement
    longest_sample: int


class Blueprint(Protocol):
    """What is known of a model before its weights are loaded."""

    @property
    def shape(self) -> ModelShape: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def mtp_depths(self) -> int: ...

    @property
    def lora(self) -> Lora | None:
        """The adapters that train, also where `--model` and no flag asked for them."""

    @property
    def bare_placeholders(self) -> BarePlaceholders: ...

    def load_processor(self) -> Any:
        """The processor of its images, or None unless the job has a vision tower."""

    def identity(self) -> Mapping[str, Any]:
        """JSON that is equal for two models if one can load the other's checkpoints."""

    def build(self, context: BuildContext) -> LanguageModel:
        """This rank's part, sharded and on its device. Collective over the world."""
