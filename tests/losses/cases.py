"""Inputs for the chunked head, and what whole logits and torch.distributions make of them."""

from dataclasses import dataclass

import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import linear

from trainer.losses.head import ChunkedHead, Distribution, Reader
from trainer.losses.output_layer import LinearLayer, OpaqueLayer

ALL = ("log_probs", "log_sum_exp", "entropy", "mean_logit", "log_sum_sq_probs", "correct")


@dataclass
class Case:
    """With `beta`, there is a teacher of another width, scale and cap."""

    names: tuple[str, ...] = ("loss",)
    bias: bool = False
    lora: bool = False
    frozen: tuple[str, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0
    beta: float | None = None
    targets_only: bool = False
    target_share: float = 0.6
    tokens: int = 23
    width: int = 6
    vocabulary: int = 50

    def make(self, dtype=torch.float64, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        tokens, width, vocabulary = self.tokens, self.width, self.vocabulary
        shapes = {"hidden": (tokens, width), "weight": (vocabulary, width)}
        shapes |= {"bias": (vocabulary,)} if self.bias else {}
        shapes |= {"down": (2, width), "up": (vocabulary, 2)} if self.lora else {}
        shapes |= {"taught": (tokens, 8), "teacher": (vocabulary, 8)}
        drawn = {n: torch.randn(shape, generator=generator) for n, shape in shapes.items()}
        drawn["hidden"] *= 2 / width**0.5
        self.tensors = {
            name: tensor.to(device, dtype).requires_grad_(name not in self.frozen)
            for name, tensor in drawn.items()
        }
        labels = torch.randint(vocabulary, (tokens,), generator=generator)
        labels[::3] = self._layer(drawn, drawn["hidden"]).argmax(1)[::3]
        unlabelled = torch.rand(tokens, generator=generator) >= self.target_share
        self.labels = labels.masked_fill(unlabelled, -100).to(device)
        self.rows = (~unlabelled).nonzero()[:, 0].to(device)
        return self

    @property
    def trained(self):
        skipped = {*self.frozen, "taught", "teacher"}
        return {name: tensor for name, tensor in self.tensors.items() if name not in skipped}

    def _layer(self, tensors, hidden):
        logits = linear(hidden, tensors["weight"], tensors.get("bias"))
        if self.lora:
            return logits + linear(linear(hidden, tensors["down"]), tensors["up"])
        return logits

    def read(self, **options):
        t = self.tensors
        layer = LinearLayer(t["weight"], t.get("bias"))
        if self.lora:
            parameters = [*layer.parameters, t["down"], t["up"]]
            layer = OpaqueLayer(lambda rows: self._layer(t, rows), parameters, self.vocabulary)
        teacher = None
        if self.beta is not None:
            teacher = Distribution(t["taught"], ChunkedHead(LinearLayer(t["teacher"]), 0.9, 7.0))
        reader = Reader(self.temperature, teacher, self.beta or 0, self.targets_only, **options)
        own = Distribution(t["hidden"], ChunkedHead(layer, self.scale, self.cap))
        read = reader.read(own, self.labels, self.rows, self.names)
        return {name: read[name] for name in self.names}

    def expected(self):
        """In float64, from logits that are rounded to the tensors' type, as the layer's are."""
        t, has_label = self.tensors, self.labels >= 0
        logits = self._layer(t, t["hidden"]).double() * self.scale
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        logits = logits / self.temperature
        own = Categorical(logits=logits)
        anywhere = has_label if self.targets_only else 1
        log_probs = own.log_prob(self.labels.clamp(min=0)) * has_label
        read = {
            "loss": -log_probs.sum(),
            "log_probs": log_probs,
            "log_sum_exp": logits.exp().sum(1).log() * anywhere,
            "entropy": own.entropy() * anywhere,
            "mean_logit": logits.mean(1) * anywhere,
            "log_sum_sq_probs": own.probs.square().sum(1).log() * anywhere,
            "correct": logits.argmax(1) == self.labels,
        }
        if (beta := self.beta) is not None:
            raw = linear(t["taught"], t["teacher"]).detach().double()
            taught = Categorical(logits=7 * torch.tanh(0.9 * raw / 7) / self.temperature)
            mixed = Categorical(probs=beta * taught.probs + (1 - beta) * own.probs)
            between = beta * kl_divergence(taught, mixed) + (1 - beta) * kl_divergence(own, mixed)
            ends = {0: kl_divergence(taught, own), 1: kl_divergence(own, taught)}
            read["divergence"] = ends.get(beta, between) * has_label
        return {name: read[name] for name in self.names}

    def gradients(self, read, names):
        """Of a sum in which each token of each of `names` has a weight of its own."""
        total = 0
        for number, name in enumerate(names):
            weights = torch.arange(read[name].numel(), device=self.labels.device) + number
            total = total + (read[name] * weights.double().cos() * 0.3).sum()
        found = torch.autograd.grad(total, [*self.trained.values()], retain_graph=True)
        return dict(zip(self.trained, found, strict=True))

    def check(self, tolerance, gradient_tolerance=None):
        """Values, and the gradients of the first name alone and of all names together."""
        ours, theirs = self.read(), self.expected()
        assert_close(ours, theirs, tolerance)
        for names in (self.names[:1], [name for name in self.names if name != "correct"]):
            found, expected = self.gradients(ours, names), self.gradients(theirs, names)
            assert_close(found, expected, gradient_tolerance or tolerance)


def assert_close(found, expected, tolerance):
    """Relative to each tensor's largest element."""
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():
        ours, theirs = found[name].detach().double(), theirs.detach().double()
        assert ours.shape == theirs.shape, name
        error, size = float((ours - theirs).abs().max()), float(theirs.abs().max())
        assert error <= tolerance * size, f"{name} is off by {error:.3g} of {size:.3g}"


CASES = {
    "loss": Case(),
    "every token a target": Case(target_share=1),
    "no target": Case(("loss", *ALL), bias=True, targets_only=True, target_share=0),
    "bias, scale and cap": Case(bias=True, scale=0.7, cap=3.0, temperature=1.3),
    "frozen head": Case(frozen=("weight",)),
    "only the head trains": Case(("log_probs",), frozen=("hidden",)),
    "lora": Case(lora=True, frozen=("weight",)),
    "lora readings": Case(ALL, lora=True, bias=True),
    "loss with metrics": Case(("loss", "entropy", "correct"), targets_only=True),
    "readings everywhere": Case(("loss", *ALL), scale=0.5, cap=2.0, temperature=0.7),
    "forward KL": Case(("divergence", "loss"), beta=0, temperature=2),
    "reverse KL": Case(("divergence", "entropy"), beta=1, targets_only=True),
    "Jensen-Shannon": Case(("divergence", *ALL), beta=0.3, cap=4.0),
}
