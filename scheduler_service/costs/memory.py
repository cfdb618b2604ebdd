"""The memory of one GPU at the fullest moment of a training step."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from scheduler_service.costs.layers import SAVED_MARGIN, Layer
from scheduler_service.costs.settings import is_fused
from scheduler_service.costs.setup import Setup, Weights
from scheduler_service.planning import Recompute
from scheduler_service.planning.recompute import layers_of_stage

USABLE_SHARE = 0.9  # the rest is for the driver, fragmentation and this estimate's error
_COMMUNICATOR_BYTES = 2**29
_EXPERT_IMBALANCE = 1.2  # the tokens that a rank's experts get, over an even share
# How many logits the trainer's head holds at a time, and how many of those it widens to float32.
# On a GPU its kernel works in place.
_CHUNK_LOGITS = {"gpu": 2**29, "cpu": 2**26}
_WIDENED_LOGITS = {"gpu": 0, "cpu": 2**22}


@dataclass(frozen=True)
class Memory:
    """Bytes by part.

    Attributes:
        weights: Master weights, and their copies in the compute type.
        gradients: Also those on their way to being reduced.
        optimizer: Adam's moments.
        activations: What forward keeps of a full microbatch, and one layer's backward. With a
            teacher, also what it leaves for the loss, and its forward if that is the fuller moment.
        ring: Keys, values and their gradients in flight, beyond the room that the MLP has freed.
        head: The loss's logits and gradients, beyond the room that a layer's backward uses later.
        communicators: NCCL's buffers, which lie outside PyTorch's allocator.
    """

    weights: int
    gradients: int
    optimizer: int
    activations: int
    ring: int
    head: int
    communicators: int

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


def usable_bytes(setup: Setup) -> int:
    return int(USABLE_SHARE * setup.hardware.memory_bytes)


def fits(setup: Setup) -> bool:
    return memory_of(setup).total_bytes <= usable_bytes(setup)


def memory_of(setup: Setup, recompute: Recompute | None = None, tokens: int = 0) -> Memory:
    """With a pack that fills the token budget. Of a pipeline, the fullest stage.

    `recompute` and `tokens` describe another microbatch, which has that many tokens on each rank.
    """
    recompute, tokens = recompute or setup.recompute, tokens or setup.topology.max_tokens_per_rank
    peaks = (stage.memory(recompute, tokens, stage.in_flight) for stage in fullest_stages(setup))
    return max(peaks, key=lambda memory: memory.total_bytes)


def fullest_stages(setup: Setup) -> list[StageMemory]:
    """The first pipeline stage, which holds most microbatches, and the last, with the head."""
    layers, stages = setup.shape.described().layers, setup.settings.pipeline
    per_stage = -(-len(layers) // stages)
    last = StageMemory(setup, layers[-per_stage:], in_flight=1, has_head=True)
    if stages == 1:
        return [last]
    return [StageMemory(setup, layers[:per_stage], in_flight=stages, has_head=False), last]


class StageMemory:
    """The layers of one pipeline stage, or of the whole model.

    What does not depend on the microbatch is worked out once, as budgets are found by bisection.
    """

    def __init__(self, setup: Setup, layers: Sequence[Layer], *, in_flight: int, has_head: bool):
        self._setup, self._count, self._has_head = setup, len(layers), has_head
        self.in_flight = in_flight
        kinds = set(layers)
        groups = [setup.outer_weights(), *(w for layer in layers for w in setup.weights_of(layer))]
        groups += setup.tower_weights()
        trained = sum(w.size / w.shards for w in groups if w.trained) * setup.master_bytes
        self._lasting = {
            "weights": int(_weights(setup, groups, kinds)),
            "gradients": int(_gradients(setup, groups)),
            "optimizer": int(2 * trained),
            "communicators": _communicators(setup),
        }
        self._gathered = _gathered_layers(setup, kinds)
        self._stand_in = _stand_in(setup)
        self._ring = max(_ring(setup, layer) for layer in kinds)
        self._backwards = [(_saved(setup, layer), *_backward(setup, layer)) for layer in kinds]
        # Bytes for each token, summed over the first 0, 1, 2, ... layers.
        self._saved = [0, *accumulate(_saved(setup, layer) for layer in layers)]
        self._checkpoints = {
            again: [0, *accumulate(_checkpoint(setup, layer, again) for layer in layers)]
            for again in (False, True)
        }

    def repeated(self, recompute: Recompute) -> int:
        return layers_of_stage(recompute, self._count, self._setup.shape.layers)

    def kept(self, recompute: Recompute) -> float:
        """For each token, from the end of forward to the start of backward."""
        repeated = self.repeated(recompute)
        return self._checkpoints[recompute.attention][repeated] + self._unrepeated(repeated)

    def memory(self, recompute: Recompute, tokens: int, microbatches: int = 1) -> Memory:
        repeated, kept = self.repeated(recompute), self.kept(recompute) * microbatches * tokens
        # A repeated layer saves its activations anew, into the room that later layers have freed.
        freed = self._unrepeated(repeated)
        backward = max(
            (per_token + (max(saved - freed, 0) if repeated else 0)) * tokens + fixed
            for saved, per_token, fixed in self._backwards
        )
        during, at_end = _outer_gradients(self._setup)
        # No layer is gathered while the head runs, but the last one's buffer may still be held.
        loss = _head(self._setup, tokens) - backward - self._gathered / 2
        teacher_keeps, teacher_peak = _teacher(self._setup, tokens)
        activations = int(kept + backward + teacher_keeps + self._stand_in)
        head = max(loss, during, at_end - activations) if self._has_head else 0
        return Memory(
            activations=int(max(activations, teacher_peak - head)),
            ring=int(self._ring * tokens),
            head=int(head),
            **self._lasting,
        )

    def without_ring(self, recompute: Recompute, tokens: int) -> int:
        """The bytes of one microbatch, less the ring's: a full pack may run on a single rank."""
        memory = self.memory(recompute, tokens)
        return memory.total_bytes - memory.ring

    def _unrepeated(self, repeated: int) -> float:
        return self._saved[-1] - self._saved[repeated]


