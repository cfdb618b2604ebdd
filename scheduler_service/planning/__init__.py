"""Plans an iteration: which samples share a microbatch, on which CP group, in which round.

Nothing here does I/O, and the compiled search is loaded only when the first plan is made.
"""

from scheduler_service.planning.cost import CostModel
from scheduler_service.planning.geometry import Ring
from scheduler_service.planning.packs import microbatch_seconds
from scheduler_service.planning.plan import PLANNER_VERSION, Microbatch, Plan
from scheduler_service.planning.planner import plan_batch, warm_up
from scheduler_service.planning.prefixes import Prefixes
from scheduler_service.planning.recompute import Recompute
from scheduler_service.planning.simulation import step_seconds
from scheduler_service.planning.topology import Sync, Topology

__all__ = [
    "PLANNER_VERSION",
    "CostModel",
    "Microbatch",
    "Plan",
    "Prefixes",
    "Recompute",
    "Ring",
    "Sync",
    "Topology",
    "microbatch_seconds",
    "plan_batch",
    "step_seconds",
    "warm_up",
]
