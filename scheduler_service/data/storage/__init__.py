"""Where bytes lie: finding a dataset's files, and the cache that holds their indexes."""