def _count(groups: Iterable[Weights]) -> float:
    return sum(weights.size for weights in groups)


def _weights(setup: Setup, groups: Sequence[Weights], kinds: Iterable[Layer]) -> float:
    compute, master, sharding = setup.compute_bytes, setup.master_bytes, setup.settings.sharding
    stored = sum((master if w.trained else compute) * w.size / w.shards for w in groups)
    if sharding == "none":  # autocast copies each matrix
        return stored + (compute < master) * compute * _count(w for w in groups[1:] if w.trained)
    if sharding == "optimizer":
        return stored + compute * _count(groups)
    outer = groups[0].size + (setup.tower.outer_parameters if setup.tower else 0)
    return stored + compute * outer + _gathered_layers(setup, kinds)


def _gathered_layers(setup: Setup, kinds: Iterable[Layer]) -> float:
    """FSDP holds the layer that runs, and the next."""
    if not setup.settings.gathers_every_microbatch:
        return 0
    return 2 * setup.compute_bytes * max(_count(setup.weights_of(layer)) for layer in kinds)


def _gradients(setup: Setup, groups: Sequence[Weights]) -> float:
    whole = setup.settings.sharding == "optimizer"  # summed over microbatches, then reduced
    trained = (w.size / (1 if whole else w.shards) for w in groups if w.trained)
    return setup.master_bytes * sum(trained)


def residual_bytes(setup: Setup) -> int:
    """Autocast leaves the residual stream in the type of the embedding."""
    is_narrow = setup.narrow_weights or setup.settings.lora or setup.settings.sharding != "none"
    return setup.compute_bytes if is_narrow else setup.master_bytes


def _checkpoint(setup: Setup, layer: Layer, repeats_attention: bool) -> float:
    """For each token, what a repeated layer keeps: its input, and perhaps attention's results."""
    settings, hidden = setup.settings, setup.shape.described().hidden_size
    kept = hidden * residual_bytes(setup) / settings.sample_multiple
    if (attention := layer.attention) and not repeats_attention:
        output = attention.output_width * setup.compute_bytes
        log_sum_exp = attention.heads * setup.master_bytes
        kept += (output + log_sum_exp) / settings.tensor
    return kept


