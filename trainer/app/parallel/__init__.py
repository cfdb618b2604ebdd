"""Every kind of parallelism besides the ring: data, sharded, tensor, expert and pipeline."""
