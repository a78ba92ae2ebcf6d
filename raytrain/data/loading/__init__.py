"""From shards to a run's batches."""
