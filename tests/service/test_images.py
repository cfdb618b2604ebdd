"""Images, from a caller's batch to the service's plan."""

from dataclasses import replace

from scheduler_service.costs import DEFAULT_COST
from scheduler_service.planning import Topology, plan_batch


def test_a_batch_of_lengths_is_planned_with_its_images(client):
    topology = Topology(2, max_patches_per_rank=5000)
    given = [900, 700, 30], topology, replace(DEFAULT_COST, per_patch=1e-4)
    patches = [[400] * 8, [], [64]]
    plan = client.plan_lengths(*given, patches=patches)
    assert plan == plan_batch(*given, patches=patches) and plan.patches == 3264
    assert all(mb.tower_seconds for mb in plan.microbatches if 0 in mb.samples)
