"""Plain, slow definitions of a valid plan and of its time, which share no code with the planner."""

import functools
import itertools
import math
from dataclasses import replace

from scheduler_service.planning import CostModel, Recompute

LLAMA = CostModel(9e-5, 1.67e-9, 0.01, 0.003, 2e-6, 9.8e-6)
# Full recompute of a model of four layers, and the budgets of repeating 0 to 4 of them.
RECOMPUTING = replace(
    CostModel(1.2e-4, 2.1e-9, 0.01, 0.004, 2.5e-6, 1.2e-5),
    recompute_layer_share=0.25,
    recompute_attention_share=0.22,
    recompute_transfer_share=0.2,
    recompute_hop_share=0.25,
)
BUDGETS = {"max_tokens_per_rank": 32768, "recompute_budgets": (4096, 5500, 8192, 12000, 20000)}


def round_up(number, multiple):
    return -(-number // multiple) * multiple


def padded_pack(lengths, size, topology, borrowed=()):
    """The padded samples, and the length of the whole pack, which leaves out borrowed tokens."""
    unit = topology.sample_multiple * (1 if size == 1 else 2 * size)
    samples = [round_up(n, unit) for n in lengths]
    total = sum(samples) - sum(borrowed)
    while total // size % topology.pack_multiple:
        total += unit
    return samples, total


def budget_of(recompute, topology):
    if recompute is None or recompute.attention:
        return topology.max_tokens_per_rank
    return topology.recompute_budgets[recompute.layers]


def least_recompute(lengths, size, topology, borrowed=()):
    """The least under which a pack fits, or else full recompute. None unless it is planned."""
    if not topology.recompute_budgets:
        return None
    layers = len(topology.recompute_budgets) - 1
    total = padded_pack(lengths, size, topology, borrowed)[1]
    fitting = (k for k, budget in enumerate(topology.recompute_budgets) if total <= size * budget)
    return next(map(Recompute, fitting), Recompute(layers, True))


def cost_under(recompute, topology, cost):
    """Takes off the rates of full recompute what each layer and each attention does not repeat."""
    if recompute is None:
        return cost
    skipped = 1 - recompute.layers / (len(topology.recompute_budgets) - 1)
    kept = not recompute.attention
    saved = {"per_token": skipped * cost.recompute_layer_share}
    for link in ("in_node", "across_nodes"):
        saved[f"exchange_per_token_{link}"] = saved["per_token"]
        saved[f"hop_per_token_{link}"] = kept * cost.recompute_transfer_share
        saved[f"halo_per_token_{link}"] = kept * cost.recompute_transfer_share
    for name in ("per_token_squared", "window_per_token_squared"):
        saved[name] = kept * cost.recompute_attention_share
    saved["per_hop"] = saved["per_exchange"] = kept * cost.recompute_hop_share
    return replace(cost, **{name: getattr(cost, name) * (1 - saved[name]) for name in saved})


def pack_seconds(lengths, first, size, topology, cost, recompute=None, borrowed=()):
    samples, total = padded_pack(lengths, size, topology, borrowed)
    if total > size * budget_of(recompute, topology):
        return math.inf
    cost = cost_under(recompute, topology, cost)
    nodes = [rank // topology.ranks_per_node for rank in range(first, first + size)]
    link = "in_node" if len(set(nodes)) == 1 else "across_nodes"
    seconds = cost.per_microbatch + cost.per_token * total / size + (size - 1) * cost.per_hop
    parts = list(itertools.zip_longest(samples, borrowed, fillvalue=0))
    # A sample's own tokens see a triangle of each other, and a rectangle of the borrowed ones.
    squares = sum((n - start) ** 2 + 2 * (n - start) * start for n, start in parts)
    seconds += _ring_seconds(squares, total / size, len(set(nodes)) > 1, size, topology, cost)
    for n, start in parts:
        for tokens, sign in (n, 1), (start, -1):
            inside = min(tokens, cost.window)  # a triangle of pairs, then a band
            pairs = inside**2 + 2 * inside * (tokens - inside)
            seconds += sign * cost.window_per_token_squared * pairs / size
        fetched = min(2 * cost.window, (n - start) * (size - 1) / size)
        seconds += getattr(cost, f"halo_per_token_{link}") * fetched
    if size > 1:
        sent = total / size - total / size**2
        seconds += cost.per_exchange + getattr(cost, f"exchange_per_token_{link}") * sent
    return max(seconds, cost.weight_traffic)


def _ring_seconds(squares, tokens, spans, size, topology, cost):
    """Follows one member's clock: a block of attention starts once its keys have arrived."""
    block = cost.per_token_squared * squares / size**2
    lap = size
    if spans:
        laps = [n for n in range(1, size) if size % n == 0 and topology.ranks_per_node % n == 0]
        lap = max(laps) if topology.ring == "two_level" else 1
    clock = from_neighbour = from_afar = 0.0
    for step in range(size):
        clock = max(clock, from_neighbour if step % lap else from_afar)
        from_neighbour = clock + cost.hop_per_token_in_node * tokens
        if step % lap == 0:
            from_afar = clock + cost.hop_per_token_across_nodes * tokens
        clock += block
    return clock


def finish(packs, rounds, topology, cost):
    """Step time of `packs`, each (round, first rank, size, seconds), by recursion on waits."""
    idle = 0.0 if topology.sync == "free" else max(cost.per_microbatch, cost.weight_traffic)
    grid = [[((rank,), idle) for rank in range(topology.ranks)] for _ in range(rounds)]
    for number, first, size, seconds in packs:
        grid[number][first : first + size] = [(range(first, first + size), seconds)] * size
    if topology.sync == "lockstep":
        return sum(max(seconds for _, seconds in row) for row in grid)

    stages = topology.pipeline_stages

    @functools.cache
    def end(stage, direction, number, rank):
        queue = queues[stage]
        index = queue.index((direction, number))
        group, seconds = grid[number][rank]
        waits = [(stage, *queue[index - 1])] if index else []
        source = stage - 1 if direction == "F" else stage + 1
        waits += [(source, direction, number)] if 0 <= source < stages else []
        start = max((end(*wait, member) for wait in waits for member in group), default=0.0)
        return start + seconds * (1 if direction == "F" else 2) / 3 / stages

    queues = [_one_f_one_b(stages - stage, rounds) for stage in range(stages)]
    ranks = range(topology.ranks)
    return max(end(0, *task, rank) for task in queues[0] for rank in ranks)


def _one_f_one_b(in_flight, rounds):
    queue = [("F", number) for number in range(min(in_flight, rounds))]
    for number in range(rounds):
        queue.append(("B", number))
        if number + in_flight < rounds:
            queue.append(("F", number + in_flight))
    return queue


def check_plan(plan, lengths, topology, cost):
    """Every invariant of a plan, and of the figures that it carries."""
    lengths = [int(n) for n in lengths]
    assert sorted(i for mb in plan.microbatches for i in mb.samples) == list(range(len(lengths)))
    places = [(mb.round, mb.first_rank) for mb in plan.microbatches]
    assert places == sorted(places)
    assert plan.rounds % topology.round_multiple == 0
    taken, packs, tokens = set(), [], 0
    for mb in plan.microbatches:
        assert mb.samples and mb.cp_size in topology.cp_sizes
        assert 0 <= mb.round < plan.rounds
        assert mb.first_rank in range(0, topology.ranks, mb.cp_size)
        slots = {(mb.round, mb.first_rank + i) for i in range(mb.cp_size)}
        assert not slots & taken
        taken |= slots
        own, borrowed = _contents(mb, lengths)
        group = mb.first_rank, mb.cp_size
        seconds = pack_seconds(own, *group, topology, cost, mb.recompute, borrowed)
        assert math.isclose(mb.predicted_seconds, seconds, rel_tol=1e-9)  # so it fits, too
        packs.append((mb.round, mb.first_rank, mb.cp_size, seconds))
        tokens += padded_pack(own, mb.cp_size, topology, borrowed)[1] + sum(borrowed)
    _check_recompute(plan, lengths, topology)
    assert plan.padding_tokens == tokens - sum(lengths)
    assert plan.shared_tokens == sum(sum(_contents(mb, lengths)[1]) for mb in plan.microbatches)
    expected = finish(packs, plan.rounds, topology, cost)
    assert math.isclose(plan.predicted_seconds, expected, rel_tol=1e-9)
    assert 0 <= plan.lower_bound_seconds <= plan.predicted_seconds


def _contents(mb, lengths):
    """The lengths of a microbatch's samples, and what each of them borrows."""
    if mb.prefixes is None:
        return [lengths[i] for i in mb.samples], ()
    return [lengths[mb.samples[i]] for i in mb.prefixes.order], mb.prefixes.shared


def _check_recompute(plan, lengths, topology):
    """A pack repeats no more than it must, or than its round must where a round has to agree."""
    for _, together in itertools.groupby(plan.microbatches, lambda mb: mb.round):
        chosen, needed = [], []
        for mb in together:
            chosen.append(mb.recompute)
            own, borrowed = _contents(mb, lengths)
            needed.append(least_recompute(own, mb.cp_size, topology, borrowed))
        assert chosen == ([max(needed)] * len(needed) if topology.recompute_by_round else needed)


def best_possible(lengths, topology, cost):
    """The least step time over every grouping of the samples, and every place for each pack."""
    best = math.inf
    groups = [(f, size) for size in topology.cp_sizes for f in range(0, topology.ranks, size)]
    for packs in _partitions(list(lengths)):
        options = [
            [
                (number, *group, seconds)
                for group in groups
                for recompute in [least_recompute(pack, group[1], topology)]
                if (seconds := pack_seconds(pack, *group, topology, cost, recompute)) < math.inf
                for number in range(len(packs))
            ]
            for pack in packs
        ]
        for choice in itertools.product(*options):
            slots = [(n, f + i) for n, f, size, _ in choice for i in range(size)]
            used = {number for number, _ in slots}
            if len(set(slots)) == len(slots) and max(used) < len(used):
                best = min(best, finish(choice, len(used), topology, cost))
    return best


def _partitions(items):
    if not items:
        yield []
        return
    for rest in _partitions(items[1:]):
        yield [items[:1], *rest]
        for index in range(len(rest)):
            yield [*rest[:index], items[:1] + rest[index], *rest[index + 1 :]]
