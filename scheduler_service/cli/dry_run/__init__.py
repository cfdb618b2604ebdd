"""`dyncp plan`: a job's first iterations, planned and simulated with dynamic and with fixed CP."""