def _saved(setup: Setup, layer: Layer) -> float:
    """For each token, what autograd saves in one layer."""
    settings, lora = setup.settings, setup.settings.lora
    compute, residual = setup.compute_bytes, residual_bytes(setup)
    hidden, peers = setup.shape.described().hidden_size, settings.sample_multiple
    # A norm keeps its input in float32, and its result for the gradient of its own weight.
    result = setup.master_bytes if setup.shape.described().wide_norms else residual
    norms = layer.normalized * (setup.master_bytes + (0 if lora else result)) / peers
    whole, split = 0.0, float(layer.inner)
    if is_fused(settings) and not layer.recurrence:
        # The two norms of the residual stream keep only their input, and a gated MLP computes its
        # activation again. More may be fused, but that depends on the model.
        each = norms / layer.normalized - residual / peers if layer.normalized else 0
        norms -= min(layer.normalized, 2 * hidden) * each
        split -= sum(
            n.outputs for n in layer.linears if n.name == "gate_proj" and not layer.experts
        )
    attention = layer.attention
    if attention:
        split += attention.query_width + attention.output_width + attention.kv_width()
    for linear in layer.linears:
        adapted = lora is not None and linear.is_adapted(lora)
        # Autocast copies an input for each of its readers.
        is_own = not linear.shares_input or residual > compute
        is_attended = attention is not None and linear.name == "o_proj"
        if (adapted or not lora) and is_own and not is_attended:
            if linear.inputs == hidden:
                whole += linear.inputs
            else:
                split += linear.inputs
        whole += lora.rank if lora and adapted else 0
    routed = 0.0
    if experts := layer.experts:
        # An expert's input, and its output both in the experts' order and in the tokens'.
        tensors = 7 if experts.clamped else 4 if experts.gated else 2
        routed = experts.picked * (3 * experts.inputs + tensors * experts.width)
        if settings.expert > 1:  # the outputs, once more, on the rank that they return to
            routed = _EXPERT_IMBALANCE * routed + experts.picked * experts.inputs
        routed += hidden + 2 * experts.count
    return SAVED_MARGIN * (norms + compute * (whole + split / settings.tensor + routed / peers))


def _backward(setup: Setup, layer: Layer) -> tuple[float, float]:
    """What one layer's backward takes for a while: bytes for each token, and for its weights."""
    settings, compute = setup.settings, setup.compute_bytes
    widths = [linear.outputs / settings.tensor for linear in layer.linears]
    if experts := layer.experts:
        widths.append(experts.picked * max(experts.inputs, experts.width))
    hidden = setup.shape.described().hidden_size
    per_token = 2 * compute * max(widths) + 2 * hidden * residual_bytes(setup)
    trained = _count(weights for weights in setup.weights_of(layer) if weights.trained)
    reducing = setup.master_bytes if settings.gathers_every_microbatch else 0
    return per_token, trained * (compute + reducing)


def _ring(setup: Setup, layer: Layer) -> float:
    """For each token: the buffers that keys, values and their gradients travel in.

    A pack that shares prefixes sums blocks as a ring does, also on one rank, and nearly all of its
    queries may be gathered for one block.

    They exist only during attention, when the layer's MLP holds nothing, and first take its room.
    """
    attention, topology, shares = layer.attention, setup.topology, setup.settings.share_prefixes
    has_ring = topology.cp_sizes[-1] > 1
    if attention is None or not (has_ring or shares):
        return 0
    keys, sums = (5, 5) if topology.is_two_level else (2, 3) if has_ring else (0, 1)
    tensor, master, compute = setup.settings.tensor, setup.master_bytes, setup.compute_bytes
    buffers: float = attention.kv_width(tensor) * ((keys + shares) * compute + sums * master)
    if shares:  # the queries' summed gradient; the gathered queries, outputs and their gradients
        queries = attention.query_width * (master + compute) + 2 * attention.output_width * compute
        buffers += queries / tensor
    # Even a fused MLP saves its first projections' results and its last one's input.
    mlp = sum(n.outputs for n in layer.linears if n.name in ("gate_proj", "up_proj"))
    mlp += sum(n.inputs for n in layer.linears if n.name == "down_proj" and not setup.settings.lora)
    if experts := layer.experts:
        mlp += experts.picked * (experts.inputs + experts.width)
    return max(buffers - mlp * setup.compute_bytes / tensor, 0)


