"""The compiled search behind `plan_batch`. Private to the planner; docs/planning.md has a tour.

An *item* is a sample, or all samples of a tie; items are numbered from the largest. A *level* is an
index into `topology.cp_sizes`. A *pack* is a microbatch that is being filled. A *limit* is a time
that greedy packing may not exceed. A *kernel* is a function that Numba compiles.

There is a module for each sync mode: `free`, `lockstep` and `pipeline`. All build plans greedily
(`greedy`) and search over the limits that the greedy step is given. Effort is counted in steps
and never read from a clock, and the kernels use only arithmetic whose result IEEE 754 defines, so
every machine finds the same plan.
"""
