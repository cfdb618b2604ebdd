"""Plain transformers, in one process, on one document at a time."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

# Whatever the weights' type, transformers computes norms, rotary angles and routing in float32,
# where one rounding is 6e-8. A token's place in a tensor can change how such a step rounds.
TOLERANCE = 1e-6


class Reference:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float64, attn_implementation="sdpa", experts_implementation="eager"
        )
        for parameter in self.model.parameters():
            parameter.data = parameter.data.double()
        self.experts_used = set()
        self._routing = []
        for name, module in self.model.named_modules():
            if name.endswith("mlp.gate"):
                module.register_forward_hook(self._route)
            if name.endswith("mlp.experts"):
                module.register_forward_pre_hook(self._dispatch)

    def _route(self, gate, inputs, _output):
        self._routing.append(inputs[0].flatten(0, -2) @ gate.weight.T)

    def _dispatch(self, experts, inputs):
        self.experts_used |= {(experts, number) for number in inputs[1].flatten().tolist()}

    def log_probs(self, tokens, mask):
        """Of each supervised token."""
        tokens, self._routing = torch.tensor(tokens), []
        logits = self.model(input_ids=tokens[None], use_cache=False).logits[0]
        return -F.cross_entropy(logits[:-1], tokens[1:], reduction="none")[torch.tensor(mask)[1:]]

    def step(self, documents, *, packs=None, balance=0.0, z=0.0):
        """The logged values and the raw gradients. `packs` asks for `aux_loss` over those."""
        losses, routing = [], []
        for document in documents:
            losses.append(-self.log_probs(*document))
            routing.append(self._routing)
        total = torch.cat(losses).mean()
        logged = {"loss": total}
        if layers := len(routing[0]):
            count = sum(len(tokens) for tokens, _ in documents) * layers
            logged |= {"load_balancing_loss": 0, "z_loss": 0}
            for stretch in packs or [[index] for index in range(len(documents))]:
                for layer in range(layers):
                    logits = torch.cat([routing[index][layer] for index in stretch])
                    logged["load_balancing_loss"] += self._switch(logits) * len(logits) / count
                    logged["z_loss"] += logits.logsumexp(-1).square().sum() / count
            routers = balance * logged["load_balancing_loss"] + z * logged["z_loss"]
            total = total + layers * routers
        names, weights = zip(*self.model.named_parameters(), strict=True)
        gradients = dict(zip(names, torch.autograd.grad(total, weights), strict=True))
        return {name: value.item() for name, value in logged.items()}, gradients

    def _switch(self, logits):
        config, experts = self.model.config, logits.shape[1]
        scores = logits.sigmoid() if config.model_type == "deepseek_v3" else logits.exp()
        scores = scores / scores.sum(1, keepdim=True)
        picks = scores.topk(config.num_experts_per_tok).indices.flatten()
        return experts * (picks.bincount(minlength=experts).double() / len(picks)) @ scores.mean(0)


def assert_close(ours, expected, tolerance=TOLERANCE):
    """Tensors by name, each relative to its largest entry."""
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (ours[name] - tensor).abs().max() <= tolerance * tensor.abs().max(), name
