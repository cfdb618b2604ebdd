"""Measures every rank's attention kernel and links, and names those that stand out."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from scheduler_service.costs.hardware import Hardware

from ..agreement import Agreement
from ..attention import AttentionLayer, Backend
from ..attention.timing import measure_flops
from ..groups import CpGroup, CpGroups, warm

IN_NODE, ACROSS_NODES = "in_node", "across_nodes"

_REPEATS = 4  # the best one counts, so the first may warm up
_MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**22}
_SLOW = 0.5  # of the usual rate among its kind
_MISCONFIGURED = 0.25  # of what the hardware should reach
_ADVICE = {
    IN_NODE: "see whether NVLink is up (nvidia-smi topo -m) and NCCL_P2P_DISABLE is unset",
    ACROSS_NODES: "NCCL may be on TCP; NCCL_DEBUG=INFO should show NET/IB or your fabric's plugin",
}


@dataclass(frozen=True)
class KernelRate:
    backend: str
    kernel: str
    flops_by_rank: list[float]
    predicted_flops: float


@dataclass(frozen=True)
class LinkRate:
    kind: str
    source: int
    target: int
    bytes_per_second: float
    predicted_bytes_per_second: float


def _best_seconds(
    run: Callable[[], object],
    device: torch.device,
    agreement: Agreement,
    untimed: Callable[[], object],
) -> float:
    """All ranks meet before each try, and then run `untimed`."""
    synchronize, seconds = torch.get_device_module(device).synchronize, []
    for _ in range(_REPEATS):
        agreement.all_reduce(torch.zeros(1))
        untimed()
        synchronize()
        start = time.perf_counter()
        run()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def timed_layer(device: torch.device) -> AttentionLayer:
    return AttentionLayer(32, 8, 128) if device.type == "cuda" else AttentionLayer(4, 1, 64)


def measure_kernel(
    backend: Backend, groups: CpGroups, hardware: Hardware, agreement: Agreement
) -> KernelRate:
    """Forward and backward over one causal document, on every rank at once."""
    device = groups.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    agreement.all_reduce(torch.zeros(1))
    flops = measure_flops(backend, groups[1], device, dtype, timed_layer(device))
    known = backend.kernel if backend.kernel in hardware.kernel_flops else None
    rates = agreement.gather(flops)
    return KernelRate(backend.name, backend.kernel, rates, hardware.attention_rate(known))


def measure_links(
    node: CpGroup, world: CpGroup, device: torch.device, hardware: Hardware, agreement: Agreement
) -> list[LinkRate]:
    """Each link of a two-level ring over the world: to the next rank, and to the next node."""
    message = torch.zeros(_MESSAGE_BYTES[device.type], dtype=torch.uint8, device=device)
    own = []
    for kind, group, stride, predicted in (
        (IN_NODE, node, 1, hardware.in_node_bandwidth),
        (ACROSS_NODES, world, node.size, hardware.across_nodes_bandwidth),
    ):
        if group.size > stride:
            warm(group, device, [stride], largest=0)
            source, seconds = _time_arrival(message, group, stride, agreement)
            own.append([kind, source, agreement.rank, len(message) / seconds, predicted])
    return [LinkRate(*link) for link in sorted(itertools.chain(*agreement.gather(own)))]


def _time_arrival(
    message: torch.Tensor, group: CpGroup, stride: int, agreement: Agreement
) -> tuple[int, float]:
    """No rank sends while it receives, so a slow link shows in one measurement alone."""
    members, position = group.size // stride, group.index // stride
    source, target = (group.ranks[(group.index + step) % group.size] for step in (-stride, stride))
    # Even positions send first, then odd ones. The last of an odd ring needs a turn of its own.
    turns = [2 if each == members - 1 and members % 2 else each % 2 for each in range(members)]
    roles = {turns[position]: (dist.isend, target), turns[position - 1]: (dist.irecv, source)}

    def take(turn: int, tensor: torch.Tensor) -> None:
        if turn in roles:
            operation = dist.P2POp(roles[turn][0], tensor, roles[turn][1], group.process_group)
            for request in dist.batch_isend_irecv([operation]):
                request.wait()

    # Ranks leave a meeting further apart than a fast link takes. So the clock starts only once a
    # first byte has shown that the sender is there.
    seconds = []
    for turn in range(max(turns) + 1):
        whole, first_byte = (functools.partial(take, turn, t) for t in (message, message[:1]))
        seconds.append(_best_seconds(whole, message.device, agreement, first_byte))
    return source, seconds[turns[position - 1]]


def kernel_warnings(rate: KernelRate, hosts: Sequence[str], on_gpu: bool) -> Iterator[str]:
    usual = statistics.median_high(rate.flops_by_rank)
    for rank, flops in enumerate(rate.flops_by_rank):
        if flops < _SLOW * usual:
            yield (
                f"rank {rank} on {hosts[rank]} attends at {flops / usual:.0%} of the usual rate; "
                "look for throttling, or another process on its device"
            )
    if on_gpu and usual < _SLOW * rate.predicted_flops:
        yield (
            f"{rate.kernel} runs at {usual / rate.predicted_flops:.0%} of its predicted rate; "
            "see whether --hardware names this GPU, and plan with the cost file"
        )


def link_warnings(links: Sequence[LinkRate], hosts: Sequence[str], on_gpu: bool) -> Iterator[str]:
    for kind in IN_NODE, ACROSS_NODES:
        if not (alike := [link for link in links if link.kind == kind]):
            continue
        where = "inside a node" if kind == IN_NODE else "across nodes"
        usual = statistics.median_high(link.bytes_per_second for link in alike)
        for link in alike:
            ends = [f"rank {rank} on {hosts[rank]}" for rank in (link.source, link.target)]
            if link.bytes_per_second < _SLOW * usual:
                yield (
                    f"the link from {ends[0]} to {ends[1]} carries "
                    f"{gigabytes(link.bytes_per_second)}, and others {where} {gigabytes(usual)}; "
                    "check its card, cable and port"
                )
            if kind == IN_NODE and hosts[link.source] != hosts[link.target]:
                yield (
                    f"{ends[0]} and {ends[1]} count as one node; launch each node's ranks in one "
                    "block, with LOCAL_WORLD_SIZE as their number"
                )
        predicted = alike[0].predicted_bytes_per_second
        if on_gpu and usual < _MISCONFIGURED * predicted:
            yield (
                f"links {where} carry {gigabytes(usual)}, and should carry about "
                f"{gigabytes(predicted)}; {_ADVICE[kind]}"
            )


def gigabytes(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.3g} GB/s"
