"""The compiled search behind `plan_batch`. Private to the planner.

There is a module for each sync mode: `free`, `lockstep` and `pipeline`. All build plans greedily
(`filling`) and search over the limits that the greedy step is given. Effort is counted in steps
and never read from a clock, and the kernels use only arithmetic whose result IEEE 754 defines, so
every machine finds the same plan.
"""
