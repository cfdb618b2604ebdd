"""What each layer of a decoder is made of, as far as time and memory depend on it."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler_service.costs.settings import Lora

# On what a layer saves for backward, for the small tensors that are not counted. Without recompute,
# any error in that count is multiplied by the number of layers.
SAVED_MARGIN = 1.03


@dataclass(frozen=True)
class Linear:
    """A projection, under its name in transformers.

    Attributes:
        shares_input: Whether an earlier projection of the layer reads the same tensor.
    """

    name: str
    inputs: int
    outputs: int
    shares_input: bool = False

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    def is_adapted(self, lora: Lora) -> bool:
        targets = {target.rpartition(".")[2] for target in lora.target_modules}
        return not targets or bool(targets & {self.name, "all-linear"})


@dataclass(frozen=True)
class Attention:
    """Causal attention. With a `window`, a query sees at most that many keys."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def output_width(self) -> int:
        return self.heads * self.value_dim

    def kv_width(self, tensor: int = 1) -> int:
        """A token's keys and values on one tensor peer, which holds whole heads."""
        return -(-self.kv_heads // tensor) * (self.head_dim + self.value_dim)


@dataclass(frozen=True)
class Recurrence:
    """A convolution of `taps` over `channels`, then a scan that carries `state` values."""

    channels: int
    taps: int
    state: int


@dataclass(frozen=True)
class Experts:
    """`count` MLPs from `inputs` to `width` and back, of which a token visits `picked`.

    Attributes:
        clamped: Whether the gate is gpt-oss's, whose steps keep three more tensors for backward.
    """

    count: int
    picked: int
    inputs: int
    width: int
    gated: bool
    router: int
    clamped: bool = False

    @property
    def each(self) -> int:
        return (3 if self.gated else 2) * self.inputs * self.width


@dataclass(frozen=True)
class Layer:
    """One block, the unit that is recomputed and that FSDP gathers.

    Attributes:
        normalized: Values of a token that pass through a norm.
        inner: Values of a token that activation functions and gates keep for backward.
        ends_in_linear: Whether the last projection's result goes straight to the residual.
    """

    linears: tuple[Linear, ...] = ()
    attention: Attention | None = None
    recurrence: Recurrence | None = None
    experts: Experts | None = None
    normalized: int = 0
    inner: int = 0
    ends_in_linear: bool = True

    def __add__(self, later: Layer) -> Layer:
        return Layer(
            self.linears + later.linears,
            self.attention or later.attention,
            self.recurrence or later.recurrence,
            self.experts or later.experts,
            self.normalized + later.normalized,
            self.inner + later.inner,
            later.ends_in_linear,
        )

    @property
    def dense_parameters(self) -> int:
        """Norms and biases are left out: they are under a thousandth of a real model."""
        taps = self.recurrence.channels * self.recurrence.taps if self.recurrence else 0
        router = self.experts.router if self.experts else 0
        return sum(linear.size for linear in self.linears) + taps + router

    @property
    def expert_parameters(self) -> int:
        return self.experts.count * self.experts.each if self.experts else 0

    @property
    def active_parameters(self) -> int:
        routed = self.experts.picked * self.experts.each if self.experts else 0
        return self.dense_parameters + routed

    def adapter_parameters(self, lora: Lora) -> int:
        adapted = (linear for linear in self.linears if linear.is_adapted(lora))
        return lora.rank * sum(linear.inputs + linear.outputs for linear in adapted)


@dataclass(frozen=True)
class Decoder:
    """The layers, between an embedding and a head that may be `tied` to it.

    Attributes:
        wide_norms: Whether norms apply their weight in float32.
    """

    layers: tuple[Layer, ...]
    hidden_size: int
    vocab_size: int
    tied: bool
    wide_norms: bool = False

    @property
    def head_parameters(self) -> int:
        return self.hidden_size * self.vocab_size

    @property
    def outer_parameters(self) -> int:
        return self.head_parameters * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        inner = sum(layer.dense_parameters + layer.expert_parameters for layer in self.layers)
        return self.outer_parameters + inner

    @property
    def active_parameters(self) -> int:
        return self.head_parameters + sum(layer.active_parameters for layer in self.layers)
