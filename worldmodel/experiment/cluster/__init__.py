"""Many machines: one job for each shard of an experiment."""
