"""Which token budget, sharding and recompute fit a GPU."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from scheduler_service.costs.hardware import GIB
from scheduler_service.costs.memory import (
    StageMemory,
    fits,
    fullest_stages,
    residual_bytes,
    usable_bytes,
)
from scheduler_service.costs.settings import SHARDING_FLAGS, RecomputePolicy, Sharding, with_policy
from scheduler_service.costs.setup import Setup
from scheduler_service.errors import InputError
from scheduler_service.planning import Recompute

# Multiples of every padding unit in use. A pack beyond the last would only lengthen a round.
BUDGETS = range(1024, 2**18 + 1, 1024)
NO_REMEDY = "no number of ranks is enough without larger GPUs, or tensor or expert parallelism"
_MOST_RANKS = 2**14
# The estimate for full recompute adds up buffers of backward that never all exist at once, so it is
# looser than that of the other choices. They get the memory of this share of its token budget.
_SHARE_OF_FULL_BUDGET = 0.9


def with_budget(setup: Setup, tokens: int) -> Setup:
    return replace(setup, topology=setup.topology.with_budget(tokens))


def with_recompute_choices(setup: Setup, *, is_auto: bool = False) -> Setup:
    """Under planned recompute, adds the budgets of the smaller choices to the topology.

    A budget that a user has tuned by hand may leave no memory to spare, so those choices keep a
    margin below it. The budget of `auto` needs none, because `usable_bytes` holds a reserve. Nor
    does the same budget as a number, which `--recommend` prints. `is_auto` marks one that `auto`
    chose elsewhere: before a resume, or for other CP sizes.

    A repeated layer repeats its collectives: the experts' all-to-all, and the gather of any part of
    it that FSDP shards on its own. So ranks that meet in every layer agree on each round's choice.
    Under FSDP they would otherwise also hold each other up, layer by layer.
    """
    if setup.settings.policy != "planned":
        return setup
    sync, is_auto = setup.topology.sync, is_auto or is_largest_budget(setup)
    topology = replace(
        setup.topology,
        recompute_budgets=_recompute_budgets(setup, 1 if is_auto else _SHARE_OF_FULL_BUDGET),
        recompute_by_round=sync == "lockstep" or (sync == "pipeline" and setup.settings.expert > 1),
    )
    return replace(setup, topology=topology)


def _recompute_budgets(setup: Setup, share: float) -> tuple[int, ...]:
    """`Topology.recompute_budgets`: for each number of repeated layers, the most tokens on a rank
    that take no more memory than `share` of the topology's budget does under full recompute.

    A pipeline stage holds several microbatches with different choices at once. So there, what a
    microbatch keeps while it waits for its backward must not exceed a full one's either.
    """
    layers, stages = setup.shape.layers, fullest_stages(setup)
    most = int(share * setup.topology.max_tokens_per_rank)
    full = Recompute(layers, True)

    def budget(stage: StageMemory, recompute: Recompute) -> int:
        limit, tokens = stage.without_ring(full, most), range(1, most + 1)
        if stage.in_flight > 1:
            tokens = tokens[: int(most * stage.kept(full) / stage.kept(recompute))]
        return bisect_left(tokens, True, key=lambda n: stage.without_ring(recompute, n) > limit)

    # Stages round their share up. Of the counts that come to the same, only the last is offered,
    # because it is the one that is priced right.
    repeated = [stages[0].repeated(Recompute(count)) for count in range(layers + 2)]
    return tuple(
        min(budget(stage, Recompute(count)) for stage in stages)
        if repeated[count] < repeated[count + 1]
        else 0
        for count in range(layers + 1)
    )


def with_patch_budget(setup: Setup) -> Setup:
    """Adds `Topology.max_patches_per_rank`: the patches that take what a budget of tokens does.

    The head's logits stop growing at some size, so the last tokens of a pack may free less memory
    than the first. The patches get the room that those free.

    Under FSDP, the peak of a short pack is the reduction of the embedding's gradient, which no
    token adds to. The tower has freed its activations by then, so the patches always get at least
    the room of the activations that the tokens keep.
    """
    if not (tower := setup.tower) or setup.topology.max_patches_per_rank:
        return setup
    (stage,), most = fullest_stages(setup), setup.topology.max_tokens_per_rank

    def taken(share: float) -> int:
        return stage.without_ring(setup.recompute, int(share * most))

    room = min((taken(1) - taken(share)) / (1 - share) for share in (0, 0.5, 0.875))
    room = max(room, stage.kept(setup.recompute) * most)
    each = tower.patch_bytes(setup.settings, setup.compute_bytes, residual_bytes(setup))
    patches = min(max(int(room / each), 1), 2**31 - 1)
    return replace(setup, topology=replace(setup.topology, max_patches_per_rank=patches))


def filled(setup: Setup) -> Setup | None:
    """At the largest budget that fits, if any does. A planner may always use less of it."""
    count = bisect_left(BUDGETS, True, key=lambda tokens: not fits(with_budget(setup, tokens)))
    return with_budget(setup, BUDGETS[count - 1]) if count else None


def is_largest_budget(setup: Setup) -> bool:
    found = filled(setup)
    tokens = setup.topology.max_tokens_per_rank
    return found is not None and found.topology.max_tokens_per_rank == tokens


def largest_budget(setup: Setup, longest_sample: int = 1) -> Setup:
    """What `--max-seqlen-per-dp-cp-rank auto` means."""
    found = filled(setup)
    if found is None or found.topology.max_sample_length < longest_sample:
        fault = f"a sample of {longest_sample:,} tokens" if found else "this model"
        raise InputError(
            f"{fault} does not fit in {usable_bytes(setup) / GIB:,.1f} GiB a rank under any token "
            f"budget; {advice(setup, longest_sample)}"
        )
    return found


def fitting_setups(setup: Setup, longest_sample: int, *, keep: bool = False) -> Iterator[Setup]:
    """Each sharding, with and without recompute, filled, if it holds the longest sample.

    The simplest comes first. With `keep`, a sharding or recompute that is already on stays on.
    """
    settings, topology = setup.settings, setup.topology.with_budget(BUDGETS[-1])
    keep_sharding = keep and settings.sharding != "none"
    for sharding in [settings.sharding] if keep_sharding else _shardings(setup):
        for policy in [settings.policy] if keep and settings.policy else _policies(setup):
            other = replace(with_policy(settings, policy), sharding=sharding)
            synced = replace(topology, sync=other.sync)
            found = filled(replace(setup, settings=other, topology=synced))
            if found and found.topology.max_sample_length >= longest_sample:
                yield found


def flags_of(setup: Setup) -> list[str]:
    """The flags that this module chooses between."""
    settings = setup.settings
    flags = [SHARDING_FLAGS[settings.sharding]] if settings.sharding != "none" else []
    flags += ["--recompute-activations"] * settings.recompute
    flags += ["--recompute-policy", settings.recompute_policy] if settings.recompute_policy else []
    return [*flags, "--max-seqlen-per-dp-cp-rank", str(setup.topology.max_tokens_per_rank)]


def what_would_fit(setup: Setup, longest_sample: int) -> list[Setup]:
    """On these ranks, or else on the fewest that doubling them gives."""
    while not (found := list(fitting_setups(setup, longest_sample))):
        if (ranks := 2 * setup.topology.ranks) > _MOST_RANKS:
            break
        setup = replace(setup, topology=replace(setup.topology, ranks=ranks))
    return found


def advice(setup: Setup, longest_sample: int) -> str:
    """The end of an error message for a job that does not fit."""
    for other in what_would_fit(setup, longest_sample):
        ranks = other.topology.ranks
        where = "" if ranks == setup.topology.ranks else f"on {ranks:,} ranks "
        return f"it would {where}with {' '.join(flags_of(other))}"
    return NO_REMEDY


def _policies(setup: Setup) -> list[RecomputePolicy | None]:
    """Planned recompute fits wherever full recompute does, and is faster.

    But Transformer Engine cannot keep attention's output, and it takes Megatron Core, which does
    not follow a plan's recompute, to split a pretrained model's layers.
    """
    settings = setup.settings
    is_on_te = setup.te_ring or settings.attention_kernel == "cudnn"
    return [None, "full" if is_on_te or settings.tensor * settings.pipeline > 1 else "planned"]


def _shardings(setup: Setup) -> list[Sharding]:
    ranks, per_node = setup.topology.ranks, setup.topology.ranks_per_node
    if ranks == 1:
        return ["none"]
    if setup.settings.pipeline > 1:
        return ["none", "optimizer"]
    if ranks > per_node > 1 and ranks % per_node == 0:
        return ["none", "optimizer", "hybrid", "fsdp"]
    return ["none", "optimizer", "fsdp"]