def _head(setup: Setup, tokens_per_rank: int) -> float:
    """If every token is a target. Prompts get no logits, but no microbatch is sure to have any."""
    decoder, compute, master = setup.shape.described(), setup.compute_bytes, setup.master_bytes
    tokens = tokens_per_rank / setup.settings.sample_multiple
    device, whole = "gpu" if setup.hardware.kernel_flops else "cpu", tokens * decoder.vocab_size
    logits = min(_CHUNK_LOGITS[device], whole) * compute
    # Their log-softmax, its gradient, and their own gradient.
    logits += min(_WIDENED_LOGITS[device], whole) * 3 * master
    # The last norm's input and result, the head's input, its rows with targets and their gradient.
    # That norm's backward then holds six such tensors in float32.
    states = tokens * decoder.hidden_size * max(master + 4 * residual_bytes(setup), 6 * master)
    # The routers' losses are computed beside the head, from each sparse layer's logits.
    experts = sum(layer.experts.count for layer in decoder.layers if layer.experts)
    states += tokens * experts * (compute + 3 * master) / setup.settings.pipeline
    if setup.settings.lora:
        return logits + states
    gradient = decoder.head_parameters * master
    narrow = decoder.head_parameters * compute * (compute < master)
    if setup.settings.sharding == "none":  # autocast's copy of the weight, and the head's own
        return states + gradient + logits + 2 * narrow
    return states + gradient + max(logits, narrow)  # in backward, FSDP takes a narrow gradient


def _teacher(setup: Setup, tokens: int) -> tuple[float, float]:
    """What a teacher keeps for the loss, and the peak of its forward, which precedes the student's.

    It keeps its last hidden states, their rows with targets, and its head in the compute type.
    Without gradients, a layer holds less than it would save for backward, and frees it at its end.
    """
    if setup.teacher is None or (decoder := setup.teacher.decoder) is None:
        return 0, 0
    settings = replace(setup.settings, lora=None, compile=False, liger=False)
    own = replace(setup, shape=setup.teacher, settings=settings, narrow_weights=False)
    states = tokens * decoder.hidden_size * residual_bytes(own)
    head = decoder.head_parameters * own.compute_bytes * (own.compute_bytes < own.master_bytes)
    widest = max(_saved(own, layer) + _ring(own, layer) for layer in set(decoder.layers))
    return 2 * states + head, states + tokens * widest


def _outer_gradients(setup: Setup) -> tuple[float, float]:
    """The head's whole gradient during backward, and the embedding's at its reduction.

    An untied head is reduced and freed first, so the layers' backward finds none of it.
    """
    if setup.settings.lora or not setup.settings.gathers_every_microbatch:
        return 0, 0
    decoder, compute = setup.shape.described(), setup.compute_bytes
    matrix = decoder.head_parameters
    return matrix * compute * decoder.tied, matrix * (compute + setup.master_bytes)


def _stand_in(setup: Setup) -> float:
    """A rank whose tokens fill its budget may have to run the tower on a stand-in image too."""
    if (tower := setup.tower) is None or setup.settings.vision_tower == "frozen":
        return 0
    each = tower.patch_bytes(setup.settings, setup.compute_bytes, residual_bytes(setup))
    return tower.stand_in_patches * each


def _communicators(setup: Setup) -> int:
    """One for each CP size, the world and each other axis, and one more for laps in a node."""
    settings, topology = setup.settings, setup.topology
    if not setup.hardware.kernel_flops or topology.ranks * settings.tensor * settings.pipeline == 1:
        return 0
    count = 1 + sum(size > 1 for size in (*topology.cp_sizes, settings.tensor, settings.pipeline))
    count += 2 * (settings.expert > 1) + 2 * (settings.sharding == "hybrid")
    count += topology.is_two_level
    return count * _COMMUNICATOR_BYTES
