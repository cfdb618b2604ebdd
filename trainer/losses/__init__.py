"""The terms of the objective, as sums over this rank's part of a pack."""
