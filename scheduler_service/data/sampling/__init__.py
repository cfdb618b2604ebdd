"""Which samples make up each iteration: the length policy, the order, and the batches."""
