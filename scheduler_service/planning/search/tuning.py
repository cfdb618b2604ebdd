"""The number of steps that the search takes, and its empirically tuned constants.

`benchmarks/plan_tuning.py` tries other values. Any change here changes plans, so it needs a new
`PLANNER_VERSION`.
"""

from __future__ import annotations

# Effort is counted in steps. One is about the time of trying an item in a pack.
_LEAST_STEPS = 20_000  # enough to try nearly every plan for one or two items
_STEPS_PER_PAIR = 1_000  # with few items each choice shows in the step time, so effort rises fast,
_USUAL_STEPS = 1_400_000  # up to where twice as much gains about a tenth of a percent
_STEPS_PER_ITEM = 400  # a large batch still gets about a hundred complete plans,
_MOST_STEPS = 25_000_000  # within about a second


def effort(items: int) -> int:
    """The steps of search that a batch deserves."""
    small = min(_LEAST_STEPS + _STEPS_PER_PAIR * items * items, _USUAL_STEPS)
    return min(max(small, _STEPS_PER_ITEM * items), _MOST_STEPS)


class Tuning:
    # Stop within this share of the lower bound, which is below any cost model's error.
    close_enough: float = 0.001

    # Shares of the effort. They trade planning time for step time.
    free_effort: float = 0.45  # for balancing; the greedy part takes what it needs
    opening_effort: float = 0.48  # lockstep: all openings together,
    sketch_effort: float = 0.06  # a first ending for each,
    ending_effort: float = 0.21  # the winner's ending,
    balancing_effort: float = 0.15  # and balancing,
    tower_effort: float = 2.0  # which gets this much if it must also even out the vision towers
    pipeline_effort: float = 1.0

    # Balancing
    swap_odds: float = 0.55  # or else an item moves; full packs allow only swaps
    swap_reach: float = 0.25  # the farthest partner, as a share of the items: alike ones fit best
    overrun: float = 0.3  # at the first deadlines, as a share of the time that there is to gain
    final_overrun: float = 0.02  # as a share of the first; at zero no pack would be late
    temperature: float = 16.0  # in squared overruns
    work_penalty: float = 2.0  # on any rank-second, in overruns; it keeps needless rings out
    most_tower_gain: float = 0.5  # of the step, from evening out towers and decoders apart

    # Climbing. Each of the odds applies if no change before it in `recipes.vary` was chosen.
    lockstep_tolerance: float = 0.04  # of the waste, which is a small part of the step
    pipeline_tolerance: float = 0.0015  # of the whole step
    again_odds: float = 0.5  # of one more change, since some only pay in pairs
    lane_odds: float = 0.2
    ramp_odds: float = 0.25
    choice_odds: float = 0.15
    shared_odds_per_round: float = 0.0125  # among many rounds, a single one counts little,
    most_shared_odds: float = 0.6  # but the first few always do
    shared_level_odds: float = 0.2
    quota_odds: float = 0.2
    level_odds: float = 0.13
    weight_odds: float = 0.2

    # Pipelines
    lane_gain: float = 1.5  # the most work moved to a lane, over its lead; above 1 to overshoot
    mean_lane_weight: float = 0.3  # time saved in any lane can later be shared out
    first_ramp_share: float = 0.22  # about one part for each of a few stages
    first_ramp_floor: float = 0.2  # of a full round; shorter rounds are mostly fixed costs
    first_overhead_weight: float = 0.6  # below 1, as a long round also lengthens the bubble
