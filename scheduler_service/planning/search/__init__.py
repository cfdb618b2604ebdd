"""The compiled search behind `plan_batch`. Private to the planner; docs/planning.md has a tour.

An item is a sample or a tie, and items are numbered from the largest. A level is an index into
`topology.cp_sizes`. A pack is a microbatch in the making.

There is a module for each sync mode: `free`, `lockstep` and `pipeline`. All build plans greedily
(`greedy`) and search over the limits that the greedy step is given. Effort is counted in steps
and never read from a clock, and the kernels use only arithmetic whose result IEEE 754 defines, so
every machine finds the same plan.
"""
